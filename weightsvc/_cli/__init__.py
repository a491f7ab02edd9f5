"""The command line, one verb to a file. A verb imports what is slow only once it runs."""

import atexit
import sys
import warnings
from gc import freeze, set_threshold
from typing import Annotated

import typer

from weightsvc._base.environment import installed_version
from weightsvc._base.errors import WeightsvcError
from weightsvc._cli import (
    check,
    demo,
    diff,
    doctor,
    gc,
    log,
    ls,
    pull,
    push,
    recover,
    rm,
    rollback,
    run,
    serve,
    tag,
    token,
    undelete,
    verify,
)
from weightsvc._cli.output import complain

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for verb in (
    demo,
    serve,
    push,
    pull,
    ls,
    log,
    diff,
    tag,
    rollback,
    rm,
    undelete,
    run,
    verify,
    gc,
    check,
    recover,
    doctor,
):
    app.command()(getattr(verb, verb.__name__.rpartition(".")[2]))
app.add_typer(token.token, name="token")


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"weightsvc {installed_version()}")
        raise typer.Exit


@app.callback()
def _weightsvc(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A registry for model weights that addresses variables and slices."""


def main() -> None:
    # Looking for cycles among modules and manifests, also at exit, took a fifth of a short verb's time.
    set_threshold(20_000)
    atexit.register(freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = lambda message, *_, **__: complain("warning", message)
    try:
        app(prog_name="weightsvc")
    except WeightsvcError as error:
        complain("error", error)
        sys.exit(1)
