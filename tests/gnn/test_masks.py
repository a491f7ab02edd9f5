"""Masks in each layout of a batch: they are honoured, passed on, and refused if their shape is wrong."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from weightsvc import MismatchError, ops
from weightsvc.layers import DistanceWeightedMessagePassing, EdgeConv, GravNet

X, SPLITS = np.random.default_rng(0).normal(size=(24, 4)).astype("f4") / 3, np.array([0, 8, 16, 24])
KEPT = np.arange(24) % 4 != 1
KEPT_SPLITS = np.array([0, 6, 12, 18])
# What masked points hold must make no difference.
SPOILT = np.where(KEPT[:, None], X, np.nan)
LAYERS = {
    "GravNet": lambda **more: GravNet(3, 2, 5, 4, **more),
    "EdgeConv": lambda **more: EdgeConv(3, 5, **more),
}
FORMS = ["concatenated", "padded", "ragged"]

each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def laid_out(rows, form):
    if form == "ragged":
        return tf.RaggedTensor.from_row_splits(rows, SPLITS)
    return tf.constant(rows.reshape(3, 8, *rows.shape[1:]) if form == "padded" else rows)


def inputs_of(rows, form):
    return [tf.constant(rows), tf.constant(SPLITS)] if form == "concatenated" else laid_out(rows, form)


def rows_of(result):
    values = np.asarray(getattr(result, "flat_values", result))
    return values.reshape(24, -1)


def assert_masked(result, expected):
    np.testing.assert_allclose(rows_of(result)[KEPT], expected, atol=1e-5)
    assert not rows_of(result)[~KEPT].any()
    np.testing.assert_array_equal(rows_of(result._keras_mask)[:, 0], KEPT)


@each_layer
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("training", [False, True])
def test_masked_points_count_as_absent(make, form, training):
    layer = make()
    expected = layer([X[KEPT], KEPT_SPLITS], training=training)
    assert_masked(layer(inputs_of(SPOILT, form), mask=laid_out(KEPT, form), training=training), expected)


@each_layer
@pytest.mark.parametrize(
    "mask", [KEPT[:, None], np.float32(KEPT), KEPT.tolist()], ids=["column", "float", "list"]
)
def test_other_ways_to_write_a_mask(make, mask):
    layer = make()
    assert_masked(layer([SPOILT, SPLITS], mask=mask), layer([X[KEPT], KEPT_SPLITS]))


@each_layer
def test_a_padded_batch_may_have_a_flat_mask(make):
    layer, x = make(), keras.Input((None, 4))
    flat = keras.ops.reshape(keras.ops.any(keras.ops.not_equal(x, 0), -1), [-1])
    model = keras.Model(x, layer(x, mask=flat))
    assert_masked(model(laid_out(X * KEPT[:, None], "padded")), layer([X[KEPT], KEPT_SPLITS]))
    specs = [tf.TensorSpec([None, None, 4]), tf.TensorSpec([None], bool)]
    traced = tf.function(lambda x, mask: layer(x, mask=mask), specs, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="mask must have an entry for each point"):
        traced(laid_out(X, "padded"), KEPT[:8])


@pytest.mark.parametrize("is_explicit", [False, True])
def test_a_mask_travels_through_a_model_on_row_splits(is_explicit):
    inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
    first = GravNet(3, 2, 5, 4, return_graph=True)
    if is_explicit:
        mask = keras.ops.any(keras.ops.not_equal(inputs[0], 0), -1)
        x, _, indices, distsq = first(inputs, mask=mask)
    else:
        x, _, indices, distsq = first([keras.layers.Masking()(inputs[0]), inputs[1]])
    x = DistanceWeightedMessagePassing(2)([x, indices, distsq])
    model = keras.Model(inputs, EdgeConv(3, 5)([x, inputs[1]]))
    assert_masked(model([X * KEPT[:, None], SPLITS]), model([X[KEPT], KEPT_SPLITS]))


def test_the_graph_has_no_masked_point():
    _, _, indices, _ = GravNet(9, 2, 5, 4, return_graph=True)([X, SPLITS], mask=KEPT)
    assert set(indices.numpy()[KEPT].ravel()) == {-1, *np.flatnonzero(KEPT)}
    assert (indices.numpy()[~KEPT] == -1).all()


@pytest.mark.parametrize("form", FORMS)
def test_a_masked_point_sends_no_message_over_a_graph_that_lists_it(form):
    layer = DistanceWeightedMessagePassing([3, 2])
    indices, distsq = (found.numpy() for found in ops.select_knn(X, 4, SPLITS))
    layer([X, indices, distsq])
    layer.set_weights([np.abs(weight) + 0.1 for weight in layer.get_weights()])
    expected = layer([X, np.where(KEPT[indices], indices, -1), distsq]).numpy()[KEPT]
    given = [SPOILT, indices if form == "concatenated" else indices % 8, distsq]
    assert_masked(layer([laid_out(rows, form) for rows in given], mask=laid_out(KEPT, form)), expected)


@pytest.mark.parametrize("form", ["concatenated", "padded"])
def test_edge_conv_passes_on_a_mask_that_only_the_coordinates_have(form):
    shape = (4,) if form == "concatenated" else (None, 4)
    x, coords, splits = keras.Input(shape), keras.Input(shape), keras.Input((), dtype="int32")
    more = [splits] if form == "concatenated" else []
    first, second = EdgeConv(3, 5), EdgeConv(3, 5)
    hidden = first([x, *more] if more else x, coords=keras.layers.Masking()(coords))
    assert hidden._keras_mask is not None
    model = keras.Model([x, coords, *more], second([hidden, *more] if more else hidden))
    data = [
        laid_out(SPOILT, form),
        laid_out(X * KEPT[:, None], form),
        *([tf.constant(SPLITS)] if more else []),
    ]
    assert_masked(model(data), second([first([X[KEPT], KEPT_SPLITS]), KEPT_SPLITS]))


def test_edge_conv_passes_on_both_of_two_masks():
    padded, masking = X.reshape(3, 8, 4), keras.layers.Masking()
    of_x, of_coords = (np.arange(24).reshape(3, 8, 1) % 8 != hole for hole in (1, 5))
    layer = EdgeConv(3, 5)
    assert_masked(
        layer(masking(padded * of_x), coords=masking(padded * of_coords)), layer([X[KEPT], KEPT_SPLITS])
    )


WRONG = [
    ("padded", KEPT.reshape(8, 3)),
    ("padded", KEPT[:8]),
    ("padded", KEPT[None, :8]),
    ("concatenated", KEPT[:23]),
    ("concatenated", KEPT[:1]),
    ("concatenated", KEPT.reshape(3, 8)),
]


@each_layer
@pytest.mark.parametrize(("form", "mask"), [*WRONG, ("ragged", KEPT.reshape(3, 8))])
def test_a_mask_of_another_shape_is_refused(make, form, mask):
    with pytest.raises(MismatchError, match="mask with one entry for each point"):
        make()(inputs_of(X, form), mask=mask)


def traced_with_unknown_sizes(layer, form, **options):
    """Return a function of x and a mask that knows only their ranks, and the width of x."""
    points = [None, None] if form == "padded" else [None]

    def run(x, mask):
        return layer(x if form == "padded" else [x, tf.constant(SPLITS)], mask=mask)

    specs = [tf.TensorSpec([*points, 4]), tf.TensorSpec(points, tf.bool)]
    return tf.function(run, specs, autograph=False, **options)


@each_layer
@pytest.mark.parametrize(
    ("form", "masks"),
    [("padded", [KEPT.reshape(8, 3), KEPT[None, :8]]), ("concatenated", [KEPT[:23], KEPT[:1]])],
)
def test_it_is_refused_also_if_sizes_are_known_only_at_run_time(make, form, masks):
    traced = traced_with_unknown_sizes(make(), form)
    for mask in masks:
        with pytest.raises(tf.errors.InvalidArgumentError, match="mask must have the leading axes of x"):
            traced(laid_out(X, form), mask)


@pytest.mark.slow
def test_xla_refuses_a_transposed_mask_and_takes_the_right_one():
    layer = GravNet(3, 2, 5, 4, backend="tensorflow")
    expected = layer([X[KEPT], KEPT_SPLITS])
    traced = traced_with_unknown_sizes(layer, "padded", jit_compile=True)
    seen = traced(laid_out(X, "padded"), KEPT.reshape(3, 8))
    np.testing.assert_allclose(rows_of(seen)[KEPT], expected, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError):
        traced(laid_out(X, "padded"), KEPT.reshape(8, 3))


def test_a_transposed_mask_is_refused_as_the_model_is_built():
    with pytest.raises(MismatchError, match="mask with one entry for each point"):
        GravNet(3, 2, 5, 4)(
            keras.Input(batch_shape=(3, 8, 4)), mask=keras.Input(batch_shape=(8, 3), dtype="bool")
        )


@each_layer
def test_a_ragged_mask_must_have_the_same_events(make):
    with pytest.raises(tf.errors.InvalidArgumentError, match="mask must have the row splits of x"):
        make()(laid_out(X, "ragged"), mask=tf.RaggedTensor.from_row_splits(KEPT, [0, 7, 16, 24]))


def test_transposed_coordinates_are_refused_at_run_time():
    layer, spec = EdgeConv(3, 5), tf.TensorSpec([None, None, 4])
    run = tf.function(lambda x, coords: layer(x, coords=coords), [spec, spec], autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="coords must have the leading axes of x"):
        run(X.reshape(3, 8, 4), X.reshape(8, 3, 4))
