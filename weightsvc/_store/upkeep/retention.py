"""What the options of gc let go, and when.

Nothing is freed in the run that first finds it dead. The catalog's table `dead` keeps the time of that run,
and the grace counts from there. All times are microseconds since 1970.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import NotFoundError
from weightsvc._base.names import suggest
from weightsvc._registry.backend import Retention
from weightsvc._registry.rollback import earlier_versions
from weightsvc._store.catalog import schema
from weightsvc._store.catalog.database import now
from weightsvc._store.reducer import JournalState, VersionKey, VersionState

_HOUR = 3600 * 10**6
_DAY = 24 * _HOUR
# How long a push and an empty draft may be idle, by default.
_PUSH_HOURS, _DRAFT_HOURS = 24, 7 * 24

# The time until which a live thing is needed.
ALIVE = math.inf
# The time for what is dead, but will not be freed with these options. It lies in about the year 9000.
NEVER = 7000 * 365 * _DAY


class Expired(NamedTuple):
    """The live versions to delete, and the uploads to abandon."""

    versions: list[VersionKey]
    # By the id of each upload: "MODEL/NAME" for a draft, and None for a push.
    uploads: dict[str, str | None]


def find_expired(connection: sa.Connection, state: JournalState, retention: Retention) -> Expired:
    """Return the versions and the uploads that `retention` no longer keeps."""
    uploads = connection.execute(sa.select(schema.uploads)).all()
    uploads = [upload for upload in uploads if _is_in_scope(upload.model, retention)]
    if retention.model and retention.model not in state.last_numbers and not uploads:
        hint = suggest(retention.model, state.last_numbers)
        raise NotFoundError(f"No model {retention.model!r} in the registry.{hint}")

    expired = Expired([], {})
    for model, number in _old_versions(state, retention.keep_last):
        touched = state.versions[model, number].touched
        if _is_in_scope(model, retention) and _after_days(touched, retention.keep_days) <= now():
            expired.versions.append((model, number))
    with_parts = set(connection.scalars(sa.select(schema.draft_parts.c.upload).distinct()))
    for upload in uploads:
        if now() - upload.touched > _idle_hours(upload, upload.id in with_parts, retention) * _HOUR:
            expired.uploads[upload.id] = upload.draft and f"{upload.model}/{upload.draft}"
    return expired


def start_of_wait(state: JournalState) -> int:
    """Return the time from which a wait that begins now counts. A slow clock must not shorten it."""
    return max(now(), state.newest_time)


def name_of_deletion(version: VersionState) -> str:
    """Return a version's name in the table `dead`. It is another for each deletion, so each waits anew."""
    return f"{version.ref}, deleted by record {version.deletion}"


class Schedule:
    """Says from when on each dead thing may be freed."""

    def __init__(self, state: JournalState, retention: Retention, found_dead: Mapping[str, int]) -> None:
        """`found_dead` has the rows of the table `dead`."""
        self.now = now()
        self._start = start_of_wait(state)
        self._retention = retention
        self.found_dead = found_dead
        # What is needed for longer than this counts as live when gc decides what to move.
        self.horizon = max(self.now, _after_days(self._start, retention.grace))

    def time_for_blob(self, key: str, *, is_newly_dead: bool) -> float:
        """Return when a dead blob's own grace ends."""
        since = self._start if is_newly_dead else self.found_dead[key]
        return _after_days(since, self._retention.grace)

    def still_in_grace(self) -> set[str]:
        """Return the names of what an earlier gc has found dead, and whose grace is not over."""
        return {name for name in self.found_dead if self.time_for_blob(name, is_newly_dead=False) > self.now}

    def time_for_version(self, version: VersionState) -> float:
        """Return when a version that is deleted, or is about to be, may be purged."""
        if not _is_in_scope(version.model, self._retention):
            return NEVER
        deleted = version.touched if version.deletion else self._start
        since = max(deleted, self.found_dead.get(name_of_deletion(version), self._start))
        return max(_after_days(since, self._retention.grace), _after_days(deleted, self._retention.keep_days))


def _after_days(moment: int, days: float | None) -> float:
    """Return the end of a wait. A wait of no days is over whatever the clocks say."""
    if not days:
        return 0
    return min(moment + days * _DAY, NEVER)


def _is_in_scope(model: str, retention: Retention) -> bool:
    return retention.model is None or model == retention.model


def _idle_hours(upload: sa.Row[Any], has_parts: bool, retention: Retention) -> float:
    """Return how long an upload may be idle. A draft's parts were acknowledged, and have no `undelete`."""
    if retention.expire_hours is not None:
        return retention.expire_hours
    if has_parts:
        return math.inf
    return _DRAFT_HOURS if upload.draft else _PUSH_HOURS


def _old_versions(state: JournalState, keep_last: int | None) -> list[VersionKey]:
    """Return the live versions that no tag needs, but for the last `keep_last` of each model."""
    if not keep_last:
        return []
    by_model = defaultdict(list)
    for model, number in sorted(state.live_versions()):
        by_model[model].append((model, number))
    older = []
    for versions in by_model.values():
        older += versions[:-keep_last]
    spared = _needed_by_tags(state)
    return [version for version in older if version not in spared]


def _needed_by_tags(state: JournalState) -> set[VersionKey]:
    """Return the version that each tag is at, and the one to which a rollback would take it."""
    moves = defaultdict(list)
    for event in state.history:
        moves[event.model, event.tag].append(event)
    needed = set()
    for (model, tag), present in state.tags.items():
        needed.add((model, present))
        needed.update((model, number) for number in earlier_versions(moves[model, tag])[:1])
    return needed
