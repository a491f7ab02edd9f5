"""Pushing, drafts and tags with nothing but HTTP."""

import io

import numpy as np
import pytest
import safetensors.numpy
import urllib3

import weightsvc
from tests.api.problems import assert_problem
from tests.servers import serve_in_thread
from tests.values import assert_same, counting, flip_bit

TABLE = counting(600, 1000)
MODEL = "/v1/models/net"


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def test_a_safetensors_file_in_and_out(own_server):
    values = {
        "encoder.w": TABLE,
        "encoder.b": counting(3, dtype="int8"),
        "head.w": counting(0),
        "step": np.array(5),
    }
    pushed = own_server.request("POST", f"{MODEL}/versions?tag=prod", body=safetensors.numpy.save(values))
    assert (pushed.status, pushed.json()["number"], pushed.json()["tags"]) == (201, 1, ["prod"])
    export = f"{MODEL}/versions/prod/export"
    whole = own_server.get(export)
    np.testing.assert_equal(safetensors.numpy.load(whole.data), values)
    assert set(safetensors.numpy.load(own_server.get(f"{export}?scope=encoder").data)) == {"w", "b"}
    size = len(whole.data)
    for first, last in ((0, 3), (5, 2_000_000), (2_200_000, size - 2), (size - 1, size - 1)):
        assert own_server.get(export, Range=f"bytes={first}-{last}").data == whole.data[first : last + 1]
    assert own_server.get(export, If_None_Match=whole.headers["ETag"]).status == 304


def test_bad_files_are_refused_and_leave_no_version(tmp_path):
    good = safetensors.numpy.save({"w": counting(10)})
    with serve_in_thread(tmp_path, WEIGHTSVC_MAX_FILE_BYTES="1000") as server:
        for body, status, code, detail in (
            (b"\x89HDF\r\n\x1a\n", 400, "bad_format", "not a safetensors file"),
            (good[:-3], 400, "bad_format", "the body has"),
            (safetensors.numpy.save({}), 400, "bad_format", "nothing to save"),
            (good * 100, 413, "limit", "the limit here is 1000"),
        ):
            assert_problem(server.request("POST", f"{MODEL}/versions", body=body), status, code, detail)
        assert server.get("/v1/models").json()["items"] == []


def test_a_draft(own_server):
    draft = f"{MODEL}/drafts/step-1"

    def put(block, query="", name="a/table"):
        return own_server.request(
            "PUT", f"{draft}/variables/{name}?{query}", body=block if isinstance(block, bytes) else npy(block)
        )

    assert put(np.asfortranarray(TABLE[:400]), "offset=0,0&shape=600,1000").status == 204
    assert_problem(
        own_server.request("POST", f"{draft}/commit"), 422, "mismatch", "no part covers [400:600, 0:1000]"
    )
    assert put(TABLE[:200], "offset=400,0&shape=600,1000").status == 204
    assert_problem(put(TABLE[400:], "offset=400,0&shape=600,1000"), 409, "conflict")
    assert put(TABLE[400:].astype(">f4"), "offset=400,0&shape=600,1000&replace=true").status == 204
    assert put(np.array(["é"]), name="words").status == put(np.array(1), name="spare").status == 204
    assert own_server.request("DELETE", f"{draft}/variables/spare").status == 204
    for body, query, detail in (
        (b"text", "", "no valid .npy header"),
        (npy(TABLE)[:-1], "", "needs 2400000 bytes"),
        (np.array([None]), "", "pickle"),
        (TABLE, "offset=a&shape=1", "must list a number"),
    ):
        assert_problem(put(body, query, "bad"), 400, "bad_format", detail)
    assert [part["offset"] for part in own_server.get(draft).json()["items"]] == [[0, 0], [400, 0], [0]]
    committed = own_server.request(
        "POST", f"{draft}/commit", json={"tag": "prod", "expect": ["words"], "metadata": {"a": 1}}
    )
    assert (committed.status, committed.json()["metadata"]) == (201, {"a": 1})
    assert_same(weightsvc.open(f"{own_server.url}/net:prod")["a/table"][...], TABLE)


def test_if_match_makes_a_tag_compare_and_swap(own_server):
    for number in (1, 2):
        weightsvc.save({"w": number}, f"{own_server.url}/net")

    def move(version, method="PUT", **headers):
        headers = {"Content-Type": "application/json", **{k.replace("_", "-"): v for k, v in headers.items()}}
        body = {"version": version} if method == "PUT" else None
        return own_server.request(method, f"{MODEL}/tags/prod", json=body, headers=headers)

    def value():
        return own_server.get(f"{MODEL}/versions/prod/variables/w?format=json").json().get("values")

    assert_problem(move(1, If_Match="*"), 412, "precondition", "does not exist")
    assert move(1, If_None_Match="*").status == 200
    assert_problem(move(2, If_None_Match="*"), 412, "precondition")
    assert value() == value() == 1
    seen = own_server.get(f"{MODEL}/versions/prod").headers["ETag"]
    assert move(2, If_Match=seen).status == 200
    assert value() == 2
    for method in ("PUT", "DELETE"):
        assert_problem(move(1, method, If_Match=seen), 412, "precondition", "is at version 2")
    # Another process changes the catalog behind the server's back.
    weightsvc.connect(own_server.directory).tag("net:1", "prod")
    assert value() == 1
    assert move(1, "DELETE", If_Match='"7", "1"').status == 204
    assert value() is None


@pytest.mark.parametrize("path", ["variables/w", "export"])
def test_a_stream_that_meets_damage_is_cut_off(own_server, path):
    weightsvc.save({"w": counting(6_000_000)}, f"{own_server.url}/net")
    [pack] = (own_server.directory / "packs").iterdir()
    flip_bit(pack, 20_000_000)
    with pytest.raises(urllib3.exceptions.ProtocolError, match="IncompleteRead"):
        own_server.get(f"{MODEL}/versions/1/{path}")


def test_an_idempotency_key_stands_only_for_an_equal_request(own_server):
    def move(number, **conditions):
        headers = {"Idempotency-Key": "deploy", **conditions}
        return own_server.request(
            "PUT", "/v1/models/net/tags/prod", headers=headers, json={"version": number}
        )

    registry = weightsvc.connect(own_server.url)
    for step in range(3):
        registry.save({"w": step}, "net")
    assert [move(number).json()["number"] for number in (1, 2)] == [1, 2]
    assert registry.open("net:prod").ref.endswith("net:2")
    assert_problem(move(2, **{"If-Match": '"3"'}), 412, "precondition")
    registry.tag("net:3", "prod")
    assert move(2).json()["number"] == 2
    assert registry.open("net:prod").ref.endswith("net:3")
