"""Keeping TF32 away from the space in which a layer searches for neighbours."""

import tensorflow as tf


def turn_tf32_off() -> None:
    """Make float32 matrix products exact to float32 from now on, in the whole process.

    By default a recent GPU rounds their factors to 10 bits, which is too few to tell near points apart. Any
    layer before a search may feed it, and TensorFlow reads this setting when a product runs and not when it
    is traced. So it cannot be limited to one layer or to one graph.
    """
    tf.config.experimental.enable_tensor_float_32_execution(False)
