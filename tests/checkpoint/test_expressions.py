"""Any selection of a rearranged or reduced variable equals that selection of einops's result."""

import einops
import numpy as np
import pytest

import weightsvc
from tests.values import assert_same, counting
from weightsvc._checkpoint.derived import evaluate
from weightsvc._checkpoint.expressions import Rearrange, Reduce, Stored
from weightsvc._checkpoint.selection import gather


def some_positions(size, random):
    start = int(random.integers(size))
    listed = np.sort(random.choice(size, random.integers(1, size + 1), replace=False))
    return [range(size), range(start, size), range(start, size, 2), listed][random.integers(4)]


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("a b c -> c a b", {}),
        ("a b c -> (c a) 1 b", {}),
        ("a (b d) c -> (d a) (c b)", {"d": 2}),
        ("... c -> c (...)", {}),
        ("ellipsis0 ... -> ... ellipsis0", {}),
        ("a (b d) c -> (c b)", {"d": 3}),
    ],
)
def test_every_kind_of_selection(pattern, sizes):
    values, random = counting(4, 6, 5), np.random.default_rng(0)
    stored = Stored(weightsvc.open({"w": values})["w"])
    if pattern.endswith("-> (c b)"):
        expression = Reduce(stored, pattern, tuple(sizes.items()))
        expected = einops.reduce(values, pattern, "sum", **sizes)
    else:
        expression = Rearrange(stored, pattern, tuple(sizes.items()))
        expected = einops.rearrange(values, pattern, **sizes)
    assert expression.shape == expected.shape
    for _ in range(100):
        selection = tuple(some_positions(size, random) for size in expected.shape)
        assert_same(evaluate([(expression, selection)])[0], gather(expected, selection))
