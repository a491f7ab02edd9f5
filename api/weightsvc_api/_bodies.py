"""Receiving request bodies, within a size and without waiting for ever."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import IO, TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from weightsvc import CorruptionError, FormatError, LimitError
from weightsvc._base.errors import from_os_error
from weightsvc._base.limits import MIB
from weightsvc._io.files import File
from weightsvc._io.local import LocalFile
from weightsvc._registry.protocol import MAX_JSON_BODY_BYTES

T = TypeVar("T")

_DESCRIPTORS = Path("/proc/self/fd")
_LIMIT = "weightsvc.body_limit"
_IN_MEMORY_BYTES = 1 * MIB


class BodyLimits:
    """A body may have MAX_JSON_BODY_BYTES, unless its route allows more."""

    def __init__(self, app: ASGIApp, stall_seconds: float) -> None:
        self._app = app
        self._stall_seconds = stall_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, is_complete = 0, scope["type"] != "http" or scope["method"] in ("GET", "HEAD")

        # It raises HTTPException, the one error that FastAPI lets out of its own reading of a body.
        async def receive_within_limits() -> Message:
            nonlocal received, is_complete
            if is_complete:
                return await receive()
            announced = Headers(scope=scope).get("content-length", "") if received == 0 else ""
            _check_size(scope, int(announced) if announced.isdecimal() else 0)
            try:
                async with asyncio.timeout(self._stall_seconds):
                    message = await receive()
            except TimeoutError:
                detail = f"No more of the request arrived for {self._stall_seconds:g} seconds."
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            received += len(message.get("body", b""))
            is_complete = not message.get("more_body")
            _check_size(scope, received)
            return message

        await self._app(scope, receive if is_complete else receive_within_limits, send)


def _check_size(scope: Scope, size: int) -> None:
    if size > (limit := scope.get(_LIMIT, MAX_JSON_BODY_BYTES)):
        raise HTTPException(413, f"The body has at least {size} bytes; the limit here is {limit}.")


@contextlib.asynccontextmanager
async def spooled_body(request: Request, limit: int) -> AsyncIterator[IO[bytes]]:
    """Receive a whole body into a temporary file, so that a slow sender holds no thread and little memory."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, buffering=0) as file:
        await _receive_into(file, request, limit)
        yield file


async def with_body_as_file(request: Request, use: Callable[[File], T]) -> T:
    """Receive a body that is a file, and hand it to `use` in a thread. What is wrong with it is a 400."""

    def run(path: Path) -> T:
        try:
            return use(LocalFile(path, path.stat()))
        except (CorruptionError, FormatError, LimitError) as error:
            kind = LimitError if isinstance(error, LimitError) else FormatError
            raise kind(str(error).replace(str(path), "the body")) from None

    # Where the system allows, the file has no name, so that a crash cannot leave it behind.
    is_nameless = _DESCRIPTORS.is_dir()
    with (tempfile.TemporaryFile if is_nameless else tempfile.NamedTemporaryFile)(buffering=0) as file:
        await _receive_into(file, request, request.app.state.settings.max_file_bytes)
        return await run_in_threadpool(
            run, _DESCRIPTORS / str(file.fileno()) if is_nameless else Path(file.name)
        )


async def _receive_into(file: IO[bytes], request: Request, limit: int) -> None:
    request.scope[_LIMIT] = limit
    pending = bytearray()
    async for piece in request.stream():
        pending += piece
        if len(pending) >= _IN_MEMORY_BYTES:
            await run_in_threadpool(_append, file, pending)
    _append(file, pending)
    file.seek(0)


def _append(file: IO[bytes], pending: bytearray) -> None:
    try:
        while pending:
            del pending[: file.write(pending)]
    except OSError as error:
        raise from_os_error(error, f"keep the request's body in {tempfile.gettempdir()}") from error
