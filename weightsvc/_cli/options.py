"""Options that several verbs take."""

import os
from typing import Annotated

import typer

from weightsvc._core.environment import REGISTRY_VARIABLE


def _override_environment(location: str | None) -> str | None:
    """Refs, the token and child processes all follow the variable, so the option sets it."""
    if location == "":
        raise typer.BadParameter("expected a directory or a URL.")
    if location is not None:
        os.environ[REGISTRY_VARIABLE] = location
    return location


RegistryOption = Annotated[
    str | None,
    typer.Option(
        "--registry",
        callback=_override_environment,
        metavar="DIR|URL",
        help=f"The registry. Default: {REGISTRY_VARIABLE}, else your data directory.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
