"""Real servers on loopback: in a thread where that will do, and as processes where it will not."""

import contextlib
import http.server
import os
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import urllib3
import uvicorn
import weightsvc_api

from weightsvc._registry.protocol import PROTOCOL, PROTOCOL_HEADER

COMMAND = [sys.executable, "-m", "weightsvc"]
# What a request to one of the client's routes must state.
OUR_PROTOCOL = {PROTOCOL_HEADER: str(PROTOCOL)}


@dataclass
class Server:
    url: str
    directory: Path
    process: subprocess.Popen | None = None
    # The method and path of each request, for a server in a thread.
    requests: list = field(default_factory=list)
    # The lines that a process printed as it started.
    said: list = field(default_factory=list)

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def request(self, method, path, **options):
        with urllib3.PoolManager(retries=False, timeout=60) as pool:
            return pool.request(method, self.url + path, **options)

    def post_as_client(self, path, headers=None, **options):
        return self.request("POST", path, headers=OUR_PROTOCOL | (headers or {}), **options)

    def get(self, path, **headers):
        """An underscore in a header's name stands for a hyphen."""
        return self.request("GET", path, headers={k.replace("_", "-"): v for k, v in headers.items()})


@contextlib.contextmanager
def serve_in_thread(directory, http="auto", **environment):
    """`http` is uvicorn's protocol class. By default it is not that of `weightsvc serve`."""
    with mock.patch.dict(os.environ, WEIGHTSVC_REGISTRY=str(directory), **environment):
        app = weightsvc_api.create_app()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        handle = Server(f"http://127.0.0.1:{listener.getsockname()[1]}", directory)

        async def recording(scope, receive, send):
            if scope["type"] == "http":
                handle.requests.append((scope["method"], scope["path"]))
            await app(scope, receive, send)

        with run_uvicorn(recording, listener, http=http):
            yield handle


@contextlib.contextmanager
def run_uvicorn(app, listener, **options):
    """Run an ASGI application in a thread."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", interface="asgi3", **options))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def serve_in_process(directory, *arguments, stderr=None, program=COMMAND, **environment):
    command = [*program, "serve", "--port", "0", "--registry", str(directory), *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=os.environ | environment
    ) as process:
        try:
            said = [process.stdout.readline()]
            while said[-1] and not said[-1].startswith("Serving"):
                said.append(process.stdout.readline())
            yield Server(said[-1].split()[-1], directory, process, said=said)
        finally:
            process.terminate()


@contextlib.contextmanager
def serve_handlers(**methods):
    """Yield the address of a server that is no weightsvc. `methods` are its handlers, such as `do_GET`."""
    methods["log_message"] = lambda *_: None
    handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def closed_port():
    """Yield a loopback URL at which nothing listens, and nothing can start to."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def names_lead_to_loopback(patch):
    """Resolve every host's name to this machine, so that a server here can stand for a distant one."""
    resolve = socket.getaddrinfo
    patch.setattr(socket, "getaddrinfo", lambda _, *rest, **options: resolve("127.0.0.1", *rest, **options))


def free_ports(count):
    """Return ports that are free at this moment, for programs that cannot be handed a socket."""
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def run_cli(*arguments, status=0, environment=None, **options):
    """Run the command line in a process of its own, and require its exit status and no traceback."""
    options["env"] = options.get("env", os.environ) | (environment or {})
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done
