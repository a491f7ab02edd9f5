"""A verified backup against a durable copy of the directory: `python -m benchmarks.backup`."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import weightsvc
from benchmarks.race import peak_memory_of, print_header, print_row, race, run_parts
from benchmarks.weights import bert_base
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.backup import back_up

SCRATCH = tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-")
SOURCE = Path(SCRATCH.name, "registry")


def backup(rounds: int) -> None:
    weightsvc.connect(SOURCE).save(bert_base(), "bert")

    def ours(destination: str | None = None) -> str:
        return back_up(Persistence(SOURCE), destination or tempfile.mkdtemp(dir=SCRATCH.name), 0).destination

    def copy() -> Path:
        destination = Path(tempfile.mkdtemp(dir=SCRATCH.name), "copy")
        subprocess.run(["cp", "-r", "--reflink=never", SOURCE, destination], check=True)
        subprocess.run(["sync", destination, *destination.rglob("*")], check=True)
        return destination

    def check(results: dict[str, Any]) -> None:
        assert len({weightsvc.connect(result).open("bert:1").digest for result in results.values()}) == 1

    last = ours()
    os.sync()
    seconds = race({"first": ours, "again": lambda: ours(last), "peer": copy}, check, rounds)
    print_row("a first backup of BERT-base", seconds["first"], "`cp -r` and `sync`", seconds["peer"])
    print_row("the next, with nothing new", seconds["again"], "the same", seconds["peer"])
    print(f"\nA first backup takes {peak_memory_of(ours) / 1e6:.0f} MB of memory.")


if __name__ == "__main__":
    with SCRATCH:
        print_header()
        run_parts(__doc__, backup)
