"""Text for people. Names in it come from files and servers, so they are shown and never obeyed."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence

# Control characters but the line feed, marks that reorder text, and what UTF-8 cannot encode.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_table(rows: Sequence[Sequence[object]], indent: str = "", right: Sequence[int] = ()) -> str:
    """Plain columns, which are never cut short and suit grep. Those numbered in `right` are aligned right."""
    lines = [[printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        indent
        + "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(line)
        ).rstrip()
        for line in lines
    )


# A progress bar.


@contextlib.contextmanager
def progress_bar(doing: str, *, in_bytes: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that takes how much is done, and the total. Only a terminal shows anything."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    amounts = (
        (progress.DownloadColumn(), progress.TransferSpeedColumn())
        if in_bytes
        else (progress.MofNCompleteColumn(),)
    )
    columns = (progress.BarColumn(), *amounts)
    with progress.Progress(
        doing, *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
