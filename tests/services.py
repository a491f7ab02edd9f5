"""A real PostgreSQL, S3 server and nginx, on loopback. Where they are absent tests skip, but CI fails."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
import urllib3

from tests.servers import free_ports

_FOLDERS = [
    Path(__file__).parents[1] / "build/services/bin",
    *sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1],
    Path("/usr/sbin"),
]
_KEYS = {"accessKey": "made-up", "secretKey": "also-made-up"}


def require(condition, what):
    """Skip the test unless `condition` holds, or fail it if WEIGHTSVC_TEST_EVERYTHING is set."""
    if condition:
        return
    if os.environ.get("WEIGHTSVC_TEST_EVERYTHING"):
        pytest.fail(f"This needs {what}.")
    pytest.skip(f"This needs {what}.")


def program(name):
    """Return the path of a program that the test requires."""
    path = shutil.which(name, path=os.pathsep.join([*map(str, _FOLDERS), os.environ["PATH"]]))
    require(path, f"the program {name}")
    return path


def eventually(attempt, errors=AssertionError, seconds=60):
    """Call `attempt` until it raises none of `errors`, and return its result."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except errors:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


class Postgres:
    def __init__(self, port):
        self.port = port

    def copy_of(self, url):
        """Return the URL of a copy of a database. Copying it ends its other connections."""
        name = url.rpartition("/")[2]
        with psycopg.connect(url, autocommit=True) as connection:
            others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
            connection.execute(f"SELECT pg_terminate_backend(pid) FROM {others}")
        return self.new_database(f"TEMPLATE {name}")

    def new_database(self, options=""):
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(
            f"postgresql://tester@127.0.0.1:{self.port}/postgres", autocommit=True
        ) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return f"postgresql://tester:db-password@127.0.0.1:{self.port}/{name}"


@contextlib.contextmanager
def postgres():
    # PostgreSQL refuses to run as root.
    user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
    initdb, pg_ctl, [port] = program("initdb"), program("pg_ctl"), free_ports(1)
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, "nobody")

        def run(*command):
            subprocess.run(
                [*command, "-D", f"{directory}/data"], check=True, stdout=subprocess.DEVNULL, **user
            )

        run(initdb, "--username=tester", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
        settings = f"-c listen_addresses=127.0.0.1 -c port={port} -c unix_socket_directories='' -c fsync=off"
        run(pg_ctl, "start", "--wait", "--log", f"{directory}/log", "--options", settings)
        try:
            yield Postgres(port)
        finally:
            run(pg_ctl, "stop", "--mode=immediate")


@contextlib.contextmanager
def pgbouncer(url):
    """Yield the URL of a pooler that gives each transaction another connection to that database."""
    [port], database_port = free_ports(1), urlsplit(url).port
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        Path(directory, "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={database_port} user=tester\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\n"
            "server_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
        )
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        with subprocess.Popen([program("pgbouncer"), "-q", f"{directory}/ini"], **user) as process:
            try:
                pooled = url.replace(f":{database_port}/", f":{port}/")
                eventually(lambda: psycopg.connect(pooled).close(), psycopg.OperationalError)
                yield pooled
            finally:
                process.kill()


def nginx(root):
    return _nginx(f"root {root};")


@contextlib.contextmanager
def _nginx(directives, listen=""):
    """Yield the URL of an nginx, and a function that stops it and returns the bytes sent for each request."""
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as directory:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        Path(directory, "conf").write_text(
            f"daemon off; master_process off; pid pid; events {{}} http {{ log_format sent $bytes_sent; "
            f"access_log sent sent; {' '.join(f'{kind}_temp_path .;' for kind in kinds)} "
            f"server {{ listen 127.0.0.1:{port} {listen}; {directives} }} }}"
        )
        with subprocess.Popen([program("nginx"), "-p", directory, "-c", "conf", "-e", "errors"]) as process:

            def stop():
                process.terminate()
                process.wait()
                return list(map(int, Path(directory, "sent").read_text().split()))

            try:
                eventually(lambda: socket.create_connection(("127.0.0.1", port)).close(), OSError)
                yield f"http://127.0.0.1:{port}", stop
            finally:
                process.kill()


@contextlib.contextmanager
def proxy(port, prefix, certificate_directory=None):
    """Yield the port of an nginx that takes the prefix off, with TLS if its certificate has a place."""
    directives = (
        f"location {prefix} {{ proxy_pass http://127.0.0.1:{port}/; proxy_set_header Host $http_host; }}"
    )
    if certificate_directory:
        certificate, key = self_signed(certificate_directory)
        directives += f" ssl_certificate {certificate}; ssl_certificate_key {key};"
    with _nginx(directives, "ssl" if certificate_directory else "") as (url, _):
        yield urlsplit(url).port


def self_signed(directory):
    """Write a certificate for 127.0.0.1 and its key, and return their paths."""
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return certificate, key


class S3:
    def __init__(self, port, pid=None):
        self.port, self.pid = port, pid

    def environment(self, port=None):
        """Return the variables that point a client at this server, or at a relay to it on `port`."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "false",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": _KEYS["accessKey"],
            "AWS_SECRET_ACCESS_KEY": _KEYS["secretKey"],
        }

    def new_storage(self):
        return f"s3://weights/{secrets.token_hex(6)}"


@contextlib.contextmanager
def seaweedfs(*flags):
    """Yield an S3 server that has the empty bucket "weights". `flags` override the usual ones."""
    weed = program("weed")
    options = []
    for component in ("master", "volume", "filer", "s3"):
        options += [f"{component}.port", f"{component}.port.grpc"]
    ports = dict(zip(options, free_ports(len(options)), strict=True))
    identity = {"name": "test", "credentials": [_KEYS], "actions": ["Admin", "Read", "Write", "List"]}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "identities.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            weed,
            "server",
            f"-dir={directory}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=1024",
            "-s3",
            "-s3.port.iceberg=0",
            f"-s3.config={directory}/identities.json",
            "-volume.preStopSeconds=0",
            "-volume.max=30",
            *flags,
            *(f"-{option}={port}" for option, port in ports.items()),
        ]
        with subprocess.Popen(
            command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                eventually(lambda: _make_bucket(ports), (AssertionError, urllib3.exceptions.HTTPError))
                yield S3(ports["s3.port"], process.pid)
            finally:
                process.kill()


def _make_bucket(ports):
    with urllib3.PoolManager(retries=False, timeout=10) as pool:
        assert pool.request("POST", f"http://127.0.0.1:{ports['filer.port']}/buckets/weights/").status < 500
        assert pool.request("GET", f"http://127.0.0.1:{ports['s3.port']}/status").status == 200


# Switches on the loopback interface, which is off in a new network namespace, and then runs its arguments.
_WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
set_flags, up = 0x8914, 1
fcntl.ioctl(socket.socket(), set_flags, struct.pack("16sh22x", b"lo", up))
os.execv(sys.argv[1], sys.argv[1:])
"""


def in_own_network():
    """Return the start of a command whose processes have only loopback, and all end with the first.

    TensorFlow's servers need this, since they listen on every interface and cannot be stopped.
    """
    isolated = [program("unshare"), "--net", "--map-root-user", "--pid", "--fork", "--kill-child"]
    require(subprocess.run([*isolated, "true"]).returncode == 0, "a network namespace")
    return [*isolated, sys.executable, "-c", _WITH_LOOPBACK]
