"""HTTP to one server: time-outs, retries, and problem documents turned back into errors."""

import json
import os
import random
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec
import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, InvalidHeader, NewConnectionError, ProxyError, SSLError

from weightsvc._base.errors import (
    AccessError,
    FormatError,
    NotFoundError,
    UnauthenticatedError,
    UnavailableError,
    WeightsvcError,
)
from weightsvc._io.http import pool_for
from weightsvc._registry.access import local_user
from weightsvc._registry.protocol import PROBLEMS, REQUEST_HEADER, USER_HEADER

T = TypeVar("T")

_CONNECT_SECONDS, READ_SECONDS = 10, 120
# Seconds before each further attempt. Together they outlast a server's start.
RETRY_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 2.0)
_RETRIED_STATUSES = frozenset({429, 502, 503, 504})
_MAX_RETRY_AFTER_SECONDS = 60
_CONNECTIONS = 16
_MAX_PROBLEM_BYTES = 1 << 20
_ERRORS = {code: kind for kind, (code, _) in PROBLEMS.items()}


class BrokenAnswerError(Exception):
    """An answer was cut short or garbled on its way. Asking again may help."""


class Transport:
    """Any request may be sent more than once, so every route that it is used for must bear that."""

    def __init__(self, server: str, token: str | None, *, is_patient: bool = False) -> None:
        self.server = server
        self._timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=None if is_patient else READ_SECONDS)
        self._headers = {"Accept-Encoding": "gzip"}
        if token := (token or "").strip():
            if not (token.isascii() and token.isprintable()):
                raise FormatError("The token holds characters that no token has.")
            self._headers["Authorization"] = f"Bearer {token}"
        self._pools: dict[int, urllib3.PoolManager] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pools": {}}

    @property
    def identity(self) -> tuple[str, str | None]:
        """Transports with the same one are answered alike."""
        return self.server, self._headers.get("Authorization")

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """Exchange JSON."""
        pieces = [] if body is None else [json.dumps(body, separators=(",", ":")).encode()]
        return self.send(method, path, self.read_json, query, pieces, "application/json", headers)

    def exchange(self, path: str, body: Any, receive: Callable[[BaseHTTPResponse], T]) -> T:
        """Post JSON, for an answer that is not."""
        return self.send("POST", path, receive, None, [msgspec.json.encode(body)], "application/json")

    def remove(self, path: str, query: Mapping[str, Any] | None = None) -> None:
        """For what the journal does not record: once an answer is lost, its absence counts as success."""
        try:
            self.call("DELETE", path, query)
        except NotFoundError as error:
            if not isinstance(error.__cause__, _RepeatedError):
                raise

    def send(
        self,
        method: str,
        path: str,
        receive: Callable[[BaseHTTPResponse], T],
        query: Mapping[str, Any] | None = None,
        body: Sequence[bytes | memoryview] = (),
        content_type: str = "application/octet-stream",
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """Send a request and let `receive` read the answer, again from its start if the connection breaks."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        url = self.server + path + (f"?{urlencode(given)}" if given else "")
        headers = {**self._headers, **(headers or {})}
        if method != "GET":
            headers |= {REQUEST_HEADER: secrets.token_hex(16), USER_HEADER: quote(local_user())}
        if body:
            headers |= {"Content-Type": content_type, "Content-Length": str(sum(map(len, body)))}
        pauses, pause = iter(RETRY_PAUSES), None
        while True:
            try:
                return self._attempt(method, url, headers, body, receive)
            except NotFoundError as error:
                raise error from _RepeatedError() if pause else None
            except (BrokenAnswerError, HTTPError, HTTPException, OSError, _BusyError) as error:
                pause = (
                    None
                    if isinstance(error, SSLError) and "CERTIFICATE" in str(error)
                    else next(pauses, None)
                )
                if pause is None:
                    raise self._give_up(error) from error
                asked = error.seconds if isinstance(error, _BusyError) else 0
                if asked > _MAX_RETRY_AFTER_SECONDS:
                    raise UnavailableError(
                        f"{self._give_up(error)} It asks to wait for {asked:.0f} s."
                    ) from None
            time.sleep(max(asked, pause * _jitter.uniform(0.8, 1.2)))

    def read_json(self, response: BaseHTTPResponse) -> Any:
        data = response.read()
        if response.status == 204:
            return None
        try:
            return json.loads(data)
        except ValueError:
            raise self.not_weightsvc(f"it answered {data[:60]!r}") from None

    def not_weightsvc(self, evidence: str) -> UnavailableError:
        return UnavailableError(f"{self.server} does not look like a weightsvc server: {evidence}.")

    def _attempt(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Sequence[bytes | memoryview],
        receive: Callable[[BaseHTTPResponse], T],
    ) -> T:
        # Redirects are not followed, so the token goes to no other place.
        response = self._pool().urlopen(
            method, url, redirect=False, body=body or None, headers=headers, preload_content=False
        )
        try:
            if response.status >= 300:
                error = self._error_in(response)
                raise (
                    _BusyError(error, _asked_pause(response))
                    if response.status in _RETRIED_STATUSES
                    else error
                )
            return receive(response)
        except BaseException:
            response.close()
            raise
        finally:
            response.release_conn()

    def _pool(self) -> urllib3.PoolManager:
        # A forked process must not talk over its parent's connections.
        if os.getpid() not in self._pools:
            pool = pool_for(self.server, maxsize=_CONNECTIONS, timeout=self._timeout, retries=False)
            weakref.finalize(self, pool.clear)
            self._pools[os.getpid()] = pool
        return self._pools[os.getpid()]

    def _error_in(self, response: BaseHTTPResponse) -> WeightsvcError:
        error = error_from_problem(response.read(_MAX_PROBLEM_BYTES))
        if isinstance(error, UnauthenticatedError) and "Authorization" not in self._headers:
            return UnauthenticatedError(
                f"{self.server} needs a token. Set WEIGHTSVC_TOKEN, which is sent only to the default "
                "registry: "
                f"so also set WEIGHTSVC_REGISTRY, or pass --registry, to {self.server}."
            )
        if error:
            return error
        answer = f"it answered {response.status} {response.reason}"
        if response.status in (401, 403):
            return AccessError(f"{self.server} refuses the request: {answer}.")
        if response.status >= 500 or response.status in _RETRIED_STATUSES:
            return UnavailableError(f"{self.server} is not available: {answer}.")
        moved = response.headers.get("Location")
        return self.not_weightsvc(f"{answer}, pointing to {moved!r}" if moved else answer)

    def _give_up(self, error: Exception) -> WeightsvcError:
        if isinstance(error, _BusyError):
            return error.answer
        if isinstance(error, ProxyError):
            return UnavailableError(f"Cannot reach {self.server} through HTTPS_PROXY: {error.original_error}")
        if isinstance(error, NewConnectionError):
            reason = getattr(error.__cause__, "strerror", None) or error
            return UnavailableError(
                f"Cannot reach {self.server}: {reason}. Is `weightsvc serve` running there?"
            )
        return UnavailableError(f"The connection to {self.server} failed: {error}")


def error_from_problem(document: bytes) -> WeightsvcError | None:
    try:
        problem = json.loads(document)
        return _ERRORS.get(problem["code"], WeightsvcError)(problem["detail"])
    except (KeyError, TypeError, ValueError):
        return None


def is_no_route(error: NotFoundError) -> bool:
    """Whether the server is too old for what was asked."""
    return str(error).startswith("There is no route")


class _BusyError(Exception):
    def __init__(self, answer: WeightsvcError, seconds: float) -> None:
        self.answer, self.seconds = answer, seconds


class _RepeatedError(Exception):
    """The cause of an error that an earlier attempt of the same request may have brought about."""


def _asked_pause(response: BaseHTTPResponse) -> float:
    try:
        return urllib3.Retry().get_retry_after(response) or 0
    except InvalidHeader:
        return 0


# Its own generator, so that a retry does not disturb a seeded program.
_jitter = random.SystemRandom()
