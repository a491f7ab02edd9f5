"""Import a binary convolution that was stored as (filter, channel, row, column), and match NumPy exactly."""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import weightsvc


class BinaryConv2D(keras.layers.Layer):
    def __init__(self, filters, size, **kwargs):
        super().__init__(**kwargs)
        self.filters, self.size = filters, size

    def build(self, shape):
        self.kernel = self.add_weight((self.size, self.size, shape[-1], self.filters), name="kernel")

    def call(self, images):
        # tf.sign(0) is 0, and the source's is -1. Padding comes after the sign, so that it adds nothing.
        images, kernel = (tf.where(values > 0, 1.0, -1.0) for values in (images, self.kernel.value))
        return tf.nn.conv2d(images, kernel, strides=1, padding="SAME")


def reference(images, weights):
    """Compute the convolution as the source does, on (image, channel, row, column)."""
    size = weights.shape[-1]
    padded = np.pad(np.where(images > 0, 1, -1), [(0, 0), (0, 0), *[(size // 2, size // 2)] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, np.where(weights > 0, 1, -1)).astype("float32")


# Many exact zeros, and four equal axes: every wrong order has the right shape.
random = np.random.default_rng(0)
weights = random.integers(-1, 2, (3, 3, 3, 3)).astype("float32")
images = random.integers(-1, 2, (2, 3, 9, 7)).astype("float32")
x, expected = (np.moveaxis(array, 1, -1) for array in (images, reference(images, weights)))

model = keras.Sequential([keras.Input(x.shape[1:]), BinaryConv2D(3, 3, name="conv")])
with tempfile.TemporaryDirectory() as location:
    registry = weightsvc.connect(location)
    with registry.save({"conv/kernel": weights}, "binary", probe={"conv": (x, expected)}) as version:
        weightsvc.restore(model, version)
        unordered = weightsvc.verify(model, version)
        assert unordered.first_divergence == "conv"
        print(f"Without a layout the shapes fit, and only verify notices:\n{unordered}\n")

        print(weightsvc.restore(model, version, layouts={"conv/kernel": "f c h w -> h w c f"}))
        assert weightsvc.verify(model, version, tolerance=0).ok

for run in (model, tf.function(model), tf.function(model, jit_compile=True)):
    np.testing.assert_array_equal(run(x), expected)
print("It equals NumPy's result: eagerly, as a graph and under XLA.")
