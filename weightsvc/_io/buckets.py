"""Reading a bucket with obstore, which takes its endpoint and credentials from the environment."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from weightsvc._base.environment import missing_extra
from weightsvc._base.errors import AccessError, FormatError, NotFoundError, UnavailableError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.object_stores import also_after_fork, aws_settings, cause_in
from weightsvc._io.remote import Blob, Host, Segments, changed

try:
    from obstore import exceptions, store
except ImportError:
    raise missing_extra("s3://, gs:// and az:// need obstore", "cloud") from None


class _Kind(NamedTuple):
    store: Any
    endpoint_variables: tuple[str, ...]
    advice: str


_KINDS = {
    "s3": _Kind(
        store.S3Store,
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "Check AWS_PROFILE or AWS_ACCESS_KEY_ID, and AWS_REGION.",
    ),
    "gs": _Kind(store.GCSStore, ("GOOGLE_BASE_URL",), "Check GOOGLE_APPLICATION_CREDENTIALS."),
    "az": _Kind(
        store.AzureStore,
        ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        "Check AZURE_STORAGE_ACCOUNT_NAME, and its key or token.",
    ),
}
RETRIES = 3
_BEFORE_STATUS = re.compile(r".*non-2xx status code: ")


class Stamp(NamedTuple):
    """What tells one version of an object from another."""

    size: int
    version: str


def _stamp(meta: Any) -> Stamp:
    # Azure quotes an ETag in headers, but not in listings.
    version = (meta["e_tag"] or "").strip('"') or f"{meta['last_modified']:%Y%m%d%H%M%S}"
    return Stamp(meta["size"], version)


class Bucket:
    """A pickle of it holds no credentials."""

    def __init__(self, scheme: str, name: str) -> None:
        self._scheme, self._name = scheme, name

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self._scheme, self._name)

    @also_after_fork
    def stamp(self, key: str) -> Stamp | None:
        with contextlib.suppress(NotFoundError), self._explained():
            return _stamp(self._store.head(key))
        return None

    @also_after_fork
    def listing(self, key: str) -> dict[str, Stamp | None]:
        """Map the names in a folder to their stamps, and those of folders to None."""
        prefix = f"{key}/" if key else ""
        with self._explained():
            found = self._store.list_with_delimiter(key or None)
        paths = dict.fromkeys(found["common_prefixes"]) | {m["path"]: _stamp(m) for m in found["objects"]}
        return {path.removeprefix(prefix): stamp for path, stamp in paths.items() if path.startswith(prefix)}

    @also_after_fork
    def is_where_others_look(self) -> bool:
        """TensorStore has no Azure, and is told of no endpoint but AWS_ENDPOINT_URL."""
        variables = set(_KINDS[self._scheme].endpoint_variables) - {"AWS_ENDPOINT_URL"}
        is_elsewhere = any(map(os.environ.get, variables)) or "endpoint" in self._store.config
        return self._scheme != "az" and not is_elsewhere

    def has_below(self, key: str) -> bool:
        with contextlib.suppress(AccessError):
            return bool(self.listing(key))
        return False

    @also_after_fork
    def read(self, key: str, stamp: Stamp, start: int, end: int) -> list[Any]:
        """Return a list of one buffer, as the helper of a fork can pass it on."""
        try:
            with self._explained():
                answer = self._store.get(key, options={"range": (start, end)})
                if _stamp(answer.meta) != stamp:
                    raise changed()
                data = answer.bytes()
        except UnavailableError:
            # The range may lie beyond the end of a newer, shorter object.
            with contextlib.suppress(UnavailableError):
                if self.stamp(key) != stamp:
                    raise changed() from None
            raise
        if len(data) != end - start:
            raise UnavailableError(f"the store sent {len(data)} of {end - start} bytes.")
        return [data]

    @functools.cached_property
    def _store(self) -> Any:
        kind = _KINDS[self._scheme]
        endpoint = next(filter(None, map(os.environ.get, kind.endpoint_variables)), "")
        settings = aws_settings(has_endpoint=bool(endpoint)) if self._scheme == "s3" else {}
        is_plain = settings.get("endpoint", endpoint).startswith("http://")
        try:
            return kind.store(
                self._name,
                client_options={"timeout": timedelta(seconds=300)}
                | ({"allow_http": True} if is_plain else {}),
                retry_config={"max_retries": RETRIES, "retry_timeout": timedelta(seconds=300)},
                **settings,
            )
        except (exceptions.BaseError, ValueError) as error:
            raise FormatError(f"{cause_in(str(error))}. {kind.advice}") from None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, exceptions.BaseError) as error:
            text, advice = str(error), _KINDS[self._scheme].advice
            cause = _BEFORE_STATUS.sub("the store answered ", cause_in(text)).rstrip(".: ")
            if "NoSuchBucket" in text or "ContainerNotFound" in text:
                raise NotFoundError("there is no such bucket.") from None
            if isinstance(error, FileNotFoundError):
                raise NotFoundError("there is no such object.") from None
            # A refused listing is only a generic error.
            is_refused = "403 Forbidden" in text or "401 Unauthorized" in text
            if is_refused or isinstance(
                error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
            ):
                raise AccessError(f"{cause}. {advice}") from None
            if isinstance(error, ValueError | exceptions.InvalidPathError):
                raise FormatError(f"{cause}.") from None
            raise UnavailableError(f"{cause}. {advice}") from None


@functools.cache
def _shared(scheme: str, name: str) -> Bucket:
    return Bucket(scheme, name)


# s3://, gs:// and az:// URLs.


_URL = re.compile(r"(\w+)://([\w.-]+)(?:/([^?]*))?", re.ASCII)


def parse(url: str) -> tuple[Host, Segments]:
    # The URL is left out of this message, since it may hold a secret.
    if not (match := _URL.fullmatch(url)):
        raise FormatError(
            f"Expected {url.partition(':')[0]}://BUCKET/PATH, with no user, password or query. "
            "Credentials come from the environment."
        )
    return _ObjectStore(match[1].lower(), match[2]), tuple(filter(None, (match[3] or "").split("/")))


class _ObjectStore(Host):
    def __init__(self, scheme: str, bucket: str) -> None:
        self._root, self._bucket = f"{scheme}://{bucket}", Bucket(scheme, bucket)
        # A listing has each file's size and ETag, which saves asking for them.
        self._listings: dict[Segments, dict[str, Stamp | None]] = {}

    def blob(self, path: Segments) -> Blob | None:
        key, listed = "/".join(path), self._listings.get(path[:-1])
        stamp = self._bucket.stamp(key) if listed is None else listed.get(path[-1])
        # Tools mark a folder with an empty object, and some stores answer for the folder itself.
        if stamp is None or (not stamp.size and self._bucket.has_below(key)):
            return None
        return _Object(self._bucket, key, stamp)

    def names(self, path: Segments) -> list[str]:
        if path and (above := self._listings.get(path[:-1])) is not None:
            stamp = above.get(path[-1])
            if path[-1] not in above or (stamp and stamp.size):
                return []
        return list(self._listings.setdefault(path, self._bucket.listing("/".join(path))))

    def label(self, path: Segments) -> str:
        return "/".join([self._root, *path])

    def url(self, path: Segments) -> str | None:
        return self.label(path) if self._bucket.is_where_others_look() else None


class _Object(Blob):
    def __init__(self, bucket: Bucket, key: str, stamp: Stamp) -> None:
        self._bucket, self._key, self._stamp, self.size = bucket, key, stamp, stamp.size

    def fetch(self, offset: int, buffer: Array) -> None:
        [data] = self._bucket.read(self._key, self._stamp, offset, offset + buffer.size)
        buffer.data[:] = memoryview(data)
