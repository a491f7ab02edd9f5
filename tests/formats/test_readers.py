"""What a format's own writer wrote is what weightsvc reads, whole and in slices."""

import pickle

import h5py
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import weightsvc
from tests.formats import native
from tests.formats.native import WRITERS
from tests.strategies import indices, tilings
from tests.values import assert_same, counting

SHAPES = st.lists(st.integers(1, 6), max_size=3).map(tuple)


@pytest.mark.parametrize("kind", WRITERS)
def test_every_dtype_as_an_array_a_scalar_and_empty(kind, tmp_path):
    write, dtypes = WRITERS[kind]
    shapes = [(3, 4), (), (2, 0)]
    values = {f"{d}/é{len(s)}{0 in s}": counting(*s, start=3, dtype=d)[...] for d in dtypes for s in shapes}
    values = {name: np.asarray(value) for name, value in values.items()}
    read = weightsvc.open(write(tmp_path / "no suffix", values)).read()
    assert set(read) == set(values)
    for name, value in values.items():
        assert_same(read[name], value)


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=25)
@given(data=st.data(), shape=SHAPES)
def test_slices(kind, tmp_path_factory, data, shape):
    value, path = counting(*shape), tmp_path_factory.mktemp("slices") / "file"
    parts = data.draw(tilings(shape)) if "tensorflow" in kind else []
    options = [{"w": parts}] if len(parts) > 1 else []
    variable = weightsvc.open(WRITERS[kind][0](path, {"before": counting(3), "w": value}, *options))["w"]
    assert not options or sorted(variable.parts) == sorted(parts)
    for _ in range(3):
        index = data.draw(indices(shape))
        assert_same(variable[index], value[index])


@pytest.mark.parametrize("kind", WRITERS)
def test_slices_of_a_variable_larger_than_any_buffer(kind, tmp_path):
    value = counting(2500, 1000)
    variable = weightsvc.open(WRITERS[kind][0](tmp_path / "file", {"a": counting(5), "w": value}))["w"]
    for index in (slice(2400, None), [2499, 0, 1100], (slice(None), 7), ...):
        assert_same(variable[index], value[index])


def test_text_in_npz_and_hdf5(tmp_path):
    words = ["", "é", "long word"]
    expected = np.array([word.encode() for word in words], object)
    npz = weightsvc.open(
        native.write_npz(tmp_path / "a", {"text": np.array(words), "raw": expected.astype(bytes)})
    )
    hdf5 = weightsvc.open(
        native.write_hdf5(tmp_path / "b", {"text": expected, "raw": expected.astype(bytes)})
    )
    for value in (*npz.read().values(), *hdf5.read().values()):
        assert_same(value, expected)


def test_names_are_escaped_and_never_shared(tmp_path):
    keys = ["a.b", "a/b", "c.0.weight", "d..e", "line\nbreak", ".weightsvc/x"]
    checkpoint = weightsvc.open(native.write_safetensors(tmp_path / "f", {key: counting(1) for key in keys}))
    assert {key: checkpoint[key].name for key in keys} == {
        "a.b": "a.b",
        "a/b": "a/b",
        "c.0.weight": "c/0/weight",
        "d..e": "d/_/e",
        "line\nbreak": "line_x0A_break",
        ".weightsvc/x": "_/weightsvc/x",
    }


def test_object_checkpoints_with_irregular_slices_in_several_files(tmp_path):
    value = counting(50, 40)
    layer = tf.train.Checkpoint(kernel=tf.Variable(value, name="dense/kernel"))
    root = tf.train.Checkpoint(**{"layer_with_weights-0": layer, "a/b.c": tf.Variable(2.0, name="own")})
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=3000)
    path = root.write(tmp_path / "model", tf.train.CheckpointOptions(experimental_sharding_callback=policy))
    checkpoint = weightsvc.open(path)
    assert set(checkpoint) == {"dense/kernel", "a/b.c"}
    assert len(checkpoint["dense/kernel"].parts) > 2
    assert_same(checkpoint["layer_with_weights-0/kernel"][7:45, ::3], value[7:45, ::3])
    assert checkpoint["own"][...] == 2


def test_a_variant_is_listed_and_is_carried_only_to_a_version_and_to_tensorflow(tmp_path):
    root = tf.train.Checkpoint(w=tf.Variable(1.0), position=iter(tf.data.Dataset.range(3)))
    checkpoint = weightsvc.open(root.write(tmp_path / "model"))
    [variant] = set(checkpoint) - {"w"}
    with pytest.raises(weightsvc.FormatError, match="variant tensor"):
        checkpoint[variant][...]
    with pytest.raises(weightsvc.FormatError, match="partial=True"):
        checkpoint.export(tmp_path / "out.npz")
    version = weightsvc.save(checkpoint, "net")
    assert list(version) == ["w"]
    version.export(tmp_path / "out.ckpt")
    assert set(weightsvc.open(tmp_path / "out.ckpt")) == set(checkpoint)

    data = tmp_path / "model.data-00000-of-00001"
    data.write_bytes(data.read_bytes().replace(b"tensorflow::Iterator", b"tensorflow::iterator"))
    with pytest.raises(weightsvc.CorruptionError, match="fails its checksum"):
        weightsvc.save(weightsvc.open(tmp_path / "model"), "net")


def test_a_v1_checkpoint_in_shards(tmp_path):
    value = counting(4, 3)
    for number in (0, 1):
        path = tmp_path / f"model-0000{number}-of-00002"
        native.write_tensorflow(path, {"w": value}, {"w": [((2 * number, 0), (2, 3))]}, v1=True)
    for source in (path, tmp_path / "model", tmp_path / "model-?????-of-00002", tmp_path):
        assert_same(weightsvc.open(source)["w"][...], value)
    path.unlink()
    with pytest.raises(weightsvc.NotFoundError, match=r"model-00001-of-00002, a shard .* is missing"):
        weightsvc.open(tmp_path / "model")


@pytest.mark.parametrize("kind", WRITERS)
def test_a_checkpoint_that_was_read_can_be_pickled(kind, tmp_path):
    checkpoint = weightsvc.open(WRITERS[kind][0](tmp_path / "file", {"w": counting(2, 3)}))
    checkpoint.read()
    assert_same(pickle.loads(pickle.dumps(checkpoint))["w"][...], counting(2, 3))


def test_weights_tied_by_soft_links_are_listed_under_each_name(tmp_path):
    with h5py.File(tmp_path / "tied.h5", "w") as file:
        file["embed/w"] = counting(3)
        links = {"head/w": "/embed/w", "head/again": "w", "alias": "/embed", "via": "/alias/w", "up": "/"}
        for name, target in {**links, "loop": "/loop"}.items():
            file[name] = h5py.SoftLink(target)
    checkpoint = weightsvc.open(tmp_path / "tied.h5")
    with pytest.raises(weightsvc.FormatError, match=r"'loop' \(it is a soft link that leads nowhere\)\."):
        weightsvc.save(checkpoint, "net")
    values = weightsvc.save(checkpoint, "net", partial=True).read()
    assert {name: value.tolist() for name, value in values.items()} == {
        name: [0, 1, 2] for name in ("embed/w", "head/w", "head/again", "alias/w", "via")
    }
