"""Listing and reading variables with a plain HTTP client."""

import io
from urllib.parse import quote

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from urllib3.exceptions import ProtocolError

import weightsvc
from tests.api.problems import assert_problem
from tests.servers import serve_in_process
from tests.values import assert_same, counting, flip_bit

VARIABLES = "/v1/models/rest/versions/prod/variables"
ROWS = "/v1/models/rest/versions/prod/rows"
VALUES = {
    "encoder/cube": counting(5, 4, 3),
    "encoder/step": np.array(7),
    "encoder_2/table": counting(3000, 1000, dtype="int32"),
    "odd": np.array([np.nan, np.inf, -np.inf, 0.5], np.float32),
    "complex": np.array([1 + 2j], np.complex64),
    "half": counting(3, dtype="bfloat16"),
    "words": np.array(["é".encode(), b""], object),
    "bytes": np.array([b"\xff"], object),
    "größe #1?/100%": counting(2),
}


@pytest.fixture(scope="module", autouse=True)
def saved(server):
    return weightsvc.save(VALUES, f"{server.url}/rest:prod")


def load(response):
    assert response.status == 200, response.data
    return np.load(io.BytesIO(response.data))


def spell(item):
    """Write one item of a NumPy index as `?slice=` takes it."""
    if isinstance(item, slice):
        return ":".join("" if bound is None else str(bound) for bound in (item.start, item.stop, item.step))
    return "..." if item is ... else str(item)


def test_a_listing_by_scope(server):
    assert server.get(f"{VARIABLES}?scope=encoder").json() == {
        "items": [
            {
                "name": "encoder/cube",
                "key": "encoder/cube",
                "dtype": "float32",
                "shape": [5, 4, 3],
                "parts": [{"offset": [0, 0, 0], "shape": [5, 4, 3]}],
            },
            {
                "name": "encoder/step",
                "key": "encoder/step",
                "dtype": "int64",
                "shape": [],
                "parts": [{"offset": [], "shape": []}],
            },
        ],
        "next": None,
    }


def test_pages_stay_on_one_version_while_its_tag_moves(server):
    weightsvc.save(dict.fromkeys("abc", 1), f"{server.url}/paged:prod")
    path = "/v1/models/paged/versions/prod/variables?limit=2"
    first = server.get(path).json()
    weightsvc.save(dict.fromkeys("xyz", 1), f"{server.url}/paged:prod")
    second = server.get(f"{path}&cursor={first['next']}").json()
    assert [item["name"] for item in first["items"] + second["items"]] == ["a", "b", "c"]
    assert second["next"] is None


@pytest.mark.parametrize("name", ["encoder/cube", "encoder/step", "encoder_2/table", "größe #1?/100%"])
def test_npy_and_raw(server, name):
    assert_same(load(server.get(f"{VARIABLES}/{quote(name)}")), VALUES[name])
    assert server.get(f"{VARIABLES}/{quote(name)}?format=raw").data == VALUES[name].tobytes()


@given(st.tuples(*(st.slices(size) | st.integers(-size, size - 1) for size in (5, 4, 3))), st.data())
def test_slices_follow_numpy(server, index, data):
    start = data.draw(st.integers(0, 3))
    index = data.draw(st.sampled_from([index[:start], (..., *index[start:]), index]))
    response = server.get(f"{VARIABLES}/encoder/cube?slice={','.join(map(spell, index))}")
    assert_same(load(response), VALUES["encoder/cube"][index])


def test_rows_keep_their_order(server):
    table = VALUES["encoder_2/table"]
    assert_same(load(server.get(f"{VARIABLES}/encoder_2/table?rows=99,3,-1,3")), table[[99, 3, -1, 3]])
    assert_same(load(server.get(f"{VARIABLES}/encoder_2/table?rows=9,2&slice=:,:16")), table[[9, 2], :16])
    response = server.get(f"{VARIABLES}/encoder/cube?rows=4,0&slice=:,::-1,1")
    assert_same(load(response), VALUES["encoder/cube"][[4, 0]][:, ::-1, 1])


@pytest.mark.parametrize("query", ["", "slice=:,5:1:-2", "format=raw", "format=json&slice=:,:2"])
def test_posted_rows_are_answered_like_those_in_a_url(server, query):
    posted = server.request("POST", f"{ROWS}/encoder_2/table?{query}", json={"rows": [99, 3, -1, 3]})
    asked = server.get(f"{VARIABLES}/encoder_2/table?rows=99,3,-1,3&{query}")
    assert (posted.status, posted.data) == (200, asked.data)
    for header in ("Content-Type", "Weightsvc-Shape", "Weightsvc-Dtype", "Weightsvc-Digest"):
        assert posted.headers[header] == asked.headers[header]


@pytest.mark.parametrize(
    ("body", "status", "code", "detail"),
    [
        ({"rows": [5]}, 400, "bad_selection", "out of range"),
        ({"rows": [2**70]}, 400, "bad_selection", "out of range"),
        ({"rows": [True]}, 400, "bad_format", "body.rows.0"),
        ({"rows": [1.5]}, 400, "bad_format", "body.rows.0"),
        ({"rows": [1], "slice": ":,1"}, 400, "bad_format", "body.slice"),
        ({"rows": [0] * 10_001}, 413, "limit", "10001 rows"),
    ],
)
def test_bad_posted_rows(server, body, status, code, detail):
    assert_problem(server.request("POST", f"{ROWS}/encoder/cube", json=body), status, code, detail)


def test_no_posted_rows_give_an_empty_array(server):
    assert load(server.request("POST", f"{ROWS}/encoder/cube", json={"rows": []})).shape == (0, 4, 3)


@pytest.mark.slow
def test_the_stated_number_of_rows_fits_in_a_url_and_in_a_body(registry_path):
    table, rows = counting(1_010_000, dtype="int32"), list(range(1_000_000, 1_010_000))
    weightsvc.save({"table": table}, "rest:prod")
    with serve_in_process(registry_path) as server:
        url = f"{VARIABLES}/table?rows={'%2C'.join(map(str, rows))}"
        assert_same(load(server.get(url)), table[rows])
        assert_problem(server.get(url + ",0"), 413, "limit", "10001 rows")
        assert_same(load(server.request("POST", f"{ROWS}/table", json={"rows": rows})), table[rows])


def test_a_reversed_slice_across_several_batches(server):
    response = server.get(f"{VARIABLES}/encoder_2/table?slice=::-1,1:")
    assert_same(load(response), VALUES["encoder_2/table"][::-1, 1:])


@pytest.mark.parametrize(
    ("query", "fields"),
    [
        (
            "encoder/cube?slice=1,:2,:2&",
            {"dtype": "float32", "shape": [2, 2], "values": [[12, 13], [15, 16]]},
        ),
        ("encoder/step?", {"dtype": "int64", "shape": [], "values": 7}),
        ("odd?", {"values": ["NaN", "Infinity", "-Infinity", 0.5]}),
        ("odd?slice=0&", {"values": "NaN"}),
        ("complex?", {"values": [[1, 2]]}),
        ("half?", {"dtype": "bfloat16", "values": [0, 1, 2]}),
        ("words?", {"encoding": "utf-8", "values": ["é", ""]}),
        ("bytes?", {"encoding": "base64", "values": ["/w=="]}),
    ],
)
def test_json(server, query, fields):
    document = server.get(f"{VARIABLES}/{query}format=json").json()
    assert {name: document[name] for name in fields} == fields


def test_a_dtype_that_npy_lacks_is_named_in_a_header(server):
    response = server.get(f"{VARIABLES}/half")
    assert (response.headers["Weightsvc-Dtype"], response.headers["Weightsvc-Shape"]) == ("bfloat16", "3")
    assert_same(load(response).view(ml_dtypes.bfloat16), VALUES["half"])


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        ("0-9", np.s_[:10]),
        ("100-200", np.s_[100:201]),
        ("4194301-8400002", np.s_[4194301:8400003]),
        ("11999999-", np.s_[11999999:]),
        ("11999999-99999999", np.s_[11999999:]),
        ("-3", np.s_[-3:]),
    ],
)
def test_ranges(server, asked, wanted):
    whole = server.get(f"{VARIABLES}/encoder_2/table").data
    response = server.get(f"{VARIABLES}/encoder_2/table", Range=f"bytes={asked}")
    first, end, _ = wanted.indices(len(whole))
    assert (response.status, response.headers["Content-Range"]) == (
        206,
        f"bytes {first}-{end - 1}/{len(whole)}",
    )
    assert response.data == whole[wanted]


def test_conditional_requests(server):
    path = f"{VARIABLES}/encoder/cube"
    whole, head = server.get(path), server.request("HEAD", path)
    etag = whole.headers["ETag"]
    assert (head.headers["ETag"], int(head.headers["Content-Length"])) == (etag, len(whole.data))
    assert server.get(path, If_None_Match=f'"other", W/{etag}').status == 304
    assert server.get(f"{path}?slice=1", If_None_Match=etag).status == 200
    assert server.get(path, Range="bytes=0-1", If_Range=etag).status == 206
    assert server.get(path, Range="bytes=0-1", If_Range='"stale"').data == whole.data
    assert_problem(server.get(path, Range="bytes=9999-"), 416, "bad_format", "starts at byte 9999")


@pytest.mark.parametrize(
    ("path", "status", "code", "detail"),
    [
        ("/encoder/cub", 404, "not_found", "Did you mean 'encoder/cube'"),
        ("?scope=decoder", 404, "not_found", "No scope 'decoder'"),
        ("?cursor=x", 400, "bad_format", "not a cursor"),
        ("?limit=0", 400, "bad_format", "query.limit"),
        ("/encoder/cube?slice=5", 400, "bad_selection", "out of range for axis 0 of size 5"),
        ("/encoder/cube?slice=9:12", 400, "bad_selection", "lies outside axis 0"),
        ("/encoder/cube?slice=0,0,0,0", 400, "bad_selection", "too many"),
        ("/encoder/cube?slice=a:b", 400, "bad_format", "'a:b' in `slice`"),
        ("/encoder/cube?slice=...,...", 400, "bad_format", "only one"),
        ("/encoder/cube?rows=1,x", 400, "bad_format", "'x' in `rows`"),
        ("/encoder/cube?rows=1&slice=0:2", 400, "bad_format", "must start with ':'"),
        ("/encoder/step?rows=0", 400, "bad_selection", "too many"),
        ("/encoder/cube?rows=" + "0," * 10_000 + "0", 413, "limit", "10001 rows"),
        ("/encoder/cube?format=csv", 400, "bad_format", "query.format"),
        ("/encoder/cube?format=", 400, "bad_format", "query.format"),
        ("/encoder/cube?slices=1", 400, "bad_format", "'slices' is not known"),
        ("/encoder/cube?slice=1&slice=1", 400, "bad_format", "given 2 times"),
        ("/encoder_2/table?format=json", 413, "limit", "3000000 values"),
        ("/words", 400, "bad_format", "format=json"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(server, path, status, code, detail):
    assert_problem(server.get(VARIABLES + path), status, code, detail)


def test_damage_is_an_error_at_the_start_and_cuts_off_a_stream(own_server):
    weightsvc.save({"table": VALUES["encoder_2/table"]}, f"{own_server.url}/rest:prod")
    [pack] = (own_server.directory / "packs").iterdir()
    flip_bit(pack, 11_000_000)
    assert_problem(own_server.get(f"{VARIABLES}/table?slice=2500:"), 500, "corruption", "'table' in rest:1")
    with pytest.raises(ProtocolError, match="IncompleteRead"):
        own_server.get(f"{VARIABLES}/table")
