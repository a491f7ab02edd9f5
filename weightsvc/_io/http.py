"""The HTTP client that downloads and the registry's client share: connections, proxies and retries.

urllib3 repeats a request that gets no answer, or whose answer says that the server is busy. It cannot repeat
one whose answer breaks off while it is being read, so `HttpClient.request` does that, from the same budget.
"""

import contextvars
import logging
import math
import os
import random
import re
import ssl
import time
import urllib.request
import weakref
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import (
    HTTPError,
    InvalidHeader,
    MaxRetryError,
    ProtocolError,
    ProxyError,
    ReadTimeoutError,
    SSLError,
)

from weightsvc._base.errors import FormatError
from weightsvc._io.urls import without_queries

T = TypeVar("T")
# The scheme, the host and the port.
Origin = tuple[str | None, str | None, int | None]

# The pauses are 0, 0.2, 0.4, 0.8, 1.6 and 2 seconds, which together outlast a server's start.
# Each request reads these two anew, so a test can lower them.
RETRIES = 6
BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 2
# A request is not repeated if the server asks for a longer pause than this.
MAX_RETRY_AFTER_SECONDS = 60
# The Hub counts requests in windows of five minutes, and the end of one is worth waiting for.
_MAX_RATE_LIMIT_SECONDS = 300
BUSY_STATUSES = frozenset({408, 429, 502, 503, 504})

_CONNECT_SECONDS = 10
_CONNECTIONS_PER_HOST = 16
_MAX_DRAINED_BYTES = 64 * 1024
_BUNDLE_VARIABLE = "REQUESTS_CA_BUNDLE"
# A quota in a RateLimit header that has no requests left, as in `"api";r=0;t=55`.
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(?P<seconds>[0-9]{1,9})")


class BrokenAnswerError(Exception):
    """An answer was cut short or garbled on its way. Its reader raises this to have the request repeated."""


class NoAnswerError(Exception):
    """No attempt got a whole answer. The text is a clause that says why, and `reason` is the last failure."""

    def __init__(self, clause: str, reason: BaseException) -> None:
        super().__init__(clause)
        self.reason = reason


class HttpClient:
    """Keeps connections open, and repeats requests that fail. It can be pickled, and used after a fork."""

    def __init__(self, read_seconds: float | None, busy_statuses: frozenset[int] = BUSY_STATUSES) -> None:
        """`read_seconds` is how long a server may be silent, or None for no limit."""
        self._read_seconds = read_seconds
        self._busy_statuses = busy_statuses
        self._pools: dict[tuple[int, Origin], urllib3.PoolManager] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pools": {}}

    def request(
        self,
        method: str,
        url: str,
        receive: Callable[[BaseHTTPResponse], T],
        headers: Mapping[str, str],
        body: Sequence[bytes | memoryview] = (),
    ) -> T:
        """Send a request, and return what `receive` makes of the answer, or raise NoAnswerError.

        Every method is repeated, so the request must be one that takes effect once however often it
        arrives. `body` is a sequence, not a stream, so that it can be sent again.

        `receive` gets the answer unread, with any status: a redirect, which is never followed, or a busy
        status once the retries are spent. If the answer breaks off, `receive` is called again with a new one.
        """
        retry: urllib3.Retry = _Retry(
            total=RETRIES,
            allowed_methods=None,
            status_forcelist=self._busy_statuses,
            raise_on_status=False,
            backoff_factor=BACKOFF_SECONDS,
            backoff_max=_MAX_BACKOFF_SECONDS,
        )
        pool = self._pool(url)
        token = _is_our_request.set(True)
        try:
            while True:
                response = pool.urlopen(
                    method,
                    url,
                    redirect=False,
                    body=body or None,
                    headers=headers,
                    retries=retry,
                    preload_content=False,
                )
                try:
                    return receive(response)
                except (BrokenAnswerError, HTTPError, HTTPException, OSError) as error:
                    retry = (response.retries or retry).increment(method, url, error=error)
                finally:
                    _release(response)
                retry.sleep()
        except (HTTPError, HTTPException) as error:
            reason = error.reason if isinstance(error, MaxRetryError) and error.reason else error
            raise NoAnswerError(without_queries(self._describe(reason)), reason) from None
        finally:
            _is_our_request.reset(token)

    def _pool(self, url: str) -> urllib3.PoolManager:
        # A forked process must not talk over its parent's connections.
        key = os.getpid(), origin_of(url)
        if key not in self._pools:
            timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=self._read_seconds)
            pool = _new_pool(url, maxsize=_CONNECTIONS_PER_HOST, timeout=timeout)
            weakref.finalize(self, pool.clear)
            self._pools.setdefault(key, pool)
        return self._pools[key]

    def _describe(self, failure: BaseException) -> str:
        if isinstance(failure, ReadTimeoutError) and self._read_seconds:
            return f"the server sent nothing for {self._read_seconds:g} s"
        if isinstance(failure, ProxyError):
            return f"HTTPS_PROXY failed: {failure.original_error}"
        # The operating system's words are plainer than urllib3's.
        cause = failure.__cause__
        if isinstance(cause, OSError) and cause.strerror:
            return f"the connection failed: {cause.strerror}"
        if isinstance(failure, ProtocolError) and failure.args:
            # Its arguments are a message and the error behind that.
            return f"the connection failed: {failure.args[0]}"
        return f"the connection failed: {failure}"


def origin_of(url: str) -> Origin:
    parts = urllib3.util.parse_url(url)
    default_port = {"http": 80, "https": 443}.get(parts.scheme or "")
    return parts.scheme, parts.host, parts.port or default_port


def was_repeated(response: BaseHTTPResponse) -> bool:
    """Return whether an earlier attempt of this request failed. That attempt may still have taken effect."""
    return bool(response.retries and response.retries.history)


def retry_after(response: BaseHTTPResponse) -> float:
    """Return the seconds that the answer's Retry-After asks for, or 0 if it has no valid one."""
    try:
        return urllib3.Retry().get_retry_after(response) or 0
    except InvalidHeader:
        return 0


def rate_limit_pause(status: int, headers: Mapping[str, str]) -> float:
    """Return the seconds until a rate limit that refused a request ends, or 0 if none did.

    The Hub tells this in a RateLimit header. A limit that lasts too long to wait for gives infinity.
    """
    resets = _SPENT_QUOTA.findall(headers.get("RateLimit", ""))
    if status != 429 or not resets:
        return 0
    seconds = max(map(int, resets))
    # The header's seconds may be rounded down.
    return seconds + 1 if seconds <= _MAX_RATE_LIMIT_SECONDS else math.inf


def wait_for_rate_limit(seconds: float) -> None:
    """Sleep, and log why, since the pause may be long enough to look like a hang."""
    logging.getLogger("weightsvc").warning("The server's rate limit is reached. Waiting %g s.", seconds)
    time.sleep(seconds)


def _release(response: BaseHTTPResponse) -> None:
    """Give the connection back to its pool, closed unless little is left to read on it."""
    unread = response.length_remaining
    if unread is not None and unread <= _MAX_DRAINED_BYTES:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()


class _Retry(urllib3.Retry):
    """urllib3's policy, except that it gives up at once where waiting cannot help."""

    # urllib3's own jitter draws from the global generator, which would disturb a seeded program.
    _jitter = random.SystemRandom()

    def increment(
        self,
        method: str | None = None,
        url: str | None = None,
        response: BaseHTTPResponse | None = None,
        error: Exception | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> "_Retry":
        asks_too_much = response is not None and _asks_to_wait_too_long(response)
        policy = self.new(total=0) if asks_too_much or _is_bad_certificate(error) else self
        return super(_Retry, policy).increment(method, url, response, error, *args, **kwargs)

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        if response is not None and (seconds := rate_limit_pause(response.status, response.headers)):
            wait_for_rate_limit(seconds)
        else:
            super().sleep(response)

    def get_retry_after(self, response: BaseHTTPResponse) -> float:
        return retry_after(response)

    def get_backoff_time(self) -> float:
        return super().get_backoff_time() * self._jitter.uniform(0.8, 1.2)


def _asks_to_wait_too_long(response: BaseHTTPResponse) -> bool:
    if seconds := rate_limit_pause(response.status, response.headers):
        return math.isinf(seconds)
    return retry_after(response) > MAX_RETRY_AFTER_SECONDS


def _is_bad_certificate(error: Exception | None) -> bool:
    if isinstance(error, ProxyError):
        error = error.original_error
    return isinstance(error, SSLError) and isinstance(error.args[0], ssl.SSLCertVerificationError)


def _new_pool(url: str, **options: Any) -> urllib3.PoolManager:
    """Return connections for `url`, with the proxy and the certificates that the environment names."""
    target = urlsplit(url)
    # Plain HTTP never goes through a proxy, which could read the token.
    if target.scheme != "https":
        return urllib3.PoolManager(**options)
    if bundle := os.environ.get(_BUNDLE_VARIABLE):
        options["ssl_context"] = _context_with(bundle)
    proxy = urllib.request.getproxies().get("https")
    if not proxy or urllib.request.proxy_bypass(target.netloc):
        return urllib3.PoolManager(**options)
    try:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=headers, **options)
    except ValueError:
        # The variable's value is left out of the message, since it may hold a password.
        raise FormatError("HTTPS_PROXY must look like http://HOST:PORT.") from None


def _context_with(bundle: str) -> ssl.SSLContext:
    """Return a TLS context that trusts `bundle` as well as the system's certificates and SSL_CERT_FILE."""
    context = urllib3.util.create_urllib3_context()
    context.load_default_certs()
    try:
        if os.path.isdir(bundle):  # noqa: PTH112
            context.load_verify_locations(capath=bundle)
        else:
            context.load_verify_locations(cafile=bundle)
    except OSError as error:
        raise FormatError(f"Cannot use {bundle}, which {_BUNDLE_VARIABLE} names: {error.strerror}.") from None
    return context


_is_our_request = contextvars.ContextVar("is_our_request", default=False)


def _hide_queries(record: logging.LogRecord) -> bool:
    """Take the queries out of what urllib3 logs about our requests, since a query may be a signature."""
    if _is_our_request.get():
        record.msg, record.args = without_queries(record.getMessage()), ()
    return True


for _logger in ("urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry"):
    logging.getLogger(_logger).addFilter(_hide_queries)
