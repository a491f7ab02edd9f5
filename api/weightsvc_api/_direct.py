"""Reading a whole small variable without FastAPI's routing, which would take longer than the read."""

import functools

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from weightsvc import AccessError
from weightsvc._checkpoint.dtypes import DTYPES
from weightsvc._store.version_reader import read_small
from weightsvc_api._access import admit, memo_of, persistence_of
from weightsvc_api._conditional import SMALL_BYTES, entity_headers
from weightsvc_api._lanes import QuickLane
from weightsvc_api._representations import BINARY_TYPE, npy_header
from weightsvc_api._routes.variables import READING, headers_of_values

_FORMATS = {b"": "npy", b"format=npy": "npy", b"format=raw": "raw"}
_FOR_THE_ROUTE = frozenset({b"content-length", b"transfer-encoding", b"range", b"if-none-match"})


class DirectReads:
    """It answers only where all goes well. The route gets the rest, and so words every refusal."""

    def __init__(self, app: ASGIApp, lane: QuickLane) -> None:
        self._app, self._lane = app, lane
        self._role = (READING.openapi_extra or {})["x-role"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (answer := scope.get("method") == "GET" and self._answer(scope)):
            return await self._app(scope, receive, send)
        scope["route"] = READING
        await send({"type": "http.response.start", "status": 200, "headers": answer[0]})
        return await send({"type": "http.response.body", "body": answer[1]})

    def _answer(self, scope: Scope) -> tuple[list[tuple[bytes, bytes]], bytes] | None:
        format = _FORMATS.get(scope["query_string"])
        found = READING.path_regex.match(scope["path"].removeprefix(scope.get("root_path", "")))
        if not (format and found and _FOR_THE_ROUTE.isdisjoint(dict(scope["headers"]))):
            return None
        model, version, name = found.group("model", "version", "name")
        request = Request({**scope, "path_params": {"model": model}})
        try:
            admit(request, self._role)
        except AccessError:
            return None
        if (known := memo_of(request).get((model, version))) is None:
            return None
        ref, digest = known
        read = functools.partial(read_small, persistence_of(request), ref, digest, name, SMALL_BYTES)
        if (variable := self._lane.attempt(read)) is None:
            return None
        name, dtype, shape, body = variable
        if format == "npy":
            body = npy_header(DTYPES[dtype], shape) + body
        headers = headers_of_values(digest, name, dtype, shape, (None, None, format))
        headers |= entity_headers(BINARY_TYPE, len(body))
        return [(key.lower().encode(), value.encode()) for key, value in headers.items()], body
