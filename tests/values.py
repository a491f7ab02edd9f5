"""Test values in which every element tells its position."""

import math

import numpy as np

from weightsvc._checkpoint.dtypes import DTYPES

STORABLE_DTYPES = [name for name in DTYPES if name != "variant"]


def counting(*shape, start=0, dtype="float32"):
    values = np.arange(start, start + math.prod(shape)).reshape(shape)
    if dtype == "string":
        return np.array([b"%d\0" % value for value in values.flat], object).reshape(shape)
    with np.errstate(all="ignore"):
        return (values % 3 == 0) if dtype == "bool" else values.astype(DTYPES[dtype])


def assert_same(actual, expected):
    """Equal in shape, dtype and every bit."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    elif actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("The values are equal, but their bits are not.")


def flip_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
