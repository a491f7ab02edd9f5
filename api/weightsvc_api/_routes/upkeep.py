"""Looking after a server: tokens, gc and check for its admin, and health and metrics for its supervisor."""

import asyncio
from dataclasses import asdict, dataclass
from typing import Annotated

from fastapi import Header, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, Field

from weightsvc import UnavailableError
from weightsvc._base.limits import GRACE_DAYS
from weightsvc._registry.access import EVERY_MODEL, Role, Token, hash_of, new_secret
from weightsvc._registry.backend import Checked, Collected, Retention
from weightsvc._registry.refs import check_model
from weightsvc._store.store import Store
from weightsvc_api._access import ADMIN_OF_ALL, READ_OF_ALL, store_of
from weightsvc_api._routes.common import DEFAULT_PAGE, Cursor, Limit, Page, new_router, number_in, page_of
from weightsvc_api._slow_work import queues_of

router = new_router("upkeep")
health_router = new_router("health")

_READY_SECONDS = 4

TokenHash = Annotated[
    str | None,
    Header(
        pattern="^[0-9a-f]{64}$", description="The SHA-256 of a secret of your own, which makes a retry safe."
    ),
]


class NewToken(BaseModel, extra="forbid"):
    role: Role
    name: str = Field(default="", description="A note on who holds it.")
    models: str = Field(default=EVERY_MODEL, description="A pattern with `*` and `?`.")
    expires: AwareDatetime | None = None


@dataclass(frozen=True)
class IssuedToken(Token):
    secret: str


@router.get("/v1/tokens", **ADMIN_OF_ALL)
def list_tokens(request: Request, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None) -> Page[Token]:
    """List the tokens, oldest first."""
    start = number_in(cursor)
    return page_of(store_of(request).upkeep.list_tokens()[start:], limit, lambda _: start + limit)


@router.post("/v1/tokens", status_code=201, **ADMIN_OF_ALL)
def create_token(request: Request, wanted: NewToken, weightsvc_token_hash: TokenHash = None) -> IssuedToken:
    """Make a token. Its secret is shown only here. From the first on, the server asks for one."""
    if weightsvc_token_hash:
        secret, hashed = "", bytes.fromhex(weightsvc_token_hash)
    else:
        secret = new_secret()
        hashed = hash_of(secret)
    token = store_of(request).upkeep.add_token(
        wanted.name, wanted.role, wanted.models, wanted.expires, hashed
    )
    return IssuedToken(**asdict(token), secret=secret)


@router.delete("/v1/tokens/{id}", **ADMIN_OF_ALL)
def revoke_token(request: Request, id: str) -> Token:
    """Revoke a token, with effect from the next request."""
    return store_of(request).upkeep.revoke_token(id)


@router.post("/v1/gc", **ADMIN_OF_ALL)
async def collect_garbage(
    request: Request,
    keep_last: Annotated[
        int | None, Query(ge=1, description="Delete each model's older untagged versions.")
    ] = None,
    expire_hours: Annotated[
        float | None, Query(ge=0, description="Drop drafts and uploads idle for this long.")
    ] = None,
    dry_run: bool = False,
    keep_days: Annotated[
        float | None, Query(ge=0, description="Spare what was made, tagged or deleted this recently.")
    ] = None,
    model: Annotated[str | None, Query(description="Delete only this model's versions and drafts.")] = None,
    grace: Annotated[
        float, Query(ge=0, description="Free only what gc first found dead this many days ago.")
    ] = GRACE_DAYS,
) -> Collected:
    """Reclaim the space that no version, draft or push in flight needs."""
    if model is not None:
        check_model(model)

    def collect() -> Collected:
        retention = Retention(keep_last, expire_hours, keep_days, model, grace)
        return store_of(request).upkeep.collect(retention, dry_run=dry_run)

    # The key is unique, so that no two requests share a run.
    return await queues_of(request).upkeep.run(request, object(), collect)


@router.post("/v1/check", **ADMIN_OF_ALL)
async def check_everything(request: Request) -> Checked:
    """Verify every stored byte, and name what damage touches."""
    return await queues_of(request).upkeep.run(request, "check", store_of(request).upkeep.check)


@health_router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """Say that the process answers."""
    return {"status": "ok"}


@health_router.get("/readyz")
async def is_ready(request: Request) -> dict[str, str]:
    """Say that the catalog and the storage answer too."""
    store = Store(request.app.state.persistence)
    try:
        async with asyncio.timeout(_READY_SECONDS):
            await queues_of(request).readiness.run(request, "ping", store.ping)
    except TimeoutError:
        raise UnavailableError(
            f"The catalog or the storage has not answered in {_READY_SECONDS} s."
        ) from None
    return {"status": "ok"}


@health_router.get(
    "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}, **READ_OF_ALL
)
def get_metrics(request: Request) -> Response:
    """Count requests, their durations and the bytes sent, by route and status, for Prometheus."""
    return Response(request.app.state.metrics.exposition(), media_type="text/plain; version=0.0.4")
