"""http(s) URLs: a web server as a Host.

A web server lists nothing, so a file's neighbours are found by their names. A file is read by ranges. It is
read from a temporary copy where the server has no ranges, or gives no means to tell that two ranges are of
one version. Requests go through a `Downloader`, which `hub` uses too.
"""

import contextlib
import email.utils
import functools
import hashlib
import re
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, Generic, NamedTuple, TypeVar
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
from weightsvc._base.secret import Secret
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.http import BUSY_STATUSES, BrokenAnswerError, HttpClient, NoAnswerError, origin_of
from weightsvc._io.local import read_at
from weightsvc._io.remote import BLOCK_BYTES, Host, RemoteBytes, Segments, file_changed
from weightsvc._io.urls import as_secret

T = TypeVar("T")

READ_SECONDS = 60
_MAX_REDIRECTS = 10
# Object stores and their caches also answer 500 to a request that a second attempt serves.
_BUSY_STATUSES = BUSY_STATUSES | {500}
_CONTENT_RANGE = re.compile(r"bytes (?P<first>[0-9]+)-(?P<last>[0-9]+)/(?P<size>[0-9]+)")
_STEP_BYTES = 1 * MIB
_ADVICE = "Check the URL, and that its password or signature is still valid. A pickle holds neither."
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
        self._query = as_secret(f"?{parts.query}" if parts.query else "")
        self._downloader = Downloader(self._origin, functools.partial(_basic_auth, Secret(user)), _ADVICE)

    def find(self, path: Segments) -> RemoteBytes | None:
        return find_on_web(Link(self._downloader, self.label(path) + self._query.reveal()))

    def names(self, path: Segments) -> list[str]:
        return []

    def label(self, path: Segments) -> str:
        known = len(path)
        while path[:known] not in self._spellings:
            known -= 1
        added = [quote(name, errors="surrogateescape") for name in path[known:]]
        return "/".join([self._origin, *self._spellings[path[:known]], *added])


def _basic_auth(secret: Secret) -> dict[str, str]:
    """Return the headers for the USER or USER:PASSWORD of a URL, which may be empty."""
    user = secret.reveal()
    if not user:
        return {}
    login = user if ":" in user else f"{user}:"
    return urllib3.make_headers(basic_auth=unquote_to_bytes(login).decode("latin-1"))


# Requests.


class Downloader:
    """Sends requests, follows redirects, and raises failures as our errors, which quote no secret."""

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

    def get(self, url: str, span: range | None, receive: Callable[[BaseHTTPResponse], T]) -> "_Answer[T]":
        """Ask for the bytes `span` of `url`, or for all, and return what `receive` makes of the answer.

        `receive` gets an answer of status 200, 206 or 416. It is called again if the answer breaks off.
        """
        for redirects in range(_MAX_REDIRECTS + 1):
            try:
                return _Answer(self._request("GET", url, span, receive), url, redirects)
            except _RedirectedError as redirect:
                url = _redirect_target(url, redirect.location)
        raise UnavailableError(f"it redirects more than {_MAX_REDIRECTS} times.")

    def follow(self, url: str, redirects: int, method: str) -> str:
        """Return where that many redirects lead if no range is asked for. No file is read."""
        for _ in range(redirects):
            try:
                self._request(method, url, None, lambda response: None)
                break
            except _RedirectedError as redirect:
                url = _redirect_target(url, redirect.location)
        return url

    def _request(
        self, method: str, url: str, span: range | None, receive: Callable[[BaseHTTPResponse], T]
    ) -> T:
        def receive_checked(response: BaseHTTPResponse) -> T:
            if location := response.get_redirect_location():
                raise _RedirectedError(location)
            self._check_status(response)
            return receive(response)

        try:
            return self._client.request(method, url, receive_checked, self._headers(url, span))
        except NoAnswerError as error:
            raise UnavailableError(f"{error}.") from None
        except UnicodeError:
            raise UnavailableError(_INVALID_TARGET) from None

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


@dataclass
class _Answer(Generic[T]):
    """What was made of an answer, the URL that gave it, and how many redirects led there."""

    result: T
    url: str
    redirects: int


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


class Link:
    """A file's URL, and a shortcut to where its redirects lead, which saves a round trip for each range.

    The shortcut's signature may expire, or may cover only the range that was asked for, as the Hub's does.
    A shortcut that is refused is therefore renewed by asking for no range.
    """

    def __init__(self, downloader: Downloader, url: str) -> None:
        self._downloader = downloader
        self._secret_url = as_secret(url)
        self._shortcut: str | None = None
        self._redirects = 0
        self._may_take_shortcuts = True
        self._lock = ProcessLock()

    def __getstate__(self) -> dict[str, Any]:
        # The shortcut's signature would let anyone read a private file.
        return {**vars(self), "_shortcut": None}

    @property
    def _url(self) -> str:
        return self._secret_url.reveal()

    def look_ahead(self) -> None:
        """Find the shortcut before any range is asked for. The server must allow HEAD, as the Hub does."""
        self._shortcut = self._downloader.follow(self._url, 1, "HEAD")
        self._redirects = 1

    def get(self, span: range | None, receive: Callable[[BaseHTTPResponse], T]) -> T:
        """Ask for the bytes `span` of the file, or for all, as `Downloader.get` does."""
        shortcut = self._shortcut
        if shortcut is not None and shortcut != self._url:
            with contextlib.suppress(AccessError, NotFoundError):
                return self._downloader.get(shortcut, span, receive).result
            with contextlib.suppress(AccessError, NotFoundError):
                return self._downloader.get(self._renew(shortcut), span, receive).result
            self._may_take_shortcuts = False
        answer = self._downloader.get(self._url, span, receive)
        self._redirects = answer.redirects
        self._shortcut = answer.url if self._may_take_shortcuts else None
        return answer.result

    def get_anew(self, span: range | None, receive: Callable[[BaseHTTPResponse], T]) -> T:
        """Ask as `get` does, but without the shortcut, since the URL may lead elsewhere by now."""
        return self._downloader.get(self._url, span, receive).result

    def _renew(self, refused: str) -> str:
        with self._lock:
            # Another thread may have renewed it already.
            if self._shortcut == refused:
                self._shortcut = self._downloader.follow(self._url, self._redirects, "GET")
            return self._shortcut or self._url


# Files.


def find_on_web(link: Link, *, is_immutable: bool = False) -> RemoteBytes | None:
    """Return the file that a link leads to, or None if there is none.

    It asks for the first block, and not with HEAD, which a presigned URL does not allow. An immutable file is
    not checked for changes.
    """

    def receive(response: BaseHTTPResponse) -> RemoteBytes | _NoRanges:
        if response.status == 200:
            return _DownloadedFile(link, response)
        served = _content_range(response)
        # An empty file has no first block, and the ranges of one that is stored compressed are of no use.
        if served is None or served.span != range(min(BLOCK_BYTES, served.file_size)):
            return _NoRanges()
        version = {} if is_immutable else _version_of(response, served.file_size)
        if served.file_size > BLOCK_BYTES and not (version or is_immutable):
            is_just_written = response.headers.get("Last-Modified", "never") == response.headers.get("Date")
            return _NoRanges(range(served.file_size), is_just_written)
        return _RangedFile(link, served.file_size, version, _read_exactly(response, len(served.span)))

    try:
        found = link.get(range(BLOCK_BYTES), receive)
        if isinstance(found, _NoRanges) and found.is_just_written:
            # Once its second is over, the date tells this version from any later one.
            time.sleep(1)
            found = link.get_anew(range(BLOCK_BYTES), receive)
        if isinstance(found, _NoRanges):
            return _download(link, found.whole)
    except NotFoundError:
        return None
    return found


class _NoRanges(NamedTuple):
    """What is known of a file that cannot be read by ranges."""

    # All its bytes, if the server does serve ranges and only their version is in doubt.
    whole: range | None = None
    is_just_written: bool = False


def _download(link: Link, whole: range | None) -> RemoteBytes:
    """Fetch a file in one answer: as the range `whole` if the server gives that, and else with no range."""

    def receive_range(response: BaseHTTPResponse) -> RemoteBytes | None:
        return _DownloadedFile(link, response) if _is_whole(response) else None

    if whole and (file := link.get_anew(whole, receive_range)):
        return file
    return link.get_anew(None, functools.partial(_DownloadedFile, link))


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


def _is_whole(response: BaseHTTPResponse) -> bool:
    served = _content_range(response)
    return response.status == 200 or (served is not None and served.span == range(served.file_size))


def _version_of(response: BaseHTTPResponse, size: int) -> dict[str, str]:
    """Return the headers that are sure to differ once the file has other bytes. There may be none.

    A weak ETag may stay as it is, and so may the date if the file is written twice in one second.
    """
    etag, date = response.headers.get("ETag", ""), response.headers.get("Last-Modified", "")
    modified = _seconds_in(date)
    # nginx makes its ETag of the date and the size, so that says no more than they do.
    restates_date = modified is not None and etag == f'"{modified:x}-{size:x}"'
    if etag and not etag.startswith("W/") and not restates_date:
        return {"ETag": etag}
    now = _seconds_in(response.headers.get("Date", "")) or int(time.time())
    if modified is None or modified >= now:
        return {}
    return {"ETag": etag.removeprefix("W/"), "Last-Modified": date}


def _seconds_in(date: str) -> int | None:
    """Return a header's date as seconds since 1970, or None if it is no date."""
    try:
        return int(email.utils.parsedate_to_datetime(date).timestamp())
    except (ValueError, OverflowError):
        return None


def _check_version(response: BaseHTTPResponse, version: Mapping[str, str]) -> None:
    for header, value in version.items():
        if response.headers.get(header, "").removeprefix("W/") != value:
            raise file_changed()


def _read_exactly(response: BaseHTTPResponse, size: int) -> bytes:
    data = response.read(size)
    if len(data) < size:
        raise BrokenAnswerError("the answer ended early")
    return data


class _RangedFile(RemoteBytes):
    """A file on a server that has ranges."""

    def __init__(self, link: Link, size: int, version: Mapping[str, str], first_block: bytes) -> None:
        self._link = link
        self.size = size
        self._version = version
        self.first_block = first_block

    def fetch(self, offset: int, buffer: Array) -> None:
        span = range(offset, offset + buffer.size)

        def receive(response: BaseHTTPResponse) -> None:
            self._check_answer(response, span)
            for at in range(0, buffer.size, _STEP_BYTES):
                step = buffer[at : at + _STEP_BYTES]
                step.data[:] = _read_exactly(response, step.size)

        self._link.get(span, receive)

    def check_unchanged(self) -> None:
        # A file without a version has only one block, which is compared.
        span = range(1 if self._version else len(self.first_block))

        def receive(response: BaseHTTPResponse) -> None:
            self._check_answer(response, span)
            if _read_exactly(response, len(span)) != self.first_block[: len(span)]:
                raise file_changed()

        self._link.get_anew(span, receive)

    def _check_answer(self, response: BaseHTTPResponse, span: range) -> None:
        """Raise unless the answer holds the bytes `span` of the version that was opened."""
        served = _content_range(response)
        is_resized = response.status == 416 or (served is not None and served.file_size != self.size)
        if is_resized:
            raise file_changed()
        _check_version(response, self._version)
        is_whole_file = response.status == 200 and response.length_remaining == len(span) == self.size
        if not is_whole_file and served != _ContentRange(span, self.size):
            raise UnavailableError(f"the server sent other bytes than {span.start} to {span.stop - 1}.")


class _DownloadedFile(RemoteBytes):
    """A temporary copy of a whole file. A pickle of it downloads the file again, which must be unchanged."""

    is_local = True

    def __init__(self, link: Link, response: BaseHTTPResponse) -> None:
        self._link = link
        self._lock = ProcessLock()
        self._file: IO[bytes] | None
        self._file, self._digest = self._save(response)
        self.size = self._file.tell()
        self._version = _version_of(response, self.size)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    def fetch(self, offset: int, buffer: Array) -> None:
        with self._lock:
            if self._file is None:
                file, digest = self._link.get_anew(None, self._save)
                if digest != self._digest:
                    raise file_changed()
                self._file = file
        with _disk_errors():
            while buffer.size:
                count = read_at(self._file.fileno(), buffer.data, offset)
                if count == 0:
                    raise file_changed()
                offset, buffer = offset + count, buffer[count:]

    def check_unchanged(self) -> None:
        def receive(response: BaseHTTPResponse) -> None:
            if self._version:
                _check_version(response, self._version)
                return
            digest = hashlib.sha256()
            for data in response.stream(_STEP_BYTES):
                digest.update(data)
            if digest.digest() != self._digest:
                raise file_changed()

        self._link.get_anew(None, receive)

    def _save(self, response: BaseHTTPResponse) -> tuple[IO[bytes], bytes]:
        """Write an answer to a temporary file that lives as long as `self`. Return it and its digest."""
        if not _is_whole(response):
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
        raise from_os_error(error, "keep a copy in TMPDIR, which this server makes necessary") from None
