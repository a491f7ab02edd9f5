"""Tokens, gc and check."""

from dataclasses import asdict, dataclass
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from pydantic import AwareDatetime, BaseModel, Field

from weightsvc._registry.access import EVERY_MODEL, Role, Token, hash_of, new_secret
from weightsvc._registry.backend import Checked, Collected
from weightsvc._registry.refs import check_model
from weightsvc_api._access import ADMIN_OF_ALL, store_of
from weightsvc_api._lanes import lanes_of
from weightsvc_api._routes.common import DEFAULT_PAGE, Cursor, Limit, Page, number_in, page_of

router = APIRouter(tags=["upkeep"])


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
    secret = "" if weightsvc_token_hash else new_secret()
    hashed = bytes.fromhex(weightsvc_token_hash) if weightsvc_token_hash else hash_of(secret)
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
    model: Annotated[
        str | None, Query(description="Let go only of this model's versions and drafts.")
    ] = None,
) -> Collected:
    """Reclaim the space that no version, draft or push in flight needs."""
    arguments = keep_last, expire_hours, dry_run, keep_days, None if model is None else check_model(model)
    return await lanes_of(request).upkeep.run(
        request, object(), lambda: store_of(request).upkeep.collect(*arguments)
    )


@router.post("/v1/check", **ADMIN_OF_ALL)
async def check_everything(request: Request) -> Checked:
    """Verify every stored byte, and name what damage touches."""
    return await lanes_of(request).upkeep.run(request, "check", store_of(request).upkeep.check)
