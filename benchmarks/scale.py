"""Time and memory at ten times the size, each in a process of its own: `python -m benchmarks.scale`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import weightsvc
from benchmarks.race import print_header, print_table_head, run_parts, timed
from benchmarks.weights import many_small, noise
from tests.servers import serve_in_process
from weightsvc._store.journal import RECORDS_PER_SUMMARY, Record, Tagged, hash_in, key_of, line_of

# A child inherits its parent's peak, so a small process starts the one that is measured.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measured(*arguments: object) -> tuple[float, int]:
    """Run Python with these arguments, and return its seconds and its peak memory in bytes."""
    report = subprocess.run(
        [sys.executable, "-c", _MEASURE, *map(str, arguments)], check=True, stdout=subprocess.PIPE
    )
    seconds, kibibytes = report.stdout.split()
    return float(seconds), int(kibibytes) * 1024


def verb(*arguments: object) -> str:
    """Run the command line, and return a cell with its time and its peak memory."""
    seconds, peak = measured("-m", "weightsvc", *arguments)
    return f"{seconds:.1f} s, {peak / 1e6:.0f} MB"


def compare(what: str, small: int, run: Callable[[int, Path], dict[str, str]]) -> None:
    """Print what `run` measures at one size and at ten times that, each in a fresh registry."""
    columns = []
    for size in (small, 10 * small):
        with tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-") as directory:
            os.environ.update(
                WEIGHTSVC_REGISTRY=f"{directory}/registry", WEIGHTSVC_CACHE=f"{directory}/cache"
            )
            columns.append(run(size, Path(directory)))
    print_table_head(what, f"{small:,}", f"{10 * small:,}")
    for work in columns[0]:
        print(f"| {work} | {columns[0][work]} | {columns[1][work]} |", flush=True)


def request_time(directory: Path, path: str) -> str:
    with serve_in_process(directory / "registry", stderr=subprocess.DEVNULL) as server:
        seconds = []
        for number in range(50):
            start = time.perf_counter()
            assert server.get(path.format(number + 1)).status == 200
            seconds.append(time.perf_counter() - start)
    return f"{statistics.median(seconds) * 1000:.1f} ms"


def variables(rounds: int) -> None:
    def run(count: int, directory: Path) -> dict[str, str]:
        weightsvc.connect(directory / "source").save(many_small(count), "net").export(
            directory / "in.safetensors"
        )
        return {
            "`push`": verb("push", directory / "in.safetensors", "net"),
            "`pull`": verb("pull", "net:1", directory / "out.safetensors"),
            "a request for one variable": request_time(
                directory, "/v1/models/net/versions/1/variables/block_{}/layer_1/w"
            ),
        }

    compare("variables of 4 KB", 10_000, run)


def versions(rounds: int) -> None:
    def run(count: int, directory: Path) -> dict[str, str]:
        registry, seconds = weightsvc.connect(), []
        for number in range(count):
            start = time.perf_counter()
            registry.save({"frozen": 0.5, "step": number}, "net", metadata={"loss": 1 / (1 + number)})
            seconds.append(time.perf_counter() - start)
        return {
            "one more `save`": f"{statistics.median(seconds[-100:]) * 1000:.0f} ms",
            "a request for one variable": request_time(
                directory, "/v1/models/net/versions/{}/variables/step"
            ),
            "`ls MODEL`": verb("ls", "net"),
            "`gc`": verb("gc"),
        }

    compare("versions", 1000, run)


def _append_tag_moves(registry: Path, count: int) -> None:
    """Write the records of many moves of a tag after those of two saves. Real moves would take minutes."""
    lines = (registry / key_of(2)).read_bytes().splitlines()
    previous = None
    for number in range(3, count + 3):
        moved = Tagged("net", "prod", 1 + number % 2, previous)
        lines.append(line_of(Record(number, hash_in(lines[-1]), time.time_ns() // 1000, (moved,), "someone")))
        held = lines[-RECORDS_PER_SUMMARY:] if number % RECORDS_PER_SUMMARY == 0 else lines[-1:]
        (registry / key_of(number)).write_bytes(b"\n".join(reversed(held)) + b"\n")
        previous = moved.version


def journal(rounds: int) -> None:
    def run(count: int, directory: Path) -> dict[str, str]:
        for number in range(2):
            weightsvc.save({"step": number}, "net")
        _append_tag_moves(directory / "registry", count)
        (directory / "registry/catalog.sqlite").unlink()
        results = {"`recover`": verb("recover")}
        registry = weightsvc.connect()
        seconds = [timed(partial(registry.tag, f"net:{1 + number % 2}", "prod")) for number in range(100)]
        results["one more `tag`"] = f"{statistics.median(seconds) * 1000:.1f} ms"
        for line in ("ls net", "log net", "rollback net:prod", "gc", "check"):
            results[f"`{line}`"] = verb(*line.split())
        return results

    compare("events", 10_000, run)


def one_variable(rounds: int) -> None:
    def run(megabytes: int, directory: Path) -> dict[str, str]:
        entry = {"dtype": "F32", "shape": [megabytes * 250, 1000], "data_offsets": [0, megabytes * 10**6]}
        header = json.dumps({"w": entry}).encode()
        with (source := directory / "in.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.writelines(noise(250_000).data for _ in range(megabytes))
        results = {}
        with serve_in_process(directory / "registry", stderr=subprocess.DEVNULL) as server:
            results["`push` over HTTP"] = verb("push", source, f"{server.url}/net")
            source.unlink()
            for suffix in ("safetensors", "npz", "h5", "ckpt"):
                ref = f"{server.url}/net:1" if suffix == "safetensors" else "net:1"
                how = " over HTTP" if suffix == "safetensors" else ""
                results[f"`pull` to .{suffix}{how}"] = verb("pull", ref, directory / f"out.{suffix}")
                results[f"`push` of that .{suffix}"] = verb("push", directory / f"out.{suffix}", "again")
                for file in directory.glob("out.*"):
                    file.unlink()
        return results

    compare("MB in one variable", 400, run)


def small_things(rounds: int) -> None:
    with tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-") as directory:
        os.environ["WEIGHTSVC_REGISTRY"] = directory
        draft, block = weightsvc.connect().draft("net", "tiles"), noise(4, 4)
        for number in range(10_000):
            draft.write("w", block, (number // 100 * 4, number % 100 * 4), (400, 400))
        print_table_head("work", "time")
        print(f"| `commit` of 10,000 parts | {timed(draft.commit):.2f} s |")
        for work, command in {
            "import weightsvc": ["-c", "import weightsvc"],
            "weightsvc ls": ["-m", "weightsvc", "ls"],
        }.items():
            seconds = statistics.median(measured(*command)[0] for _ in range(rounds))
            print(f"| `{work}`, with Python's start | {seconds:.2f} s |")


if __name__ == "__main__":
    print_header(table=False)
    run_parts(__doc__, variables, versions, journal, one_variable, small_things)
