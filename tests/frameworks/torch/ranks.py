"""Four processes save DTensors, and then two restore them: `python -m tests.frameworks.torch.ranks DIR`."""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import weightsvc
from tests.frameworks.watched import Watched
from tests.values import assert_same, counting
from weightsvc._base.names import PROBE_SCOPE
from weightsvc._checkpoint.checkpoint import hidden_under

VALUES = {"rows": counting(10, 3), "blocks": counting(4, 6), "copied": counting(4), "few": counting(3)}


def module_of(placed):
    module = nn.ParameterDict(placed)
    module.register_buffer("plain", torch.full((2,), float(dist.get_rank())))
    return module


def saving(rank):
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    places = {
        "rows": (line, [Shard(0)]),
        "blocks": (square, [Shard(0), Shard(1)]),
        "copied": (square, [Replicate(), Shard(0)]),
        "few": (line, [Shard(0)]),
    }
    module = module_of({n: distribute_tensor(torch.tensor(VALUES[n]), *places[n]) for n in VALUES})
    saved = weightsvc.save(module, "net")
    assert saved.ref == "net:1"
    assert [len(saved[name].parts) for name in VALUES] == [4, 4, 2, 3]
    for name, value in (VALUES | {"plain": counting(2) * 0}).items():
        assert_same(saved[name][...], value)
    assert weightsvc.save({"model": module.state_dict()}, "net")["model/rows"].parts == saved["rows"].parts
    # Only the first rank finds this out, and the others must not wait for it.
    with pytest.raises(weightsvc.FormatError, match="which JSON cannot hold"):
        weightsvc.save(module, "net", metadata={"loss": object()})
    generator = torch.Generator().manual_seed(rank)
    for own in (generator, generator.get_state()):
        with pytest.raises(weightsvc.MismatchError, match=r"'rng.*rank 1 has another value"):
            weightsvc.save({"model": module, "rng": own}, "run")
    run = weightsvc.save({"model": module, f"rng{rank}": generator}, "run")
    fresh = torch.Generator()
    weightsvc.restore_tree({f"rng{rank}": fresh}, run, "")
    assert torch.equal(fresh.get_state(), generator.get_state())
    # A copy of a transposed tensor is made slice by slice, as is that of one on a GPU.
    turned = counting(300, 400)
    assert_same(weightsvc.save([module, torch.tensor(turned).T], "turned")["1"][...], turned.T)
    with pytest.raises(weightsvc.FormatError, match="awaits a reduction"):
        weightsvc.save({"sum": DTensor.from_local(torch.ones(2), line, [Partial()])}, "net")


def restoring(rank):
    mesh = init_device_mesh("cpu", (2,))
    module = module_of(
        {n: distribute_tensor(torch.zeros(v.shape), mesh, [Shard(0)]) for n, v in VALUES.items()}
    )
    weightsvc.restore(module, "net:1")
    for name, value in VALUES.items():
        assert_same(module[name].full_tensor().detach().numpy(), value)
    weightsvc.restore(module, weightsvc.Checkpoint(reader := Watched(VALUES)), {"rows": "rows"})
    assert reader.selections == [(range(5 * rank, 5 * rank + 5), range(3))]

    values = {"weight": counting(4, 3), "bias": counting(4)}
    with torch.device("meta"):
        layer = nn.Linear(3, 4)
    fully_shard(layer, mesh=mesh)
    with pytest.raises(weightsvc.MismatchError, match="to_empty"):
        weightsvc.restore(layer, values)
    for each in (layer.to_empty(device="cpu"), nn.parallel.DistributedDataParallel(nn.Linear(3, 4))):
        weightsvc.restore(each, values)
        assert_same(each(torch.eye(3)).detach().numpy(), values["weight"].T + values["bias"])
    # Only the first rank has the file.
    files = {"notes.txt": b"sharded" if rank == 0 else "absent.txt"}
    probe = {"": (torch.eye(3), layer(torch.eye(3)).detach())}
    saved = weightsvc.save(layer, "layer:prod", probe=probe, files=files, parents=["net:latest"])
    assert_same(saved["weight"][...], values["weight"])
    assert dict(saved.files) == {"notes.txt": b"sharded"}
    [version] = weightsvc.connect().versions("layer")
    assert (version.tags, version.parents) == (["prod"], ["net:2"])
    assert hidden_under(saved, PROBE_SCOPE)


def member(rank, size, work, rendezvous):
    dist.init_process_group("gloo", rendezvous, datetime.timedelta(seconds=60), size, rank)
    work(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    for size, work in ((4, saving), (2, restoring)):
        # Forked, so that PyTorch is imported once.
        arguments = size, work, f"file://{sys.argv[1]}/{size}"
        torch.multiprocessing.start_processes(member, arguments, size, start_method="fork")
