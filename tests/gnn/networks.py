"""Small models of our layers, and the same events in each of the three forms that those take."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from weightsvc.layers import DistanceWeightedMessagePassing, EdgeConv, GravNet

SPLITS = np.int32([0, 12, 12, 15, 35])
X = np.random.default_rng(0).normal(size=(35, 4)).astype(np.float32) / 3
RAGGED = tf.RaggedTensor.from_row_splits(X, SPLITS.astype(np.int64))
PADDED = RAGGED.to_tensor().numpy()
KEPT = PADDED.any(axis=2)
DATA = {"concatenated": [X, SPLITS], "padded": PADDED, "ragged": RAGGED}
FORMS = list(DATA)
# For tests that trace a model. The default suite runs them on the padded form, which has a mask.
FORMS_MOSTLY_SLOW = [
    "padded",
    *(pytest.param(form, marks=pytest.mark.slow) for form in ("concatenated", "ragged")),
]


def rows_of(result):
    """Return the rows of the points from a result of any form. Padding must hold zeros."""
    if isinstance(result, tf.RaggedTensor):
        return result.values.numpy()
    result = np.asarray(result)
    if result.ndim == 3:
        assert not result[~KEPT].any()
        return result[KEPT]
    return result


def gravnet_network(form, **options):
    inputs, x = _inputs(form)
    x, _, indices, distsq = GravNet(5, 3, 8, 6, return_graph=True, name="gravnet", **options)(x)
    passing = DistanceWeightedMessagePassing([4, 2], name="passing", **options)
    return keras.Model(inputs, passing([x, indices, distsq]))


def edge_conv_network(form, units=(6, 5), with_coords=False, **options):
    """Return a model of one EdgeConv. Its coordinates, if it has any, are two of the features."""
    keras.utils.set_random_seed(0)
    inputs, x = _inputs(form)
    coords = FirstColumns(autocast=False)(keras.tree.flatten(inputs)[0]) if with_coords else None
    model = keras.Model(inputs, EdgeConv(5, units, name="conv", **options)(x, coords=coords))
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.5, 1, w.shape) if w.ndim == 1 else w for w in model.get_weights()])
    return model


@keras.saving.register_keras_serializable("tests")
class FirstColumns(keras.layers.Layer):
    def call(self, x):
        return x[..., :2]

    def compute_output_spec(self, x):
        return keras.KerasTensor((*x.shape[:-1], 2), ragged=x.ragged)


def _inputs(form):
    """Return the inputs of a model, and what its first graph layer is called on."""
    if form == "concatenated":
        inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
        return inputs, inputs
    inputs = keras.Input((None, 4), ragged=form == "ragged")
    if form == "padded":
        return inputs, keras.layers.Masking()(inputs)
    return inputs, inputs
