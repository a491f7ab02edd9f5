"""What the benchmarks share: timing, peak memory, the rows of their tables, and their command line.

Contenders are timed in turn, so that whatever disturbs the machine disturbs them all.
"""

import argparse
import ctypes
import gc
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Contenders = Mapping[str, Callable[[], Any]]


def race(
    contenders: Contenders,
    check: Callable[[dict[str, Any]], None],
    rounds: int,
    prepare: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Return each contender's median seconds. A first round warms up, and `check` compares its results.

    `prepare` is called before each round, and is not timed.
    """
    prepare()
    check({name: run() for name, run in contenders.items()})
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        prepare()
        for name, run in contenders.items():
            # No contender should pay for the garbage of the one before.
            gc.collect()
            start = time.perf_counter()
            result = run()
            seconds[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(times) for name, times in seconds.items()}


def timed(work: Callable[..., object], *arguments: Any) -> float:
    """Return the seconds that one call takes."""
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def print_header(*notes: str, table: bool = True) -> None:
    """Print the machine and `notes`, and then the head of the table for `print_row` if `table` is set."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    print(", ".join([model[1] if model else platform.machine(), f"{os.cpu_count()} CPUs", *notes]))
    if table:
        print_table_head("work", "weightsvc", "peer", "its time", "ratio")


def print_table_head(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n| --- |{' --: |' * (len(columns) - 1)}")


def print_row(work: str, ours: float, peer: str, theirs: float) -> None:
    print(f"| {work} | {_ms(ours)} | {peer} | {_ms(theirs)} | {theirs / ours:.2f}x |", flush=True)


def _ms(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds * 1000:,.0f} ms"
    if seconds >= 0.001:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds * 1000:.3f} ms"


def process_memory(field: str, pid: int | str = "self") -> int:
    """Return a field of /proc/PID/status in bytes, such as VmHWM, the peak of the resident memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024


def peak_memory_of(work: Callable[[], Any]) -> int:
    """Return by how many bytes the resident memory rose at most. Linux only."""
    # Memory that was freed but kept would otherwise be used again, unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = process_memory("VmRSS")
    work()
    return process_memory("VmHWM") - before


def run_parts(description: str | None, *parts: Callable[[int], None]) -> None:
    """Run the parts that the command line asks for. Each takes the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for part in parts:
        if arguments.only in (None, part.__name__):
            part(arguments.rounds)
