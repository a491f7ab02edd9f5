"""Proving from the blobs themselves that an orphan is dead.

An orphan is a blob that the catalog does not refer to, and whose upload is over. The catalog may be wrong, so
gc deletes an orphan only if nothing in it is needed: each chunk in its own index is in no manifest, or has
been read intact from another pack.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._registry.chunking import digest_of
from weightsvc._store import layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, schema
from weightsvc._store.chunk_reads import intact_among, read_pieces
from weightsvc._store.packs import Copy, piece_in, read_indexes
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import StoredVersion, manifest_of


class Needed(NamedTuple):
    """The keys of the orphans that hold the only good copy of something."""

    # A version needs these, so the catalog is wrong, or has changed meanwhile.
    surely: set[str]
    # A lost or a damaged version may need these.
    perhaps: set[str]


def find_needed(
    persistence: Persistence,
    orphans: Mapping[str, int],
    versions: Collection[StoredVersion],
    unexplained_chunks: set[bytes],
) -> Needed:
    """Return the orphans that must be kept, for these versions or for the chunks of unexplained manifests.

    `orphans` has the size of each, by key.
    """
    blobs = persistence.blobs
    finished = {key: size for key, size in orphans.items() if layout.is_finished(key)}
    packs = {key: size for key, size in finished.items() if key.startswith(layout.PACKS)}
    copies = _copies_in(blobs, packs)
    used, unreadable = _read_manifests(persistence, versions, wants_chunks=bool(copies))

    needed = Needed(surely=set(), perhaps=set())
    if unreadable:
        # An orphan may be a good copy of a version's damaged manifest.
        others = finished.keys() - packs.keys()
        needed.surely.update(key for key in others if _digest_at(blobs, key) in unreadable)

    base_of = _bases_by_pack_indexes(persistence) if copies else {}
    used = chunk_catalog.with_bases(used, base_of) & copies.keys()
    perhaps_used = chunk_catalog.with_bases(unexplained_chunks, base_of) & copies.keys()
    with persistence.reading() as connection:
        # A catalog that was rebuilt without a manifest has that manifest's digest in place of its chunks.
        # Then any chunk may be one of them.
        has_unknown_chunks = chunk_catalog.locate(connection, [bytes.fromhex(d) for d in unreadable])
        wanted = set(copies) if has_unknown_chunks else used | perhaps_used
        chains = chunk_catalog.locate(connection, wanted).values()
    elsewhere = [chain for chain in chains if not any(piece.pack in orphans for piece in chain)]

    for digest in wanted - intact_among(blobs, elsewhere):
        for pack, placement in copies[digest]:
            piece = piece_in(pack, placement)
            if placement.base:
                # The patch's base may be lost, so it does not prove the catalog wrong. But a push may yet
                # heal that base.
                if read_pieces(blobs, [piece])[piece] is not None:
                    needed.perhaps.add(pack)
                continue
            keys = needed.surely if digest in used else needed.perhaps
            if pack not in keys and intact_among(blobs, [(piece,)]):
                keys.add(pack)
    return needed


def _copies_in(blobs: Blobs, packs: Mapping[str, int]) -> dict[bytes, list[Copy]]:
    """Return the copies of each chunk that the indexes of these packs list."""
    copies = defaultdict(list)
    for pack, index in read_indexes(blobs, packs):
        for placement in index or ():
            copies[placement.digest].append(Copy(pack, placement))
    return dict(copies)


def _read_manifests(
    persistence: Persistence, versions: Collection[StoredVersion], *, wants_chunks: bool
) -> tuple[set[bytes], set[str]]:
    """Return the chunks that the versions use, if wanted, and the digests of the unreadable manifests."""
    used: set[bytes] = set()
    unreadable = set()
    one_for_each_blob = {(version.digest, version.manifest): version for version in versions}
    for version in one_for_each_blob.values():
        try:
            manifest = manifest_of(persistence, version)
        except CorruptionError:
            unreadable.add(version.digest)
            continue
        if manifest is not None and wants_chunks:
            used.update(manifest.digests())
    return used, unreadable


def _bases_by_pack_indexes(persistence: Persistence) -> dict[bytes, bytes]:
    """Return the base of each patch. The index of the patch's pack overrules the catalog."""
    with persistence.reading() as connection:
        base_of = chunk_catalog.bases_by_patch(connection)
        places = connection.execute(sa.select(*schema.chunks.c["digest", "pack"]))
        pack_of = {row.digest: row.pack for row in places}
        sizes = {key: size for key, size in connection.execute(sa.select(schema.packs)) if size}
    for pack, index in read_indexes(persistence.blobs, sizes):
        for placement in index or ():
            # Skip a copy of a chunk that the catalog places in another pack.
            if placement.base and pack_of.get(placement.digest, pack) == pack:
                base_of[placement.digest] = placement.base
    return base_of


def _digest_at(blobs: Blobs, key: str) -> str | None:
    try:
        return digest_of(blobs.get(key)).hex()
    except NotFoundError:
        return None
