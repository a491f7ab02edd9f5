"""Recipes that are written by hand: applying, reversing, saving and loading them."""

import json
import pickle
import random

import einops
import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import weightsvc
from tests.cli.commands import run_cli
from tests.frameworks.graphs import write_parts
from tests.frameworks.models import assert_weights
from tests.values import assert_same, counting
from weightsvc import FormatError, MismatchError, Recipe

SOURCE = {
    "bert/encoder/a/b": counting(2),
    **{f"h/{block}/c_attn": counting(4, 12, start=100 * block) for block in (0, 1, 10)},
    "lstm/bias_ih": counting(8),
    "lstm/bias_hh": counting(8, start=50),
    "classifier/w": counting(3, dtype="float16"),
    "pooler/w": counting(1),
}


def projection(role, block):
    steps = [{"blocks": [block], "of": 3, "axis": 1}, {"rearrange": "i (h d) -> i h d", "sizes": {"h": 2}}]
    return {"to": f"block_{{i}}/{role}", "from": "h/{i}/c_attn", "steps": steps}


RULES = [
    {"to": "encoder/**", "from": "bert/encoder/**"},
    *map(projection, "qkv", range(3)),
    {"to": "bias", "from": ["lstm/bias_ih", "lstm/bias_hh"], "steps": [{"reduce": "n g -> g", "by": "sum"}]},
    {"to": "head/**", "from": "classifier/**", "steps": [{"cast": "float32"}]},
]


def one_rule(source, *steps):
    """Return a recipe that makes the variable "w" of `source`."""
    return Recipe([{"to": "w", "from": source, "steps": list(steps)}])


def test_rules_rename_cut_join_and_cast(tmp_path):
    Recipe(RULES).save(tmp_path / "recipe.json")
    assert json.loads((tmp_path / "recipe.json").read_text()) == {"format": 1, "rules": RULES}
    result = pickle.loads(pickle.dumps(Recipe.load(tmp_path / "recipe.json").apply(SOURCE)))
    assert len(result) == 12
    assert_same(result["encoder/a/b"][...], counting(2))
    assert_same(result["block_10/k"][...], SOURCE["h/10/c_attn"][:, 4:8].reshape(4, 2, 2))
    assert_same(result["bias"][...], counting(8) + counting(8, start=50))
    assert_same(result["head/w"][...], counting(3))


@pytest.mark.parametrize(
    ("to", "source", "names"),
    [
        ("**/weight", "**/w", ["weight", "a/b/weight"]),
        ("x/**/{j}", "a/**/n{j}", ["x/1", "x/b/22"]),
        ("{i}", "same{i}/{i}", ["3"]),
        (r"\*\*{i}", r"\{i}{i}", ["**7"]),
    ],
)
def test_patterns(to, source, names):
    values = dict.fromkeys(["w", "a/b/w", "aw", "a/n1", "a/b/n22", "a/nx", "same3/3", "same3/4", "{i}7"], 0)
    assert list(Recipe([{"to": to, "from": source}]).apply(values)) == names


def test_the_first_rule_that_gives_a_name_wins():
    result = Recipe([{"to": "a", "from": "b"}, {"to": "**", "from": "**"}]).apply({"a": 1, "b": 2})
    assert result.read() == {"a": 2, "b": 2}


def random_step(rng, value):
    """Return a step, and what NumPy and einops make of it."""
    axis, names = rng.randrange(value.ndim), [f"a{n}" for n in range(value.ndim)]
    of = rng.choice([n for n in range(1, 7) if value.shape[axis] % n == 0])
    if rng.random() < 0.3:
        blocks = rng.choices(range(of), k=rng.randrange(1, 4))
        pieces = np.split(value, of, axis)
        return {"blocks": blocks, "of": of, "axis": axis - value.ndim}, np.concatenate(
            [pieces[b] for b in blocks], axis
        )
    left = " ".join(f"(x {name})" if n == axis else name for n, name in enumerate(names))
    right = rng.sample([*names, "x"], value.ndim + 1)
    if rng.random() < 0.3:
        pattern = f"{left} -> {' '.join(right[1:])}"
        return {"reduce": pattern, "by": "max", "sizes": {"x": of}}, einops.reduce(
            value, pattern, "max", x=of
        )
    pattern = f"{left} -> ({' '.join(right[:2])}) {' '.join(right[2:])}" + " 1" * (rng.random() < 0.2)
    return {"rearrange": pattern, "sizes": {"x": of}}, einops.rearrange(value, pattern, x=of)


@pytest.mark.parametrize("seed", range(60))
def test_any_slice_of_any_steps_and_their_reversal(seed):
    rng, steps = random.Random(seed), []
    source = {"a": counting(4, 6), "b": counting(4, 6, start=24)}
    value = np.stack([source["a"], source["b"]])
    for _ in range(rng.randrange(1, 4)):
        step, value = random_step(rng, value)
        steps.append(step)
    recipe = one_rule(["a", "b"], *steps)
    result = recipe.apply(source)
    index = [slice(rng.randrange(size), None, rng.randrange(1, 3)) for size in value.shape]
    index[0] = rng.choices(range(len(value)), k=3)
    assert_same(result["w"][...], value)
    assert_same(result["w"][tuple(index)], value[tuple(index)])
    if len(np.unique(value)) < 48 or any("reduce" in step for step in steps):
        with pytest.raises(MismatchError, match="cannot be rebuilt"):
            recipe.reversed(source)
    else:
        for name, array in recipe.reversed(source).apply(result).read(source).items():
            assert_same(array, source[name])


def test_reversed_gives_names_layouts_and_dotted_keys_back(tmp_path):
    file = tmp_path / "dotted"
    safetensors.numpy.save_file({name.replace("/", "."): value for name, value in SOURCE.items()}, file)
    recipe = Recipe(RULES)
    recipe.reversed(file).save(tmp_path / "back.json")
    assert (tmp_path / "back.json").read_text().count('"to": "h/{i}/c_attn"') == 1
    Recipe.load(tmp_path / "back.json").apply(recipe.apply(file).read()).export(tmp_path / "back.safetensors")
    expected = SOURCE | {"lstm/bias_ih": counting(8) + counting(8, start=50), "lstm/bias_hh": 0 * counting(8)}
    back = safetensors.numpy.load_file(tmp_path / "back.safetensors")
    assert len(back) == len(SOURCE) - 1
    for key, array in back.items():
        assert_same(array, expected[key.replace(".", "/")])


def test_reversing_an_ellipsis():
    recipe = one_rule("a", {"rearrange": "o ... -> (...) o"})
    source = {"a": counting(2, 3, 4)}
    assert_same(recipe.reversed(source).apply(recipe.apply(source))["a"][...], source["a"])


@pytest.mark.parametrize("step", [{"cast": "bfloat16"}, {"zeros": True}, {"blocks": [0], "of": 2}])
def test_what_is_lost_cannot_be_reversed(step):
    with pytest.raises(MismatchError, match="'a' cannot be rebuilt"):
        one_rule("a", step).reversed({"a": counting(4)})


def test_copies_go_back_only_while_they_agree():
    recipe = Recipe(
        [{"to": "table", "from": "w"}, {"to": "head", "from": "w", "steps": [{"rearrange": "a b -> b a"}]}]
    )
    back = recipe.reversed({"w": counting(2, 3)})
    assert_same(back.apply({"table": counting(2, 3), "head": counting(2, 3).T})["w"][...], counting(2, 3))
    with pytest.raises(MismatchError, match="'table', 'head' are to become one variable"):
        back.apply({"table": counting(2, 3), "head": counting(3, 2)}).read()


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        ({"to": "a", "from": "pooler/x"}, MismatchError, "Did you mean 'pooler/w'"),
        ({"to": "**", "from": "absent/**"}, MismatchError, "gives no name"),
        ({"to": "a", "from": "h/{i}/c_attn"}, MismatchError, "gives 'a' twice"),
        (
            {"to": "a", "from": ["pooler/w", "lstm/bias_ih"]},
            MismatchError,
            r"stack float32 \(1,\) and float32 \(8,\)",
        ),
        (
            {"to": "a", "from": "lstm/bias_ih", "steps": [{"blocks": [0], "of": 3}]},
            MismatchError,
            "3 equal blocks",
        ),
        (
            {"to": "a", "from": "pooler/w", "steps": [{"rearrange": "a b -> b a"}]},
            MismatchError,
            "does not fit",
        ),
        ({"to": "a", "from": "pooler/w", "steps": [{"rearrange": "a"}]}, MismatchError, "does not fit"),
        ({"to": "a//b", "from": "pooler/w"}, FormatError, "cannot name a variable"),
        ({"to": "{j}", "from": "h/{i}/c_attn"}, FormatError, "has a placeholder"),
        ({"to": "a**", "from": "**"}, FormatError, "whole segments"),
        ({"to": "a", "form": "b"}, FormatError, "'form' is not known"),
        ({"to": "a", "from": "b", "steps": [{"blocks": [3], "of": 3}]}, FormatError, "count from 0"),
        ({"to": "a", "from": "b", "steps": [{"cast": "flaot32"}]}, FormatError, "Did you mean 'float32'"),
        ({"to": "a", "from": "b", "steps": [{"eval": "1"}]}, FormatError, "exactly one of"),
        (
            {"to": "a", "from": "b", "steps": [{"zeros": True, "axis": 1}]},
            FormatError,
            "unknown field `axis`",
        ),
    ],
)
def test_an_error_names_the_rule(rule, error, message):
    with pytest.raises(error, match=f"Rule 2 of the recipe.*{message}"):
        Recipe([RULES[0], rule]).apply(SOURCE)


def test_files_as_editors_save_them(tmp_path):
    path, text = tmp_path / "recipe.json", str(Recipe(RULES))
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert str(Recipe.load(path)) == text
    for wrong, message in (
        (text.replace("}\n]", "},\n]"), "line [78]"),
        (text.replace(": 1,", ": 2,", 1), "Upgrade"),
    ):
        path.write_text(wrong)
        with pytest.raises(FormatError, match=f"recipe.json.*{message}"):
            Recipe.load(path)


def test_strict_mode_sees_a_dropped_bias():
    source = {"fc/weight": counting(3, 2), "fc/bias": counting(3), "fc/num_batches_tracked": 1, "other/w": 1}
    rules = [{"to": "dense/kernel", "from": "fc/weight", "steps": [{"rearrange": "o i -> i o"}]}]
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, use_bias=False, name="dense")])
    with pytest.raises(
        MismatchError, match=r"left over +dense +has no variable for the source's 'fc/bias'\nNothing"
    ):
        weightsvc.restore(model, Recipe(rules).apply(source))
    report = weightsvc.restore(model, Recipe(rules, ignore=["fc/bias"]).apply(source))
    assert report.unused == ["fc/bias", "fc/num_batches_tracked", "other/w"]
    assert_weights(model, [counting(3, 2).T])


def test_the_initializer_and_diff_take_the_result():
    result = Recipe(RULES).apply(SOURCE)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        bias = tf.compat.v1.get_variable("bias", (8,), initializer=weightsvc.restore_initializer(result))
        session.run(bias.initializer)
        assert_same(session.run(bias), result["bias"][...])
    assert weightsvc.diff(SOURCE, result).renamed == {"bert/encoder/a/b": "encoder/a/b"}


def test_a_renamed_variable_keeps_its_parts_and_is_pushed_without_a_read(own_server, tmp_path):
    parts = [((0, 0), (4, 100)), ((4, 0), (6, 100))]
    prefix = write_parts(
        tmp_path / "model.ckpt", {"old/table": counting(10, 100), "x": counting(1)}, {"old/table": parts}
    )
    weightsvc.save(weightsvc.open(prefix), f"{own_server.url}/net", files={"config.json": b"{}"})
    Recipe([{"to": "new/**", "from": "old/**"}]).save(recipe := tmp_path / "recipe.json")
    own_server.requests.clear()
    pushed = run_cli("push", f"{own_server.url}/net:1", f"{own_server.url}/other", "--recipe", recipe)
    assert "leaves out 1 variable: 'x'" in pushed.stderr
    assert not [path for _, path in own_server.requests if path.endswith(("/read", "/chunks"))]
    version = weightsvc.open(f"{own_server.url}/other:1")
    assert (version["new/table"].parts, len(version.files)) == (parts, 0)
    run_cli("pull", prefix, tmp_path / "out.npz", "--recipe", recipe)
    with np.load(tmp_path / "out.npz") as pulled:
        arrays = dict(pulled)
    for result in (version, arrays):
        assert_same(result["new/table"][...], counting(10, 100))
