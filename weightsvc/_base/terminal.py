"""Tables and progress bars for a terminal.

Names come from files and servers, so their control characters are escaped before a terminal can obey them.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence

# Control characters but the line feed, marks that reorder text, and what UTF-8 cannot encode.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Return `text` with each unprintable character written as its Python escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_table(rows: Sequence[Sequence[object]], indent: str = "", right: Sequence[int] = ()) -> str:
    """Return rows as plain columns, which are never cut short and so suit grep.

    The columns whose numbers are in `right` are aligned to the right.
    """
    texts = [[printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    lines = []
    for row in texts:
        cells = []
        for column, (text, width) in enumerate(zip(row, widths, strict=True)):
            cells.append(text.rjust(width) if column in right else text.ljust(width))
        lines.append(indent + "  ".join(cells).rstrip())
    return "\n".join(lines)


@contextlib.contextmanager
def progress_bar(doing: str, *, in_bytes: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that takes how much is done, and the total. Only a terminal shows anything."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns: list[progress.ProgressColumn] = [progress.BarColumn()]
    if in_bytes:
        columns += [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    else:
        columns.append(progress.MofNCompleteColumn())
    columns.append(progress.TimeRemainingColumn())
    with progress.Progress(doing, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
