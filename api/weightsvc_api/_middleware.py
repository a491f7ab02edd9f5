"""The small layers around the routes: the path prefix, default headers, the protocol check and refs' URLs."""

import re

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from weightsvc._registry import protocol
from weightsvc_api._problems import describe, respond

_CACHE_CONTROL = b"cache-control"
_PROTOCOL_HEADER = protocol.PROTOCOL_HEADER.lower().encode()
_OUR_PROTOCOL = str(protocol.PROTOCOL).encode()
_REF = re.compile(
    r"/(?P<model>[A-Za-z0-9][A-Za-z0-9._-]*)(:(?P<tag>[A-Za-z0-9._-]+)|(?P<digest>@[0-9a-fA-F]+))"
)


def route_path(scope: Scope) -> str:
    """Return a request's path without the prefix under which the server runs."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


class UnderPrefix:
    """Serves under a path prefix, whether or not the proxy in front takes that prefix off."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # The web page's links are relative, so its URL must end in a slash.
            if scope["path"] == self._prefix:
                return await RedirectResponse(f"{self._prefix}/")(scope, receive, send)
            if not scope["path"].startswith(f"{self._prefix}/"):
                scope["path"] = self._prefix + scope["path"]
            scope["root_path"] = self._prefix
        return await self._app(scope, receive, send)


class DefaultHeaders:
    """States the protocol in every answer, and forbids caches to keep one unless its route says otherwise.

    Any answer may change, or depend on the token.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = [*message["headers"], (_PROTOCOL_HEADER, _OUR_PROTOCOL)]
                if _CACHE_CONTROL not in dict(headers):
                    headers.append((_CACHE_CONTROL, b"no-store"))
                message["headers"] = headers
            await send(message)

        await self._app(scope, receive, send_with_headers)


class ProtocolCheck:
    """Refuses a request that states another protocol than ours. One that states none, like curl's, passes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stated = dict(scope.get("headers", ())).get(_PROTOCOL_HEADER, _OUR_PROTOCOL)
        if stated != _OUR_PROTOCOL:
            error = protocol.mismatch(stated.decode("latin-1"), str(protocol.PROTOCOL))
            return await respond(describe(error))(scope, receive, send)
        return await self._app(scope, receive, send)


class RefsToPage:
    """Leads a browser from /MODEL:VERSION to that version in the web page.

    This needs no token, since it does not look whether the version exists.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") in ("GET", "HEAD") and (ref := _REF.fullmatch(route_path(scope))):
            view = f"./#/{ref['model']}/{ref['tag'] or ref['digest']}"
            return await RedirectResponse(view)(scope, receive, send)
        return await self._app(scope, receive, send)
