"""What the server needs of a connection beyond ASGI: time limits, long URLs, its user and sendfile.

Only this module and `_workers` touch uvicorn's private state. For their sake, pyproject.toml allows only the
release of uvicorn that the tests run on.
"""

import asyncio
import functools
import os
import select
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from weightsvc_api._peers import user_of_peer
from weightsvc_api._settings import load_settings

# In a request's scope: a FileSender, if the connection allows one.
FILE_SENDER = "weightsvc.file_sender"
# In a request's scope: the id of the Unix user who opened the connection, or None if that is not known.
PEER_USER = "weightsvc.peer_user"
# In an ASGI message with no body: how many bytes a FileSender has sent in its place.
SENT_BYTES = "weightsvc.sent_bytes"

_MAX_HEAD_BYTES = 1 << 20
# httptools keeps positions in a URL as 16 bits.
_MAX_PARSED_URL_BYTES = 2**16 - 1
# A thread waits this long for a client to take more. After that, the event loop does the waiting.
_THREAD_WAIT_MILLISECONDS = 5


class LimitedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP, with limits for clients that stall.

    By itself, uvicorn waits for ever for the head of a request, of any size, and for a client to take its
    answer.
    """

    _head_deadline: asyncio.TimerHandle | None = None
    _write_deadline: asyncio.TimerHandle | None = None
    # How much of a request's head has arrived, or None while a body is being received.
    _head_bytes: int | None = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._peer_user = user_of_peer(self.client, self.server)
        self._start_head_deadline()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes and self._head_bytes > _MAX_HEAD_BYTES:
            self.send_400_response("The head of the request is too large.")
        elif self._head_bytes and self._head_deadline is None:
            self._start_head_deadline()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[PEER_USER] = self._peer_user  # type: ignore[literal-required]
        # This head may have arrived together with the end of the last request, and so not have been counted.
        self._head_bytes = self._head_bytes or 1

    def on_headers_complete(self) -> None:
        _cancel(self._head_deadline)
        self._head_deadline = self._head_bytes = None
        long_query = None
        if len(self.url) > _MAX_PARSED_URL_BYTES:
            self.url, _, long_query = self.url.partition(b"#")[0].partition(b"?")
        super().on_headers_complete()
        # The scope can still be changed, since the request's task starts only after this method returns.
        if long_query is not None:
            self.scope["query_string"] = long_query
        if self.scheme == "http" and self.scope["method"] == "POST":
            self.scope[FILE_SENDER] = FileSender(self.cycle)  # type: ignore[literal-required]

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._head_bytes = 0

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writing(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._write_deadline)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_deadline)
        _cancel(self._write_deadline)
        super().connection_lost(exc)

    def _start_head_deadline(self) -> None:
        self._head_deadline = self.loop.call_later(_stall_seconds(), self.transport.abort)

    def _watch_writing(self, unsent_before: int | None) -> None:
        """Drop the client if it has taken nothing since the last look. It may be as slow as it likes."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._write_deadline = self.loop.call_later(_stall_seconds(), self._watch_writing, unsent)


@functools.cache
def _stall_seconds() -> float:
    return load_settings().stall_seconds


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()


class FilePart(NamedTuple):
    descriptor: int
    offset: int
    size: int


Sendable = bytes | memoryview | FilePart


class FileSender:
    """Sends parts of files from the system's cache straight to the socket, for which ASGI has no way.

    The answer's head must have been sent, and must state a length.
    """

    def __init__(self, cycle: Any) -> None:
        # uvicorn's state of the request.
        self._cycle = cycle

    async def send(self, items: Sequence[Sendable]) -> int:
        """Send the items, and return their size. Drop a client that has gone or stalls, with OSError."""
        try:
            await self._send(deque(items))
        except OSError:
            self._cycle.transport.abort()
            raise
        size = sum(item.size if isinstance(item, FilePart) else len(item) for item in items)
        self._cycle.expected_content_length -= size
        return size

    async def _send(self, unsent: deque[Sendable]) -> None:
        transport = self._cycle.transport
        # What uvicorn still holds, such as the answer's head, must go first.
        async with asyncio.timeout(_stall_seconds()):
            while transport.get_write_buffer_size() and not transport.is_closing():
                await asyncio.sleep(0.001)
        if transport.is_closing():
            raise ConnectionResetError
        # Use a copy of the descriptor. If the transport closes its own, another client may get that number.
        connection = os.dup(transport.get_extra_info("socket").fileno())
        try:
            while not await run_in_threadpool(_send_while_taken, connection, unsent):
                async with asyncio.timeout(_stall_seconds()):
                    await _until_writable(connection)
        finally:
            os.close(connection)


def _send_while_taken(connection: int, unsent: deque[Sendable]) -> bool:
    """Send and remove items for as long as the client keeps up. Return whether all were sent."""
    poller = select.poll()
    poller.register(connection, select.POLLOUT)
    while unsent:
        try:
            rest = _send_some(connection, unsent[0])
        except BlockingIOError:
            if not poller.poll(_THREAD_WAIT_MILLISECONDS):
                return False
            continue
        if rest is None:
            unsent.popleft()
        else:
            unsent[0] = rest
    return True


def _send_some(connection: int, item: Sendable) -> Sendable | None:
    """Send as much of an item as the socket takes, and return the rest, if there is any."""
    if not isinstance(item, FilePart):
        count = os.write(connection, item)
        return memoryview(item)[count:] if count < len(item) else None
    count = os.sendfile(connection, item.descriptor, item.offset, item.size)
    if count == 0:
        raise OSError("a file was cut short while it was being sent")
    return FilePart(item.descriptor, item.offset + count, item.size - count) if count < item.size else None


async def _until_writable(connection: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(connection, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_writer(connection)
