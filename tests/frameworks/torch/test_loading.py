"""A module's own loading together with the options of `restore`, and what load_state_dict gets wrong."""

import copy
import fractions

import pytest

import weightsvc
from tests.frameworks.apart import only_with
from tests.values import counting
from weightsvc import FormatError, MismatchError

only_with("torch")

import safetensors.torch
import torch
from torch import nn

from tests.frameworks.torch.blocks import Folding, Gamma, Halved, Plain, Remembering, Renamed

X = torch.linspace(-1, 2, 8).reshape(2, 4)


def test_a_scope_leads_a_hook_to_its_old_keys_and_its_version():
    original = nn.ModuleDict({"a": Gamma(), "b": Halved(), "c": Gamma()})
    module = nn.Sequential(Renamed(), Halved(), Halved(), Plain())
    weightsvc.restore(module, saved := weightsvc.save(original, "net"), {"0": "a", "1": "b", "2": "c"})
    for ours, theirs in zip(module, original.values(), strict=False):
        assert torch.equal(ours(X), theirs(X))
    weightsvc.restore(module := Halved(), saved, lambda name: f"b/{name}")
    assert torch.equal(module(X), original.b(X))


def test_a_file_without_metadata_has_no_version(tmp_path):
    safetensors.torch.save_file((original := Gamma()).state_dict(), path := tmp_path / "old.safetensors")
    weightsvc.restore(module := Halved(), path)
    assert torch.equal(module(X), original(X))


def test_what_fits_is_restored_beside_a_new_head():
    def build(outputs):
        module = nn.Sequential(nn.LazyLinear(4), Folding(), nn.Linear(4, outputs))
        module.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
        return module

    (original := build(2))(X)
    saved = weightsvc.save(original, "net")
    with pytest.raises(MismatchError, match=r"mismatched +2/weight"):
        weightsvc.restore(module := build(3), saved)
    assert list(weightsvc.restore(module, saved, strict=False).mismatched) == ["2/weight", "2/bias"]
    assert torch.equal(module[:2](X), original[:2](X))
    with pytest.raises(MismatchError, match=r"missing +2/weight"):
        weightsvc.restore(build(3), weightsvc.save(original[:2], "net"))


def test_a_lazy_module_is_not_saved_and_keeps_the_rule_for_dtypes():
    with pytest.raises(MismatchError, match="Call it once"):
        weightsvc.save(module := nn.LazyLinear(4), "net")
    saved = weightsvc.save(original := Plain().double(), "net")
    with pytest.raises(MismatchError, match="cast=True"):
        weightsvc.restore(module, saved)
    weightsvc.restore(module, saved, cast=True)
    assert torch.equal(module(X), original.float()(X))


def test_hooks_fill_a_module_on_the_meta_device_whose_parameters_stay_the_same():
    original = nn.Sequential(Folding(), nn.Linear(4, 4), Gamma(), nn.BatchNorm1d(4))
    with torch.device("meta"):
        module = nn.Sequential(Folding(), nn.LazyLinear(4), Renamed(), nn.BatchNorm1d(4))
    parameters = list(module.parameters())
    weightsvc.restore(module, saved := weightsvc.save(original, "net"), {"0": "0"})
    assert module[3].weight.is_meta
    weightsvc.restore(module, saved)
    assert list(map(id, module.parameters())) == list(map(id, parameters))
    assert torch.equal(module(X), original(X))


def test_a_hook_runs_once_where_names_fit_and_not_in_a_dry_run():
    calls = []
    (module := Plain()).register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    module.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    weightsvc.restore(module, saved := weightsvc.save(Plain(), "net"), dry_run=True)
    weightsvc.restore(module, saved)
    assert calls == ["before", "after"]


class Stamped(Plain):
    """Its state_dict has other keys than its attributes, and an item that is no tensor."""

    stamp = "new"

    def state_dict(self):
        return {"w": self.weight.detach().t(), "b": self.bias.detach(), "about": {"stamp": self.stamp}}

    def load_state_dict(self, state):
        self.stamp = state["about"]["stamp"]
        super().load_state_dict({"weight": state["w"].t(), "bias": state["b"]})


def test_overridden_methods_are_called():
    (original := Stamped()).stamp = "trained"
    weightsvc.restore(module := Stamped(), weightsvc.save(original, "net"))
    assert module.stamp == "trained"
    assert torch.equal(module(X), original(X))


def test_extra_state_that_one_side_lacks_is_refused():
    with pytest.raises(MismatchError, match=r"missing +_extra_state +the source has no"):
        weightsvc.restore(module := Remembering("new"), saved := weightsvc.save(Plain(), "net"))
    assert weightsvc.restore(module, saved, strict=False).missing == ["_extra_state"]
    weightsvc.restore(module, saved, {"": "", "_extra_state": None})
    weightsvc.restore(Remembering(None), saved)
    with pytest.raises(MismatchError, match="takes no extra state"):
        weightsvc.restore(Plain(), weightsvc.save(module, "net"))


def test_extra_state_that_is_an_object_needs_partial_and_is_missed():
    module = Remembering({"share": fractions.Fraction(1, 3)})
    with pytest.raises(FormatError, match=r"'_extra_state/share' \(it is a Fraction.*partial=True"):
        weightsvc.save(module, "net")
    with pytest.raises(MismatchError, match="it holds a Fraction"):
        weightsvc.restore(module, weightsvc.save(module, "net", partial=True))


def test_a_module_in_a_nest_may_have_nothing_but_extra_state():
    def build(memory):
        module = Remembering(memory)
        module.weight = module.bias = None
        return {"part": module, "net": Plain()}

    weightsvc.restore_tree(nest := build([]), weightsvc.save(build(["a", 2]), "net"))
    assert nest["part"].memory == ["a", 2]


def test_a_hook_that_fails_leaves_the_other_modules_of_a_nest_as_they_were():
    def build():
        return {"plain": Plain(), "first": Folding(), "second": Plain()}

    nest = build()
    nest["second"].register_load_state_dict_post_hook(lambda *_: 1 / 0)
    outputs = [module(X).tolist() for module in nest.values()]
    with pytest.raises(MismatchError, match="ZeroDivisionError"):
        weightsvc.restore_tree(nest, weightsvc.save(build(), "net"))
    assert [module(X).tolist() for module in nest.values()] == outputs


def test_a_vector_of_one_element_fills_a_single_number():
    (module := nn.Module()).register_buffer("count", torch.tensor(0.0))
    weightsvc.restore(module, {"count": counting(1, start=7)})
    assert module.count.tolist() == 7


def test_a_module_that_is_only_called_module_is_no_wrapper():
    source = nn.ModuleDict({"module": Plain(), "other": Plain()}).state_dict()
    with pytest.raises(MismatchError, match="no variable matches"):
        weightsvc.restore(Plain(), source, strict=False)


class Boxed(torch.Tensor):
    """A tensor with no memory of its own."""

    def __new__(cls, held):
        boxed = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype)
        boxed.held = held
        return boxed

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        return operator(*(getattr(each, "held", each) for each in arguments), **(keywords or {}))

    __torch_function__ = torch._C._disabled_torch_function_impl


def test_tensors_without_an_address_are_not_tied():
    def build(*values):
        module = nn.Module()
        for name, value in zip("ab", values, strict=True):
            module.register_buffer(name, Boxed(torch.tensor([value])))
        return module

    weightsvc.restore(module := build(0.0, 0.0), weightsvc.save(build(1.0, 2.0), "net"))
    assert (module.a.held.item(), module.b.held.item()) == (1, 2)


def test_an_offloaded_module_is_refused():
    import accelerate

    module = nn.Sequential(Plain(), Plain())
    untouched = copy.deepcopy(module)
    accelerate.cpu_offload(module[1], torch.device("cpu"))
    with pytest.raises(MismatchError, match="accelerate has offloaded '1/weight', '1/bias'"):
        weightsvc.restore(module, nn.Sequential(Plain(), Plain()).state_dict())
    assert torch.equal(module(X), untouched(X))
