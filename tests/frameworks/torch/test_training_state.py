import argparse
import collections
import copy
import pathlib
import random
import weakref

import numpy as np
import pytest

import weightsvc
from tests.frameworks.apart import only_with
from tests.frameworks.watched import Watched
from weightsvc import Checkpoint, FormatError, MismatchError, restore_tree

only_with("torch")

import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules


def network(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))


def in_groups(model):
    groups = [
        {"params": model[0].parameters(), "lr": 0.3, "name": "first"},
        {"params": model[3].parameters()},
    ]
    return optim.AdamW(groups, 0.1, amsgrad=True)


def in_sequence(optimizer):
    parts = [schedules.LinearLR(optimizer, total_iters=2), schedules.MultiStepLR(optimizer, [2, 3])]
    return schedules.SequentialLR(optimizer, parts, [2])


RUNS = {
    "adam": (lambda m: optim.Adam(m.parameters(), 0.1), lambda o: schedules.OneCycleLR(o, 0.2, 20)),
    "groups": (in_groups, in_sequence),
    "sgd": (
        lambda m: optim.SGD(m.named_parameters(), 0.05, momentum=0.9),
        lambda o: schedules.ReduceLROnPlateau(o, patience=0),
    ),
    "lbfgs": (
        lambda m: optim.LBFGS(m.parameters(), 0.1, max_iter=2),
        lambda o: schedules.LambdaLR(o, lambda step: 0.9**step),
    ),
    "adafactor": (
        lambda m: optim.Adafactor(m.parameters()),
        lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2, cycle_momentum=False),
    ),
}
OBJECTS = ("model", "optimizer", "scheduler", "scaler")


def start(kind="adam", seed=0):
    torch.manual_seed(seed)
    make_optimizer, make_scheduler = RUNS[kind]
    optimizer = make_optimizer(model := network())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": make_scheduler(optimizer),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "generators": [torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)],
        "rng": torch.get_rng_state(),
        "step": 0,
        "losses": [],
        "best": None,
    }


def train(state, steps=3):
    model, optimizer, scheduler, scaler = (state[name] for name in OBJECTS)
    of_torch, of_numpy, of_python = state["generators"]
    torch.set_rng_state(state["rng"])
    for _ in range(steps):
        batch = torch.randn(6, 3, generator=of_torch) + of_numpy.normal() + of_python.gauss()

        def loss(scale=lambda value: value, batch=batch):
            optimizer.zero_grad()
            scale(value := model(batch).square().mean()).backward()
            state["losses"].append(value.item())
            return value

        if isinstance(optimizer, optim.LBFGS):
            optimizer.step(loss)
        else:
            loss(scaler.scale)
            scaler.step(optimizer)
            scaler.update()
        scheduler.step(*state["losses"][-1:] if isinstance(scheduler, schedules.ReduceLROnPlateau) else ())
        state.update(step=state["step"] + 1, best=min(state["losses"]), rng=torch.get_rng_state())
    return state


def as_data(state):
    of_torch, of_numpy, of_python = state["generators"]
    generators = [of_torch.get_state(), of_numpy.bit_generator.state, of_python.getstate()]
    return state | {name: state[name].state_dict() for name in OBJECTS} | {"generators": generators}


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_identical(ours[key], theirs[key])
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("way", ["objects", "data", "file"])
@pytest.mark.parametrize("kind", RUNS)
def test_a_resumed_run_goes_on_bit_for_bit(kind, way, tmp_path):
    state = train(start(kind))
    if way == "file":
        torch.save(as_data(state), source := tmp_path / "last.pt")
    else:
        source = weightsvc.save(state if way == "objects" else as_data(state), "run")
    resumed, report = restore_tree(start(kind, seed=1), source)
    assert (report.missing, report.unused) == ([], [])
    assert_identical(as_data(resumed), as_data(state))
    assert_identical(as_data(train(resumed)), as_data(train(state)))


@pytest.mark.parametrize("kind", RUNS)
def test_the_state_dicts_of_a_fresh_run_are_filled_and_have_the_names_of_the_objects(kind):
    state = train(start(kind))
    saved = weightsvc.save(state, "run")
    assert set(saved) == set(weightsvc.save(as_data(state), "run"))
    fresh = as_data(start(kind, seed=1))
    before = copy.deepcopy(fresh)
    assert_identical(restore_tree(fresh, saved)[0], as_data(state))
    assert_identical(fresh, before)


def test_one_part_is_restored_without_reading_the_others():
    state, fresh = train(start()), start(seed=1)
    saved = weightsvc.save(state, "run")
    assert all(variable.dtype != object for variable in saved.values())
    weightsvc.restore(fresh["model"], Checkpoint(reader := Watched(saved)), "model")
    assert all(name.startswith("model/") for batch in reader.batches for name in batch)
    assert weightsvc.restore(fresh["optimizer"], saved, "optimizer", dry_run=True).restored
    assert not fresh["optimizer"].state
    sources = [
        (saved, "optimizer"),
        (saved.scope("optimizer"),),
        (weightsvc.save(saved.scope("optimizer"), "part"),),
        (weightsvc.save(state["optimizer"], "alone"),),
        # Names alone, with no nest beside them.
        (weightsvc.save(dict(saved), "names"), "optimizer"),
    ]
    for source in sources:
        optimizer = start()["optimizer"]
        report = weightsvc.restore(optimizer, *source)
        assert "state/0/exp_avg" in report.restored
        assert_identical(optimizer.state_dict(), state["optimizer"].state_dict())


@pytest.mark.parametrize("knows_classes", [True, False])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("optimizer", lambda: optim.SGD(network().parameters())),
        ("optimizer", lambda: optim.AdamW(network().parameters())),
        ("optimizer", lambda: optim.RAdam(network().parameters())),
        ("optimizer", lambda: optim.Adam(network(5).parameters())),
        ("optimizer", lambda: optim.Adam(network()[0].parameters())),
        ("scheduler", lambda: schedules.StepLR(optim.Adam(network().parameters()), 2)),
        ("scaler", lambda: optim.Adam(network().parameters())),
        ("absent", lambda: optim.Adam(network().parameters())),
    ],
)
def test_an_object_that_does_not_fit_is_refused(name, make, knows_classes):
    state = train(start(), 1)
    saved = weightsvc.open(state if knows_classes else as_data(state))
    fresh = start(seed=1) | {name: make()}
    before = copy.deepcopy([fresh[each].state_dict() for each in (*OBJECTS, name)])
    with pytest.raises(MismatchError, match=rf"(mismatched|missing) +{name}"):
        restore_tree(fresh, saved)
    assert_identical([fresh[each].state_dict() for each in (*OBJECTS, name)], before)
    new, report = restore_tree(fresh, saved, strict=False)
    assert (new["step"], [*report.missing, *report.mismatched]) == (1, [name])


class Refusing:
    def state_dict(self):
        return {"count": 0}

    def load_state_dict(self, state):
        if state["count"]:
            raise ValueError("not that count")


def test_an_object_that_refuses_late_leaves_the_whole_nest_as_it_was():
    saved = weightsvc.save(train(start()) | {"last": {"count": 1}}, "run")
    fresh = train(start(seed=1), 1)
    before = copy.deepcopy(as_data(fresh))
    with pytest.raises(MismatchError, match="not that count"):
        restore_tree(fresh | {"last": Refusing()}, saved)
    assert_identical(as_data(fresh), before)


def test_plain_values_come_back_as_what_they_were():
    values = {
        "numbers": [1, 2.5, True, 2**100, 1j, (0.9, 0.99), [[1, 2], [3]], float("inf")],
        "text": ["", "é", b"\0", None],
        "keys": {0: "a", (1, 2): {"nested": ()}, None: collections.Counter([1, 1])},
        "small": [torch.bfloat16, torch.device("cpu"), torch.Size([2]), pathlib.Path("a"), {1, 2}],
        "arguments": argparse.Namespace(rate=0.1, names=["a"]),
        "arrays": (np.float32(1), np.arange(2), torch.ones(1, dtype=torch.bfloat16)),
        "legacy": np.random.RandomState(1).get_state(),
    }
    saved = weightsvc.save(values, "run")
    assert repr(restore_tree(dict.fromkeys(values), saved)[0]) == repr(values)


def test_a_foreign_object_is_left_out_only_on_request_and_is_then_missing():
    state = {"w": torch.ones(2), "logger": object()}
    with pytest.raises(FormatError, match=r"'logger' .* partial=True"):
        weightsvc.save(state, "run")
    saved = weightsvc.save(state, "run", partial=True)
    with pytest.raises(MismatchError, match=r"missing +logger"):
        restore_tree({"w": torch.zeros(2), "logger": None}, saved)


def test_a_module_and_its_state_dict_have_the_same_names_and_ties():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight = module[0].weight
    saved = weightsvc.save(module, "net")
    for state in (module.state_dict(), dict(module.state_dict())):
        of_state = weightsvc.save(state, "net")
        assert [(v.name, v.key) for v in of_state.values()] == [(v.name, v.key) for v in saved.values()]
        assert of_state["1/weight"] == of_state["0/weight"]
    nested = weightsvc.save({"model": module}, "net")
    assert list(nested.scope("model")) == list(saved)
    assert_identical(restore_tree({"model": module.state_dict()}, nested)[0]["model"], module.state_dict())


def test_the_options_of_restore_use_the_names_of_the_nest():
    state = train(start())
    saved = weightsvc.save({"run": state}, "run")
    fresh = start(seed=1) | {"model": network(5)}
    scope = {"": "run", "optimizer": None, "model/3/bias": None}
    new, report = restore_tree(fresh, saved, scope, resize={"model/*": "overlap"})
    assert (new["step"], report.skipped) == (3, ["optimizer", "model/3/bias"])
    assert report.restored["model/0/weight"] == "run/model/0/weight"
    assert torch.equal(new["model"][0].weight[:4], state["model"][0].weight)
    assert restore_tree(start(), saved, lambda name: f"run/{name}")[0]["step"] == 3
    with pytest.raises(MismatchError, match="The key 'optimiser' of `scope`"):
        restore_tree(start(), saved, {"": "run", "optimiser": None})
    with pytest.raises(MismatchError, match="The key 'head/\\*' of `resize`"):
        restore_tree(start(), saved, "run", resize={"head/*": "overlap"})


def test_an_optimizer_follows_its_parameters_off_the_meta_device():
    state = train(start())
    with torch.device("meta"):
        model = network()
    optimizer = optim.Adam(model.parameters())
    restore_tree({"optimizer": optimizer, "model": model}, state)
    assert_identical(optimizer.state_dict(), state["optimizer"].state_dict())


def test_a_model_that_refuses_late_leaves_the_models_before_it_as_they_were():
    saved = weightsvc.save({"first": network(), "second": nn.Linear(2, 2)}, "run")
    first, second = network(), nn.Linear(2, 2)
    second.bias = nn.Parameter(torch.zeros(1).expand(2))
    before = copy.deepcopy(first.state_dict())
    with pytest.raises(MismatchError, match="is expanded"):
        restore_tree({"first": first, "second": second}, saved)
    assert_identical(first.state_dict(), before)


@pytest.mark.parametrize("has_hooks", [False, True])
def test_a_model_stays_on_the_meta_device_if_a_later_one_refuses(has_hooks):
    saved = weightsvc.save({"first": network(), "second": nn.Linear(2, 2)}, "run")
    with torch.device("meta"):
        first, second = network(), nn.Linear(2, 2)
    if has_hooks:
        first.register_load_state_dict_post_hook(lambda *_: None)
        second.register_load_state_dict_post_hook(lambda *_: None)
    # PyTorch does not swap a tensor that is referred to weakly.
    reference = weakref.ref(second.bias)
    with pytest.raises(MismatchError, match="weakref"):
        restore_tree({"first": first, "second": second}, saved)
    assert reference().is_meta
    assert all(tensor.is_meta for tensor in first.state_dict().values())
    assert (first[0].weight.shape, type(first[0].weight)) == ((4, 3), nn.Parameter)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_loose_tensor_that_an_optimizer_trains_is_restored_in_place(device):
    def start(device):
        temperature = torch.zeros(2, requires_grad=True, device=device)
        return {"temperature": temperature, "optimizer": optim.Adam([temperature], 0.1)}

    def step(state):
        state["optimizer"].zero_grad()
        (state["temperature"] - 1).square().sum().backward()
        state["optimizer"].step()

    first, fresh = start("cpu"), start(device)
    step(first)
    resumed, _ = restore_tree(fresh, weightsvc.save(first, "run"))
    assert resumed["temperature"] is fresh["temperature"]
    step(first)
    step(resumed)
    assert torch.equal(resumed["temperature"], first["temperature"])


@pytest.mark.parametrize("best", [torch.tensor(0.75), torch.tensor([0.75]), np.float64(0.75)])
def test_a_number_takes_a_score_that_was_saved_as_a_tensor_or_a_scalar(best):
    saved = weightsvc.save({"best": best, "many": torch.zeros(2)}, "run")
    state, _ = restore_tree({"best": 0}, saved)
    assert repr(state["best"]) == repr(best)
    with pytest.raises(MismatchError, match="shape"):
        restore_tree({"many": 0}, saved)


def test_an_empty_defaultdict_is_filled_and_keeps_its_default():
    saved = weightsvc.save({"model": network(), "log": {"loss": [0.5]}}, "run")
    state, _ = restore_tree({"log": collections.defaultdict(list)}, saved)
    assert (state["log"]["loss"], state["log"]["accuracy"]) == ([0.5], [])
