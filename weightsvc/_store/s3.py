"""Blobs in an S3-compatible store. The AWS_* environment variables give its endpoint and credentials."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from weightsvc._base.environment import STORAGE_VARIABLE, missing_extra
from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError, UnavailableError
from weightsvc._io.object_stores import also_after_fork, cause_in
from weightsvc._store.blobs import ByteRange

try:
    import obstore
    from obstore.store import S3Store
except ImportError:
    raise missing_extra("S3 storage needs a client", "s3") from None


# A chunk's sums, and the padding after them. obstore would fetch gaps of up to 1 MiB.
_JOINED_GAP_BYTES = 4096


class S3Blobs:
    is_local = False

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme != "s3" or not parts.netloc or "@" in parts.netloc or parts.query:
            raise FormatError(
                f"{STORAGE_VARIABLE} must look like s3://BUCKET/PREFIX. "
                "Give the endpoint and the keys in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY."
            )
        self.label, self._bucket, self._prefix = url.rstrip("/"), parts.netloc, parts.path.strip("/")
        with self._explained("use", ""):
            self._store = self._connect()

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.label,)

    def _connect(self) -> S3Store:
        return S3Store(
            self._bucket,
            prefix=self._prefix or None,
            # Google's S3 interface lacks it, and we delete one at a time.
            disable_bulk_delete=True,
            client_options={
                "timeout": timedelta(seconds=100),
                "allow_http": _endpoint().startswith("http://"),
            },
            # Briefly, since our own client retries too.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=15)},
        )

    def put(self, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        # In one request: a multipart upload that a crash cuts short leaves parts that no listing shows.
        self._put(key, b"".join(pieces))

    @also_after_fork
    def _put(self, key: str, data: bytes) -> None:
        with self._explained("write", key):
            self._store.put(key, data, use_multipart=False)

    @also_after_fork
    def create(self, key: str, data: bytes) -> None:
        with self._explained("write", key), contextlib.suppress(obstore.exceptions.AlreadyExistsError):
            try:
                self._store.put(key, data, mode="create")
            except (NotImplementedError, obstore.exceptions.GenericError) as error:
                if not (isinstance(error, NotImplementedError) or "NotImplemented" in str(error)):
                    raise
                # Without conditional puts, only the catalog's lock keeps two writers apart.
                try:
                    self._store.head(key)
                except FileNotFoundError:
                    self.put(key, [data])

    @also_after_fork
    def get(self, key: str) -> bytes:
        with self._explained("read", key):
            return bytes(self._store.get(key).bytes())

    def read_into(self, key: str, ranges: Sequence[ByteRange]) -> None:
        starts, ends = [offset for offset, _ in ranges], [offset + len(buffer) for offset, buffer in ranges]
        for (_, buffer), data in zip(ranges, self._ranges(key, starts, ends), strict=True):
            buffer[:] = memoryview(data)

    @also_after_fork
    def _ranges(self, key: str, starts: list[int], ends: list[int]) -> Sequence[Any]:
        short = CorruptionError(f"{self.label}/{key} ends before byte {max(ends)}.")
        with self._explained("read", key):
            try:
                fetched = self._store.get_ranges(key, starts=starts, ends=ends, coalesce=_JOINED_GAP_BYTES)
            except obstore.exceptions.GenericError:
                if self._store.head(key)["size"] < max(ends):
                    raise short from None
                raise
        if any(len(data) != end - start for data, start, end in zip(fetched, starts, ends, strict=True)):
            raise short
        return fetched

    @also_after_fork
    def sizes(self, folder: str) -> dict[str, int]:
        with self._explained("list", folder):
            return {blob["path"]: blob["size"] for page in self._store.list(folder) for blob in page}

    @also_after_fork
    def delete(self, key: str) -> None:
        with contextlib.suppress(NotFoundError), self._explained("delete", key):
            self._store.delete(key)

    @contextlib.contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (OSError, obstore.exceptions.BaseError) as error:
            cause = cause_in(str(error))
            if "NoSuchBucket" in str(error):
                cause = f"its bucket does not exist. Create it, or correct {STORAGE_VARIABLE}."
            elif isinstance(error, FileNotFoundError) and verb != "write":
                raise NotFoundError(f"Cannot {verb} {self.label}/{key}: there is no such object.") from None
            raise UnavailableError(f"Cannot {verb} {self.label}/{key}: {cause}") from None


@functools.cache
def _shared(url: str) -> S3Blobs:
    return S3Blobs(url)


def _endpoint() -> str:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), "")
