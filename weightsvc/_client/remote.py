"""A registry behind a server."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

from urllib3 import BaseHTTPResponse

from weightsvc._client.batch_read import RemoteReader
from weightsvc._client.transport import BrokenAnswerError, Transport
from weightsvc._core import wire
from weightsvc._core.backend import Model, Version
from weightsvc._core.checkpoint import Checkpoint
from weightsvc._core.chunking import Chunk, digest_of
from weightsvc._core.limits import MIB
from weightsvc._core.manifest import decode_manifest

Record = TypeVar("Record", Model, Version)

_PAGE = 1000
_UPLOAD_BODY_BYTES = 48 * MIB
_SEND_BYTES = 64 * 1024


class RemoteBackend:
    """Implements `Backend` over HTTP. Checked names need no quoting in a URL."""

    def __init__(self, server: str, token: str | None) -> None:
        self._http = Transport(server, token)

    @property
    def location(self) -> str:
        return self._http.server

    def list_models(self) -> list[Model]:
        return self._list(Model, "/v1/models")

    def list_versions(self, model: str) -> list[Version]:
        return self._list(Version, f"/v1/models/{model}/versions")

    def resolve(self, model: str, selector: str) -> Version:
        return self._record(Version, self._http.call("GET", f"/v1/models/{model}/versions/{selector}"))

    def open_version(self, model: str, selector: str) -> Checkpoint:
        def receive(response: BaseHTTPResponse) -> tuple[str, str, bytes]:
            number, digest = (response.headers.get(f"Weightsvc-{name}") for name in ("Version", "Digest"))
            if number is None or digest is None:
                raise self._http.not_weightsvc("its answer names no version")
            data = response.read()
            asked_for = selector[1:] if selector.startswith("@") else ""
            if digest_of(data).hex() != digest or not digest.startswith(asked_for):
                raise BrokenAnswerError("the manifest does not match its digest")
            return number, digest, data

        versions = f"/v1/models/{model}/versions"
        number, digest, data = self._http.send("GET", f"{versions}/{selector}/manifest", receive)
        ref = f"{self.location}/{model}:{number}"
        reader = RemoteReader(ref, decode_manifest(data), self._http, f"{versions}/@{digest}")
        return Checkpoint(reader, ref, digest)

    def set_tag(self, model: str, tag: str, selector: str) -> Version:
        answer = self._http.call("PUT", f"/v1/models/{model}/tags/{tag}", body={"version": selector})
        return self._record(Version, answer)

    def remove_tag(self, model: str, tag: str) -> None:
        self._http.call("DELETE", f"/v1/models/{model}/tags/{tag}")

    def delete_version(self, model: str, selector: str, *, force: bool) -> None:
        # Pinned first: a repeated request for "latest" would delete a second version.
        pinned = selector if selector.startswith("@") else self.resolve(model, selector).number
        self._http.call("DELETE", f"/v1/models/{model}/versions/{pinned}", {"force": force})

    def delete_model(self, model: str, *, force: bool) -> None:
        self._http.call("DELETE", f"/v1/models/{model}", {"force": force})

    def begin_upload(self, model: str) -> str:
        return str(self._field(self._http.call("POST", f"/v1/models/{model}/uploads"), "id"))

    def missing_chunks(self, model: str, upload: str, digests: Sequence[bytes]) -> list[bytes]:
        missing: set[str] = set()
        for start in range(0, len(digests), wire.MAX_BATCH_ITEMS):
            offer = {"digests": [digest.hex() for digest in digests[start : start + wire.MAX_BATCH_ITEMS]]}
            answer = self._http.call("POST", f"/v1/models/{model}/uploads/{upload}/missing", body=offer)
            missing.update(self._field(answer, "digests"))
        return [digest for digest in digests if digest.hex() in missing]

    def put_chunks(self, model: str, upload: str, chunks: Iterable[Chunk]) -> None:
        path = f"/v1/models/{model}/uploads/{upload}/chunks"
        for body in _upload_bodies(chunks):
            self._http.send("POST", path, self._http.read_json, body=body)

    def commit_upload(self, model: str, upload: str, manifest: bytes, tag: str | None) -> Version:
        path = f"/v1/models/{model}/uploads/{upload}/commit"
        query = {"digest": digest_of(manifest).hex(), "tag": tag}
        return self._record(Version, self._http.send("POST", path, self._http.read_json, query, [manifest]))

    def _list(self, kind: type[Record], path: str) -> list[Record]:
        records: list[Record] = []
        cursor = None
        while True:
            page = self._http.call("GET", path, {"limit": _PAGE, "cursor": cursor})
            records += [self._record(kind, item) for item in self._field(page, "items")]
            if (cursor := self._field(page, "next")) is None:
                return records

    def _record(self, kind: type[Record], answer: Any) -> Record:
        """Take the fields that we know, so that a newer server may send more."""
        values = {field.name: self._field(answer, field.name) for field in dataclasses.fields(kind)}
        times: dict[str, Any] = {
            name: datetime.fromisoformat(values[name]) for name in values.keys() & {"created", "updated"}
        }
        return kind(**values | times)

    def _field(self, answer: Any, name: str) -> Any:
        if not isinstance(answer, dict) or name not in answer:
            raise self._http.not_weightsvc(f"its answer has no {name!r}")
        return answer[name]


def _upload_bodies(chunks: Iterable[Chunk]) -> Iterator[list[bytes | memoryview]]:
    """Frame chunks as request bodies. Small pieces are joined, since each costs a system call."""
    body: list[bytes | memoryview] = []
    small, size = bytearray(), 0
    for digest, data in chunks:
        if size >= _UPLOAD_BODY_BYTES:
            yield [*body, bytes(small)]
            body, small, size = [], bytearray(), 0
        small += wire.CHUNK_HEADER.pack(digest, len(data))
        size += wire.CHUNK_HEADER.size + len(data)
        if len(data) < _SEND_BYTES:
            small += data
        else:
            body += [bytes(small), data]
            small.clear()
    if size:
        yield [*body, bytes(small)]
