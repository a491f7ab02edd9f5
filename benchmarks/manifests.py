"""Versions with many variables or large metadata: `python -m benchmarks.manifests`. Linux only."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import weightsvc
from benchmarks.race import print_header, print_row, print_table_head, process_memory, race, run_parts, timed
from benchmarks.weights import noise
from tests.relay import Relay
from tests.servers import Server, serve_in_process
from weightsvc._registry.manifest import _decode_leniently, decode_manifest, encode_manifest

_FEW, _MANY = 1_000, 100_000
_NAME = "block_7/layer_7/w"
# A first version of one variable pays for the imports, which would hide the difference.
_FIRST_READ = f"""
import re, sys, time, weightsvc
def bytes_read():
    return int(re.findall(r"rchar: (\\d+)", open("/proc/self/io").read())[0])
weightsvc.open("one:1")["w"][...]
before, start = bytes_read(), time.perf_counter()
value = weightsvc.open(sys.argv[1])["{_NAME}"][...]
print(time.perf_counter() - start, bytes_read() - before, value[0])
"""


def counting(count: int, start: int = 0) -> dict[str, Any]:
    return {f"block_{n // 100}/layer_{n % 100}/w": np.full(4, start + n, np.float32) for n in range(count)}


@contextlib.contextmanager
def filled_registry() -> Iterator[Path]:
    """Yield a registry with the models below. Set WEIGHTSVC_BENCHMARK_STORE to keep it between runs."""
    with tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-") as temporary:
        directory = Path(os.environ.get("WEIGHTSVC_BENCHMARK_STORE", temporary))
        os.environ.update(WEIGHTSVC_REGISTRY=str(directory), WEIGHTSVC_CACHE="off")
        if not (registry := weightsvc.connect()).models():
            registry.save({"w": 1}, "one")
            registry.save(counting(_FEW), "few")
            for step in range(2):
                registry.save(counting(_MANY), "many", metadata={"step": step})
            for _ in range(150):
                registry.save({"w": 1}, "notes", metadata={"losses": noise(48_000).tolist()})
        yield directory


@contextlib.contextmanager
def fresh_server(directory: Path) -> Iterator[Server]:
    with serve_in_process(directory, stderr=subprocess.DEVNULL) as server:
        get(server, "one/versions/1/variables/w")
        yield server


def get(server: Server, path: str) -> Any:
    response = server.get(f"/v1/models/{path}")
    assert response.status == 200, response.data
    return response


def peak_of(server: Server) -> str:
    assert server.process is not None
    return f"{process_memory('VmHWM', server.process.pid) / 1e6:,.0f} MB"


def first_read(ref: str, registry: object) -> tuple[float, int]:
    """Return the seconds and the bytes of files that a new process takes to read one variable."""
    environment = os.environ | {"WEIGHTSVC_REGISTRY": str(registry)}
    seconds, size, value = subprocess.check_output(
        [sys.executable, "-c", _FIRST_READ, ref], env=environment
    ).split()
    assert float(value) == 707
    return float(seconds), int(size)


def opening(rounds: int) -> None:
    def embedded(ref: str) -> tuple[float, int]:
        return first_read(ref, directory)

    def over_http(ref: str) -> tuple[float, int]:
        with fresh_server(directory) as server, Relay(server.port) as relay:
            return first_read(ref, relay.url)[0], relay.sent + relay.received

    print_table_head("open, and read one variable", f"{_FEW:,}", f"{_MANY:,}", "ratio")
    with filled_registry() as directory:
        for how in (embedded, over_http):
            runs = np.array([[how("few:1"), how("many:1")] for _ in range(rounds)])
            few, many = np.median(runs, axis=0)
            cells = [f"{seconds * 1000:,.1f} ms, {size / 1000:,.1f} KB" for seconds, size in (few, many)]
            ratios = ", ".join(f"{ratio:.2f}x" for ratio in many / few)
            print(f"| {how.__name__} | {cells[0]} | {cells[1]} | {ratios} |", flush=True)


def serving(rounds: int) -> None:
    def at_once(server: Server, path: str) -> float:
        with ThreadPoolExecutor(16) as pool:
            return timed(lambda: list(pool.map(lambda _: get(server, path), range(16))))

    def in_turn(server: Server, paths: list[str]) -> float:
        return statistics.median(timed(get, server, path) for path in paths)

    one, page = f"many/versions/%d/variables/{_NAME}", "many/versions/%d/variables?limit=1"
    works: dict[str, Callable[[Server], float]] = {
        "16 first requests for a variable": lambda server: at_once(server, one % 1),
        "16 first requests for a listing": lambda server: at_once(server, page % 1),
        "listing two versions in turn, each": lambda server: in_turn(server, [page % 1, page % 2] * 3),
        "a variable of 150 versions with 1 MB of metadata, each": lambda server: in_turn(
            server, [f"notes/versions/{number}/variables/w" for number in range(1, 151)]
        ),
        "a page of those versions": lambda server: in_turn(server, ["notes/versions"]),
    }
    print_table_head("a fresh server", "time", "peak memory")
    with filled_registry() as directory:
        for name, work in works.items():
            with fresh_server(directory) as server:
                print(f"| {name} | {work(server) * 1000:,.1f} ms | {peak_of(server)} |", flush=True)


def parsing(rounds: int) -> None:
    with filled_registry():
        data = weightsvc.connect()._backend.read_manifest("many", "1")[2]  # type: ignore[attr-defined]

    def check(results: dict[str, Any]) -> None:
        assert all(encode_manifest(result) == data for result in results.values())

    contenders = {"ours": lambda: decode_manifest(data), "json": lambda: _decode_leniently(data)}
    seconds = race(contenders, check, rounds)
    print_header()
    print_row(f"parsing {_MANY:,} variables", seconds["ours"], "the same through json", seconds["json"])


if __name__ == "__main__":
    print_header(table=False)
    run_parts(__doc__, opening, serving, parsing)
