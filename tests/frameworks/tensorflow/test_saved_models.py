"""Newer weights for a SavedModel: restored into one that is loaded, and pulled beside its graph."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from weightsvc import FormatError, MismatchError

INPUTS = np.array([[1.0, -2.0], [0.5, 3.0]], np.float32)


class Net(tf.Module):
    def __init__(self, start=0.0):
        self.blocks = [tf.Variable([start + 1, start + 2]), tf.Variable([start + 3, start + 4])]
        self.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
        self.table.insert(["shift"], [start])

    @tf.function(input_signature=[tf.TensorSpec([None, 2])], autograph=False)
    def __call__(self, x):
        return x * self.blocks[0] + self.blocks[1] + self.table.lookup(tf.constant("shift"))


def layered(library, names=("first", "second")):
    dense = [library.layers.Dense(2, name=name) for name in names]
    return library.Sequential([library.Input((2,)), *dense, library.layers.Dropout(0.5)])


def compiled():
    model = layered(tf_keras)
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(INPUTS, INPUTS)
    return model


def export(model, path):
    if isinstance(model, keras.Model):
        model.export(str(path), verbose=False)
    elif isinstance(model, tf_keras.Model):
        model.save(path)
    else:
        tf.saved_model.save(model, path)
    return str(path)


def served(loaded, inputs=INPUTS):
    [output] = loaded.signatures["serving_default"](tf.constant(inputs)).values()
    return output.numpy()


def served_as_graph(path):
    """Return what TensorFlow Serving would, which restores by the graph's own ops and keys."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def["serving_default"]
        [given], [output] = signature.inputs.values(), signature.outputs.values()
        return session.run(output.name, {given.name: INPUTS})


def with_graph_of(saved, what):
    return weightsvc.save(what, "net", files=dict(weightsvc.open(saved).files))


MODELS = {"module": lambda: Net(np.random.rand()), "keras": lambda: layered(keras), "tf-keras": compiled}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "kind", ["module", *(pytest.param(kind, marks=SLOW) for kind in ("keras", "tf-keras"))]
)
def test_a_loaded_model_computes_with_newer_weights(kind, tmp_path):
    loaded = tf.saved_model.load(export(MODELS[kind](), tmp_path / "old"))
    sources = [
        lambda model: weightsvc.save(model, "net"),
        lambda model: export(model, tmp_path / "new"),
        lambda model: tf.train.Checkpoint(model).save(str(tmp_path / "run")),
    ]
    for source_of in sources:
        weightsvc.restore(loaded, source_of(model := MODELS[kind]()))
        np.testing.assert_allclose(served(loaded), model(INPUTS), rtol=1e-5)
    weightsvc.restore(
        loaded, weightsvc.save(tf.train.Checkpoint(net=(model := MODELS[kind]())), "net"), "net"
    )
    np.testing.assert_allclose(served(loaded), model(INPUTS), rtol=1e-5)


@pytest.mark.parametrize("kind", ["module", pytest.param("keras", marks=SLOW)])
def test_newer_weights_are_pulled_as_a_saved_model(kind, tmp_path):
    saved, model = export(MODELS[kind](), tmp_path / "old"), MODELS[kind]()
    with_graph_of(saved, model).export(f"{tmp_path}/out/")
    np.testing.assert_allclose(served(tf.saved_model.load(tmp_path / "out")), model(INPUTS), rtol=1e-5)
    np.testing.assert_allclose(served_as_graph(f"{tmp_path}/out"), model(INPUTS), rtol=1e-5)


@SLOW
@pytest.mark.parametrize("kind", MODELS)
def test_a_saved_model_is_pulled_as_it_was_pushed(kind, tmp_path):
    saved = export(model := MODELS[kind](), tmp_path / "old")
    weightsvc.save(weightsvc.open(saved), "net").export(f"{tmp_path}/out/")
    np.testing.assert_allclose(served(tf.saved_model.load(tmp_path / "out")), model(INPUTS), rtol=1e-5)


@SLOW
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_layers_go_by_their_names_and_numbered_ones_by_their_place(library, tmp_path):
    loaded = tf.saved_model.load(export(layered(library), tmp_path / "old"))
    swapped = layered(library, ("second", "first"))
    weightsvc.restore(loaded, export(swapped, tmp_path / "swapped"))
    np.testing.assert_allclose(served(loaded), swapped.layers[0](swapped.layers[1](INPUTS)), rtol=1e-5)

    loaded = tf.saved_model.load(export(layered(library, ("dense", "dense_1")), tmp_path / "numbered"))
    rebuilt = layered(library, ("dense_1", "dense_2"))
    with pytest.raises(MismatchError, match="scope="):
        weightsvc.restore(loaded, weightsvc.save(rebuilt, "net"))
    with pytest.raises(MismatchError, match="missing"):
        weightsvc.restore(
            loaded, export(layered(library, ("dense", "dense_1", "dense_2")), tmp_path / "longer")
        )
    weightsvc.restore(loaded, export(rebuilt, tmp_path / "rebuilt"))
    np.testing.assert_allclose(served(loaded), rebuilt(INPUTS), rtol=1e-5)


@SLOW
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_model_with_a_weight_of_its_own_takes_newer_weights(library, tmp_path):
    class Shifted(library.Model):
        def __init__(self):
            super().__init__(name="shifted")
            self.head = library.layers.Dense(2, name="head")

        def build(self, shape):
            self.shift = self.add_weight(name="shift", shape=(2,), initializer="random_normal")

        def call(self, x):
            return self.head(x) + self.shift

    old, new = Shifted(), Shifted()
    old(INPUTS)
    expected = new(INPUTS)
    loaded = tf.saved_model.load(saved := export(old, tmp_path / "old"))
    weightsvc.restore(loaded, weightsvc.save(new, "net"))
    np.testing.assert_allclose(served(loaded), expected, rtol=1e-5)
    with_graph_of(saved, new).export(f"{tmp_path}/out/")
    np.testing.assert_allclose(served(tf.saved_model.load(tmp_path / "out")), expected, rtol=1e-5)


def normalising(library, data):
    normalization = library.layers.Normalization(name="norm")
    model = library.Sequential([library.Input((2,)), normalization, library.layers.Dense(2, name="head")])
    normalization.adapt(data)
    return model, INPUTS


def embedding(library, data):
    tokens = [str(number) for number in data.flat]
    layers = [library.layers.StringLookup(name="words"), library.layers.Embedding(5, 2, name="rows")]
    layers[0].adapt(tokens)
    return library.Sequential([library.Input((1,), dtype="string"), *layers]), tf.constant([["1.0"], ["3.0"]])


@SLOW
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("build", [normalising, embedding])
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_what_the_graph_holds_as_constants_must_be_the_same(library, build, tmp_path):
    (old, inputs), (same, _), (other, _) = (build(library, data) for data in (INPUTS, INPUTS, INPUTS * 3))
    loaded = tf.saved_model.load(saved := export(old, tmp_path / "old"))
    for source in (weightsvc.save(other, "net"), export(other, tmp_path / "other")):
        with pytest.raises(MismatchError, match=r"constant.*load a new SavedModel"):
            weightsvc.restore(loaded, source)
    np.testing.assert_allclose(served(loaded, inputs), old(inputs), rtol=1e-5)
    for source in (weightsvc.save(same, "net"), export(same, tmp_path / "same")):
        weightsvc.restore(loaded, source)
        np.testing.assert_allclose(served(loaded, inputs), same(inputs), rtol=1e-5)
    with pytest.raises(FormatError, match="as a SavedModel"):
        with_graph_of(saved, other).export(f"{tmp_path}/out/")
    weightsvc.open(saved).export(f"{tmp_path}/out/")
    np.testing.assert_allclose(served(tf.saved_model.load(tmp_path / "out"), inputs), old(inputs), rtol=1e-5)


@SLOW
def test_a_vocabulary_in_a_file_must_be_the_same(tmp_path):
    def saved_with(name, words, start):
        (tmp_path / f"{name}.txt").write_text(words)
        module = Net(start)
        lines = tf.lookup.TextFileInitializer(f"{tmp_path}/{name}.txt", tf.string, -2, tf.int64, -1)
        module.words = tf.lookup.StaticHashTable(lines, -1)
        return export(module, tmp_path / name)

    loaded = tf.saved_model.load(saved_with("old", "a\nb", 0.0))
    with pytest.raises(MismatchError, match=r"words +its vocabulary is a constant"):
        weightsvc.restore(loaded, other := saved_with("other", "b\na", 1.0))
    weightsvc.restore(loaded, other, {"": "", "words": None})
    weightsvc.restore(loaded, saved_with("same", "a\nb", 2.0))
    np.testing.assert_array_equal(served(loaded), Net(2.0)(INPUTS))


@SLOW
def test_weights_that_do_not_fit_the_graph_are_not_pulled(tmp_path):
    saved = export(Net(), tmp_path / "old")
    lacking, wider, larger = Net(), Net(), Net(5.0)
    del lacking.table
    wider.blocks, larger.head = [wider.blocks[0], tf.Variable([1.0, 2.0, 3.0])], tf.Variable(1.0)
    for model, fault in (
        (lacking, "no values for the graph's 'table"),
        (wider, r"'blocks/1' is float32 \(3,\), but the graph needs float32 \(2,\)"),
        (larger, r"'head' \(the SavedModel's graph has no place for it.*partial=True"),
    ):
        with pytest.raises(FormatError, match=fault):
            with_graph_of(saved, model).export(f"{tmp_path}/out/")
    with pytest.raises(weightsvc.CorruptionError, match="holds no graph"):
        weightsvc.save(Net(), "net", files={"saved_model.pb": b"text"}).export(f"{tmp_path}/out/")
    assert not (tmp_path / "out").exists()
    with_graph_of(saved, larger).export(f"{tmp_path}/out/", partial=True)
    np.testing.assert_allclose(served(tf.saved_model.load(tmp_path / "out")), larger(INPUTS))


def of_tensorflow_1(path, make_weight):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        given = tf.compat.v1.placeholder(tf.float32, [None, 2])
        output = given * make_weight([1.0, 2.0], name="layer/w")
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.saved_model.simple_save(session, str(path), {"x": given}, {"y": output})
    return str(path)


@SLOW
def test_a_saved_model_of_tensorflow_1_takes_newer_weights_unless_it_is_frozen(tmp_path):
    newer = {"layer/w": np.array([3, 4], np.float32)}
    saved = of_tensorflow_1(tmp_path / "old", tf.Variable)
    weightsvc.restore(loaded := tf.saved_model.load(saved), newer)
    np.testing.assert_array_equal(served(loaded), INPUTS * [3, 4])
    with_graph_of(saved, newer).export(f"{tmp_path}/out/")
    np.testing.assert_array_equal(served_as_graph(f"{tmp_path}/out"), INPUTS * [3, 4])

    frozen = of_tensorflow_1(tmp_path / "frozen", tf.constant)
    with pytest.raises(FormatError, match="frozen, and does not hold these values of 'layer/w'"):
        with_graph_of(frozen, newer).export(f"{tmp_path}/stale/")
    weightsvc.save(weightsvc.open(frozen), "net").export(f"{tmp_path}/same/")
    np.testing.assert_array_equal(served_as_graph(f"{tmp_path}/same"), INPUTS * [1, 2])
