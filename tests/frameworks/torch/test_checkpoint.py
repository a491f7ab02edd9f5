"""RegistryWriter and RegistryReader in one process. test_sharded_runs.py has them on several ranks."""

import argparse
import copy
import io
import pickle
import sys

import numpy as np
import pytest

import weightsvc
from tests.frameworks.apart import only_with
from tests.frameworks.watched import Watched
from tests.values import counting

only_with("torch")

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

from weightsvc._frameworks.torch import filling
from weightsvc.torch.checkpoint import RegistryReader, RegistryWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled:UserWarning")


def save(state, target="run", **options):
    return dcp.save(state, storage_writer=RegistryWriter(target, **options)).storage_meta.checkpoint_id


def load(state, source="run:latest", **options):
    dcp.load(state, storage_reader=RegistryReader(source), **options)
    return state


def refusal(call, *arguments, **options):
    """Return the error that PyTorch has wrapped."""
    with pytest.raises(dcp.CheckpointException) as raised:
        call(*arguments, **options)
    return raised.value.failures[0][0]


def assert_equal(ours, theirs):
    """Check the values, and the types at every level."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_equal(ours[key], theirs[key])
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_equal(*pair)
    elif isinstance(ours, torch.Tensor | np.ndarray):
        assert (ours.dtype, ours.tolist()) == (theirs.dtype, theirs.tolist())
    else:
        assert ours == theirs


def training(seed, steps, optimizer=torch.optim.Adam):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    optimizer = optimizer(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": steps}
    for _ in range(steps):
        train(run)
    return run


def train(run):
    run["model"](torch.tensor(counting(5, 3)).sin()).square().sum().backward()
    run["optimizer"].step()
    run["optimizer"].zero_grad()
    run["scheduler"].step()
    return run["model"].state_dict()


def states_of(run):
    return {key: each.state_dict() if hasattr(each, "state_dict") else each for key, each in run.items()}


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
def test_a_version_has_what_save_stores_and_resumes_with_restore_tree(optimizer, tmp_path):
    run = training(0, 2, optimizer)
    assert save(run, "run:prod", metadata={"step": 2}) == "run:1"
    ours, plain = weightsvc.open("run:prod"), weightsvc.save(run, "plain")
    assert list(ours) == list(plain)
    assert ours.metadata == {"step": 2}
    assert [each.key for each in ours.values()] == [each.key for each in plain.values()]
    assert not weightsvc.diff(ours, plain).changed

    ours.export(tmp_path / "run.pt")
    pulled = torch.load(tmp_path / "run.pt")
    assert_equal(pulled["optimizer"], run["optimizer"].state_dict())
    weightsvc.restore(training(2, 0)["model"], "run:prod", "model")
    resumed, _ = weightsvc.restore_tree(training(1, 0, optimizer), "run:prod")
    assert resumed["step"] == 2
    for _ in range(2):
        assert_equal(train(resumed), train(run))


@pytest.mark.parametrize("kind", ["writer", "save", "pt", "folder", "mapping", "server"])
def test_any_source_resumes_a_run(kind, tmp_path, server):
    run = training(0, 2)
    source = {"pt": tmp_path / "run.pt", "folder": tmp_path / "run", "mapping": run}.get(kind, "run:1")
    if kind == "writer":
        save(run)
    elif kind == "server":
        source = f"{server.url}/{save(run, f'{server.url}/many-ranks')}"
    elif kind == "save":
        weightsvc.save(run, "run")
    elif kind == "pt":
        torch.save(states_of(run), source)
    elif kind == "folder":
        dcp.save(run, checkpoint_id=source)
    resumed = load(training(1, 1), source)
    assert_equal(states_of(resumed), states_of(run))
    for _ in range(2):
        assert_equal(train(resumed), train(run))


def test_the_state_dicts_of_get_state_dict_resume_both_ways():
    run = training(0, 2)
    save(dict(zip(("model", "optimizer"), get_state_dict(run["model"], run["optimizer"]), strict=True)))
    assert "optimizer/state/0/weight/exp_avg" in weightsvc.open("run:1")
    loaded, restored = training(1, 0), training(1, 0)
    model, optimizer = get_state_dict(loaded["model"], loaded["optimizer"])
    load({"model": model, "optimizer": optimizer})
    set_state_dict(loaded["model"], loaded["optimizer"], model_state_dict=model, optim_state_dict=optimizer)
    weightsvc.restore_tree({key: restored[key] for key in ("model", "optimizer")}, "run:1")
    wanted = train(run)
    assert_equal(train(loaded), wanted)
    assert_equal(train(restored), wanted)


def test_parameters_whose_names_are_numbers_keep_their_state():
    def fresh():
        model = nn.ParameterList([torch.ones(2)])
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = fresh()
    model[0].sum().backward()
    optimizer.step()
    save({"optimizer": get_state_dict(model, optimizer)[1]})
    _, restored = fresh()
    weightsvc.restore(restored, "run:1", "optimizer")
    assert_equal(restored.state_dict(), optimizer.state_dict())


def test_plain_values_come_back_exactly():
    values = {
        "none": None,
        "text": "caf\xe9",
        "numbers": [1, 2.5, True],
        "huge": 2**80,
        "pair": (0.9, 0.999),
        "empty": [],
        "names": ["a", "b"],
        "bytes": b"\0a\0",
        "set": {1, 2},
        "dtype": torch.bfloat16,
        "array": counting(2, 2),
        "scalar": np.float32(0.1),
        "generator": np.random.RandomState(0).get_state(),
        "tensors": (torch.ones(2), torch.zeros(0)),
        "arguments": argparse.Namespace(rate=0.1),
    }
    nested = {"by_number": {3: {"seen": 4}}, "rows": [{"a": 1}, {"a": 2}]}
    save(values | nested)
    fresh = dict.fromkeys(values, 0) | {"by_number": {3: {"seen": 0}}, "rows": [{"a": 0}, {"a": 0}]}
    assert_equal(load(fresh), values | nested)
    assert_equal(weightsvc.restore_tree(dict.fromkeys(values | nested), "run:1")[0], values | nested)


def test_tensors_of_any_layout_and_dtype_are_filled_in_place(monkeypatch):
    monkeypatch.setattr(filling, "_BATCH_BYTES", 40)
    whole = torch.tensor(counting(6, 5))
    state = {
        "turned": whole.T,
        "half": whole.bfloat16(),
        "flags": whole > 7,
        "one": whole[1, 1],
        "nothing": whole[:0],
        "column": whole[:1, 2],
        "complex": torch.complex(whole, whole).conj(),
    }
    save(state)
    fresh = {key: torch.zeros_like(value) for key, value in state.items()}
    assert_equal(load(dict(fresh)), state)
    assert_equal(fresh, state)
    assert_equal(load({"half": torch.zeros(6, 5)})["half"], whole)
    assert "lose their meaning" in str(refusal(load, {"complex": torch.zeros(6, 5)}))


def test_files_without_a_nest_and_arrays_fill_tensors(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    version = weightsvc.save(model, "tied")
    arrays = {key: value.numpy() for key, value in model.state_dict().items()}
    weightsvc.save(arrays, "arrays").export(tmp_path / "model.safetensors")
    in_nest = weightsvc.save({"model": model, "step": 1}, "run").scope("model")
    for source in (version, tmp_path / "model.safetensors", "arrays:1", arrays | {"step": 1}, in_nest):
        fresh = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        load(fresh.state_dict(), source)
        assert_equal(fresh.state_dict(), model.state_dict())
    np.savez(tmp_path / "counts.npz", step=7, seen=9)
    assert_equal(
        load({"step": 0, "seen": torch.tensor(0)}, tmp_path / "counts.npz"),
        {"step": 7, "seen": torch.tensor(9)},
    )


def test_only_what_is_asked_for_is_read():
    reader = Watched({"a": counting(4), "b": counting(4)})
    load(
        {"a": torch.zeros(4), "new": torch.zeros(1)},
        weightsvc.Checkpoint(reader),
        planner=dcp.DefaultLoadPlanner(allow_partial_load=True),
    )
    assert reader.batches == [["a"]]


def test_a_planner_can_build_the_state_from_the_metadata():
    state = {"model": {"a.weight": torch.ones(2)}, "groups": [{"rate": 0.1}]}
    save(state)
    built = {}
    _load_state_dict(built, RegistryReader("run:1"), no_dist=True, planner=_EmptyStateDictLoadPlanner())
    assert_equal(built, state)


class Halving(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        return value.bfloat16() if isinstance(value, torch.Tensor) else super().transform_object(item, value)


class Negating(dcp.DefaultLoadPlanner):
    def resolve_tensor(self, item):
        return torch.empty_like(super().resolve_tensor(item))

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(-tensor)


def test_planners_may_transform_the_values():
    planner = Halving(flatten_state_dict=False)
    dcp.save({"a.b": torch.ones(2), "step": 3}, storage_writer=RegistryWriter("run"), planner=planner)
    assert weightsvc.open("run:1")["a/b"].dtype.name == "bfloat16"
    loaded = load({"a.b": torch.zeros(2), "step": 0}, planner=Negating())
    assert_equal(loaded, {"a.b": -torch.ones(2), "step": 3})


class Trap:
    def __reduce__(self):
        return setattr, (Trap, "sprung", True)


@pytest.mark.filterwarnings("ignore:.*Trap|setattr|objects")
def test_a_source_runs_no_code(tmp_path):
    torch.save({"weight": torch.ones(2), "object": Trap()}, tmp_path / "a.pt")
    dcp.save({"weight": torch.ones(2), "object": Trap()}, checkpoint_id=tmp_path / "folder")
    for source in (tmp_path / "a.pt", tmp_path / "folder"):
        state = {"weight": torch.zeros(2), "object": None}
        assert "'object'" in str(refusal(load, state, source))
        assert not state["weight"].any()
    pickled = io.BytesIO()
    torch.save(Trap(), pickled)
    weightsvc.save({"object": pickled.getvalue()}, "run")
    assert load({"object": None}) == {"object": pickled.getvalue()}
    assert not hasattr(Trap, "sprung")


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (sys.exit, "only its own code"),
        (torch.ones(2).to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "meta device"),
    ],
)
def test_what_cannot_be_stored_is_refused(value, why):
    assert why in str(refusal(save, {"weight": torch.ones(2), "other": value}))
    assert not weightsvc.connect().models()


def test_a_stream_of_bytes_comes_back(tmp_path):
    stream = io.BytesIO(b"losses")
    stream.seek(2)
    version = weightsvc.open(save({"weight": torch.ones(2), "log": stream}))
    version.export(tmp_path / "a.pt")
    for state in (
        load({"log": io.BytesIO()}),
        weightsvc.restore_tree({"weight": torch.zeros(2), "log": io.BytesIO()}, version)[0],
        torch.load(tmp_path / "a.pt", weights_only=False),
    ):
        assert (state["log"].getvalue(), state["log"].tell()) == (b"losses", 2)


def test_paths_and_urls_may_be_the_keys_of_plain_values():
    offsets = {"/data/a.txt": 3, "s3://bucket/b": {"line": 4}, "": 5}
    save({"weight": torch.ones(2), "offsets": offsets})
    fresh = {"/data/a.txt": 0, "s3://bucket/b": {"line": 0}, "": 0}
    assert_equal(load({"offsets": fresh}), {"offsets": offsets})


def test_partial_leaves_out_a_foreign_object():
    save({"weight": torch.ones(2), "other": sys.exit}, partial=True)
    assert list(weightsvc.open("run:1")) == ["weight"]


def test_keys_that_give_one_name_are_refused():
    assert "two paths" in str(refusal(save, {"a.b": torch.ones(2), "a/b": torch.ones(2)}))
    assert "nothing to save" in str(refusal(save, {}))


def test_a_fresh_optimizer_is_not_left_without_its_state():
    save(training(0, 2))
    fresh = training(1, 0)
    before = copy.deepcopy(fresh["model"].state_dict())
    assert "get_state_dict" in str(refusal(load, fresh))
    assert_equal(fresh["model"].state_dict(), before)


def test_a_source_that_cannot_be_opened_gives_its_own_error():
    assert isinstance(refusal(load, {"a": torch.ones(1)}, "absent:1"), weightsvc.NotFoundError)
    assert "needs a source" in str(refusal(load, {"a": torch.ones(1)}, None))
    assert "needs a target" in str(refusal(save, {"a": torch.ones(1)}, None))
    with pytest.raises(weightsvc.NotFoundError):
        RegistryReader("absent:1").read_metadata().state_dict_metadata  # noqa: B018


def test_one_writer_and_one_reader_serve_many_calls():
    writer, reader = RegistryWriter(), RegistryReader()
    for number in (1, 2):
        dcp.save({"step": number}, storage_writer=writer, checkpoint_id="run:last", use_collectives=False)
        dcp.load(state := {"step": 0}, storage_reader=reader, checkpoint_id="run:last")
        assert state == {"step": number}
    assert RegistryWriter.validate_checkpoint_id("run:prod")
    assert not RegistryWriter.validate_checkpoint_id("/some/folder")


def test_files_and_parents_are_kept_and_the_writer_holds_no_token(server, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", server.url)
    base = weightsvc.save({"a": counting(2)}, "base-of-ranks")
    writer = RegistryWriter("tuned-by-ranks", files={"model/config.json": b"{}"}, parents=base)
    dcp.save({"model": {"a": torch.ones(2)}}, storage_writer=pickle.loads(pickle.dumps(writer)))
    assert dict(weightsvc.open("tuned-by-ranks:1").files) == {"model/config.json": b"{}"}
    assert dict(weightsvc.open("tuned-by-ranks:1").scope("model").files) == {"config.json": b"{}"}
    changed = weightsvc.save(
        weightsvc.open("tuned-by-ranks:1"), "changed-config", files={"model/config.json": b"[]"}
    )
    assert dict(changed.scope("model").files) == {"config.json": b"[]"}
    assert list(weightsvc.connect().versions("tuned-by-ranks")[0].parents) == ["base-of-ranks:1"]
    monkeypatch.setenv("WEIGHTSVC_TOKEN", "made-up-token")
    assert b"made-up-token" not in pickle.dumps(RegistryWriter("run"))


class Rescaled(nn.Linear):
    """A layer whose first version stored half of each weight."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_a_module_counts_as_current_since_the_planner_drops_its_version():
    saved, fresh = Rescaled(2, 2), Rescaled(2, 2)
    save({"model": saved})
    weightsvc.restore(fresh, "run:1", "model")
    assert_equal(fresh.state_dict(), saved.state_dict())
