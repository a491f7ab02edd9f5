"""The server trusts nothing that a push sends."""

import json

import pytest

from tests.api.problems import assert_problem
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.protocol import CHUNK_HEADER, MAX_PATCH_ITEMS, NO_BASE

DATA = bytes(range(8))
DIGEST = digest_of(DATA)


def header(size=None, base=NO_BASE, is_patch=False):
    return CHUNK_HEADER.pack(DIGEST, base, 0, is_patch, len(DATA) if size is None else size)


def manifest(**changes):
    variable = {"name": "w", "dtype": "uint8", "shape": [8], "chunks": [[DIGEST.hex()]]} | changes
    document = {"format": 1, "encoding": "raw", "origin": None, "metadata": {}, "variables": [variable]}
    return json.dumps(document, separators=(",", ":"), sort_keys=True).encode()


class Upload:
    def __init__(self, server):
        self.server = server
        self.path = "/v1/models/net/uploads/" + server.post_as_client("/v1/models/net/uploads").json()["id"]

    def send(self, body=None):
        body = header() + DATA if body is None else body
        return self.server.post_as_client(f"{self.path}/chunks", body=body)

    def missing(self):
        return self.server.post_as_client(f"{self.path}/missing", json={"digests": [DIGEST.hex()]}).json()

    def commit(self, body, query=""):
        path = f"{self.path}/commit?digest={digest_of(body).hex()}{query}"
        return self.server.post_as_client(path, body=body)


@pytest.fixture
def upload(own_server):
    return Upload(own_server)


def test_a_repeated_commit_makes_one_version(upload):
    assert upload.missing() == {"digests": [DIGEST.hex()]}
    assert upload.send().json() == {"digests": []}
    assert upload.missing() == {"digests": []}
    assert upload.commit(manifest()).json()["number"] == upload.commit(manifest()).json()["number"] == 1
    assert_problem(upload.commit(manifest(name="other")), 409, "conflict", "already become net:1")
    assert upload.server.get("/v1/models/net/versions/1/variables/w?format=raw").data == DATA


def test_a_repeated_commit_cannot_bring_another_tag_or_other_parents(upload):
    upload.send()
    assert upload.commit(manifest(), "&tag=prod").json()["tags"] == ["prod"]
    assert_problem(upload.commit(manifest(), "&tag=best"), 409, "conflict", "without the tag 'best'")
    assert_problem(
        upload.commit(manifest(), "&tag=prod&parents=[%22base:1%22]"), 409, "conflict", "other parents"
    )
    # A true retry succeeds however late it comes, and does not bring the tag back.
    upload.server.request("DELETE", "/v1/models/net/tags/prod")
    assert upload.commit(manifest(), "&tag=prod").json()["tags"] == []


def test_a_chunk_must_match_its_digest(upload):
    assert_problem(upload.send(header() + DATA[::-1]), 400, "bad_format", "does not match its digest")
    assert_problem(upload.send(header() + DATA[:3]), 400, "bad_format", "does not match its digest")
    assert_problem(upload.send(header()[:5]), 400, "bad_format", "ends inside the header")
    assert_problem(upload.send(header(2**60)), 413, "limit")
    assert_problem(upload.send(header(is_patch=True) + DATA), 400, "bad_format", "names no base")
    assert_problem(upload.send(header(2**21, base=DIGEST)), 413, "limit", f"from 1 to {2**20}")
    too_many = (header(base=DIGEST) + DATA) * (MAX_PATCH_ITEMS + 1)
    assert_problem(upload.send(too_many), 413, "limit", f"{MAX_PATCH_ITEMS} chunks that name a base")
    assert_problem(upload.commit(manifest()), 409, "conflict", "was not uploaded")


def test_a_manifest_must_be_sound(upload):
    upload.send()
    for body, detail in {
        b"[]": "malformed",
        manifest(shape=[4]): "its shape needs 4",
        manifest(shape=[-8]): "non-negative",
        manifest(dtype="object"): "cannot be stored",
        manifest(name="a/../b"): "cannot name a variable",
        manifest(parts=[[[0], [7]]]): "no part covers [7:8]",
        manifest(chunks=[[]]): "do not match its parts",
        manifest(surprise=1): "fields that are not known",
    }.items():
        assert_problem(upload.commit(body), 400, "bad_format", detail)
    assert upload.server.get("/v1/models").json()["items"] == []


def test_an_oversized_body_is_refused_before_it_is_sent(upload):
    response = upload.server.post_as_client(f"{upload.path}/chunks", headers={"Content-Length": str(2**40)})
    assert_problem(response, 413, "limit", f"{2**40} bytes")
