"""Comparing two checkpoints, and finding the variables that were renamed."""

import json

import numpy as np
import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.values import counting, flip_bit

SAME = {"same": np.float32([1, np.nan]), "words": ["a"], "empty": counting(0)}
OLD = SAME | {
    "gone": counting(7),
    "old/a": counting(6),
    "old/b": counting(6, start=1),
    "moved": np.float32([3, 4, 9]),
    "reshaped": counting(2, 3),
    "halved": np.float32([1, 2]),
    "broken": np.float32([1, 2, 3]),
    "id": np.int64([2**62, -(2**63)]),
    "text": ["a", "b"],
}
NEW = SAME | {
    "fresh": counting(7, start=1),
    "new/b": counting(6, start=1),
    "new/a": counting(6),
    "moved": np.float32([3.3, 4.4, 9]),
    "reshaped": counting(3, 2),
    "halved": np.float16([1, 2]),
    "broken": np.float32([np.nan, -np.inf, 3]),
    "id": np.int64([2**62 + 1, -(2**63)]),
    "text": ["a", "c"],
}


@pytest.mark.parametrize("stored", [(), ("old",), ("old", "new")])
def test_every_kind_of_difference(stored):
    sides = [
        weightsvc.save(values, "net") if name in stored else weightsvc.open(values)
        for name, values in (("old", OLD), ("new", NEW))
    ]
    found = weightsvc.diff(*sides)
    assert found.added == ["fresh"]
    assert found.removed == ["gone"]
    assert found.unchanged == list(SAME)
    assert found.reshaped == ["reshaped"]
    assert found.renamed == {"old/a": "new/a", "old/b": "new/b"}
    assert {name: str(change) for name, change in found.changed.items()} == {
        "moved": "2 of 3 values, largest 0.4",
        "reshaped": "(2, 3) -> (3, 2)",
        "halved": "float32 -> float16, largest 0",
        "broken": "2 of 3 values, 1 NaN, 1 infinite",
        "id": "1 of 2 values, largest 1",
        "text": "1 of 2 values",
    }


def test_equal_chunks_are_not_read(registry_path):
    """Reading any chunk but the one that differs would raise, since the others are damaged."""
    table = counting(3000, 1000)
    weightsvc.save({"table": table, "a": table + 1}, "net")
    [pack] = (registry_path / "packs").iterdir()
    for megabyte in range(1, 23):
        flip_bit(pack, (megabyte << 20) + 9999)
    table[5, 5] += 2
    weightsvc.save({"table": table, "b": counting(3000, 1000) + 1}, "net")
    found = weightsvc.diff("net:1", "net:2")
    assert (found.changed["table"].largest, found.renamed) == (2, {"a": "b"})


def test_other_parts_are_no_difference():
    draft, table = weightsvc.connect().draft("net", "d"), counting(4, 4)
    for column in (0, 2):
        draft.write("w", table[:, column : column + 2], (0, column), (4, 4))
    assert weightsvc.diff(draft.commit(), weightsvc.save({"w": table}, "net")).unchanged == ["w"]
    assert weightsvc.diff("net:1", weightsvc.save({"v": table}, "net")).renamed == {"w": "v"}


def test_the_command_and_the_route_say_the_same(server):
    # The extra name has a character that makes a terminal reverse the text after it.
    old = weightsvc.save(OLD | {"\u202eevil": 0}, f"{server.url}/diff").ref
    new = weightsvc.save(NEW | {"\u202eevil": 1}, f"{server.url}/diff").ref
    answer = server.get("/v1/models/diff/versions/2/diff?against=diff:1").json()
    assert json.loads(run_cli("diff", old, new, "--json").stdout) == answer
    shown = run_cli("diff", old, new).stdout
    assert shown.endswith("1 added, 1 removed, 2 renamed, 7 changed, 3 unchanged\n")
    assert r"\u202eevil" in shown


def test_a_variable_that_became_all_nan_has_no_largest_change():
    change = weightsvc.diff({"w": [1.0, 2.0]}, {"w": [np.nan, np.nan]}).changed["w"]
    assert (change.largest, str(change)) == (None, "2 of 2 values, 2 NaN")


def test_overall_ranks_by_the_whole_variable(server):
    random = np.random.default_rng(0)
    old = {"table": random.normal(size=(3000, 128)), "dense": random.normal(size=99), "bias": np.zeros(3)}
    new = {"table": old["table"].copy(), "dense": old["dense"] * 1.05, "bias": np.ones(3)}
    new["table"][7] *= 1.5
    old |= {"broken": [3.0, 4.0, np.nan, 12.0], "halved": np.float32([1]), "text": ["a"], "grown": [1.0]}
    new |= {"broken": [3.0, 4.0, 1.0, 25.0], "halved": np.float16([1]), "text": ["b"], "grown": [1.0, 2.0]}
    refs = [weightsvc.save(values, f"{server.url}/overall").ref for values in (old, new)]
    expected = {"table": 0.5 * np.linalg.norm(old["table"][7]) / np.linalg.norm(old["table"]), "dense": 0.05}
    expected |= {"broken": 1, "halved": 0, "bias": None, "text": None, "grown": None}
    for sides in (refs, (old, new)):
        changed = weightsvc.diff(*sides, overall=True).changed
        assert {name: change.overall for name, change in changed.items()} == pytest.approx(expected)
    assert weightsvc.diff(*refs).changed["table"].overall is None
    answer = server.get("/v1/models/overall/versions/2/diff?against=overall:1&overall=true").json()
    assert answer == json.loads(run_cli("diff", *refs, "--overall", "--json").stdout)
    assert answer["changed"]["dense"]["overall"] == pytest.approx(0.05)


@pytest.mark.parametrize("stored", [False, True])
def test_blank_variables_are_renamed_only_with_their_scope(stored):
    zeros, ones, nearly = np.zeros(500), np.ones(5), np.eye(1, 500, 499)[0]
    old = {"a/lost": zeros, "gamma": ones, "step": 0, "none": [], "rare": nearly, "seed": 77}
    new = {"b/found": zeros, "scale": ones, "epoch": 0, "empty": [], "scarce": nearly, "key": 77}
    old |= {"encoder/dense/kernel": counting(4), "encoder/dense/bias": zeros, "encoder/norm/gamma": ones}
    new |= {"body/norm/gamma": ones, "body/dense/kernel": counting(4), "body/dense/bias": zeros}
    found = weightsvc.diff(*(weightsvc.save(side, "net") if stored else side for side in (old, new)))
    moved = {name: name.replace("encoder", "body") for name in old if name.startswith("encoder")}
    assert found.renamed == {"rare": "scarce", "seed": "key", **moved}
    assert (found.removed, found.added) == (list(old)[:4], list(new)[:4])


def test_a_blank_variable_follows_its_layer_into_another_naming():
    found = weightsvc.diff(
        {"fc.weight": counting(4), "fc.b": [0, 0]}, {"head/kernel": counting(4), "head/bias": [0, 0]}
    )
    assert found.renamed == {"fc.weight": "head/kernel", "fc.b": "head/bias"}
