"""A version's variables: their list, their values, their statistics, and how they differ from another's."""

import itertools
from typing import Annotated, Literal

from fastapi import Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field, StrictInt
from starlette.concurrency import run_in_threadpool

from weightsvc import Checkpoint, Diff, FormatError, Variable
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import dtype_of, full_name_of
from weightsvc._checkpoint.diff import diff_checkpoints
from weightsvc._checkpoint.statistics import Statistics, statistics_of
from weightsvc._registry.protocol import JSON_TYPE
from weightsvc._registry.refs import parse_version_ref
from weightsvc_api._access import READ, require_model
from weightsvc_api._arrays import MAX_ROWS, GivenRows, RequestedSlice, as_binary, as_json
from weightsvc_api._bodies import BINARY_CONTENT
from weightsvc_api._responses import LongAnswer, cache_headers, deliver, is_known_to_client, prepare
from weightsvc_api._routes.common import (
    DEFAULT_PAGE,
    RANGED,
    VERSION,
    Cursor,
    Limit,
    ModelName,
    Page,
    Selector,
    new_router,
    number_in,
    open_version,
    page_of,
)
from weightsvc_api._slow_work import queues_of

router = new_router("variables")
analysis_router = new_router("analysis")

_VARIABLE = VERSION + "/variables/{name:path}"
_VALUES = {"content": {**BINARY_CONTENT, JSON_TYPE: {}}}

_Slice = Annotated[str | None, Query(description="As in NumPy: `0:100,:16`, `-1`, `...,::2`.")]
_Format = Literal["npy", "raw", "json"]


class Rows(BaseModel, extra="forbid"):
    rows: list[StrictInt] = Field(
        fail_fast=True, description=f"Up to {MAX_ROWS:,} positions on the first axis."
    )


class Part(BaseModel):
    offset: list[int]
    shape: list[int]


class ListedVariable(BaseModel):
    name: str = Field(description="The full name, also when a scope was asked for.")
    key: str = Field(description="The name that the original file used.")
    dtype: str
    shape: list[int]
    parts: list[Part] = Field(description="The boxes in which it was saved.")


@router.get(VERSION + "/variables", **READ)
async def list_variables(
    request: Request,
    model: ModelName,
    version: Selector,
    scope: Annotated[str, Query(description="List only what lies under this scope.")] = "",
    limit: Limit = DEFAULT_PAGE,
    cursor: Cursor = None,
) -> Page[ListedVariable]:
    """List a version's variables. Later pages come from the same version, even if a tag moves."""
    digest, _, position = (cursor or "").rpartition("-")
    checkpoint = await open_version(request, model, f"@{digest}" if digest else version)
    start = number_in(position)

    def list_page() -> list[ListedVariable]:
        scoped = checkpoint.scope(scope)
        return [_listed(scoped[name]) for name in itertools.islice(scoped, start, start + limit + 1)]

    found = await run_in_threadpool(list_page)
    return page_of(found, limit, lambda _: f"{checkpoint.digest}-{start + limit}")


def _listed(variable: Variable) -> ListedVariable:
    parts = [Part(offset=list(offset), shape=list(shape)) for offset, shape in variable.parts]
    return ListedVariable(
        name=full_name_of(variable),
        key=variable.key,
        dtype=dtype_of(variable),
        shape=list(variable.shape),
        parts=parts,
    )


@router.head(_VARIABLE, include_in_schema=False, **READ)
@router.get(_VARIABLE, response_class=Response, responses={200: _VALUES, **RANGED}, **READ)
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
    checkpoint = await open_version(request, model, version)
    return await deliver(await run_in_threadpool(_values, request, checkpoint, name, format, slice, rows))


[READ_VARIABLE_ROUTE] = (
    route
    for route in router.routes
    if isinstance(route, APIRoute) and (route.path, route.methods) == (_VARIABLE, {"GET"})
)


@router.post(VERSION + "/rows/{name:path}", response_class=Response, responses={200: _VALUES}, **READ)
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
    checkpoint = await open_version(request, model, version)
    prepared = await run_in_threadpool(_values, request, checkpoint, name, format, slice, body.rows)
    return await deliver(prepared)


def _values(
    request: Request,
    checkpoint: Checkpoint,
    name: str,
    format: str,
    slice: str | None,
    rows: GivenRows | None,
) -> Response | LongAnswer:
    variable = checkpoint[name]
    requested = RequestedSlice(variable, slice, rows)
    headers = headers_of_values(
        str(checkpoint.digest), variable.name, dtype_of(variable), requested.shape, format, slice, rows
    )
    if request.method != "POST" and is_known_to_client(request, headers["ETag"]):
        return Response(status_code=304, headers=headers)
    if format == "json":
        return prepare(request, as_json(requested), headers)
    return prepare(request, as_binary(requested, with_npy_header=format == "npy"), headers)


def headers_of_values(
    digest: str,
    name: str,
    dtype: str,
    shape: Shape,
    format: str,
    slice: str | None = None,
    rows: GivenRows | None = None,
) -> dict[str, str]:
    return {
        **cache_headers(digest, name, slice, rows, format),
        "Weightsvc-Digest": digest,
        "Weightsvc-Dtype": dtype,
        "Weightsvc-Shape": ",".join(map(str, shape)),
    }


@analysis_router.get(VERSION + "/statistics/{name:path}", **READ)
async def get_statistics(request: Request, model: ModelName, version: Selector, name: str) -> Statistics:
    """Summarise a variable, with a histogram and a heat map."""
    view = await _closable_view(request, model, version)
    queue = queues_of(request).analysis
    return await queue.run(request, (view.ref, name), lambda: statistics_of(view[name]), view.close)


@analysis_router.get(VERSION + "/diff", **READ)
async def get_diff(
    request: Request,
    model: ModelName,
    version: Selector,
    against: Annotated[str, Query(description="The older side, as `MODEL:VERSION`.")],
    overall: Annotated[
        bool, Query(description="Also say how far each changed variable moved as a whole.")
    ] = False,
) -> Diff:
    """Say what this version has added, removed, renamed and changed. Equal chunks are not read."""
    other = parse_version_ref(against)
    if other.server is not None:
        raise FormatError("`against` must name a version in this registry, as MODEL:VERSION.")
    require_model(request, other.model)
    old = await _closable_view(request, other.model, str(other.selector))
    new = await _closable_view(request, model, version)

    def compare() -> Diff:
        return diff_checkpoints(old, new, overall=overall)

    def stop() -> None:
        old.close()
        new.close()

    return await queues_of(request).analysis.run(request, ("diff", old.ref, new.ref, overall), compare, stop)


async def _closable_view(request: Request, model: str, version: str) -> Checkpoint:
    """Return a view of a version. Closing it makes its next read fail, which ends the work that uses it."""
    checkpoint = await open_version(request, model, version)
    return checkpoint.scope("")
