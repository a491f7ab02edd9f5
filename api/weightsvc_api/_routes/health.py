"""Routes for whatever supervises the server."""

import asyncio

from fastapi import APIRouter, Request, Response

from weightsvc import UnavailableError
from weightsvc._store.store import Store
from weightsvc_api._access import READ
from weightsvc_api._lanes import lanes_of

router = APIRouter(tags=["health"])

_READY_SECONDS = 4


@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz")
async def is_ready(request: Request) -> dict[str, str]:
    """The catalog and the storage answer too."""
    try:
        async with asyncio.timeout(_READY_SECONDS):
            await lanes_of(request).probes.run(request, "ping", Store(request.app.state.persistence).ping)
    except TimeoutError:
        raise UnavailableError(
            f"The catalog or the storage has not answered in {_READY_SECONDS} s."
        ) from None
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}, **READ)
def get_metrics(request: Request) -> Response:
    """Requests, their durations and the bytes sent, by route and status, for Prometheus."""
    return Response(request.app.state.metrics.exposition(), media_type="text/plain; version=0.0.4")
