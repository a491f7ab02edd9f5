"""The initializer gives what `restore` gives, or refuses where one variable at a time cannot tell."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.keras.styles import functional, sequential, subclassed
from tests.frameworks.models import assert_weights, dense_values, randomised
from tests.values import counting
from weightsvc import MismatchError, restore_initializer

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5"),
    pytest.mark.filterwarnings("ignore:.*unbuilt state"),
]
LIBRARIES = [keras, pytest.param(tf_keras, marks=pytest.mark.slow)]


def starting_from(source, *weights, **options):
    """Return the arguments that make a layer's weights start from the source. None gives no arguments."""
    if source is None:
        return {}
    initializer = restore_initializer(source, **options)
    return {f"{weight}_initializer": initializer for weight in weights or ("kernel", "bias")}


def dense(library, name, source, **options):
    return library.layers.Dense(3, name=name, **starting_from(source, **options))


def assert_like_restore(build, source):
    """`build` takes the source to start from, or None."""
    restored = build(None)
    weightsvc.restore(restored, source)
    assert_weights(build(source), restored.get_weights())


def old_h5(path, layer, shapes, **attributes):
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=[layer.encode()], **attributes)
        file.create_group(layer).attrs["weight_names"] = [name.encode() for name in shapes]
        for name, shape in shapes.items():
            file[f"{layer}/{name}"] = counting(*shape)
    return str(path)


def mixed(library, source):
    layers, recurrent = library.layers, starting_from(source, "kernel", "recurrent", "bias")
    inputs = library.Input((4, 3))
    x = layers.DepthwiseConv1D(2, name="depthwise", **starting_from(source, "depthwise", "bias"))(inputs)
    x = layers.MultiHeadAttention(2, 2, name="attention", **starting_from(source))(x, x)
    x = layers.LSTM(3, name="lstm", return_sequences=True, unit_forget_bias=False, **recurrent)(x)
    x = layers.Bidirectional(layers.GRU(2, name="gru", **recurrent), name="both")(x)
    return library.Model(inputs, dense(library, "head", source)(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "reader", "file"),
    [
        *((keras, keras, file) for file in (None, "m.keras", "m.weights.h5", "m.h5")),
        *((tf_keras, tf_keras, file) for file in (None, "m.keras", "m.h5", "checkpoint")),
        *((tf_keras, keras, file) for file in (None, "m.keras", "m.h5")),
    ],
)
def test_every_kind_of_source(writer, reader, file, tmp_path):
    trained, source = randomised(mixed(writer, None)), str(tmp_path / str(file))
    if file is None:
        source = weightsvc.save(trained, "mixed").ref
    elif file in ("m.keras", "m.h5"):
        trained.save(source)
    else:
        trained.save_weights(source)
    assert_like_restore(lambda source: mixed(reader, source), source)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_the_weights_of_cudnn_are_converted(library, kind, gates, tmp_path):
    width = 2 * gates
    shapes = {"rnn/kernel:0": (3, width), "rnn/recurrent_kernel:0": (2, width), "rnn/bias:0": (2 * width,)}
    path = old_h5(tmp_path / "old.h5", "rnn", shapes, backend="tensorflow", keras_version="2.1.5")

    def build(source):
        options = starting_from(source, "kernel", "recurrent", "bias")
        if kind == "LSTM":
            options["unit_forget_bias"] = False
        layer = getattr(library.layers, kind)(2, name="rnn", **options)
        return library.Sequential([library.Input((5, 3)), layer])

    assert_like_restore(build, path)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "options", [{}, {"scope": "conv", "var_name": "kernel"}, {"resize": "overlap", "fill": "zeros"}]
)
@pytest.mark.parametrize("is_put_off", [False, True])
def test_the_kernels_of_theano_are_mirrored_back(library, options, is_put_off, tmp_path):
    shapes = {"conv/kernel": (3, 2, 4)}
    path = old_h5(tmp_path / "old.h5", "conv", shapes, backend="theano", keras_version="2.1.5")
    layer = library.layers.Conv1D(4, 3, name="conv", **starting_from(path, "kernel", **options))
    # Keras 3 initializes the variables of a subclassed model after their layers have returned.
    (subclassed(library, layer) if is_put_off else layer)(library.Input((5, 2)))
    np.testing.assert_array_equal(layer.kernel, counting(3, 2, 4)[::-1])


def test_keras_1_gives_a_dense_but_no_convolution_that_may_be_mirrored(tmp_path):
    path = old_h5(tmp_path / "dense.h5", "fc", {"fc_W": (3, 3), "fc_b": (3,)})
    assert_like_restore(lambda source: sequential(keras, dense(keras, "fc", source)), path)
    path = old_h5(tmp_path / "conv.h5", "conv", {"conv_W": (3, 2, 4)})
    for options in ({}, {"var_name": "conv_W"}):
        layer = keras.layers.Conv1D(4, 3, name="conv", **starting_from(path, "kernel", **options))
        with pytest.raises(MismatchError, match="mirrored"):
            layer.build((None, 5, 2))
    layer = keras.layers.Conv1D(4, 3, **starting_from(path, "kernel", scope="conv"))
    layer.build((None, 5, 2))
    np.testing.assert_array_equal(layer.kernel, counting(3, 2, 4))


@pytest.fixture(scope="module")
def without_names(tmp_path_factory):
    """A file of tf-keras that only numbers its three Dense layers, and their weights."""
    path = str(tmp_path_factory.mktemp("nameless") / "m.weights.h5")
    model = randomised(sequential(tf_keras, *(dense(tf_keras, name, None) for name in "abc")))
    model.save_weights(path)
    return path, model.get_weights()


def test_a_file_without_names_goes_by_place_where_the_whole_model_is_known(without_names):
    path, weights = without_names
    layers = [dense(keras, name, path) for name in ("dense_1", "other", "dense")]
    assert_weights(sequential(keras, *layers), weights)


@pytest.mark.parametrize("style", [functional, sequential])
def test_a_file_without_names_is_refused_where_the_place_is_in_doubt(style, without_names):
    path, weights = without_names
    with pytest.raises(MismatchError, match=r"holds no names of layers.*`scope`"):
        style(keras, dense(keras, "dense", path), dense(keras, "dense_1", path))
    assert_weights(style(keras, dense(keras, "last", path, scope="dense_2")), weights[4:])


NUMBERED = dense_values("dense", 3, 3, 0) | dense_values("dense_1", 3, 3, 100)
NUMBERED |= dense_values("dense_2", 3, 3, 200)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
@pytest.mark.parametrize("style", [functional, sequential, subclassed])
def test_shifted_numbers_are_refused_and_equal_ones_are_not(library, style):
    def build(*layers):
        model = style(library, *layers)
        model(library.Input((3,)))
        return model

    with pytest.raises(MismatchError, match=r"'dense_1' comes after 1 other Dense .* after 0 in this"):
        build(dense(library, "dense_1", NUMBERED), dense(library, "dense_2", NUMBERED))
    model = build(dense(library, "dense", None), dense(library, "dense_1", NUMBERED))
    assert_weights(model.layers[-1], dense_values("dense_1", 3, 3, 100))
    model = build(dense(library, "dense_1", NUMBERED, scope="dense"))
    assert_weights(model, dense_values("dense", 3, 3, 0))


@pytest.mark.parametrize("style", [sequential, subclassed])
def test_a_whole_model_whose_numbers_are_all_shifted_is_paired_by_order(style):
    def build(source):
        model = style(keras, *(dense(keras, f"dense_{number}", source) for number in (2, 3, 4)))
        model(keras.Input((3,)))
        return model

    assert_like_restore(build, NUMBERED)


def test_a_model_that_may_have_lost_one_layer_and_gained_another_is_not_paired():
    layers = [dense(keras, "dense_1", NUMBERED), dense(keras, "dense_2", NUMBERED)]
    with pytest.raises(MismatchError, match="numbers may be shifted"):
        sequential(keras, *layers, dense(keras, "dense_3", None))


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("style", [functional, sequential])
def test_numbered_layers_that_have_changed_places_are_refused(library, style):
    def build(names, source):
        return style(library, *(dense(library, name, source) for name in names))

    source = weightsvc.save(build(["dense_1", "dense"], None), "ordered").ref
    with pytest.raises(MismatchError, match="lies in another place among its neighbours"):
        build(["dense", "dense_1"], source)
    with pytest.raises(weightsvc.WeightsvcError, match="dense_5"):
        build(["dense_5", "dense_6"], source)


@pytest.mark.slow
def test_the_numbers_of_another_branch_count_but_not_those_of_another_model():
    source = weightsvc.save(NUMBERED, "numbered").ref
    left, right = keras.Input((3,)), keras.Input((3,))
    outputs = [dense(keras, "dense", source)(left), dense(keras, "dense_1", source)(right)]
    first = keras.Model([left, right], outputs)
    with pytest.raises(MismatchError, match="numbers may be shifted"):
        functional(keras, dense(keras, "dense_2", source))
    assert_weights(first, list(NUMBERED.values())[:4])


@pytest.mark.slow
def test_shifted_numbers_are_refused_in_a_tensorflow_checkpoint(tmp_path):
    names = ["dense", "dense_1", "dense_2"]
    trained = randomised(sequential(tf_keras, *(dense(tf_keras, name, None) for name in names)))
    trained.save_weights(path := str(tmp_path / "checkpoint"))
    assert_weights(
        sequential(tf_keras, *(dense(tf_keras, name, path) for name in names)), trained.get_weights()
    )
    with pytest.raises(MismatchError, match="numbers may be shifted"):
        sequential(tf_keras, *(dense(tf_keras, name, path) for name in names[1:]))


NESTED = dense_values("encoder/project", 3, 3, 0) | dense_values("stem", 3, 3, 100)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_new_layer_does_not_take_the_weights_of_a_nested_namesake(library):
    encoder = functional(library, dense(library, "project", NESTED), name="encoder")
    assert_weights(encoder, dense_values("project", 3, 3, 0))
    saved = weightsvc.save(functional(library, encoder), "nested").ref
    for source, before in [(NESTED, encoder), (saved, encoder), (NESTED, dense(library, "stem", NESTED))]:
        with pytest.raises(MismatchError, match=r"no 'project/kernel'. It has 'encoder/project/kernel'"):
            functional(library, before, dense(library, "project", source))
    with pytest.raises(weightsvc.WeightsvcError, match="project/kernel"):
        sequential(library, dense(library, "project", NESTED), name="decoder")


def test_an_automatic_name_is_the_ending_of_a_longer_one_only_if_no_other_layer_fits():
    encoder = dense_values("encoder/dense", 3, 3, 0)
    source = encoder | dense_values("decoder/dense_1", 3, 3, 100)
    with pytest.raises(MismatchError, match="may be another layer of the same name"):
        functional(keras, dense(keras, "dense", source))
    assert_weights(sequential(keras, dense(keras, "dense", source), name="encoder"), encoder)
    source = encoder | dense_values("dense_1", 3, 5, 100)
    assert_weights(functional(keras, dense(keras, "dense", source)), encoder)


@pytest.mark.slow
@pytest.mark.parametrize(("library", "word"), [(keras, "functional"), (tf_keras, "model")])
def test_nested_functional_models_without_any_names(library, word):
    def build(source):
        first = functional(library, dense(library, "dense", source), name=word)
        second = functional(library, dense(library, "dense_1", source), name=f"{word}_1")
        return functional(library, first, second, dense(library, "dense_2", source))

    trained = randomised(build(None))
    assert_weights(build(weightsvc.save(trained, "towers").ref), trained.get_weights())
    with pytest.raises(MismatchError, match="may be another layer of the same name"):
        functional(library, dense(library, "dense_1", weightsvc.save(trained, "again").ref))


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_layers_may_be_called_in_another_order_than_they_were_made(library):
    def build(source, step):
        layers = [dense(library, name, source) for name in ("dense", "dense_1", "dense_2")]
        return functional(library, *layers[::step])

    backwards, forwards = (weightsvc.save(randomised(build(None, step)), "made").ref for step in (-1, 1))
    assert_like_restore(lambda source: build(source, -1), backwards)
    with pytest.raises(MismatchError, match="numbers may be shifted"):
        build(forwards, -1)


@pytest.mark.parametrize(("style", "file"), [(sequential, "m.h5"), (subclassed, "m.weights.h5")])
def test_a_model_without_any_names_starts_from_its_own_file(style, file, tmp_path):
    def build(source):
        model = style(
            keras, dense(keras, "dense", source), dense(keras, "dense_1", source), name="sequential"
        )
        model(keras.Input((3,)))
        return model

    trained, path = randomised(build(None)), str(tmp_path / file)
    (trained.save if file == "m.h5" else trained.save_weights)(path)
    assert_weights(build(path), trained.get_weights())


def test_a_number_that_the_source_lacks_is_explained():
    with pytest.raises(weightsvc.NotFoundError, match=r"a new number in every build. Pass `scope`"):
        functional(keras, dense(keras, "dense_7", NUMBERED))


def test_a_layer_that_changed_its_shape_does_not_fall_back_on_a_namesake():
    with pytest.raises(MismatchError, match="is ambiguous"):
        functional(keras, dense(keras, "project", NESTED | dense_values("project", 3, 5, 0)))


def test_the_layers_beside_a_layer_tell_it_from_a_nested_namesake():
    source = NESTED | dense_values("project", 3, 3, 200)
    model = functional(keras, dense(keras, "stem", source), dense(keras, "project", source))
    assert_weights(model.layers[-1], dense_values("project", 3, 3, 200))


def test_quantised_values_are_given_only_to_a_variable_that_names_them():
    source = {"w": counting(2, 3, dtype="int8"), "w_scale": np.float32(0.5)}

    def variable(dtype, *arguments):
        return tf.Variable(lambda: restore_initializer(source, *arguments)((2, 3), dtype), name="w")

    with pytest.raises(MismatchError, match="no cast applies its scales"):
        variable(tf.float32)
    with pytest.raises(MismatchError, match=r"would drop its scales.*var_name='w'"):
        variable(tf.int8)
    np.testing.assert_array_equal(variable(tf.int8, "w"), source["w"], strict=True)
