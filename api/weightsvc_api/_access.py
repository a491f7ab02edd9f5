"""Who is asking, and what they may do.

`Authentication` runs before routing. It finds the `Caller` of each request, or refuses the request. Each
route then states the role that it needs, with `**READ`, `**WRITE` and the like. Only a route that has done so
gets the store from `store_of`, so one that forgets fails, and is not left open.

A server that asks for no token answers only its own machine. Listening on loopback is not enough for that,
because any web page can make its visitor's browser send requests there. So it also checks Host and Origin.
"""

import functools
import hmac
import ipaddress
from collections.abc import Hashable
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from cachetools import FIFOCache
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
from weightsvc_api._bodies import BINARY_CONTENT, refuse_unread_input
from weightsvc_api._middleware import route_path
from weightsvc_api._problems import describe, respond
from weightsvc_api._settings import Settings

# Keys in a request's scope.
_CALLER = "weightsvc.caller"
_IS_ADMITTED = "weightsvc.is_admitted"

# These hold no data. Supervisors, and the web page that asks for a token, must reach them without one.
_PUBLIC_PATHS = ("", "/", "/healthz", "/readyz", "/docs", "/openapi.json")
_USER_HEADER = protocol.USER_HEADER.lower().encode()
_MAX_USER_LENGTH = 128
_FULL_ACCESS = Grant("admin")
_CACHED_ITEMS = 16_384

_Headers = dict[bytes, bytes]


class CatalogCache:
    """What has been looked up in one state of the catalog. Only the event loop uses it."""

    def __init__(self) -> None:
        # By the hash of a secret: its token, or None if there is none.
        self.tokens: FIFOCache[bytes | None, Token | None] = FIFOCache(_CACHED_ITEMS)
        # By a model and a selector: the version's ref and digest.
        self.versions: FIFOCache[tuple[str, str], tuple[str, str]] = FIFOCache(_CACHED_ITEMS)


class Caller(NamedTuple):
    grant: Grant
    # The log shows the token's id, and the history shows the name.
    token_id: str | None
    name: str | None
    # The cache for the state that the catalog had when the request arrived.
    cache: CatalogCache


class Authentication:
    """Middleware that puts the `Caller` into each request's scope, or answers with a refusal."""

    def __init__(self, app: ASGIApp, settings: Settings, persistence: Persistence) -> None:
        self._app = app
        self._persistence = persistence
        self._no_auth = settings.no_auth
        self._admin_hash = hash_of(settings.admin_token.get_secret_value()) if settings.admin_token else None
        # This becomes true for good once any process makes a token.
        self._asks_for_tokens = asks_for_tokens(settings, persistence)
        self._local_user = None if settings.no_auth else local_user()
        self._cache = CatalogCache()
        self._cached_state: Hashable = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers, path = dict(scope["headers"]), route_path(scope)
            try:
                if path in _PUBLIC_PATHS or path.startswith("/static/"):
                    await self._check_public_request(scope, headers)
                else:
                    scope[_CALLER] = await self._identify(scope, headers)
            except WeightsvcError as error:
                return await respond(describe(error))(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _check_public_request(self, scope: Scope, headers: _Headers) -> None:
        """Refuse a request from outside, unless the server asks for tokens."""
        if self._asks_for_tokens or not self._sign_of_outsider(scope, headers):
            return
        # The catalog is asked only now, before a refusal, so that /healthz does not wait for it.
        await run_in_threadpool(self._look_up, None)
        if not self._asks_for_tokens:
            self._refuse_outsider(scope, headers)

    async def _identify(self, scope: Scope, headers: _Headers) -> Caller:
        cache = self._current_cache()
        scheme, _, secret = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        hashed = hash_of(secret.strip()) if scheme.lower() == "bearer" else None
        if self._admin_hash and hashed and hmac.compare_digest(hashed, self._admin_hash):
            return Caller(_FULL_ACCESS, "admin", "admin", cache)

        token = await self._find_token(hashed, cache)
        if not self._asks_for_tokens:
            self._refuse_outsider(scope, headers)
            return Caller(_FULL_ACCESS, None, self._claimed_user(headers), cache)
        if hashed is None:
            raise UnauthenticatedError(
                "This server needs a token. Send one as `Authorization: Bearer TOKEN`."
            )
        if token is None:
            raise UnauthenticatedError("The token is not known here.")
        if token.revoked:
            raise UnauthenticatedError(f"The token {token.id} was revoked.")
        if token.expires and token.expires <= datetime.now(UTC):
            raise UnauthenticatedError(f"The token {token.id} has expired.")
        return Caller(Grant(token.role, token.models), token.id, token.name or token.id, cache)

    def _current_cache(self) -> CatalogCache:
        """Return the cache, or a new one if the catalog may have changed.

        A request takes its cache before it looks anything up, so nothing in a cache is older than its state.
        """
        state = self._persistence.database.stamp()
        if state is None or state != self._cached_state:
            self._cache, self._cached_state = CatalogCache(), state
        return self._cache

    async def _find_token(self, hashed: bytes | None, cache: CatalogCache) -> Token | None:
        # While the server asks for no token, even a request without one looks whether a token has been made.
        if self._no_auth or (hashed is None and self._asks_for_tokens):
            return None
        if hashed not in cache.tokens:
            cache.tokens[hashed] = await run_in_threadpool(self._look_up, hashed)
        return cache.tokens[hashed]

    def _look_up(self, hashed: bytes | None) -> Token | None:
        """Return the token with this hash, and notice if the registry has got its first token."""
        with self._persistence.reading() as connection:
            if not self._no_auth and not self._asks_for_tokens and tokens.were_ever_made(connection):
                self._asks_for_tokens = True
            return tokens.find(connection, hashed) if hashed else None

    def _claimed_user(self, headers: _Headers) -> str | None:
        """Return the name that the caller gives. Where anyone may do anything, that needs no proof."""
        claimed = unquote(headers.get(_USER_HEADER, b"").decode("latin-1"))[:_MAX_USER_LENGTH]
        return claimed if claimed and claimed.isprintable() else self._local_user

    def _refuse_outsider(self, scope: Scope, headers: _Headers) -> None:
        if sign := self._sign_of_outsider(scope, headers):
            whom = "no other site's pages" if self._no_auth else "only its own machine"
            raise AccessError(
                f"This server asks for no token, so it answers {whom}. It refuses the request: {sign}."
            )

    def _sign_of_outsider(self, scope: Scope, headers: _Headers) -> str | None:
        client = scope["client"][0] if scope.get("client") else None
        host = headers.get(b"host", b"")
        if self._no_auth:
            host = headers.get(b"x-forwarded-host") or host
        origin = headers[b"origin"].decode("latin-1") if b"origin" in headers else None
        return _sign_of_outsider(client, host.decode("latin-1"), origin, any_machine=self._no_auth)


@functools.lru_cache(256)
def _sign_of_outsider(client: str | None, host: str, origin: str | None, *, any_machine: bool) -> str | None:
    """Return a clause that says what shows a request to come from another machine or site, or None."""
    try:
        if not any_machine and client is not None and not is_loopback(client):
            return f"it comes from {client}"
        if not any_machine and not is_loopback(urlsplit(f"//{host}").hostname or ""):
            return f"its Host is {host!r:.100}"
        if origin is not None and urlsplit(origin).netloc.lower() != host.lower():
            return f"its Origin is {origin!r:.100}"
    except ValueError:
        return "its Host or Origin is malformed"
    return None


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def asks_for_tokens(settings: Settings, persistence: Persistence) -> bool:
    """Return whether requests need a token. They do for good once the registry has had one."""
    with persistence.reading() as connection:
        has_tokens = settings.admin_token is not None or tokens.were_ever_made(connection)
    return has_tokens and not settings.no_auth


# What the routes use.


def caller_in(scope: Scope) -> Caller | None:
    """Return the caller, or None for a request that was public or refused."""
    return scope.get(_CALLER)


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope[_CALLER]
    return caller


def store_of(request: Request) -> Store:
    """Return the store as the caller may see it. It records changes under the caller's name."""
    return Store(persistence_of(request), caller_of(request).grant.models, _actor_of(request))


def persistence_of(request: Request) -> Persistence:
    if _IS_ADMITTED not in request.scope:
        raise RuntimeError("Only a route that has stated its role gets the store.")
    persistence: Persistence = request.app.state.persistence
    return persistence


def require_model(request: Request, model: str) -> None:
    """Raise AccessError unless the caller's token covers the model."""
    grant = caller_of(request).grant
    if not grant.sees(model):
        raise AccessError(f"The token is for the models {grant.models!r}, and not for {model!r:.200}.")


def _actor_of(request: Request) -> Actor:
    caller, key = caller_of(request), request.headers.get(protocol.REQUEST_HEADER)
    if not key:
        return Actor(caller.name)
    # An idempotency key counts only for the same request of the same caller.
    identity = key, caller.token_id, request.method, request.scope["path"], request.scope["query_string"]
    return Actor(caller.name, hash_of(repr(identity)).hex()[:32])


def _needs(role: Role, *, for_every_model: bool = False, **openapi: Any) -> dict[str, Any]:
    """Return the keyword arguments that make a route require a role, and say so in its OpenAPI entry."""

    async def admit(request: Request) -> None:
        grant = caller_of(request).grant
        if not grant.includes(role):
            raise AccessError(f"This needs a token with the role {role!r}, but this one has {grant.role!r}.")
        if for_every_model and grant.models != EVERY_MODEL:
            raise AccessError(f"This concerns every model, but the token is for {grant.models!r} only.")
        if "model" in request.path_params:
            require_model(request, request.path_params["model"])
        request.scope[_IS_ADMITTED] = True
        refuse_unread_input(request)

    return {
        "dependencies": [Depends(admit)],
        "openapi_extra": {"security": [{"token": []}], "x-role": role, **openapi},
    }


READ = _needs("read")
WRITE = _needs("write")
# For a route that reads a binary body by itself.
WRITE_BYTES = _needs("write", requestBody={"required": True, "content": BINARY_CONTENT})
ADMIN = _needs("admin")
ADMIN_OF_ALL = _needs("admin", for_every_model=True)
