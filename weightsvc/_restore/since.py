"""The `since` argument of `restore`, which saves reading what the model holds already.

The model's present values are hashed chunk by chunk. A chunk that has the stored digest is not read. One that
has a digest of the version `since` is brought up to date with a patch, and hashed again. All else is read. So
a wrong `since` costs time, but never gives a wrong value.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from weightsvc._base.errors import CorruptionError, WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches, run_all
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    checkpoint_of,
    chunks_of,
    dtype_of,
    hidden_variables,
    read_selections,
    reader_of,
    whole_of,
)
from weightsvc._checkpoint.derived import DerivedReader
from weightsvc._checkpoint.dtypes import STRING, Array, to_bytes
from weightsvc._checkpoint.selection import Selection, overlap, select_box, shifted
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.patches import Change, apply_patch, is_patchable, row_bytes_of
from weightsvc._registry.reading import ManifestReader

_BATCH_BYTES = 128 * MIB


class PresentValues(NamedTuple):
    """A copy of what the model now has in the place of one box of a stored variable."""

    stored: Variable
    box: Box
    values: Array


class _Region(NamedTuple):
    """The part of such a copy that one stored chunk covers."""

    stored: Variable
    selection: Selection
    values: Array
    # The chunk's digest, or None if the region is only a part of the chunk.
    digest: bytes | None


def has_digests(stored: Variable) -> bool:
    """Tell whether a variable's chunks have digests that its live values can be compared with."""
    return dtype_of(stored) != STRING and chunks_of(stored) is not None


def bring_up_to_date(copies: Sequence[PresentValues], since: Checkpoint) -> None:
    """Change the arrays, in place, into the stored values."""
    known = _digests_in(since)
    regions = (region for copy in copies for region in _regions_of(copy))
    for batch in batches(regions, lambda region: region.values.nbytes, _BATCH_BYTES):
        stale = _patch_where_possible(batch, known)
        arrays = read_selections([(region.stored, region.selection) for region in stale])
        for region, array in zip(stale, arrays, strict=True):
            region.values[...] = array


def _digests_in(since: Checkpoint) -> set[bytes]:
    # The version only saves reading, so it is no error if it has been deleted meanwhile.
    with contextlib.suppress(WeightsvcError):
        variables = [*whole_of(since).values(), *hidden_variables(whole_of(since))]
        return {digest for variable in variables for _, digest in chunks_of(variable) or ()}
    return set()


def _regions_of(copy: PresentValues) -> Iterator[_Region]:
    if not copy.values.size:
        return
    wanted = select_box(copy.box)
    for box, digest in chunks_of(copy.stored) or ():
        if found := overlap(wanted, box):
            values = copy.values[found.within_result]
            selection = shifted(found.within_box, box.offset)
            yield _Region(copy.stored, selection, values, digest if values.shape == box.shape else None)


def _patch_where_possible(regions: Sequence[_Region], known: set[bytes]) -> list[_Region]:
    """Patch the regions that hold a chunk with a known digest, and return those that must still be read."""
    # The digest of what each region holds now, by the region's number.
    present: dict[int, bytes] = {}

    def hash_region(number: int) -> None:
        present[number] = digest_of(to_bytes(regions[number].values))

    def patch_region(job: tuple[int, bytes]) -> None:
        number, patch = job
        values = regions[number].values
        chunk = np.ascontiguousarray(values)
        # After a damaged patch the digest is wrong, so the region is read.
        with contextlib.suppress(CorruptionError):
            apply_patch(patch, np.asarray(to_bytes(chunk)))
        if chunk is not values:
            values[...] = chunk
        hash_region(number)

    whole_chunks = [number for number, region in enumerate(regions) if region.digest]
    run_all(hash_region, whole_chunks, sum(regions[number].values.nbytes for number in whole_chunks))

    changes: dict[ManifestReader, dict[int, Change]] = defaultdict(dict)
    for number, base in present.items():
        stored, _, values, digest = regions[number]
        reader = _version_behind(checkpoint_of(stored))
        if reader and digest and digest != base and base in known and is_patchable(values.nbytes):
            changes[reader][number] = Change(base, digest, row_bytes_of(values.shape, values.itemsize))
    for reader, wanted in changes.items():
        patches = zip(wanted, reader.patches_for(list(wanted.values())), strict=True)
        jobs = [(number, patch) for number, patch in patches if patch]
        run_all(patch_region, jobs, sum(regions[number].values.nbytes for number, _ in jobs))
    return [region for number, region in enumerate(regions) if present.get(number, b"") != region.digest]


def _version_behind(checkpoint: Checkpoint) -> ManifestReader | None:
    """Return the reader of the registry's version that a checkpoint is, or that its recipe reads."""
    reader = reader_of(checkpoint)
    if isinstance(reader, DerivedReader):
        return _version_behind(reader.source)
    return reader if isinstance(reader, ManifestReader) else None
