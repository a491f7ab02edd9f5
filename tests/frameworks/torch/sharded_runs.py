"""Sharded runs that are saved on some ranks and resumed on others, with both ways of saving.

`python -m tests.frameworks.torch.sharded_runs DIRECTORY SERVER` runs each group of ranks once. A rank writes
the outcome of each check into that directory, where test_sharded_runs.py finds it.
"""

import datetime
import multiprocessing
import os
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import weightsvc
from tests.values import counting
from weightsvc._frameworks import meshes
from weightsvc._store.version_reader import VersionReader
from weightsvc.torch.checkpoint import RegistryReader, RegistryWriter

LAYOUTS = ("fsdp", "hsdp", "fsdp-tp")
TABLE = torch.tensor(counting(6, 4))


class Run:
    """A model with Adam. With 4 ranks, the last layer has fewer rows than there are ranks."""

    def __init__(self, layout, seed, optimizer=torch.optim.Adam):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 8), nn.Linear(8, 3))
        if layout == "fsdp":
            fully_shard(self.model, mesh=line())
        elif layout == "hsdp":
            fully_shard(self.model, mesh=square())
        elif layout == "fsdp-tp":
            mesh = square()
            parallelize_module(self.model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(self.model, mesh=mesh["outer"])
        self.optimizer = optimizer(self.model.parameters(), 0.1 if seed == 0 else 0.5, foreach=False)

    def train(self, steps):
        for _ in range(steps):
            self.model(torch.tensor(counting(4, 5)).sin()).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def state_dict(self):
        return dict(zip(self.objects(), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def assert_goes_on(self, optimizer=torch.optim.Adam):
        """Check that the next step is the third of a run that was never sharded or stopped."""
        ours = {key: whole(value) for key, value in self.train(1).model.state_dict().items()}
        torch.testing.assert_close(ours, dict(Run(None, 0, optimizer).train(3).model.state_dict()))


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def rows(tensor):
    return distribute_tensor(tensor, line(), [Shard(0)], src_data_rank=None)


def save(state, target, **options):
    return dcp.save(state, storage_writer=RegistryWriter(target), **options).storage_meta.checkpoint_id


def load(state, source):
    dcp.load(state, storage_reader=RegistryReader(source))
    return state


def server():
    return sys.argv[2]


def resume_in_every_way(layout, saved_as):
    by_writer, by_save = f"{saved_as}-writer:1", f"{saved_as}-save:1"
    run = Run(layout, 1)
    run.load_state_dict(load(run.state_dict(), by_writer))
    run.assert_goes_on()

    run = Run(layout, 1).train(1)
    load(run.objects(), by_save)
    run.assert_goes_on()

    for source in (by_writer, by_save):
        run = Run(layout, 1)
        weightsvc.restore_tree(run.objects(), source)
        run.assert_goes_on()

    run = Run(layout, 1)
    weightsvc.restore(run, by_writer)
    run.assert_goes_on()


# Four ranks.


def every_layout_is_saved_in_both_ways():
    for layout in LAYOUTS:
        run = Run(layout, 0).train(2)
        assert save(run.state_dict(), f"{layout}-writer") == f"{layout}-writer:1"
        by_save = weightsvc.save(run.objects(), f"{layout}-save").scope("model")
        by_writer = weightsvc.open(f"{layout}-writer:1").scope("model")
        assert not weightsvc.diff(by_save, by_writer).changed
        assert [each.parts for each in by_save.values()] == [each.parts for each in by_writer.values()]
    assert len(weightsvc.open("fsdp-writer:1")["model/3/weight"].parts) == 3
    assert len(weightsvc.open("fsdp-tp-writer:1")["model/0/weight"].parts) == 4


def one_mesh_resumes_another():
    resume_in_every_way("fsdp-tp", "hsdp")
    resume_in_every_way("hsdp", "fsdp-tp")


def a_server_takes_the_shards():
    save({"run": Run("fsdp", 0).train(2)}, f"{server()}/sharded-run:prod")


def nadam_is_saved():
    weightsvc.save(Run("fsdp", 0, torch.optim.NAdam).train(2).objects(), "nadam")


def ranks_may_have_nothing_or_their_own():
    rank = dist.get_rank()
    pair = DeviceMesh("cpu", [1, 2])
    state = {"table": distribute_tensor(TABLE, pair, [Shard(1)], src_data_rank=None)}
    if rank == 1:
        state["own"] = {"seen": 7}
    version = weightsvc.open(save(state, "uneven"))
    assert version["table"][...].tolist() == TABLE.tolist()
    assert version["own/seen"][...] == 7
    state["table"].to_local().zero_()
    load(state, "uneven:1")
    if rank in (1, 2):
        assert torch.equal(state["table"].full_tensor(), TABLE)


def a_sharded_tensor_is_saved():
    rank = dist.get_rank()
    shards = []
    for row in {0: [0, 4], 2: [2]}.get(rank, []):
        shards.append(
            sharded_tensor.Shard.from_tensor_and_offsets(TABLE[row : row + 2].clone(), [row, 0], rank)
        )
    state = {"table": sharded_tensor.init_from_local_shards(shards, 6, 4)}
    table = weightsvc.open(save(state, "sharded-tensor"))["table"]
    assert (len(table.parts), table[...].tolist()) == (3, TABLE.tolist())
    load(state, {"table": -TABLE})
    for shard in shards:
        assert torch.equal(shard.tensor, -TABLE[shard.metadata.shard_offsets[0] :][:2])


def uneven_strided_shards_are_boxes():
    def layer(seed):
        torch.manual_seed(seed)
        return nn.Linear(3, 10)

    def sharded(seed):
        mesh = square()
        return fully_shard(
            parallelize_module(layer(seed), mesh["inner"], ColwiseParallel()), mesh=mesh["outer"]
        )

    for version in (
        weightsvc.open(save({"model": sharded(0)}, "odd")),
        weightsvc.save({"model": sharded(0)}, "odd"),
    ):
        assert version["model/weight"][...].tolist() == layer(0).weight.tolist()
        loaded, restored = sharded(1), sharded(1)
        load({"model": loaded}, version)
        weightsvc.restore(restored, version, "model")
        for each in (loaded, restored):
            assert torch.equal(each.weight.full_tensor(), layer(0).weight)


def a_group_of_some_ranks_saves():
    pair = DeviceMesh("cpu", [2, 3])
    if dist.get_rank() >= 2:
        state = {"table": distribute_tensor(TABLE, pair, [Shard(0)], src_data_rank=None)}
        version = weightsvc.open(save(state, "pair", process_group=pair.get_group()))
        assert version["table"][...].tolist() == TABLE.tolist()
        restored, _ = weightsvc.restore_tree({"table": state["table"] * 0}, "pair:latest")
        assert torch.equal(restored["table"].full_tensor(), TABLE)


# Three ranks, and one.


def every_layout_resumes():
    for layout in LAYOUTS:
        resume_in_every_way("fsdp" if dist.get_world_size() > 1 else None, layout)


def a_server_gives_the_slices():
    load({"run": (run := Run("fsdp", 1))}, f"{server()}/sharded-run:prod")
    run.assert_goes_on()


def nadam_resumes():
    run = Run("fsdp", 1, torch.optim.NAdam)
    weightsvc.restore_tree(run.objects(), "nadam:1")
    run.assert_goes_on(torch.optim.NAdam)


def a_rank_reads_only_its_slices():
    first, second = Run("fsdp", 1), Run("fsdp", 1)
    calls = [
        lambda: load(first.state_dict(), "fsdp-writer:1"),
        lambda: weightsvc.restore_tree(first.state_dict(), "fsdp-writer:1"),
        lambda: weightsvc.restore_tree(second.objects(), "fsdp-save:1"),
    ]
    own = range(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    for call in calls:
        with mock.patch.object(VersionReader, "fill", autospec=True, side_effect=VersionReader.fill) as fill:
            call()
        requests = [request for each in fill.call_args_list for request, _ in each.args[1]]
        assert [selection for entry, selection in requests if entry.shape == (12, 5)] == [(own, range(5))] * 3


# Two ranks.


def cached_plans_give_new_versions():
    for number, state in enumerate([{"a": TABLE}, {"a": TABLE + 1}, {"a": TABLE.double()}, {"b": TABLE}], 1):
        sharded = {key: rows(value) for key, value in state.items()} | {"step": number}
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        version = weightsvc.open(save(sharded, "cached", planner=planner))
        assert (version.ref, version["step"][...]) == (f"cached:{number}", number)
        for key, value in state.items():
            assert torch.equal(torch.tensor(version[key][...]), value)


def saving_goes_on_in_the_background():
    for kind in AsyncCheckpointerType:
        for target in (kind.value, f"{server()}/background-{kind.value}"):
            state = {"table": rows(TABLE.clone()), "step": 3}
            writer = RegistryWriter(f"{target}:last", metadata={"step": 3}, files={"a.txt": b"a"})
            future = dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind)
            state["table"].to_local().zero_()
            assert future.result().storage_meta.checkpoint_id.endswith(":1")
            version = weightsvc.open(f"{target}:last")
            assert version["table"][...].tolist() == TABLE.tolist()
            assert (version.metadata, dict(version.files)) == ({"step": 3}, {"a.txt": b"a"})


def what_cannot_be_one_version_is_refused():
    state = {"table": rows(TABLE)}
    with pytest.raises(weightsvc.FormatError, match="use_collectives"):
        save(state, "refused", use_collectives=False)
    with pytest.raises(dcp.CheckpointException, match="shards of all ranks"):
        save(state, "refused", no_dist=True)
    with pytest.raises(dcp.CheckpointException, match="same model"):
        save(state, f"refused{dist.get_rank()}")
    with pytest.raises(dcp.CheckpointException, match="some of its shards"):
        save({"pair": (state["table"], 1)}, "refused")
    with mock.patch.dict(os.environ, WEIGHTSVC_REGISTRY=f"{sys.argv[1]}/own{dist.get_rank()}"):
        writer = RegistryWriter("refused")
    with pytest.raises(dcp.CheckpointException, match="one registry"):
        dcp.save(state, storage_writer=writer)
    with_gaps = distribute_tensor(TABLE, line(), [_StridedShard(1, split_factor=2)], src_data_rank=None)
    with pytest.raises(dcp.CheckpointException):
        save({"table": with_gaps}, "refused")
    with pytest.raises(dcp.CheckpointException, match="not the box"):
        load({"table": with_gaps}, {"table": TABLE})
    assert not [model for model in weightsvc.connect().models() if model.startswith("refused")]


class LateReader(RegistryReader):
    """On rank 1, it opens the tag only after that has moved to these values."""

    def __init__(self, source, values):
        super().__init__(source)
        self.source, self.values = source, values

    def read_metadata(self):
        if dist.get_rank() == 0:
            metadata = super().read_metadata()
        dist.barrier()
        if dist.get_rank() == 1:
            weightsvc.save(self.values, self.source)
            metadata = super().read_metadata()
        return metadata


def all_ranks_load_one_version_though_the_tag_moves():
    for source in ("moving:prod", f"{server()}/moving:prod"):
        save({"table": TABLE}, source)
        state = {"table": rows(TABLE * 0)}
        dcp.load(state, storage_reader=LateReader(source, {"table": -TABLE}))
        assert torch.equal(state["table"].full_tensor(), TABLE)
        with pytest.raises(dcp.CheckpointException, match="load again"):
            dcp.load(state, storage_reader=LateReader(source, {"table": TABLE * 2, "more": TABLE}))
        assert torch.equal(state["table"].full_tensor(), TABLE)


def all_ranks_restore_one_version_though_the_tag_moves():
    def open_late(source):
        """Let the tag move between the moments at which the ranks open it."""
        if "@" in source:
            return weightsvc.open(source)
        checkpoint = weightsvc.open(source)
        dist.barrier()
        if dist.get_rank() == 1:
            weightsvc.save({"table": -torch.tensor(checkpoint["table"][...])}, source)
            return weightsvc.open(source)
        return checkpoint

    class Holder:
        def __init__(self):
            self.state = {"table": rows(TABLE * 0)}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    for source in ("drifting:prod", f"{server()}/drifting:prod"):
        save({"table": TABLE}, source)
        module, holder = nn.ParameterDict({"table": rows(TABLE * 0)}), Holder()
        with mock.patch.object(meshes, "open_source", open_late):
            weightsvc.restore(module, source)
            dist.barrier()
            weightsvc.restore(holder, source)
            dist.barrier()
            tree, _ = weightsvc.restore_tree({"table": rows(TABLE * 0)}, source)
        for table in (module["table"], holder.state["table"], tree["table"]):
            assert table.full_tensor().tolist() in (TABLE.tolist(), (-TABLE).tolist())


def one_rank_alone_restores_a_number_but_no_tag():
    save({"table": TABLE}, "alone:prod")
    module = nn.ParameterDict({"table": rows(TABLE * 0)})
    if dist.get_rank() == 0:
        weightsvc.restore(module, "alone:prod", dry_run=True)
        store = dist.group.WORLD.get_group_store()
        timeout = store.timeout
        store.set_timeout(datetime.timedelta(seconds=0.1))
        with pytest.raises(weightsvc.UnavailableError, match="by its number"):
            weightsvc.restore(module, "alone:prod")
        store.set_timeout(timeout)
        assert not module["table"].to_local().any()
        weightsvc.restore(module, "alone:1")
    save({"table": -TABLE}, "alone:prod")
    with pytest.raises(weightsvc.NotFoundError):
        weightsvc.restore(module, "alone:absent")
    weightsvc.restore(module, "alone:prod")
    assert torch.equal(module["table"].full_tensor(), -TABLE)


def fused_experts_are_sharded():
    from tests.frameworks.torch import tiny_models

    def model(seed):
        torch.manual_seed(seed)
        return tiny_models.build("MixtralForCausalLM")

    def sharded(seed):
        return fully_shard(model(seed), mesh=line())

    wanted = model(0)
    files = {"model/config.json": wanted.config.to_json_string().encode()}
    dcp.save({"model": sharded(0)}, storage_writer=RegistryWriter("experts", files=files))
    weightsvc.save({"model": sharded(0)}, "experts")
    folder = f"{sys.argv[1]}/experts"
    wanted.save_pretrained(folder)
    dist.barrier()
    versions = [weightsvc.open(f"experts:{number}").scope("model") for number in (1, 2)]
    for source in (*versions, folder):
        weightsvc.restore(fresh := sharded(1), source)
        torch.testing.assert_close(
            {k: whole(v) for k, v in fresh.state_dict().items()}, dict(wanted.state_dict())
        )
    for number, version in enumerate(versions):
        pulled = f"{folder}-{number}-{dist.get_rank()}/"
        assert "config.json" in version.files
        version.export(pulled)
        tiny_models.assert_same_model(type(wanted).from_pretrained(pulled), wanted)


def killed_rank(target, victim):
    """Return a check in which a rank dies once it has sent its shards."""

    class Dying(RegistryWriter):
        def write_data(self, plan, planner):
            written = super().write_data(plan, planner)
            if dist.get_rank() == victim:
                os.kill(os.getpid(), signal.SIGKILL)
            return written

    def a_killed_rank_fails_the_save():
        with pytest.raises(RuntimeError):
            dcp.save({"table": rows(-TABLE)}, storage_writer=Dying(target()))

    return a_killed_rank_fails_the_save


def the_save_after_a_kill_is_the_first_version():
    for target in ("killed", f"{server()}/killed"):
        assert save({"table": rows(TABLE)}, target) == "killed:1"
        assert weightsvc.open(f"{target}:1")["table"][...].tolist() == TABLE.tolist()


# The name of each group, its ranks, those of them that survive, and its checks.
GROUPS = {
    "four": (
        4,
        range(4),
        [
            every_layout_is_saved_in_both_ways,
            one_mesh_resumes_another,
            a_server_takes_the_shards,
            nadam_is_saved,
            ranks_may_have_nothing_or_their_own,
            a_sharded_tensor_is_saved,
            uneven_strided_shards_are_boxes,
            a_group_of_some_ranks_saves,
        ],
    ),
    "three": (
        3,
        range(3),
        [every_layout_resumes, a_server_gives_the_slices, nadam_resumes, a_rank_reads_only_its_slices],
    ),
    "one": (1, [0], [every_layout_resumes]),
    "directory": (2, [0], [killed_rank(lambda: "killed", 1)]),
    "server": (2, [1], [killed_rank(lambda: f"{server()}/killed", 0)]),
    "two": (
        2,
        range(2),
        [
            the_save_after_a_kill_is_the_first_version,
            cached_plans_give_new_versions,
            what_cannot_be_one_version_is_refused,
            all_ranks_load_one_version_though_the_tag_moves,
            all_ranks_restore_one_version_though_the_tag_moves,
            one_rank_alone_restores_a_number_but_no_tag,
            fused_experts_are_sharded,
            saving_goes_on_in_the_background,
        ],
    ),
}


def member(group, rank):
    size, _, checks = GROUPS[group]
    dist.init_process_group(
        "gloo", f"file://{sys.argv[1]}/{group}", datetime.timedelta(seconds=60), size, rank
    )
    for check in checks:
        outcome = Path(sys.argv[1], f"{group}-{check.__name__}-{rank}")
        try:
            check()
        except BaseException:
            outcome.write_text(traceback.format_exc())
            return
        outcome.write_text("passed")
    if len(GROUPS[group][1]) == size:
        dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    # What the ranks would each import at their first step. They are forked, so that is done once.
    import torch._dynamo

    for group, (size, _, _) in GROUPS.items():
        if group == "two":
            from transformers import MixtralForCausalLM  # noqa: F401
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=member, args=(group, rank)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(180)
            process.kill()
