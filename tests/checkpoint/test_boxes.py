"""Tiling a variable with parts, and cutting it into chunks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.strategies import slices_of, tilings
from weightsvc._checkpoint.boxes import Box, tiling_fault
from weightsvc._registry.chunking import CHUNK_BYTES, ChunkGrid

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple)


@given(shapes, st.data())
def test_the_tiling_check_agrees_with_counting(shape, data):
    parts = data.draw(tilings(shape))
    assert tiling_fault(shape, parts) is None
    parts = data.draw(st.lists(st.sampled_from(parts + data.draw(tilings(shape))), min_size=1))
    cover = np.zeros(shape, int)
    for part in parts:
        cover[slices_of(part)] += 1
    assert (tiling_fault(shape, parts) is None) == (cover == 1).all()


@pytest.mark.parametrize(
    ("parts", "fault"),
    [
        ([((0, 0), (2, 6)), ((3, 0), (1, 6))], "no part covers [2:3, 0:6]"),
        ([((0, 0), (3, 6)), ((2, 0), (2, 6))], "the parts [0:3, 0:6] and [2:4, 0:6] overlap"),
        ([((0, 0), (5, 6))], "the part [0:5, 0:6] lies outside the shape (4, 6)"),
    ],
)
def test_a_fault_comes_with_its_coordinates(parts, fault):
    assert tiling_fault((4, 6), [Box(*part) for part in parts]) == fault


@pytest.mark.parametrize(
    ("shape", "itemsize", "chunk_shapes"),
    [
        ((), 4, [()]),
        ((0, 5), 4, []),
        ((CHUNK_BYTES,), 1, [(CHUNK_BYTES,)]),
        ((CHUNK_BYTES + 1,), 1, [(CHUNK_BYTES,), (1,)]),
        ((1000, 300), 4, [(873, 300), (127, 300)]),
        ((2, 300_000), 4, [(1, 262_144), (1, 37_856)] * 2),
    ],
)
def test_the_cut_into_chunks_is_part_of_the_stored_format(shape, itemsize, chunk_shapes):
    grid = ChunkGrid(shape, itemsize)
    assert [box.shape for box in grid.runs()] == chunk_shapes
    assert grid.count == len(chunk_shapes)
