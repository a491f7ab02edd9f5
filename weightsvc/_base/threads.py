"""Spreading work over threads, and keeping locks sound across a fork.

Data loaders fork at any time, and their workers must not inherit a lock that nobody will release. Our own
locks are therefore `ProcessLock`s, and code that takes a library's locks runs within `no_fork`.
"""

# These two modules take a lock before each fork. Such hooks run in the reverse order of their registration,
# so importing them first lets `_before_fork` wait while those locks are still free. It would otherwise wait
# for ever for a thread that needs one.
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
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "weightsvc")


# A forked process has none of the pool's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def run_all(work: Callable[[T], None], jobs: Sequence[T], total_bytes: int) -> None:
    """Call `work` on every job, on several threads if that pays. The first error ends the work."""
    threads = 1
    if total_bytes >= max(MIN_MEAN_JOB_BYTES * len(jobs), 2 * _BYTES_PER_THREAD):
        threads = min(total_bytes // _BYTES_PER_THREAD, usable_cores())
    run_on_threads(work, jobs, threads)


def run_on_threads(work: Callable[[T], None], jobs: Sequence[T], threads: int) -> None:
    """Call `work` on every job, on up to that many threads. The first error ends the work."""
    threads = min(threads, len(jobs), MAX_THREADS)
    if threads < 2:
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
            # After an error, the other threads start no further job.
            waiting.clear()

    futures = []
    # The caller works too, so it finishes even if the pool is busy, or has shut down with Python.
    with contextlib.suppress(RuntimeError):
        for _ in range(threads - 1):
            futures.append(_pool().submit(drain))
    try:
        drain()
    finally:
        # Threads that have not started are cancelled, and the others are waited for.
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in errors:
        if error:
            raise error


def batches(
    items: Iterable[T], bytes_of: Callable[[T], int], max_bytes: int, max_items: int | None = None
) -> Iterator[list[T]]:
    """Yield the items in order, in batches within both limits. An item above `max_bytes` is a batch alone."""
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


# Forks.

_changed = threading.Condition()
# How deep each thread is in `no_fork`, and the threads that wait to fork. `_changed` guards both.
_inside: Counter[int] = Counter()
_forking: set[int] = set()


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """Make a fork in another thread wait until this block is left. Blocks may be nested."""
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
    """Wait until no other thread is in `no_fork`, and keep them out until the fork is done."""
    thread = threading.get_ident()
    _changed.acquire()
    _forking.add(thread)
    _changed.wait_for(lambda: _inside.keys() <= {thread})


def _after_fork_in_parent() -> None:
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)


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
