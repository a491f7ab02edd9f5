"""http(s) URLs: a web server as a Host.

A web server lists nothing, so a file's neighbours are found by their names. A file is read by ranges, or from
a temporary copy where the server has no ranges. Requests go through a `Downloader`, which `hub` uses too.
"""

import contextlib
import functools
import hashlib
import re
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple, TypeVar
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
from weightsvc._io.http import BUSY_STATUSES, BrokenAnswerError, HttpClient, NoAnswerError, origin_of
from weightsvc._io.local import read_at
from weightsvc._io.remote import BLOCK_BYTES, Host, RemoteBytes, Segments, file_changed

T = TypeVar("T")

READ_SECONDS = 60
_MAX_REDIRECTS = 10
# Object stores and their caches also answer 500 to a request that a second attempt serves.
_BUSY_STATUSES = BUSY_STATUSES | {500}
_CONTENT_RANGE = re.compile(r"bytes (?P<first>[0-9]+)-(?P<last>[0-9]+)/(?P<size>[0-9]+)")
_STEP_BYTES = 1 * MIB
_ADVICE = "Check the URL, and that its password or signature is still valid."
_INVALID_TARGET = "it leads to a URL that is not valid."


def parse(url: str) -> tuple[Host, Segments]:
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0 and bool(urllib3.util.parse_url(url).host)
    except ValueError:
        is_valid = False
    if not is_valid:
        # The URL is left out of this message, since it may hold a secret.
        raise FormatError(
            "The URL is not valid: expected http(s)://[USER:PASSWORD@]HOST[:PORT]/PATH[?QUERY]."
        )
    written = parts.path.removeprefix("/").split("/")
    # A file such as https://host/?id=1 has no name of its own.
    if written == [""] and parts.query:
        written = ["download"]
    # An escaped slash stays escaped, or it would split its segment.
    path = tuple(text if "/" in unquote(text) else unquote(text) for text in written)
    spellings = {path[:length]: written[:length] for length in range(len(path))}
    spellings[path] = written if parts.path.strip("/") else [""]
    return _WebServer(parts, spellings), path


class _WebServer(Host):
    can_list = False

    def __init__(self, parts: SplitResult, spellings: dict[Segments, list[str]]) -> None:
        """`spellings` has the URL's path and its folders as they were written, which a signature covers."""
        user, _, address = parts.netloc.rpartition("@")
        self._origin = f"{parts.scheme}://{address}"
        self._spellings = spellings
        # The file's neighbours get the query too, since some signatures cover a whole folder.
        self._query = f"?{parts.query}" if parts.query else ""
        self._downloader = Downloader(self._origin, functools.partial(_basic_auth, user), _ADVICE)

    def find(self, path: Segments) -> RemoteBytes | None:
        return find_on_web(self._downloader, self.label(path) + self._query, self.label(path))

    def names(self, path: Segments) -> list[str]:
        return []

    def label(self, path: Segments) -> str:
        known = len(path)
        while path[:known] not in self._spellings:
            known -= 1
        added = [quote(name, errors="surrogateescape") for name in path[known:]]
        return "/".join([self._origin, *self._spellings[path[:known]], *added])


def _basic_auth(user: str) -> dict[str, str]:
    """Return the headers for the USER or USER:PASSWORD of a URL, which may be empty."""
    if not user:
        return {}
    login = user if ":" in user else f"{user}:"
    return urllib3.make_headers(basic_auth=unquote_to_bytes(login).decode("latin-1"))


# Requests.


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
    """Leaves a request whose answer is a redirect."""

    def __init__(self, location: str) -> None:
        self.location = location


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


# Files.


def find_on_web(
    downloader: Downloader, url: str, label: str, *, is_immutable: bool = False
) -> RemoteBytes | None:
    """Return the file at `url`, or None if there is none. An immutable one is not checked for changes.

    It asks for the first block, and not with HEAD, which a presigned URL does not allow.
    """

    def receive_whole(response: BaseHTTPResponse, final_url: str) -> RemoteBytes:
        return _DownloadedFile(downloader, url, response)

    def receive_first_block(response: BaseHTTPResponse, final_url: str) -> RemoteBytes | None:
        if response.status == 200:
            return receive_whole(response, final_url)
        served = _content_range(response)
        if served is None or served.span != range(min(BLOCK_BYTES, served.file_size)):
            return None
        version = None if is_immutable else _version(response)
        file = _RangedFile(downloader, url, final_url, served.file_size, version)
        file.first_block = _read_exactly(response, len(served.span))
        if not (is_immutable or version) and file.size > BLOCK_BYTES:
            warnings.warn(
                f"{label} comes with no ETag or Last-Modified, so a change while it is open may go unseen.",
                stacklevel=2,
            )
        return file

    try:
        file = downloader.get(url, range(BLOCK_BYTES), receive_first_block)
        # An empty file has no first block, and the ranges of one that is stored compressed are of no use.
        return file or downloader.get(url, None, receive_whole)
    except NotFoundError:
        return None


class _ContentRange(NamedTuple):
    span: range
    file_size: int


def _content_range(response: BaseHTTPResponse) -> _ContentRange | None:
    """Return which bytes of the file an answer holds, or None unless it holds an uncompressed range."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    is_compressed = response.headers.get("Content-Encoding", "identity") != "identity"
    if response.status != 206 or not match or is_compressed:
        return None
    return _ContentRange(range(int(match["first"]), int(match["last"]) + 1), int(match["size"]))


def _version(response: BaseHTTPResponse) -> str | None:
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified")


def _read_exactly(response: BaseHTTPResponse, size: int) -> bytes:
    data = response.read(size)
    if len(data) < size:
        raise BrokenAnswerError("the answer ended early")
    return data


class _RangedFile(RemoteBytes):
    """A file on a server that has ranges. `final_url` is where the redirects from `url` last led."""

    def __init__(
        self, downloader: Downloader, url: str, final_url: str, size: int, version: str | None
    ) -> None:
        self._downloader = downloader
        self._url = url
        self._final_url = final_url
        self.size = size
        self._version = version

    def fetch(self, offset: int, buffer: Array) -> None:
        span = range(offset, offset + buffer.size)

        def receive(response: BaseHTTPResponse, final_url: str) -> None:
            self._check_answer(response, span)
            for at in range(0, buffer.size, _STEP_BYTES):
                step = buffer[at : at + _STEP_BYTES]
                step.data[:] = _read_exactly(response, step.size)
            self._final_url = final_url

        # Asking where a redirect led saves a round trip, until that URL's signature expires.
        if self._final_url != self._url:
            with contextlib.suppress(AccessError, NotFoundError):
                return self._downloader.get(self._final_url, span, receive)
        return self._downloader.get(self._url, span, receive)

    def _check_answer(self, response: BaseHTTPResponse, span: range) -> None:
        """Raise unless the answer holds the bytes `span` of the version that was opened."""
        served = _content_range(response)
        is_resized = response.status == 416 or (served is not None and served.file_size != self.size)
        if is_resized or self._version not in (None, _version(response)):
            raise file_changed()
        is_whole_file = response.status == 200 and response.length_remaining == len(span) == self.size
        if not is_whole_file and served != _ContentRange(span, self.size):
            raise UnavailableError(f"the server sent other bytes than {span.start} to {span.stop - 1}.")


class _DownloadedFile(RemoteBytes):
    """A temporary copy of a whole file. A pickle of it downloads the file again, which must be unchanged."""

    is_local = True

    def __init__(self, downloader: Downloader, url: str, response: BaseHTTPResponse) -> None:
        self._downloader = downloader
        self._url = url
        self._lock = ProcessLock()
        self._file: IO[bytes] | None
        self._file, self._digest = self._save(response)
        self.size = self._file.tell()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    def fetch(self, offset: int, buffer: Array) -> None:
        with self._lock:
            if self._file is None:
                file, digest = self._downloader.get(self._url, None, lambda response, _: self._save(response))
                if digest != self._digest:
                    raise file_changed()
                self._file = file
        with _disk_errors():
            while buffer.size:
                count = read_at(self._file.fileno(), buffer.data, offset)
                if count == 0:
                    raise file_changed()
                offset, buffer = offset + count, buffer[count:]

    def _save(self, response: BaseHTTPResponse) -> tuple[IO[bytes], bytes]:
        """Write an answer to a temporary file that lives as long as `self`. Return it and its digest."""
        if response.status != 200:
            raise UnavailableError(f"the server answered {response.status} when asked for the whole file.")
        digest = hashlib.sha256()
        with contextlib.ExitStack() as on_failure:
            with _disk_errors():
                file = on_failure.enter_context(tempfile.TemporaryFile())
            for data in response.stream(_STEP_BYTES):
                digest.update(data)
                with _disk_errors():
                    file.write(data)
                    file.flush()
            weakref.finalize(self, on_failure.pop_all().close)
        return file, digest.digest()


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    """Raise an OSError as an error of ours, or a full disk would be taken for a broken connection."""
    try:
        yield
    except OSError as error:
        raise from_os_error(error, "keep a copy in TMPDIR, which a server without ranges needs") from None
