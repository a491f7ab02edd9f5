"""Which scopes moved most."""

import numpy as np
import pytest

import weightsvc
from tests.checkpoint.rankings import checked_diff, outermost
from tests.cli.commands import run_cli
from tests.values import flip_bit
from weightsvc._checkpoint.dtypes import DTYPES

ONES = np.ones(100)


def test_no_small_variable_decides_for_its_scope():
    old = {"body/w": ONES, "body/bias": [1e-9], "body/steps": 1, "head/w": ONES, "step": 1}
    new = {"body/w": 1.01 * ONES, "body/bias": [1e-3], "body/steps": 900, "head/w": 1.2 * ONES, "step": 900}
    old |= {"frozen/w": 9 * ONES, "frozen/scale": [1.0], "same/w": ONES}
    new |= {"frozen/w": 9 * ONES, "frozen/scale": [5.0], "same/w": ONES}
    found = checked_diff(old, new)
    assert outermost(found) == ["head/", "frozen/", "body/", "step"]
    assert [each.name for each in found.ranking][-4:] == ["body/bias", "body/w", "body/steps", "step"]
    assert weightsvc.diff(old, new).ranking == []


def test_what_has_no_ratio_to_speak_of_comes_first():
    old = {"far/w": ONES, "adapted/w": ONES, "head/w": ONES, "head/b": [1.0], "zeros/w": 0 * ONES}
    new = {"far/w": 99 * ONES, "adapted/w": ONES, "head/w": np.ones(7), "head/b": [1.0], "zeros/w": ONES}
    old |= {"gone/w": [3.0], "broken/w": [1.0]}
    new |= {"adapted/lora/w": [4.0], "fresh/w": [5.0], "broken/w": [np.nan]}
    found = weightsvc.diff(old, new, overall=True)
    assert [(each.name, each.reason) for each in found.ranking if each.name.endswith("/")] == [
        ("broken/", "not finite"),
        ("head/", "replaced"),
        ("zeros/", "from all zeros"),
        ("fresh/", "new"),
        ("far/", None),
        ("adapted/", None),
        ("adapted/lora/", "new"),
        ("gone/", None),
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float16", "complex64"])
def test_every_kind_of_float_counts(dtype):
    element = DTYPES[dtype]
    old, new = ({"a/same": np.array([3], element), "a/w": np.array([w], element)} for w in (4, 6))
    assert weightsvc.diff(old, new, overall=True).ranking[0].overall == pytest.approx(0.4)


def test_a_scope_that_did_not_move_is_not_read(registry_path):
    body = np.random.default_rng(0).normal(size=10_000)
    weightsvc.save({"body/w": body}, "body")
    [pack] = (registry_path / "packs").iterdir()
    for head in (1.0, 2.0):
        weightsvc.save({"body/w": body, "head/w": [head]}, "net")
    flip_bit(pack, 9999)
    assert outermost(weightsvc.diff("net:1", "net:2", overall=True)) == ["head/"]


def test_the_command_prints_the_ranking():
    weightsvc.save({"a/w": [1.0], "b/w": [1.0], "c/w": [1.0], "was": [7.0]}, "net")
    weightsvc.save({"a/w": [1.12341], "b/w": [1.12342], "c/w": [1.0, 2.0], "is": [7.0]}, "net")
    lines = run_cli("diff", "net:1", "net:2", "--overall").stdout.splitlines()
    assert [" ".join(line.split()) for line in lines if not line.startswith("changed")][:-1] == [
        "scope c/ replaced",
        "reshaped c/w (1,) -> (2,)",
        "scope b/ overall 0.12342",
        "scope a/ overall 0.12341",
        "renamed was -> is",
    ]


def test_the_rows_of_variables_tell_close_figures_apart():
    found = weightsvc.diff({"a": [1.0], "b": [1.0]}, {"a": [12346.6], "b": [12350.1]}, overall=True)
    assert [str(change) for change in found.changed.values()] == [
        "1 of 1 values, overall 12345.6, largest 12345.6",
        "1 of 1 values, overall 12349.1, largest 12349.1",
    ]


def test_a_row_says_that_its_variable_grew_from_zeros():
    found = weightsvc.diff({"bias": [0.0]}, {"bias": [0.5]}, overall=True)
    assert "largest 0.5, from all zeros" in str(found)
