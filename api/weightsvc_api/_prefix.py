"""Serving behind a proxy under a path prefix, whether or not the proxy takes that off."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class UnderPrefix:
    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # The page's links are relative, so it needs its slash.
            if scope["path"] == self._prefix:
                return await RedirectResponse(f"{self._prefix}/")(scope, receive, send)
            if not scope["path"].startswith(f"{self._prefix}/"):
                scope["path"] = self._prefix + scope["path"]
            scope["root_path"] = self._prefix
        return await self._app(scope, receive, send)
