"""Pushing a checkpoint to a registry: one pass, in bounded memory, sending only what is missing."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, LimitError, UploadClosedError, WeightsvcError
from weightsvc._base.limits import MAX_CHUNK_BYTES, MIB
from weightsvc._base.names import abridge
from weightsvc._base.threads import batches
from weightsvc._checkpoint.attachments import check_metadata, check_paths
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    boxes_of,
    chunks_of,
    dtype_of,
    files_of,
    hidden_variables,
    itemsize_of,
    label_of,
    origin_of,
    read_selections,
    sources_of,
    standalone_entry,
)
from weightsvc._checkpoint.dtypes import STRING, VARIANT, to_bytes
from weightsvc._checkpoint.reader import Entry, check_count
from weightsvc._checkpoint.selection import Selection, shape_of, size_of
from weightsvc._checkpoint.streaming import Progress
from weightsvc._registry.backend import Backend, DraftPart, Version
from weightsvc._registry.chunking import Chunk, ChunkGrid, digest_of
from weightsvc._registry.manifest import Manifest, encode_manifest
from weightsvc._registry.patches import is_patchable, row_bytes_of
from weightsvc._registry.protocol import MAX_BASES
from weightsvc._registry.refs import LATEST, as_seen_from, check_parents, fitting, model_in, parse_version_ref

# Finding what lay at a chunk's place before: in the model's latest version, or in a parent.


class Bases:
    """It opens nothing until it is asked, and whatever fails only leaves a chunk plain."""

    def __init__(self, backend: Backend, model: str, parents: Sequence[str] = ()) -> None:
        here = [parent for parent in parents if "/" not in parent and model_in(parent)]
        self._backend, self._refs = backend, [f"{model}:{LATEST}", *here][:MAX_BASES]
        # Chunks come variable by variable.
        self._places_in = functools.lru_cache(1)(self._find_places)

    def at(self, name: str, dtype: str, box: Box) -> tuple[bytes, ...]:
        return tuple({places[box]: None for places in self._places_in(name, dtype) if box in places})

    @functools.cached_property
    def _versions(self) -> list[Checkpoint]:
        versions = []
        for text in self._refs:
            with contextlib.suppress(WeightsvcError):
                ref = parse_version_ref(text)
                versions.append(self._backend.open_version(ref.model, str(ref.selector)))
        return versions

    def _find_places(self, name: str, dtype: str) -> list[Mapping[Box, bytes]]:
        places: list[Mapping[Box, bytes]] = []
        for version in self._versions:
            with contextlib.suppress(WeightsvcError):
                if (variable := version.get(name)) is not None and dtype_of(variable) == dtype:
                    places.append(dict(chunks_of(variable) or ()))
        return places


# A batch becomes one pack. Two are in memory at a time: one being read, one being sent.
_BATCH_BYTES = 32 * MIB
_BATCH_RUNS = 10_000
_CHUNKS_PER_RUN = 16
# The registry verifies those that it has before it answers.
_OFFER_CHUNKS = 1000


class _ChunkRun(NamedTuple):
    """Consecutive chunks of one part, read together."""

    variable: Variable
    selection: Selection
    chunk_elements: int
    # The part's list in the manifest, which grows as its runs are hashed.
    digests: list[bytes]

    @property
    def nominal_bytes(self) -> int:
        return size_of(self.selection) * itemsize_of(self.variable)


class _Hashed(NamedTuple):
    chunk: Chunk
    run: _ChunkRun
    # Its number within the run.
    number: int

    def box(self, origin: Shape | None) -> Box:
        """Return its place in the variable, or in the one in which that lies at `origin`."""
        within = ChunkGrid(shape_of(self.run.selection), itemsize_of(self.run.variable)).runs()
        box = next(itertools.islice(within, self.number, None))
        starts = [int(positions[0]) for positions in self.run.selection]
        return Box(
            tuple(map(sum, zip(box.offset, starts, origin or [0] * len(starts), strict=True))), box.shape
        )


def push(
    checkpoint: Checkpoint,
    backend: Backend,
    model: str,
    tag: str | None,
    metadata: Mapping[str, Any] | None = None,
    on_progress: Progress = lambda done, total: None,
    parents: Sequence[str] | None = None,
) -> Version:
    """Make a new version. `metadata` is laid over the checkpoint's own; progress is counted in bytes."""
    check_count(len(checkpoint) + len(hidden_variables(checkpoint)))
    named = check_parents(
        as_seen_from(backend.location, fitting(sources_of(checkpoint)) if parents is None else parents)
    )
    merged = check_metadata(checkpoint.metadata | check_metadata({} if metadata is None else metadata))
    check_paths(files_of(checkpoint))
    variables = _storable_variables(checkpoint)
    upload = backend.begin_upload(model)
    if parents and not backend.keeps_parents:
        raise FormatError(f"{backend.location} is too old to keep `parents`. Upgrade it, or leave them out.")
    present = _present_already(variables, backend, model, upload)
    chunks: dict[Entry, list[list[bytes]]] = {}
    runs: list[_ChunkRun] = []
    for variable in variables:
        parts = chunks[standalone_entry(variable)] = present.get(variable) or [[] for _ in boxes_of(variable)]
        if variable not in present:
            runs += _plan_runs(variable, boxes_of(variable), parts)
    bases = Bases(backend, model, named)
    _transfer(runs, lambda chunks: _send(backend, model, upload, chunks, bases), on_progress)
    manifest = encode_manifest(Manifest(chunks, merged, origin_of(checkpoint)))
    return backend.commit_upload(model, upload, manifest, tag, named if backend.keeps_parents else ())


def send_block(
    values: Variable, part: DraftPart, backend: Backend, model: str, upload: str, bases: Bases
) -> tuple[bytes, ...]:
    """Send a variable as one part, and return the digests of its chunks."""

    def send(chunks: Mapping[bytes, _Hashed]) -> None:
        # A draft that has been committed takes no chunks, but still compares the digests.
        with contextlib.suppress(UploadClosedError):
            _send(backend, model, upload, chunks, bases, part)

    digests: list[bytes] = []
    _transfer(list(_plan_runs(values, [whole(values.shape)], [digests])), send, lambda done, total: None)
    return tuple(digests)


def _present_already(
    variables: Sequence[Variable], backend: Backend, model: str, upload: str
) -> dict[Variable, list[list[bytes]]]:
    """A stored variable knows its digests. If the registry has them all, it need not even be read."""
    known = {v: [digest for _, digest in chunks] for v in variables if (chunks := chunks_of(v)) is not None}
    offered = list({digest: None for digests in known.values() for digest in digests})
    missing: set[bytes] = set()
    for start in range(0, len(offered), _OFFER_CHUNKS):
        missing.update(backend.missing_chunks(model, upload, offered[start : start + _OFFER_CHUNKS]))

    def by_part(variable: Variable, digests: Iterator[bytes]) -> list[list[bytes]]:
        counts = (ChunkGrid(part.shape, itemsize_of(variable)).count for part in boxes_of(variable))
        return [list(itertools.islice(digests, count)) for count in counts]

    return {v: by_part(v, iter(digests)) for v, digests in known.items() if missing.isdisjoint(digests)}


def _transfer(
    runs: Sequence[_ChunkRun], send: Callable[[Mapping[bytes, _Hashed]], None], on_progress: Progress
) -> None:
    done, total = 0, sum(run.nominal_bytes for run in runs)
    offered: set[bytes] = set()
    with ThreadPoolExecutor(1, "weightsvc-push") as sender:
        sending: Future[None] | None = None
        for batch in batches(runs, lambda run: run.nominal_bytes, _BATCH_BYTES, _BATCH_RUNS):
            fresh = {
                each.chunk.digest: each for each in _read_chunks(batch) if each.chunk.digest not in offered
            }
            offered.update(fresh)
            if sending:
                sending.result()
            on_progress(done, total)
            sending = sender.submit(send, fresh)
            done += sum(run.nominal_bytes for run in batch)
        if sending:
            sending.result()
    on_progress(total, total)


def _storable_variables(checkpoint: Checkpoint) -> list[Variable]:
    if variants := [name for name, variable in checkpoint.items() if dtype_of(variable) == VARIANT]:
        warnings.warn(
            f"Variant tensors have no array form and are left out: {abridge(variants)}.", stacklevel=4
        )
    if len(variants) == len(checkpoint) and not files_of(checkpoint):
        raise FormatError(f"There is nothing to save: no variables in {label_of(checkpoint)}.")
    every = [*checkpoint.values(), *hidden_variables(checkpoint)]
    return [variable for variable in every if dtype_of(variable) != VARIANT]


def _plan_runs(
    variable: Variable, parts: Sequence[Box], digests: Sequence[list[bytes]]
) -> Iterator[_ChunkRun]:
    for part, of_part in zip(parts, digests, strict=True):
        grid = ChunkGrid(part.shape, itemsize_of(variable))
        for box in grid.runs(_CHUNKS_PER_RUN):
            axes = zip(part.offset, *box, strict=True)
            selection = tuple(range(origin + start, origin + start + size) for origin, start, size in axes)
            yield _ChunkRun(variable, selection, grid.max_elements, of_part)


def _read_chunks(batch: Sequence[_ChunkRun]) -> Iterator[_Hashed]:
    arrays = read_selections([(run.variable, run.selection) for run in batch])
    for run, array in zip(batch, arrays, strict=True):
        flat = array.reshape(-1)
        for start in range(0, len(flat), run.chunk_elements):
            data = to_bytes(flat[start : start + run.chunk_elements])
            if dtype_of(run.variable) == STRING and len(data) > MAX_CHUNK_BYTES:
                raise LimitError(
                    f"The strings of {run.variable.name!r} are too long: {run.chunk_elements} in a row "
                    f"take {len(data)} bytes, and the limit is {MAX_CHUNK_BYTES}."
                )
            run.digests.append(digest_of(data))
            yield _Hashed(Chunk(run.digests[-1], data), run, start // run.chunk_elements)


def _send(
    backend: Backend,
    model: str,
    upload: str,
    chunks: Mapping[bytes, _Hashed],
    bases: Bases,
    part: DraftPart | None = None,
) -> None:
    def placed(hashed: _Hashed) -> Chunk:
        variable = hashed.run.variable
        if dtype_of(variable) == STRING or not is_patchable(len(hashed.chunk.data)):
            return hashed.chunk
        box = hashed.box(part.offset if part else None)
        before = bases.at(part.name if part else variable.name, dtype_of(variable), box)
        return hashed.chunk._replace(bases=before, row_bytes=row_bytes_of(box.shape, itemsize_of(variable)))

    if chunks and (missing := backend.missing_chunks(model, upload, list(chunks))):
        refused = backend.put_chunks(model, upload, [placed(chunks[digest]) for digest in missing])
        if refused:
            backend.put_chunks(model, upload, [chunks[digest].chunk for digest in refused])
