"""Files that Keras wrote: their names, and their way back into Keras."""

import functools
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import weightsvc
from tests.cli.commands import run_cli
from tests.frameworks.models import assert_weights, randomised

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def zoo(library=keras):
    """Return a model with random weights, and with a layer of each class whose weights get names."""
    layers, inputs = library.layers, library.Input((4,), dtype="int32")
    inner = library.Sequential([layers.Dense(4, name="dense"), layers.PReLU(name="slope")], name="inner")
    x = inputs
    for layer in (
        layers.Embedding(5, 4, name="embed"),
        layers.Conv1D(4, 1, use_bias=False, name="conv"),
        layers.Conv1DTranspose(4, 1, name="up"),
        layers.DepthwiseConv1D(1, name="depthwise"),
        layers.SeparableConv1D(4, 1, name="separable"),
        layers.BatchNormalization(name="full", trainable=False),
        layers.BatchNormalization(center=False, name="uncentred"),
        layers.BatchNormalization(scale=False, name="unscaled"),
        layers.LayerNormalization(scale=False, name="layer_norm"),
        layers.GroupNormalization(2, name="group_norm"),
        layers.GRU(4, return_sequences=True, name="gru"),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True, name="lstm"), name="both"),
        inner,
    ):
        x = layer(x)
    x = layers.MultiHeadAttention(2, 2, name="attention")(x, x)
    if library is keras:
        x = layers.Dense(2, name="dense", dtype="bfloat16")(x)
    return randomised(library.Model(inputs, x, name="zoo"))


@functools.cache
def zoo_to_save(library):
    """Return a model that tests share, and so must not change."""
    return zoo(library)


@functools.cache
def _zoo_to_load_into(library):
    return zoo(library)


def zeroed_zoo(library):
    model = _zoo_to_load_into(library)
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    return model


def save(model, path):
    if path.suffix == ".keras":
        model.save(path)
    elif path.suffix == ".json":
        model.save_weights(path, max_shard_size=4e-7)
    else:
        model.save_weights(path)
    return path


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.weights.json"])
def test_keras_3_files(name, tmp_path):
    model = zoo_to_save(keras)
    live = weightsvc.save(model, "live")
    version = weightsvc.save(weightsvc.open(save(model, tmp_path / name)), "pushed")
    uncertain = {} if name == "m.keras" else {"uncentred": "gamma", "unscaled": "beta", "layer_norm": "beta"}
    assert set(version) - set(live) == {f"{layer}/0" for layer in uncertain}
    assert set(live) - set(version) == {f"{layer}/{leaf}" for layer, leaf in uncertain.items()}

    restored = zeroed_zoo(keras)
    weightsvc.restore(restored, version)
    assert_weights(restored, model.get_weights())
    (tmp_path / "out").mkdir()
    version.export(tmp_path / "out" / name)
    loaded = zeroed_zoo(keras)
    loaded.load_weights(tmp_path / "out" / name)
    assert_weights(loaded, model.get_weights())


def test_a_keras_archive_keeps_its_config_and_vocabulary_even_if_zipped_again(tmp_path):
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
    model = keras.Sequential(
        [keras.Input((), dtype="string"), lookup, keras.layers.Embedding(3, 2, name="e")]
    )
    with zipfile.ZipFile(save(model, tmp_path / "m.keras")) as archive:
        archive.extractall(tmp_path / "unpacked")
    version = weightsvc.save(
        weightsvc.open(shutil.make_archive(tmp_path / "again", "zip", tmp_path / "unpacked")), "net"
    )
    assert list(version) == ["e/embeddings"]
    version.export(tmp_path / "out.keras")
    words = keras.ops.convert_to_tensor(["b", "?"])
    np.testing.assert_array_equal(keras.models.load_model(tmp_path / "out.keras")(words), model(words))


def test_files_without_names_take_them_from_the_config_or_the_paths(tmp_path):
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(2, name="a"), keras.layers.Dense(2, name="b")]
    )
    with zipfile.ZipFile(save(model, tmp_path / "m.keras")) as archive:
        archive.extractall(tmp_path / "old")
    with h5py.File(tmp_path / "old/model.weights.h5", "r+") as file:
        file.visititems(lambda _, item: item.attrs.clear())
    assert list(weightsvc.open(tmp_path / "old/model.weights.h5"))[::2] == ["dense/kernel", "dense_1/kernel"]
    assert list(weightsvc.open(tmp_path / "old"))[::2] == ["a/kernel", "b/kernel"]
    assert list(weightsvc.open(shutil.make_archive(tmp_path / "old", "zip", tmp_path / "old")))[::2] == [
        "a/kernel",
        "b/kernel",
    ]


def test_unknown_layers_keep_positions_that_restore_resolves(tmp_path):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.BatchNormalization(center=False, scale=False, name="norm")
            self(np.ones((1, 2)))

        def call(self, x):
            return self.dense(x)

    model = randomised(Net())
    path = save(model, tmp_path / "m.weights.h5")
    assert list(weightsvc.open(path)) == ["norm/0", "norm/1"]
    weightsvc.restore(restored := Net(), path)
    assert_weights(restored, model.get_weights())


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("whole_model", [False, True])
def test_keras_2_files(whole_model, tmp_path):
    model = zoo_to_save(tf_keras)
    if whole_model:
        model.save(str(tmp_path / "m.h5"))
    else:
        model.save_weights(str(tmp_path / "m.h5"))
    version = weightsvc.save(weightsvc.open(tmp_path / "m.h5"), "net")
    assert {"embed/embeddings", "unscaled/beta", "inner/dense/kernel", "attention/query/bias"} < set(version)
    version.export(path := str(tmp_path / "out.h5"))
    with pytest.raises(weightsvc.FormatError, match="Keras could not load"):
        version.export(tmp_path / "out.weights.h5")
    loaded = tf_keras.models.load_model(path) if whole_model else zeroed_zoo(tf_keras)
    loaded.load_weights(path)
    assert_weights(loaded, model.get_weights())


def test_keras_formats_are_refused_for_what_did_not_come_from_keras(tmp_path):
    for name in ("m.weights.h5", "m.keras", "m.weights.json"):
        with pytest.raises(weightsvc.FormatError, match="Keras could not load"):
            weightsvc.save({"w": 1}, "net").export(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_a_keras_shard_stands_for_all(tmp_path):
    model = keras.Sequential([keras.Input((20,)), *(keras.layers.Dense(20) for _ in range(3))])
    model.save_weights(index := tmp_path / "m.weights.json", max_shard_size=2000 / 2**30)
    first, *others = sorted(tmp_path.glob("*.h5"))
    assert len(others) == 2
    for shard in (first, *others):
        assert len(weightsvc.open(shard)) == 6
    index.unlink()
    for shard in (first, *others):
        with pytest.raises(weightsvc.NotFoundError, match=r"no m\.weights\.json.*rename this one"):
            weightsvc.open(shard)
    assert len(weightsvc.open(first.rename(tmp_path / "first.weights.h5"))) == 2
    # Whole files may be numbered in the same way.
    for epoch in (0, 1):
        model.save_weights(tmp_path / f"e_{epoch:05}.weights.h5")
    for whole in tmp_path.glob("e_*"):
        assert len(weightsvc.open(whole)) == 6


def with_vocabulary(*words):
    layers = [keras.layers.TextVectorization(name="words"), keras.layers.Embedding(4, 2, "ones", name="e")]
    layers[0].adapt(list(words))
    return keras.Sequential([keras.Input((), dtype="string"), *layers])


def test_a_vocabulary_counts_in_a_diff_and_is_not_dropped_unnoticed(tmp_path):
    first, second = (weightsvc.save(with_vocabulary(*words), "net") for words in ("ab", "cd"))
    assert {name.rpartition("/")[2] for name in weightsvc.diff(first, second).changed} == {"vocabulary.txt"}
    first.export(tmp_path / "m.keras")
    assert repr(weightsvc.diff(first, tmp_path / "m.keras")).endswith("0 changed, 1 unchanged>")
    with pytest.raises(weightsvc.FormatError, match=r"vocabularies.*partial=True"):
        first.export(tmp_path / "m.npz")
    assert not (tmp_path / "m.npz").exists()
    first.export(tmp_path / "m.npz", partial=True)


def test_a_folder_gets_the_vocabulary_as_keras_lays_it_out(tmp_path):
    weightsvc.save(with_vocabulary("a", "b"), "net").export(f"{tmp_path}/out/")
    assert sorted(keras.saving.load_model(tmp_path / "out").layers[0].get_vocabulary()[-2:]) == ["a", "b"]
    assert not weightsvc.diff("net:1", tmp_path / "out").changed


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_scope_or_a_file_does_not_drop_a_vocabulary_unnoticed(library, tmp_path):
    words, table = library.layers.StringLookup(name="words"), library.layers.Embedding(4, 2, name="table")
    words.adapt(["cat"])
    text, head = library.Sequential([words, table], name="text"), library.layers.Dense(1, name="head")
    version = weightsvc.save(library.Sequential([library.Input((1,), dtype="string"), text, head]), "net")
    with pytest.raises(weightsvc.FormatError, match=r"vocabularies.*partial=True"):
        version.export(tmp_path / "m.h5")
    with pytest.raises(weightsvc.FormatError, match=r"vocabularies.*partial=True"):
        weightsvc.save(version.scope("text"), "text")
    with pytest.raises(weightsvc.FormatError, match=r"vocabularies.*partial=True"):
        weightsvc.save(version.scope("text"), "text", files={"README.md": b""})
    recipe = weightsvc.Recipe([{"to": "new/**", "from": "**"}])
    for result in (recipe.apply(version), recipe.apply(recipe.apply(version.scope("text")))):
        with pytest.raises(weightsvc.FormatError, match=r"recipe carries no vocabularies.*partial=True"):
            weightsvc.save(result, "text")
        assert list(weightsvc.save(result, "text", partial=True)) == list(result)
    assert list(weightsvc.save(version.scope("text"), "text", partial=True)) == ["table/embeddings"]
    assert len(weightsvc.save(version.scope("head"), "head")) == 2
    version.export(f"{tmp_path}/out/")
    assert any(b"cat" in path.read_bytes() for path in tmp_path.glob("out/assets/**/*.*"))


def test_the_folder_of_a_tf_keras_model_is_pushed_again_with_its_vocabulary(tmp_path):
    def model():
        layers = [tf_keras.layers.StringLookup(name="words"), tf_keras.layers.Embedding(4, 2, name="table")]
        return tf_keras.Sequential([tf_keras.Input((1,), dtype="string"), *layers])

    trained, fresh = model(), model()
    trained.layers[0].adapt(["cat", "dog", "dog"])
    weightsvc.save(trained, "net").export(f"{tmp_path}/out/")
    again = weightsvc.save(weightsvc.open(tmp_path / "out"), "again")
    weightsvc.restore(fresh, again)
    words = np.array([["cat"], ["dog"]])
    assert np.array_equal(fresh(words), trained(words))
    with pytest.raises(weightsvc.FormatError, match="vocabularies"):
        again.export(tmp_path / "m.npz")


def test_run_replaces_neither_its_input_nor_its_model(tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(model := tmp_path / "m.keras")
    np.savez(inputs := tmp_path / "x.npz", np.ones((1, 2), "float32"))
    (tmp_path / "link.npz").symlink_to(model)
    for output in (inputs, tmp_path / "link.npz"):
        assert "a file of the source" in run_cli("run", model, inputs, "-o", output, status=1).stderr


def test_an_unzipped_model_keeps_its_config_and_vocabulary(tmp_path):
    with_vocabulary("a", "b").save(directory := tmp_path / "unzipped", zipped=False)
    weightsvc.open(directory).export(tmp_path / "m.keras")
    assert keras.models.load_model(tmp_path / "m.keras").layers[0].get_vocabulary()[2:] == ["b", "a"]
    (directory / "assets/elsewhere").symlink_to(tmp_path / "m.keras")
    with pytest.raises(weightsvc.FormatError, match="links out of its directory"):
        weightsvc.open(directory)
