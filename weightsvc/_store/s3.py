"""A registry's blobs in an S3-compatible store. The endpoint and the credentials are found as AWS's are."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import urlsplit

from weightsvc._base.environment import STORAGE_VARIABLE, missing_extra
from weightsvc._base.errors import (
    CorruptionError,
    FormatError,
    MissingPackageError,
    NotFoundError,
    UnavailableError,
    WeightsvcError,
)
from weightsvc._store.blobs import ByteRange

try:
    from weightsvc._io.buckets import Bucket, BucketSettings, NoConditionalPutsError, NoSuchBucketError
except MissingPackageError:
    raise missing_extra("S3 storage needs a client", "s3") from None

# Between two chunks of a pack lie checksums and padding, which are fetched to save a request.
# Left to itself, obstore would fetch gaps of up to 1 MiB.
_MAX_GAP_BYTES = 4096
_TIMEOUT_SECONDS = 100
# A failed request is repeated only briefly, since the server's clients retry too.
_RETRY_SECONDS = 15
_CONDITIONAL_PUT_VARIABLE = "AWS_CONDITIONAL_PUT"
# An empty object that is written again and again, to see the store refuse that.
_PROBE = "conditional-put"


class S3Blobs:
    """The `Blobs` under a prefix of a bucket. `setting` names the URL in errors."""

    is_local = False

    def __init__(self, url: str, setting: str = STORAGE_VARIABLE) -> None:
        self._setting = setting
        parts = urlsplit(url)
        if parts.scheme != "s3" or not parts.netloc or "@" in parts.netloc or parts.query:
            raise FormatError(
                f"{setting} must look like s3://BUCKET/PREFIX. Give the endpoint and the keys in "
                "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in a profile."
            )
        self.label = url.rstrip("/")
        settings = BucketSettings(
            "s3", parts.netloc, parts.path.strip("/"), _TIMEOUT_SECONDS, _RETRY_SECONDS, may_be_public=False
        )
        self._bucket = Bucket(settings)
        self._uses_conditional_puts = os.environ.get(_CONDITIONAL_PUT_VARIABLE, "").strip() != "disabled"
        self._has_passed_probe = False
        with self._explained("use", ""):
            self._bucket.connect()

    def put(self, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        data = b"".join(pieces)
        with self._explained("write", key):
            # Without this, a push would be refused only at its commit, after it has sent everything.
            self._require_safe_commits()
            self._bucket.put(key, data)

    def create(self, key: str, data: bytes) -> None:
        with self._explained("write", key):
            self._require_safe_commits()
            if self._uses_conditional_puts:
                self._bucket.put_if_absent(key, data)
            elif self._bucket.version(key) is None:
                # Only the catalog's lock keeps two writers apart here.
                self._bucket.put(key, data)

    def get(self, key: str) -> bytes:
        with self._explained("read", key):
            return self._bucket.get(key)

    def read_into(self, key: str, ranges: Sequence[ByteRange]) -> None:
        starts = [offset for offset, _ in ranges]
        ends = [offset + len(buffer) for offset, buffer in ranges]
        with self._explained("read", key):
            pieces = self._bucket.get_ranges(key, starts, ends, _MAX_GAP_BYTES)
        for (_, buffer), piece in zip(ranges, pieces, strict=True):
            buffer[:] = memoryview(piece)

    def sizes(self, folder: str) -> dict[str, int]:
        with self._explained("list", folder):
            return self._bucket.sizes(folder)

    def delete(self, key: str) -> None:
        with contextlib.suppress(NotFoundError), self._explained("delete", key):
            self._bucket.delete(key)

    def _require_safe_commits(self) -> None:
        """Raise unless the store honours conditional puts, or the user has chosen to do without them."""
        if self._has_passed_probe or not self._uses_conditional_puts:
            return
        # The first put may find the probe absent. The second cannot.
        if self._bucket.put_if_absent(_PROBE, b"") and self._bucket.put_if_absent(_PROBE, b""):
            with contextlib.suppress(WeightsvcError):
                self._bucket.delete(_PROBE)
            raise NoConditionalPutsError("the store ignores the condition of a conditional put.")
        self._has_passed_probe = True

    @contextlib.contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        """Raise the bucket's errors as `Blobs` promises them, with the blob's name.

        Apart from an absent or short blob, each means that the registry is unavailable. In particular, a
        server whose storage refuses it must not tell its client that the client lacks access.
        """
        failed = f"Cannot {verb} {self.label}/{key}"
        try:
            yield
        except NoSuchBucketError:
            raise UnavailableError(
                f"{failed}: its bucket does not exist. Create it, or correct {self._setting}."
            ) from None
        except NoConditionalPutsError as error:
            raise UnavailableError(
                f"{failed}: {error} A write that arrives late could then replace a record of the journal. "
                f"Use a store that has conditional puts, or accept that risk with "
                f"{_CONDITIONAL_PUT_VARIABLE}=disabled."
            ) from None
        except CorruptionError as error:
            raise CorruptionError(f"{failed}: {error}") from None
        except WeightsvcError as error:
            if isinstance(error, NotFoundError) and verb != "write":
                raise NotFoundError(f"{failed}: {error}") from None
            raise UnavailableError(f"{failed}: {error}") from None
