"""Keeping a server that asks for no token to the people on its own machine.

Listening on loopback is not enough: any web page can make its visitor's browser send requests there.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from weightsvc_api._problems import problem, respond


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def foreign_sign(scope: Scope) -> str | None:
    """Say what shows that a request comes from elsewhere, or return None."""
    headers = Headers(scope=scope)
    host, origin = headers.get("host", ""), headers.get("origin")
    if scope.get("client") and not is_loopback(scope["client"][0]):
        return f"it comes from {scope['client'][0]}"
    try:
        if not is_loopback(urlsplit(f"//{host}").hostname or ""):
            return f"its Host is {host!r:.100}"
        if origin is not None and urlsplit(origin).netloc.lower() != host.lower():
            return f"its Origin is {origin!r:.100}"
    except ValueError:
        return "its Host or Origin is malformed"
    return None


class LoopbackOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and (sign := foreign_sign(scope)):
            detail = f"This server answers only its own machine, and refuses the request: {sign}."
            answer = respond(problem(403, "access", detail))
        await answer(scope, receive, send)
