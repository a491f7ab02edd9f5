"""Exports for PyTorch: the files that `torch.load` takes, and the keys that `load_state_dict` needs."""

import argparse
import collections
import pathlib
import warnings

import numpy as np
import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.formats import foreign, torch_files
from tests.values import assert_same, counting
from weightsvc import FormatError
from weightsvc._checkpoint.memory import checkpoint_from_entries, entries_for
from weightsvc._checkpoint.nests import Foreign, Leaf, Special, nest_entries, nest_of, read_nest
from weightsvc._checkpoint.reader import Entry


@pytest.fixture
def training(tmp_path):
    """A version that was pushed from a training checkpoint."""
    state = {"model": {"head.weight": torch_files.tensor(counting(2, 3))}, "epoch": 7, "betas": (0.9, None)}
    (tmp_path / "in.pt").write_bytes(torch_files.archive(state))
    return weightsvc.save(weightsvc.open(tmp_path / "in.pt"), "run")


def with_nest(nest, values):
    return checkpoint_from_entries("the test's", entries_for(values) | nest_entries(nest))


@pytest.mark.parametrize("name", ["out.pt", "out.pth", "out.bin", "OUT.CKPT", "out/"])
def test_a_training_checkpoint_comes_back(name, training, tmp_path):
    run_cli("pull", "run:1", f"{tmp_path}/{name}")
    back = weightsvc.open(tmp_path / name)
    assert nest_of(back) == nest_of(training)
    assert nest_of(back)["epoch"] == 7
    assert_same(back["model/head/weight"][...], counting(2, 3))


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz", "out.h5", "out.index"])
def test_other_formats_need_partial_or_a_scope_without_plain_values(name, training, tmp_path):
    with pytest.raises(FormatError, match="run:1: its plain values, such as an epoch"):
        training.export(tmp_path / name)
    assert not (tmp_path / name).exists()
    training.scope("model").export(tmp_path / name)
    assert list(weightsvc.open(tmp_path / name)) == ["head/weight"]
    training.export(tmp_path / name, partial=True)
    assert list(weightsvc.open(tmp_path / name)) == ["model/head/weight"]


def test_a_file_with_only_plain_values_comes_back(tmp_path):
    state = {"last_epoch": 3, "base_lrs": [0.1]}
    (tmp_path / "scheduler.pt").write_bytes(torch_files.archive(state))
    weightsvc.save(weightsvc.open(tmp_path / "scheduler.pt"), "run").export(tmp_path / "out.pt")
    assert weightsvc.restore_tree({"last_epoch": 0, "base_lrs": []}, tmp_path / "out.pt")[0] == state


def test_a_nest_is_parsed_once_and_what_is_restored_is_a_copy():
    state = collections.OrderedDict(rates=[0.1], seed=bytearray(b"a"))
    state._metadata = {"": {"version": 1}}
    checkpoint = with_nest({"state": state}, {})
    assert nest_of(checkpoint) is nest_of(checkpoint)
    restored = read_nest(nest_of(checkpoint, "state"), checkpoint)
    for part in (restored["rates"], restored["seed"], restored._metadata[""]):
        part.clear()
    again = nest_of(checkpoint, "state")
    assert (again, again._metadata) == (state, state._metadata)


def test_a_push_keeps_the_plain_values_of_a_distributed_checkpoint(tmp_path):
    objects = {
        "step": 7,
        "param_groups.0.lr": 0.5,
        "param_groups.0.params": [0],
        "gaps.1": 1,
        "far.9999": 1,
        "milestones.30": 1,
        "pair": (torch_files.tensor(counting(2)), 3),
    }
    paths = {
        "param_groups.0.lr": ("param_groups", 0, "lr"),
        "param_groups.0.params": ("param_groups", 0, "params"),
        "gaps.1": ("gaps", 1),
        "far.9999": ("far", 9999),
        "milestones.30": ("milestones", "30"),
        "w.0": ("w", "0"),
    }
    source = foreign.write_distributed(tmp_path, {"w.0": counting(2, 3)}, objects, paths)
    assert nest_of(weightsvc.save(weightsvc.open(source), "run")) == {
        "w": {"0": Leaf("w.0")},
        "step": 7,
        "param_groups": [{"lr": 0.5, "params": [0]}],
        "gaps": [{}, 1],
        "far": {9999: 1},
        "state": {},
        "milestones": {30: 1},
        "pair": (Leaf("pair.0"), 3),
    }


def test_a_tensorflow_checkpoint_is_not_written_behind_a_file(tmp_path):
    (tmp_path / "last.ckpt").write_bytes(b"older")
    with pytest.raises(FormatError, match="would be read in its place"):
        weightsvc.save({"w": counting(2)}, "net").export(tmp_path / "last.ckpt")


def test_objects_are_named_and_their_tensors_need_partial(tmp_path):
    checkpoint = with_nest({"w": Leaf("w"), "loss": Foreign("my.Loss")}, {"w": 1.0, "loss/weight": 2.0})
    with pytest.raises(FormatError, match=r"'loss/weight' \(it was part of an object"):
        checkpoint.export(tmp_path / "out.pt")
    with pytest.warns(UserWarning, match=r"my\.Loss"):
        checkpoint.export(tmp_path / "out.pt", partial=True)
    assert list(nest_of(weightsvc.open(tmp_path / "out.pt"))) == ["w"]


def test_a_stored_nest_cannot_name_a_function(tmp_path):
    with pytest.raises(FormatError, match="Cannot write"):
        with_nest({"w": Leaf("w"), "x": Special("torch.dtype", "load")}, {"w": 1.0}).export(tmp_path / "o.pt")


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_a_tied_tensor_without_a_nest_gets_all_its_keys(name, tmp_path):
    [(stored, values)] = entries_for({"w": counting(2)}).items()
    entry = Entry("a/w", "a.w", stored.dtype, stored.shape, stored.parts, aliases=("b/c/w",))
    checkpoint = checkpoint_from_entries("the test's", {entry: values}, "pytorch")
    checkpoint.export(tmp_path / name)
    back = weightsvc.open(tmp_path / name)
    assert {each.name: each.key for each in back.values()} == {"a/w": "a.w", "b/c/w": "b.c.w"}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def pushed_and_pulled(path):
    back = path.with_stem("back")
    run_cli("push", path, "run")
    run_cli("pull", "run:latest", back)
    return back


@pytest.mark.slow
@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_every_dtype_and_plain_value(mmap, torch, tmp_path):
    dtypes = ["float64", "float16", "bfloat16", "bool", "int8", "uint16", "complex64", "float8_e4m3fn"]
    tensors = {name: torch.arange(6).reshape(3, 2).t().to(getattr(torch, name)) for name in dtypes}
    tensors |= {"empty": torch.ones(2, 0), "scalar": torch.tensor(3.0)}
    plain = {
        (1, "a"): [None, True, 2**70, -0.5, 1j, "é", b"\xff", bytearray(b"a"), {1, 2}, (), [], {}],
        7: [collections.Counter([3, 3]), torch.float16, torch.device("cuda:1"), torch.Size([2, 3])],
    }
    torch.save([tensors, plain, torch.nn.Parameter(torch.ones(2))], tmp_path / "in.pt")
    back_tensors, back_plain, parameter = torch.load(pushed_and_pulled(tmp_path / "in.pt"), mmap=mmap)
    assert repr(back_plain) == repr(plain)
    assert repr(back_tensors) == repr(tensors)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in back_tensors.values())
    assert (type(parameter), parameter.requires_grad) == (torch.nn.Parameter, True)


@pytest.mark.slow
def test_what_needed_a_full_unpickler_comes_back_too(torch, tmp_path):
    others = [np.random.RandomState(0).get_state(), collections.deque([1], 3)]
    others.append(argparse.Namespace(data=pathlib.Path("data"), dtype=torch.float32))
    torch.save({"w": torch.ones(1), "others": others}, tmp_path / "in.pt")
    back = torch.load(pushed_and_pulled(tmp_path / "in.pt"), weights_only=False)
    assert repr(back["others"]) == repr(others)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantised_tensors_come_back(torch, tmp_path):
    dense = torch.eye(2, 3)
    tensors = [
        dense.to_sparse(),
        dense.to_sparse_csr(),
        torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
    ]
    tensors.append(
        torch.quantize_per_channel(dense, torch.tensor([0.1, 0.3]), torch.arange(2), 0, torch.qint8)
    )
    torch.save(tensors, tmp_path / "in.pt")
    assert repr(torch.load(pushed_and_pulled(tmp_path / "in.pt"))) == repr(tensors)


def tied_model(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3)), nn.BatchNorm1d(3), nn.Sequential(nn.Linear(3, 3)))
    model[2][0].weight = model[0][0].weight
    return model


@pytest.mark.slow
@pytest.mark.parametrize("way", ["torch.save", "weightsvc.save"])
def test_a_loop_resumes_bit_for_bit(way, torch, tmp_path):
    def start():
        model = tied_model(torch)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(model, optimizer, scheduler):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(4, 3)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return model.state_dict()

    run, plain = start(), {"epoch": 7}
    train(**run)
    plain["rng"] = torch.get_rng_state()
    if way == "torch.save":
        torch.save({key: each.state_dict() for key, each in run.items()} | plain, tmp_path / "in.pt")
        pushed_and_pulled(tmp_path / "in.pt")
    else:
        weightsvc.save(run | plain, "run").export(tmp_path / "back.pt")
    expected = train(**run)

    resumed, back = start(), torch.load(tmp_path / "back.pt")
    for key, each in resumed.items():
        each.load_state_dict(back[key])
    torch.set_rng_state(back["rng"])
    assert (back["epoch"], type(back["epoch"])) == (7, int)
    assert back["model"]._metadata == expected._metadata
    torch.testing.assert_close(train(**resumed), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("scope", ["", "2", "model"])
def test_tied_weights_pass_load_state_dict(suffix, scope, torch, tmp_path):
    from safetensors.torch import load_file

    saved, model = tied_model(torch), tied_model(torch)
    version = weightsvc.save({"model": saved, "step": 1} if scope == "model" else saved, "net")
    version.scope(scope).export(path := tmp_path / f"out{suffix}")
    if scope == "2":
        saved, model = saved[2], model[2]
    model.load_state_dict(torch.load(path) if suffix == ".pt" else load_file(path))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_lightning_resumes_from_a_pulled_checkpoint(torch, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        lightning = pytest.importorskip("lightning")

    class Network(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            loss = self.layer(batch).square().sum()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def fit(epochs, path=None):
        callback = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "run", monitor="loss")
        options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
        with warnings.catch_warnings(action="ignore"):
            trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], **options)
            trainer.fit(model := Network(0.2), torch.utils.data.DataLoader(torch.eye(3)), ckpt_path=path)
        return trainer, model.state_dict()

    fit(2)[0].save_checkpoint(tmp_path / "last.ckpt")
    back = pushed_and_pulled(tmp_path / "last.ckpt")
    assert repr(torch.load(back)) == repr(torch.load(tmp_path / "last.ckpt"))
    assert Network.load_from_checkpoint(back).hparams.rate == 0.2
    torch.testing.assert_close(fit(4, back)[1], fit(4, tmp_path / "last.ckpt")[1], rtol=0, atol=0)
