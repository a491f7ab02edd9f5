"""A mask that is lost before a graph layer is refused, and nothing else is."""

import keras
import numpy as np
import pytest
from keras import layers

import weightsvc
from weightsvc import MismatchError
from weightsvc._gnn.layers import masks
from weightsvc.layers import DistanceWeightedMessagePassing, EdgeConv, GravNet

pytestmark = [
    pytest.mark.filterwarnings("ignore:Layer .* does not support masking"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]

POINTS = np.random.default_rng(0).random((1, 5, 4), "f4")
PADDED = np.pad(POINTS, [(0, 0), (0, 3), (0, 0)])


class Block(layers.Layer):
    """It does not declare that it supports masking, but its Dense hands a mask on."""

    def build(self, shape):
        self.dense = layers.Dense(4)
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


class Doubling(layers.Layer):
    def call(self, x):
        return x * 2


def nested(*inner):
    return keras.Sequential([keras.Input((None, 4)), *inner], name="inner")


LOSSES = {
    "product": (lambda raw, x: x * 1.0, "Multiply"),
    "columns": (lambda raw, x: x[..., :2], "GetItem"),
    "points": (lambda raw, x: x[:, :6], "GetItem"),
    "stacked columns": (lambda raw, x: keras.ops.stack([x[..., 0], x[..., 1]], -1), "GetItem"),
    "further up": (lambda raw, x: layers.BatchNormalization()(layers.Dense(4)(keras.ops.tanh(x))), "Tanh"),
    "own layer": (lambda raw, x: Doubling()(x), "Doubling"),
    "lambda": (lambda raw, x: layers.Lambda(lambda x: x * 2)(x), "Lambda"),
    "sum": (lambda raw, x: layers.Add()([x, raw]), "Add"),
    "concatenation": (lambda raw, x: layers.Dense(4)(layers.Concatenate()([x, raw])), "Concatenate"),
    "after a graph layer": (lambda raw, x: EdgeConv(2, 4)(raw, coords=x) + 1, "Add"),
    "in a model": (lambda raw, x: nested(Doubling())(x), "Sequential"),
    "in the model that made it": (lambda raw, x: nested(layers.Masking(), Doubling())(raw), "Doubling"),
    "after a model": (lambda raw, x: nested(layers.Masking(), layers.Dense(4))(raw) * 1.0, "Multiply"),
}


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize(("lose", "culprit"), LOSSES.values(), ids=LOSSES)
def test_a_lost_mask_is_refused_unless_one_is_passed(lose, culprit, size):
    raw = keras.Input((size, 4))
    x = lose(raw, layers.Masking()(raw))
    with pytest.raises(MismatchError, match=rf"mask is lost at '\w+' \({culprit}\).*mask=mask"):
        GravNet(3, 2, 4, 4)(x)
    GravNet(3, 2, 4, 4)(x, mask=keras.Input(x.shape[1:2], dtype="bool"))


def test_every_layer_and_layout_is_watched():
    x, rows = (layers.Masking()(keras.Input(shape)) * 1.0 for shape in ((None, 4), (4,)))
    graph = [keras.Input((None, 3), dtype="int32"), keras.Input((None, 3))]
    for call in (
        lambda: EdgeConv(3, 4)(x),
        lambda: EdgeConv(3, 4)(keras.Input((None, 4)), coords=x),
        lambda: DistanceWeightedMessagePassing(2)([x, *graph]),
        lambda: GravNet(3, 2, 4, 4)([rows, keras.Input((), dtype="int32")]),
        lambda: keras.Sequential([keras.Input((None, 4)), layers.Masking(), Doubling(), EdgeConv(3, 4)]),
    ):
        with pytest.raises(MismatchError, match="mask is lost at"):
            call()


def with_passed_mask(raw, x):
    mask = keras.ops.any(keras.ops.not_equal(raw, 0), axis=-1)
    return layers.BatchNormalization()(x * 1.0, mask=mask)


def with_mask_passed_to_a_model(raw, x):
    inner = keras.Input((None, 4))
    model = keras.Model(inner, layers.Add()([layers.Masking()(inner), inner]))
    return model(raw, mask=keras.ops.any(keras.ops.not_equal(raw, 0), axis=-1))


KEEPS = {
    "dense": lambda raw, x: layers.Dense(4)(x),
    "block": lambda raw, x: Block()(x),
    "model": lambda raw, x: nested(layers.Dense(4))(x),
    "masked again in a model": lambda raw, x: nested(layers.Masking(), Doubling(), layers.Masking())(raw),
    "masked again": lambda raw, x: layers.Masking()(x * 1.0),
    "passed further up": with_passed_mask,
    "passed to a model": with_mask_passed_to_a_model,
    "sum": lambda raw, x: layers.Add()([x, Block()(x)]),
    "concatenation": lambda raw, x: layers.Concatenate()([x, layers.Dense(2)(x)]),
    "masked coordinates": lambda raw, x: EdgeConv(2, 4)(x * 1.0, coords=x),
    "sliced coordinates": lambda raw, x: EdgeConv(2, 4)(x, coords=x[..., :2]),
}


@pytest.mark.parametrize("keep", KEEPS.values(), ids=KEEPS)
def test_a_mask_that_arrives_is_not_refused(keep):
    raw = keras.Input((None, 4))
    model = keras.Model(raw, GravNet(6, 2, 4, 4)(keep(raw, layers.Masking()(raw))))
    np.testing.assert_allclose(model(PADDED)[:, :5], model(POINTS), atol=1e-5)


SIDE_BRANCHES = {
    "pooling": lambda x, other: other + layers.GlobalAveragePooling1D()(x)[:, None],
    "pooling that keeps the axis": lambda x, other: other + layers.GlobalAveragePooling1D(keepdims=True)(x),
    "a sum": lambda x, other: other + keras.ops.sum(x, 1)[:, None],
    "the first point": lambda x, other: other + x[:, :1],
    "recurrence": lambda x, other: other + layers.GRU(4)(x)[:, None],
    "attention": lambda x, other: layers.MultiHeadAttention(1, 2)(other, x),
}


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("branch", SIDE_BRANCHES.values(), ids=SIDE_BRANCHES)
def test_the_mask_of_other_points_does_not_matter(branch, size):
    GravNet(3, 2, 4, 4)(branch(layers.Masking()(keras.Input((size, 4))), keras.Input((size, 4))))


def test_a_deep_model_needs_no_deep_recursion():
    x = layers.Masking()(keras.Input((None, 4)))
    for _ in range(1100):
        x = keras.ops.tanh(x)
    with pytest.raises(MismatchError, match="mask is lost"):
        GravNet(3, 2, 4, 4)(x)


def test_a_builder_that_is_only_named_like_a_loader_is_checked():
    def from_config():
        return GravNet(3, 2, 4, 4)(layers.Masking()(keras.Input((None, 4))) * 1.0)

    with pytest.raises(MismatchError, match="mask is lost"):
        from_config()


@keras.saving.register_keras_serializable("tests")
class BuiltInItsConstructor(keras.Model):
    def __init__(self, *cloned_graph, **keywords):
        raw = keras.Input((None, 4))
        graph = cloned_graph or (raw, EdgeConv(3, 4)(layers.Masking()(raw) * 1.0))
        super().__init__(*graph, **keywords)

    def get_config(self):
        return {"name": self.name}


@pytest.mark.parametrize("kind", ["functional", "subclass"])
def test_a_stored_model_that_loses_its_mask_loads_and_clones(kind, tmp_path, monkeypatch):
    with monkeypatch.context() as before_the_check:
        before_the_check.setattr(masks, "refuse_lost_mask", lambda *_: None)
        raw = keras.Input((None, 4))
        lost = layers.Add()([layers.Masking()(raw), raw])
        model = (
            keras.Model(raw, GravNet(3, 2, 4, 4)(lost)) if kind == "functional" else BuiltInItsConstructor()
        )
    model.save(tmp_path / "model.keras")
    model.save(tmp_path / "model.h5")
    for loaded in (
        keras.models.load_model(tmp_path / "model.keras"),
        keras.models.load_model(tmp_path / "model.h5", {"BuiltInItsConstructor": BuiltInItsConstructor}),
        weightsvc.load_model(weightsvc.save(model, "net")),
    ):
        clone = keras.models.clone_model(loaded)
        clone.set_weights(loaded.get_weights())
        for again in (loaded, clone):
            np.testing.assert_array_equal(again(PADDED), model(PADDED))
    with pytest.raises(MismatchError, match="mask is lost"):
        loaded.layers[-1](lost)
