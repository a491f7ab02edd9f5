"""obstore hangs in a fork of a process that has used it. Such a fork asks a fresh process instead."""

import functools
import html
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar, cast

from weightsvc._base.errors import AccessError, UnavailableError, WeightsvcError
from weightsvc._base.threads import ProcessLock
from weightsvc._io.urls import without_queries

Method = TypeVar("Method", bound=Callable[..., Any])

_first_user: int | None = None
_helpers: dict[int, "subprocess.Popen[bytes]"] = {}
_lock = ProcessLock()


def also_after_fork(method: Method) -> Method:
    """Its object, its arguments and its result must pickle."""

    @functools.wraps(method)
    def call(*arguments: Any) -> Any:
        global _first_user
        _first_user = _first_user or os.getpid()
        return method(*arguments) if _first_user == os.getpid() else _ask_helper(method.__name__, arguments)

    return cast(Method, call)


def _ask_helper(name: str, arguments: tuple[Any, ...]) -> Any:
    with _lock:
        helper = _helpers.pop(os.getpid(), None) or subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as helper; helper.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert helper.stdin
        assert helper.stdout
        try:
            pickle.dump((name, arguments), helper.stdin)
            helper.stdin.flush()
            answer = pickle.load(helper.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise UnavailableError(
                "The process that speaks to the object store for this fork has ended."
            ) from None
        # Only now, so that an answer which nobody waited for is never taken for the next.
        _helpers[os.getpid()] = helper
    if isinstance(answer, WeightsvcError):
        raise answer
    return answer


def serve() -> None:
    """Answer until the fork ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        try:
            name, (blobs, *arguments) = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = getattr(blobs, name)(*arguments)
        except WeightsvcError as error:
            answer = error
        pickle.dump(list(map(bytes, answer)) if isinstance(answer, list) else answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


# The one line that matters in an error of obstore.


def cause_in(message: str) -> str:
    """The server's own words lie in an XML body, from the second line on."""
    said = (re.search(rf"<{field}>([^<]*)</{field}>", message) for field in ("Code", "Message"))
    cause = ": ".join(html.unescape(match[1]) for match in said if match) or message
    return without_queries(cause.partition("\n")[0])


# AWS's profiles, single sign-on and roles. obstore knows only the environment, so botocore finds these.


# botocore renews credentials well before they have only this long left.
_ASK_AGAIN_AFTER = timedelta(minutes=8)


def aws_settings(*, has_endpoint: bool) -> dict[str, Any]:
    """Return arguments for S3Store. With no credentials anywhere, they suit a public bucket."""
    try:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session
    except ImportError:
        return {}

    def current() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _ASK_AGAIN_AFTER,
        }

    settings: dict[str, Any] = {}
    try:
        session = Session()
        profile = session.get_scoped_config()
        if "region" in profile and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & set(os.environ):
            settings["region"] = profile["region"]
        if "endpoint_url" in profile and not has_endpoint:
            settings["endpoint"] = profile["endpoint_url"]
        if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true"):
            return settings
        if (credentials := session.get_credentials()) is None:
            return settings | {"skip_signature": True}
        # An expired sign-on fails here, in botocore's own words.
        current()
    except (BotoCoreError, ClientError) as error:
        raise AccessError(f"AWS's credentials cannot be used: {error}") from None
    return settings | {"credential_provider": current}
