"""/hub against nginx: `python -m benchmarks.hub`. It needs nginx, and downloads BERT-base from the Hub."""

import filecmp
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import urllib3
from huggingface_hub.utils import disable_progress_bars

import weightsvc
from benchmarks.race import print_header, print_row, print_table_head, run_parts, timed
from benchmarks.serve import served
from benchmarks.weights import bert_base, many_small
from tests import services

_BERT = "google-bert/bert-base-uncased"
_CONFIG = {"config.json": b"{}"}


def download(rounds: int) -> None:
    """Time `snapshot_download` into an empty cache. nginx has the same files, and the same listings."""
    published = huggingface_hub.snapshot_download(
        _BERT, allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    with served(bert=weightsvc.open(published)) as server, tempfile.TemporaryDirectory() as directory:
        token, root, cache = os.environ["WEIGHTSVC_TOKEN"], Path(directory, "site"), Path(directory, "cache")
        version = weightsvc.open("bert:prod")
        commit = str(version.digest)[:40]
        pulled = root / "bert/resolve" / commit
        version.export(f"{pulled}/")
        os.sync()
        for route in ("revision/prod", f"tree/{commit}"):
            listing = server.get(f"/hub/api/models/bert/{route}?recursive=1", Authorization=f"Bearer {token}")
            path = root / "api/models/bert" / route
            path.parent.mkdir(parents=True)
            path.write_text(listing.data.decode())

        def fetch(endpoint: str) -> float:
            # Each starts with no files in the cache, or the second would wait while the first's are written.
            shutil.rmtree(cache, ignore_errors=True)
            start = time.perf_counter()
            folder = huggingface_hub.snapshot_download(
                "bert", revision="prod", endpoint=endpoint, token=token, cache_dir=cache
            )
            seconds = time.perf_counter() - start
            assert all(filecmp.cmp(path, Path(folder, path.name), shallow=False) for path in pulled.iterdir())
            return seconds

        with services._nginx(f"root {root}; sendfile on; add_header X-Repo-Commit {commit};") as (nginx, _):
            _, *runs = [(fetch(f"{server.url}/hub"), fetch(nginx)) for _ in range(1 + rounds)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    print_row("`snapshot_download` of BERT-base", ours, "nginx", theirs)


def heads(rounds: int) -> None:
    """Time a HEAD. The first of a version works out the sizes and ETags of all its files."""
    # These are equal, so that 20 GB take little room. Their manifest is as long as that of any others.
    block = np.zeros((50_000, 1000), np.float32)
    versions = {
        "one variable of 4 KB": many_small(1),
        "BERT-base's shapes, 438 MB": bert_base(),
        "100 variables, 20 GB": {f"w{number}": block for number in range(100)},
        "20,000 variables of 4 KB": many_small(20_000),
    }
    print_table_head("HEAD", "the first", "later ones")
    with served() as server, urllib3.PoolManager() as pool:
        pool.headers = {"Authorization": f"Bearer {os.environ['WEIGHTSVC_TOKEN']}"}

        def head(model: str) -> None:
            assert pool.request("HEAD", f"{server.url}/hub/{model}/resolve/prod/config.json").status == 200

        registry = weightsvc.connect(server.directory)
        registry.save(many_small(1), "warming:prod", files=_CONFIG)
        head("warming")
        for number, (name, values) in enumerate(versions.items()):
            registry.save(values, f"net{number}:prod", files=_CONFIG)
            first, *later = (1000 * timed(head, f"net{number}") for _ in range(1 + 20 * rounds))
            print(f"| {name} | {first:,.1f} ms | {statistics.median(later):.1f} ms |", flush=True)


if __name__ == "__main__":
    disable_progress_bars()
    print_header(f"huggingface_hub {huggingface_hub.__version__}")
    run_parts(__doc__, download, heads)
