"""The server against its peers: `python -m benchmarks.serve`. It needs curl, nginx and wrk."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import urllib3
from fastapi import FastAPI, Response

import weightsvc
from benchmarks.race import print_header, print_row, print_table_head, process_memory, race, run_parts
from benchmarks.weights import bert_base, many_small, noise
from tests.relay import Relay
from tests.servers import Server, free_ports, serve_in_process
from tests.services import eventually
from weightsvc._registry.client import manifests

bare = FastAPI()
_FOUR_KB = bytes(4096)


@bare.get("/w")
async def from_memory() -> Response:
    return Response(_FOUR_KB)


@contextlib.contextmanager
def served(**models: Any) -> Iterator[Server]:
    """Yield a server that has these models, and runs as deployed: with a token, a log and metrics."""
    with tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-") as directory:
        registry = weightsvc.connect(directory)
        for model, values in models.items():
            registry.save(values, f"{model}:prod")
        os.environ["WEIGHTSVC_TOKEN"] = registry._backend.upkeep.create_token("", "write", "*", None)[1]
        with serve_in_process(Path(directory), stderr=subprocess.DEVNULL) as server:
            os.environ.update(WEIGHTSVC_REGISTRY=server.url, WEIGHTSVC_CACHE="off")
            yield server


@contextlib.contextmanager
def peer(command: list[Any], port: int) -> Iterator[str]:
    """Run another server, and yield the URL of its one file."""
    with subprocess.Popen(command) as process:
        try:
            eventually(
                lambda: urllib3.request("HEAD", f"http://127.0.0.1:{port}/w"), urllib3.exceptions.HTTPError
            )
            yield f"http://127.0.0.1:{port}/w"
        finally:
            process.terminate()


def authorization() -> list[str]:
    return ["-H", f"Authorization: Bearer {os.environ['WEIGHTSVC_TOKEN']}"]


def curl(url: str, output: str = "/dev/null") -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["curl", "--silent", "--fail", *authorization(), "-o", output, url], stdout=subprocess.PIPE
    )


def download(rounds: int) -> None:
    values, [port] = noise(100_000_000), free_ports(1)
    with served(large={"w": values}) as server, tempfile.TemporaryDirectory() as root:
        values.tofile(f"{root}/w")
        site = f"access_log off; sendfile on; server {{ listen 127.0.0.1:{port}; root {root}; }}"
        Path(root, "nginx.conf").write_text(
            f"daemon off; master_process off; pid {root}/pid; events {{}} http {{ {site} }}"
        )
        with peer(["nginx", "-e", "stderr", "-c", f"{root}/nginx.conf"], port) as theirs:
            urls = {
                "ours": f"{server.url}/v1/models/large/versions/prod/variables/w?format=raw",
                "nginx": theirs,
            }

            def check(_: Any) -> None:
                assert all(curl(url, "-").communicate()[0] == values.tobytes() for url in urls.values())

            seconds = race(
                {name: lambda url=url: curl(url).communicate() for name, url in urls.items()},
                check,
                2 * rounds,
            )
    print_row("download of 400 MB", seconds["ours"], "nginx", seconds["nginx"])


def seconds_per_request(url: str, *options: str) -> float:
    command = ["wrk", "-t1", "-c16", "-d2s", *authorization(), *options, url]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "Non-2xx" not in report, report
    return 1 / float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


def requests(rounds: int) -> None:
    values, [port] = many_small(10_000), free_ports(1)
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "benchmarks.serve:bare",
        f"--port={port}",
        "--log-level=warning",
    ]
    with (
        served(small=values) as server,
        peer(command, port) as theirs,
        tempfile.NamedTemporaryFile("w") as script,
    ):
        path = "/v1/models/small/versions/prod/variables/block_%d/layer_%d/w?format=raw"
        url = server.url + path % (0, 0)
        assert curl(url, "-").communicate()[0] == values["block_0/layer_0/w"].tobytes()
        script.write(
            "n = 0; function request() n = n + 1; "
            f"return wrk.format(nil, string.format('{path}', n % 100, n / 100 % 100)) end"
        )
        script.flush()
        runs = [
            [seconds_per_request(*how) for how in ([url], [url, "-s", script.name], [theirs])]
            for _ in range(rounds)
        ]
    one, many, bare_route = map(statistics.median, zip(*runs, strict=True))
    print_row("a request for one 4 KB variable, 16 connections", one, "bare FastAPI", bare_route)
    print_row("the same, for each of 10,000 in turn", many, "bare FastAPI", bare_route)


def traffic(rounds: int) -> None:
    values, table = bert_base(), noise(250_000, 128)
    print_table_head("with 20 ms a round trip", "payload", "on the wire", "requests", "time")
    with (
        served(bert=values, small=many_small(10_000), table={"table": table}) as server,
        Relay(server.port, delay=0.02) as relay,
    ):
        os.environ["WEIGHTSVC_REGISTRY"] = relay.url
        sent: list[bytes] = []

        def note_requests(direction: str, data: bytes) -> bytes:
            if direction == "up":
                sent.append(data[:9])
            return data

        def push_new_pooler() -> list[Any]:
            weightsvc.save(values | pooler, "bert")
            return list(pooler.values())

        relay.meddle = note_requests
        pooler = {name: value + 1 for name, value in values.items() if name.startswith("pooler")}
        # Each returns the arrays that it had to move.
        works: dict[str, Any] = {
            "a layer of BERT-base (16 variables)": lambda: (
                weightsvc.open("bert:prod").scope("encoder/layer_3").read().values()
            ),
            "its encoder (192)": lambda: weightsvc.open("bert:prod").scope("encoder").read().values(),
            "100 of 10,000 small variables": lambda: (
                weightsvc.open("small:prod").scope("block_7").read().values()
            ),
            "31,250 unaligned rows": lambda: [weightsvc.open("table:prod")["table"][12_345:43_595]],
            "16 of 128 columns": lambda: [weightsvc.open("table:prod")["table"][:, 40:56]],
            "push of BERT-base with a new pooler": push_new_pooler,
        }
        for work, run in works.items():
            relay.sent = relay.received = 0
            sent.clear()
            manifests._parsed.clear()
            start = time.perf_counter()
            payload = sum(array.nbytes for array in run())
            milliseconds = (time.perf_counter() - start) * 1000
            count = sum(head.startswith((b"GET /v1", b"POST /v1")) for head in sent)
            print(
                f"| {work} | {payload / 1e6:.2f} MB | {(relay.sent + relay.received) / 1e6:.2f} MB | {count} "
                f"| {milliseconds:,.0f} ms |"
            )
        stored = weightsvc.connect().versions("bert")[-1].new_size
        print(f"\nThat push stored {stored / 1e6:.2f} MB of new values.")


def crowd(rounds: int) -> None:
    with served(large={"w": noise(250_000_000)}) as server, urllib3.PoolManager() as pool:
        assert server.process is not None
        peak, delays = 0, []
        pool.request("GET", f"{server.url}/healthz")
        clients = [curl(f"{server.url}/v1/models/large/versions/prod/variables/w") for _ in range(16)]
        while any(client.poll() is None for client in clients):
            start = time.perf_counter()
            assert pool.request("GET", f"{server.url}/healthz").status == 200
            delays.append((time.perf_counter() - start) * 1000)
            peak = max(peak, process_memory("RssAnon", server.process.pid))
            time.sleep(0.05)
        assert not any(client.returncode for client in clients)
    print(
        f"\n16 downloads of 1 GB at once: {peak / 1e6:.0f} MB of anonymous memory at most; "
        f"/healthz took {statistics.median(delays):.0f} ms, and {max(delays):.0f} ms at worst."
    )


if __name__ == "__main__":
    print_header()
    run_parts(__doc__, download, requests, traffic, crowd)
