"""A shortcut for GET of a whole small variable, for which FastAPI's routing takes longer than the read.

It answers only what it can from memory, with no thread and no query. Everything else goes on to the route,
so only the route words refusals. docs/performance.md has what it gains.
"""

from fastapi import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from weightsvc._checkpoint.dtypes import DTYPES
from weightsvc._registry.protocol import BINARY_TYPE
from weightsvc._store.persistence import Persistence
from weightsvc._store.version_reader import read_small
from weightsvc_api._access import caller_in
from weightsvc_api._arrays import npy_header
from weightsvc_api._middleware import route_path
from weightsvc_api._responses import SMALL_BYTES, entity_headers
from weightsvc_api._routes.variables import READ_VARIABLE_ROUTE, headers_of_values

_FORMATS_BY_QUERY = {b"": "npy", b"format=npy": "npy", b"format=raw": "raw"}
_HEADERS_FOR_THE_ROUTE = frozenset({b"content-length", b"transfer-encoding", b"range", b"if-none-match"})


class SmallReads:
    def __init__(self, app: ASGIApp, persistence: Persistence) -> None:
        self._app = app
        self._persistence = persistence

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "GET" and (response := self._answer(scope)):
            # The log and the metrics count it as the route's.
            scope["route"] = READ_VARIABLE_ROUTE
            return await response(scope, receive, send)
        return await self._app(scope, receive, send)

    def _answer(self, scope: Scope) -> Response | None:
        format = _FORMATS_BY_QUERY.get(scope["query_string"])
        path = READ_VARIABLE_ROUTE.path_regex.match(route_path(scope))
        if not (format and path and _HEADERS_FOR_THE_ROUTE.isdisjoint(dict(scope["headers"]))):
            return None
        caller = caller_in(scope)
        if not (caller and caller.grant.includes("read") and caller.grant.sees(path["model"])):
            return None
        version = caller.cache.versions.get((path["model"], path["version"]))
        if version is None:
            return None
        ref, digest = version
        variable = read_small(self._persistence, ref, digest, path["name"], SMALL_BYTES)
        if variable is None:
            return None
        entry, body = variable
        if format == "npy":
            body = npy_header(DTYPES[entry.dtype], entry.shape) + body
        headers = headers_of_values(digest, entry.name, entry.dtype, entry.shape, format)
        return Response(body, headers=headers | entity_headers(BINARY_TYPE, len(body)))
