"""What the routes share: their router, parameters and pages, and opening a version."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, TypeVar

from fastapi import APIRouter, Path, Query, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from weightsvc import Checkpoint, FormatError
from weightsvc._registry.refs import check_model, check_selector
from weightsvc._store.store import reopen
from weightsvc_api._access import caller_of, persistence_of, store_of
from weightsvc_api._problems import DOCUMENTED

T = TypeVar("T")

MODEL = "/v1/models/{model}"
VERSION = MODEL + "/versions/{version}"
DRAFT = MODEL + "/drafts/{draft}"

DEFAULT_PAGE = 1000
_MAX_PAGE = 10_000

ModelName = Annotated[str, Path(description="The model's name.", openapi_examples={"net": {"value": "net"}})]
Selector = Annotated[
    str,
    Path(
        description="A number, a tag, `latest`, or `@` and a digest.",
        openapi_examples={"latest": {"value": "latest"}},
    ),
]
DraftName = Annotated[str, Path(description="The draft's name, spelled like a model's.")]
Limit = Annotated[int, Query(ge=1, le=_MAX_PAGE, description="The most items on a page.")]
Cursor = Annotated[str | None, Query(description="The `next` of the page before.")]

# How OpenAPI describes the further answers of a route that honours Range and If-None-Match.
RANGED: dict[int | str, dict[str, Any]] = {
    206: {"description": "The bytes that `Range` asked for."},
    304: {"description": "The values are those of `If-None-Match`."},
}


def new_router(tag: str) -> APIRouter:
    """Return a router for the routes that the API reference lists under `tag`."""
    return APIRouter(tags=[tag], responses=DOCUMENTED, generate_unique_id_function=lambda route: route.name)


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="The cursor of the next page, or null after the last.")


def page_of(found: Sequence[T], limit: int, cursor_after: Callable[[T], object]) -> Page[T]:
    """Return the first `limit` items as a page. If `found` has more, its last item gives the next cursor."""
    cursor = str(cursor_after(found[limit - 1])) if len(found) > limit else None
    return Page(items=list(found[:limit]), next=cursor)


def number_in(cursor: str | None) -> int:
    """Return the number that a cursor holds, or 0 for the first page."""
    if cursor and not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 19):
        raise FormatError(f"{cursor!r:.80} is not a cursor of this list. Pass the `next` of a page.")
    return int(cursor or 0)


async def open_version(request: Request, model: str, version: str) -> Checkpoint:
    """Open a version. If the catalog has not changed since the last time, that takes no thread and no query.

    The manifest may be lazy, so only a thread may look into the checkpoint.
    """
    opened_before = caller_of(request).cache.versions
    known = opened_before.get((model, version))
    if known is not None:
        checkpoint = reopen(persistence_of(request), *known)
        if checkpoint is not None:
            return checkpoint
    names = check_model(model), check_selector(version)
    checkpoint = await run_in_threadpool(store_of(request).open_version, *names)
    opened_before[model, version] = str(checkpoint.ref), str(checkpoint.digest)
    return checkpoint
