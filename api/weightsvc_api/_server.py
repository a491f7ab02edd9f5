"""`weightsvc serve`: checking that it is safe to listen, and running the application under uvicorn."""

import contextlib
import os
import shlex
import signal
import socket
import ssl
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import uvicorn

from weightsvc import AccessError, FormatError, UnavailableError
from weightsvc._sources import registry_directory
from weightsvc_api import _first_token
from weightsvc_api._access import asks_for_tokens
from weightsvc_api._app import app_for
from weightsvc_api._connections import LimitedProtocol
from weightsvc_api._observing import LOGGING, MULTIPROCESS_VARIABLE
from weightsvc_api._peers import is_loopback
from weightsvc_api._settings import PREFIX, load_settings
from weightsvc_api._workers import run_workers

_GRACE_SECONDS = 30
# On SIGHUP, uvicorn starts new workers. It keeps an old one if the new one is not ready within this time.
_RESTART_SECONDS = 120
_BACKLOG = 2048


def serve(
    given_settings: Mapping[str, Any],
    host: str,
    port: int,
    workers: int,
    tls: tuple[Path | None, Path | None],
    make_first_token: bool,
    say: Callable[[str], None],
) -> None:
    """Serve until a signal arrives.

    `tls` is the certificate and its key. Port 0 takes a free one. The last line given to `say` ends in the
    URL.
    """
    # A bad setting is reported here, once, and not by every worker.
    app = app_for(load_settings(**given_settings))
    settings, persistence = app.state.settings, app.state.persistence
    certfile, keyfile = tls
    _check_certificate(certfile, keyfile)
    config = uvicorn.Config(
        app if workers == 1 else "weightsvc_api:create_app",
        factory=workers > 1,
        workers=workers,
        log_config=LOGGING,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        timeout_worker_healthcheck=_RESTART_SECONDS,
        proxy_headers=False,
        ssl_certfile=certfile,
        ssl_keyfile=keyfile,
        http=LimitedProtocol,
        ws="none",
    )
    is_loopback_only = not settings.no_auth and not asks_for_tokens(settings, persistence)
    if is_loopback_only and not make_first_token and not is_loopback(host):
        raise AccessError(
            f"Refusing to listen on {host}: anyone there could read and delete every model. "
            "Make a token with `weightsvc token create` or set WEIGHTSVC_ADMIN_TOKEN; "
            "or pass --no-auth if that is what you want."
        )
    # Listening before the announcement lets a client connect as soon as it has read the URL.
    with _listen(host, port) as listener, contextlib.ExitStack() as cleanup:
        # This also opens a registry that `recover` has closed because its tokens were lost.
        if make_first_token and not (settings.no_auth or settings.admin_token):
            path = registry_directory(settings.registry).absolute() / _first_token.FILE_NAME
            _first_token.make_first_token(persistence, path)
            # Every start says this, since the one that made the token may have been killed before it could.
            if _first_token.holds_a_token(persistence, path):
                say(
                    f"The admin token is in a private file. To read it, run `cat {shlex.quote(str(path))}`, "
                    "in Docker after `docker exec CONTAINER`."
                )
        # uvicorn stops gracefully and then raises the signal again, which would make that look like a crash.
        signal.signal(signal.SIGTERM, _exit)
        url = _url_of(host, listener.getsockname()[1], has_tls=certfile is not None)
        say(f"Serving {persistence.blobs.label} at {url}")
        if workers == 1:
            uvicorn.Server(config).run([listener])
        else:
            # Each worker is a process of its own, and reads its settings from the environment.
            os.environ.update({PREFIX + name.upper(): str(value) for name, value in given_settings.items()})
            os.environ[MULTIPROCESS_VARIABLE] = cleanup.enter_context(tempfile.TemporaryDirectory())
            run_workers(config, listener)


def _url_of(host: str, port: int, *, has_tls: bool) -> str:
    scheme = "https" if has_tls else "http"
    if ":" in host:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


def _exit(*_: object) -> None:
    raise SystemExit(0)


def _check_certificate(certfile: Path | None, keyfile: Path | None) -> None:
    if certfile is None:
        if keyfile is not None:
            raise FormatError("--keyfile needs --certfile.")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        raise FormatError(
            f"Cannot use the certificate {certfile} with the key {keyfile or certfile}: {error.strerror}. "
            "Both must be PEM files, and the key must have no password."
        ) from None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UnavailableError(
            f"Cannot listen on {host}, port {port}: {reason}. Try another --port."
        ) from None
