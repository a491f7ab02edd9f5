"""Requests to one weightsvc server.

`HttpClient` keeps the connections and repeats requests that fail. This module adds what is particular to
weightsvc: the token, the check that both sides speak the same protocol, problem documents turned back into
errors, and JSON turned back into the records that the embedded store returns.
"""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import NewConnectionError

from weightsvc._base.errors import (
    AccessError,
    FormatError,
    NotFoundError,
    UnauthenticatedError,
    UnavailableError,
    WeightsvcError,
)
from weightsvc._base.limits import MIB
from weightsvc._base.secret import Secret
from weightsvc._io.http import (
    BUSY_STATUSES,
    MAX_RETRY_AFTER_SECONDS,
    BrokenAnswerError,
    HttpClient,
    NoAnswerError,
    retry_after,
    was_repeated,
)
from weightsvc._io.plain_http import check_token_may_go_to
from weightsvc._registry import protocol
from weightsvc._registry.access import local_user

T = TypeVar("T")
Query = Mapping[str, Any]
# It reads a successful answer. If that breaks off, it is called again with a new one.
Receive = Callable[[BaseHTTPResponse], T]

READ_SECONDS = 120
_PAGE_ITEMS = 1000
_MAX_PROBLEM_BYTES = 1 * MIB
_ERRORS_BY_CODE = {code: kind for kind, (code, _) in protocol.PROBLEMS.items()}

# The servers that have answered this process in our protocol.
_fitting_servers: set[str] = set()


class Transport:
    """Sends requests to a server. Any of them may arrive twice, so it must take effect only once."""

    def __init__(self, server: str, token: Secret, *, has_time_limit: bool = True) -> None:
        self.server = server
        self._client = HttpClient(READ_SECONDS if has_time_limit else None)
        self._secret = token
        # A malformed token is refused at once.
        self._token()

    @property
    def identity(self) -> tuple[str, str]:
        """The server and the token. Transports with the same identity get the same answers."""
        return self.server, self._token()

    def call(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        """Send `body` as JSON, and return the JSON of the answer."""
        buffers = [] if body is None else [json.dumps(body, separators=(",", ":")).encode()]
        return self.send(method, path, self.read_json, query, buffers, protocol.JSON_TYPE, headers)

    def post_json(self, path: str, body: Any, receive: Receive[T]) -> T:
        """Post `body` as JSON to a route whose answer is binary."""
        return self.send("POST", path, receive, None, [msgspec.json.encode(body)], protocol.JSON_TYPE)

    def send(
        self,
        method: str,
        path: str,
        receive: Receive[T],
        query: Query | None = None,
        body: Sequence[bytes | memoryview] = (),
        content_type: str = protocol.BINARY_TYPE,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """Send a request, and return what `receive` makes of the answer. A refusal is raised as its error."""

        def receive_unless_refused(response: BaseHTTPResponse) -> T:
            self._check_answer(response)
            return receive(response)

        headers = dict(headers or {})
        if body:
            headers |= {"Content-Type": content_type, "Content-Length": str(sum(map(len, body)))}
        return self._request(method, path, query, headers, body, receive_unless_refused)

    def delete_from_draft(self, path: str, query: Query | None = None) -> None:
        """Delete a draft or a part of one.

        The server does not recognise a repeat of such a request. So if a second attempt finds nothing to
        delete, the first one is taken to have deleted it.
        """

        def receive(response: BaseHTTPResponse) -> None:
            try:
                self._check_answer(response)
            except NotFoundError:
                if not was_repeated(response):
                    raise

        self._request("DELETE", path, query, {}, (), receive)

    def list_records(self, kind: type[T], path: str, **query: Any) -> list[T]:
        """Return the items of all pages of a list."""
        records: list[T] = []
        cursor = None
        while True:
            page = self.call("GET", path, {"limit": _PAGE_ITEMS, "cursor": cursor, **query})
            records += [self.record_of(kind, item) for item in self.field_of(page, "items")]
            cursor = self.field_of(page, "next")
            if cursor is None:
                return records

    def read_json(self, response: BaseHTTPResponse) -> Any:
        data = response.read()
        if response.status == 204:
            return None
        try:
            return json.loads(data)
        except ValueError:
            raise self._not_weightsvc(f"it answered {data[:60]!r}") from None

    def field_of(self, answer: Any, name: str) -> Any:
        if not isinstance(answer, dict) or name not in answer:
            raise self._not_weightsvc(f"its answer has no {name!r}")
        return answer[name]

    def record_of(self, kind: type[T], answer: Any) -> T:
        """Convert an answer's JSON to `kind`. Fields that `kind` lacks are ignored."""
        try:
            return msgspec.convert(answer, kind)
        except msgspec.ValidationError as error:
            raise self._not_weightsvc(f"its answer is no {kind.__name__}: {error}") from None

    def _token(self) -> str:
        """Return the token, or "" if there is none."""
        token = self._secret.reveal().strip()
        if not (token.isascii() and token.isprintable()):
            raise FormatError("The token holds characters that no token has.")
        return token

    def _request(
        self,
        method: str,
        path: str,
        query: Query | None,
        headers: Mapping[str, str],
        body: Sequence[bytes | memoryview],
        receive: Receive[T],
    ) -> T:
        url = self.server + path
        if given := {name: value for name, value in (query or {}).items() if value is not None}:
            url += f"?{urlencode(given)}"
        headers = {"Accept-Encoding": "gzip", protocol.PROTOCOL_HEADER: str(protocol.PROTOCOL), **headers}
        if token := self._token():
            check_token_may_go_to(self.server)
            headers["Authorization"] = f"Bearer {token}"
        if method != "GET":
            if self.server not in _fitting_servers:
                # A server that knows of no protocols would make the change before we could refuse its answer.
                self.call("GET", "/v1/models", {"limit": 1})
            headers[protocol.REQUEST_HEADER] = secrets.token_hex(16)
            headers[protocol.USER_HEADER] = quote(local_user())
        try:
            return self._client.request(method, url, receive, headers, body)
        except NoAnswerError as error:
            message = f"Cannot reach {self.server}: {error}."
            if isinstance(error.reason, NewConnectionError):
                message += " Is `weightsvc serve` running there?"
            raise UnavailableError(message) from error

    def _check_answer(self, response: BaseHTTPResponse) -> None:
        """Raise unless the answer is a success, and comes from a server that speaks our protocol."""
        stated = response.headers.get(protocol.PROTOCOL_HEADER)
        if stated == str(protocol.PROTOCOL):
            _fitting_servers.add(self.server)
        elif stated is not None or response.status < 300 or _looks_like_weightsvc(response):
            raise self._error_for_other_protocol(response, stated)
        if response.status < 300:
            return
        error = self._error_in(response)
        if response.status in BUSY_STATUSES and retry_after(response) > MAX_RETRY_AFTER_SECONDS:
            raise UnavailableError(f"{error} It asks to wait for {retry_after(response):.0f} s.")
        raise error

    def _error_for_other_protocol(self, response: BaseHTTPResponse, stated: str | None) -> Exception:
        """Return the error for an answer that states another protocol or none, and is no proxy's refusal."""
        # Headers that were cut short look like whole ones, so only a second such answer is believed.
        if not was_repeated(response):
            return BrokenAnswerError("the answer does not state weightsvc's protocol")
        if stated is None and not _looks_like_weightsvc(response):
            return self._not_weightsvc(f"it answered {response.read(60)!r}")
        _fitting_servers.discard(self.server)
        return protocol.mismatch(str(protocol.PROTOCOL), stated, f"the server {self.server}")

    def _error_in(self, response: BaseHTTPResponse) -> WeightsvcError:
        """Return the error for a refusal, which may also come from a proxy."""
        error = error_from_problem(response.read(_MAX_PROBLEM_BYTES))
        if isinstance(error, UnauthenticatedError) and not self._token():
            return UnauthenticatedError(
                f"{self.server} needs a token. Set WEIGHTSVC_TOKEN, which is sent only to the default "
                f"registry: so also set WEIGHTSVC_REGISTRY, or pass --registry, to {self.server}. "
                "A pickle does not carry the token along."
            )
        if error:
            return error
        answer = f"it answered {response.status} {response.reason}"
        if response.status in (401, 403):
            return AccessError(f"{self.server} refuses the request: {answer}.")
        if response.status >= 500 or response.status in BUSY_STATUSES:
            return UnavailableError(f"{self.server} is not available: {answer}.")
        # A redirect is not followed, so that the token goes to no other place.
        if location := response.headers.get("Location"):
            answer += f", pointing to {location!r}"
        return self._not_weightsvc(answer)

    def _not_weightsvc(self, evidence: str) -> UnavailableError:
        return UnavailableError(f"{self.server} does not look like a weightsvc server: {evidence}.")


def error_from_problem(document: bytes) -> WeightsvcError | None:
    """Return the error that a problem document describes, or None if it is no such document."""
    try:
        problem = json.loads(document)
        return _ERRORS_BY_CODE.get(problem["code"], WeightsvcError)(problem["detail"])
    except (KeyError, TypeError, ValueError):
        return None


def _looks_like_weightsvc(response: BaseHTTPResponse) -> bool:
    """Return whether an answer that states no protocol is an old server's, and not a proxy's or a site's."""
    media_type = response.headers.get("Content-Type")
    if response.status < 300:
        return media_type in (protocol.JSON_TYPE, protocol.BINARY_TYPE)
    return media_type == protocol.PROBLEM_TYPE and response.status < 500
