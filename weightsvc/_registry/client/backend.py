"""A registry behind a server: each method of `Backend`, `DraftBackend` and `Upkeep` as a request.

Names of models, tags and drafts have been checked by now, so they need no quoting in a URL.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote

from weightsvc._base.secret import Secret
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._registry import protocol
from weightsvc._registry.access import Role, Token, hash_of, new_secret
from weightsvc._registry.backend import (
    Checked,
    Collected,
    DraftPart,
    HistoryEvent,
    Model,
    Retention,
    Version,
    Written,
)
from weightsvc._registry.chunking import Chunk, digest_of
from weightsvc._registry.client.cache import configured_cache
from weightsvc._registry.client.manifests import fetch_manifest
from weightsvc._registry.client.reading import CachedReader, RemoteReader
from weightsvc._registry.client.sending import send_chunks
from weightsvc._registry.client.transport import Transport


class RemoteBackend:
    """Implements `Backend` over HTTP."""

    def __init__(self, server: str, token: Secret) -> None:
        self._http = Transport(server, token)
        self.drafts = RemoteDrafts(self._http)
        # gc and check answer only when they are done, however long that takes.
        self.upkeep = RemoteUpkeep(Transport(server, token, has_time_limit=False))

    @property
    def location(self) -> str:
        return self._http.server

    def list_models(self) -> list[Model]:
        return self._http.list_records(Model, "/v1/models")

    def list_versions(self, model: str) -> list[Version]:
        return self._http.list_records(Version, f"/v1/models/{model}/versions")

    def resolve(self, model: str, selector: str) -> Version:
        answer = self._http.call("GET", f"/v1/models/{model}/versions/{selector}")
        return self._http.record_of(Version, answer)

    def open_version(self, model: str, selector: str) -> Checkpoint:
        cache = configured_cache()
        number, digest, manifest = fetch_manifest(self._http, cache, model, selector)
        ref = f"{self.location}/{model}:{number}"
        reader = RemoteReader(ref, manifest, self._http, f"/v1/models/{model}/versions/@{digest}")
        if cache:
            return Checkpoint(CachedReader(reader, cache, self.location), ref, digest)
        return Checkpoint(reader, ref, digest)

    def history(self, model: str, tag: str | None = None) -> list[HistoryEvent]:
        return self._http.list_records(HistoryEvent, f"/v1/models/{model}/history", tag=tag)

    def set_tag(
        self, model: str, tag: str, selector: str, *, if_at: int | None = None, is_rollback: bool = False
    ) -> Version:
        headers = {}
        if if_at == 0:
            headers["If-None-Match"] = "*"
        elif if_at is not None:
            headers["If-Match"] = f'"{if_at}"'
        body = {"version": selector, "is_rollback": is_rollback}
        answer = self._http.call("PUT", f"/v1/models/{model}/tags/{tag}", body=body, headers=headers)
        return self._http.record_of(Version, answer)

    def remove_tag(self, model: str, tag: str) -> None:
        self._http.call("DELETE", f"/v1/models/{model}/tags/{tag}")

    def delete_version(self, model: str, selector: str, *, force: bool) -> None:
        if not selector.startswith("@"):
            # The request may be repeated, and "latest" would then mean a second version.
            selector = str(self.resolve(model, selector).number)
        self._http.call("DELETE", f"/v1/models/{model}/versions/{selector}", {"force": force})

    def delete_model(self, model: str, *, force: bool) -> None:
        self._http.call("DELETE", f"/v1/models/{model}", {"force": force})

    def undelete(self, model: str, selector: str | None) -> list[Version]:
        answer = self._http.call("POST", f"/v1/models/{model}/undelete", {"version": selector})
        return self._http.record_of(list[Version], self._http.field_of(answer, "items"))

    def begin_upload(self, model: str) -> str:
        answer = self._http.call("POST", f"/v1/models/{model}/uploads")
        return str(self._http.field_of(answer, "id"))

    def missing_chunks(self, model: str, upload: str, digests: Sequence[bytes]) -> list[bytes]:
        path = f"{_upload_path(model, upload)}/missing"
        missing: set[str] = set()
        for start in range(0, len(digests), protocol.MAX_BATCH_ITEMS):
            offered = [digest.hex() for digest in digests[start : start + protocol.MAX_BATCH_ITEMS]]
            answer = self._http.call("POST", path, body={"digests": offered})
            missing.update(self._http.field_of(answer, "digests"))
        return [digest for digest in digests if digest.hex() in missing]

    def put_chunks(self, model: str, upload: str, chunks: Iterable[Chunk]) -> list[bytes]:
        return send_chunks(self._http, _upload_path(model, upload), list(chunks))

    def commit_upload(
        self, model: str, upload: str, manifest: bytes, tag: str | None, parents: Sequence[str] = ()
    ) -> Version:
        path = f"{_upload_path(model, upload)}/commit"
        query = {"digest": digest_of(manifest).hex(), "tag": tag, "parents": json.dumps(parents)}
        answer = self._http.send("POST", path, self._http.read_json, query, [manifest])
        return self._http.record_of(Version, answer)


class RemoteDrafts:
    """Implements `DraftBackend` over HTTP."""

    def __init__(self, http: Transport) -> None:
        self._http = http

    def join(self, model: str, draft: str) -> str:
        answer = self._http.call("PUT", _draft_path(model, draft))
        return str(self._http.field_of(answer, "id"))

    def add(self, model: str, draft: str, upload: str, written: Written, *, replace: bool) -> None:
        body = {
            "upload": upload,
            "part": dataclasses.asdict(written.part),
            "digests": [digest.hex() for digest in written.digests],
            "replace": replace,
        }
        self._http.call("POST", f"{_draft_path(model, draft)}/parts", body=body)

    def list_parts(self, model: str, draft: str) -> list[DraftPart]:
        return self._http.list_records(DraftPart, _draft_path(model, draft))

    def discard(self, model: str, draft: str, name: str, offset: Shape | None) -> None:
        query = {} if offset is None else {"offset": ",".join(map(str, offset))}
        self._http.delete_from_draft(f"{_draft_path(model, draft)}/variables/{quote(name)}", query)

    def abort(self, model: str, draft: str) -> None:
        self._http.delete_from_draft(_draft_path(model, draft))

    def commit(
        self,
        model: str,
        draft: str,
        tag: str | None,
        expect: Sequence[str] | None,
        metadata: Mapping[str, Any] | None,
    ) -> Version:
        body = {"tag": tag, "expect": expect, "metadata": metadata}
        answer = self._http.call("POST", f"{_draft_path(model, draft)}/commit", body=body)
        return self._http.record_of(Version, answer)


class RemoteUpkeep:
    """Implements `Upkeep` over HTTP."""

    def __init__(self, http: Transport) -> None:
        self._http = http

    def collect(self, retention: Retention, *, dry_run: bool = False) -> Collected:
        query = {**retention._asdict(), "dry_run": dry_run}
        return self._http.record_of(Collected, self._http.call("POST", "/v1/gc", query))

    def check(self) -> Checked:
        return self._http.record_of(Checked, self._http.call("POST", "/v1/check"))

    def create_token(self, name: str, role: Role, models: str, expires: datetime | None) -> tuple[Token, str]:
        # The client makes the secret, so that a repeated request makes the same token.
        secret = new_secret()
        headers = {protocol.TOKEN_HASH_HEADER: hash_of(secret).hex()}
        body = {"name": name, "role": role, "models": models, "expires": expires and expires.isoformat()}
        answer = self._http.call("POST", "/v1/tokens", body=body, headers=headers)
        return self._http.record_of(Token, answer), secret

    def list_tokens(self) -> list[Token]:
        return self._http.list_records(Token, "/v1/tokens")

    def revoke_token(self, token_id: str) -> Token:
        answer = self._http.call("DELETE", f"/v1/tokens/{quote(token_id, safe='')}")
        return self._http.record_of(Token, answer)


def _upload_path(model: str, upload: str) -> str:
    return f"/v1/models/{model}/uploads/{upload}"


def _draft_path(model: str, draft: str) -> str:
    return f"/v1/models/{model}/drafts/{draft}"
