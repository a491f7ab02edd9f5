"""The catalog's queries on models, versions and tags.

Nothing here writes. The functions named `events_to_...` check a change and return the events that make it,
for `Persistence.record`. A selector is "latest", a number, a tag, or "@" and the start of a digest.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import ConflictError, NotFoundError
from weightsvc._base.names import abridge, suggest
from weightsvc._registry.backend import Model, Version
from weightsvc._registry.refs import LATEST, Ref
from weightsvc._store import journal
from weightsvc._store.catalog.database import as_time, in_batches
from weightsvc._store.catalog.schema import deleted, models, tags, versions

# The largest integer that the databases take.
_MAX_NUMBER = 2**63 - 1


class NoSuchModelError(Exception):
    """A model has no live version. `Store` words the error, since it knows which names it may suggest."""


def model_names(connection: sa.Connection) -> list[str]:
    """Return the sorted names of the models that have a live version."""
    has_version = sa.exists().where(versions.c.model == models.c.name)
    return sorted(connection.scalars(sa.select(models.c.name).where(has_version)))


def describe_models(connection: sa.Connection, names: Sequence[str]) -> list[Model]:
    summary = (sa.func.count(), sa.func.max(versions.c.number), sa.func.max(versions.c.created))
    found: dict[str, Model] = {}
    for batch in in_batches(names):
        query = (
            sa.select(versions.c.model, *summary)
            .where(versions.c.model.in_(batch))
            .group_by(versions.c.model)
        )
        for name, count, latest, updated in connection.execute(query):
            found[name] = Model(name, count, latest, as_time(updated), {})
        for tag in connection.execute(sa.select(tags).where(tags.c.model.in_(batch)).order_by(tags.c.name)):
            found[tag.model].tags[tag.name] = tag.number
    return [found[name] for name in names]


def list_versions(connection: sa.Connection, model: str, after: int, limit: int | None) -> list[Version]:
    query = sa.select(versions).where(versions.c.model == model, versions.c.number > after)
    rows = connection.execute(query.order_by(versions.c.number).limit(limit)).all()
    if not rows:
        _require_model(connection, model)
    return describe(connection, rows)


def count_within(
    connection: sa.Connection, model: str, after: int, limit: int, max_bytes: int
) -> tuple[int, bool]:
    """Return how many versions after number `after` fit on a page, and whether more follow.

    A page takes at least one version, and otherwise at most `max_bytes` of metadata and parents.
    """
    # Both columns are ASCII. PostgreSQL knows their bytes without reading them.
    length = sa.func.octet_length if connection.dialect.name == "postgresql" else sa.func.length
    size = length(versions.c.metadata) + sa.func.coalesce(length(versions.c.parents), 0)
    query = sa.select(size).where(versions.c.model == model, versions.c.number > after)
    count = total = 0
    with connection.execute(query.order_by(versions.c.number).limit(limit + 1)) as sizes:
        for (size_of_version,) in sizes:
            total += size_of_version
            if count == limit or (count and total > max_bytes):
                return count, True
            count += 1
    return count, False


def find(connection: sa.Connection, model: str, selector: str, *, only_one: bool = False) -> sa.Row[Any]:
    """Return the row of the live version that a selector names.

    Of several versions with one digest it returns the newest, or with `only_one` raises ConflictError.
    """
    query = sa.select(versions).where(versions.c.model == model).order_by(versions.c.number.desc())
    if selector == LATEST:
        query = query.limit(1)
    elif selector.startswith("@"):
        number = _number_by_digest(connection, model, selector, only_one=only_one)
        query = query.where(versions.c.number == number)
    elif selector.isdecimal():
        query = query.where(versions.c.number == min(int(selector), _MAX_NUMBER))
    else:
        query = query.join(tags).where(tags.c.name == selector)
    row = connection.execute(query).first()
    if row is None:
        raise _no_such_version(connection, model, selector)
    return row


def _number_by_digest(connection: sa.Connection, model: str, selector: str, *, only_one: bool) -> int:
    """Return the number of the newest version whose digest the selector starts, or 0 if there is none."""
    query = sa.select(versions.c.number, versions.c.digest).where(
        # Any hex digit sorts before "g".
        versions.c.digest >= selector[1:],
        versions.c.digest < selector[1:] + "g",
        # With the bare column, the planner would prefer the primary key and scan all the model's versions.
        versions.c.model.concat("") == model,
    )
    found = {row.number: row.digest for row in connection.execute(query)}
    has_several_digests = len(set(found.values())) > 1
    if has_several_digests or (only_one and len(found) > 1):
        numbers = abridge([f"{model}:{number}" for number in sorted(found)])
        raise ConflictError(f"{Ref(model, selector)} matches several versions: {numbers}. Name one of them.")
    return int(max(found, default=0))


def manifest_key(connection: sa.Connection, digest: str) -> str | None:
    """Return the key of the manifest with this digest, or None if no live or deleted version has it."""
    for table in (versions, deleted):
        if key := connection.scalar(sa.select(table.c.manifest).filter_by(digest=digest).limit(1)):
            return str(key)
    return None


def made_by(connection: sa.Connection, model: str, upload: str) -> sa.Row[Any] | None:
    """Return the row of the live version that an upload has become, if there is one."""
    query = sa.select(versions).where(versions.c.model == model, versions.c.upload == upload)
    return connection.execute(query).first()


def describe(connection: sa.Connection, rows: Sequence[sa.Row[Any]]) -> list[Version]:
    """Turn rows of one model, in rising order, into versions with their tags."""
    tagged = defaultdict(list)
    if rows:
        query = sa.select(tags).where(tags.c.model == rows[0].model).order_by(tags.c.name)
        for tag in connection.execute(query.where(tags.c.number.between(rows[0].number, rows[-1].number))):
            tagged[tag.number].append(tag.name)
    return [
        Version(
            model=row.model,
            number=row.number,
            digest=row.digest,
            tags=tagged[row.number],
            created=as_time(row.created),
            variables=row.variables,
            size=row.size,
            new_size=row.new_size,
            metadata=json.loads(row.metadata),
            author=row.author,
            parents=json.loads(row.parents or "[]"),
        )
        for row in rows
    ]


def describe_one(connection: sa.Connection, row: sa.Row[Any]) -> Version:
    return describe(connection, [row])[0]


def number_of_tag(connection: sa.Connection, model: str, tag: str) -> int | None:
    number: int | None = connection.scalar(sa.select(tags.c.number).filter_by(model=model, name=tag))
    return number


def events_to_tag(
    connection: sa.Connection, model: str, tag: str, number: int, *, is_rollback: bool = False
) -> list[journal.AnyEvent]:
    """Return the event that puts a tag on a version, or no event if the tag is there already."""
    previous = number_of_tag(connection, model, tag)
    if previous == number:
        return []
    return [journal.Tagged(model, tag, number, previous, is_rollback)]


def events_to_untag(connection: sa.Connection, model: str, tag: str) -> list[journal.AnyEvent]:
    previous = number_of_tag(connection, model, tag)
    if previous is None:
        raise _no_such_version(connection, model, tag)
    return [journal.Tagged(model, tag, None, previous)]


def events_to_delete(
    connection: sa.Connection, model: str, number: int | None, *, force: bool
) -> list[journal.AnyEvent]:
    """Return the events that delete a version with its tags, or all of a model's if `number` is None."""
    _require_model(connection, model)
    which: dict[str, object] = {"model": model}
    if number is not None:
        which["number"] = number
    tagged = connection.execute(sa.select(tags).filter_by(**which).order_by(tags.c.name)).all()
    if tagged and not force:
        ref = model if number is None else f"{model}:{number}"
        names = abridge([tag.name for tag in tagged])
        raise ConflictError(f"{ref} is tagged {names}. Remove the tag, or force the deletion.")
    events: list[journal.AnyEvent] = [journal.Tagged(model, tag.name, None, tag.number) for tag in tagged]
    for version in sorted(connection.scalars(sa.select(versions.c.number).filter_by(**which))):
        its_tags = tuple(tag.name for tag in tagged if tag.number == version)
        events.append(journal.Deleted(model, version, its_tags))
    return events


def events_to_undelete(connection: sa.Connection, model: str, selector: str | None) -> list[journal.AnyEvent]:
    """Return the events that undo a model's last deletion, or the last of what a selector names.

    Each version gets back those of its tags that have not been used again.
    """
    columns = deleted.c["number", "digest", "record", "tags"]
    rows = connection.execute(sa.select(*columns).filter_by(model=model).order_by(deleted.c.number)).all()
    named = [row for row in rows if selector is None or _had_name(row, selector)]
    if not named:
        message = f"Cannot undelete {Ref(model, selector)}: it is not deleted, or gc has freed it."
        if rows:
            message += f" It can bring back {abridge([f'{model}:{row.number}' for row in rows])}."
        raise NotFoundError(message)
    last_deletion = max(row.record for row in named)
    events: list[journal.AnyEvent] = []
    for row in named:
        if row.record != last_deletion:
            continue
        events.append(journal.Undeleted(model, row.number))
        for tag in json.loads(row.tags):
            if number_of_tag(connection, model, tag) is None:
                events.append(journal.Tagged(model, tag, row.number, previous=None))
    return events


def hint_at_undelete(connection: sa.Connection, model: str, selector: str | None) -> str:
    """Return a sentence that suggests `undelete`, or "" if that would bring nothing back."""
    try:
        events_to_undelete(connection, model, selector)
    except NotFoundError:
        return ""
    return f" It was deleted; `weightsvc undelete {Ref(model, selector)}` brings it back."


def _had_name(row: sa.Row[Any], selector: str) -> bool:
    """Return whether a selector named this deleted version before its deletion."""
    if selector.startswith("@"):
        return bool(row.digest.startswith(selector[1:]))
    if selector.isdecimal():
        return bool(row.number == int(selector))
    return selector in json.loads(row.tags)


def _require_model(connection: sa.Connection, model: str) -> None:
    if connection.scalar(sa.select(versions.c.number).where(versions.c.model == model).limit(1)) is None:
        raise NoSuchModelError


def _no_such_version(connection: sa.Connection, model: str, selector: str) -> NotFoundError:
    _require_model(connection, model)
    if selector.startswith("@") or selector.isdecimal():
        newest = find(connection, model, LATEST).number
        hint = hint_at_undelete(connection, model, selector)
        return NotFoundError(f"No version {Ref(model, selector)}. The newest is {model}:{newest}.{hint}")
    known = [*sorted(connection.scalars(sa.select(tags.c.name).where(tags.c.model == model))), LATEST]
    return NotFoundError(f"No tag {selector!r} on the model {model!r}.{suggest(selector, known)}")
