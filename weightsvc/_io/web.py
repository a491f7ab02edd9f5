"""http(s) URLs. A web server lists nothing, so a file's neighbours are found by their names."""

import contextlib
import functools
import hashlib
import re
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from http.client import IncompleteRead
from typing import IO, Any, TypeVar
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse

from weightsvc._base.errors import (
    AccessError,
    FormatError,
    NotFoundError,
    UnauthenticatedError,
    UnavailableError,
    from_os_error,
)
from weightsvc._base.limits import MIB
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.http import BUSY_STATUSES, HttpClient, NoAnswerError, origin_of
from weightsvc._io.local import read_at
from weightsvc._io.remote import BLOCK_BYTES, Blob, Host, Segments, changed

T = TypeVar("T")

READ_SECONDS = 60
_MAX_REDIRECTS = 10
# Object stores and their caches also answer 500 to a request that a second attempt serves.
_BUSY_STATUSES = BUSY_STATUSES | {500}


class Downloader:
    """Sends GET requests, follows redirects, and raises failures as our errors, which quote no secret."""

    def __init__(
        self,
        home: str,
        credentials: Callable[[], Mapping[str, str]],
        advice: str,
        read_seconds: float | None = None,
    ) -> None:
        """The headers from `credentials` go only to the origin of `home`. `advice` follows a refusal."""
        self._home = origin_of(home)
        self._credentials = credentials
        self._advice = advice
        self._client = HttpClient(read_seconds or READ_SECONDS, _BUSY_STATUSES)

    def get(self, url: str, span: range | None, receive: Callable[[BaseHTTPResponse, str], T]) -> T:
        """Ask for the bytes `span` of `url`, or for all, and return what `receive` makes of the answer.

        `receive` gets an answer of status 200, 206 or 416 and the URL that gave it. It is called again
        if the answer breaks off.
        """

        def receive_checked(response: BaseHTTPResponse) -> T:
            if location := response.get_redirect_location():
                raise _RedirectedError(location)
            self._check_status(response)
            return receive(response, url)

        for _ in range(_MAX_REDIRECTS + 1):
            try:
                return self._client.request("GET", url, receive_checked, self._headers(url, span))
            except _RedirectedError as redirect:
                url = _redirect_target(url, redirect.location)
            except NoAnswerError as error:
                raise UnavailableError(f"{error}.") from None
            except UnicodeError:
                raise UnavailableError(_INVALID_TARGET) from None
        raise UnavailableError(f"it redirects more than {_MAX_REDIRECTS} times.")

    def _headers(self, url: str, span: range | None) -> dict[str, str]:
        headers = {"Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        if origin_of(url) == self._home:
            headers |= self._credentials()
        return headers

    def _check_status(self, response: BaseHTTPResponse) -> None:
        if response.status in (200, 206, 416):
            return
        answer = f"the server answered {response.status} {response.reason or ''}".strip()
        if response.status in (404, 410):
            raise NotFoundError(f"{answer}.")
        if response.status == 401:
            raise UnauthenticatedError(f"{answer}. {self._advice}")
        if response.status in (400, 403):
            raise AccessError(f"{answer}. {self._advice}")
        raise UnavailableError(f"{answer}.")


class _RedirectedError(Exception):
    def __init__(self, location: str) -> None:
        self.location = location


_INVALID_TARGET = "it leads to a URL that is not valid."


def _redirect_target(url: str, location: str) -> str:
    """Return the URL to which a redirect leads. Raise if it is malformed, or would leave HTTPS."""
    try:
        target = urljoin(url, location)
        scheme, host, _ = origin_of(target)
    except ValueError:
        raise UnavailableError(_INVALID_TARGET) from None
    if scheme not in ("https", origin_of(url)[0]):
        raise UnavailableError(f"it redirects to {scheme}://, which is not followed.") from None
    if not host:
        raise UnavailableError(_INVALID_TARGET) from None
    return target


# A file on a web server: read by ranges, or from a temporary copy where the server has none.


_CONTENT_RANGE = re.compile(r"bytes ([0-9]+)-([0-9]+)/([0-9]+)")
_STEP_BYTES = 1 * MIB


def web_blob(downloader: Downloader, url: str, label: str, *, is_immutable: bool = False) -> Blob | None:
    """Ask with GET, since a presigned URL allows no HEAD."""

    def receive(response: BaseHTTPResponse, final_url: str) -> Blob | None:
        if response.status == 200:
            return _Copy(downloader, url, response)
        served = _served(response)
        if served is None or served[0] != range(min(BLOCK_BYTES, served[1])):
            return None
        version = None if is_immutable else _version(response)
        blob = _Ranges(downloader, url, final_url, served[1], version)
        blob.head = response.read(len(served[0]))
        if len(blob.head) < len(served[0]):
            raise IncompleteRead(blob.head)
        if not (is_immutable or version) and blob.size > BLOCK_BYTES:
            warnings.warn(
                f"{label} comes with no ETag or Last-Modified, so a change while it is open may go unseen.",
                stacklevel=2,
            )
        return blob

    with contextlib.suppress(NotFoundError):
        return downloader.get(url, range(BLOCK_BYTES), receive) or downloader.get(
            url, None, lambda response, _: _Copy(downloader, url, response)
        )
    return None


def _served(response: BaseHTTPResponse) -> tuple[range, int] | None:
    """Return which bytes of the plain file the answer holds, and the file's size."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if (
        response.status != 206
        or not match
        or response.headers.get("Content-Encoding", "identity") != "identity"
    ):
        return None
    return range(int(match[1]), int(match[2]) + 1), int(match[3])


def _version(response: BaseHTTPResponse) -> str | None:
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified")


class _Ranges(Blob):
    def __init__(
        self, downloader: Downloader, url: str, final_url: str, size: int, version: str | None
    ) -> None:
        self._downloader, self._url, self._final_url = downloader, url, final_url
        self.size, self._version = size, version

    def fetch(self, offset: int, buffer: Array) -> None:
        span = range(offset, offset + buffer.size)

        def receive(response: BaseHTTPResponse, final_url: str) -> None:
            served = _served(response)
            is_resized = response.status == 416 or (served is not None and served[1] != self.size)
            if is_resized or self._version not in (None, _version(response)):
                raise changed()
            is_whole = (response.status, response.length_remaining, len(span)) == (200, self.size, self.size)
            if not is_whole and served != (span, self.size):
                raise UnavailableError(f"the server sent other bytes than {span.start} to {span.stop - 1}.")
            for at in range(0, buffer.size, _STEP_BYTES):
                step = buffer[at : at + _STEP_BYTES]
                if len(data := response.read(step.size)) < step.size:
                    raise IncompleteRead(data)
                step.data[:] = data
            self._final_url = final_url

        # Where a redirect led saves a round trip, until its signature expires.
        if self._final_url != self._url:
            with contextlib.suppress(AccessError, NotFoundError):
                return self._downloader.get(self._final_url, span, receive)
        return self._downloader.get(self._url, span, receive)


class _Copy(Blob):
    """A pickled one downloads the file again, which must then be the same."""

    is_local = True

    def __init__(self, downloader: Downloader, url: str, response: BaseHTTPResponse) -> None:
        self._downloader, self._url, self._lock = downloader, url, ProcessLock()
        self._file: IO[bytes] | None
        self._file, self.size, self._digest = self._keep(response)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    def fetch(self, offset: int, buffer: Array) -> None:
        with self._lock:
            if self._file is None:
                file, _, digest = self._downloader.get(self._url, None, lambda answer, _: self._keep(answer))
                if digest != self._digest:
                    raise changed()
                self._file = file
        with _on_disk():
            while buffer.size:
                if not (count := read_at(self._file.fileno(), buffer.data, offset)):
                    raise changed()
                offset, buffer = offset + count, buffer[count:]

    def _keep(self, response: BaseHTTPResponse) -> tuple[IO[bytes], int, bytes]:
        if response.status != 200:
            raise UnavailableError(f"the server answered {response.status} when asked for the whole file.")
        digest = hashlib.sha256()
        with contextlib.ExitStack() as on_failure:
            with _on_disk():
                file = on_failure.enter_context(tempfile.TemporaryFile())
            for data in response.stream(_STEP_BYTES):
                digest.update(data)
                with _on_disk():
                    file.write(data)
                    file.flush()
            weakref.finalize(self, on_failure.pop_all().close)
        return file, file.tell(), digest.digest()


@contextlib.contextmanager
def _on_disk() -> Iterator[None]:
    """Otherwise a full disk would pass for a broken connection."""
    try:
        yield
    except OSError as error:
        raise from_os_error(error, "keep a copy in TMPDIR, which a server without ranges needs") from None


_ADVICE = "Check the URL, and that its password or signature is still valid."


def parse(url: str) -> tuple[Host, Segments]:
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0 and bool(urllib3.util.parse_url(url).host)
    except ValueError:
        is_valid = False
    # The URL is left out of this message, since it may hold a secret.
    if not is_valid:
        raise FormatError(
            "The URL is not valid: expected http(s)://[USER:PASSWORD@]HOST[:PORT]/PATH[?QUERY]."
        )
    written = parts.path.removeprefix("/").split("/")
    # A file such as https://host/?id=1 has no name of its own.
    if written == [""] and parts.query:
        written = ["download"]
    path = tuple(text if "/" in unquote(text) else unquote(text) for text in written)
    spellings = {path: written if parts.path.strip("/") else [""]}
    spellings |= {path[:length]: written[:length] for length in range(len(path))}
    return _Web(parts, spellings), path


class _Web(Host):
    can_list = False

    def __init__(self, parts: SplitResult, spellings: dict[Segments, list[str]]) -> None:
        """A signature covers the path just as it was written, which `spellings` keeps."""
        user, _, address = parts.netloc.rpartition("@")
        self._origin, self._spellings = f"{parts.scheme}://{address}", spellings
        # Neighbours get it too: some signatures cover a whole folder.
        self._query = f"?{parts.query}" if parts.query else ""
        login = unquote_to_bytes(user if ":" in user else f"{user}:").decode("latin-1")
        headers = urllib3.make_headers(basic_auth=login) if user else {}
        self._downloader = Downloader(self._origin, functools.partial(dict, headers), _ADVICE)

    def blob(self, path: Segments) -> Blob | None:
        return web_blob(self._downloader, self.label(path) + self._query, self.label(path))

    def names(self, path: Segments) -> list[str]:
        return []

    def label(self, path: Segments) -> str:
        known = next(length for length in range(len(path), -1, -1) if path[:length] in self._spellings)
        added = (quote(name, errors="surrogateescape") for name in path[known:])
        return "/".join([self._origin, *self._spellings[path[:known]], *added])
