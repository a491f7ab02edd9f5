"""`since`: bringing live values up to date, and reading only what differs."""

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


class Held(NamedTuple):
    """A copy of what the model holds in place of a box of a stored variable."""

    stored: Variable
    box: Box
    values: Array


class _Region(NamedTuple):
    """What one chunk gives to one box."""

    stored: Variable
    selection: Selection
    values: Array
    # None unless that is the whole chunk.
    digest: bytes | None


def has_digests(stored: Variable) -> bool:
    return dtype_of(stored) != STRING and chunks_of(stored) is not None


def bring_up_to_date(held: Sequence[Held], since: Checkpoint) -> None:
    """Change the arrays into the stored values. A chunk that is not read is seen to have its digest."""
    known = _digests_in(since)
    regions = (region for each in held for region in _regions_of(each))
    for batch in batches(regions, lambda region: region.values.nbytes, _BATCH_BYTES):
        unread = _patched(batch, known)
        arrays = read_selections([(region.stored, region.selection) for region in unread])
        for region, array in zip(unread, arrays, strict=True):
            region.values[...] = array


def _digests_in(since: Checkpoint) -> set[bytes]:
    # It only saves reading, so it may have been deleted meanwhile.
    with contextlib.suppress(WeightsvcError):
        return {digest for variable in whole_of(since).values() for _, digest in chunks_of(variable) or ()}
    return set()


def _regions_of(held: Held) -> Iterator[_Region]:
    wanted = select_box(held.box)
    for box, digest in chunks_of(held.stored) or ():
        if held.values.size and (found := overlap(wanted, box)):
            values = held.values[found.within_result]
            selection = shifted(found.within_box, box.offset)
            yield _Region(held.stored, selection, values, digest if values.shape == box.shape else None)


def _patched(regions: Sequence[_Region], known: set[bytes]) -> list[_Region]:
    """Patch those that hold a known chunk. Return those that must still be read."""
    present: dict[int, bytes] = {}

    def look(number: int) -> None:
        present[number] = digest_of(to_bytes(regions[number].values))

    def patch(job: tuple[int, bytes]) -> None:
        values = regions[job[0]].values
        chunk = np.ascontiguousarray(values)
        with contextlib.suppress(CorruptionError):
            apply_patch(job[1], np.asarray(to_bytes(chunk)))
        if chunk is not values:
            values[...] = chunk
        look(job[0])

    whole = [number for number, region in enumerate(regions) if region.digest]
    run_all(look, whole, sum(regions[number].values.nbytes for number in whole))
    changes: dict[ManifestReader, dict[int, Change]] = defaultdict(dict)
    for number, base in present.items():
        stored, _, values, digest = regions[number]
        may_patch = digest != base and base in known and is_patchable(values.nbytes)
        if may_patch and digest and (reader := _version_behind(checkpoint_of(stored))):
            changes[reader][number] = Change(base, digest, row_bytes_of(values.shape, values.itemsize))
    for reader, wanted in changes.items():
        found = zip(wanted, reader.patches_for(list(wanted.values())), strict=True)
        jobs = [(number, data) for number, data in found if data]
        run_all(patch, jobs, sum(regions[number].values.nbytes for number, _ in jobs))
    return [region for number, region in enumerate(regions) if present.get(number, b"") != region.digest]


def _version_behind(checkpoint: Checkpoint) -> ManifestReader | None:
    reader = reader_of(checkpoint)
    if isinstance(reader, DerivedReader):
        return _version_behind(reader.source)
    return reader if isinstance(reader, ManifestReader) else None
