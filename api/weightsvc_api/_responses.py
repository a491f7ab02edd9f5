"""Sending values: with ETag and Range, and if they are long, while they are read and in bounded memory.

A route describes its answer as a `Representation`. `prepare` picks the bytes that the request wants, and
reads them if they are few. `deliver` turns the result into a response, which for a long answer is a `stream`.
"""

import asyncio
import contextlib
import itertools
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send
from xxhash import xxh3_128_hexdigest

from weightsvc import WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._formats.virtual_files import VirtualFile
from weightsvc._registry.protocol import BINARY_TYPE, Buffers, join_small
from weightsvc_api._connections import SENT_BYTES, FileSender, Sendable
from weightsvc_api._problems import log

# Up to this size, an answer is read and sent at once.
SMALL_BYTES = 64 * 1024
# A longer answer is read in batches of about this size.
BATCH_BYTES = 2 * MIB
# A request for several ranges gets the whole answer, as RFC 9110 allows.
_ONE_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)


class Representation(NamedTuple):
    """The body of an answer, of which nothing has been read yet."""

    media_type: str
    size: int
    # Given the position of a first byte and of the end, it yields those bytes batch by batch.
    read: Callable[[int, int], Iterator[Buffers]]


class LongAnswer(NamedTuple):
    batches: Iterator[Buffers]
    status: int
    headers: Mapping[str, str]


def representation_of(file: VirtualFile) -> Representation:
    def read(first: int, end: int) -> Iterator[Buffers]:
        return map(join_small, file.read(first, end, BATCH_BYTES))

    return Representation(BINARY_TYPE, file.size, read)


def cache_headers(*identity: object) -> dict[str, str]:
    """Return the headers for bytes that depend on nothing but `identity`. A cache must ask each time."""
    return etag_headers(xxh3_128_hexdigest(repr(identity).encode()))


def etag_headers(etag: str) -> dict[str, str]:
    return {"ETag": f'"{etag}"', "Cache-Control": "private, no-cache"}


def attachment_headers(path: str) -> dict[str, str]:
    """Return the headers for a user's file. A browser must never show it, since it could hold a script."""
    return {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}",
        "Content-Security-Policy": "sandbox",
        "X-Content-Type-Options": "nosniff",
    }


def entity_headers(media_type: str, size: int) -> dict[str, str]:
    return {"Accept-Ranges": "bytes", "Content-Type": media_type, "Content-Length": str(size)}


def is_known_to_client(request: Request, etag: str) -> bool:
    """Return whether the request's If-None-Match names this ETag."""
    known = request.headers.get("if-none-match", "").split(",")
    return any(tag.strip().removeprefix("W/") in (etag, "*") for tag in known)


async def answer(request: Request, body: Representation, headers: Mapping[str, str]) -> Response:
    """Answer with a body, with the range of it that was asked for, or with 304. `headers` holds its ETag."""
    if is_known_to_client(request, headers["ETag"]):
        return Response(status_code=304, headers=headers)
    return await deliver(await run_in_threadpool(prepare, request, body, headers))


def prepare(request: Request, body: Representation, headers: Mapping[str, str]) -> Response | LongAnswer:
    """Pick the range that was asked for, and read it if it is short. This needs a thread."""
    wanted = _wanted_range(request, headers["ETag"], body.size)
    first, end = wanted or (0, body.size)
    status, all_headers = 200, {**headers, **entity_headers(body.media_type, end - first)}
    if wanted:
        status = 206
        all_headers["Content-Range"] = f"bytes {first}-{end - 1}/{body.size}"
    if request.method == "HEAD":
        return Response(headers=all_headers)
    batches = body.read(first, end)
    if end - first <= SMALL_BYTES:
        return Response(b"".join(itertools.chain.from_iterable(batches)), status, all_headers)
    return LongAnswer(batches, status, all_headers)


async def deliver(prepared: Response | LongAnswer) -> Response:
    if isinstance(prepared, LongAnswer):
        return await stream(prepared.batches, prepared.status, prepared.headers)
    return prepared


def _wanted_range(request: Request, etag: str, size: int) -> tuple[int, int] | None:
    """Return the first byte and the end that Range asks for, or None if the whole is to be sent."""
    match = _ONE_RANGE.fullmatch(request.headers.get("range", ""))
    if request.method != "GET" or not match or request.headers.get("if-range", etag) != etag:
        return None
    before_dash, after_dash = match.groups()
    if before_dash and after_dash:
        if int(after_dash) < int(before_dash):
            return None
        first, end = int(before_dash), min(int(after_dash) + 1, size)
    elif before_dash:
        first, end = int(before_dash), size
    elif after_dash:
        first, end = max(size - int(after_dash), 0), size
    else:
        return None
    if first >= size:
        detail = f"The range starts at byte {first}, but the answer has {size} bytes."
        raise HTTPException(416, detail, {"Content-Range": f"bytes */{size}"})
    return first, end


async def stream(
    batches: Iterator[Sequence[Sendable]],
    status: int,
    headers: Mapping[str, str],
    file_sender: FileSender | None = None,
) -> Response:
    """Return a response that reads each batch in a thread and sends it. Parts of files need `file_sender`.

    The first batch is read before the head is sent, so an error in it can still become a problem document.
    """
    first = await run_in_threadpool(next, batches, None)
    return _StreamedResponse(first or [], batches, status, headers, file_sender)


class _StreamedResponse(Response):
    def __init__(
        self,
        first: Sequence[Sendable],
        rest: Iterator[Sequence[Sendable]],
        status: int,
        headers: Mapping[str, str],
        file_sender: FileSender | None,
    ) -> None:
        self.status_code = status
        self.background = None
        self.init_headers(headers)
        self._batch: Sequence[Sendable] | None = first
        self._rest = rest
        self._file_sender = file_sender

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        disconnect = asyncio.create_task(wait_for_disconnect(receive))
        try:
            await self._send_body(send, disconnect)
        except WeightsvcError as error:
            # Returning with the body unfinished makes uvicorn cut the connection, which the client notices.
            log.error("Cut off an answer. %s", error)
        finally:
            disconnect.cancel()
            # The generator may hold files open. Closing it raises ValueError while a thread still runs it.
            if isinstance(self._rest, Generator):
                with contextlib.suppress(ValueError):
                    self._rest.close()

    async def _send_body(self, send: Send, disconnect: asyncio.Task[None]) -> None:
        while self._batch is not None:
            if self._file_sender:
                try:
                    size = await self._file_sender.send(self._batch)
                except OSError:
                    await disconnect
                    return
                await send({"type": "http.response.body", "more_body": True, SENT_BYTES: size})
            else:
                # The last, empty send waits until the socket has taken the batch, so memory holds only one.
                for data in (*self._batch, b""):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            if disconnect.done():
                return
            self._batch = await run_in_threadpool(next, self._rest, None)
        await send({"type": "http.response.body", "body": b""})


async def wait_for_disconnect(receive: Receive) -> None:
    """Return once the client has gone, or its connection has failed in any other way."""
    with contextlib.suppress(Exception):
        while (await receive())["type"] != "http.disconnect":
            pass
