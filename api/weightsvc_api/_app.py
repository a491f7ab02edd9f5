"""Putting the application together."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI

from weightsvc import FormatError
from weightsvc._base.environment import installed_version
from weightsvc._registry.refs import is_url
from weightsvc._sources import registry_directory
from weightsvc._store.persistence import Persistence
from weightsvc_api import _problems
from weightsvc_api._access import Gate
from weightsvc_api._bodies import BodyLimits
from weightsvc_api._browsers import NotStored, RefsToPage
from weightsvc_api._direct import DirectReads
from weightsvc_api._lanes import Lanes
from weightsvc_api._observing import Metrics, Observed
from weightsvc_api._prefix import UnderPrefix
from weightsvc_api._routes import (
    analysis,
    batch,
    drafts,
    files,
    health,
    models,
    page,
    upkeep,
    uploads,
    variables,
)
from weightsvc_api._settings import Settings, load_settings

_INTRODUCTION = """Open a route, fill in its fields and press **Execute**. That sends the request to this
server, and shows it as a curl command. If the server asks for a token, press **Authorize** first.

`GET /v1/models` is a good start. A variable's name keeps its slashes, as in `encoder/dense/kernel`."""


class _Service(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document


def create_app() -> FastAPI:
    """Return the ASGI application, configured from the environment."""
    return app_for(load_settings())


def app_for(settings: Settings) -> FastAPI:
    persistence = open_persistence(settings)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        persistence.database.close()

    app = _Service(
        title="weightsvc",
        summary="A registry for model weights that addresses variables and slices.",
        description=_INTRODUCTION,
        version=installed_version(),
        # The stock pages load their scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses=_problems.DOCUMENTED,
        generate_unique_id_function=lambda route: route.name,
        lifespan=lifespan,
    )
    app.state.settings, app.state.persistence, app.state.metrics = settings, persistence, Metrics()
    app.state.lanes = Lanes(is_local=persistence.blobs.is_local)
    for routes in (variables, models, files, analysis, drafts, upkeep, health, batch, uploads, page):
        app.include_router(routes.router)
    _problems.install(app)
    app.add_middleware(BodyLimits, stall_seconds=settings.stall_seconds)
    app.add_middleware(DirectReads, lane=app.state.lanes.quick)
    app.add_middleware(Gate, settings=settings, persistence=persistence)
    app.add_middleware(RefsToPage)
    app.add_middleware(NotStored)
    app.add_middleware(Observed, metrics=app.state.metrics, access_log=settings.access_log)
    if prefix := settings.root_path.rstrip("/"):
        app.add_middleware(UnderPrefix, prefix=prefix)
    return app


def open_persistence(settings: Settings) -> Persistence:
    if is_url(settings.registry):
        raise FormatError(
            f"The registry is {settings.registry}, but a server needs a directory. Pass --registry DIRECTORY."
        )
    database_url = settings.database_url.get_secret_value() if settings.database_url else None
    persistence = Persistence(registry_directory(settings.registry), database_url, settings.storage_url)
    persistence.prepare(create=True)
    return persistence
