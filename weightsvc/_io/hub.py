"""hf:// URLs. huggingface_hub gives the endpoint, the token, the commit and the cache; we read the ranges."""

import functools
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote

from weightsvc._base.environment import missing_extra
from weightsvc._base.errors import AccessError, CorruptionError, FormatError, NotFoundError, UnavailableError
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.files import File
from weightsvc._io.local import LocalFolder
from weightsvc._io.remote import Blob, Host, Segments, explained
from weightsvc._io.urls import without_queries
from weightsvc._io.web import Downloader, web_blob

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
_ADVICE = "If it is private or gated, get access on the Hub, and set HF_TOKEN or run `hf auth login`."


def parse(url: str) -> tuple[Host, Segments]:
    match = _URL.fullmatch(url)
    revision = unquote(match["revision"] or "main") if match else ""
    if not match or {"", ".."} & set(revision.split("/")) or not revision.isprintable():
        raise FormatError("A URL on the Hub looks like hf://OWNER/REPO[@REVISION][/PATH], with no query.")
    path = tuple(filter(None, (match["path"] or "").split("/")))
    with explained(f"open {url}"):
        return _Repository(match["kind"] or "model", match["repository"], revision), path


class _Repository(Host):
    """One commit of it, whose files never change."""

    refuses_absent_names = False

    def __init__(self, kind: str, name: str, revision: str) -> None:
        self._kind, self._name, self._endpoint = kind, name, constants.ENDPOINT
        self._root = f"hf://{name}" if kind == "model" else f"hf://{kind}s/{name}"
        self._cache = Path(constants.HF_HUB_CACHE, "--".join([f"{kind}s", *name.split("/")]))
        self._commit, files = self._resolve(revision)
        self._files = {tuple(name.split("/")): size for name, size in files.items()}
        headers = functools.partial(build_hf_headers, library_name="weightsvc")
        self._downloader = Downloader(self._endpoint, headers, _ADVICE, constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def blob(self, path: Segments) -> Blob | None:
        if path not in self._files:
            return None
        name = "/".join(path)
        if cached := self._snapshot(self._commit).file(name):
            return _Cached(cached)
        url = f"{self._endpoint}/{self._root.removeprefix('hf://')}/resolve/{self._commit}/{quote(name)}"
        ask = functools.partial(_served, self._downloader, url, self.label(path))
        size = self._files[path]
        return ask() if size is None else _Listed(size, ask)

    def names(self, path: Segments) -> list[str]:
        return [
            file[len(path)] for file in self._files if len(file) > len(path) and file[: len(path)] == path
        ]

    def label(self, path: Segments) -> str:
        return "/".join([f"{self._root}@{self._commit}", *path])

    def _resolve(self, revision: str) -> tuple[str, dict[str, int | None]]:
        """Return the commit and its files' sizes. With no Hub to ask, those are the cache's."""
        if constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE is set"
        else:
            try:
                return self._ask(revision)
            except UnavailableError as error:
                cause = str(error)
        commit = revision
        if not _COMMIT.fullmatch(commit) and (ref := LocalFolder(self._cache / "refs").file(revision)):
            commit = ref.peek(0, ref.size).decode(errors="replace").strip()
        if not (_COMMIT.fullmatch(commit) and (self._cache / "snapshots" / commit).is_dir()):
            raise UnavailableError(f"{cause}, and the Hub's cache does not have it.")
        if not constants.HF_HUB_OFFLINE:
            warnings.warn(f"Reading {self._root}@{commit} from the Hub's cache, since {cause}.", stacklevel=2)
        return commit, dict.fromkeys(self._snapshot(commit).files())

    def _ask(self, revision: str) -> tuple[str, dict[str, int | None]]:
        try:
            info = huggingface_hub.HfApi(self._endpoint).repo_info(
                self._name,
                repo_type=self._kind,
                revision=revision,
                files_metadata=True,
                timeout=constants.HF_HUB_ETAG_TIMEOUT,
            )
        except errors.HFValidationError as error:
            raise FormatError(str(error)) from None
        except errors.RevisionNotFoundError:
            raise NotFoundError(f"the repository has no revision {revision!r}.") from None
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
        # Its HTTP library, and so the family of these errors, differs from release to release.
        except Exception as error:
            reason = without_queries(str(error)) or type(error).__name__
            raise UnavailableError(f"the Hub cannot be reached ({reason})") from None
        if not _COMMIT.fullmatch(info.sha or ""):
            raise UnavailableError("the Hub named no commit")
        return str(info.sha), {file.rfilename: file.size for file in getattr(info, "siblings", None) or ()}

    def _snapshot(self, commit: str) -> LocalFolder:
        return LocalFolder(self._cache / "snapshots" / commit)


def _served(downloader: Downloader, url: str, label: str) -> Blob:
    if blob := web_blob(downloader, url, label, is_immutable=True):
        return blob
    raise NotFoundError("the Hub lists it, but does not serve it.")


class _Listed(Blob):
    """Most files of a repository are only counted, so each is asked for at its first read."""

    def __init__(self, size: int, ask: Callable[[], Blob]) -> None:
        self.size, self._ask, self._lock = size, ask, ProcessLock()
        self._blob: Blob | None = None

    def fetch(self, offset: int, buffer: Array) -> None:
        with self._lock:
            blob = self._blob = self._blob or self._ask()
        if blob.size != self.size:
            raise CorruptionError(f"the Hub lists {self.size} bytes, but serves {blob.size}.")
        if offset + buffer.size <= len(blob.head):
            buffer.data[:] = blob.head[offset : offset + buffer.size]
        else:
            blob.fetch(offset, buffer)


class _Cached(Blob):
    is_local = True

    def __init__(self, file: File) -> None:
        self._file, self.size = file, file.size

    def fetch(self, offset: int, buffer: Array) -> None:
        with self._file.reading() as file:
            file.read_into(offset, buffer)
