"""Initializers whose source is a URL."""

import copy
import json
import pickle
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.frameworks.graphs import initial_value, op_types
from tests.io.samples import VALUES, write
from tests.io.sites import COMMIT, act_as_hub, act_as_object_stores, serve_site
from weightsvc import restore_initializer

TABLE = VALUES["encoder/table"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    for name in ("model.ckpt", "model.safetensors"):
        write(tmp_path / "weights" / name)
    with serve_site(tmp_path) as running:
        act_as_object_stores(running, monkeypatch)
        yield running


def table_in_graph(source, **options):
    initializer = restore_initializer(source, "table", "encoder", **options)
    return tf.compat.v1.get_variable("w", TABLE.shape, initializer=initializer)


def test_a_graph_gives_tensorflows_own_url_to_restore_v2(site):
    # The graph is only built: nothing is asked of any store.
    with tf.Graph().as_default() as graph:
        table_in_graph("gs://weights/model.ckpt")
    [restore] = [op for op in graph.get_operations() if op.type == "RestoreV2"]
    assert tf.get_static_value(restore.inputs[0]) == b"gs://weights/model.ckpt"
    assert not site.requests


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("gs://weights/model.safetensors", {}),
        ("gs://weights/model.ckpt.index", {}),
        ("gs://weights/model.ckpt", {"resize": "overlap", "fill": "zeros"}),
        ("s3://weights/model.ckpt", {}),
        ("{}/weights/model.ckpt", {}),
    ],
)
def test_a_graph_reads_what_tensorflow_cannot(site, source, options):
    with tf.Graph().as_default() as graph:
        table = table_in_graph(source.format(site.url), **options)
        assert "RestoreV2" not in op_types(graph)
        np.testing.assert_array_equal(initial_value(table), TABLE)


def test_eagerly_tensorflow_reads_its_own_url_only_for_want_of_obstore(site, monkeypatch):
    prefixes = []
    monkeypatch.setattr(tf.raw_ops, "RestoreV2", lambda prefix, **_: prefixes.append(prefix) or [TABLE + 1])
    initializer = restore_initializer("gs://weights/model.ckpt", "table", "encoder")
    np.testing.assert_array_equal(initializer(TABLE.shape), TABLE)
    monkeypatch.setitem(sys.modules, "obstore", None)
    initializer(TABLE.shape)
    assert prefixes == ["gs://weights/model.ckpt"]


def test_a_layer_starts_from_a_url_and_records_no_secret(site):
    url = f"{site.url}/weights/model.safetensors"
    for source in (f"{url}?sig=s3cret", url.replace("//", "//me:s3cret@")):
        layer = keras.layers.Embedding(300, 200, restore_initializer(source, "table", "encoder"))
        layer.build()
        np.testing.assert_array_equal(layer.embeddings, TABLE)
        assert "s3cret" not in json.dumps(layer.get_config())
    for source in (url, "hf://owner/net@v1", "s3://weights/model.ckpt"):
        assert restore_initializer(source).get_config()["filename"] == source


def test_a_pickled_initializer_has_its_url_without_the_password_and_the_signature(site):
    url = f"{site.url}/weights/model.safetensors"
    initializer = restore_initializer(url.replace("//", "//me:s3cret@") + "?sig=s3cret", "table", "encoder")
    pickled = pickle.dumps(initializer)
    assert b"s3cret" not in pickled
    for copied, has_password in ((pickle.loads(pickled), False), (copy.deepcopy(initializer), True)):
        np.testing.assert_array_equal(copied(TABLE.shape), TABLE)
        assert ("authorization" in site.requests[-1].headers) == has_password


def test_restore_names_the_commit_as_a_parent(site, monkeypatch):
    write(site.root / "owner/net" / COMMIT / "model.safetensors", {"embeddings": TABLE})
    act_as_hub(site, monkeypatch, site.root / "cache")
    layer = keras.layers.Embedding(300, 200)
    layer.build()
    weightsvc.restore(layer, "hf://owner/net")
    np.testing.assert_array_equal(layer.embeddings, TABLE)
    weightsvc.save(layer, "net")
    assert weightsvc.connect().versions("net")[0].parents == [f"hf://owner/net@{COMMIT}/model.safetensors"]
