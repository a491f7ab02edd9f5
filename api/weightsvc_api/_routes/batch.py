"""What the Python client reads with: a version's manifest, and then any number of slices at once."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from weightsvc._core import wire
from weightsvc._core.arrays import to_bytes
from weightsvc._core.checkpoint import Variable, entry_of, read_selections
from weightsvc._core.errors import WeightsvcError
from weightsvc._core.limits import MAX_RANK, MAX_VARIABLE_BYTES
from weightsvc._core.refs import check_model, check_selector
from weightsvc._core.selection import Selection, size_of, split
from weightsvc_api._problems import describe
from weightsvc_api._representations import SLAB_BYTES
from weightsvc_api._routes.common import BINARY, VERSION, ModelName, Selector, open_version, store_of
from weightsvc_api._streaming import Slab, stream

router = APIRouter(tags=["client"])

# Smaller frames are joined, since each piece sent costs a system call.
_OWN_PIECE_BYTES = 64 * 1024

_Position = Annotated[int, Field(ge=0, le=2 * MAX_VARIABLE_BYTES)]
_Wanted = tuple[Variable, Selection]


class Steps(BaseModel):
    start: _Position
    stop: _Position
    step: Annotated[int, Field(ge=1, le=MAX_VARIABLE_BYTES)]


class Read(BaseModel):
    name: str
    selection: list[Steps | list[_Position]] = Field(
        max_length=MAX_RANK, description="For each axis, the rising positions wanted."
    )


class Reads(BaseModel):
    reads: list[Read] = Field(max_length=wire.MAX_BATCH_ITEMS)


@router.get(
    VERSION + "/manifest", response_class=Response, responses={200: {"content": {"application/json": {}}}}
)
def get_manifest(request: Request, model: ModelName, version: Selector) -> Response:
    """Fetch the manifest, byte for byte. Its BLAKE3 hash is the version's digest."""
    found, manifest = store_of(request).read_manifest(check_model(model), check_selector(version))
    headers = {"Weightsvc-Version": str(found.number), "Weightsvc-Digest": found.digest}
    return Response(manifest, headers=headers, media_type="application/json")


@router.post(VERSION + "/read", response_class=Response, responses={200: {"content": BINARY}})
async def read_many(request: Request, model: ModelName, version: Selector, body: Reads) -> Response:
    """Read slices of many variables, as checksummed frames."""

    def plan() -> list[_Wanted]:
        checkpoint = open_version(request, model, version)
        return [_checked(checkpoint[read.name], read) for read in body.reads]

    wanted = await run_in_threadpool(plan)
    return await stream(request, _frames(wanted), 200, {"Content-Type": "application/octet-stream"})


def _checked(variable: Variable, read: Read) -> _Wanted:
    axes = [range(a.start, a.stop, a.step) if isinstance(a, Steps) else a for a in read.selection]
    return variable, wire.check_selection(axes, read.name, variable.shape)


def _frames(wanted: Sequence[_Wanted]) -> Iterator[Slab]:
    try:
        for group in _groups(wanted):
            slab: Slab = []
            small = bytearray()
            for array in read_selections(group):
                data = to_bytes(array)
                small += wire.FRAME_HEADER.pack(array.size, len(data), wire.checksum(data))
                if len(data) < _OWN_PIECE_BYTES:
                    small += data
                else:
                    slab += [bytes(small), data]
                    small.clear()
            yield [*slab, bytes(small)] if small else slab
    except WeightsvcError as error:
        document = describe(error).model_dump_json().encode()
        yield [wire.FRAME_HEADER.pack(wire.PROBLEM_FRAME, len(document), wire.checksum(document)) + document]


def _groups(wanted: Sequence[_Wanted]) -> Iterator[list[_Wanted]]:
    """Cut large reads and join small ones, to about a slab each."""
    group: list[_Wanted] = []
    size = 0
    for variable, selection in wanted:
        itemsize = entry_of(variable).itemsize
        for share in split(selection, SLAB_BYTES // itemsize) if size_of(selection) else ():
            if group and size + size_of(share) * itemsize > SLAB_BYTES:
                yield group
                group, size = [], 0
            group.append((variable, share))
            size += size_of(share) * itemsize
    if group:
        yield group
