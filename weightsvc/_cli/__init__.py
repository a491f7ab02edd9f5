"""The command line. Each verb is a function, from whose signature and docstring Typer makes its help.

    ls.py            ls
    checkpoints.py   push, pull and diff
    history.py       log, tag, rollback, rm and undelete
    upkeep.py        gc, check and recover
    backup.py        backup
    serving.py       serve and token
    running.py       demo, run, verify and doctor, the only verbs that load Keras or TensorFlow
    demo.py          the steps of the demo
    common.py        the options and the printing that verbs share

Every call imports all of these but demo.py. To keep `--help` quick, a verb imports what is slow,
including NumPy, only once it runs.
"""

import atexit
import gc
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from weightsvc._base.environment import installed_version
from weightsvc._base.errors import WeightsvcError
from weightsvc._cli import backup, checkpoints, history, ls, running, serving, upkeep
from weightsvc._cli.common import print_to_stderr

# In the order in which `--help` lists them.
_VERBS = (
    running.demo,
    serving.serve,
    checkpoints.push,
    checkpoints.pull,
    ls.ls,
    history.log,
    checkpoints.diff,
    history.tag,
    history.rollback,
    history.rm,
    history.undelete,
    running.run,
    running.verify,
    upkeep.gc,
    upkeep.check,
    upkeep.recover,
    backup.backup,
    running.doctor,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for verb in _VERBS:
    app.command()(verb)
app.add_typer(serving.token, name="token")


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


def run_command(arguments: Sequence[str]) -> None:
    """Run one command, printing its warnings and errors as single lines. It always ends in SystemExit."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_to_stderr("warning", message)
        try:
            app(list(arguments), prog_name="weightsvc")
        except WeightsvcError as error:
            print_to_stderr("error", error)
            sys.exit(1)


def main() -> None:
    """Set up the process for the `weightsvc` program, and run the command that it was given."""
    # By default, Python's search for reference cycles takes a fifth of a short verb's time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    run_command(sys.argv[1:])
