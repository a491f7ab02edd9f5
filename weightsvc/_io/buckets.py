"""A bucket of S3, Google Cloud Storage or Azure, for sources at a URL and for a registry's storage.

`Bucket` is the only user of obstore. It takes the endpoint and the credentials from the environment and from
AWS's profiles, raises our errors in place of obstore's, and keeps working after a fork. Its errors give only
the cause, and the caller adds what it was doing.
"""

import contextlib
import functools
import html
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeVar, cast

from weightsvc._base.environment import missing_extra
from weightsvc._base.errors import (
    AccessError,
    CorruptionError,
    FormatError,
    NotFoundError,
    UnavailableError,
    WeightsvcError,
)
from weightsvc._base.names import name_fault
from weightsvc._base.threads import ProcessLock
from weightsvc._io.urls import without_queries

try:
    from obstore import Bytes, exceptions, store
except ImportError:
    raise missing_extra("s3://, gs:// and az:// need obstore", "cloud") from None

Method = TypeVar("Method", bound=Callable[..., Any])

RETRIES = 3


class _Service(NamedTuple):
    store_class: Any
    # The first of these variables that is set gives the endpoint.
    endpoint_variables: tuple[str, ...]
    advice: str


_SERVICES = {
    "s3": _Service(
        store.S3Store,
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "Check AWS_PROFILE or AWS_ACCESS_KEY_ID, and AWS_REGION.",
    ),
    "gs": _Service(store.GCSStore, ("GOOGLE_BASE_URL",), "Check GOOGLE_APPLICATION_CREDENTIALS."),
    "az": _Service(
        store.AzureStore,
        ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        "Check AZURE_STORAGE_ACCOUNT_NAME, and its key or token.",
    ),
}


class BucketSettings(NamedTuple):
    scheme: str
    name: str
    # Every key is taken to lie under this folder.
    prefix: str = ""
    # How long one request may take, and for how long a failed one is repeated.
    timeout_seconds: int = 300
    retry_seconds: int = 300
    # Whether requests to S3 go unsigned if no credentials are found.
    may_be_public: bool = True


class ObjectVersion(NamedTuple):
    """What tells an object from another that later takes its key."""

    size: int
    # The ETag or, where the service gives none, the time of the last change.
    etag: str


class NoSuchBucketError(NotFoundError):
    """The bucket itself does not exist."""


class NoConditionalPutsError(UnavailableError):
    """The service cannot write an object on the condition that it is absent."""


def _fork_safe(method: Method) -> Method:
    """Make a method of Bucket run in a helper process where obstore would hang. See `_Helper`."""

    @functools.wraps(method)
    def call(bucket: "Bucket", *arguments: Any) -> Any:
        if _helper.is_needed():
            return _helper.call(bucket, method.__name__, arguments)
        return method(bucket, *arguments)

    return cast(Method, call)


class Bucket:
    """A pickle of it holds its settings, and no credentials."""

    def __init__(self, settings: BucketSettings) -> None:
        self._settings = settings
        self._service = _SERVICES[settings.scheme]
        self._store: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_bucket, (self._settings,)

    def connect(self) -> Any:
        """Return obstore's client. The first call reads the endpoint and the credentials."""
        if self._store is None:
            self._store = _new_store(self._settings, self._service)
        return self._store

    @_fork_safe
    def suits_tensorstore(self) -> bool:
        """Return whether TensorStore would find this bucket by its URL.

        TensorStore has no Azure, and is told of no endpoint but AWS_ENDPOINT_URL.
        """
        if self._settings.scheme == "az":
            return False
        other_variables = set(self._service.endpoint_variables) - {"AWS_ENDPOINT_URL"}
        return not any(map(os.environ.get, other_variables)) and "endpoint" not in self.connect().config

    @_fork_safe
    def version(self, key: str) -> ObjectVersion | None:
        """Return the present version of an object, or None if there is no such object."""
        with contextlib.suppress(NotFoundError), self._client() as client:
            return _version_in(client.head(key))
        return None

    @_fork_safe
    def children(self, folder: str) -> dict[str, ObjectVersion | None]:
        """Map the names directly in a folder to their versions, and those of folders to None."""
        with self._client() as client:
            try:
                listing = client.list_with_delimiter(folder or None)
            except exceptions.InvalidPathError:
                # One key with a doubled slash, which S3 allows, makes obstore give up the whole listing.
                if self._settings.scheme != "s3":
                    raise
                listing = _list_with_botocore(self._settings, client.config, folder)
        versions: dict[str, ObjectVersion | None] = dict.fromkeys(listing["common_prefixes"])
        versions |= {found["path"]: _version_in(found) for found in listing["objects"]}
        prefix = f"{folder}/" if folder else ""
        return {key.removeprefix(prefix): found for key, found in versions.items() if key.startswith(prefix)}

    @_fork_safe
    def sizes(self, folder: str) -> dict[str, int]:
        """Map the keys of all objects under a folder, at any depth, to their sizes."""
        with self._client() as client:
            return {found["path"]: found["size"] for page in client.list(folder) for found in page}

    @_fork_safe
    def get(self, key: str) -> bytes:
        with self._client() as client:
            return bytes(client.get(key).bytes())

    @_fork_safe
    def get_range(self, key: str, start: int, end: int) -> tuple[Bytes, ObjectVersion]:
        """Return a range of an object, and the version from which it was read."""
        with self._client() as client:
            answer = client.get(key, options={"range": (start, end)})
            version = _version_in(answer.meta)
            return answer.bytes(), version

    @_fork_safe
    def get_ranges(self, key: str, starts: list[int], ends: list[int], max_gap: int) -> Sequence[Bytes]:
        """Return several ranges of an object. Raise CorruptionError if it is too short for them.

        Ranges that lie at most `max_gap` bytes apart are fetched by one request.
        """
        too_short = CorruptionError(f"it ends before byte {max(ends)}.")
        with self._client() as client:
            try:
                pieces: list[Bytes] = client.get_ranges(key, starts=starts, ends=ends, coalesce=max_gap)
            except exceptions.GenericError:
                # obstore has no type for a range that lies beyond the end.
                if client.head(key)["size"] < max(ends):
                    raise too_short from None
                raise
        if any(len(piece) != end - start for piece, start, end in zip(pieces, starts, ends, strict=True)):
            raise too_short
        return pieces

    @_fork_safe
    def put(self, key: str, data: bytes) -> None:
        # A multipart upload that a crash cuts short would leave parts that no listing shows.
        with self._client() as client:
            client.put(key, data, use_multipart=False)

    @_fork_safe
    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Ask for an object to be written unless it exists, and return whether it was written.

        Raise NoConditionalPutsError if the service rejects such a request. Some ignore the condition instead.
        """
        with self._client() as client:
            try:
                client.put(key, data, mode="create")
            except exceptions.AlreadyExistsError:
                return False
            except (NotImplementedError, exceptions.GenericError) as error:
                answer = _answer_in(error)
                is_rejected = answer.status == 501 or answer.code == "NotImplemented"
                if is_rejected or isinstance(error, NotImplementedError):
                    raise NoConditionalPutsError("the store rejects conditional puts.") from None
                raise
        return True

    @_fork_safe
    def delete(self, key: str) -> None:
        with self._client() as client:
            client.delete(key)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """Yield obstore's client, and raise its errors as ours."""
        try:
            yield self.connect()
        except (OSError, ValueError, exceptions.BaseError) as error:
            raise _translated(error, self._service.advice) from None


@functools.cache
def _shared_bucket(settings: BucketSettings) -> Bucket:
    """Return the one Bucket that unpickled copies share, so that they share its connections."""
    return Bucket(settings)


def _version_in(metadata: Any) -> ObjectVersion:
    # Azure quotes an ETag in headers, but not in listings.
    etag = (metadata["e_tag"] or "").strip('"')
    return ObjectVersion(metadata["size"], etag or f"{metadata['last_modified']:%Y%m%d%H%M%S}")


def _list_with_botocore(settings: BucketSettings, config: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """List a folder as an S3Store with that `config` would, but without the keys that obstore cannot name."""
    try:
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session
    except ImportError:
        raise missing_extra("a folder with a key such as 'a//b' needs botocore", "cloud") from None

    is_unsigned = _is_true(str(config.get("skip_signature") or os.environ.get("AWS_SKIP_SIGNATURE")))
    root = f"{settings.prefix}/" if settings.prefix else ""
    prefix = f"{root}{folder}/" if folder else root
    try:
        client = Session().create_client(
            "s3",
            endpoint_url=config.get("endpoint") or _endpoint_from_environment(_SERVICES["s3"]) or None,
            region_name=config.get("region") or os.environ.get("AWS_REGION"),
            config=Config(
                signature_version=UNSIGNED if is_unsigned else "s3v4", s3={"addressing_style": "path"}
            ),
        )
        with contextlib.closing(client):
            paginator = client.get_paginator("list_objects_v2")
            found = paginator.paginate(Bucket=settings.name, Prefix=prefix, Delimiter="/").build_full_result()
    except (BotoCoreError, ClientError) as error:
        raise UnavailableError(f"{without_queries(str(error))}.") from None

    def has_name(key: str) -> bool:
        return name_fault(key.removeprefix(prefix)) is None

    folders = [inner["Prefix"].removesuffix("/") for inner in found.get("CommonPrefixes", ())]
    objects = [
        {
            "path": item["Key"].removeprefix(root),
            "size": item["Size"],
            "e_tag": item.get("ETag"),
            "last_modified": item["LastModified"],
        }
        for item in found.get("Contents", ())
        if has_name(item["Key"])
    ]
    return {
        "common_prefixes": [key.removeprefix(root) for key in folders if has_name(key)],
        "objects": objects,
    }


# Endpoints and credentials.

# botocore renews credentials well before they have only this long left.
_CREDENTIALS_LIFETIME = timedelta(minutes=8)


def _endpoint_from_environment(service: _Service) -> str:
    return next(filter(None, map(os.environ.get, service.endpoint_variables)), "")


def _is_true(setting: str) -> bool:
    return setting.lower() in ("1", "true")


def _new_store(settings: BucketSettings, service: _Service) -> Any:
    endpoint = _endpoint_from_environment(service)
    options: dict[str, Any] = {}
    if settings.scheme == "s3":
        options = _aws_options(has_endpoint=bool(endpoint), may_be_public=settings.may_be_public)
        # Google's S3 interface has no bulk delete, and we delete one object at a time.
        options["disable_bulk_delete"] = True
    client_options: dict[str, Any] = {"timeout": timedelta(seconds=settings.timeout_seconds)}
    if options.get("endpoint", endpoint).startswith("http://"):
        client_options["allow_http"] = True
    try:
        return service.store_class(
            settings.name,
            prefix=settings.prefix or None,
            client_options=client_options,
            retry_config={"max_retries": RETRIES, "retry_timeout": timedelta(seconds=settings.retry_seconds)},
            **options,
        )
    except (exceptions.BaseError, ValueError) as error:
        raise FormatError(f"{_answer_in(error).cause}. {service.advice}") from None


def _aws_options(*, has_endpoint: bool, may_be_public: bool) -> dict[str, Any]:
    """Return the arguments for S3Store that come from AWS's profiles, single sign-on and roles.

    obstore reads no profile, so botocore finds these. The environment wins over them.
    """
    try:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session
    except ImportError:
        if os.environ.get("AWS_PROFILE"):
            raise missing_extra("AWS_PROFILE needs botocore", "cloud") from None
        return {}

    options: dict[str, Any] = {}
    try:
        session = Session()
        profile = session.get_scoped_config()
        if "region" in profile and os.environ.keys().isdisjoint({"AWS_REGION", "AWS_DEFAULT_REGION"}):
            options["region"] = profile["region"]
        if not has_endpoint and (endpoint := _endpoint_in(profile, session.full_config)):
            options["endpoint"] = endpoint
        if _is_true(os.environ.get("AWS_SKIP_SIGNATURE", "")):
            return options
        if credentials := session.get_credentials():
            # Asking once now makes an expired sign-on fail here, in botocore's own words.
            _current_keys(credentials)
            options["credential_provider"] = functools.partial(_current_keys, credentials)
        elif may_be_public:
            options["skip_signature"] = True
    except (BotoCoreError, ClientError) as error:
        raise AccessError(f"AWS's credentials cannot be used: {error}") from None
    return options


def _endpoint_in(profile: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """Return a profile's endpoint for S3. As in AWS's own tools, that of its `services` section wins."""
    endpoint: str | None = profile.get("endpoint_url")
    if "services" not in profile:
        return endpoint
    services = config.get("services", {}).get(profile["services"])
    # botocore reads a section that is not indented as AWS prescribes as plain text.
    if services is None or not isinstance(services.get("s3", {}), Mapping):
        raise FormatError(
            f"The AWS profile names the section [services {profile['services']}], which is absent, or has no "
            "indented `endpoint_url` under its `s3 =`."
        )
    return services.get("s3", {}).get("endpoint_url") or endpoint


def _current_keys(credentials: Any) -> dict[str, Any]:
    keys = credentials.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + _CREDENTIALS_LIFETIME,
    }


# obstore's errors.

_STATUS = re.compile(r"non-2xx status code: (?P<answer>(?P<status>[0-9]{3}).*)")


class _Answer(NamedTuple):
    """What the service answered to a request that failed."""

    # The HTTP status, and the code in the XML body, such as "NoSuchBucket". Either may be unknown.
    status: int | None
    code: str | None
    # One line for the user, with no secret in it.
    cause: str


def _translated(error: Exception, advice: str) -> WeightsvcError:
    """Return our error for one of obstore's.

    The type decides wherever obstore has one. It has none for a missing bucket, and it raises GenericError
    for every failed listing, so there the service's own code and status decide.
    """
    answer = _answer_in(error)
    if answer.code in ("NoSuchBucket", "ContainerNotFound"):
        return NoSuchBucketError("there is no such bucket.")
    if isinstance(error, FileNotFoundError):
        return NotFoundError("there is no such object.")
    is_refused = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
    if is_refused or answer.status in (401, 403):
        return AccessError(f"{answer.cause}. {advice}")
    if isinstance(error, ValueError | exceptions.InvalidPathError):
        return FormatError(f"{answer.cause}.")
    return UnavailableError(f"{answer.cause}. {advice}")


def _answer_in(error: Exception) -> _Answer:
    """Recover the service's answer from an error of obstore, which keeps it nowhere but in its message."""
    text = str(error)
    status = _STATUS.search(text)
    code, message = _xml_field(text, "Code"), _xml_field(text, "Message")
    if code or message:
        cause = ": ".join(filter(None, (code, message)))
    elif status:
        cause = f"the store answered {status['answer']}"
    else:
        cause = text
    first_line = without_queries(cause.partition("\n")[0]).rstrip(".: ")
    return _Answer(int(status["status"]) if status else None, code, first_line)


def _xml_field(text: str, name: str) -> str | None:
    match = re.search(f"<{name}>([^<]*)</{name}>", text)
    return html.unescape(match[1]) if match else None


# Forks.


class _Helper:
    """obstore hangs in a fork of a process that has used it, so such a fork has a fresh process call it.

    Each fork starts its own helper, and the two exchange pickles over the helper's standard input and output.
    """

    def __init__(self) -> None:
        self._first_user: int | None = None
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = ProcessLock()

    def is_needed(self) -> bool:
        """Note that obstore is about to be used, and return whether an ancestor used it before forking."""
        if self._first_user is None:
            self._first_user = os.getpid()
        return self._first_user != os.getpid()

    def call(self, bucket: Bucket, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            # The process is put back only once it has answered. Otherwise the answer to an interrupted
            # call would be taken for that to the next.
            process = self._processes.pop(os.getpid(), None) or self._start()
            assert process.stdin
            assert process.stdout
            try:
                pickle.dump((bucket, method, arguments), process.stdin)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                raise UnavailableError(
                    "the process that speaks to the object store for this fork has ended."
                ) from None
            self._processes[os.getpid()] = process
        if isinstance(answer, WeightsvcError):
            raise answer
        return answer

    @staticmethod
    def _start() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-c", f"from {__name__} import _Helper; _Helper.serve()"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    @staticmethod
    def serve() -> None:
        """Answer calls, in the helper process, until the fork that started it ends."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            try:
                bucket, method, arguments = pickle.load(sys.stdin.buffer)
            except EOFError:
                return
            try:
                answer = getattr(bucket, method)(*arguments)
            except WeightsvcError as error:
                answer = error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


_helper = _Helper()
