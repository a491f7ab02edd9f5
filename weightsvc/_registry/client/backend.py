"""A registry behind a server."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote

from weightsvc._base.errors import NotFoundError, UnavailableError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._registry import protocol
from weightsvc._registry.access import Role, Token, hash_of, new_secret
from weightsvc._registry.backend import Checked, Collected, DraftPart, HistoryEvent, Model, Version, Written
from weightsvc._registry.chunking import Chunk, digest_of
from weightsvc._registry.client.cache import configured_cache
from weightsvc._registry.client.manifests import fetch_manifest
from weightsvc._registry.client.reading import CachedReader, RemoteReader
from weightsvc._registry.client.records import field_of, list_records, record_of
from weightsvc._registry.client.sending import ChunkSender
from weightsvc._registry.client.transport import Transport, is_no_route
from weightsvc._registry.protocol import TOKEN_HASH_HEADER

# Implements `DraftBackend` over HTTP.


class RemoteDrafts:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def join(self, model: str, draft: str) -> str:
        return str(field_of(self._http, self._http.call("PUT", _path(model, draft)), "id"))

    def add(self, model: str, draft: str, upload: str, written: Written, *, replace: bool) -> None:
        digests = [digest.hex() for digest in written.digests]
        body = {
            "upload": upload,
            "part": dataclasses.asdict(written.part),
            "digests": digests,
            "replace": replace,
        }
        self._http.call("POST", f"{_path(model, draft)}/parts", body=body)

    def list_parts(self, model: str, draft: str) -> list[DraftPart]:
        return list_records(self._http, DraftPart, _path(model, draft))

    def discard(self, model: str, draft: str, name: str, offset: Shape | None) -> None:
        query = {"offset": None if offset is None else ",".join(map(str, offset))}
        self._http.remove(f"{_path(model, draft)}/variables/{quote(name)}", query)

    def abort(self, model: str, draft: str) -> None:
        self._http.remove(_path(model, draft))

    def commit(
        self,
        model: str,
        draft: str,
        tag: str | None,
        expect: Sequence[str],
        metadata: Mapping[str, Any] | None,
    ) -> Version:
        body = {"tag": tag, "expect": expect, "metadata": metadata}
        return record_of(
            self._http, Version, self._http.call("POST", f"{_path(model, draft)}/commit", body=body)
        )


def _path(model: str, draft: str) -> str:
    return f"/v1/models/{model}/drafts/{draft}"


# Implements `Upkeep` over HTTP.


class RemoteUpkeep:
    def __init__(self, server: str, token: str | None) -> None:
        # gc and check answer only when they are done, however long that takes.
        self._http = Transport(server, token, is_patient=True)

    def collect(
        self,
        keep_last: int | None,
        expire_hours: float | None,
        dry_run: bool,
        keep_days: float | None = None,
        model: str | None = None,
    ) -> Collected:
        query = {
            "keep_last": keep_last,
            "expire_hours": expire_hours,
            "dry_run": dry_run,
            "keep_days": keep_days,
            "model": model,
        }
        return record_of(self._http, Collected, self._http.call("POST", "/v1/gc", query))

    def check(self) -> Checked:
        return record_of(self._http, Checked, self._http.call("POST", "/v1/check"))

    def create_token(self, name: str, role: Role, models: str, expires: datetime | None) -> tuple[Token, str]:
        body = {"name": name, "role": role, "models": models, "expires": expires and expires.isoformat()}
        # With a secret of our own, a repeated request makes the same token. An older server sends its own.
        hashed = hash_of(secret := new_secret()).hex()
        answer = self._http.call("POST", "/v1/tokens", body=body, headers={TOKEN_HASH_HEADER: hashed})
        return record_of(self._http, Token, answer), str(field_of(self._http, answer, "secret") or secret)

    def list_tokens(self) -> list[Token]:
        return list_records(self._http, Token, "/v1/tokens")

    def revoke_token(self, token_id: str) -> Token:
        return record_of(
            self._http, Token, self._http.call("DELETE", f"/v1/tokens/{quote(token_id, safe='')}")
        )


class RemoteBackend:
    """Implements `Backend` over HTTP. Checked names need no quoting in a URL."""

    def __init__(self, server: str, token: str | None) -> None:
        self._http = Transport(server, token)
        self.drafts = RemoteDrafts(self._http)
        self.upkeep = RemoteUpkeep(server, token)
        self.keeps_parents = False
        self._sender = ChunkSender(self._http)

    @property
    def location(self) -> str:
        return self._http.server

    def list_models(self) -> list[Model]:
        return list_records(self._http, Model, "/v1/models")

    def list_versions(self, model: str) -> list[Version]:
        return list_records(self._http, Version, f"/v1/models/{model}/versions")

    def resolve(self, model: str, selector: str) -> Version:
        return record_of(
            self._http, Version, self._http.call("GET", f"/v1/models/{model}/versions/{selector}")
        )

    def open_version(self, model: str, selector: str) -> Checkpoint:
        cache = configured_cache()
        number, digest, manifest = fetch_manifest(self._http, cache, model, selector)
        ref = f"{self.location}/{model}:{number}"
        remote = RemoteReader(ref, manifest, self._http, f"/v1/models/{model}/versions/@{digest}")
        return Checkpoint(CachedReader(remote, cache, self.location) if cache else remote, ref, digest)

    def history(self, model: str, tag: str | None = None) -> list[HistoryEvent]:
        with self._needing_a_journal("history"):
            return list_records(self._http, HistoryEvent, f"/v1/models/{model}/history", tag=tag)

    def set_tag(
        self, model: str, tag: str, selector: str, *, if_at: int | None = None, is_rollback: bool = False
    ) -> Version:
        headers = None if if_at is None else {"If-Match": f'"{if_at}"'} if if_at else {"If-None-Match": "*"}
        body = {"version": selector} | ({"is_rollback": True} if is_rollback else {})
        answer = self._http.call("PUT", f"/v1/models/{model}/tags/{tag}", body=body, headers=headers)
        return record_of(self._http, Version, answer)

    def remove_tag(self, model: str, tag: str) -> None:
        self._http.call("DELETE", f"/v1/models/{model}/tags/{tag}")

    def delete_version(self, model: str, selector: str, *, force: bool) -> None:
        # Pinned first: a repeated request for "latest" would delete a second version.
        pinned = selector if selector.startswith("@") else self.resolve(model, selector).number
        self._http.call("DELETE", f"/v1/models/{model}/versions/{pinned}", {"force": force})

    def delete_model(self, model: str, *, force: bool) -> None:
        self._http.call("DELETE", f"/v1/models/{model}", {"force": force})

    def undelete(self, model: str, selector: str | None) -> list[Version]:
        with self._needing_a_journal("undelete"):
            answer = self._http.call("POST", f"/v1/models/{model}/undelete", {"version": selector})
        return record_of(self._http, list[Version], field_of(self._http, answer, "items"))

    def begin_upload(self, model: str) -> str:
        answer = self._http.call("POST", f"/v1/models/{model}/uploads")
        upload = str(field_of(self._http, answer, "id"))
        self.keeps_parents = "parents" in answer.get("takes", ())
        return upload

    def missing_chunks(self, model: str, upload: str, digests: Sequence[bytes]) -> list[bytes]:
        missing: set[str] = set()
        for start in range(0, len(digests), protocol.MAX_BATCH_ITEMS):
            offer = {
                "digests": [digest.hex() for digest in digests[start : start + protocol.MAX_BATCH_ITEMS]]
            }
            answer = self._http.call("POST", f"/v1/models/{model}/uploads/{upload}/missing", body=offer)
            missing.update(field_of(self._http, answer, "digests"))
        return [digest for digest in digests if digest.hex() in missing]

    def put_chunks(self, model: str, upload: str, chunks: Iterable[Chunk]) -> list[bytes]:
        return self._sender.send(f"/v1/models/{model}/uploads/{upload}", list(chunks))

    def commit_upload(
        self, model: str, upload: str, manifest: bytes, tag: str | None, parents: Sequence[str] = ()
    ) -> Version:
        path = f"/v1/models/{model}/uploads/{upload}/commit"
        query = {
            "digest": digest_of(manifest).hex(),
            "tag": tag,
            "parents": json.dumps(parents) if parents else None,
        }
        return record_of(
            self._http, Version, self._http.send("POST", path, self._http.read_json, query, [manifest])
        )

    @contextlib.contextmanager
    def _needing_a_journal(self, what: str) -> Iterator[None]:
        try:
            yield
        except NotFoundError as error:
            if is_no_route(error):
                raise UnavailableError(f"{self.location} is too old to offer {what}. Upgrade it.") from None
            raise
