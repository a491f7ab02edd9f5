"""What the verbs share: options, and printing.

Names and messages may come from untrusted files and servers. So all printing goes through this module, which
escapes the characters that a terminal would act on.
"""

import dataclasses
import json
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

import typer

from weightsvc._base.environment import REGISTRY_VARIABLE
from weightsvc._base.terminal import format_table, printable

REGISTRY_HELP = f"The registry. Default: {REGISTRY_VARIABLE}, else your data directory."


def check_location(location: str | None) -> str | None:
    """Refuse an empty `--registry`, which would otherwise stand for the default registry."""
    if location == "":
        raise typer.BadParameter("expected a directory or a URL.")
    return location


def _use_as_default_registry(context: typer.Context, location: str | None) -> str | None:
    """Make `location` the default registry until the verb ends, so that the verb need not pass it on."""
    check_location(location)
    if location is not None:
        from weightsvc._sources import default_registry

        context.with_resource(default_registry(location))
    return location


RegistryOption = Annotated[
    str | None,
    typer.Option("--registry", callback=_use_as_default_registry, metavar="DIR|URL", help=REGISTRY_HELP),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Say what would be deleted, and delete nothing.")
]


def say(text: object) -> None:
    """Print to standard output, at once, with control characters escaped."""
    print(printable(text), flush=True)


def print_to_stderr(kind: str, message: object) -> None:
    """Print a message after its kind, which is "error", "warning" or "note"."""
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def print_json(document: object) -> None:
    """Print a document as JSON. It may hold dataclasses and times."""
    print(json.dumps(document, indent=2, default=_as_json, allow_nan=False))


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return dataclasses.asdict(value)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Print rows under a header. The columns whose titles are in `right` are aligned right."""
    say(format_table([header, *rows], right=[header.index(title) for title in right]))


def size_text(size: float) -> str:
    """Return a number of bytes in three digits, such as "4.41 kB"."""
    for suffix in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {suffix}"
        size /= 1000
    return f"{size:.3g} TB"


def count_text(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 file" or "1,200 files"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def time_text(moment: datetime) -> str:
    """Return a moment in local time, to the minute."""
    return moment.astimezone().strftime("%Y-%m-%d %H:%M")
