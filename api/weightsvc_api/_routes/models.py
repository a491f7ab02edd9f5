"""Listing and deleting models and versions, their history, and moving tags."""

from collections.abc import Callable
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import Header, Query, Request, Response
from pydantic import BaseModel, Field

from weightsvc._base.limits import MIB
from weightsvc._registry.backend import HistoryEvent, Model, Version
from weightsvc._registry.refs import check_model, check_selector, check_tag
from weightsvc._store.store import unexpected_tag_error
from weightsvc_api._access import ADMIN, READ, WRITE, caller_of, store_of
from weightsvc_api._routes.common import (
    DEFAULT_PAGE,
    MODEL,
    VERSION,
    Cursor,
    Limit,
    ModelName,
    Page,
    Selector,
    new_router,
    number_in,
    page_of,
)

router = new_router("models")

# A page of versions ends early once their metadata takes this much.
_PAGE_BYTES = 4 * MIB

Force = Annotated[bool, Query(description="Delete even what is tagged.")]
IfMatch = Annotated[str | None, Header(description='The number that the tag must have now, such as `"7"`.')]


class TagTarget(BaseModel):
    version: int | str = Field(description="A number, a tag, `latest`, or `@` and a digest.")
    is_rollback: bool = Field(default=False, description="The next rollback then goes further back.")


@router.get("/v1/models", **READ)
def list_models(
    request: Request, response: Response, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None
) -> Page[Model]:
    """List the models that the token may read, by name. Two headers repeat its role and its pattern."""
    grant = caller_of(request).grant
    response.headers.update({"Weightsvc-Role": grant.role, "Weightsvc-Models": quote(grant.models, "*")})
    found = store_of(request).list_models(check_model(cursor) if cursor else "", limit + 1)
    return page_of(found, limit, lambda model: model.name)


@router.delete(MODEL, status_code=204, **ADMIN)
def delete_model(request: Request, model: ModelName, force: Force = False) -> None:
    """Delete a model with all its versions."""
    store_of(request).delete_model(check_model(model), force=force)


@router.get(MODEL + "/versions", **READ)
def list_versions(
    request: Request, model: ModelName, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None
) -> Page[Version]:
    """List a model's versions, oldest first. Large metadata makes a page shorter than `limit`."""
    found, has_more = store_of(request).page_of_versions(
        check_model(model), number_in(cursor), limit, _PAGE_BYTES
    )
    return Page(items=found, next=str(found[-1].number) if has_more else None)


@router.get(VERSION, **READ)
def get_version(request: Request, response: Response, model: ModelName, version: Selector) -> Version:
    """Describe a version. Its ETag is its number, for `If-Match` on a tag."""
    found = store_of(request).resolve(check_model(model), check_selector(version))
    response.headers["ETag"] = f'"{found.number}"'
    return found


@router.delete(VERSION, status_code=204, **ADMIN)
def delete_version(request: Request, model: ModelName, version: Selector, force: Force = False) -> None:
    """Delete a version. Its number is never given out again."""
    store_of(request).delete_version(check_model(model), check_selector(version), force=force)


@router.get(MODEL + "/history", **READ)
def get_history(
    request: Request,
    model: ModelName,
    tag: Annotated[str | None, Query(description="Only the moves of this tag.")] = None,
    limit: Limit = DEFAULT_PAGE,
    cursor: Cursor = None,
) -> Page[HistoryEvent]:
    """List a model's changes, newest first."""
    check_model(model)
    if tag is not None:
        check_tag(tag)
    by_position = store_of(request).page_of_history(model, tag, number_in(cursor), limit + 1)
    return page_of(list(by_position.values()), limit, lambda _: list(by_position)[limit - 1])


@router.post(MODEL + "/undelete", **ADMIN)
def undelete(
    request: Request,
    model: ModelName,
    version: Annotated[str | None, Query(description="By default, all that the last deletion took.")] = None,
) -> Page[Version]:
    """Bring back what gc has not yet freed, with the tags that are still free."""
    selector = None if version is None else check_selector(version)
    return Page(items=store_of(request).undelete(check_model(model), selector), next=None)


@router.put(MODEL + "/tags/{tag}", **WRITE)
def set_tag(
    request: Request,
    response: Response,
    model: ModelName,
    tag: str,
    target: TagTarget,
    if_match: IfMatch = None,
    if_none_match: Annotated[Literal["*"] | None, Header(description="`*`: only if the tag is new.")] = None,
) -> Version:
    """Point a tag at a version."""
    names = check_model(model), check_tag(tag), check_selector(str(target.version))
    check = _precondition(tag, if_match, if_none_match)
    version = store_of(request).set_tag(*names, is_rollback=target.is_rollback, check_present=check)
    response.headers["ETag"] = f'"{version.number}"'
    return version


@router.delete(MODEL + "/tags/{tag}", status_code=204, **WRITE)
def remove_tag(request: Request, model: ModelName, tag: str, if_match: IfMatch = None) -> None:
    """Remove a tag. Its version stays."""
    store_of(request).remove_tag(check_model(model), check_tag(tag), _precondition(tag, if_match, None))


def _precondition(tag: str, if_match: str | None, if_none_match: str | None) -> Callable[[int | None], None]:
    """Return a function that is given the tag's present number, and raises unless the headers allow that."""

    def check(number: int | None) -> None:
        if if_none_match and number is not None:
            raise unexpected_tag_error(tag, number)
        if if_match is not None:
            allowed = {item.strip().strip('"') for item in if_match.split(",")}
            if number is None or allowed.isdisjoint({"*", str(number)}):
                raise unexpected_tag_error(tag, number)

    return check
