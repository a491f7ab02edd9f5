"""`layouts="torch"` for Keras's stock layers."""

import ast
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.crossed import crossed
from tests.frameworks.models import assert_weights
from tests.values import counting
from weightsvc import MismatchError
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of

layers = keras.layers


def model_of(shape, *stack):
    return keras.Sequential([keras.Input(shape), *stack])


def test_the_rules_for_torch():
    model = model_of(
        (9, 9, 2),
        layers.Conv2D(3, (1, 4), name="conv"),
        layers.BatchNormalization(name="norm"),
        layers.DepthwiseConv2D((2, 1), depth_multiplier=2, use_bias=False, name="depthwise"),
        layers.Conv2DTranspose(5, (1, 2), use_bias=False, name="up"),
        layers.GlobalAveragePooling2D(keepdims=True),
        layers.Flatten(),
        layers.Dense(5, use_bias=False, name="fc"),
    )
    leaves = ("weight", "bias", "running_mean", "running_var")
    norm = {f"norm/{leaf}": counting(3, start=10 * number) for number, leaf in enumerate(leaves)}
    shapes = {"conv": (3, 2, 1, 4), "depthwise": (6, 1, 2, 1), "up": (6, 5, 1, 2), "fc": (5, 5)}
    conv, depthwise, up, fc = kernels = [counting(*shape) for shape in shapes.values()]
    stored = {f"{name}/weight": kernel for name, kernel in zip(shapes, kernels, strict=True)}
    stored |= {**norm, "conv/bias": counting(3), "norm/num_batches_tracked": 7}
    weightsvc.restore(model, source_of(stored), layouts="torch")
    depthwise = depthwise.reshape(3, 2, 2, 1).transpose(2, 3, 0, 1)
    assert_weights(
        model,
        [conv.transpose(2, 3, 1, 0), counting(3), *norm.values(), depthwise, up.transpose(2, 3, 1, 0), fc.T],
    )


def test_a_dense_layer_after_a_flatten_needs_its_pattern_and_the_error_gives_it():
    model = model_of(
        (2, 3, 4), layers.Flatten(), layers.Dropout(0.5), layers.Dense(5, use_bias=False, name="fc")
    )
    image, weight = counting(1, 4, 2, 3), counting(5, 24)
    with pytest.raises(MismatchError, match="a Flatten makes uncertain") as raised:
        weightsvc.restore(model, source_of({"fc/weight": weight}), layouts="torch")
    advised = ast.literal_eval(str(raised.value).partition("layouts=")[2].splitlines()[0])
    for layouts in (advised, {"*": "torch", "fc/kernel": ("o (c h w) -> (h w c) o", {"h": 2, "w": 3})}):
        model.set_weights([0 * weight.T])
        weightsvc.restore(model, source_of({"fc/weight": weight}), layouts=layouts)
        np.testing.assert_array_equal(model(image.transpose(0, 2, 3, 1)), image.reshape(1, -1) @ weight.T)


def added(*stack, library=keras):
    model = library.Sequential([library.Input((2, 3, 4))])
    for layer in stack:
        model.add(layer)
    return model


def fc(library=keras):
    return library.layers.Dense(5, use_bias=False, name="fc")


@pytest.mark.parametrize(
    "build",
    [
        lambda: added(layers.Flatten(), fc(), layers.ReLU()),
        lambda: added(layers.Reshape((-1,)), layers.BatchNormalization(), layers.AlphaDropout(0.1), fc()),
        lambda: added(keras.Sequential([layers.ReLU(), layers.Flatten()]), keras.Sequential([fc()])),
        lambda: keras.Model(x := keras.Input((2, 3, 4)), fc()(keras.ops.reshape(x, (-1, 24)) * 2)),
        lambda: added(tf_keras.layers.Flatten(), tf_keras.Sequential([fc(tf_keras)]), library=tf_keras),
    ],
    ids=["add", "reshape", "nested", "ops", "tf_keras"],
)
def test_a_flatten_is_found_however_the_model_was_built(build):
    with pytest.raises(MismatchError, match=r"a Flatten makes uncertain.*'c': 4"):
        restore_fc(build())


@pytest.mark.parametrize(
    "before",
    [
        lambda: [layers.Flatten(), layers.Dense(24)],
        lambda: [layers.Permute((3, 1, 2)), layers.Flatten()],
        lambda: [layers.Conv2D(24, 1), layers.GlobalAveragePooling2D()],
        lambda: [layers.Conv2D(24, (2, 3)), layers.Flatten()],
    ],
)
def test_an_order_that_is_certain_is_not_refused(before):
    assert list(restore_fc(added(*before(), fc())).reordered) == ["fc/kernel"]


def test_no_pattern_is_advised_for_a_map_that_is_joined_with_other_features():
    image, others = keras.Input((2, 2, 4)), keras.Input((8,))
    model = keras.Model([image, others], fc()(layers.Concatenate()([layers.Flatten()(image), others])))
    with pytest.raises(MismatchError, match="reorder the map's part of it yourself"):
        restore_fc(model)


def subclassed(library, between):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = library.layers.Conv2D(3, 1), library.layers.Conv2D(channels, 1)
            self.flatten, self.pool = library.layers.Flatten(), library.layers.GlobalAveragePooling2D()
            self.hidden, self.fc = library.layers.Dense(24), fc(library)

        def call(self, x):
            hidden = self.hidden(tf.zeros((1, 2)))
            return self.fc(between(self, self.second(self.first(x)))) + tf.reduce_sum(hidden)

    channels = 24 if "pool" in between.__name__ else 4
    # Keras warns of the layers that `between` does not call.
    with warnings.catch_warnings(action="ignore"):
        (model := Net())(np.zeros((1, 2, 3, 1), "float32"))
    return model


def by_layer(net, x):
    return net.flatten(x)


def by_reshape(_, x):
    return tf.nn.relu(tf.reshape(x, (-1, 24)))


def after_shrinking(_, x):
    return tf.reshape(tf.nn.max_pool2d(tf.tile(x, (1, 1, 2, 1)), (1, 2), (1, 2), "VALID"), (-1, 24))


def by_eager_code(_, x):
    return tf.constant(np.asarray(x).reshape(-1, 24))


def pooled_by_layer(net, x):
    return tf.nn.relu(net.pool(x))


def pooled_by_mean(_, x):
    return tf.reduce_mean(x, (1, 2))


@pytest.mark.parametrize(
    ("between", "library"), crossed([by_layer, by_reshape, after_shrinking], [keras, tf_keras])
)
def test_a_flatten_is_found_in_a_subclassed_model(between, library):
    with pytest.raises(MismatchError, match=r"a Flatten makes uncertain.*'c': 4"):
        restore_fc(subclassed(library, between))


def test_pooled_vectors_that_a_subclassed_model_joins_are_not_refused():
    class Branches(keras.Model):
        def __init__(self):
            super().__init__()
            self.branches = [layers.Conv1D(12, window) for window in (2, 3)]
            self.pool, self.fc = layers.GlobalMaxPooling1D(), fc()

        def call(self, x):
            return self.fc(keras.ops.concatenate([self.pool(branch(x)) for branch in self.branches], 1))

    (model := Branches())(np.zeros((1, 9, 2), "float32"))
    assert list(restore_fc(model, strict=False).reordered) == ["fc/kernel"]


def test_a_model_that_cannot_be_traced_is_judged_by_its_sizes():
    with pytest.raises(MismatchError, match=r"a Flatten makes uncertain.*'c': 'CHANNELS'"):
        restore_fc(subclassed(keras, by_eager_code))


@pytest.mark.parametrize(
    ("between", "library"), crossed([pooled_by_layer, pooled_by_mean], [keras, tf_keras])
)
def test_a_subclassed_model_that_pools_is_not_refused(between, library):
    assert list(restore_fc(subclassed(library, between), strict=False).reordered) == ["fc/kernel"]


def test_the_advice_covers_a_reshape_into_a_map_and_what_lies_between():
    model = model_of(
        (2,),
        layers.Dense(12, name="up"),
        layers.Reshape((2, 2, 3)),
        layers.Conv2D(4, 1, use_bias=False, name="conv"),
        layers.Flatten(),
        layers.LayerNormalization(center=False, epsilon=1e-5, name="norm"),
        fc(),
    )
    shapes = {"up/weight": (12, 2), "up/bias": (12,), "conv/weight": (4, 3, 1, 1), "norm/weight": (16,)}
    stored = {name: np.cos(counting(*shape)) for name, shape in (shapes | {"fc/weight": (5, 16)}).items()}
    with pytest.raises(MismatchError, match="a Flatten makes uncertain") as raised:
        weightsvc.restore(model, stored, layouts="torch")
    advised = ast.literal_eval(str(raised.value).partition("layouts=")[2].splitlines()[0])
    weightsvc.restore(model, stored, layouts=advised)
    up, bias, conv, scale, last = stored.values()
    flat = (conv[:, :, 0, 0] @ (up @ [1, 2] + bias).reshape(3, 4)).ravel()
    expected = last @ ((flat - flat.mean()) / np.sqrt(flat.var() + 1e-5) * scale)
    np.testing.assert_allclose(model(np.float32([[1, 2]]))[0], expected, atol=1e-4)


def restore_fc(model, **options):
    source = source_of({"weight": counting(5, 24)})
    return weightsvc.restore(
        model, source, lambda name: "weight" if "fc/" in name else None, layouts="torch", **options
    )


def recurrent_values(scope, gates, suffix="_l0", start=0):
    shapes = {
        "weight_ih": (2 * gates, 3),
        "weight_hh": (2 * gates, 2),
        "bias_ih": (2 * gates,),
        "bias_hh": (2 * gates,),
    }
    return {
        f"{scope}/{leaf}{suffix}": counting(*shape, start=start + 100 * n)
        for n, (leaf, shape) in enumerate(shapes.items())
    }


def test_recurrent_layers_from_torch():
    model = model_of((5, 3), layers.Bidirectional(layers.LSTM(2), name="rnn"))
    directions = recurrent_values("rnn", 4), recurrent_values("rnn", 4, "_l0_reverse", 1000)
    assert not weightsvc.restore(model, directions[0] | directions[1], layouts="torch").unused
    assert_weights(model, [w for ih, hh, a, b in map(dict.values, directions) for w in (ih.T, hh.T, a + b)])
    with pytest.raises(MismatchError, match=r"left over.*weight_ih_l1"):
        weightsvc.restore(
            model, directions[0] | directions[1] | recurrent_values("rnn", 4, "_l1"), layouts="torch"
        )

    source, model = recurrent_values("rnn", 3), model_of((5, 3), layers.GRU(2, name="rnn"))
    weightsvc.restore(model, source, layouts="torch")
    ih, hh, *biases = (value[[2, 3, 0, 1, 4, 5]] for value in source.values())
    assert_weights(model, [ih.T, hh.T, np.stack(biases)])
    model = model_of((5, 3), layers.GRU(2, reset_after=False, use_bias=False, name="rnn"))
    with pytest.raises(MismatchError, match="reset_after=True"):
        weightsvc.restore(model, source, layouts="torch", strict=False)


def test_attention_from_torch_is_fused_or_separate():
    model = keras.Model(x := keras.Input((5, 4)), layers.MultiHeadAttention(2, 2, name="attn")(x, x))
    kernels, biases = counting(4, 4, 4), counting(4, 4, start=100)
    expected = [
        w for k, b in zip(kernels[:3], biases, strict=False) for w in (k.T.reshape(4, 2, 2), b.reshape(2, 2))
    ]
    output = {"attn/out_proj/weight": kernels[3], "attn/out_proj/bias": biases[3]}
    fused = {"attn/in_proj_weight": kernels[:3].reshape(12, 4), "attn/in_proj_bias": biases[:3].reshape(12)}
    separate = {f"attn/{name}/weight": kernels[n] for n, name in enumerate(("q_proj", "key", "v_proj"))}
    separate |= {f"attn/{name}/bias": biases[n] for n, name in enumerate(("q_proj", "key", "v_proj"))}
    for projections in (fused, separate):
        model.set_weights([0 * weight for weight in model.get_weights()])
        assert not weightsvc.restore(model, projections | output, layouts="torch").unused
        assert_weights(model, [*expected, kernels[3].T.reshape(2, 2, 4), biases[3]])


def test_pointwise_convolutions_prelu_and_dotted_names():
    block = keras.Sequential(
        [layers.Dense(3, use_bias=False, name="fc"), layers.PReLU(shared_axes=[1, 2], name="act")], name="a"
    )
    source = {"net.a.fc.weight": counting(3, 2, 1, 1), "net.a.act.weight": counting(3)}
    model = model_of((4, 4, 2), block)
    weightsvc.restore(model, source, "net", layouts="torch")
    assert_weights(model, [counting(3, 2).T, counting(1, 1, 3)])
    with pytest.raises(MismatchError, match=r"left over.*'net\.a\.fc\.bias'"):
        weightsvc.restore(model, source | {"net.a.fc.bias": counting(3)}, "net", layouts="torch")


def test_a_square_kernel_is_refused_where_others_are_not_transposed():
    model = model_of((2,), layers.Dense(2, use_bias=False, name="proj"))
    source = {"proj/weight": counting(2, 2), "fc/weight": counting(2, 6), "fc/bias": counting(6)}
    with pytest.raises(MismatchError, match=r"'fc/weight' fits only untransposed.*find_recipe"):
        weightsvc.restore(model, source, layouts="torch")
    weightsvc.restore(model, source, layouts={"*": "torch", "proj/kernel": "i o -> i o"})
    assert_weights(model, [counting(2, 2)])


def test_one_slope_of_a_prelu_serves_every_element():
    model = model_of((2, 3), layers.PReLU(name="act"))
    weightsvc.restore(model, {"act.weight": np.float32([0.25])}, layouts="torch")
    assert_weights(model, [np.full((2, 3), 0.25, "float32")])


def test_a_users_class_is_not_taken_for_the_stock_one_of_its_name():
    class Dense(keras.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(2, 2), name="kernel")

        def call(self, x):
            return x @ keras.ops.transpose(self.kernel)

    with pytest.raises(MismatchError, match=r"missing +fc/kernel"):
        weightsvc.restore(model_of((2,), Dense(name="fc")), {"fc.weight": counting(2, 2)}, layouts="torch")


def test_half_precision_biases_are_added_in_the_models_precision():
    model = model_of((5, 3), layers.LSTM(2, name="rnn"))
    source = {name: value.astype("float16") for name, value in recurrent_values("rnn", 4).items()}
    source["rnn/bias_ih_l0"], source["rnn/bias_hh_l0"] = np.full(8, 2048, "float16"), np.ones(8, "float16")
    weightsvc.restore(model, source, layouts="torch", cast=True)
    assert model.get_weights()[-1].tolist() == [2049] * 8
