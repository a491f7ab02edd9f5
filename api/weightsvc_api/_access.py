"""Who is asking, and what they may do.

`Authentication` runs before routing. It finds the `Caller` of each request, or refuses the request. Each
route then states the role that it needs, with `**READ`, `**WRITE` and the like. Only a route that has done so
gets the store from `store_of`, so one that forgets fails, and is not left open.

A server that asks for no token answers only its own Unix user. That user's programs may act for others: a
proxy for its clients, and a browser for any web page. So it also refuses a request that was forwarded, or has
a foreign Host or Origin.
"""

import functools
import hashlib
import hmac
import os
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
from weightsvc_api._connections import PEER_USER
from weightsvc_api._middleware import route_path
from weightsvc_api._peers import is_loopback, user_of_peer
from weightsvc_api._problems import describe, respond
from weightsvc_api._settings import Settings

# Keys in a request's scope.
_CALLER = "weightsvc.caller"
_IS_ADMITTED = "weightsvc.is_admitted"
_JSON_BODY = "weightsvc.json_body"

# These hold no data, and are open to all: to supervisors, and to the web page, which asks for a token or
# shows a refusal.
_PUBLIC_PATHS = ("", "/", "/healthz", "/readyz", "/docs", "/openapi.json")
_USER_HEADER = protocol.USER_HEADER.lower().encode()
# Proxies add these to the requests that they forward.
_PROXY_HEADERS = frozenset(
    b"forwarded via x-forwarded-for x-forwarded-host x-forwarded-port x-forwarded-prefix x-forwarded-proto "
    b"x-forwarded-server x-real-ip x-client-ip true-client-ip cf-connecting-ip".split()
)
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
        if scope["type"] == "http" and not _is_public(route_path(scope)):
            try:
                scope[_CALLER] = await self._identify(scope, dict(scope["headers"]))
            except WeightsvcError as error:
                return await respond(describe(error))(scope, receive, send)
        return await self._app(scope, receive, send)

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
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if self._no_auth:
            if sign := _sign_of_other_site(headers.get(b"x-forwarded-host") or host, origin, any_host=True):
                raise AccessError(
                    "This server asks for no token, so it answers no other site's pages. "
                    f"It refuses the request: {sign}."
                )
            return
        # The headers come first, since an ASGI server may have taken the client's address from them.
        sign = _sign_of_proxy(scope, headers) or _sign_of_other_site(host, origin, any_host=False)
        if sign is None:
            sign = _sign_of_other_user(scope)
        if sign is not None:
            raise AccessError(
                "This server asks for no token, so it answers only its own user on its own machine. "
                f"It refuses the request: {sign}. Its owner can make tokens with `weightsvc token create`, "
                "or let everyone in with --no-auth (WEIGHTSVC_NO_AUTH=1)."
            )


def _is_public(path: str) -> bool:
    return path in _PUBLIC_PATHS or path.startswith("/static/")


def _sign_of_proxy(scope: Scope, headers: _Headers) -> str | None:
    """Return a clause that says what shows a request to have been forwarded, or None."""
    if not _PROXY_HEADERS.isdisjoint(headers):
        name = min(_PROXY_HEADERS.intersection(headers)).decode().title()
        return f"its header {name} shows that a proxy forwarded it"
    # By default nginx adds no header, and names this server as the Host. Only its HTTP gives it away.
    if scope.get("http_version") == "1.0":
        return "it uses HTTP/1.0, as a proxy does"
    return None


@functools.lru_cache(256)
def _sign_of_other_site(host: bytes, origin: bytes | None, *, any_host: bool) -> str | None:
    """Return a clause that says what shows a request to be meant for another site or sent by one, or None."""
    host_text = host.decode("latin-1")
    try:
        if not any_host and not is_loopback(urlsplit(f"//{host_text}").hostname or ""):
            return f"its Host is {host_text!r:.100}"
        if origin is not None:
            origin_text = origin.decode("latin-1")
            if urlsplit(origin_text).netloc.lower() != host_text.lower():
                return f"its Origin is {origin_text!r:.100}"
    except ValueError:
        return "its Host or Origin is malformed"
    return None


def _sign_of_other_user(scope: Scope) -> str | None:
    """Return a clause that says why a request is not known to come from this process's user, or None."""
    client = scope.get("client")
    # Under another server than `weightsvc serve`, nothing says which requests share a connection. The
    # client's port does not, since another user may have it next.
    user = scope[PEER_USER] if PEER_USER in scope else user_of_peer(client, scope.get("server"))
    if user == os.geteuid():
        return None
    if user is not None:
        return f"it comes from the user {user}"
    if client and not is_loopback(client[0]):
        return f"it comes from {client[0]}"
    return "the system does not tell which user sent it"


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
    target = request.method, request.scope["path"], request.scope["query_string"]
    conditions = request.headers.get("if-match"), request.headers.get("if-none-match")
    body = hashlib.sha256(request.scope.get(_JSON_BODY, b"")).digest()
    identity = key, caller.token_id, target, conditions, body
    return Actor(caller.name, hash_of(repr(identity)).hex()[:32])


def _needs(
    role: Role, *, for_every_model: bool = False, takes_any_input: bool = False, **openapi: Any
) -> dict[str, Any]:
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
        if not takes_any_input:
            refuse_unread_input(request)
        if request.scope["route"].body_field is not None:
            # FastAPI has received the body already.
            request.scope[_JSON_BODY] = await request.body()

    return {
        "dependencies": [Depends(admit)],
        "openapi_extra": {"security": [{"token": []}], "x-role": role, **openapi},
    }


READ = _needs("read")
READ_OF_ALL = _needs("read", for_every_model=True)
# For the Hub's clients, each release of which adds parameters.
READ_WITH_ANY_INPUT = _needs("read", takes_any_input=True)
WRITE = _needs("write")
# For a route that reads a binary body by itself.
WRITE_BYTES = _needs("write", requestBody={"required": True, "content": BINARY_CONTENT})
ADMIN = _needs("admin")
ADMIN_OF_ALL = _needs("admin", for_every_model=True)
