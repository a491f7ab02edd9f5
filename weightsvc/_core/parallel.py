"""Spreading reads and hashes over the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from weightsvc._core.limits import MIB

T = TypeVar("T")

_MAX_THREADS = 8
# Less work than this does not pay for a thread.
_BYTES_PER_THREAD = 4 * MIB
# Smaller jobs spend their time in Python, where threads only get in each other's way.
_MIN_MEAN_JOB_BYTES = 64 * 1024


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_all(work: Callable[[T], None], jobs: Sequence[T], total_bytes: int) -> None:
    """Call `work` on every job, on several threads if that pays. The first error ends the work."""
    threads = min(total_bytes // _BYTES_PER_THREAD, len(jobs), _MAX_THREADS)
    if threads < 2 or total_bytes < _MIN_MEAN_JOB_BYTES * len(jobs) or usable_cores() < 2:
        for job in jobs:
            work(job)
        return

    waiting = list(reversed(jobs))

    def drain() -> None:
        try:
            while True:
                try:
                    job = waiting.pop()
                except IndexError:
                    return
                work(job)
        finally:
            waiting.clear()

    # Threads live for one call, so a forked process inherits no dead pool.
    helpers = min(threads, usable_cores()) - 1
    with ThreadPoolExecutor(helpers, "weightsvc") as pool:
        futures = [pool.submit(drain) for _ in range(helpers)]
        drain()
    for future in futures:
        future.result()
