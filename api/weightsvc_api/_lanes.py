"""Where work runs: slow work apart from the threads that answer reads, and the quickest on none."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from weightsvc._base.waiting import WouldWaitError, without_waiting

T = TypeVar("T")

_MAX_JOBS = 64
# Once reads on the event loop have overrun their time by this much, threads take over for 20 times as long.
# One alone may overrun because the process was not running.
_QUICK_SECONDS, _MAX_OVERRUN_SECONDS, _PENALTY = 0.001, 0.05, 20


@dataclass
class _Job:
    task: "asyncio.Task[Any]"
    stop: Callable[[], None]
    clients: int = 0


class Lane:
    """Equal requests share a job, which is stopped once none of them waits. Only the event loop uses this."""

    def __init__(self, threads: int) -> None:
        self._turns = asyncio.Semaphore(threads)
        self._jobs: dict[Hashable, _Job] = {}

    async def run(
        self, request: Request, key: Hashable, work: Callable[[], T], stop: Callable[[], None] = lambda: None
    ) -> T:
        """`stop` should make `work` end soon."""
        if key not in self._jobs:
            if len(self._jobs) >= _MAX_JOBS:
                raise HTTPException(
                    503, "Too many slow requests are waiting. Try again.", {"Retry-After": "5"}
                )
            self._jobs[key] = _Job(asyncio.create_task(self._in_turn(work)), stop)
        job, gone = self._jobs[key], asyncio.create_task(_departure(request))
        job.clients += 1
        try:
            await asyncio.wait([job.task, gone], return_when=asyncio.FIRST_COMPLETED)
            if not job.task.done():
                raise ClientDisconnect
            result: T = job.task.result()
            return result
        finally:
            gone.cancel()
            job.clients -= 1
            if not job.clients:
                del self._jobs[key]
                job.task.cancel()
                job.stop()

    async def _in_turn(self, work: Callable[[], T]) -> T:
        await self._turns.acquire()
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()

        def finish(settle: Callable[[Any], None], value: Any) -> None:
            # Only now, since work that nobody waits for still takes a core.
            self._turns.release()
            if not outcome.done():
                settle(value)

        def run() -> None:
            settled: tuple[Callable[[Any], None], Any]
            try:
                settled = outcome.set_result, work()
            except Exception as error:
                settled = outcome.set_exception, error
            with contextlib.suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(finish, *settled)

        # A daemon, so that it cannot keep the process from ending.
        threading.Thread(target=run, name="weightsvc-lane", daemon=True).start()
        return await outcome


class QuickLane:
    """A small read from a directory takes less time than handing it to a thread, unless the disk is slow."""

    def __init__(self, *, is_local: bool) -> None:
        self._closed_until = 0.0 if is_local else float("inf")
        self._overrun = 0.0

    async def run(self, work: Callable[[], T]) -> T:
        return result if (result := self.attempt(work)) is not None else await run_in_threadpool(work)

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Return None if the work needs a thread."""
        if (start := time.monotonic()) < self._closed_until:
            return None
        try:
            return without_waiting(work)
        except WouldWaitError:
            return None
        finally:
            self._overrun = max(self._overrun + time.monotonic() - start - _QUICK_SECONDS, 0)
            if self._overrun > _MAX_OVERRUN_SECONDS:
                self._closed_until, self._overrun = start + _PENALTY * self._overrun, 0


class Lanes:
    def __init__(self, *, is_local: bool) -> None:
        self.quick = QuickLane(is_local=is_local)
        self.analysis, self.upkeep = Lane(2), Lane(4)
        # Each probe of a storage that hangs holds its thread until that times out.
        self.probes = Lane(32)


def lanes_of(request: Request) -> Lanes:
    lanes: Lanes = request.app.state.lanes
    return lanes


async def _departure(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
