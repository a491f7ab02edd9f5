"""`find_recipe`, on the pairs of models in pairs.py."""

import importlib.util
import json

import numpy as np
import pytest

import weightsvc
from tests.shared_data import shared_path
from weightsvc import FormatError, MismatchError

pytestmark = pytest.mark.slow


@pytest.fixture
def pairs():
    """The module pairs.py. It is imported only here, to keep PyTorch out of the other tests' process."""
    pytest.importorskip("torch")
    return importlib.import_module("tests.recipes.pairs")


def find(pairs, module, model, shape):
    x = pairs.batch(shape, 0)
    return weightsvc.find_recipe(model, module, x, (pairs.torch.from_numpy(x),))


def assert_agree(pairs, module, model, shape):
    x = pairs.batch(shape, 1)
    expected = module.float().eval()(pairs.torch.from_numpy(x)).detach().numpy()
    np.testing.assert_allclose(model(x), expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "pair",
    [
        "branches",
        "encoder",
        "decoder",
        "interleaved_heads",
        "fused_in_keras",
        "bare_parameters",
        "recurrent",
        "in_another_order",
    ],
)
def test_a_found_recipe_serves_another_batch_and_leads_back(pair, pairs, tmp_path):
    module, model, shape = getattr(pairs, pair)()
    find(pairs, pairs.scrambled(module), model, shape).save(tmp_path / "recipe.json")
    assert module.training
    assert_agree(pairs, module, model, shape)

    recipe, version = weightsvc.Recipe.load(tmp_path / "recipe.json"), weightsvc.save(module, "reference")
    model.set_weights([weight + 0.01 * np.abs(weight) ** 0.5 for weight in model.get_weights()])
    weightsvc.restore(module, recipe.reversed(version).apply(weightsvc.save(model, "tuned")), strict=False)
    assert_agree(pairs, module, model, shape)
    weightsvc.restore(model, recipe.apply(version))
    assert_agree(pairs, pairs.scrambled(module), model, shape)


def test_repeated_blocks_share_their_rules(pairs):
    module, model, shape = pairs.encoder()
    rules = json.loads(str(find(pairs, pairs.scrambled(module), model, shape)))["rules"]
    assert len(rules) == len(model.weights) / 3
    assert {"to": "up_{i}/bias", "from": "layers/{i}/linear1/bias"} in rules


def test_weights_that_are_alike_still_get_their_own_names(pairs):
    """A fresh encoder's blocks are copies of one, with zeros for many biases."""
    rules = json.loads(str(find(pairs, *pairs.encoder())))["rules"]
    assert {"to": "norm_{i}_b/beta", "from": "layers/{i}/norm2/bias"} in rules
    [value_bias] = [rule for rule in rules if rule["to"] == "attention_{i}/value/bias"]
    assert value_bias["steps"][0]["blocks"] == [2]


def test_tf_keras_and_a_reference_in_bfloat16(pairs):
    module, model, shape = pairs.branches(library=importlib.import_module("tf_keras"))
    find(pairs, pairs.scrambled(module).bfloat16(), model, shape)
    assert {parameter.dtype for parameter in module.parameters()} == {pairs.torch.bfloat16}
    assert_agree(pairs, module, model, shape)


@pytest.mark.parametrize(
    ("batch_size", "axes"), [(2, (1, 0, 2)), (5, (1, 0, 2)), (2, (2, 1, 0))], ids=["usual", "square", "any"]
)
def test_a_sequence_first_reference(batch_size, axes, pairs):
    attention = pairs.nn.MultiheadAttention(8, 2)
    module = pairs.scrambled(
        pairs.Network(lambda m, x: m.net(x, x, x)[0].transpose(0, 1).permute(axes), net=attention)
    )
    model = pairs.functional((5, 8), lambda x: pairs.layers.MultiHeadAttention(2, 4)(x, x))
    x = pairs.batch((batch_size, 5, 8), 0)
    weightsvc.find_recipe(model, module, x, pairs.torch.from_numpy(x).transpose(0, 1))

    x = pairs.batch((3, 5, 8), 1)
    expected = module(pairs.torch.from_numpy(x).transpose(0, 1)).detach().numpy()
    np.testing.assert_allclose(np.transpose(model(x), axes), expected, atol=1e-5)


@pytest.mark.parametrize("rounded", ["inputs", "by a cast", "by autocast"])
def test_a_refusal_names_bfloat16(rounded, pairs):
    def forward(m, x):
        with pairs.torch.autocast("cpu", enabled=rounded == "by autocast"):
            return m.net(x.bfloat16() if rounded == "by a cast" else x)

    module = pairs.scrambled(pairs.Network(forward, net=pairs.nn.Linear(4, 3)))
    x = pairs.batch((2, 4), 0)
    given = pairs.torch.from_numpy(x)
    if rounded != "by autocast":
        module, given = module.bfloat16(), given.bfloat16()
    with pytest.raises(MismatchError, match=r"The reference (uses|is in) bfloat16"):
        weightsvc.find_recipe(pairs.functional((4,), pairs.layers.Dense(3)), module, x, given)


@pytest.mark.parametrize("result", [lambda a, b: (b, a), lambda a, b: {"y": b, "x": a}])
def test_equal_heads_are_told_apart_by_their_places(result, pairs):
    module, model, shape = pairs.two_heads(result, result)
    rules = json.loads(str(find(pairs, pairs.scrambled(module), model, shape)))["rules"]
    assert all(rule["to"][0] == rule["from"][0] for rule in rules)


def with_swapped_keys(pairs):
    return pairs.two_heads(
        lambda a, b: {"x": a, "y": b.relu()}, lambda a, b: {"y": a, "x": pairs.ops.relu(b)}
    )


def with_a_last_step(pairs):
    module, model, shape = pairs.in_another_order()
    return module, pairs.keras.Sequential([model, pairs.layers.ReLU()]), shape


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda pairs: pairs.branches(1e-2), r"layer 'norm'. The nearest candidate, 'net/norm/.*error of \d"),
        (lambda pairs: pairs.encoder(tokens=1), "cannot tell two mappings apart"),
        (
            lambda pairs: pairs.decoder(1),
            r"'cross_1/attention_output'. The nearest candidate, 'blocks/1/out_proj",
        ),
        (lambda pairs: pairs.nearly_gelu(), "first rises above rounding at 'up'"),
        (with_swapped_keys, r"differ, by key or position, are '[xy]'"),
        (with_a_last_step, r"The outputs differ by \d|Nothing fits the layer"),
    ],
)
def test_a_refusal_leaves_both_as_they_were(make, message, pairs):
    module, model, shape = make(pairs)
    before = weightsvc.save(pairs.scrambled(module), "reference"), weightsvc.save(model, "model")
    with pytest.raises(MismatchError, match=message):
        find(pairs, module, model, shape)
    assert (weightsvc.save(module, "reference").digest, weightsvc.save(model, "model").digest) == tuple(
        each.digest for each in before
    )


def test_the_reference_must_be_a_module(pairs):
    module, model, shape = pairs.in_another_order()
    with pytest.raises(FormatError, match=r"must be a torch\.nn\.Module, not a OrderedDict"):
        find(pairs, module.state_dict(), model, shape)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["cnn", "minilm", "gpt2", "recurrent", "wrong_activation"])
def test_the_public_cases(case, pairs):
    spec = importlib.util.spec_from_file_location("cases", shared_path("cases/match_models.py"))
    cases = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(cases)
    module, model, torch_inputs, keras_inputs, same = getattr(cases, case)()
    if getattr(cases, case) in cases.REFUSED:
        with pytest.raises(MismatchError, match="Nothing fits the layer 'depthwise"):
            weightsvc.find_recipe(model, module, keras_inputs, torch_inputs)
    else:
        weightsvc.find_recipe(model, module, keras_inputs, torch_inputs)
        assert same(module, model) < cases.TOLERANCE
