"""Copying one pack into a backup, so that the backup's copy only ever gets better.

A pack is copied chunk by chunk, and each chunk is verified on the way. One that is damaged in the source is
taken from the backup's old copy. If it is intact in neither, its place stays empty and the index leaves it
out. Chunks keep their offsets, so the copy of an intact pack is exact, and any catalog can read a mended one.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches
from weightsvc._store.blobs import Blobs
from weightsvc._store.chunk_reads import read_pieces
from weightsvc._store.packs import PackEncoder, PackItem, Placement, piece_in, read_index

# How much of a pack is read at a time.
_BATCH_BYTES = 4 * MIB


class PackJob(NamedTuple):
    key: str
    # The pack's size on each side, or None where it is absent.
    source_size: int | None
    backup_size: int | None
    # Whether to read the backup's copy even if its index is right.
    is_due: bool


class CopiedPack(NamedTuple):
    """The chunks of a pack that count as intact on each side, once it has been copied."""

    in_source: list[Placement]
    in_backup: list[Placement]
    written_bytes: int = 0
    # Whether the backup's copy is as its index says, or None if it was not read.
    is_sound: bool | None = None


def copy_pack(
    source: Blobs, backup: Blobs, job: PackJob, rows_in_catalog: Callable[[str], list[Placement]]
) -> CopiedPack:
    """Give the backup every chunk of a pack that is intact on either side.

    `rows_in_catalog` stands in for the source's index, if that is damaged.
    """
    key = job.key
    source_index = _index_of(source, key, job.source_size)
    backup_index = _index_of(backup, key, job.backup_size)
    if backup_index is not None and backup_index == source_index:
        if not job.is_due:
            return CopiedPack(source_index, backup_index)
        if _intact_in(backup, key, backup_index) == backup_index:
            return CopiedPack(source_index, backup_index, is_sound=True)

    rows = list(backup_index or ())
    if source_index is not None:
        rows += source_index
    elif job.source_size is not None:
        rows += rows_in_catalog(key)
    rows = sorted({row.digest: row for row in rows}.values(), key=lambda row: row.offset)
    if not rows:
        return CopiedPack([], [])

    if job.backup_size is None:
        written, size = _write(backup, key, rows, [source])
        return CopiedPack(written if source_index else [], written, size, is_sound=True)

    offered = _intact_in(source, key, rows)
    in_source = offered if source_index else []
    held = _intact_in(backup, key, backup_index or [])
    if backup_index is not None and set(offered) <= set(held):
        return CopiedPack(in_source, held, is_sound=held == backup_index)
    written, size = _write(backup, key, rows, [backup, source])
    return CopiedPack(in_source, written, size, is_sound=True)


def put_beside_others(backup: Blobs, key: str, pieces: PackEncoder | Sequence[bytes]) -> None:
    """Write a blob that another backup may be writing too."""
    # The other one clears away half-written files once the blob exists.
    with contextlib.suppress(NotFoundError):
        backup.put(key, pieces)


def read_back_error(backup: Blobs, key: str) -> CorruptionError:
    return CorruptionError(
        f"{backup.label}/{key} does not read back as it was written. Check that storage, and back up again."
    )


class PackGoneError(Exception):
    """A pack was deleted while it was copied: by gc in the source, or by another backup."""


def _index_of(blobs: Blobs, key: str, size: int | None) -> list[Placement] | None:
    return None if size is None else read_index(blobs, key, size)


def _in_batches(rows: Sequence[Placement]) -> Iterator[list[Placement]]:
    return batches(rows, lambda row: row.patch_size or row.size, _BATCH_BYTES)


def _read(blobs: Blobs, key: str, rows: Sequence[Placement]) -> dict[Placement, memoryview]:
    """Return the stored bytes of those of the rows that pass all their checksums."""
    pieces = {piece_in(key, row): row for row in rows}
    return {pieces[piece]: data for piece, data in read_pieces(blobs, pieces).items() if data is not None}


def _intact_in(blobs: Blobs, key: str, rows: Sequence[Placement]) -> list[Placement]:
    return [row for batch in _in_batches(rows) for row in _read(blobs, key, batch)]


def _write(
    backup: Blobs, key: str, rows: Sequence[Placement], origins: Sequence[Blobs]
) -> tuple[list[Placement], int]:
    """Write a pack from the first origin that has each chunk intact. Return its index and its size."""
    pack = PackEncoder(_items(key, rows, origins), offsets={row.digest: row.offset for row in rows})
    put_beside_others(backup, key, pack)
    written = list(pack.placements.values())
    if read_index(backup, key, pack.size) != written or _intact_in(backup, key, written) != written:
        if not _exists(backup, key):
            raise PackGoneError
        raise read_back_error(backup, key)
    return written, pack.size


def _items(key: str, rows: Sequence[Placement], origins: Sequence[Blobs]) -> Iterator[PackItem]:
    for batch in _in_batches(rows):
        found: dict[Placement, memoryview] = {}
        for origin in origins:
            found |= _read(origin, key, [row for row in batch if row not in found])
        # What gc has deleted is not damaged, and must not replace a copy that another backup has just made.
        if len(found) < len(batch) and not _exists(origins[-1], key):
            raise PackGoneError
        for row in batch:
            if row in found:
                yield PackItem(row.digest, found[row], row.size, row.base)


def _exists(blobs: Blobs, key: str) -> bool:
    try:
        with contextlib.suppress(CorruptionError):
            blobs.read_into(key, [(0, memoryview(bytearray(1)))])
    except NotFoundError:
        return False
    return True
