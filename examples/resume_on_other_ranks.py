"""Train with FSDP2, save each rank's shards into one version, and resume on any number of ranks.

    torchrun --standalone --nproc-per-node 4 examples/resume_on_other_ranks.py --steps 20
    torchrun --standalone --nproc-per-node 3 examples/resume_on_other_ranks.py --steps 40

The second run goes on from step 20. Both use GPUs if there is one for each rank. On several machines, set
WEIGHTSVC_REGISTRY to a server's URL.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightsvc
from weightsvc.torch.checkpoint import RegistryReader, RegistryWriter

MODEL, SAVE_EVERY, BATCH = "sharded-mlp", 10, 48


def start_ranks():
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    return torch.device("cuda")


def batch_for(step, device):
    """Return this rank's rows of a batch that depends only on the step."""
    x = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
    x = x[dist.get_rank() :: dist.get_world_size()].to(device)
    return x, x.sin().sum(1, keepdim=True)


def state_of(model, optimizer, step):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def resume(model, optimizer):
    """Load the latest version, if there is one, and return its step."""
    if MODEL not in weightsvc.connect().models():
        return 0
    state = state_of(model, optimizer, 0)
    dcp.load(state, storage_reader=RegistryReader(f"{MODEL}:latest"))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return state["step"]


def main(steps):
    device = start_ranks()
    # A save in the background needs a group of its own, or its messages would mix with those of training.
    saving_group = dist.new_group(backend="gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 1)).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    saving = None
    for step in range(resume(model, optimizer) + 1, steps + 1):
        x, y = batch_for(step, device)
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            total = loss.detach().clone()
            dist.all_reduce(total)
            mean = total.item() / dist.get_world_size()
            if dist.get_rank() == 0:
                print(f"step {step} on {dist.get_world_size()} ranks: loss {mean:.4f}")
            if saving:
                saving.result()
            writer = RegistryWriter(MODEL, metadata={"step": step, "loss": mean})
            state = state_of(model, optimizer, step)
            saving = dcp.async_save(state, storage_writer=writer, process_group=saving_group)
    if saving:
        saving.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20, help="The step after which to stop.")
    main(parser.parse_args().steps)
