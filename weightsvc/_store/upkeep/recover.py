"""`weightsvc recover`: rebuilding a catalog that is lost, stale or damaged, and mending the blobs from it.

It first tries to rebuild the catalog in place. If the database is too damaged for that, it salvages the
tokens and the copy of the journal, sets the database aside, and rebuilds into a new one.

Unlike the automatic rebuild in `follower`, it accepts a journal that is not whole. It fills what it can from
the catalog's copy, and writes a last record, whose `Resumed` event makes the journal count as unbroken again.
A journal that is whole gets no record, so a backup can be recovered and still be brought up to date.
"""

import contextlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._registry.access import ROLES, Actor
from weightsvc._store import journal, layout, upgrading
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import format_1, journal_catalog, schema, tokens
from weightsvc._store.catalog.database import Database, now, upsert
from weightsvc._store.persistence import Persistence
from weightsvc._store.rebuilding import read_contents, rebuild
from weightsvc._store.reducer import JournalState, replay
from weightsvc._store.upkeep.audit import UnexplainedManifest, read_unexplained, unexplained_keys
from weightsvc._store.upkeep.check import find_unindexed_packs
from weightsvc._store.upkeep.repacking import repack

# What reading a damaged table raises, before the end of its transaction turns that into a CorruptionError.
_UNREADABLE = (sa.exc.DBAPIError, UnicodeDecodeError)
_UNREADABLE_STRAY = "no record names it, and it is damaged. Put back a good copy, or pass --discard"
_DISPLACED = "two copies of the registry were merged, and it lost its number to the other's history"


@dataclass(frozen=True)
class ManifestSummary:
    """What a user is shown of a stray."""

    digest: str
    variables: list[str]
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Recovered:
    """The report of `recover`. Its fields are the keys that `--json` prints."""

    models: int
    versions: int
    tags: int
    # Why each of these versions could not be brought back, by its ref, or else by its manifest's key.
    lost: dict[str, str]
    # The numbers of the records of which no intact copy was found.
    lost_records: list[int]
    # Manifests that no record explains, and the versions that were made of them.
    strays: list[ManifestSummary]
    adopted: list[str]
    # Whether the registry's server asks for a token, and how many tokens there are.
    is_closed: bool
    tokens: int
    # Where the damaged catalog is kept, if it was set aside.
    set_aside: str | None
    # The packs that a restore could not have relied on, and whose chunks were copied into new ones.
    mended_packs: list[str] = field(default_factory=list)


@dataclass
class _Salvage:
    """What could still be read of a catalog that was set aside."""

    tokens: list[dict[str, Any]] = field(default_factory=list)
    lines: list[bytes] = field(default_factory=list)
    place: str | None = None


def recover(
    persistence: Persistence, by: Actor, *, adopt: str | None = None, discard: bool = False
) -> Recovered:
    """Rebuild the catalog from the blobs, and report what it now holds.

    Each manifest that no record explains becomes a version of the model `adopt`, or with `discard` is left
    for gc to free. With neither, it is only reported.
    """
    blobs, database = persistence.blobs, persistence.database
    try:
        marker = layout.read_marker(blobs)
    except CorruptionError:
        marker = None
    if not (marker or layout.has_history(blobs)):
        raise NotFoundError(f"There is nothing to recover: {blobs.label} holds no registry.")
    # Decoding the last record refuses the journal of a newer release, before anything has been moved.
    journal.lines_at(blobs, journal.last_number(blobs))

    def attempt(salvage: _Salvage) -> tuple[Recovered, JournalState]:
        _prepare_catalog(blobs, database, marker, salvage)
        with database.writing() as connection:
            database.lift_time_limit(connection)
            return _recover(blobs, connection, marker, salvage, by, adopt, discard)

    try:
        report, state = attempt(_Salvage())
    except CorruptionError as error:
        salvage = _salvage(database, marker)
        salvage.place = database.set_aside()
        if salvage.place is None:
            raise CorruptionError(
                f"Cannot rebuild the catalog {database.label} in place. Run this with an empty database. "
                f"{error}"
            ) from error
        report, state = attempt(salvage)
    for pack in find_unindexed_packs(persistence, state.swept):
        repack(persistence, [pack])
        report.mended_packs.append(pack)
    return report


def _recover(
    blobs: Blobs,
    connection: sa.Connection,
    marker: layout.Marker | None,
    salvage: _Salvage,
    by: Actor,
    adopt: str | None,
    discard: bool,
) -> tuple[Recovered, JournalState]:
    """Rebuild the catalog, and write a record if the journal needs one. Return the report and the state."""
    listed_manifests = blobs.sizes(layout.MANIFESTS)
    numbers = journal.numbers_in(blobs)
    stored = journal.read_all(blobs, numbers)
    copies = [*salvage.lines, *journal_catalog.lines_after(connection, 0)]
    lines, rejected = _choose_lines(stored, copies)
    state = rebuild(blobs, connection, journal.in_order(lines))
    last = max([state.position, *numbers])
    is_complete = state.is_unbroken and state.position == last
    lost_records = [] if is_complete else _lost_among(lines, last)

    keys = unexplained_keys(connection, state, listed_manifests)
    readable = {found.key: found for found in read_unexplained(blobs, keys)}
    strays = list({found.digest: found for found in readable.values()}.values())
    if strays and last == 0 and marker and marker.format > 1:
        # The whole journal is lost. Nothing tells how many records it had after its first.
        lost_records = [1]
    adopted = _events_to_adopt(strays, adopt, state) if adopt else []
    events = _events_for_tokens(connection, state, has_lost_records=bool(lost_records))
    events += adopted
    # A stray that is unreadable cannot be adopted, so only `discard` gives it up.
    settled = [key for key in keys if discard or (adopt and key in readable)]
    if settled:
        # This explains the manifests, so gc may free those that no version has.
        events.append(journal.Abandoned(tuple(str(layout.upload_of(key)) for key in settled)))

    is_whole = is_complete and lines == stored
    if is_whole:
        faults = journal.find_faults(blobs, numbers, state.lines, state.resumed_at)
        # A missing blob whose record another one holds can simply be created.
        is_whole = set(faults).isdisjoint(numbers)
        if faults:
            journal.fill_gaps(blobs, lines)
    if events or not is_whole:
        record = journal.Record(last + 1, state.head, now(), (journal.Resumed(state.seal), *events), by.name)
        line = lines[record.number] = journal.line_of(record)
        if adopted:
            # The catalog does not know the chunks of the adopted versions yet.
            state = rebuild(blobs, connection, journal.in_order(lines))
        else:
            state.add(line)
            journal_catalog.apply(connection, record, line, {})
        # The new blob repeats every record, which heals any that only the catalog had.
        journal.write_all(blobs, lines)

    lost: dict[str, str] = {}
    if lost_records:
        lost |= {f"{model}:{number}": "its record is lost" for model, number in sorted(state.unrecorded)}
    if not (adopt or discard):
        lost |= dict.fromkeys(_displaced_refs(state, rejected, strays), _DISPLACED)
    if not discard:
        lost |= {key: _UNREADABLE_STRAY for key in keys if key not in readable}
    lost |= _incomplete_versions(blobs, connection, state)
    live = state.live_versions()
    report = Recovered(
        models=len({model for model, _ in live}),
        versions=len(live),
        tags=len(state.live_tags()),
        lost=lost,
        lost_records=lost_records,
        strays=[_summary_of(found) for found in strays],
        adopted=[f"{saved.model}:{saved.version}" for saved in adopted],
        is_closed=tokens.were_ever_made(connection),
        tokens=len(tokens.list_all(connection)),
        set_aside=salvage.place,
    )
    return report, state


def _prepare_catalog(
    blobs: Blobs, database: Database, marker: layout.Marker | None, salvage: _Salvage
) -> None:
    """Give the catalog the current tables, and tie it to the storage.

    Raise CorruptionError if it is damaged, or is another registry's.
    """
    database.create()
    with database.writing() as connection:
        try:
            _prepare_tables(blobs, database, connection, marker, salvage)
        except FormatError as error:
            raise CorruptionError(str(error)) from error
        identity = str(connection.scalar(sa.select(schema.registry.c.id)))
    if marker != layout.Marker(layout.STORE_FORMAT, identity):
        layout.write_marker(blobs, layout.Marker(layout.STORE_FORMAT, identity))


def _prepare_tables(
    blobs: Blobs,
    database: Database,
    connection: sa.Connection,
    marker: layout.Marker | None,
    salvage: _Salvage,
) -> None:
    revision = database.revision_in(connection)
    if revision is None:
        database.migrate(connection)
        if marker:
            connection.execute(sa.update(schema.registry).values(id=marker.id))
        upsert(connection, schema.tokens, salvage.tokens)
        # With no journal, nobody knows whether the registry had a token. So it is closed at once, before a
        # server can use these tables.
        if not (salvage.lines or journal.numbers_in(blobs)):
            connection.execute(sa.update(schema.registry).values(closed=True))
        return
    database.check_integrity(connection)
    if marker is None:
        layout.require_own_packs(blobs, database, connection)
    elif connection.scalar(sa.select(schema.registry.c.id)) != marker.id:
        raise layout.foreign_catalog_error(blobs, database)
    if revision != schema.REVISION:
        upgrading.upgrade_catalog(blobs, database, connection)
    # Damage to a column's name or default shows only when the table is read.
    for table in schema.metadata.sorted_tables:
        connection.execute(sa.select(table).limit(1)).all()


def _lost_among(known: dict[int, bytes], last: int) -> list[int]:
    """Return the numbers up to `last` whose record is missing.

    A record counts as missing too where one of another history has taken its place.
    """
    # Each record says which hash the one before it must have.
    expected_hashes = {}
    for line in known.values():
        if record := journal.record_in(line):
            expected_hashes[record.number - 1] = record.previous

    def is_lost(number: int) -> bool:
        if number not in known:
            return True
        return number in expected_hashes and expected_hashes[number] != journal.hash_in(known[number])

    return [number for number in range(1, last + 1) if is_lost(number)]


def _choose_lines(
    stored: Mapping[int, bytes], copies: Iterable[bytes]
) -> tuple[dict[int, bytes], list[bytes]]:
    """Return the lines to keep, of the storage's and a catalog's, and the lines of another history.

    The history of the storage's last record wins. A copy is taken if the record after it names it, or if it
    fills a gap without contradicting the record before it.
    """
    lines = dict(stored)
    differing = journal.lines_by_number(set(copies).difference(stored.values()))
    rejected = []
    for number in sorted(differing, reverse=True):
        following = journal.record_in(lines.get(number + 1))
        if following and following.previous == journal.hash_in(differing[number]):
            if number in lines:
                rejected.append(lines[number])
            lines[number] = differing.pop(number)
    is_other_history = False
    for number in sorted(differing):
        record, before = journal.record_in(differing[number]), lines.get(number - 1)
        if number in lines or (record and before and record.previous != journal.hash_in(before)):
            is_other_history = True
        if is_other_history:
            rejected.append(differing[number])
        else:
            lines[number] = differing[number]
    return lines, rejected


def _displaced_refs(
    state: JournalState, rejected: Sequence[bytes], strays: Sequence[UnexplainedManifest]
) -> list[str]:
    """Return the refs that the strays had, before another history replaced them or their records."""
    of_other_history = replay(journal.in_order(journal.lines_by_number(rejected))).versions
    digests = {stray.digest for stray in strays} - {version.digest for version in state.versions.values()}
    candidates = [*state.displaced.values(), *of_other_history.values()]
    return sorted(version.ref for version in candidates if version.digest in digests)


def _incomplete_versions(blobs: Blobs, connection: sa.Connection, state: JournalState) -> dict[str, str]:
    """Return what each version lacks, for those whose manifest or chunks the rebuild did not find."""
    missing = set(connection.scalars(sa.select(schema.chunks.c.digest).where(schema.chunks.c.damaged)))
    if not missing:
        return {}
    incomplete = {}
    for _, version in sorted(state.versions.items()):
        contents = read_contents(blobs, version.manifest, version.digest)
        subject = "it is deleted, and " if version.deletion else ""
        if contents is None:
            incomplete[version.ref] = f"{subject}its manifest is missing or damaged"
        elif lacking := len(missing.intersection(contents.digests)):
            incomplete[version.ref] = f"{subject}it lacks {lacking} of its {len(contents.digests)} chunks"
    return incomplete


def _events_for_tokens(
    connection: sa.Connection, state: JournalState, *, has_lost_records: bool
) -> list[journal.AnyEvent]:
    """Return the events that keep a closed registry closed.

    A lost record may have closed the registry or revoked any token, so after a loss every token is revoked.
    """
    events: list[journal.AnyEvent] = []
    if not state.is_closed and (tokens.were_ever_made(connection) or has_lost_records):
        events.append(journal.Closed())
    if has_lost_records:
        events += [journal.Revoked(token.id) for token in tokens.list_all(connection) if not token.revoked]
    return events


def _events_to_adopt(
    unexplained: Sequence[UnexplainedManifest], model: str, state: JournalState
) -> list[journal.Saved]:
    """Return the events that make each manifest a new version of `model`."""
    first_number = state.last_numbers.get(model, 0) + 1
    return [
        journal.Saved(
            model=model,
            version=number,
            digest=digest,
            upload=secrets.token_hex(16),
            manifest=key,
            created=now(),
            variables=len(manifest.lookup.listed),
            size=sum(size or 0 for _, _, size in manifest.chunk_sizes()),
            new_size=0,
        )
        for number, (key, digest, manifest) in enumerate(unexplained, first_number)
    ]


def _summary_of(found: UnexplainedManifest) -> ManifestSummary:
    return ManifestSummary(found.digest, list(found.manifest.lookup.listed), dict(found.manifest.metadata))


def _salvage(database: Database, marker: layout.Marker | None) -> _Salvage:
    """Return the tokens and the records that can still be read from a damaged catalog.

    Nothing is taken from another registry's catalog, whose tokens must not open this one.
    """
    found = _Salvage()
    with contextlib.suppress(CorruptionError), database.reading() as connection:
        is_of_format_1 = sa.inspect(connection).has_table("tokens")
        if marker is None or connection.scalar(sa.select(schema.registry.c.id)) != marker.id:
            return found
        if is_of_format_1:
            format_1.read_as_format_2(connection)
        with contextlib.suppress(*_UNREADABLE):
            rows = connection.execute(sa.select(schema.tokens))
            found.tokens = [row._asdict() for row in rows if _is_token(row)]
        if not is_of_format_1:
            found.lines = journal_catalog.lines_after(connection, 0)
        elif marker.format == 1:
            found.lines = [journal.line_of(format_1.first_record(connection))]
    return found


def _is_token(row: sa.Row[Any]) -> bool:
    """Return whether a row of a damaged catalog still has the types of a token."""
    has_texts = all(isinstance(text, str) for text in (row.id, row.name, row.models))
    has_times = isinstance(row.created, int) and isinstance(row.expires, int | None)
    return has_texts and has_times and row.role in ROLES and isinstance(row.hash, bytes)
