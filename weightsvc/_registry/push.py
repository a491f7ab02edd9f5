"""Pushing a checkpoint to a registry: in one pass, in bounded memory, and sending only what is missing.

The variables are cut into runs of chunks, and the runs are grouped into batches. A batch is read and hashed,
and then offered to the registry, and its missing chunks are sent. Each of those names the chunks that earlier
versions have at its place, so that it can be stored as a patch. The manifest comes last.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, LimitError, UploadClosedError, WeightsvcError
from weightsvc._base.limits import MAX_CHUNK_BYTES, MIB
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
    reader_of,
    sources_of,
    standalone_entry,
)
from weightsvc._checkpoint.dtypes import STRING, to_bytes
from weightsvc._checkpoint.nests import has_plain_values, nest_for_scope, nest_of
from weightsvc._checkpoint.partial import leave_out, unreadable_in
from weightsvc._checkpoint.reader import Entry, check_count
from weightsvc._checkpoint.selection import Selection, shape_of, size_of
from weightsvc._checkpoint.streaming import Progress
from weightsvc._registry.backend import Backend, DraftPart, Version
from weightsvc._registry.chunking import Chunk, ChunkGrid, digest_of
from weightsvc._registry.manifest import Manifest, encode_manifest
from weightsvc._registry.patches import is_patchable, row_bytes_of
from weightsvc._registry.protocol import MAX_BASES
from weightsvc._registry.reading import ManifestReader
from weightsvc._registry.refs import (
    LATEST,
    as_seen_from,
    check_parents,
    is_local_ref,
    is_url,
    parse_version_ref,
    within_parent_limits,
)

# A batch becomes one pack.
_BATCH_BYTES = 32 * MIB
# So many are in memory at a time, so that one is read or written while another waits for the disk.
_BATCHES_AT_ONCE = 2
_BATCH_RUNS = 10_000
_CHUNKS_PER_RUN = 16
# How many stored chunks are offered at once. The registry verifies those that it has before it answers.
_OFFER_CHUNKS = 1000

# For each of a variable's parts, the digests of its chunks so far.
_PartDigests = list[list[bytes]]


def push(
    checkpoint: Checkpoint,
    backend: Backend,
    model: str,
    tag: str | None,
    metadata: Mapping[str, Any] | None = None,
    on_progress: Progress = lambda done, total: None,
    parents: Sequence[str] | None = None,
    *,
    partial: bool = False,
) -> Version:
    """Make a new version. `metadata` is laid over the checkpoint's own; progress is counted in bytes.

    A checkpoint with variants is refused, unless `partial` says to leave those out.
    """
    scoped_nest = nest_for_scope(checkpoint)
    checkpoint = leave_out(checkpoint, unreadable_in(checkpoint), "save", partial=partial)
    if not checkpoint and not files_of(checkpoint) and not has_plain_values(nest_of(checkpoint)):
        raise FormatError(f"There is nothing to save: no variables in {label_of(checkpoint)}.")
    check_count(len(checkpoint) + len(hidden_variables(checkpoint)))
    if parents is None:
        parents = within_parent_limits(sources_of(checkpoint))
    parents = check_parents(as_seen_from(backend.location, parents))
    all_metadata = check_metadata(checkpoint.metadata | check_metadata({} if metadata is None else metadata))
    check_paths(files_of(checkpoint))
    variables = [*checkpoint.values(), *hidden_variables(checkpoint), *scoped_nest]

    upload = backend.begin_upload(model)
    chunks = send_variables(variables, backend, model, upload, parents, on_progress)
    manifest = encode_manifest(Manifest(chunks, all_metadata, origin_of(checkpoint)))
    return backend.commit_upload(model, upload, manifest, tag, parents)


def send_variables(
    variables: Sequence[Variable],
    backend: Backend,
    model: str,
    upload_id: str,
    parents: Sequence[str],
    on_progress: Progress = lambda done, total: None,
) -> dict[Entry, _PartDigests]:
    """Send the chunks of the variables' parts that the registry lacks, and return the digests of all."""
    upload = _Upload(backend, model, upload_id, Bases(backend, model, parents))
    present = _present_already(variables, upload)
    chunks: dict[Entry, _PartDigests] = {}
    runs: list[_ChunkRun] = []
    for variable in variables:
        digests = present.get(variable)
        if digests is None:
            digests = [[] for _ in boxes_of(variable)]
            runs += _plan_runs(variable, boxes_of(variable), digests)
        chunks[standalone_entry(variable)] = digests
    _transfer(runs, backend, upload.send_missing, on_progress)
    return chunks


def send_block(
    values: Variable, part: DraftPart, backend: Backend, model: str, upload_id: str, bases: "Bases"
) -> tuple[bytes, ...]:
    """Send a variable's values as one part of a draft, and return the digests of its chunks."""
    upload = _Upload(backend, model, upload_id, bases, part)

    def send(chunks: Mapping[bytes, _Hashed]) -> None:
        # A draft that has been committed takes no chunks, but still compares the digests.
        with contextlib.suppress(UploadClosedError):
            upload.send_missing(chunks)

    digests: list[bytes] = []
    runs = list(_plan_runs(values, [whole(values.shape)], [digests]))
    _transfer(runs, backend, send, lambda done, total: None)
    return tuple(digests)


class Bases:
    """Finds the chunks that lay at a chunk's place before: in the model's latest version, or in a parent.

    It opens those versions only when it is first asked. Whatever fails only leaves a chunk without a base.
    """

    def __init__(self, backend: Backend, model: str, parents: Sequence[str] = ()) -> None:
        self._backend = backend
        self._refs = [f"{model}:{LATEST}", *filter(is_local_ref, parents)][:MAX_BASES]

    def at(self, name: str, dtype: str, box: Box) -> tuple[bytes, ...]:
        """Return the distinct digests that earlier versions have for this box of a variable."""
        digests: list[bytes] = []
        for version in self._versions:
            with contextlib.suppress(WeightsvcError):
                entry = version.lookup.find(name)
                if entry and entry.dtype == dtype and len(entry.shape) == len(box.shape):
                    digests += _digest_at(version, entry, box)
        return tuple(dict.fromkeys(digests))

    @functools.cached_property
    def _versions(self) -> list[ManifestReader]:
        versions = []
        for text in self._refs:
            with contextlib.suppress(WeightsvcError):
                ref = parse_version_ref(text)
                reader = reader_of(self._backend.open_version(ref.model, str(ref.selector)))
                assert isinstance(reader, ManifestReader)
                versions.append(reader)
        return versions


def _digest_at(version: ManifestReader, entry: Entry, box: Box) -> Iterator[bytes]:
    """Yield the digest of the variable's chunk that has exactly this box, if there is one.

    It looks only at the part in which the box starts, since each rank asks about only a few of many parts.
    """
    first_element = tuple(range(start, start + 1) for start in box.offset)
    for part_number, in_part in entry.overlaps(first_element):
        part = entry.parts[part_number]
        for number, chunk, _ in ChunkGrid(part.shape, entry.itemsize).overlaps(in_part.within_box):
            if _moved(chunk, part.offset) == box:
                yield version.digests_of(entry)[part_number][number]


class _ChunkRun(NamedTuple):
    """Consecutive chunks of one part, which are read together."""

    variable: Variable
    selection: Selection
    chunk_elements: int
    # The part's list of digests in the manifest, which grows as its runs are hashed.
    digests: list[bytes]

    @property
    def nominal_bytes(self) -> int:
        return size_of(self.selection) * itemsize_of(self.variable)


class _Hashed(NamedTuple):
    """A chunk that has been read, and where it came from."""

    chunk: Chunk
    run: _ChunkRun
    number_in_run: int

    def box(self) -> Box:
        """Return the chunk's box in the variable that it was read from."""
        boxes = ChunkGrid(shape_of(self.run.selection), itemsize_of(self.run.variable)).runs()
        in_run = next(itertools.islice(boxes, self.number_in_run, None))
        return _moved(in_run, tuple(int(positions[0]) for positions in self.run.selection))


class _Upload(NamedTuple):
    """Where the chunks of a push go."""

    backend: Backend
    model: str
    id: str
    bases: Bases
    # For a draft: the part of a larger variable that the values are.
    part: DraftPart | None = None

    def missing(self, digests: Sequence[bytes]) -> list[bytes]:
        return self.backend.missing_chunks(self.model, self.id, digests)

    def send_missing(self, chunks: Mapping[bytes, _Hashed]) -> None:
        if not chunks:
            return
        missing = [self._with_bases(chunks[digest]) for digest in self.missing(list(chunks))]
        if not missing:
            return
        if refused := self.backend.put_chunks(self.model, self.id, missing):
            self.backend.put_chunks(self.model, self.id, [chunks[digest].chunk for digest in refused])

    def _with_bases(self, hashed: _Hashed) -> Chunk:
        variable = hashed.run.variable
        if dtype_of(variable) == STRING or not is_patchable(len(hashed.chunk.data)):
            return hashed.chunk
        name, box = variable.name, hashed.box()
        if self.part:
            name, box = self.part.name, _moved(box, self.part.offset)
        bases = self.bases.at(name, dtype_of(variable), box)
        return hashed.chunk._replace(bases=bases, row_bytes=row_bytes_of(box.shape, itemsize_of(variable)))


def _moved(box: Box, offset: Shape) -> Box:
    return Box(tuple(start + shift for start, shift in zip(box.offset, offset, strict=True)), box.shape)


def _present_already(variables: Sequence[Variable], upload: _Upload) -> dict[Variable, _PartDigests]:
    """Return the digests of the variables that need not even be read.

    Those come from a registry, and so know their digests, and the upload's registry has all of their chunks.
    """
    known: dict[Variable, list[bytes]] = {}
    for variable in variables:
        chunks = chunks_of(variable)
        if chunks is not None:
            known[variable] = [digest for _, digest in chunks]
    offered = list(dict.fromkeys(itertools.chain.from_iterable(known.values())))
    missing: set[bytes] = set()
    for start in range(0, len(offered), _OFFER_CHUNKS):
        missing.update(upload.missing(offered[start : start + _OFFER_CHUNKS]))
    return {
        variable: _split_by_part(variable, digests)
        for variable, digests in known.items()
        if missing.isdisjoint(digests)
    }


def _split_by_part(variable: Variable, digests: Sequence[bytes]) -> _PartDigests:
    remaining = iter(digests)
    counts = [ChunkGrid(part.shape, itemsize_of(variable)).count for part in boxes_of(variable)]
    return [list(itertools.islice(remaining, count)) for count in counts]


def _plan_runs(variable: Variable, parts: Sequence[Box], digests: _PartDigests) -> Iterator[_ChunkRun]:
    for part, part_digests in zip(parts, digests, strict=True):
        grid = ChunkGrid(part.shape, itemsize_of(variable))
        for box in grid.runs(_CHUNKS_PER_RUN):
            axes = zip(part.offset, box.offset, box.shape, strict=True)
            selection = tuple(range(origin + start, origin + start + size) for origin, start, size in axes)
            yield _ChunkRun(variable, selection, grid.max_elements, part_digests)


def _transfer(
    runs: Sequence[_ChunkRun],
    backend: Backend,
    send: Callable[[Mapping[bytes, _Hashed]], None],
    on_progress: Progress,
) -> None:
    """Read and hash the runs batch by batch, while other threads call `send` on those that are ready."""
    done, total = 0, sum(run.nominal_bytes for run in runs)
    offered: set[bytes] = set()
    # The batches that are being sent, oldest first, each with its size.
    sending: deque[tuple[Future[None], int]] = deque()
    on_progress(done, total)
    # A server gets one batch after the other, so that a lost connection costs only one.
    threads = 1 if is_url(backend.location) else _BATCHES_AT_ONCE
    with ThreadPoolExecutor(threads, "weightsvc-push") as senders:
        for batch in batches(runs, lambda run: run.nominal_bytes, _BATCH_BYTES, _BATCH_RUNS):
            if len(sending) == _BATCHES_AT_ONCE:
                oldest, size = sending.popleft()
                oldest.result()
                done += size
                on_progress(done, total)
            new = {
                each.chunk.digest: each for each in _hash_chunks(batch) if each.chunk.digest not in offered
            }
            offered.update(new)
            sending.append((senders.submit(send, new), sum(run.nominal_bytes for run in batch)))
        for future, _ in sending:
            future.result()
    on_progress(total, total)


def _hash_chunks(batch: Sequence[_ChunkRun]) -> Iterator[_Hashed]:
    """Read the runs, yield their chunks, and add each chunk's digest to its run's list."""
    arrays = read_selections([(run.variable, run.selection) for run in batch])
    for run, array in zip(batch, arrays, strict=True):
        flat = array.reshape(-1)
        for number, start in enumerate(range(0, len(flat), run.chunk_elements)):
            data = to_bytes(flat[start : start + run.chunk_elements])
            if dtype_of(run.variable) == STRING and len(data) > MAX_CHUNK_BYTES:
                raise LimitError(
                    f"The strings of {run.variable.name!r} are too long: {run.chunk_elements} in a row "
                    f"take {len(data)} bytes, and the limit is {MAX_CHUNK_BYTES}."
                )
            digest = digest_of(data)
            run.digests.append(digest)
            yield _Hashed(Chunk(digest, data), run, number)
