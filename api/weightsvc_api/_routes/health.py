"""Routes for whatever supervises the server."""

from fastapi import APIRouter, Request

from weightsvc_api._routes.common import store_of

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def is_alive() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz")
def is_ready(request: Request) -> dict[str, str]:
    """The catalog and the storage answer too."""
    store_of(request).ping()
    return {"status": "ok"}
