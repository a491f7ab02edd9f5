"""s3://, gs:// and az:// URLs: a bucket as a Host, whose keys are read as paths."""

import contextlib
import re

from weightsvc._base.errors import AccessError, FormatError, UnavailableError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.buckets import Bucket, BucketSettings, ObjectVersion
from weightsvc._io.remote import Host, RemoteBytes, Segments, file_changed

_URL = re.compile(r"(?P<scheme>\w+)://(?P<bucket>[\w.-]+)(?:/(?P<path>[^?]*))?", re.ASCII)


def parse(url: str) -> tuple[Host, Segments]:
    match = _URL.fullmatch(url)
    if not match:
        # The URL is left out of this message, since it may hold a secret.
        raise FormatError(
            f"Expected {url.partition(':')[0]}://BUCKET/PATH, with no user, password or query. "
            "Credentials come from the environment."
        )
    path = tuple(filter(None, (match["path"] or "").split("/")))
    return _BucketHost(match["scheme"].lower(), match["bucket"]), path


class _BucketHost(Host):
    def __init__(self, scheme: str, name: str) -> None:
        self._root = f"{scheme}://{name}"
        self._bucket = Bucket(BucketSettings(scheme, name))
        # A listing has each file's size and ETag, which saves asking for them.
        self._listings: dict[Segments, dict[str, ObjectVersion | None]] = {}

    def find(self, path: Segments) -> RemoteBytes | None:
        key = "/".join(path)
        siblings = self._listings.get(path[:-1])
        version = self._bucket.version(key) if siblings is None else siblings.get(path[-1])
        if version is None:
            return None
        # Some programs mark a folder with an empty object, and some stores answer for the folder itself.
        if version.size == 0 and self._has_children(key):
            return None
        return _Object(self._bucket, key, version)

    def names(self, path: Segments) -> list[str]:
        if self._is_known_to_be_no_folder(path):
            return []
        return list(self._listings.setdefault(path, self._bucket.children("/".join(path))))

    def label(self, path: Segments) -> str:
        return "/".join([self._root, *path])

    def url(self, path: Segments) -> str | None:
        return self.label(path) if self._bucket.suits_tensorstore() else None

    def _has_children(self, key: str) -> bool:
        with contextlib.suppress(AccessError):
            return bool(self._bucket.children(key))
        return False

    def _is_known_to_be_no_folder(self, path: Segments) -> bool:
        """Return whether the listing of its parent shows that `path` is absent, or a file with content."""
        if not path or path[:-1] not in self._listings:
            return False
        siblings = self._listings[path[:-1]]
        if path[-1] not in siblings:
            return True
        version = siblings[path[-1]]
        return version is not None and version.size > 0


class _Object(RemoteBytes):
    def __init__(self, bucket: Bucket, key: str, version: ObjectVersion) -> None:
        self._bucket = bucket
        self._key = key
        self._version = version
        self.size = version.size

    def fetch(self, offset: int, buffer: Array) -> None:
        try:
            data, version = self._bucket.get_range(self._key, offset, offset + buffer.size)
        except UnavailableError:
            # The range may lie beyond the end of a newer, shorter object.
            with contextlib.suppress(UnavailableError):
                if self._bucket.version(self._key) != self._version:
                    raise file_changed() from None
            raise
        if version != self._version:
            raise file_changed()
        if len(data) != buffer.size:
            raise UnavailableError(f"the store sent {len(data)} of {buffer.size} bytes.")
        buffer.data[:] = memoryview(data)
