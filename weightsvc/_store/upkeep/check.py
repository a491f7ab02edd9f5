"""`weightsvc check`: proving that the blobs alone would restore every version, live or deleted.

Each chunk is read, and its mark `damaged` in the catalog is set or cleared. A push sends a marked chunk
again, which heals it. The report then names the variables that have a damaged chunk.

A restore also needs what a running registry never reads: the packs' own indexes, and the journal's blobs.
Both are compared with the catalog, from which `recover` can mend them.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import AccessError, CorruptionError, UnavailableError
from weightsvc._registry.backend import Checked
from weightsvc._store import journal, layout
from weightsvc._store.catalog import chunk_catalog, schema
from weightsvc._store.catalog.schema import chunks, packs
from weightsvc._store.chunk_reads import verified_chunks
from weightsvc._store.packs import Chain, Copy, Piece, Placement, read_indexes
from weightsvc._store.persistence import Persistence
from weightsvc._store.reducer import JournalState
from weightsvc._store.upkeep.audit import (
    audit,
    chunks_by_owner,
    live_versions,
    manifest_of,
    rows_in_pack,
    unpurged_versions,
)

_PACKS_PER_QUERY = 64
# Whether a chunk is damaged, by its digest and its pack, for the chunks whose mark could not be corrected.
_UnwrittenMarks = dict[tuple[bytes, str], bool]


def check(persistence: Persistence) -> Checked:
    """Verify the catalog, the chunks, the packs, the manifests and the journal, and report the damage."""
    state = audit(persistence)
    # A server has not read the marker since it started. This raises if the marker is damaged.
    layout.read_marker(persistence.blobs)
    sizes, unwritten = _check_all_chunks(persistence)
    with persistence.reading() as connection:
        versions = unpurged_versions(connection)
        live = set(live_versions(connection))
        metadata = _metadata_by_ref(connection)
        uses = chunks_by_owner(connection, schema.uses.c.model)
        has_journal = persistence.head_in(connection) is not None
        intact = _intact_chunks(connection, unwritten)
    report = Checked(
        versions=len(live),
        chunks=len(sizes),
        size=sum(sizes.values()),
        damaged={},
        unreadable=[],
        records=_faulty_records(persistence, state) if has_journal else [],
        packs=find_unindexed_packs(persistence, state.swept),
    )
    for version in versions:
        try:
            manifest = manifest_of(persistence, version)
        except CorruptionError:
            report.unreadable.append(version.ref)
            continue
        if manifest is None:
            continue
        if metadata[version.ref] != manifest.metadata:
            raise persistence.database.damaged(f"it has other metadata for {version.ref} than the manifest")
        if not uses[version.model].issuperset(manifest.digests()):
            raise persistence.database.damaged(f"it lacks chunks that {version.model!r} uses")
        # A store of format 1 gets no new blobs before its upgrade.
        if has_journal and version in live:
            persistence.manifests.mend_index(version.manifest, version.digest, version.ref, manifest)
        for entry, parts in manifest.chunks.items():
            if not all(intact.issuperset(digests) for digests in parts):
                report.damaged.setdefault(version.ref, []).append(entry.name)
    harmed = {*report.damaged, *report.unreadable}
    report.deleted.extend(
        version.ref for version in versions if version.ref in harmed and version not in live
    )
    return report


def _metadata_by_ref(connection: sa.Connection) -> dict[str, Any]:
    found = {}
    for table in (schema.versions, schema.deleted):
        for model, number, text in connection.execute(sa.select(*table.c["model", "number", "metadata"])):
            found[f"{model}:{number}"] = json.loads(text)
    return found


def find_unindexed_packs(persistence: Persistence, swept: Collection[str]) -> list[str]:
    """Return the packs whose own index does not list an intact chunk where the catalog places it.

    Such a chunk can be read now, but might be lost together with the catalog. The index of a pack that a
    record has swept counts for nothing, since gc may delete that pack at any time.
    """
    with persistence.reading() as connection:
        known = set(connection.scalars(sa.select(packs.c.key)))
    sizes = {key: size for key, size in persistence.blobs.sizes(layout.PACKS).items() if key in known}
    indexes = read_indexes(persistence.blobs, sizes)
    unindexed: list[str] = []
    while batch := dict(itertools.islice(indexes, _PACKS_PER_QUERY)):
        listed: set[Copy] = set()
        for pack, index in batch.items():
            if index and pack not in swept:
                listed.update(Copy(pack, placement) for placement in index)
        # The catalog is asked after the indexes are read, so it has no rows for a pack that gc has freed.
        query = sa.select(chunks.c.pack, *chunks.c[*Placement._fields])
        with persistence.reading() as connection:
            rows = connection.execute(query.where(chunks.c.pack.in_(batch), ~chunks.c.damaged)).all()
        unindexed += {pack for pack, *place in rows if Copy(pack, Placement(*place)) not in listed}
    return sorted(unindexed)


def _faulty_records(persistence: Persistence, state: JournalState) -> list[int]:
    """Return the numbers of the records that the journal's blobs lack, or hold otherwise than `state`."""
    blobs = persistence.blobs
    numbers = journal.numbers_in(blobs)
    if not numbers and not _has_had_a_journal(persistence):
        return []
    stored = journal.read_all(blobs, numbers)
    differing = {n for n in range(1, state.position + 1) if stored.get(n) != state.lines.get(n)}
    return sorted(differing.union(journal.find_faults(blobs, numbers, state.lines, state.resumed_at)))


def _has_had_a_journal(persistence: Persistence) -> bool:
    """Return False for a directory to which nothing was pushed, and that `weightsvc backup` did not write.

    That is a backup as the manual of format 1 describes it. It includes the catalog, and gets its journal at
    the next write.
    """
    blobs = persistence.blobs
    return not blobs.is_local or persistence.has_reserve() or bool(blobs.sizes(layout.BACKUPS))


def check_chunks(persistence: Persistence, digests: Sequence[bytes]) -> None:
    """Read these chunks, and bring their marks up to date."""
    with persistence.reading() as connection:
        rows = chunk_catalog.rows_of(connection, digests)
    _write_marks(persistence, _find_wrong_marks(persistence, rows, digests))


def _check_all_chunks(persistence: Persistence) -> tuple[dict[bytes, int], _UnwrittenMarks]:
    """Read and mark every chunk. Return their sizes, and the marks that a read-only catalog did not take."""
    sizes: dict[bytes, int] = {}
    unwritten: _UnwrittenMarks = {}
    for digests in _chunks_by_pack(persistence):
        with persistence.reading() as connection:
            rows = chunk_catalog.rows_of(connection, digests)
        sizes.update((digest, rows[digest].size) for digest in digests if digest in rows)
        corrections = _find_wrong_marks(persistence, rows, digests)
        try:
            _write_marks(persistence, corrections)
        except (AccessError, UnavailableError):
            for piece, is_damaged in corrections.items():
                unwritten[piece.digest, piece.pack] = is_damaged
    return sizes, unwritten


def _chunks_by_pack(persistence: Persistence) -> Iterator[list[bytes]]:
    """Yield each pack's plain chunks with all the patches that build on them, so that each is read once."""
    with persistence.reading() as connection:
        keys = connection.scalars(sa.select(packs.c.key)).all()
        patches_of = defaultdict(list)
        for digest, base in chunk_catalog.bases_by_patch(connection).items():
            patches_of[base].append(digest)
    for pack in keys:
        rows = rows_in_pack(persistence, pack).values()
        group = [row.digest for row in rows if row.pack == pack and not row.base]
        # The list grows during the loop, so the loop reaches the patches of patches too.
        for digest in group:
            group += patches_of.pop(digest, ())
        yield group
    # These patches lead to no plain chunk that was seen.
    yield [digest for patches in patches_of.values() for digest in patches]


def _intact_chunks(connection: sa.Connection, unwritten: _UnwrittenMarks) -> set[bytes]:
    marks = connection.execute(sa.select(*chunks.c["digest", "pack", "damaged"]))
    return {digest for digest, pack, is_damaged in marks if not unwritten.get((digest, pack), is_damaged)}


def _find_wrong_marks(
    persistence: Persistence, rows: chunk_catalog.Rows, digests: Sequence[bytes]
) -> dict[Piece, bool]:
    """Return the chunks whose mark is wrong, with whether they are damaged. A damaged base counts."""
    chains = [chunk_catalog.chain_in(rows, digest) for digest in digests if digest in rows]
    corrections: dict[Piece, bool] = {}
    doubtful = []
    for chain, is_damaged in _read_chains(persistence, chains):
        chunk = chain[-1]
        if is_damaged == rows[chunk.digest].damaged:
            continue
        if is_damaged and len(chain) > 1:
            doubtful.append(chunk.digest)
        else:
            corrections[chunk] = is_damaged
    if doubtful:
        # gc may have moved a base meanwhile. `mark` would not notice that, since the patch has not moved.
        with persistence.reading() as connection:
            current = chunk_catalog.locate(connection, doubtful)
        for chain, is_damaged in _read_chains(persistence, current.values()):
            if is_damaged:
                corrections[chain[-1]] = True
    return corrections


def _read_chains(persistence: Persistence, chains: Iterable[Chain]) -> Iterator[tuple[Chain, bool]]:
    """Yield each chain with whether it is damaged."""
    for chain, data in verified_chunks(persistence.blobs, list(chains)):
        yield chain, data is None


def _write_marks(persistence: Persistence, marks: Mapping[Piece, bool]) -> None:
    for is_damaged in set(marks.values()):
        pieces = [piece for piece, mark in marks.items() if mark == is_damaged]
        with persistence.writing() as connection:
            chunk_catalog.mark(connection, pieces, damaged=is_damaged)
