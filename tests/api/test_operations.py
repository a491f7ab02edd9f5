"""Metrics, slow clients, stopping, and input that nobody thought of."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

import weightsvc
from tests.servers import serve_in_process, serve_in_thread
from tests.services import eventually
from tests.values import counting
from weightsvc._registry.protocol import PROTOCOL, PROTOCOL_HEADER

LARGE = counting(12_000_000)
PATH = "/v1/models/net/versions/1/variables/w?format=raw"


@pytest.mark.parametrize(
    "serve",
    [
        pytest.param(serve_in_thread, id="one worker"),
        pytest.param(lambda path: serve_in_process(path, "--workers", "2"), id="two", marks=pytest.mark.slow),
    ],
)
def test_metrics_count_every_workers_requests(serve, registry_path):
    def check():
        values = {}
        for family in text_string_to_metric_families(server.get("/metrics").data.decode()):
            values |= {s.name: s.value for s in family.samples if "variables" in s.labels.get("route", "")}
        assert (values["weightsvc_requests_total"], values["weightsvc_sent_bytes_total"]) == (10, 200)

    weightsvc.save({"w": counting(5)}, "net")
    with serve(registry_path) as server:
        for _ in range(10):
            server.get(PATH)
        eventually(check, seconds=5)


@pytest.mark.slow
def test_a_silent_worker_is_waited_for_and_one_that_dies_is_logged_and_replaced(tmp_path):
    # Each worker notes its id, and stops itself before it can answer anybody.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "if '--multiprocessing-fork' in sys.orig_argv:\n"
        f"    os.mkdir(f'{tmp_path}/worker-{{os.getpid()}}')\n"
        "    signal.raise_signal(signal.SIGSTOP)\n"
    )

    def workers():
        return [int(path.name.removeprefix("worker-")) for path in sorted(tmp_path.glob("worker-*"))]

    def await_stopped(count):
        living = [Path(f"/proc/{pid}/stat") for pid in workers() if Path(f"/proc/{pid}").exists()]
        assert (len(workers()), [path.read_text().split()[2] for path in living]) == (count, ["T", "T"])

    path = os.pathsep.join([str(tmp_path), *sys.path])
    with (
        (tmp_path / "log").open("w") as log,
        serve_in_process(tmp_path / "r", "--workers", "2", stderr=log, PYTHONPATH=path) as server,
    ):
        try:
            eventually(lambda: await_stopped(2))
            slow, killed = workers()
            os.kill(killed, signal.SIGKILL)
            eventually(lambda: await_stopped(3), seconds=20)
            os.kill(slow, signal.SIGCONT)
            assert server.get("/readyz").status == 200
        finally:
            for pid in workers():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
    [event] = [json.loads(line)["event"] for line in (tmp_path / "log").read_text().splitlines()]
    assert event.startswith(f"The worker {killed} was killed by SIGKILL")


def test_sigterm_lets_a_download_finish(registry_path):
    weightsvc.save({"w": LARGE}, "net")
    with serve_in_process(registry_path) as server, urllib3.PoolManager() as pool:
        response = pool.request("GET", server.url + PATH, preload_content=False)
        start = response.read(1000)
        server.process.terminate()
        assert start + response.read() == LARGE.tobytes()
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_clients_that_stall_block_nobody_hold_little_and_are_dropped(registry_path):
    weightsvc.save({"w": LARGE}, "net")
    requests = [
        f"GET {PATH} HTTP/1.1\r\nHost: localhost\r\n\r\n",
        "POST /v1/models/net/versions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\nhalf",
        "GET /healthz HTTP/1.1\r\nHo",
    ]
    with (
        serve_in_process(registry_path, stderr=subprocess.DEVNULL, WEIGHTSVC_STALL_SECONDS="2") as server,
        contextlib.ExitStack() as stack,
    ):
        assert server.get("/healthz").status == 200
        descriptors = Path(f"/proc/{server.process.pid}/fd")
        idle = len(list(descriptors.iterdir()))
        # More than the server has threads.
        for request in requests * 50:
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(
                request.encode()
            )
        assert server.get(PATH).data == LARGE.tobytes()
        peak = int(Path(f"/proc/{server.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        assert peak < 400_000

        def all_are_gone():
            assert len(list(descriptors.iterdir())) <= idle + 2

        eventually(all_are_gone, seconds=30)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path):
    with serve_in_thread(tmp_path / "registry", WEIGHTSVC_ADMIN_TOKEN="fuzzer") as server:
        registry = weightsvc.connect(server.url, token="fuzzer")
        registry.save({"w": counting(3, 4), "words": ["a"], "empty": counting(0, 2)}, "net:prod")
        upload = registry.draft("net", "d")._upload
        # Names that exist, or it would never get past a 404.
        known = {"model": "net", "version": "1", "name": "w", "draft": "d", "upload": upload}
        (tmp_path / "schemathesis.toml").write_text(
            "[parameters]\n" + "".join(f'"path.{k}" = "{v}"\n' for k, v in known.items())
        )
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--header",
            "Authorization: Bearer fuzzer",
            "--header",
            f"{PROTOCOL_HEADER}: {PROTOCOL}",
        ]
        command += [
            "--checks",
            "not_a_server_error,response_schema_conformance",
            "--generation-deterministic",
            "--max-examples",
            "15",
        ]
        for selection in (["--exclude-method", "DELETE"], ["--include-method", "DELETE"]):
            done = subprocess.run(
                [*command, *selection, "--phases", "coverage,fuzzing"],
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stdout[-6000:]
        assert len(server.requests) > 500
