"""Stating the errors under /hub as Hugging Face's clients read them: in headers, since a HEAD has no body.

A client picks its exception by X-Error-Code, and shows X-Error-Message. The body stays a problem document.
"""

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from weightsvc_api._middleware import route_path
from weightsvc_api._problems import Problem

HUB = "/hub"
COMMIT_HEADER = "X-Repo-Commit"
_CODE_HEADER = "X-Error-Code"
_REPO_NOT_FOUND = "RepoNotFound"
# By default, nginx refuses an answer whose headers exceed 4 KB.
_MAX_MESSAGE_LENGTH = 2000


def no_repository(detail: str) -> HTTPException:
    return HTTPException(404, detail, {_CODE_HEADER: _REPO_NOT_FOUND})


def no_revision(detail: str, status: int = 404) -> HTTPException:
    """Return the only error that a client does not answer by using what its cache has for the revision."""
    return HTTPException(status, detail, {_CODE_HEADER: "RevisionNotFound"})


def no_entry(detail: str, commit: str) -> HTTPException:
    """Return the error for an absent file. The client remembers that the commit lacks it."""
    return HTTPException(404, detail, {_CODE_HEADER: "EntryNotFound", COMMIT_HEADER: commit})


class HubErrorHeaders:
    """Middleware that repeats each problem document under /hub in the headers of its answer."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not route_path(scope).startswith(f"{HUB}/"):
            return await self._app(scope, receive, send)
        held_head: Message | None = None

        async def send_with_headers(message: Message) -> None:
            nonlocal held_head
            if message.get("status", 0) >= 400:
                held_head = message
                return
            if held_head is not None:
                _add_headers(MutableHeaders(scope=held_head), Problem.model_validate_json(message["body"]))
                await send(held_head)
            await send(message)

        return await self._app(scope, receive, send_with_headers)


def _add_headers(headers: MutableHeaders, problem: Problem) -> None:
    message = problem.detail
    if problem.status == 401:
        message += " Set HF_TOKEN to a token of this weightsvc server, not to one of Hugging Face."
    # The Hub too gives this code to a caller whom it refuses. With any other, clients report an outage.
    is_refused = problem.status in (401, 403)
    headers.setdefault(_CODE_HEADER, _REPO_NOT_FOUND if is_refused else problem.code)
    printable = "".join(each if " " <= each <= "~" else ascii(each)[1:-1] for each in message)
    headers["X-Error-Message"] = printable[:_MAX_MESSAGE_LENGTH].strip()
