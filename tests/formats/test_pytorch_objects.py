"""What PyTorch's files hold beside tensors in containers: plain values, arrays, modules and other objects."""

import argparse
import collections
import json
import pathlib
import pickle
import random
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest

import weightsvc
from tests.formats.damage import mutate, zipped
from tests.formats.torch_files import Call, archive, pickled, tensor
from tests.values import assert_same, counting
from weightsvc import FormatError, LimitError, WeightsvcError
from weightsvc._checkpoint.nests import Foreign, Leaf, nest_of, read_nest

KERNEL = counting(3, 4)
ARRAYS = {
    "mean": counting(2, 3),
    "transposed": counting(2, 3).T,
    "permuted": counting(2, 3, 4).transpose(1, 0, 2),
    "empty": counting(0, 2),
    "narrow": counting(2).astype(ml_dtypes.bfloat16),
    "classes": np.array(["cat", "caf\xe9"]),
    "labels": np.array(["a", "bc"], object),
    "codes": np.array([b"a", b"bc"]),
}
PLAIN = {
    "epoch": 7,
    "groups": [{"lr": 0.125, "betas": (0.9, 0.999), "fused": None, "amsgrad": False}],
    "empty": [{}, [], (), set(), "", b""],
    "keys": {0: "int", "0.5": "text", (1, "a"): "tuple", None: float("inf")},
    "milestones": collections.Counter([3, 3, 5]),
    "window": collections.deque([1.5], maxlen=4),
    "sets": [{1, "a"}, frozenset([2])],
    "small": [b"\xff", bytearray(b"a"), 1j, 2**70, pathlib.Path("/a/b"), np.dtype("f4")],
    "arguments": argparse.Namespace(rate=0.1),
}
SCRIPT = b'class Net(Module):\n  __parameters__ = ["weight", "bias", ]\n  __buffers__ = ["mean", ]\n'


@pytest.fixture
def opened(tmp_path):
    def write_and_open(data):
        (tmp_path / "model.pt").write_bytes(data)
        return weightsvc.open(tmp_path / "model.pt")

    return write_and_open


def with_pickle(code):
    return zipped({"archive/data.pkl": code})


def module(parameters=(), buffers=(), modules=(), **others):
    members = {"_parameters": dict(parameters), "_buffers": dict(buffers), "_modules": dict(modules)}
    return Call("net.Net", (), members | others)


def whole_model():
    shared = module({"weight": tensor(KERNEL), "bias": None})
    return module(
        buffers={"mean": tensor(KERNEL), "cache": tensor(KERNEL)},
        modules={"a": shared, "b": shared, "none": None},
        _non_persistent_buffers_set=Call("__builtin__.set", (["cache"],)),
        attribute=tensor(KERNEL),
    )


def scripted_model():
    inner = Call("__torch__.Net", (), {"weight": tensor(KERNEL), "bias": None, "flat": [tensor(KERNEL)]})
    return Call("__torch__.Net", (), {"inner": inner, "mean": tensor(KERNEL), "attribute": tensor(KERNEL)})


def description_of_weights():
    numbers = {"sizes": [{"as_int": 4}, {"as_int": 2}], "strides": [{"as_int": 1}, {"as_int": 4}]}
    meta = {"dtype": 7, "layout": 7, "storage_offset": {"as_int": 4}, **numbers}
    return json.dumps({"config": {"fc.weight": {"path_name": "weight_0", "tensor_meta": meta}}}).encode()


def exported(**descriptions):
    members = {f"net/data/weights/{name}_weights_config.json": text for name, text in descriptions.items()}
    return zipped({"net/archive_format": b"pt2", "net/data/weights/weight_0": KERNEL.tobytes(), **members})


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_push_keeps_plain_values_and_arrays(opened, protocol):
    state = collections.OrderedDict(ARRAYS)
    state._metadata = {"": {"version": 2}}
    saved = {**PLAIN, "state": state, "best": np.float32(0.5), "swapped": np.array([1, 2], ">i4")}
    version = weightsvc.save(opened(with_pickle(pickle.dumps(saved, protocol))), "run")
    assert list(version) == [*(f"state/{name}" for name in ARRAYS), "swapped"]

    back = read_nest(nest_of(version), version)
    assert (back["best"], back["swapped"].tolist()) == (0.5, [1, 2])
    assert back["state"]._metadata == state._metadata
    for name, array in ARRAYS.items():
        assert (back["state"][name].dtype, back["state"][name].tolist()) == (array.dtype, array.tolist())
    for name, value in PLAIN.items():
        assert (type(back[name]), back[name]) == (type(value), value)


@pytest.mark.parametrize(
    "scalar", [np.float32(0.1), np.uint64(2**63), np.bool_(True), np.str_("a"), ml_dtypes.bfloat16(1.5)]
)
def test_a_scalar_of_numpy_keeps_its_type(opened, scalar):
    checkpoint = opened(with_pickle(pickle.dumps({"best": scalar, np.int64(2): "key"})))
    back = read_nest(nest_of(checkpoint), checkpoint)
    assert (type(back["best"]), back) == (type(scalar), {"best": scalar, 2: "key"})


def test_the_version_of_pytorch_is_kept_as_text(opened):
    assert nest_of(opened(archive([Call("torch.torch_version.TorchVersion", ("2.1.0",))]))) == ["2.1.0"]


@pytest.mark.parametrize("settings", [{"activation": Call("a.Relu")}, {Call("a.Relu"): 1}])
def test_a_class_is_left_out_with_a_warning(opened, settings):
    with pytest.warns(UserWarning, match=r"left out: 'a\.Relu'"):
        opened(archive({"w": tensor(KERNEL), "hyper_parameters": settings}))


def test_a_dict_that_holds_itself_is_read_once(opened):
    config = {"mean": counting(2)}
    config["self"] = config
    with pytest.warns(UserWarning, match="a container within itself"):
        assert list(opened(with_pickle(pickle.dumps({"config": config})))) == ["config/mean"]


def test_a_whole_model_has_the_keys_of_its_state_dict(opened):
    assert [each.key for each in opened(archive(whole_model())).values()] == ["mean", "a.weight", "b.weight"]
    checkpoint = opened(archive({"model": whole_model(), "epoch": 2}))
    assert nest_of(checkpoint, "model/a") == {"weight": Leaf("model/a.weight")}


def test_a_module_that_holds_itself_is_refused(opened):
    model = whole_model()
    model.state["_modules"]["self"] = model
    with pytest.raises(LimitError, match="256 levels"):
        opened(archive(model))


def test_objects_with_tensors_bar_neither_the_rest_nor_a_push(opened):
    saved = {
        "state_dict": {"w": tensor(KERNEL)},
        "hyper_parameters": {"loss": whole_model()},
        "optimizer": Call("optim.Adam", (), {"state": [tensor(KERNEL)]}),
        "average": Call("net.Average", (), {"model": module({"w": tensor(KERNEL)}), "decay": 0.9}),
    }
    with pytest.warns(UserWarning, match=r"'net\.Net', 'optim\.Adam', 'net\.Average'"):
        version = weightsvc.save(opened(archive(saved)), "net")
    assert list(version) == ["state_dict/w", "average/model/w"]
    assert nest_of(version, "optimizer") == Foreign("optim.Adam")


@pytest.mark.parametrize(
    "lost",
    [
        {"w": Call("torch._utils._rebuild_wrapper_subclass", ())},
        {"fc.weight": Call("library.Packed", (tensor(KERNEL),))},
        module(modules={"conv": Call("library.Conv", (), (tensor(KERNEL), 3))}),
        module(packed=Call("torch.ScriptObject", (), (tensor(KERNEL),))),
    ],
)
def test_a_weight_that_only_code_could_rebuild_stops_a_push(opened, lost):
    with pytest.raises(FormatError, match=r"'lost/.*code could rebuild.*partial=True"):
        weightsvc.save(opened(archive({"w": tensor(KERNEL), "lost": lost})), "net")


def test_torchscript_has_only_its_parameters_and_buffers(opened):
    code = {"code/__torch__.py": SCRIPT}
    assert list(opened(archive(scripted_model(), **code))) == ["mean", "inner/weight"]
    with pytest.raises(FormatError, match="frozen"):
        opened(archive(Call("__torch__.Net", (), {}), **code))


def test_archives_of_torch_export(opened):
    weights = description_of_weights()
    assert_same(opened(exported(model=weights))["fc.weight"][...], KERNEL[1:].T)
    assert list(opened(exported(a=weights, b=weights))) == ["a/fc/weight", "b/fc/weight"]
    with pytest.raises(FormatError, match="no state_dict"):
        opened(exported())
    state = archive({"w": tensor(KERNEL)})
    for older in (
        {"net/archive_format": b"pt2", "net/data/weights/model.pt": state},
        {"serialized_exported_program.json": b"{}", "serialized_state_dict.pt": state},
    ):
        assert list(opened(zipped(older | {"serialized_constants.pt": state}))) == ["w"]


def test_fuzzing_gives_our_errors_or_values(opened, fuzz_rounds):
    """The damage is done before packing, or the checksums would stop it ahead of the parsers."""
    storages = {f"archive/data/{key}": KERNEL.tobytes() for key in range(9)}
    models = pickled([whole_model(), scripted_model()])[0]

    def with_code(code, script=SCRIPT):
        return zipped({"archive/data.pkl": code, "archive/code/__torch__.py": script, **storages})

    samples = [
        *((pickle.dumps([PLAIN, ARRAYS], protocol), with_pickle) for protocol in (2, 5)),
        (models, with_code),
        (SCRIPT, lambda script: with_code(models, script)),
        (description_of_weights(), lambda text: exported(model=text)),
    ]
    chance, rounds, refused = random.Random(0), fuzz_rounds, 0
    for _ in range(rounds):
        intact, pack = chance.choice(samples)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Objects in")
            try:
                checkpoint = opened(pack(mutate(intact, chance)))
                checkpoint.read()
                nest_of(checkpoint)
            except WeightsvcError:
                refused += 1
    assert 0 < refused < rounds


WITH_PYTORCH = """
import os, sys, warnings, torch, weightsvc
from torch import nn
from weightsvc._checkpoint.nests import nest_of, read_nest

os.chdir(sys.argv[1])
warnings.simplefilter("ignore")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(3, 3), nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3)
        self.b.weight, self.again, self.attribute = self.a.weight, self.a, torch.rand(3)
        self.register_buffer("cache", torch.rand(3), persistent=False)
        self.register_buffer("strided", torch.rand(4, 3).bfloat16().T[1:])
        self.register_buffer("empty", torch.rand(0))

    def forward(self, x):
        return self.norm(self.again(self.b(self.a(x)))) + self.cache + self.attribute


class FromXla:
    def __reduce_ex__(self, protocol):
        arguments = (torch.ones(2).numpy(), torch.bfloat16, "xla:0", False)
        return torch._utils._rebuild_device_tensor_from_numpy, arguments


def assert_comes_back(path, expected):
    version = weightsvc.save(weightsvc.open(path), "net")
    back = read_nest(nest_of(version), version)
    torch.testing.assert_close(back, expected, rtol=0, atol=0)
    return back


net, x = Net().eval(), torch.rand(2, 3)
for model in (net, torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 2)))):
    for options in ({}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}):
        torch.save(model, "whole.pt", **options)
        assert list(assert_comes_back("whole.pt", model.state_dict())) == list(model.state_dict())
for scripted in (torch.jit.script(net), torch.jit.trace(net, x)):
    scripted.save("script.pt")
    assert_comes_back("script.pt", torch.jit.load("script.pt").state_dict())
os.mkdir("exported")
torch.export.save(torch.export.export(net, (x,)), "exported/net.pt2")
assert_comes_back("exported", net.state_dict())

torch.save({"w": FromXla()}, "xla.pt")
assert_comes_back("xla.pt", {"w": torch.ones(2).bfloat16()})
others = [x.to_sparse(), x.to_sparse_csc(), torch.quantize_per_tensor(x, 0.1, 1, torch.qint8)]
others.append(torch.quantize_per_channel(x, torch.rand(2) + 0.1, torch.arange(2), 0, torch.quint8))
torch.save(others, "others.pt")
assert_comes_back("others.pt", others)

torch.serialization.set_crc32_options(False)
small = [torch.bfloat16, torch.device("cuda:1"), torch.device("cpu"), x.shape]
torch.save({"small": small, "state": net.state_dict(), "parameter": net.a.bias}, "unchecked.pt")
checkpoint = weightsvc.open("unchecked.pt")
back = read_nest(nest_of(checkpoint), checkpoint)
assert back["small"] == small and back["state"]._metadata == net.state_dict()._metadata
assert isinstance(back["parameter"], nn.Parameter) and torch.equal(back["parameter"], net.a.bias)
"""


@pytest.mark.slow
def test_what_pytorch_itself_saves_comes_back(tmp_path):
    # TorchScript needs the source of a class in a file.
    (tmp_path / "saving.py").write_text(WITH_PYTORCH)
    subprocess.run([sys.executable, tmp_path / "saving.py", tmp_path], check=True, timeout=300)
