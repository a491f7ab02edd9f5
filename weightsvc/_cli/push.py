import contextlib
import json
import os
from typing import Annotated, Any

import typer

from weightsvc._base.environment import FROM_TOKEN_VARIABLE
from weightsvc._base.names import abridge
from weightsvc._base.terminal import progress_bar
from weightsvc._cli.options import JsonOption, RecipeOption, RegistryOption
from weightsvc._cli.output import count_text, print_json, say, size_text
from weightsvc._cli.selecting import selected
from weightsvc._registry.refs import Ref, parse_target

_FILES_SHOWN = 40


def push(
    source: Annotated[str, typer.Argument(help="A checkpoint's file or directory, or a ref.")],
    target: Annotated[str, typer.Argument(help="MODEL or MODEL:TAG, perhaps after a server's URL.")],
    from_registry: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="DIR|URL", help=f"The registry of SOURCE. Its token is {FROM_TOKEN_VARIABLE}."
        ),
    ] = None,
    scope: Annotated[
        str, typer.Option(help="Store only what lies under this scope, without that prefix, and no files.")
    ] = "",
    metadata: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Stored with the version. A value is JSON, or else text."),
    ] = None,
    recipe: RecipeOption = None,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store a checkpoint as a model's next version."""
    from weightsvc import _sources
    from weightsvc._calls import registries as _registries
    from weightsvc._checkpoint.checkpoint import files_left_by
    from weightsvc._registry import push

    to, given = parse_target(target), dict(map(_metadata_item, metadata or ()))
    if from_registry is None:
        checkpoint = _sources.open(source)
    else:
        checkpoint = _registries.connect(from_registry, token=os.environ.get(FROM_TOKEN_VARIABLE)).open(
            source
        )
    with checkpoint, progress_bar("Pushing") as on_progress:
        backend = _sources.backend_for(to.server)
        wanted = selected(checkpoint, scope, recipe)
        version = push.push(wanted, backend, to.model, to.selector, given, on_progress)
    if as_json:
        print_json(version)
        return
    tagged = f", tagged {to.selector}" if to.selector else ""
    say(
        f"Pushed {Ref(to.model, str(version.number), to.server)}{tagged}: "
        f"{count_text(version.variables, 'variable')}, {size_text(version.size)}, "
        f"of which {size_text(version.new_size)} new."
    )
    taken = list(wanted.files)
    for verb, paths in (
        ("Took", taken),
        ("Left", [*(() if taken else checkpoint.files), *files_left_by(checkpoint)]),
    ):
        if paths:
            say(f"{verb} {count_text(len(paths), 'file')}: {abridge(paths, _FILES_SHOWN)}.")


def _metadata_item(text: str) -> tuple[str, Any]:
    key, has_value, value = text.partition("=")
    if not (key and has_value):
        raise typer.BadParameter(f"expected KEY=VALUE, not {text!r:.80}.", param_hint="--metadata")
    # A commit's hash such as 12e4567 is no number that JSON can hold.
    with contextlib.suppress(ValueError, RecursionError):
        json.dumps(parsed := json.loads(value), allow_nan=False)
        return key, parsed
    return key, value
