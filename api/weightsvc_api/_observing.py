"""The server's log and its metrics. Neither holds a secret or a query, and the metrics name no model."""

import functools
import json
import logging
import os
import sys
import time
from typing import Any

import prometheus_client as prometheus
from prometheus_client.multiprocess import MultiProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from weightsvc_api._access import caller_in
from weightsvc_api._connections import SENT_BYTES

# It names the directory in which several workers keep their metrics.
MULTIPROCESS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE"})
# Supervisors ask these all the time, so only their failures are logged.
_QUIET_ROUTES = ("/healthz", "/readyz", "/metrics")
_MAX_LOGGED_PATH_LENGTH = 2000
_BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)

LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": f"{__name__}.JsonFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
}


@functools.lru_cache(1)
def _format_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _log_line(level: str, event: str, **fields: Any) -> str:
    seconds, milliseconds = divmod(time.time_ns() // 10**6, 1000)
    moment = f"{_format_second(seconds)}.{milliseconds:03}+00:00"
    return json.dumps({"time": moment, "level": level, "event": event, **fields})


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return _log_line(record.levelname.lower(), record.getMessage(), **trace)


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        common: dict[str, Any] = {"namespace": "weightsvc", "registry": self._registry}
        labels = ("method", "route", "status")
        self._requests = prometheus.Counter("requests", "Requests that were answered.", labels, **common)
        self._sent = prometheus.Counter("sent_bytes", "Bytes in the bodies of answers.", labels, **common)
        self._seconds = prometheus.Histogram(
            "request_seconds",
            "Time to the last byte of an answer.",
            labels,
            buckets=_BUCKET_SECONDS,
            **common,
        )
        self._series: dict[tuple[str, str, int], tuple[Any, ...]] = {}

    def count(self, labels: tuple[str, str, int], seconds: float, sent: int) -> None:
        """Count one request. `labels` are its method, its route and its status."""
        if labels not in self._series:
            metrics = self._requests, self._sent, self._seconds
            self._series[labels] = tuple(metric.labels(*labels) for metric in metrics)
        requests, sent_bytes, durations = self._series[labels]
        requests.inc()
        sent_bytes.inc(sent)
        durations.observe(seconds)

    def exposition(self) -> bytes:
        """Return the metrics of all workers in Prometheus's text format."""
        registry = self._registry
        if MULTIPROCESS_VARIABLE in os.environ:
            registry = prometheus.CollectorRegistry()
            MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return prometheus.generate_latest(registry)


class LogAndCount:
    """Middleware that adds each request to the metrics and the log once its answer has been sent."""

    def __init__(self, app: ASGIApp, metrics: Metrics, access_log: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, sent = time.perf_counter(), 500, 0

        def send_and_count(message: Message) -> Any:
            nonlocal status, sent
            status = message.get("status", status)
            sent += len(message.get("body", b"")) + message.get(SENT_BYTES, 0)
            return send(message)

        try:
            return await self._app(scope, receive, send_and_count)
        finally:
            seconds = time.perf_counter() - start
            method = scope["method"] if scope["method"] in _METHODS else "other"
            route = getattr(scope.get("route"), "path_format", "")
            self._metrics.count((method, route, status), seconds, sent)
            if self._access_log and (status != 200 or route not in _QUIET_ROUTES):
                _log_request(scope, route, status, seconds, sent)


def _log_request(scope: Scope, route: str, status: int, seconds: float, sent: int) -> None:
    path = scope["path"][:_MAX_LOGGED_PATH_LENGTH]
    if "/tokens/" in scope["path"] and "/models/" not in scope["path"]:
        # Someone may try to revoke a token by its secret, which must not reach the log.
        path = route
    caller, client = caller_in(scope), scope.get("client")
    line = _log_line(
        "info",
        "request",
        method=scope["method"],
        path=path,
        status=status,
        bytes=sent,
        ms=round(seconds * 1000, 1),
        client=client[0] if client else None,
        token=caller.token_id if caller else None,
    )
    # The logging module is left out, since it takes longer than a small request does.
    sys.stderr.write(line + "\n")
