"""The storage of deploy/compose.yaml, run with its settings as plain processes.

127.0.0.1 stands for a container's own loopback, and 127.0.0.2 for the compose network.
"""

import os
import socket
import subprocess
from pathlib import Path

import pytest
import urllib3
import yaml

from tests import services
from tests.servers import free_ports
from weightsvc._store.s3 import S3Blobs

DEPLOY = Path(__file__).parents[1] / "deploy"
LISTENING = "0A"
# 127.0.0.1, as /proc/net/tcp writes it.
OWN_LOOPBACK = "0100007F"


def assert_only_on_own_loopback(pid):
    sockets = {descriptor.resolve().name for descriptor in Path(f"/proc/{pid}/fd").iterdir()}
    addresses = []
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()):
            if row[3] == LISTENING and f"socket:[{row[9]}]" in sockets:
                addresses.append(row[1].partition(":")[0])
    # The master, the volumes, the filer and S3 each have a port for HTTP and one for gRPC.
    assert addresses == [OWN_LOOPBACK] * 8


@pytest.mark.slow
def test_the_compose_network_reaches_only_s3_which_asks_for_keys(tmp_path_factory, monkeypatch):
    # The path of a Unix socket must be short.
    directory = tmp_path_factory.mktemp("compose")
    storage = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["storage"]
    assert storage["network_mode"] == "none"
    flags = []
    for flag in storage["command"][1:]:
        if not flag.startswith(("-dir=", "-volume.max=")):
            flags.append(flag.replace("/tmp/", f"{directory}/").replace("0.0.0.0", "127.0.0.2"))

    [port] = free_ports(1)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    settings = (DEPLOY / "s3.conf").read_text().replace("/sockets/", f"{directory}/")
    settings = settings.replace("listen 8333", f"listen 127.0.0.2:{port}")
    settings = settings.replace("http {", "http {" + "".join(f"{kind}_temp_path .;" for kind in kinds))
    (directory / "conf").write_text(f"daemon off; master_process off; pid pid; {settings}")
    command = [services.program("nginx"), "-p", directory, "-c", "conf", "-e", "errors"]
    with services.seaweedfs(*flags) as weed, subprocess.Popen(command) as gateway:
        try:
            services.eventually(lambda: socket.create_connection(("127.0.0.2", port)).close(), OSError)
            url = f"http://127.0.0.2:{port}"
            for name, value in (weed.environment() | {"AWS_ENDPOINT_URL": url}).items():
                monkeypatch.setenv(name, value)
            blobs, data = S3Blobs("s3://weights/registry"), os.urandom(12_000_000)
            blobs.create("journal/1", b"first")
            blobs.create("journal/1", b"second")
            blobs.put("packs/large", [data])
            assert (blobs.get("packs/large"), blobs.get("journal/1")) == (data, b"first")
            assert blobs.sizes("packs") == {"packs/large": len(data)}
            with urllib3.PoolManager() as pool:
                assert pool.request("GET", f"{url}/weights/registry/journal/1").status == 403
            assert_only_on_own_loopback(weed.pid)
        finally:
            gateway.kill()
