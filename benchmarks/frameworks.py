"""BERT-base into a torch.nn.Module: `PYTHONPATH=build/frameworks python -m benchmarks.frameworks`."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import BertConfig, BertModel

import weightsvc
from benchmarks.race import peak_memory_of, print_header, print_row, print_table_head, race, run_parts
from weightsvc._registry.client import manifests

SCRATCH = tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-")
FILE = Path(SCRATCH.name, "bert.safetensors")
os.environ.update(WEIGHTSVC_REGISTRY=str(Path(SCRATCH.name, "registry")), WEIGHTSVC_CACHE="off")


def stored() -> dict[str, Any]:
    """Save BERT-base as a version and as a safetensors file, and return its state."""
    module = BertModel(BertConfig())
    weightsvc.save(module, "bert")
    safetensors.torch.save_file(module.state_dict(), FILE)
    os.sync()
    return module.state_dict()


def contenders() -> dict[str, Callable[[], Any]]:
    """Return the two loaders, each with a built module of its own."""
    ours, theirs = BertModel(BertConfig()), BertModel(BertConfig())

    def restore() -> Any:
        # A new process would have no parsed manifest.
        manifests._parsed.clear()
        weightsvc.restore(ours, "bert:1")
        return ours

    def load() -> Any:
        theirs.load_state_dict(safetensors.torch.load_file(FILE))
        return theirs

    return {"`restore`": restore, "safetensors": load}


def bert(rounds: int) -> None:
    expected = stored()

    def check(results: dict[str, Any]) -> None:
        for module in results.values():
            torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)

    seconds = race(contenders(), check, rounds)
    peer = "safetensors with `load_state_dict`"
    print_row("BERT-base into a built module", seconds["`restore`"], peer, seconds["safetensors"])
    size = sum(tensor.nbytes for tensor in expected.values())
    print_table_head(f"restoring {size / 1e6:.0f} MB", "peak memory beyond the module")
    for name, work in contenders().items():
        print(f"| {name} | {peak_memory_of(work) / size:.2f}x |")


if __name__ == "__main__":
    with SCRATCH:
        print_header(f"PyTorch {torch.__version__}")
        run_parts(__doc__, bert)
