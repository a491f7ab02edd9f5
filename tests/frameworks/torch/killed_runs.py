"""Training in processes that are really killed, and comparing their losses with those of an unbroken run."""

import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import time

import numpy as np
import pytest
import torch

import weightsvc

# The ranks are forked from the process of the tests, so that the frameworks are imported once.
FORKING = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
_SECONDS = 120


def noise():
    """Return a number that depends on Python's, NumPy's and PyTorch's generators."""
    return random.random() + np.random.rand() + torch.rand(()).item()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Journal:
    """Notes the loss of each batch of one rank, and kills its process when `kill_at` have been trained on."""

    def __init__(self, path, saver=None, kill_at=None):
        self.path, self.saver, self.kill_at = path, saver, kill_at
        self.count = 0

    def add(self, loss):
        if self.count == self.kill_at:
            # Which versions there are must not depend on the speed of the machine.
            self.saver._saver.finish_upload()
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            for worker in multiprocessing.active_children():
                worker.kill()
            os.kill(os.getpid(), signal.SIGKILL)
        self.count += 1
        with self.path.open("a") as file:
            file.write(json.dumps(loss.item()) + "\n")


def _as_rank(work, rank, size, port):
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    work(rank)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def in_processes(work, size=1):
    """Call `work(rank)` in so many processes, as torchrun would, and return the set of their exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_as_rank, args=(work, rank, size, port)) for rank in range(size)]
    deadline = time.monotonic() + _SECONDS
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        return {process.exitcode for process in processes}
    finally:
        for process in processes:
            process.kill()
            process.join()


def assert_resumes_exactly(train, make_saver, folder, stretches, ranks=1):
    """Compare a run without a callback with one that is killed and started again until it is done.

    `train(journal, callbacks, seed)` trains one rank. `stretches` has a pair for each killing: how many
    batches the process trains on, and how many of those its last version lacks.
    """

    def losses(name, saves, seed, kill_at=None):
        def work(rank):
            callbacks = [make_saver()] if saves else []
            train(Journal(folder / f"{name}-{rank}", *callbacks, kill_at=kill_at), callbacks, seed)

        paths = [folder / f"{name}-{rank}" for rank in range(ranks)]
        for path in paths:
            path.touch()
        codes = in_processes(work, ranks)
        assert codes == {0} if kill_at is None else -signal.SIGKILL in codes
        return list(zip(*(path.read_text().split() for path in paths), strict=True))

    expected = losses("unbroken", False, 0)
    kept = []
    # Each start has another seed, so all that it has in common with the unbroken run is from the registry.
    for seed, (batches, lost) in enumerate(stretches):
        kept += losses(f"killed{seed}", True, seed, batches)[: batches - lost]
    assert kept + losses("resumed", True, 99) == expected
    assert len(set(expected)) == len(expected) > len(kept)


def history():
    """Return the epoch and the step of each version of the model "run"."""
    return [(each.metadata["epoch"], each.metadata["step"]) for each in weightsvc.connect().versions("run")]


def assert_best_has_the_least(metric):
    scores = [
        each.metadata[metric] for each in weightsvc.connect().versions("run") if metric in each.metadata
    ]
    assert weightsvc.open("run:best").metadata[metric] == min(scores)
