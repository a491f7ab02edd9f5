"""One version of 1,000 variables from up to 256 simulated ranks: `python -m benchmarks.many_ranks`.

The ranks take turns in one process. Each has a part of every variable, of 128 random bytes, so that the times
are those of the bookkeeping and not of the disk.
"""

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import weightsvc
from benchmarks.race import print_header, print_table_head, run_parts, timed
from tests.servers import serve_in_process
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import read_selections
from weightsvc._checkpoint.memory import checkpoint_from_entries
from weightsvc._checkpoint.reader import Entry
from weightsvc._registry.manifest import decode_manifest
from weightsvc._registry.shares import Upload, begin_upload, commit_shares, send_share
from weightsvc._sources import backend_for
from weightsvc._store.catalog.database import insert
from weightsvc._store.catalog.schema import draft_parts

RANKS = (32, 256)
NAMES = [f"block_{number // 10}/layer_{number % 10}/kernel" for number in range(1000)]
ROWS, COLUMNS = 4, 8

# Seconds, by the name of the work.
Times = dict[str, float]


def blocks_of(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).random((len(NAMES), ROWS, COLUMNS), np.float32)


def shards_of(rank: int, ranks: int) -> weightsvc.Checkpoint:
    shape, parts = (ranks * ROWS, COLUMNS), (Box((rank * ROWS, 0), (ROWS, COLUMNS)),)
    entries = [Entry(name, name, "float32", shape, parts) for name in NAMES]
    values = {entry: [block] for entry, block in zip(entries, blocks_of(rank), strict=True)}
    return checkpoint_from_entries(f"rank {rank}", values)


def save_in_shares(location: str, directory: Path, ranks: int) -> Times:
    backend = backend_for(location)
    upload = begin_upload(backend, "net")
    shares, seconds = [], []
    for rank in range(ranks):
        shards = shards_of(rank, ranks)
        start = time.perf_counter()
        shares.append(send_share(backend, upload, shards))
        seconds.append(time.perf_counter() - start)
    times = {"all ranks write": sum(seconds), "the last rank writes": seconds[-1]}
    times["commit"] = timed(commit_shares, backend, upload, shares, "prod")
    return times | read_back(location, ranks)


def read_back(location: str, ranks: int) -> Times:
    def read_variable() -> None:
        found = weightsvc.connect(location).open("net:1")[NAMES[-1]][...]
        assert np.array_equal(found[-ROWS:], blocks_of(ranks - 1)[-1])

    def read_slices() -> None:
        version = weightsvc.connect(location).open("net:1")
        read_selections([(version[name], (range(ROWS // 2, 2 * ROWS), range(COLUMNS))) for name in version])

    return {
        "open, and read one variable": timed(read_variable),
        "read one rank's slice of every variable": timed(read_slices),
    }


def save_in_draft(location: str, directory: Path, ranks: int) -> Times:
    draft = weightsvc.connect(location).draft("net", "step")
    _fill_draft(directory, ranks)

    def replace_parts() -> None:
        for name, block in zip(NAMES[:100], blocks_of(ranks), strict=False):
            draft.write(name, block, (0, 0), (ranks * ROWS, COLUMNS), replace=True)

    return {"100 more calls of `write`": timed(replace_parts), "commit": timed(draft.commit)}


def _fill_draft(directory: Path, ranks: int) -> None:
    """Put all parts straight into the catalog. With `Draft.write`, that would take over an hour."""
    store = backend_for(directory)
    upload = Upload("net", store.drafts.join("net", "step"), ())
    for rank in range(ranks):
        share = decode_manifest(send_share(store, upload, shards_of(rank, ranks)))
        rows = [
            {
                "upload": upload.id,
                "name": entry.name,
                "offset": json.dumps(entry.parts[0].offset),
                "dtype": entry.dtype,
                "shape": json.dumps(entry.parts[0].shape),
                "variable_shape": json.dumps(entry.shape),
                "digests": b"".join(digests),
            }
            for entry, [digests] in share.chunks.items()
        ]
        with store.persistence.writing() as connection:
            insert(connection, draft_parts, rows)


@contextlib.contextmanager
def fresh_registry(*, is_served: bool) -> Iterator[tuple[str, Path]]:
    """Yield a new registry's location and its directory."""
    with tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-") as temporary:
        directory = Path(temporary, "registry")
        if not is_served:
            yield str(directory), directory
            return
        with serve_in_process(directory, stderr=subprocess.DEVNULL) as server:
            yield server.url, directory


def compare(title: str, save: Callable[[str, Path, int], Times], *, is_served: bool) -> None:
    columns = []
    for ranks in RANKS:
        with fresh_registry(is_served=is_served) as (location, directory):
            columns.append(save(location, directory, ranks))
    print_table_head(title, *(f"{ranks} ranks" for ranks in RANKS))
    for work in columns[0]:
        print(f"| {work} | {' | '.join(f'{times[work]:.2f} s' for times in columns)} |", flush=True)


def shares(rounds: int) -> None:
    compare("`save`, embedded", save_in_shares, is_served=False)


def shares_served(rounds: int) -> None:
    compare("`save`, through a server", save_in_shares, is_served=True)


def draft(rounds: int) -> None:
    compare("`Draft`, embedded", save_in_draft, is_served=False)


def draft_served(rounds: int) -> None:
    compare("`Draft`, through a server", save_in_draft, is_served=True)


if __name__ == "__main__":
    print_header(table=False)
    run_parts(__doc__, shares, shares_served, draft, draft_served)
