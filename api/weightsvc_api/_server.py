"""Running the application under uvicorn."""

import contextlib
import os
import signal
import socket
import ssl
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from weightsvc import AccessError, FormatError, UnavailableError
from weightsvc._registry.access import EVERY_MODEL, Actor, hash_of, local_user, new_secret
from weightsvc._store.catalog import tokens
from weightsvc._store.journal import Closed
from weightsvc._store.persistence import Persistence
from weightsvc._store.store import Store
from weightsvc_api._access import asks_for_tokens
from weightsvc_api._app import app_for
from weightsvc_api._observing import LOGGING, MULTIPROCESS_VARIABLE
from weightsvc_api._origins import is_loopback
from weightsvc_api._protocol import ImpatientProtocol
from weightsvc_api._settings import PREFIX, load_settings

_GRACE_SECONDS = 30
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
    """Serve until a signal arrives. The last thing said ends in the URL, whose port is a free one for 0."""
    # A bad setting is reported here, once, and not by every worker.
    app = app_for(load_settings(**given_settings))
    settings, persistence = app.state.settings, app.state.persistence
    config = uvicorn.Config(
        app if workers == 1 else "weightsvc_api:create_app",
        factory=workers > 1,
        workers=workers,
        log_config=LOGGING,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        proxy_headers=False,
        ssl_certfile=_checked_certificate(*tls),
        ssl_keyfile=tls[1],
        http=ImpatientProtocol,
        ws="none",
    )
    is_open = not settings.no_auth and not asks_for_tokens(settings, persistence)
    if is_open and not make_first_token and not is_loopback(host):
        raise AccessError(
            f"Refusing to listen on {host}: anyone there could read and delete every model. "
            "Make a token with "
            "`weightsvc token create` or set WEIGHTSVC_ADMIN_TOKEN; "
            "or pass --no-auth if that is what you want."
        )
    # Listening before the announcement lets a client connect as soon as it has read the URL.
    with _listen(host, port) as listener, contextlib.ExitStack() as cleanup:
        # Also after `recover`, which leaves a registry closed whose tokens are lost.
        if make_first_token and not (settings.no_auth or settings.admin_token):
            _make_first_token(persistence, say)
        # uvicorn stops gracefully and then raises the signal again, which would make that look like a crash.
        signal.signal(signal.SIGTERM, _exit)
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Serving {persistence.blobs.label} at {'https' if tls[0] else 'http'}://{address}")
        if workers == 1:
            uvicorn.Server(config).run([listener])
        else:
            # Each worker is a process of its own, and reads its settings from the environment.
            os.environ.update({PREFIX + name.upper(): str(value) for name, value in given_settings.items()})
            os.environ[MULTIPROCESS_VARIABLE] = cleanup.enter_context(tempfile.TemporaryDirectory())
            Multiprocess(config, [listener]).run()


def _exit(*_: object) -> None:
    raise SystemExit(0)


def _make_first_token(persistence: Persistence, say: Callable[[str], None]) -> None:
    def make(connection: Any) -> None:
        if not tokens.list_all(connection):
            tokens.create(connection, "first start", "admin", EVERY_MODEL, None, hash_of(secret))
            persistence.record(connection, [Closed()], Actor(local_user()))
            # Said before it is committed, so that a crash cannot leave a token that nobody has seen.
            say(f"The admin token, which is shown only this once: {secret}")

    secret = new_secret()
    if not Store(persistence).upkeep.list_tokens():
        persistence.change(None, make)


def _checked_certificate(certfile: Path | None, keyfile: Path | None) -> Path | None:
    if certfile is None:
        if keyfile is not None:
            raise FormatError("--keyfile needs --certfile.")
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        raise FormatError(
            f"Cannot use the certificate {certfile} with the key {keyfile or certfile}: {error.strerror}. "
            "Both must be PEM files, and the key must have no password."
        ) from None
    return certfile


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UnavailableError(
            f"Cannot listen on {host}, port {port}: {reason}. Try another --port."
        ) from None
