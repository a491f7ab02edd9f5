"""Verifying every byte that a version depends on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from weightsvc._base.errors import AccessError, CorruptionError, UnavailableError
from weightsvc._registry.backend import Checked
from weightsvc._store import journal as lines
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.catalog.schema import chunks, packs, records
from weightsvc._store.chunk_reads import verified_chunks
from weightsvc._store.packs import Chain, Piece
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import (
    VERSIONS,
    audit,
    manifest_of,
    rows_in,
)


def check(persistence: Persistence) -> Checked:
    """Damaged chunks are marked, so that the next push of them is not skipped."""
    audit(persistence)
    with persistence.reading() as connection:
        keys = connection.scalars(sa.select(packs.c.key)).all()
        patches_of = defaultdict(list)
        for digest, base in chunk_catalog.bases_by_patch(connection).items():
            patches_of[base].append(digest)
    sizes: dict[bytes, int] = {}
    # The copies whose mark could not be changed, with whether they are damaged.
    unmarked: dict[tuple[bytes, str], bool] = {}

    def check_all(digests: list[bytes]) -> None:
        with persistence.reading() as connection:
            rows = chunk_catalog.rows_of(connection, digests)
        sizes.update((digest, rows[digest].size) for digest in digests if digest in rows)
        wrong = _wrong_marks(persistence, rows, digests)
        try:
            _update_marks(persistence, wrong)
        except (AccessError, UnavailableError):
            unmarked.update(((piece.digest, piece.pack), is_damaged) for piece, is_damaged in wrong.items())

    # A plain chunk goes with all that is made of it, so that each byte is read once.
    for pack in keys:
        family = [
            digest for digest, row in rows_in(persistence, pack).items() if row.pack == pack and not row.base
        ]
        for digest in family:
            family += patches_of.pop(digest, ())
        check_all(family)
    check_all([digest for strays in patches_of.values() for digest in strays])

    with persistence.reading() as connection:
        stored = connection.execute(VERSIONS).all()
        has_journal = persistence.head_in(connection) is not None
        marks = connection.execute(sa.select(*chunks.c["digest", "pack", "damaged"]))
        intact = {
            digest for digest, pack, is_damaged in marks if not unmarked.get((digest, pack), is_damaged)
        }
    report = Checked(len(stored), len(sizes), sum(sizes.values()), {}, [], _records_lacking(persistence))
    for version in stored:
        ref = f"{version.model}:{version.number}"
        try:
            manifest = manifest_of(persistence, version)
        except CorruptionError:
            report.unreadable.append(ref)
            continue
        if manifest and has_journal:
            persistence.manifests.mend_index(version.manifest, version.digest, ref, manifest)
        for entry, parts in manifest.chunks.items() if manifest else ():
            if not all(map(intact.issuperset, parts)):
                report.damaged.setdefault(ref, []).append(entry.name)
    return report


def check_chunks(persistence: Persistence, digests: Sequence[bytes]) -> None:
    """Bring the marks of these chunks up to date."""
    with persistence.reading() as connection:
        rows = chunk_catalog.rows_of(connection, digests)
    _update_marks(persistence, _wrong_marks(persistence, rows, digests))


def _wrong_marks(
    persistence: Persistence, rows: chunk_catalog.Rows, digests: Sequence[bytes]
) -> dict[Piece, bool]:
    """Return the chunks whose mark is wrong, with whether they are damaged. A damaged base counts."""

    def is_damaged(chains: list[Chain]) -> dict[Chain, bool]:
        return {chain: data is None for chain, data in verified_chunks(persistence.blobs, chains)}

    found = is_damaged([chunk_catalog.chain_in(rows, digest) for digest in digests if digest in rows])
    wrong = {chain: state for chain, state in found.items() if state != rows[chain[-1].digest].damaged}
    if patched := [chain for chain, state in wrong.items() if state and len(chain) > 1]:
        # gc may have moved a base meanwhile, which leaves the patch where it was.
        with persistence.reading() as connection:
            now = chunk_catalog.locate(connection, [chain[-1].digest for chain in patched])
        for chain in patched:
            del wrong[chain]
        wrong |= {chain: True for chain, state in is_damaged(list(now.values())).items() if state}
    return {chain[-1]: state for chain, state in wrong.items()}


def _update_marks(persistence: Persistence, wrong: Mapping[Piece, bool]) -> None:
    for is_damaged in set(wrong.values()):
        with persistence.writing() as connection:
            chunk_catalog.mark(connection, [p for p in wrong if wrong[p] == is_damaged], damaged=is_damaged)


def _records_lacking(persistence: Persistence) -> list[int]:
    """Return the records that only the catalog holds intact. A copy that has no journal yet lacks none."""
    with persistence.reading() as connection:
        held = (
            set(connection.scalars(sa.select(records.c.number))) if persistence.head_in(connection) else set()
        )
    numbers = lines.numbers_in(persistence.blobs)
    return sorted(held - lines.read_all(persistence.blobs, numbers).keys()) if numbers else []
