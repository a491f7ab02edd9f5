"""A state of 1 GB on several ranks, beside PyTorch's FileSystemWriter and FileSystemReader.

`PYTHONPATH=build/frameworks python -m benchmarks.ranks`. Two ranks save it, and then one and three load it.
Both writers sync what they write. Every value changes before each round, as in training.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty

import weightsvc
from benchmarks.race import peak_memory_of, print_header, print_row, race
from weightsvc.torch.checkpoint import RegistryReader, RegistryWriter

WIDTH, BLOCKS = 768, 10
# The weights of a transformer, which with Adam's two moments take 1.0 GB.
BLOCK = {
    "qkv": (3 * WIDTH, WIDTH),
    "out": (WIDTH, WIDTH),
    "up": (4 * WIDTH, WIDTH),
    "down": (WIDTH, 4 * WIDTH),
}
SHAPES = {"embedding.weight": (16_384, WIDTH)}
for number in range(BLOCKS):
    for layer, shape in BLOCK.items():
        SHAPES |= {f"blocks.{number}.{layer}.weight": shape, f"blocks.{number}.{layer}.bias": shape[:1]}

Contenders = dict[str, Callable[[], Any]]


def sharded_state() -> tuple[dict[str, Any], list[Any]]:
    """Return the state, and this rank's shards of it."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shards = []

    def tensor(shape: tuple[int, ...]) -> Any:
        made = empty(shape, device_mesh=mesh, placements=[Shard(0)])
        shards.append(made.to_local().zero_())
        return made

    moments = {
        key: {"step": torch.tensor(9.0), "exp_avg": tensor(shape), "exp_avg_sq": tensor(shape)}
        for key, shape in SHAPES.items()
    }
    optimizer = {"state": moments, "param_groups": [{"lr": 0.001, "params": list(SHAPES)}]}
    return {"model": {key: tensor(shape) for key, shape in SHAPES.items()}, "optimizer": optimizer}, shards


def checksum(shards: list[Any]) -> int:
    total = sum(shard.view(torch.int32).sum() for shard in shards)
    dist.all_reduce(total)
    return int(total)


def compare(work: str, contenders: Contenders, prepare: Callable[[], None], rounds: int) -> None:
    """Print the row of two contenders, ours first, and the largest peak of a rank's memory for each."""

    def together(run: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (run(), dist.barrier())

    def prepare_together() -> None:
        prepare()
        dist.barrier()

    timed = {name: together(run) for name, run in contenders.items()}
    (_, ours), (peer, theirs) = race(timed, lambda results: None, rounds, prepare_together).items()
    prepare_together()
    peaks = torch.tensor([peak_memory_of(run) / 1e6 for run in contenders.values()])
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print_row(f"{work}, +{peaks[0]:.0f} MB", ours, f"{peer}, +{peaks[1]:.0f} MB", theirs)


def saving(scratch: Path, rounds: int) -> None:
    state, shards = sharded_state()
    torch.manual_seed(dist.get_rank())

    def prepare() -> None:
        for shard in shards:
            shard.uniform_(-1, 1)
        if dist.get_rank() == 0:
            shutil.rmtree(scratch / "folder", ignore_errors=True)
            os.sync()

    def to_folder() -> None:
        dcp.save(state, storage_writer=dcp.FileSystemWriter(scratch / "folder", sync_files=True))

    ours = {
        "weightsvc.save": lambda: weightsvc.save(state, "run"),
        "RegistryWriter": lambda: dcp.save(state, storage_writer=RegistryWriter("run")),
    }
    for name, run in ours.items():
        compare(f"{name} on 2 ranks", {name: run, "FileSystemWriter": to_folder}, prepare, rounds)
    total = checksum(shards)
    if dist.get_rank() == 0:
        (scratch / "checksum").write_text(str(total))


def loading(scratch: Path, rounds: int) -> None:
    state, shards = sharded_state()
    contenders: Contenders = {
        "ours": lambda: dcp.load(state, storage_reader=RegistryReader("run:latest")),
        "FileSystemReader": lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(scratch / "folder")),
    }
    for run in contenders.values():
        for shard in shards:
            shard.zero_()
        run()
        assert checksum(shards) == int((scratch / "checksum").read_text())
    compare(f"RegistryReader on {dist.get_world_size()}", contenders, lambda: None, rounds)


def member(work: Callable[[Path, int], None], scratch: Path, rounds: int, size: int, rank: int) -> None:
    # torchrun does the same.
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/group-of-{size}", world_size=size, rank=rank)
    work(scratch, rounds)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_header(
        f"PyTorch {torch.__version__}", "each name with how far a rank's memory rose above its shards"
    )
    sys.stdout.flush()
    with tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-") as scratch:
        os.environ.update(WEIGHTSVC_REGISTRY=f"{scratch}/registry", GLOO_SOCKET_IFNAME="lo")
        fork = multiprocessing.get_context("fork")
        for work, size in ((saving, 2), (loading, 1), (loading, 3)):
            arguments = work, Path(scratch), rounds, size
            ranks = [fork.Process(target=member, args=(*arguments, rank)) for rank in range(size)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            if any(process.exitcode for process in ranks):
                sys.exit(1)


if __name__ == "__main__":
    main()
