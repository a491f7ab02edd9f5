"""hf:// URLs: a repository of the Hugging Face Hub as a Host.

huggingface_hub supplies the endpoint and the token, and resolves a revision to a commit with its list of
files. A file is then read from that library's cache if it is there, and otherwise by ranges, as on any web
server. Without the Hub, only the cache is read, and a branch is looked up there only if the user is offline
on purpose.
"""

import contextlib
import functools
import math
import re
import urllib.request
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from weightsvc._base.environment import missing_extra
from weightsvc._base.errors import (
    AccessError,
    CorruptionError,
    FormatError,
    NotFoundError,
    UnavailableError,
    WeightsvcError,
)
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io import http, hub_cache
from weightsvc._io.files import File
from weightsvc._io.local import LocalFolder
from weightsvc._io.plain_http import check_token_may_go_to
from weightsvc._io.remote import BLOCK_BYTES, Host, RemoteBytes, Segments, explained
from weightsvc._io.urls import without_queries
from weightsvc._io.web import Downloader, Link, find_on_web

try:
    import huggingface_hub
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]
except ImportError:
    raise missing_extra("hf:// needs huggingface_hub", "hub") from None

_URL = re.compile(
    r"(?i:hf)://(?:(?P<kind>model|dataset|space)s/)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/[0-9]+|refs/convert/[\w-]+|[^/?]+))?(?:/(?P<path>[^?]*))?",
    re.ASCII,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_EXPECTED_FORM = "A URL on the Hub looks like hf://OWNER/REPO[@REVISION][/PATH], with no query."
_ADVICE = "If it is private or gated, get access on the Hub, and set HF_TOKEN or run `hf auth login`."
_WITHOUT_TOKEN = " A public repository needs no token: HF_HUB_DISABLE_IMPLICIT_TOKEN=1 leaves it out."


def parse(url: str) -> tuple[Host, Segments]:
    match = _URL.fullmatch(url)
    if not match:
        raise FormatError(_EXPECTED_FORM)
    revision = unquote(match["revision"] or "main")
    # A revision is also a path in the cache, which it must not leave.
    if not revision.isprintable() or any(segment in ("", "..") for segment in revision.split("/")):
        raise FormatError(_EXPECTED_FORM)
    path = tuple(filter(None, (match["path"] or "").split("/")))
    with explained(f"open {url}"):
        return _Repository(match["kind"] or "model", match["repository"], revision), path


class _Repository(Host):
    """One commit of a repository, whose files never change."""

    refuses_absent_names = False

    def __init__(self, kind: str, name: str, revision: str) -> None:
        self._kind, self._name, self._endpoint = kind, name, constants.ENDPOINT
        self._root = f"hf://{name}" if kind == "model" else f"hf://{kind}s/{name}"
        self._cache = Path(constants.HF_HUB_CACHE, "--".join([f"{kind}s", *name.split("/")]))
        # The commit's files that the cache lacks, if the Hub cannot be asked for them.
        self._not_fetched: list[str] = []
        self._commit, files = self._resolve(revision)
        self._files = {tuple(name.split("/")): size for name, size in files.items()}
        headers = functools.partial(_headers_for, self._endpoint)
        self._downloader = Downloader(self._endpoint, headers, _ADVICE, constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def find(self, path: Segments) -> RemoteBytes | None:
        if path not in self._files:
            return None
        name = "/".join(path)
        if cached := self._snapshot(self._commit).file(name):
            return _CachedFile(cached)
        url = f"{self._endpoint}/{self._root.removeprefix('hf://')}/resolve/{self._commit}/{quote(name)}"
        size = self._files[path]
        request = functools.partial(_request_file, Link(self._downloader, url), size)
        return request() if size is None else _ListedFile(size, request)

    def names(self, path: Segments) -> list[str]:
        depth = len(path)
        return [file[depth] for file in self._files if len(file) > depth and file[:depth] == path]

    def label(self, path: Segments) -> str:
        return "/".join([f"{self._root}@{self._commit}", *path])

    def not_fetched(self, path: Segments) -> list[str]:
        prefix = "".join(f"{segment}/" for segment in path)
        return [name.removeprefix(prefix) for name in self._not_fetched if name.startswith(prefix)]

    def _resolve(self, revision: str) -> tuple[str, dict[str, int | None]]:
        """Return a revision's commit, and its files with their sizes where those are known.

        If the Hub cannot be asked, the commit and the files are those in the cache.
        """
        if constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE is set"
        else:
            try:
                return self._ask_hub(revision)
            except UnavailableError as error:
                cause = str(error)
        commit = self._cached_commit(revision)
        if commit is None:
            raise UnavailableError(f"{cause}, and the Hub's cache does not have it.")
        snapshot = self._snapshot(commit)
        if not constants.HF_HUB_OFFLINE:
            if revision != commit:
                raise UnavailableError(
                    f"{cause}, so what {revision!r} names now is unknown. To read the commit that the Hub's "
                    f"cache has for it, give {self._root}@{commit}, or set HF_HUB_OFFLINE=1."
                )
            if hub_cache.files_of_commit(snapshot.real_path()) is None:
                warnings.warn(
                    f"Reading {self._root}@{commit} from the Hub's cache, since {cause}. The cache does not "
                    "tell whether it has all files of that commit.",
                    stacklevel=2,
                )
        self._not_fetched = snapshot.not_fetched()
        return commit, dict.fromkeys(snapshot.files())

    def _cached_commit(self, revision: str) -> str | None:
        commit = revision
        if not _COMMIT.fullmatch(revision):
            ref = LocalFolder(self._cache / "refs").file(revision)
            if ref is None:
                return None
            commit = ref.peek(0, ref.size).decode(errors="replace").strip()
        if _COMMIT.fullmatch(commit) and (self._cache / "snapshots" / commit).is_dir():
            return commit
        return None

    def _ask_hub(self, revision: str) -> tuple[str, dict[str, int | None]]:
        """Return the commit that a revision names, and the size of each of its files."""
        if "authorization" in _headers_for(self._endpoint):
            _check_no_proxy_reads_token(self._endpoint)
        try:
            info = self._request_info(revision)
        except errors.HFValidationError as error:
            raise FormatError(str(error)) from None
        except errors.RevisionNotFoundError as error:
            said = error.response.headers.get("X-Error-Message")
            cause = f" The Hub says: {said}" if said else ""
            raise NotFoundError(f"the repository has no revision {revision!r}.{cause}") from None
        except errors.GatedRepoError:
            raise AccessError(f"the repository is gated. {_ADVICE}") from None
        except errors.RepositoryNotFoundError:
            raise NotFoundError(f"the Hub shows no such repository. {_ADVICE}") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (401, 403):
                raise AccessError(f"the Hub answered {status}. {_ADVICE}") from None
            if status == 404:
                raise NotFoundError("the Hub answered 404.") from None
            raise UnavailableError(f"the Hub answered {status}") from None
        # huggingface_hub's HTTP library, and so the family of its network errors, differs between releases.
        except Exception as error:
            reason = without_queries(str(error)) or type(error).__name__
            raise UnavailableError(f"the Hub cannot be reached ({reason})") from None
        if not _COMMIT.fullmatch(info.sha or ""):
            raise UnavailableError("the Hub named no commit")
        files = getattr(info, "siblings", None) or ()
        return str(info.sha), {file.rfilename: file.size for file in files}

    def _request_info(self, revision: str) -> Any:
        """Return the Hub's description of a revision. huggingface_hub does not wait out a rate limit here."""
        retries_left = http.RETRIES
        while True:
            try:
                return huggingface_hub.HfApi(self._endpoint).repo_info(
                    self._name,
                    repo_type=self._kind,
                    revision=revision,
                    files_metadata=True,
                    timeout=constants.HF_HUB_ETAG_TIMEOUT,
                )
            except errors.HfHubHTTPError as error:
                seconds = http.rate_limit_pause(error.response.status_code, error.response.headers)
                if not (retries_left and 0 < seconds < math.inf):
                    raise
            retries_left -= 1
            http.wait_for_rate_limit(seconds)

    def _snapshot(self, commit: str) -> LocalFolder:
        return LocalFolder(self._cache / "snapshots" / commit)


def _headers_for(endpoint: str) -> dict[str, str]:
    """Return huggingface_hub's headers. Raise AccessError if they have a token that must not go there."""
    headers: dict[str, str] = build_hf_headers(library_name="weightsvc")
    if "authorization" in headers:
        check_token_may_go_to(endpoint, _WITHOUT_TOKEN)
    return headers


def _check_no_proxy_reads_token(endpoint: str) -> None:
    """Raise AccessError if huggingface_hub would send plain HTTP through a proxy."""
    address = urlsplit(endpoint)
    proxies = urllib.request.getproxies()
    if address.scheme != "http" or not ("http" in proxies or "all" in proxies):
        return
    # HTTP libraries disagree on patterns in NO_PROXY, so only what all of them understand counts.
    exempt = {entry.strip().lower() for entry in proxies.get("no", "").split(",")}
    if address.hostname not in exempt and exempt != {"*"}:
        raise AccessError(
            f"the token is not sent, since the proxy in HTTP_PROXY or ALL_PROXY could read it. Add "
            f"{address.hostname} to NO_PROXY, or use https:// in HF_ENDPOINT.{_WITHOUT_TOKEN}"
        )


def _request_file(link: Link, size: int | None) -> RemoteBytes:
    if size is None or size > BLOCK_BYTES:
        # A mirror may refuse HEAD, and any other failure is reported by the request that follows.
        with contextlib.suppress(WeightsvcError):
            link.look_ahead()
    file = find_on_web(link, is_immutable=True)
    if file is None:
        raise NotFoundError("the Hub lists it, but does not serve it.")
    return file


class _ListedFile(RemoteBytes):
    """A file that is requested only at its first read, since most files of a repository are never read."""

    def __init__(self, size: int, request: Callable[[], RemoteBytes]) -> None:
        self.size = size
        self._request = request
        self._served: RemoteBytes | None = None
        self._lock = ProcessLock()

    def fetch(self, offset: int, buffer: Array) -> None:
        with self._lock:
            if self._served is None:
                self._served = self._request()
        served = self._served
        if served.size != self.size:
            raise CorruptionError(f"the Hub lists {self.size} bytes, but serves {served.size}.")
        if offset + buffer.size <= len(served.first_block):
            buffer.data[:] = served.first_block[offset : offset + buffer.size]
        else:
            served.fetch(offset, buffer)


class _CachedFile(RemoteBytes):
    """A file in huggingface_hub's cache."""

    is_local = True

    def __init__(self, file: File) -> None:
        self._file, self.size = file, file.size

    def fetch(self, offset: int, buffer: Array) -> None:
        with self._file.reading() as file:
            file.read_into(offset, buffer)
