"""BERT-base from and into PyTorch: `PYTHONPATH=build/frameworks python -m benchmarks.frameworks`."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from transformers import BertConfig, BertModel

import weightsvc
from benchmarks.race import peak_memory_of, print_header, print_row, print_table_head, race, run_parts
from weightsvc._registry.client import manifests

SCRATCH = tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-")
os.environ.update(WEIGHTSVC_REGISTRY=str(Path(SCRATCH.name, "registry")), WEIGHTSVC_CACHE="off")
# For each row, its work and the peak memory of both contenders, as multiples of the model's size.
PEAKS: list[tuple[str, float, float]] = []


def compare(
    work: str,
    contenders: dict[str, Callable[[], Any]],
    expected: dict[str, Any],
    state_of: Callable[[Any], dict[str, Any]],
    prepare: Callable[[], None],
    rounds: int,
) -> None:
    """Print the row of two contenders, ours first, and note their peak memory."""

    def check(results: dict[str, Any]) -> None:
        for result in results.values():
            torch.testing.assert_close(state_of(result), expected, rtol=0, atol=0)

    (_, ours), (peer, theirs) = race(contenders, check, rounds, prepare).items()
    print_row(work, ours, peer, theirs)
    prepare()
    size = sum(tensor.nbytes for tensor in expected.values())
    our_peak, their_peak = (peak_memory_of(run) / size for run in contenders.values())
    PEAKS.append((work, our_peak, their_peak))


def restore(rounds: int) -> None:
    original, file = BertModel(BertConfig()), Path(SCRATCH.name, "bert.safetensors")
    weightsvc.save(original, "bert")
    safetensors.torch.save_file(original.state_dict(), file)
    os.sync()
    ours, theirs = BertModel(BertConfig()), BertModel(BertConfig())

    def restore_ours() -> Any:
        # A new process would have no parsed manifest.
        manifests._parsed.clear()
        weightsvc.restore(ours, "bert:1")
        return ours

    def load_theirs() -> Any:
        theirs.load_state_dict(safetensors.torch.load_file(file))
        return theirs

    def as_newly_built() -> None:
        """Put the parameters into memory from PyTorch's allocator, which is slower to free than ours."""
        for parameter in (*ours.parameters(), *theirs.parameters()):
            parameter.data = torch.zeros_like(parameter)

    contenders = {"ours": restore_ours, "safetensors with `load_state_dict`": load_theirs}
    for work, prepare in [
        ("BERT-base into a newly built module", as_newly_built),
        ("into a module that was restored before", lambda: None),
    ]:
        compare(work, contenders, original.state_dict(), BertModel.state_dict, prepare, rounds)


def save(rounds: int) -> None:
    module = BertModel(BertConfig())

    def train() -> None:
        """Change every value, so that nothing is deduplicated or stored as a patch."""
        for parameter in module.parameters():
            parameter.data.mul_(1.01).add_(0.001)

    def save_theirs() -> str:
        folder = tempfile.mkdtemp(dir=SCRATCH.name)
        dcp.save(
            module.state_dict(), storage_writer=dcp.FileSystemWriter(folder, sync_files=True), no_dist=True
        )
        return folder

    def state_of(saved: Any) -> dict[str, Any]:
        arrays = weightsvc.open(saved).read()
        return {name.replace("/", "."): torch.from_numpy(array) for name, array in arrays.items()}

    contenders = {
        "ours": lambda: weightsvc.save(module, "trained"),
        "`torch.distributed.checkpoint.save`": save_theirs,
    }
    compare("a durable `save` of BERT-base", contenders, module.state_dict(), state_of, train, rounds)


if __name__ == "__main__":
    with SCRATCH:
        print_header(f"PyTorch {torch.__version__}")
        run_parts(__doc__, restore, save)
        print_table_head("peak memory beyond the module, over its size", "weightsvc", "peer")
        for work, our_peak, their_peak in PEAKS:
            print(f"| {work} | {our_peak:.2f}x | {their_peak:.2f}x |")
