"""Filling the catalog anew from the blobs.

The journal gives the versions, the tags and the history. The manifests give the chunks that each model uses,
and the packs' own indexes say where those lie. Tokens and open uploads are in no blob, so they are kept.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import NotFoundError
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.manifest import decode_manifest
from weightsvc._store import layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, journal_catalog, schema
from weightsvc._store.catalog.database import in_batches, insert
from weightsvc._store.catalog.journal_catalog import ManifestContents
from weightsvc._store.chunk_reads import intact_among
from weightsvc._store.journal import JournalState
from weightsvc._store.packs import Chain, Copy, Placement, piece_in, read_indexes

# Where the catalog places a chunk that no pack holds. The chunk counts as damaged, so a push heals it.
_NOWHERE = f"{layout.PACKS}/lost"


def rebuild(blobs: Blobs, connection: sa.Connection, lines: Sequence[bytes]) -> JournalState:
    """Make the catalog say what these lines of the journal say, and return their state."""
    clear_journal_tables(connection)
    state = _add_records(connection, lines)
    _update_tokens_and_uploads(connection, state)
    models = [{"name": name, "last_number": number} for name, number in state.last_numbers.items()]
    insert(connection, schema.models, models)
    used = _add_versions(blobs, connection, state)
    tags = [{"model": model, "name": tag, "number": n} for (model, tag), n in state.live_tags().items()]
    insert(connection, schema.tags, tags)
    _replace_chunks(blobs, connection, set().union(*used.values()), state.swept)
    for model, digests in used.items():
        chunk_catalog.add_uses(connection, model, state.last_numbers[model], digests)
    return state


def clear_journal_tables(connection: sa.Connection) -> None:
    """Empty the tables whose rows follow from the journal."""
    for table in (
        schema.tags,
        schema.versions,
        schema.deleted,
        schema.uses,
        schema.models,
        schema.history,
        schema.records,
    ):
        connection.execute(sa.delete(table))


def read_contents(blobs: Blobs, key: str, digest: str) -> ManifestContents | None:
    """Return what the catalog keeps of a manifest, or None if the blob is absent or has another digest."""
    data = _read_or_empty(blobs, key)
    if digest_of(data).hex() != digest:
        return None
    manifest = decode_manifest(data)
    return ManifestContents(manifest.metadata, set(manifest.digests()))


def _add_records(connection: sa.Connection, lines: Sequence[bytes]) -> JournalState:
    """Fill the catalog's copy of the journal and its history, and return the state that they lead to."""
    state = JournalState()
    for batch in in_batches(lines):
        records, history = [], []
        for line in batch:
            if record := state.add(line):
                records.append(journal_catalog.record_row(record, line))
                history += journal_catalog.history_rows(record)
        insert(connection, schema.records, records)
        insert(connection, schema.history, history)
    connection.execute(sa.update(schema.registry).values(position=state.position, head=state.head))
    return state


def _update_tokens_and_uploads(connection: sa.Connection, state: JournalState) -> None:
    """Revoke the tokens that the journal has revoked, and end the uploads that it has ended."""
    if state.is_closed:
        connection.execute(sa.update(schema.registry).values(closed=True))
    for ids in in_batches(list(state.revoked_tokens)):
        connection.execute(sa.update(schema.tokens).where(schema.tokens.c.id.in_(ids)).values(revoked=True))
    for upload in state.ended_uploads.intersection(connection.scalars(sa.select(schema.uploads.c.id))):
        chunk_catalog.end_upload(connection, upload)


def _add_versions(blobs: Blobs, connection: sa.Connection, state: JournalState) -> dict[str, set[bytes]]:
    """Fill the tables of live and of deleted versions, and return the chunks that each model uses."""
    used: dict[str, set[bytes]] = defaultdict(set)
    keys_by_digest = cache(lambda: _manifest_keys_by_digest(blobs, state.swept))
    live: list[dict[str, Any]] = []
    deleted: list[dict[str, Any]] = []
    drafts = set()
    for version in reversed(state.versions.values()):
        saved = version.saved
        key, contents = saved.manifest, None
        if key not in state.swept:
            contents = read_contents(blobs, key, saved.digest)
        if contents is None:
            # A push may have healed the manifest, which put it into another blob.
            key = keys_by_digest().get(saved.digest, key)
            contents = read_contents(blobs, key, saved.digest)
        if contents is None:
            # The manifest's own digest stands in for its chunks, which tells gc that they are unknown.
            contents = ManifestContents({}, [bytes.fromhex(saved.digest)])
        used[saved.model].update(contents.digests)

        row = journal_catalog.version_row(saved, version.author, contents.metadata) | {"manifest": key}
        if version.deletion:
            deleted.append(
                row | {"record": version.deletion.record, "tags": json.dumps(version.deletion.tags)}
            )
        else:
            # Two versions have one draft's name only if a deletion was lost. The newer one keeps the name.
            is_taken = (saved.model, version.draft) in drafts
            live.append(row | {"draft": None if is_taken else version.draft})
            drafts.add((saved.model, version.draft))
    insert(connection, schema.versions, live)
    insert(connection, schema.deleted, deleted)
    return used


def _manifest_keys_by_digest(blobs: Blobs, swept: Collection[str]) -> dict[str, str]:
    keys = _usable_blobs(blobs, layout.MANIFESTS, swept)
    return {digest_of(_read_or_empty(blobs, key)).hex(): key for key in keys}


def _usable_blobs(blobs: Blobs, folder: str, swept: Collection[str]) -> dict[str, int]:
    """Return the sizes of a folder's finished blobs, but for those that gc is about to delete."""
    sizes = blobs.sizes(folder)
    return {key: size for key, size in sizes.items() if layout.is_finished(key) and key not in swept}


def _read_or_empty(blobs: Blobs, key: str) -> bytes:
    try:
        return blobs.get(key)
    except NotFoundError:
        return b""


def _replace_chunks(
    blobs: Blobs, connection: sa.Connection, used: set[bytes], swept: Collection[str]
) -> None:
    """Fill the tables of packs and chunks anew, for the chunks that are used or leased, and their bases."""
    old_leases = connection.execute(sa.select(schema.leases)).all()
    old_rows = {row.digest: row for row in connection.execute(sa.select(schema.chunks))}
    pack_sizes = _usable_blobs(blobs, layout.PACKS, swept)
    copies = _find_copies(blobs, pack_sizes, old_rows.values())
    leases = [lease for lease in old_leases if lease.digest in copies]
    wanted = used.union(lease.digest for lease in leases)
    suspects = {digest for digest, row in old_rows.items() if row.damaged}
    chosen, intact = _CopyChooser(blobs, copies, suspects).choose(wanted)

    base_of = {digest: copy.placement.base for digest, copy in chosen.items() if copy.placement.base}
    rows = []
    for digest in chunk_catalog.with_bases(wanted, base_of):
        pack, placement = chosen[digest]
        sketch = old_rows[digest].sketch if digest in old_rows else None
        rows.append({**placement._asdict(), "pack": pack, "damaged": digest not in intact, "sketch": sketch})
    for table in (schema.leases, schema.chunks, schema.packs):
        connection.execute(sa.delete(table))
    packs = {str(row["pack"]) for row in rows}
    insert(connection, schema.packs, [{"key": key, "size": pack_sizes.get(key, 0)} for key in packs])
    insert(connection, schema.chunks, rows)
    insert(connection, schema.leases, [lease._asdict() for lease in leases])


def _find_copies(
    blobs: Blobs, pack_sizes: Mapping[str, int], old_rows: Iterable[sa.Row[Any]]
) -> dict[bytes, list[Copy]]:
    """Return every copy of each chunk. The catalog's old rows stand in for a pack's damaged index."""
    copies: dict[bytes, list[Copy]] = defaultdict(list)
    without_index = set()
    for pack, index in read_indexes(blobs, pack_sizes):
        if index is None:
            without_index.add(pack)
            continue
        for placement in index:
            copies[placement.digest].append(Copy(pack, placement))
    for row in old_rows:
        if row.pack in without_index:
            placement = Placement(row.digest, row.offset, row.size, row.base, row.patch_size)
            copies[row.digest].append(Copy(row.pack, placement))
    return dict(copies)


class _CopyChooser:
    """Chooses one copy of each chunk, an intact one where there is one.

    The packs may hold A as a patch of B, and also B as a patch of A. A patch is chosen only after its base,
    so the chosen copies form no cycle.
    """

    def __init__(self, blobs: Blobs, copies: Mapping[bytes, list[Copy]], suspects: Collection[bytes]) -> None:
        self._blobs, self._copies = blobs, copies
        # The chunks that the old catalog had marked as damaged.
        self._suspects = suspects
        self._waiting: set[bytes] = set()
        self._chosen: dict[bytes, Copy] = {}
        # The chain of each chosen chunk. A plain copy has the base None, whose chain is empty.
        self._chains: dict[bytes | None, Chain] = {None: ()}

    def choose(self, wanted: set[bytes]) -> tuple[dict[bytes, Copy], set[bytes]]:
        """Return a copy of each wanted chunk and of each possible base, and which of those are intact."""
        self._waiting = self._with_possible_bases(wanted)
        self._choose_where(self._is_intact)
        intact = set(self._chosen)
        # Damaged chunks, and the patches of damaged or lost ones, are kept, since a push may heal them.
        self._mark_lost([digest for digest in self._waiting if digest not in self._copies])
        self._choose_where(lambda chain: True)
        self._mark_lost(list(self._waiting))
        return self._chosen, intact

    def _with_possible_bases(self, wanted: set[bytes]) -> set[bytes]:
        found, unvisited = set(wanted), list(wanted)
        while unvisited:
            for copy in self._copies.get(unvisited.pop(), ()):
                base = copy.placement.base
                if base and base not in found:
                    found.add(base)
                    unvisited.append(base)
        return found

    def _choose_where(self, is_acceptable: Callable[[Chain], bool]) -> None:
        """Give each waiting chunk its first acceptable copy.

        The first round takes plain copies, and each later round the patches of what the round before has
        chosen.
        """
        bases = set(self._chains)
        while bases:
            for digest in self._waiting:
                for copy in self._copies.get(digest, ()):
                    if copy.placement.base not in bases:
                        continue
                    chain = (*self._chains[copy.placement.base], piece_in(copy.pack, copy.placement))
                    if is_acceptable(chain):
                        self._chosen[digest], self._chains[digest] = copy, chain
                        break
            bases = {digest for digest in self._waiting if digest in self._chosen}
            self._waiting.difference_update(bases)

    def _mark_lost(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self._chosen[digest] = Copy(_NOWHERE, Placement(digest, 0, 0))
            self._chains[digest] = ()
            self._waiting.remove(digest)

    def _is_intact(self, chain: Chain) -> bool:
        """Return whether a copy is intact. It is read only if there is a reason to doubt that."""
        digest = chain[-1].digest
        # A second copy may have been made to heal the first.
        if len(self._copies[digest]) == 1 and digest not in self._suspects:
            return True
        return bool(intact_among(self._blobs, [chain]))
