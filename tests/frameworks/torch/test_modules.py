import weakref

import numpy as np
import pytest

import weightsvc
from tests.frameworks.apart import only_with
from tests.frameworks.watched import parents_of
from tests.values import assert_same, counting
from weightsvc import FormatError, MismatchError

only_with("torch")

import safetensors.torch
import torch
from torch import nn


class Tied(nn.Module):
    """Its table is large enough to take an array's memory, and the rest is copied."""

    def __init__(self, is_tied=True):
        super().__init__()
        self.table, self.norm = nn.Embedding(40_000, 8), nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 40_000, bias=False)
        self.norm.bias.requires_grad_(False)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.norm(self.table(tokens)))


def step(module, optimizer=None):
    module(torch.arange(4)).square().mean().backward()
    (optimizer or torch.optim.SGD(module.parameters(), 0.1)).step()
    return module


def assert_equal(module, other):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


def on_meta(make):
    with torch.device("meta"):
        return make()


def test_names_are_the_state_dicts_and_a_tied_weight_is_stored_once():
    (module := Tied()).register_buffer("scratch", torch.ones(2), persistent=False)
    saved = weightsvc.save(module, "net")
    assert [variable.key for variable in saved.values()] == list(module.state_dict())[:-1]
    assert list(saved)[:2] == ["table/weight", "norm/weight"]
    assert saved["head/weight"] == saved["table/weight"]


@pytest.mark.parametrize("build", [Tied, lambda: on_meta(Tied)], ids=["cpu", "meta"])
@pytest.mark.parametrize("kind", ["version", "torch.save", "safetensors", "state_dict", "saved state_dict"])
def test_parameters_stay_what_they_are_and_tied(kind, build, tmp_path):
    original, source = step(Tied()), tmp_path / "file"
    match kind:
        case "torch.save":
            torch.save(original.state_dict(), source)
        case "safetensors":
            safetensors.torch.save_model(original, source)
        case "state_dict":
            source = original.state_dict(keep_vars=True)
        case _:
            source = weightsvc.save(original if kind == "version" else original.state_dict(), "net")
    module = build()
    module.table.weight.note = "kept"
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    assert weightsvc.restore(module, source).unused == []
    assert module.head.weight is module.table.weight
    assert (type(module.table.weight), module.table.weight.note) == (nn.Parameter, "kept")
    assert [parameter.requires_grad for parameter in module.parameters()] == [True, True, False]
    assert not weakref.getweakrefs(module.table.weight)
    original.zero_grad()
    assert_equal(step(module, optimizer), step(original))


@pytest.mark.parametrize("build", [lambda: Tied(False), lambda: on_meta(lambda: Tied(False))])
def test_two_parameters_never_share_one_array(build):
    weightsvc.restore(module := build(), weightsvc.save(original := Tied(), "net"))
    module.table.weight.detach().zero_()
    assert torch.equal(module.head.weight, original.head.weight)


def test_a_tie_is_not_filled_from_two_different_weights():
    saved = weightsvc.save(Tied(False), "net")
    with pytest.raises(MismatchError, match="head/weight, tied to table/weight"):
        weightsvc.restore(Tied(), saved)
    with pytest.warns(UserWarning, match="in the source the two differ"):
        assert weightsvc.restore(Tied(), saved, strict=False).unused == ["head/weight"]


def test_what_looks_at_a_parameters_memory_sees_the_new_values():
    saved, viewed, shared = weightsvc.save(original := Tied(), "net"), Tied(), Tied().share_memory()
    view = viewed.table.weight.detach()[5:]
    for module in (viewed, shared):
        weightsvc.restore(module, saved)
    assert torch.equal(view, original.table.weight[5:])
    assert shared.table.weight.is_shared()


def test_a_pending_backward_pass_notices_the_change():
    module = nn.Linear(600, 600)
    loss = module(torch.ones(1, 600, requires_grad=True)).sum()
    weightsvc.restore(module, weightsvc.save(nn.Linear(600, 600), "net"))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "complex64", "bool", "uint16"])
def test_dtypes_and_strides_are_kept(dtype):
    values = {"turned": counting(2, 3, dtype=dtype), "scalar": counting(start=3, dtype=dtype)}
    values["empty"] = counting(0, 2, dtype=dtype)
    module = nn.Module()
    for name, value in values.items():
        empty = torch.empty(value.shape[::-1], dtype=getattr(torch, dtype))
        module.register_buffer(name, empty.t())
    weightsvc.restore(module, values)
    assert module.turned.stride() == (1, 2)
    assert module.turned.to(torch.complex64).tolist() == values["turned"].astype(complex).tolist()
    for name, value in weightsvc.save(module, "net").read().items():
        assert_same(value, values[name])


def test_an_export_has_the_keys_that_pytorch_takes(tmp_path):
    for is_tied in (False, True):
        weightsvc.save(original := Tied(is_tied), "net").export(path := tmp_path / f"{is_tied}.safetensors")
        (module := Tied(is_tied)).load_state_dict(safetensors.torch.load_file(path))
        assert_equal(module, original)


def test_transformers_takes_an_export_and_gives_a_source(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11, n_positions=4)
    original = transformers.GPT2LMHeadModel(config)
    files = {"config.json": config.to_json_string().encode()}
    weightsvc.save(original, "gpt", files=files).export(f"{tmp_path}/ours/")
    assert_equal(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "ours"), original)
    original.save_pretrained(tmp_path / "theirs")
    weightsvc.restore(module := on_meta(lambda: transformers.GPT2LMHeadModel(config)), tmp_path / "theirs")
    assert_equal(module, original)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda module: torch.compile(module, backend="eager")])
def test_wrappers_are_no_part_of_a_name(wrap, tmp_path):
    def build():
        return wrap(nn.ModuleDict({"module": wrap(nn.Linear(2, 2))}))

    saved = weightsvc.save(original := build(), "net")
    assert [variable.key for variable in saved.values()] == ["module.weight", "module.bias"]
    torch.save(original.state_dict(), tmp_path / "wrapped.pt")
    for source in (saved, tmp_path / "wrapped.pt"):
        weightsvc.restore(module := build(), source)
        assert_equal(module, original)


def test_a_mapping_of_tensors_keeps_its_keys_and_strict_mode_sees_through_the_dots():
    original = nn.Sequential(nn.Linear(2, 2)).bfloat16()
    saved = weightsvc.save(dict(original.named_parameters()), "net")
    assert {name: saved[name].key for name in saved} == {"0/weight": "0.weight", "0/bias": "0.bias"}
    weightsvc.restore((module := nn.Sequential(nn.Linear(2, 2)).bfloat16()).state_dict(), saved)
    assert_equal(module, original)
    with pytest.raises(MismatchError, match=r"left over .* '0/bias'"):
        weightsvc.restore(nn.Sequential(nn.Linear(2, 2, bias=False)).bfloat16(), saved)
    nested = weightsvc.save({"model": original.state_dict(), "epoch": 3}, "net")
    assert weightsvc.restore(module, nested, "model").unused == ["epoch"]


def test_what_stays_on_the_meta_device_is_named():
    module = on_meta(lambda: nn.Linear(2, 2))
    module.register_buffer("positions", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(MismatchError, match="Cannot save 'weight': it is on the meta device"):
        weightsvc.save(module, "net")
    with pytest.raises(MismatchError, match="Cannot resize 'bias'"):
        weightsvc.restore(module, {"bias": counting(1)}, resize={"bias": "overlap"}, strict=False)
    state = nn.Linear(2, 2).state_dict()
    with pytest.raises(MismatchError, match=r"positions +it would stay on the meta device"):
        weightsvc.restore(module, state)
    assert module.weight.is_meta
    report = weightsvc.restore(module, {"weight": counting(2, 2)}, strict=False)
    assert report.missing == ["bias", "positions"]
    assert weightsvc.restore(module, state, {"": "", "positions": None}).missing == []


def test_the_meta_device_is_left_by_all_or_by_none():
    module = on_meta(lambda: nn.Linear(2, 2))
    watcher = weakref.ref(module.bias)
    with pytest.raises(MismatchError, match="Cannot move 'bias' off the meta device"):
        weightsvc.restore(module, nn.Linear(2, 2).state_dict())
    assert module.weight.is_meta
    assert watcher().is_meta


def test_a_file_may_lack_the_counters_of_normalizations():
    state = (original := nn.BatchNorm1d(2)).state_dict()
    del state["num_batches_tracked"]
    report = weightsvc.restore(module := on_meta(lambda: nn.BatchNorm1d(2)), state)
    assert report.skipped == ["num_batches_tracked"]
    assert_equal(module, original)


def test_parents_are_all_that_a_module_still_holds():
    first, second = (weightsvc.save(nn.Linear(2, 2), "net") for _ in range(2))
    weightsvc.restore(module := nn.Linear(2, 2), first)
    weightsvc.restore(module, second, {"bias": "bias"})
    assert parents_of(module) == ["net:1", "net:2"]
    weightsvc.restore(module, second)
    assert parents_of(module) == ["net:2"]


def test_modules_of_inference_mode_and_expanded_buffers_are_restored():
    with torch.inference_mode():
        module = nn.Module()
        module.register_buffer("ids", torch.zeros(3).expand(2, 3))
    weightsvc.restore(module, {"ids": np.tile(counting(3), (2, 1))})
    assert module.ids.tolist() == [[0, 1, 2]] * 2
    with pytest.raises(MismatchError, match="'ids' is expanded"):
        weightsvc.restore(module, {"ids": counting(2, 3, start=5)})
    assert module.ids.tolist() == [[0, 1, 2]] * 2


def test_what_cannot_be_done_is_said():
    module = nn.Linear(2, 2)
    saved = weightsvc.save(module, "net")
    with pytest.raises(FormatError, match="`restore` assigns to it in place"):
        weightsvc.restore_tree(module, saved)
    with pytest.raises(FormatError, match="optimizer=True takes a compiled Keras model"):
        weightsvc.restore(module, saved, optimizer=True)
    module.register_buffer("graph", torch.eye(2).to_sparse())
    with pytest.raises(FormatError, match="'graph' in Linear is sparse"):
        weightsvc.save(module, "net")
