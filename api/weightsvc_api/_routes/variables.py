"""Listing variables, and reading one."""

import itertools
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from weightsvc import Checkpoint, Variable
from weightsvc._base.waiting import about_to_wait
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import boxes_of, dtype_of, full_name_of, nbytes_of
from weightsvc_api._access import BINARY, READ
from weightsvc_api._conditional import (
    SMALL_BYTES,
    LongAnswer,
    deliver,
    entity_tag,
    is_known_to_client,
    prepare,
)
from weightsvc_api._representations import as_binary, as_json
from weightsvc_api._requested_slice import MAX_ROWS, RequestedSlice
from weightsvc_api._routes.common import (
    DEFAULT_PAGE,
    RANGED,
    VERSION,
    Cursor,
    Limit,
    ModelName,
    Page,
    Selector,
    number_in,
    open_version,
    page_of,
    with_version,
)

router = APIRouter(tags=["variables"])

_VARIABLE = VERSION + "/variables/{name:path}"

_Slice = Annotated[str | None, Query(description="As in NumPy: `0:100,:16`, `-1`, `...,::2`.")]
_Format = Literal["npy", "raw", "json"]


class Rows(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rows: list[StrictInt] = Field(
        fail_fast=True, description=f"Up to {MAX_ROWS:,} positions on the first axis."
    )


class Part(BaseModel):
    offset: list[int]
    shape: list[int]


class ListedVariable(BaseModel):
    name: str = Field(description="The full name, also when a scope was asked for.")
    dtype: str
    shape: list[int]
    parts: list[Part] = Field(description="The boxes in which it was saved.")


@router.get(VERSION + "/variables", **READ)
def list_variables(
    request: Request,
    model: ModelName,
    version: Selector,
    scope: Annotated[str, Query(description="List only what lies under this scope.")] = "",
    limit: Limit = DEFAULT_PAGE,
    cursor: Cursor = None,
) -> Page[ListedVariable]:
    """List a version's variables. Later pages come from the same version, even if a tag moves."""
    digest, _, position = (cursor or "").rpartition("-")
    checkpoint = open_version(request, model, f"@{digest}" if digest else version).scope(scope)
    start = number_in(position)
    found = [_listed(checkpoint[name]) for name in itertools.islice(checkpoint, start, start + limit + 1)]
    return page_of(found, limit, lambda _: f"{checkpoint.digest}-{start + limit}")


@router.head(_VARIABLE, include_in_schema=False, **READ)
@router.get(
    _VARIABLE,
    response_class=Response,
    responses={200: {"content": {**BINARY, "application/json": {}}}, **RANGED},
    **READ,
)
async def read_variable(
    request: Request,
    model: ModelName,
    version: Selector,
    name: str,
    slice: _Slice = None,
    rows: Annotated[str | None, Query(description="Positions on the first axis: `3,99,7`.")] = None,
    format: _Format = "npy",
) -> Response:
    """Read a variable, or part of it. `raw` is little-endian and in C order."""
    return await _values(request, model, version, name, slice, rows, format)


[READING] = (
    route
    for route in router.routes
    if isinstance(route, APIRoute) and (route.path, route.methods) == (_VARIABLE, {"GET"})
)


@router.post(
    VERSION + "/rows/{name:path}",
    response_class=Response,
    responses={200: {"content": {**BINARY, "application/json": {}}}},
    **READ,
)
async def read_rows(
    request: Request,
    model: ModelName,
    version: Selector,
    name: str,
    body: Rows,
    slice: _Slice = None,
    format: _Format = "npy",
) -> Response:
    """Read rows of a variable, in the order given, where a URL would be too long for them."""
    return await _values(request, model, version, name, slice, body.rows, format)


async def _values(
    request: Request,
    model: str,
    version: str,
    name: str,
    slice: str | None,
    rows: str | list[int] | None,
    format: str,
) -> Response:
    def read(checkpoint: Checkpoint) -> Response | LongAnswer:
        # A miss takes long too, since it looks for near matches.
        if name not in checkpoint:
            about_to_wait()
        variable = checkpoint[name]
        if format == "json" or rows or not _is_small(variable):
            about_to_wait()
        requested = RequestedSlice(variable, slice, rows)
        headers = headers_of_values(
            str(checkpoint.digest), variable.name, dtype_of(variable), requested.shape, (slice, rows, format)
        )
        if request.method != "POST" and is_known_to_client(request, headers["ETag"]):
            return Response(status_code=304, headers=headers)
        body = as_json(requested) if format == "json" else as_binary(requested, with_header=format == "npy")
        return prepare(request, body, headers)

    return await deliver(await with_version(request, model, version, read))


def headers_of_values(
    digest: str, name: str, dtype: str, shape: Shape, query: tuple[object, ...]
) -> dict[str, str]:
    return {
        "ETag": entity_tag(digest, name, *query),
        "Cache-Control": "private, no-cache",
        "Weightsvc-Digest": digest,
        "Weightsvc-Dtype": dtype,
        "Weightsvc-Shape": ",".join(map(str, shape)),
    }


def _is_small(variable: Variable) -> bool:
    """A small slice of a large variable may still touch many chunks."""
    return nbytes_of(variable) <= SMALL_BYTES and len(boxes_of(variable)) == 1


def _listed(variable: Variable) -> ListedVariable:
    parts = [Part(offset=list(offset), shape=list(shape)) for offset, shape in variable.parts]
    return ListedVariable(
        name=full_name_of(variable), dtype=dtype_of(variable), shape=list(variable.shape), parts=parts
    )
