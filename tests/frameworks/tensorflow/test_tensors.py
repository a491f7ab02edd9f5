import numpy as np
import pytest
import tensorflow as tf

from tests.values import counting
from weightsvc._checkpoint.dtypes import allocate
from weightsvc._frameworks.tensorflow.tensors import to_array, to_tensor

LARGE = (300, 1, 256)


def aligned(shape, dtype):
    array = allocate(shape, dtype)
    array[...] = counting(*shape, dtype=dtype)
    return array


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), LARGE])
@pytest.mark.parametrize(
    "dtype",
    ["float32", "float16", "bfloat16", "int8", "uint64", "bool", "complex64", "float8_e5m2", "string"],
)
def test_values_survive_the_round_trip(shape, dtype):
    with np.errstate(over="ignore"):
        array = aligned(shape, dtype)
    tensor = to_tensor(array)
    assert (tensor.dtype.name, tensor.shape) == (dtype, shape)
    np.testing.assert_array_equal(to_array(tensor), array, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_a_large_aligned_array_is_not_copied(dtype):
    array = aligned(LARGE, dtype)
    tensor = to_tensor(array)
    array[0, 0, 0] = 7
    assert tensor.numpy()[0, 0, 0] == 7


def test_arrays_that_tensorflow_cannot_adopt_are_copied():
    misaligned = aligned((100_001,), "float32")[1:]
    read_only = aligned((100_000,), "float32")
    read_only.flags.writeable = False
    for array in (misaligned, read_only, aligned(LARGE, "float32").T):
        np.testing.assert_array_equal(tf.add(to_tensor(array), 1), array + 1)
