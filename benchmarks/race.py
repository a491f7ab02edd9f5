"""Timing contenders in turn, so that whatever disturbs the machine disturbs them all."""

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


def race(contenders: Contenders, check: Callable[[dict[str, Any]], None], rounds: int) -> dict[str, float]:
    """Return each one's median seconds. A first round warms up, and `check` compares its results."""
    check({name: run() for name, run in contenders.items()})
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            # So that none pays for the garbage of the one before.
            gc.collect()
            start = time.perf_counter()
            result = run()
            seconds[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(times) for name, times in seconds.items()}


def print_header(*notes: str, table: bool = True) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    print(", ".join([model[1] if model else platform.machine(), f"{os.cpu_count()} CPUs", *notes]))
    if table:
        print(
            "\n| work | weightsvc | peer | its time | ratio | target |\n| --- | --: | --- | --: | --: | --: |"
        )


def print_row(work: str, ours: float, peer: str, theirs: float, target: float | None) -> None:
    ratio = theirs / ours
    verdict = "" if target is None else f"{target:g}x" + (" MISSED" if ratio < target else "")
    print(f"| {work} | {_ms(ours)} | {peer} | {_ms(theirs)} | {ratio:.2f}x | {verdict} |", flush=True)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 3}f} ms"


def peak_memory_of(work: Callable[[], Any]) -> int:
    """Return by how many bytes the resident memory rose at most. Linux only."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    # Or memory that was freed but kept would be used again, unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def run_parts(description: str | None, *parts: Callable[[int], None]) -> None:
    """Run the parts that the command line asks for. Each takes the number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for part in parts:
        if arguments.only in (None, part.__name__):
            part(arguments.rounds)
