"""Taking in a request: its body within a size and a time, and no input that the route would ignore."""

import asyncio
import contextlib
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import IO, Any, TypeVar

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
from weightsvc._registry.protocol import BINARY_TYPE, MAX_JSON_BODY_BYTES

T = TypeVar("T")

# How OpenAPI describes a binary body.
BINARY_CONTENT: dict[str, Any] = {BINARY_TYPE: {"schema": {"type": "string", "format": "binary"}}}

# In a request's scope: the size that its route allows for the body.
_LIMIT = "weightsvc.body_limit"
_IN_MEMORY_BYTES = 1 * MIB
_DESCRIPTORS = Path("/proc/self/fd")


def refuse_unread_input(request: Request) -> None:
    """Raise FormatError for a parameter or a body that the route would not read.

    FastAPI would ignore them, and a misspelt `dry_run` would then delete versions.
    """
    route = request.scope["route"]
    known = [field.alias for field in route.dependant.query_params]
    advice = f"This route takes {', '.join(known)} in its query." if known else "This route takes no query."
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in known:
            raise FormatError(f"The parameter {name!r:.80} is not known. {advice}")
        if count > 1:
            raise FormatError(f"The parameter {name!r} is given {count} times. Join a list with commas.")
    has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
    if has_body and route.body_field is None and "requestBody" not in route.openapi_extra:
        raise FormatError(f"The request has a body, which would not be read. {advice}")


class BodyLimits:
    """Middleware that refuses a body that stalls, or exceeds its route's limit or else MAX_JSON_BODY_BYTES.

    It raises HTTPException, which is the only error that FastAPI lets out of its own reading of a body.
    """

    def __init__(self, app: ASGIApp, stall_seconds: float) -> None:
        self._app = app
        self._stall_seconds = stall_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        received, is_complete = 0, False

        async def receive_within_limits() -> Message:
            nonlocal received, is_complete
            if is_complete:
                return await receive()
            if received == 0:
                announced = Headers(scope=scope).get("content-length", "")
                if announced.isdecimal():
                    _check_size(scope, int(announced))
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

        return await self._app(scope, receive_within_limits, send)


def _check_size(scope: Scope, size: int) -> None:
    limit = scope.get(_LIMIT, MAX_JSON_BODY_BYTES)
    if size > limit:
        raise HTTPException(413, f"The body has at least {size} bytes; the limit here is {limit}.")


@contextlib.asynccontextmanager
async def spooled_body(request: Request, limit: int) -> AsyncIterator[IO[bytes]]:
    """Receive a whole body into a temporary file, so that a slow sender holds no thread and little memory."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, buffering=0) as file:
        await _receive_into(file, request, limit)
        yield file


async def with_body_as_file(request: Request, use: Callable[[File], T]) -> T:
    """Receive a body that is a file, and call `use` on it in a thread."""

    def run(path: Path) -> T:
        try:
            return use(LocalFile(path, path.stat()))
        except (CorruptionError, FormatError, LimitError) as error:
            # A damaged body is the client's fault, so it must not become a CorruptionError with status 500.
            kind = LimitError if isinstance(error, LimitError) else FormatError
            raise kind(str(error).replace(str(path), "the body")) from None

    # Where the system allows, the file has no name, so that a crash cannot leave it behind.
    is_nameless = _DESCRIPTORS.is_dir()
    make_file = tempfile.TemporaryFile if is_nameless else tempfile.NamedTemporaryFile
    with make_file(buffering=0) as file:
        await _receive_into(file, request, request.app.state.settings.max_file_bytes)
        path = _DESCRIPTORS / str(file.fileno()) if is_nameless else Path(file.name)
        return await run_in_threadpool(run, path)


async def _receive_into(file: IO[bytes], request: Request, limit: int) -> None:
    request.scope[_LIMIT] = limit
    pending = bytearray()
    async for data in request.stream():
        pending += data
        if len(pending) >= _IN_MEMORY_BYTES:
            await run_in_threadpool(_move_to_file, pending, file)
    _move_to_file(pending, file)
    file.seek(0)


def _move_to_file(pending: bytearray, file: IO[bytes]) -> None:
    try:
        while pending:
            written = file.write(pending)
            del pending[:written]
    except OSError as error:
        raise from_os_error(error, f"keep the request's body in {tempfile.gettempdir()}") from error
