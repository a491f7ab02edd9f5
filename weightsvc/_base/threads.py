"""Spreading reads and hashes over the cores."""

import concurrent.futures.thread  # noqa: F401
import contextlib
import functools
import logging  # noqa: F401
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from weightsvc._base.limits import MIB

T = TypeVar("T")

MAX_THREADS = 8
# Less work than this does not pay for waking a thread.
_BYTES_PER_THREAD = 1 * MIB + 64 * 1024
# Smaller jobs spend their time in Python, where threads only get in each other's way.
MIN_MEAN_JOB_BYTES = 64 * 1024


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "weightsvc")


# A forked process has none of the pool's threads.
os.register_at_fork(after_in_child=_helpers.cache_clear)


def run_all(work: Callable[[T], None], jobs: Sequence[T], total_bytes: int) -> None:
    """Call `work` on every job, on several threads if that pays. The first error ends the work."""
    pays = total_bytes >= max(MIN_MEAN_JOB_BYTES * len(jobs), 2 * _BYTES_PER_THREAD)
    run_on_threads(work, jobs, min(total_bytes // _BYTES_PER_THREAD, usable_cores()) if pays else 1)


def run_on_threads(work: Callable[[T], None], jobs: Sequence[T], threads: int) -> None:
    if (threads := min(threads, len(jobs), MAX_THREADS)) < 2:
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

    futures = []
    # The caller works too, so it finishes even if the pool is busy, or has shut down with Python.
    with contextlib.suppress(RuntimeError):
        for _ in range(threads - 1):
            futures.append(_helpers().submit(drain))
    try:
        drain()
    finally:
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in filter(None, errors):
        raise error


# Data loaders fork at any time, and their workers must not inherit a lock that nobody will release.


# Pools and logging lock for a fork. Imported first, they do so after our wait, which would otherwise not end.

_changed = threading.Condition()
# How deep each thread is in `no_fork`, and the threads that wait to fork.
_inside: Counter[int] = Counter()
_forking: set[int] = set()


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """Another thread's fork waits until this is left."""
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: thread in _inside or not _forking)
        _inside[thread] += 1
    try:
        yield
    finally:
        with _changed:
            _inside[thread] -= 1
            if not _inside[thread]:
                del _inside[thread]
                _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _forking.add(thread := threading.get_ident())
    _changed.wait_for(lambda: _inside.keys() <= {thread})


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


class ProcessLock:
    """A lock that is free again in a forked or unpickled copy."""

    def __init__(self) -> None:
        self._locks: dict[int, Any] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.Lock()).acquire()

    def __exit__(self, *exception: object) -> None:
        self._locks[os.getpid()].release()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ProcessLock, ()


# Grouping work by its size.


def batches(
    items: Iterable[T], bytes_of: Callable[[T], int], max_bytes: int, max_items: int | None = None
) -> Iterator[list[T]]:
    """Keep the order. An item that exceeds `max_bytes` by itself is a batch of its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = bytes_of(item)
        if batch and (total + size > max_bytes or len(batch) == max_items):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
