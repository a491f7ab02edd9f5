"""Writing to the terminal. Text from files and servers is shown, never obeyed."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from weightsvc._base.terminal import format_table, printable


def say(text: object) -> None:
    print(printable(text), flush=True)


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, default=_as_json, allow_nan=False))


def _as_json(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else dataclasses.asdict(value)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], right: Sequence[str] = ()) -> None:
    say(format_table([header, *rows], right=list(map(header.index, right))))


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def time_text(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M")
