import signal
import sys
from typing import Annotated

import typer

from weightsvc._base.terminal import progress_bar
from weightsvc._cli.options import RecipeOption, RegistryOption
from weightsvc._cli.output import count_text, say
from weightsvc._cli.selecting import selected
from weightsvc._formats.table import what_is_written


def pull(
    source: Annotated[str, typer.Argument(help="A ref, or a checkpoint's file or directory.")],
    file: Annotated[
        str,
        typer.Argument(
            help=f"Its suffix is the format: {what_is_written()}. DIR/ is a folder with the files too."
        ),
    ],
    scope: Annotated[
        str, typer.Option(help="Write only what lies under this scope, without that prefix.")
    ] = "",
    recipe: RecipeOption = None,
    registry: RegistryOption = None,
) -> None:
    """Write a version to a file or a folder, or convert one file to another format."""
    from weightsvc import _sources
    from weightsvc._checkpoint.checkpoint import label_of
    from weightsvc._formats.export import export

    # Unwinding removes the half-written file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with _sources.open(source) as checkpoint, progress_bar("Pulling") as on_progress:
        wanted = selected(checkpoint, scope, recipe)
        export(wanted, file, on_progress)
    files = count_text(len(wanted.files), "file") if wanted.files else ""
    also = f" and {files}" if files and file.endswith("/") else ""
    say(
        f"Wrote {count_text(len(wanted), 'variable')}{also} of {checkpoint.ref or label_of(checkpoint)} to "
        f"{file}."
    )
    if files and not also:
        say(f"To get its {files} too, pull it into a folder: DIR/.")
