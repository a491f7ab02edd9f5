"""Running slow work, such as statistics and gc, apart from the threads that answer reads."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from weightsvc_api._responses import wait_for_disconnect

T = TypeVar("T")

# A queue refuses more jobs than this, running and waiting together.
_MAX_JOBS = 64


@dataclass
class _Job:
    task: "asyncio.Task[Any]"
    stop: Callable[[], None]
    # How many requests wait for it.
    clients: int = 0


class WorkQueue:
    """Runs jobs on a limited number of threads. Only the event loop may use it."""

    def __init__(self, threads: int) -> None:
        self._free_threads = asyncio.Semaphore(threads)
        self._jobs: dict[Hashable, _Job] = {}

    async def run(
        self, request: Request, key: Hashable, work: Callable[[], T], stop: Callable[[], None] = lambda: None
    ) -> T:
        """Return the result of `work`. Requests with the same `key` share one call of it.

        Once none of them waits any more, `stop` is called, which should make `work` end soon.
        """
        if key not in self._jobs:
            if len(self._jobs) >= _MAX_JOBS:
                detail = "Too many slow requests are waiting. Try again."
                raise HTTPException(503, detail, {"Retry-After": "5"})
            self._jobs[key] = _Job(asyncio.create_task(self._run_on_a_free_thread(work)), stop)
        job = self._jobs[key]
        job.clients += 1
        disconnect = asyncio.create_task(wait_for_disconnect(request.receive))
        try:
            await asyncio.wait([job.task, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not job.task.done():
                raise ClientDisconnect
            result: T = job.task.result()
            return result
        finally:
            disconnect.cancel()
            job.clients -= 1
            if not job.clients:
                del self._jobs[key]
                job.task.cancel()
                job.stop()

    async def _run_on_a_free_thread(self, work: Callable[[], T]) -> T:
        await self._free_threads.acquire()
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()

        def finish(settle: Callable[[Any], None], value: Any) -> None:
            # The thread is free only now. Work that nobody waits for any more still takes a core.
            self._free_threads.release()
            if not outcome.done():
                settle(value)

        def run() -> None:
            settled: tuple[Callable[[Any], None], Any]
            try:
                settled = outcome.set_result, work()
            except Exception as error:
                settled = outcome.set_exception, error
            # A RuntimeError means that the server has stopped.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(finish, *settled)

        # Unlike the threads of a pool, a daemon cannot keep the process from ending.
        threading.Thread(target=run, name="weightsvc-slow-work", daemon=True).start()
        return await outcome


class WorkQueues:
    """A server's queues. Each kind of work has its own, so that none of them starves another."""

    def __init__(self) -> None:
        self.analysis = WorkQueue(2)
        self.upkeep = WorkQueue(4)
        # Each check of a storage that hangs holds its thread until the storage times out.
        self.readiness = WorkQueue(32)


def queues_of(request: Request) -> WorkQueues:
    queues: WorkQueues = request.app.state.queues
    return queues
