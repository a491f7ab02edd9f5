"""Reading a registry whose blobs lie in S3, on loopback: `python -m benchmarks.object_store`.

It needs SeaweedFS, and `pip install torch runai-model-streamer[s3]`.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import weightsvc
from benchmarks.race import print_header, print_row, race, run_parts
from benchmarks.weights import bert_base, noise
from tests import services
from tests.relay import Relay
from weightsvc._store.persistence import Persistence
from weightsvc._store.s3 import S3Blobs
from weightsvc._store.store import Store


@contextlib.contextmanager
def storage() -> Iterator[tuple[Any, Path, str]]:
    with services.seaweedfs() as s3, tempfile.TemporaryDirectory() as directory:
        os.environ.update(s3.environment(), RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        os.environ.update(AWS_EC2_METADATA_DISABLED="true")
        yield s3, Path(directory), s3.new_storage()


def registry_in(directory: Path, url: str) -> weightsvc.Registry:
    return weightsvc.Registry(Store(Persistence(directory, None, url)))


def bert(rounds: int) -> None:
    from runai_model_streamer import SafetensorsStreamer

    values = bert_base()
    with storage() as (s3, directory, url):
        (registry := registry_in(directory, url)).save(values, "bert")
        S3Blobs(beside := s3.new_storage()).put("bert.safetensors", [safetensors.numpy.save(values)])

        def streamed() -> dict[str, Any]:
            with SafetensorsStreamer() as streamer:
                streamer.stream_file(f"{beside}/bert.safetensors")
                return dict(streamer.get_tensors())

        def check(results: dict[str, Any]) -> None:
            assert all(np.array_equal(got[name], values[name]) for got in results.values() for name in values)

        seconds = race({"ours": lambda: registry.open("bert:1").read(), "peer": streamed}, check, rounds)
    print_row("BERT-base from S3", seconds["ours"], "Run:ai's streamer", seconds["peer"])


def rows(rounds: int) -> None:
    table = noise(200_000, 128)
    wanted = np.random.default_rng(0).choice(len(table), 100, replace=False)
    with storage() as (_, directory, url):
        registry_in(directory, url).save({"table": table}, "table")
        with Relay(int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])) as relay:
            os.environ["AWS_ENDPOINT_URL"] = relay.url
            assert np.array_equal(registry_in(directory, url).open("table:1")["table"][wanted], table[wanted])
    print(f"\n100 scattered rows of {table.nbytes / 1e6:.0f} MB fetch {relay.received / 1e6:.2f} MB.")


if __name__ == "__main__":
    print_header()
    run_parts(__doc__, bert, rows)
