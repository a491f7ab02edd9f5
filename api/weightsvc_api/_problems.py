"""Turning every error, of weightsvc, of FastAPI or of a bug, into an RFC 9457 problem document."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from weightsvc._base import errors
from weightsvc._registry.protocol import PROBLEM_TYPE, PROBLEMS

log = logging.getLogger("weightsvc")


class Problem(BaseModel):
    title: str
    status: int
    code: str = Field(description="Stable, for programs to act on.")
    detail: str = Field(description="What went wrong and what to do, for people.")


# How OpenAPI describes the errors of every route.
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem document (RFC 9457).",
        "content": {PROBLEM_TYPE: {"schema": Problem.model_json_schema()}},
    }
}

# The `code` of an HTTPException. Any other status has "bad_format".
_CODES_OF_STATUSES = {404: "not_found", 408: "unavailable", 413: "limit", 503: "unavailable"}


def describe(error: errors.WeightsvcError) -> Problem:
    """Return the document for an error, and log the error if it is the server's fault."""
    code, status = next(PROBLEMS[kind] for kind in type(error).__mro__ if kind in PROBLEMS)
    if status >= 500:
        log.error("%s", error)
    return _problem(status, code, str(error))


def _problem(status: int, code: str, detail: str) -> Problem:
    # A message may quote a request, which need not be valid Unicode.
    detail = detail.encode(errors="backslashreplace").decode()
    return Problem(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)


def respond(document: Problem, headers: Mapping[str, str] | None = None) -> Response:
    if document.status == 401:
        headers = {"WWW-Authenticate": "Bearer"}
    return Response(document.model_dump_json(), document.status, headers, PROBLEM_TYPE)


def install(app: FastAPI) -> None:
    """Make the application answer every error with a problem document."""

    @app.exception_handler(errors.WeightsvcError)
    async def on_our_error(_: Request, error: errors.WeightsvcError) -> Response:
        return respond(describe(error))

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> Response:
        detail = error.detail
        # Only the router raises an HTTPException with no detail of its own.
        if detail == HTTPStatus(error.status_code).phrase:
            detail = f"There is no route {request.method} {request.scope['path']!r:.200}. See /openapi.json."
        code = _CODES_OF_STATUSES.get(error.status_code, "bad_format")
        return respond(_problem(error.status_code, code, detail), error.headers)

    @app.exception_handler(RequestValidationError)
    async def on_invalid_request(_: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))[:200]
        advice = " Send JSON, with Content-Type: application/json." if where == "body" else ""
        return respond(_problem(400, "bad_format", f"{where}: {fault['msg']}.{advice}"))

    @app.exception_handler(ClientDisconnect)
    async def on_disconnect(*_: object) -> Response:
        return respond(_problem(400, "bad_format", "The client left before it had sent its request."))

    @app.exception_handler(Exception)
    async def on_bug(*_: object) -> Response:
        return respond(_problem(500, "internal", "The server failed. Its log has the cause."))
