"""Models, versions and tags."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from weightsvc._core.backend import Model, Version
from weightsvc._core.refs import check_model, check_selector, check_tag
from weightsvc_api._routes.common import (
    DEFAULT_PAGE,
    MODEL,
    VERSION,
    Cursor,
    Limit,
    ModelName,
    Page,
    Selector,
    number_in,
    page_of,
    store_of,
)

router = APIRouter(tags=["models"])

Force = Annotated[bool, Query(description="Delete even what is tagged.")]


class TagTarget(BaseModel):
    version: int | str = Field(description="A number, a tag, `latest`, or `@` and a digest.")


@router.get("/v1/models")
def list_models(request: Request, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None) -> Page[Model]:
    """List the models, by name."""
    found = store_of(request).list_models(check_model(cursor) if cursor else "", limit + 1)
    return page_of(found, limit, lambda model: model.name)


@router.delete(MODEL, status_code=204)
def delete_model(request: Request, model: ModelName, force: Force = False) -> None:
    """Delete a model with all its versions."""
    store_of(request).delete_model(check_model(model), force=force)


@router.get(MODEL + "/versions")
def list_versions(
    request: Request, model: ModelName, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None
) -> Page[Version]:
    """List a model's versions, oldest first."""
    found = store_of(request).list_versions(check_model(model), number_in(cursor), limit + 1)
    return page_of(found, limit, lambda version: version.number)


@router.get(VERSION)
def get_version(request: Request, model: ModelName, version: Selector) -> Version:
    """Describe a version."""
    return store_of(request).resolve(check_model(model), check_selector(version))


@router.delete(VERSION, status_code=204)
def delete_version(request: Request, model: ModelName, version: Selector, force: Force = False) -> None:
    """Delete a version. Its number is never given out again."""
    store_of(request).delete_version(check_model(model), check_selector(version), force=force)


@router.put(MODEL + "/tags/{tag}")
def set_tag(request: Request, model: ModelName, tag: str, target: TagTarget) -> Version:
    """Point a tag at a version."""
    return store_of(request).set_tag(check_model(model), check_tag(tag), check_selector(str(target.version)))


@router.delete(MODEL + "/tags/{tag}", status_code=204)
def remove_tag(request: Request, model: ModelName, tag: str) -> None:
    """Remove a tag. Its version stays."""
    store_of(request).remove_tag(check_model(model), check_tag(tag))
