"""A server's JSON as the records that the embedded store returns."""

from typing import Any, TypeVar

import msgspec

from weightsvc._registry.client.transport import Transport

Record = TypeVar("Record")

_PAGE = 1000


def field_of(http: Transport, answer: Any, name: str) -> Any:
    if not isinstance(answer, dict) or name not in answer:
        raise http.not_weightsvc(f"its answer has no {name!r}")
    return answer[name]


def record_of(http: Transport, kind: type[Record], answer: Any) -> Record:
    """Take the fields that we know, so that a newer server may send more."""
    try:
        return msgspec.convert(answer, kind)
    except msgspec.ValidationError as error:
        raise http.not_weightsvc(f"its answer is no {kind.__name__}: {error}") from None


def list_records(http: Transport, kind: type[Record], path: str, **query: Any) -> list[Record]:
    records: list[Record] = []
    cursor = None
    while True:
        page = http.call("GET", path, {"limit": _PAGE, "cursor": cursor, **query})
        records += [record_of(http, kind, item) for item in field_of(http, page, "items")]
        if (cursor := field_of(http, page, "next")) is None:
            return records
