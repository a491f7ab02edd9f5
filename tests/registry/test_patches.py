"""Versions that are stored and sent as patches, in every kind of registry."""

import contextlib

import cramjam
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightsvc
from tests.registry.tables import pack_bytes, save_all, versions_of_elements, versions_of_rows
from tests.relay import Relay
from tests.servers import serve_in_thread
from tests.values import assert_same
from weightsvc import CorruptionError
from weightsvc._registry import patches
from weightsvc._registry.chunking import Chunk, digest_of
from weightsvc._sources import backend_for


@given(st.integers(0, 2**32), st.sampled_from([0, 16, 24, 512]), st.floats(0, 1), st.integers(1, 600))
def test_a_patch_gives_the_new_bytes_and_a_cut_one_an_error(seed, row_bytes, share, width):
    random = np.random.default_rng(seed)
    old = random.integers(256, size=24 * 1024, dtype=np.uint8)
    new = old.copy()
    for start in random.integers(len(new), size=int(share**4 * len(new) / width)):
        new[start : start + width] = random.integers(256)
    made = [patches.make_patch(old.data, new.data, row_bytes)]
    assert made[0] or np.mean(old != new) > 1 / 6
    if row_bytes:
        signature = patches.signature_of(old.data, row_bytes)
        made.append(patches.patch_by_signature(signature, new.data, row_bytes))
    for patch in filter(None, made):
        chunk = old.copy()
        patches.apply_patch(patch, chunk)
        assert_same(chunk, new)
        if np.any(old != new):
            with pytest.raises(CorruptionError, match="A patch is malformed"):
                patches.apply_patch(patch[: random.integers(len(patch))], old.copy())


def patch_of_rows(row_bytes, count, numbers):
    values = bytes(row_bytes * len(numbers))
    return patches.HEADER.pack(row_bytes, count) + np.array(numbers, "<u2").tobytes() + values


def patch_of_bytes(count, gaps, steps):
    gaps, steps = (bytes(cramjam.zstd.compress(bytes(each))) for each in (gaps, steps))
    return patches.HEADER.pack(0, count) + len(gaps).to_bytes(4, "little") + gaps + steps


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        pytest.param(patch_of_rows(16, 1, [3]), patch_of_rows(16, 1, [4]), id="a row beyond the end"),
        pytest.param(patch_of_rows(16, 1, [0]), patch_of_rows(16, 2, [0]), id="too few rows"),
        pytest.param(patch_of_rows(32, 1, [0]), patch_of_rows(24, 1, [0]), id="rows that do not tile"),
        pytest.param(patch_of_bytes(1, [63], [1]), patch_of_bytes(1, [64], [1]), id="a byte beyond the end"),
        pytest.param(patch_of_bytes(2, [1, 1], [1, 1]), patch_of_bytes(2, [1, 1], [1]), id="too few steps"),
        pytest.param(patch_of_bytes(1, [1], [1]), patch_of_bytes(1, [1, 1], [1, 1]), id="too many steps"),
        pytest.param(patch_of_bytes(1, [1], [1]), patch_of_bytes(1, [1], [1])[:12] + bytes(30), id="no zstd"),
    ],
)
def test_a_malformed_patch_is_refused(good, bad):
    chunk = np.ones(64, np.uint8)
    patches.apply_patch(good, chunk)
    assert np.any(chunk != 1)
    with pytest.raises(CorruptionError, match="A patch is malformed"):
        patches.apply_patch(bad, chunk)


@given(st.sampled_from([0, 16]), st.integers(0, 23), st.integers(0, 255))
def test_a_garbled_patch_raises_no_other_error_and_writes_only_its_chunk(row_bytes, position, value):
    old, new = np.zeros((2, 256), np.uint8)
    new[32:48] = 7
    garbled = bytearray(patches.make_patch(old.data, new.data, row_bytes))
    garbled[position] = value
    memory = np.zeros((3, 256), np.uint8)
    # A patch that is well formed but wrong is caught later, by the chunk's digest.
    with contextlib.suppress(CorruptionError):
        patches.apply_patch(bytes(garbled), memory[1])
    assert not memory[[0, 2]].any()


@pytest.mark.parametrize("make", [versions_of_rows, versions_of_elements])
def test_a_small_change_stores_little_and_any_slice_of_it_reads(make, registry, blobs):
    first, *later = make(3)
    registry.save({"table": first}, "net")
    before = pack_bytes(blobs)
    stored = save_all(registry, later)[-1]["table"]
    sizes = [version.new_size for version in registry.versions("net")[1:]]
    assert sum(sizes) < pack_bytes(blobs) - before < 2 * 0.015 * first.nbytes
    changed = np.flatnonzero((first != later[-1]).any(1))
    scattered = [2499, *(changed[changed >= start][0] for start in range(0, 2300, 300))]
    for index in (..., np.s_[2000:2100], np.s_[::7, 5:9], changed[0], scattered, np.s_[scattered, 3:]):
        assert_same(stored[index], later[-1][index])


def test_a_parent_and_a_drafts_parts_are_bases_too(registry):
    tables = versions_of_rows(3, rows=400)
    parent = registry.save({"table": tables[0]}, "base")
    registry.save({"table": tables[1]}, "tuned", parents=[parent])
    for number, table in enumerate(tables[1:]):
        draft = registry.draft("sharded", f"step-{number}")
        for start in (0, 64):
            draft.write("table", table[:, start : start + 64], (0, start), table.shape)
        assert_same(draft.commit()["table"][...], table)
    assert max(registry.versions(model)[-1].new_size for model in ("tuned", "sharded")) < 0.015 * table.nbytes


@pytest.fixture
def server(registry_path):
    with serve_in_thread(registry_path, WEIGHTSVC_ADMIN_TOKEN="admin") as server:
        yield server


def test_a_client_with_no_copy_moves_little_and_a_dense_change_costs_no_signatures(server):
    old, new = versions_of_rows(2, rows=4096)
    weightsvc.save({"table": old}, "net")
    with Relay(server.port) as relay:
        registry = weightsvc.connect(relay.url, token="admin")
        registry.save({"table": new}, "net")
        assert relay.sent + relay.received < 0.03 * new.nbytes
        before = relay.received
        registry.save({"table": new * 1.001}, "net")
        assert relay.received - before < 0.004 * new.nbytes
    assert_same(weightsvc.open("net:2")["table"][...], new)
    assert weightsvc.connect().versions("net")[-1].new_size == new.nbytes


def test_a_patch_that_does_not_give_its_digest_is_sent_again_whole(server, monkeypatch):
    old, new = versions_of_rows(2, rows=400)
    weightsvc.save({"table": old}, "net")
    # As if the hashes of the changed rows were those of the old ones.
    monkeypatch.setattr(patches, "xxh3_64_intdigest", lambda data: 0)
    assert_same(weightsvc.connect(server.url, token="admin").save({"table": new}, "net")["table"][...], new)


def test_a_patch_tells_a_token_nothing_of_other_models(server):
    tables = versions_of_rows(8, rows=400)
    hidden, seen = (digest_of(table.tobytes()) for table in tables[5:7])
    secret = save_all(weightsvc.connect(), tables[:6], "secret")[-1]
    weightsvc.save({"table": tables[6]}, "team-a", parents=[secret])
    token = backend_for().upkeep.create_token("", "write", "team-*", None)[1]
    backend, registry = backend_for(server.url, token), weightsvc.connect(server.url, token=token)
    upload = f"/v1/models/team-a/uploads/{backend.begin_upload('team-a')}"

    def ask(path, **body):
        answer = server.post_as_client(path, {"Authorization": f"Bearer {token}"}, json=body)
        assert answer.status == 200
        return answer.data

    offer = {
        "size": tables[0].nbytes,
        "row_bytes": 512,
        "sketch": patches.sketch_of(tables[6].tobytes()).hex(),
    }
    answers = [ask(f"{upload}/signatures", offers=[{**offer, "bases": [d.hex()]}]) for d in (hidden, seen)]
    assert (answers[0], answers[1][:32]) == (bytes(40), seen)
    changes = [
        {"base": a.hex(), "digest": b.hex(), "row_bytes": 512} for a, b in ((hidden, seen), (seen, hidden))
    ]
    assert ask("/v1/models/team-a/versions/1/patches", changes=changes) == bytes(16)

    # Neither naming it as a base, nor having used a patch of it, gives a right to it.
    path = upload.rpartition("/")[2]
    empty = Chunk(hidden, patches.HEADER.pack(512, 0), (hidden,), 512, is_patch=True)
    store = type(backend_for())(backend_for().persistence, "team-*")
    assert store.put_chunks("team-a", path, [empty]) == [hidden]
    assert backend.missing_chunks("team-a", path, [seen, hidden]) == [hidden]

    # The chain is full, so this merges into its hidden part. The size of that patch would show how near a
    # guess is to the hidden model.
    assert_same(registry.save({"table": tables[7]}, "team-a")["table"][...], tables[7])
    assert [version.new_size for version in registry.versions("team-a")] == [tables[7].nbytes] * 2
    assert weightsvc.connect().versions("team-a")[-1].new_size < 0.1 * tables[7].nbytes
