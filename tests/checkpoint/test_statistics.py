"""The summary of one variable's values."""

import numpy as np
import pytest

import weightsvc
from tests.values import counting
from weightsvc._checkpoint.statistics import statistics_of


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).normal(1e6, 0.01, (1100, 1000)),
        np.array([-1.5e308, 1.5e308, 0]) / 1e160,
        np.array(3),
        np.array([True, False]),
        counting(2, 3, 4, dtype="bfloat16"),
    ],
    ids=["large", "huge", "scalar", "bool", "bfloat16"],
)
def test_statistics_equal_numpys(values):
    found = statistics_of(weightsvc.open({"w": values})["w"])
    exact = values.astype(np.float64)
    assert (found.count, found.zeros) == (exact.size, (exact == 0).sum())
    assert (found.min, found.max) == (exact.min(), exact.max())
    assert (found.mean, found.std) == pytest.approx((exact.mean(), exact.std()))
    assert sum(found.histogram) == exact.size
    assert exact.std() == 0 or np.abs(found.histogram - np.histogram(exact, 64)[0]).max() <= 1


def test_statistics_over_rest(server):
    values = np.zeros((128, 2), np.float32)
    values[0], values[1], values[127] = (np.nan, -5), (np.inf, 3), (7, 0)
    weightsvc.save({"a/w": values, "nan": [np.nan], "words": ["a"]}, f"{server.url}/statistics")
    found, nan, words = (
        server.get(f"/v1/models/statistics/versions/1/statistics/{n}").json() for n in ("a/w", "nan", "words")
    )
    assert (found["nan"], found["infinite"], found["min"], found["max"]) == (1, 1, -5, 7)
    assert (found["heat_map"][0], found["heat_map"][63], len(found["heat_map"])) == ([None, -5], [7, 0], 64)
    assert (found["not_finite"][:2], nan["not_finite"]) == ([["nan", None], [None, None]], [["nan"]])
    assert (nan["nan"], nan["mean"], words["status"]) == (1, None, 400)
