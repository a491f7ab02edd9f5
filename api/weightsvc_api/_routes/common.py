"""What the routes share: their parameters, paging, and the way to the store."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Path, Query, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from weightsvc import Checkpoint, FormatError
from weightsvc._registry.refs import check_model, check_selector
from weightsvc._store.store import reopen
from weightsvc_api._access import memo_of, persistence_of, store_of
from weightsvc_api._lanes import lanes_of

T = TypeVar("T")

MODEL = "/v1/models/{model}"
VERSION = MODEL + "/versions/{version}"

DEFAULT_PAGE = 1000
MAX_PAGE = 10_000

ModelName = Annotated[str, Path(description="The model's name.", openapi_examples={"net": {"value": "net"}})]
Selector = Annotated[
    str,
    Path(
        description="A number, a tag, `latest`, or `@` and a digest.",
        openapi_examples={"latest": {"value": "latest"}},
    ),
]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description="The most items on a page.")]
Cursor = Annotated[str | None, Query(description="The `next` of the page before.")]

RANGED: dict[int | str, dict[str, Any]] = {
    206: {"description": "The bytes that `Range` asked for."},
    304: {"description": "The values are those of `If-None-Match`."},
}


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="The cursor of the next page, or null after the last.")


def page_of(found: Sequence[T], limit: int, cursor_after: Callable[[T], object]) -> Page[T]:
    """`found` holds one item more than `limit` if there is another page."""
    following = str(cursor_after(found[limit - 1])) if len(found) > limit else None
    return Page(items=list(found[:limit]), next=following)


def number_in(cursor: str | None) -> int:
    if cursor and not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 19):
        raise FormatError(f"{cursor!r:.80} is not a cursor of this list. Pass the `next` of a page.")
    return int(cursor or 0)


def open_version(request: Request, model: str, version: str) -> Checkpoint:
    return store_of(request).open_version(check_model(model), check_selector(version))


async def recall_version(request: Request, model: str, version: str) -> Checkpoint:
    """Open a version, with no thread and no query if the catalog is as it was the last time.

    Its manifest may be lazy, so only a thread may look into it.
    """
    known = _recalled(request, model, version)
    return await _opened(request, model, version, lambda opened: opened) if known is None else known


async def with_version(request: Request, model: str, version: str, use: Callable[[Checkpoint], T]) -> T:
    """Call `use` at once if it need not wait, and otherwise, or again, on a thread."""
    if (known := _recalled(request, model, version)) is None:
        return await _opened(request, model, version, use)
    return await lanes_of(request).quick.run(lambda: use(known))


def _recalled(request: Request, model: str, version: str) -> Checkpoint | None:
    known = memo_of(request).get((model, version))
    return None if known is None else reopen(persistence_of(request), *known)


async def _opened(request: Request, model: str, version: str, use: Callable[[Checkpoint], T]) -> T:
    def run() -> tuple[Checkpoint, T]:
        checkpoint = open_version(request, model, version)
        return checkpoint, use(checkpoint)

    checkpoint, result = await run_in_threadpool(run)
    memo_of(request).put((model, version), (checkpoint.ref, checkpoint.digest))
    return result
