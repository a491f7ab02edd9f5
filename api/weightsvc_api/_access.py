"""Who is asking, and what they may do."""

import hmac
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import unquote

from fastapi import Depends, Request
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from weightsvc import AccessError, WeightsvcError
from weightsvc._base.errors import UnauthenticatedError
from weightsvc._registry import protocol
from weightsvc._registry.access import EVERY_MODEL, Actor, Grant, Role, Token, hash_of, local_user
from weightsvc._store.catalog import tokens
from weightsvc._store.persistence import Persistence
from weightsvc._store.store import Store
from weightsvc_api._memo import ARRIVED, Memo, Memos
from weightsvc_api._origins import sign_of_outside_origin
from weightsvc_api._problems import describe, respond
from weightsvc_api._settings import Settings
from weightsvc_api._strictness import refuse_unread_input

_CALLER, _IS_ADMITTED = "weightsvc.caller", "weightsvc.is_admitted"
_USER_HEADER, _MAX_NAME_LENGTH = protocol.USER_HEADER.lower().encode(), 128
_EVERYTHING = Grant("admin")
# What holds no data. Supervisors and the page that asks for a token must reach these without one.
_PUBLIC = ("/", "/healthz", "/readyz", "/docs", "/openapi.json")


class Caller(NamedTuple):
    grant: Grant
    # For the log.
    token_id: str | None
    memo: Memo
    # For the history.
    name: str | None


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, persistence: Persistence) -> None:
        self._app, self._persistence, self._no_auth = app, persistence, settings.no_auth
        self._memos = Memos(persistence.database)
        self._admin_hash = settings.admin_token and hash_of(settings.admin_token.get_secret_value())
        self._asks_for_tokens = asks_for_tokens(settings, persistence)
        self._user = None if settings.no_auth else local_user()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            if (path or "/") in _PUBLIC or path.startswith("/static/"):
                await self._check_public(scope, headers)
                return await self._app(scope, receive, send)
            scope[_CALLER] = await self._identify(scope, headers)
        except WeightsvcError as error:
            return await respond(describe(error))(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _check_public(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        """The catalog is asked only before a refusal, so that /healthz does not wait for it."""
        if not self._asks_for_tokens and self._sign_of_outside_origin(scope, headers):
            await run_in_threadpool(self._look_up, None)
            if not self._asks_for_tokens:
                self._refuse_outside_origin(scope, headers)

    async def _identify(self, scope: Scope, headers: dict[bytes, bytes]) -> Caller:
        memo = self._memos.current(scope.get(ARRIVED))
        scheme, _, secret = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        hashed = hash_of(secret.strip()) if scheme.lower() == "bearer" else None
        if self._admin_hash and hashed and hmac.compare_digest(hashed, self._admin_hash):
            return Caller(_EVERYTHING, "admin", memo, "admin")
        token = None
        if not self._no_auth and (hashed or not self._asks_for_tokens):
            if (found := memo.get(("token", hashed))) is None:
                memo.put(("token", hashed), found := [await run_in_threadpool(self._look_up, hashed)])
            [token] = found
        if not self._asks_for_tokens:
            self._refuse_outside_origin(scope, headers)
            # Where anyone may do anything, a caller's own word will do.
            claimed = unquote(headers.get(_USER_HEADER, b"").decode("latin-1"))[:_MAX_NAME_LENGTH]
            return Caller(
                _EVERYTHING, None, memo, claimed if claimed and claimed.isprintable() else self._user
            )
        if token is None:
            advice = "Send one as `Authorization: Bearer TOKEN`."
            raise UnauthenticatedError(
                "The token is not known here." if hashed else f"This server needs a token. {advice}"
            )
        if token.revoked or (token.expires and token.expires <= datetime.now(UTC)):
            raise UnauthenticatedError(
                f"The token {token.id} {'was revoked' if token.revoked else 'has expired'}."
            )
        return Caller(Grant(token.role, token.models), token.id, memo, token.name or token.id)

    def _look_up(self, hashed: bytes | None) -> Token | None:
        with self._persistence.reading() as connection:
            if not self._no_auth and not self._asks_for_tokens and tokens.were_ever_made(connection):
                self._asks_for_tokens = True
            return tokens.find(connection, hashed) if hashed else None

    def _sign_of_outside_origin(self, scope: Scope, headers: dict[bytes, bytes]) -> str | None:
        client = scope["client"][0] if scope.get("client") else None
        host = (self._no_auth and headers.get(b"x-forwarded-host")) or headers.get(b"host", b"")
        origin = headers[b"origin"].decode("latin-1") if b"origin" in headers else None
        return sign_of_outside_origin(client, host.decode("latin-1"), origin, any_machine=self._no_auth)

    def _refuse_outside_origin(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        if sign := self._sign_of_outside_origin(scope, headers):
            whom = "no other site's pages" if self._no_auth else "only its own machine"
            raise AccessError(
                f"This server asks for no token, so it answers {whom}. It refuses the request: {sign}."
            )


def asks_for_tokens(settings: Settings, persistence: Persistence) -> bool:
    with persistence.reading() as connection:
        return not settings.no_auth and (
            settings.admin_token is not None or tokens.were_ever_made(connection)
        )


def caller_of(scope: Scope) -> Caller | None:
    return scope.get(_CALLER)


def grant_of(request: Request) -> Grant:
    caller: Caller = request.scope[_CALLER]
    return caller.grant


def memo_of(request: Request) -> Memo:
    caller: Caller = request.scope[_CALLER]
    return caller.memo


def store_of(request: Request) -> Store:
    return Store(persistence_of(request), grant_of(request).models, _actor_of(request))


def persistence_of(request: Request) -> Persistence:
    if _IS_ADMITTED not in request.scope:
        raise RuntimeError("Only a route that has stated its role gets the store.")
    persistence: Persistence = request.app.state.persistence
    return persistence


def require_model(request: Request, model: str) -> None:
    grant = grant_of(request)
    if not grant.sees(model):
        raise AccessError(f"The token is for the models {grant.models!r}, and not for {model!r:.200}.")


def _actor_of(request: Request) -> Actor:
    caller, key = request.scope[_CALLER], request.headers.get(protocol.REQUEST_HEADER)
    # A key counts only for the same request of the same caller.
    identity = repr(
        (key, caller.token_id, request.method, request.scope["path"], request.scope["query_string"])
    )
    return Actor(caller.name, hash_of(identity).hex()[:32] if key else None)


def admit(request: Request, role: Role, *, everywhere: bool = False) -> None:
    grant = grant_of(request)
    if not grant.includes(role):
        raise AccessError(f"This needs a token with the role {role!r}, but this one has {grant.role!r}.")
    if everywhere and grant.models != EVERY_MODEL:
        raise AccessError(f"This concerns every model, but the token is for {grant.models!r} only.")
    if "model" in request.path_params:
        require_model(request, request.path_params["model"])
    request.scope[_IS_ADMITTED] = True


def _requirement(role: Role, *, everywhere: bool) -> Callable[[Request], Awaitable[None]]:
    async def require(request: Request) -> None:
        admit(request, role, everywhere=everywhere)
        refuse_unread_input(request)

    return require


def _needs(role: Role, *, everywhere: bool = False, **openapi: Any) -> dict[str, Any]:
    return {
        "dependencies": [Depends(_requirement(role, everywhere=everywhere))],
        "openapi_extra": {"security": [{"token": []}], "x-role": role, **openapi},
    }


BINARY: dict[str, Any] = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

# Keyword arguments for a route.
READ, WRITE, ADMIN = _needs("read"), _needs("write"), _needs("admin")
WRITE_BYTES = _needs("write", requestBody={"required": True, "content": BINARY})
ADMIN_OF_ALL = _needs("admin", everywhere=True)
