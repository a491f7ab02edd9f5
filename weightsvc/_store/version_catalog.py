"""The catalog's queries on models, versions and tags. Each runs in its caller's transaction."""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from weightsvc._core.backend import Model, Version
from weightsvc._core.errors import ConflictError, NotFoundError
from weightsvc._core.names import abridge, suggest
from weightsvc._core.refs import LATEST, Ref
from weightsvc._store.database import now, upsert
from weightsvc._store.schema import models, tags, versions

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_NUMBER = 2**63 - 1


def list_models(connection: sa.Connection, after: str, limit: int | None) -> list[Model]:
    summary = (sa.func.count(), sa.func.max(versions.c.number), sa.func.max(versions.c.created))
    query = sa.select(versions.c.model, *summary).where(versions.c.model > after).group_by(versions.c.model)
    rows = connection.execute(query.order_by(versions.c.model).limit(limit)).all()
    tagged: dict[str, dict[str, int]] = defaultdict(dict)
    if rows:
        on_page = tags.c.model.between(rows[0].model, rows[-1].model)
        for tag in connection.execute(sa.select(tags).where(on_page).order_by(tags.c.name)):
            tagged[tag.model][tag.name] = tag.number
    return [Model(name, count, latest, _time(updated), tagged[name]) for name, count, latest, updated in rows]


def list_versions(connection: sa.Connection, model: str, after: int, limit: int | None) -> list[Version]:
    query = sa.select(versions).where(versions.c.model == model, versions.c.number > after)
    rows = connection.execute(query.order_by(versions.c.number).limit(limit)).all()
    if not rows:
        _require_model(connection, model)
    return describe(connection, rows)


def find(connection: sa.Connection, model: str, selector: str, *, only_one: bool = False) -> sa.Row[Any]:
    """Return a version's row. Versions with one digest are alike, so the newest stands for them all."""
    query = sa.select(versions).where(versions.c.model == model).order_by(versions.c.number.desc())
    if selector == LATEST:
        query = query.limit(1)
    elif selector.startswith("@"):
        # Any hex digit sorts before "g".
        query = query.where(versions.c.digest.between(selector[1:], selector[1:] + "g"))
    elif selector.isdecimal():
        query = query.where(versions.c.number == min(int(selector), _MAX_NUMBER))
    else:
        query = query.join(tags).where(tags.c.name == selector)
    rows = connection.execute(query).all()
    if not rows:
        raise _no_such_version(connection, model, selector)
    if len(rows) > 1 and (only_one or len({row.digest for row in rows}) > 1):
        numbers = abridge([f"{model}:{row.number}" for row in reversed(rows)])
        raise ConflictError(f"{Ref(model, selector)} matches several versions: {numbers}. Name one of them.")
    return rows[0]


def made_by(connection: sa.Connection, model: str, upload: str) -> sa.Row[Any] | None:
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
            created=_time(row.created),
            variables=row.variables,
            size=row.size,
            new_size=row.new_size,
            metadata=json.loads(row.metadata),
        )
        for row in rows
    ]


def add(connection: sa.Connection, model: str, **columns: Any) -> int:
    """Add a version under the model's next number, and return that number."""
    last = connection.scalar(sa.select(models.c.last_number).where(models.c.name == model))
    number: int = (last or 0) + 1
    connection.execute(upsert(models, "last_number"), {"name": model, "last_number": number})
    connection.execute(sa.insert(versions), {"model": model, "number": number, "created": now(), **columns})
    return number


def set_tag(connection: sa.Connection, model: str, tag: str, number: int) -> None:
    connection.execute(upsert(tags, "number"), {"model": model, "name": tag, "number": number})


def remove_tag(connection: sa.Connection, model: str, tag: str) -> None:
    if not connection.execute(sa.delete(tags).where(tags.c.model == model, tags.c.name == tag)).rowcount:
        raise _no_such_version(connection, model, tag)


def delete(connection: sa.Connection, model: str, number: int | None, *, force: bool) -> None:
    """Delete one version, or with no number all of them."""
    _require_model(connection, model)
    of_tags, of_versions = [tags.c.model == model], [versions.c.model == model]
    if number is not None:
        of_tags.append(tags.c.number == number)
        of_versions.append(versions.c.number == number)
    if not force and (names := sorted(connection.scalars(sa.select(tags.c.name).where(*of_tags)))):
        doomed = model if number is None else f"{model}:{number}"
        raise ConflictError(f"{doomed} is tagged {abridge(names)}. Remove the tag, or force the deletion.")
    connection.execute(sa.delete(tags).where(*of_tags))
    connection.execute(sa.delete(versions).where(*of_versions))


def _require_model(connection: sa.Connection, model: str) -> None:
    if connection.scalar(sa.select(versions.c.number).where(versions.c.model == model).limit(1)) is None:
        known = sorted(connection.scalars(sa.select(versions.c.model).distinct()))
        raise NotFoundError(f"No model {model!r} in the registry.{suggest(model, known)}")


def _no_such_version(connection: sa.Connection, model: str, selector: str) -> NotFoundError:
    _require_model(connection, model)
    if selector.startswith("@") or selector.isdecimal():
        newest = find(connection, model, LATEST).number
        return NotFoundError(f"No version {Ref(model, selector)}. The newest is {model}:{newest}.")
    known = [*sorted(connection.scalars(sa.select(tags.c.name).where(tags.c.model == model))), LATEST]
    return NotFoundError(f"No tag {selector!r} on the model {model!r}.{suggest(selector, known)}")


def _time(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)
