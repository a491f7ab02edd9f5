"""`since` saves reading, and never changes the result."""

import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.registry.tables import save_all, versions_of_elements, versions_of_rows
from tests.relay import Relay
from tests.servers import serve_in_thread
from tests.values import assert_same
from weightsvc._io import http
from weightsvc._registry.backend import Retention
from weightsvc._registry.client.reading import RemoteReader
from weightsvc._sources import backend_for


@pytest.fixture
def relay(registry_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_CACHE", "off")
    # A retry would hide an answer that was left half read.
    monkeypatch.setattr(http, "RETRIES", 0)
    with serve_in_thread(registry_path) as server, Relay(server.port) as relay:
        yield relay


def bytes_to_restore(relay, model, ref, since, expected):
    before = relay.received
    weightsvc.restore(model, f"{relay.url}/{ref}", since=since)
    assert_same(model["table"].numpy(), expected)
    return (relay.received - before) / expected.nbytes


@pytest.mark.parametrize("make", [versions_of_rows, versions_of_elements])
def test_one_step_reads_little_however_it_is_stored(make, relay):
    # The eighth is a patch of an earlier one than the seventh, and going back is no stored patch at all.
    versions = save_all(weightsvc.connect(), tables := make(8, rows=1000))
    model = {"table": tf.Variable(tables[5])}
    for old, new in ((5, 6), (6, 7), (7, 6), (6, 6)):
        assert bytes_to_restore(relay, model, f"net:{new + 1}", versions[old], tables[new]) < 0.02


def test_a_wrong_belief_costs_only_the_chunks_that_it_is_wrong_about(relay):
    old, _ = save_all(weightsvc.connect(), tables := versions_of_rows(2))
    trained = tables[0].copy()
    trained[-1] += 1
    assert 0.18 < bytes_to_restore(relay, {"table": tf.Variable(trained)}, "net:2", "net:1", tables[1]) < 0.2
    assert bytes_to_restore(relay, {"table": tf.Variable(trained * 0)}, "net:2", old, tables[1]) > 1
    weightsvc.connect().delete("net:1")
    backend_for().upkeep.collect(Retention(grace=0))
    bytes_to_restore(relay, {"table": tf.Variable(tables[0])}, "net:2", old, tables[1])


@pytest.mark.parametrize("patch", [b"garbled", bytes([0, 2, 0, 0, 1, 0, 0, 0, 0, 0]) + bytes(512)])
def test_a_wrong_patch_is_not_believed(patch, relay, monkeypatch):
    old, _ = save_all(weightsvc.connect(), tables := versions_of_rows(2, rows=200))
    monkeypatch.setattr(RemoteReader, "patches_for", lambda _, changes: [patch] * len(changes))
    assert bytes_to_restore(relay, {"table": tf.Variable(tables[0])}, "net:2", old, tables[1]) > 1


def test_parts_recipes_casts_strings_and_scalars():
    versions, tables = [], versions_of_rows(2, rows=300)
    for number, table in enumerate(tables):
        draft = weightsvc.connect().draft("net", str(number))
        for start in (0, 64):
            draft.write("table", table[:, start : start + 64], (0, start), table.shape)
        for name, value in {
            "wide": table,
            "step": number,
            "word": str(number),
            "none": np.zeros((0, 2)),
        }.items():
            draft.write(name, value)
        versions.append(draft.commit())
    recipe = weightsvc.Recipe([{"to": "a/**", "from": "**"}])
    model = {f"a/{name}": tf.Variable(value) for name, value in versions[0].read().items()}
    model["a/wide"], before = tf.Variable(tables[0].astype("float64")), model["a/table"].read_value()
    weightsvc.restore(model, recipe.apply(versions[1]), cast=True, since=recipe.apply(versions[0]))
    for name, value in versions[1].read().items():
        np.testing.assert_array_equal(model[f"a/{name}"].numpy(), value)
    assert_same(before.numpy(), tables[0])
