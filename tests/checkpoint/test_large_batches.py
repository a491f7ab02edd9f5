"""Batches whose arrays share one mapping of huge pages."""

import gc
import sys

import numpy as np
import pytest

from weightsvc._base.limits import MIB
from weightsvc._checkpoint.dtypes import ALIGNMENT, allocate_all


def test_each_array_is_as_if_allocated_alone():
    wanted = [((64 * MIB,), "uint8"), ((3,), "string"), ((100_001, 3), "float32"), ((0, 2), "int64")]
    arrays = allocate_all(wanted)
    assert [array.shape for array in arrays] == [shape for shape, _ in wanted]
    assert [array.dtype.name for array in arrays] == ["uint8", "object", "float32", "int64"]
    assert arrays[2].flags.writeable
    assert arrays[2].ctypes.data % ALIGNMENT == 0
    assert not np.shares_memory(arrays[0], arrays[2])


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux gets a mapping.")
def test_a_view_keeps_its_values_when_the_rest_of_the_batch_is_freed():
    arrays = allocate_all([((MIB + 1,), "uint8")] * 3 + [((64 * MIB,), "uint8")])
    for number in range(3):
        arrays[number][...] = 7
    view = arrays[1].view(np.int8)[::-1]
    del arrays
    gc.collect(0)
    assert (view == 7).all()
