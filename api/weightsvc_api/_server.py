"""Running the application under uvicorn."""

import socket
from collections.abc import Callable

import uvicorn
from uvicorn.supervisors import Multiprocess

from weightsvc._core.errors import AccessError, UnavailableError
from weightsvc_api._app import create_app
from weightsvc_api._loopback import is_loopback

_GRACE_SECONDS = 30
_BACKLOG = 2048


def serve(host: str, port: int, workers: int, announce: Callable[[str], None]) -> None:
    """Serve until a signal arrives. `announce` is told the URL, whose port is a free one if `port` is 0."""
    if not is_loopback(host):
        raise AccessError(f"Refusing to listen on {host}: anyone there could read and delete every model.")
    # A bad setting is reported here, once, and not by every worker.
    app = create_app()
    config = uvicorn.Config(
        app if workers == 1 else "weightsvc_api:create_app",
        factory=workers > 1,
        workers=workers,
        log_level="warning",
        timeout_graceful_shutdown=_GRACE_SECONDS,
        proxy_headers=False,
        ws="none",
    )
    # Listening before the announcement lets a client connect as soon as it has read the URL.
    with _listen(host, port) as listener:
        announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        if workers == 1:
            uvicorn.Server(config).run([listener])
        else:
            Multiprocess(config, [listener]).run()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UnavailableError(
            f"Cannot listen on {host}, port {port}: {reason}. Try another --port."
        ) from None
