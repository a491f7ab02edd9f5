"""Putting the application together: the registry, the routes, and the layers around them."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI
from starlette.middleware import Middleware

from weightsvc import FormatError
from weightsvc._base.environment import installed_version
from weightsvc._registry.manifest import ManifestCache
from weightsvc._registry.refs import is_url
from weightsvc._sources import registry_directory
from weightsvc._store.persistence import Persistence
from weightsvc_api import _problems
from weightsvc_api._access import Authentication
from weightsvc_api._bodies import BodyLimits
from weightsvc_api._hub_errors import HubErrorHeaders
from weightsvc_api._middleware import DefaultHeaders, ProtocolCheck, RefsToPage, UnderPrefix
from weightsvc_api._observing import LogAndCount, Metrics
from weightsvc_api._routes import client, drafts, files, hub, models, page, upkeep, variables
from weightsvc_api._settings import Settings, load_settings
from weightsvc_api._slow_work import WorkQueues
from weightsvc_api._small_reads import SmallReads

_INTRODUCTION = """Open a route, fill in its fields and press **Execute**. That sends the request to this
server, and shows it as a curl command. If the server asks for a token, press **Authorize** first.

`GET /v1/models` is a good start. A variable's name keeps its slashes, as in `encoder/dense/kernel`."""

_ROUTERS = (
    variables.router,
    models.router,
    files.router,
    variables.analysis_router,
    drafts.router,
    upkeep.router,
    upkeep.health_router,
    client.router,
    hub.version_router,
    hub.router,
    page.router,
)


def create_app() -> FastAPI:
    """Return the ASGI application, configured from the environment."""
    return app_for(load_settings())


def app_for(settings: Settings) -> FastAPI:
    persistence, metrics = _open_persistence(settings), Metrics()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        persistence.database.close()

    app = _Service(
        title="weightsvc",
        summary="A registry for model weights that addresses variables and slices.",
        description=_INTRODUCTION,
        version=installed_version(),
        # FastAPI's own pages load their scripts from other sites.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lifespan,
        middleware=_layers(settings, persistence, metrics),
    )
    app.state.settings = settings
    app.state.persistence = persistence
    app.state.metrics = metrics
    app.state.queues = WorkQueues()
    app.state.listings = ManifestCache()
    for router in _ROUTERS:
        # `include_router` would build every route again for each application, which takes 0.1 s.
        app.router.routes += router.routes
    _problems.install(app)
    return app


def _layers(settings: Settings, persistence: Persistence, metrics: Metrics) -> list[Middleware]:
    """Return the middleware in the order in which a request passes it."""
    layers = [
        Middleware(LogAndCount, metrics=metrics, access_log=settings.access_log),
        Middleware(DefaultHeaders),
        Middleware(HubErrorHeaders),
        Middleware(ProtocolCheck),
        Middleware(RefsToPage),
        Middleware(Authentication, settings=settings, persistence=persistence),
        Middleware(SmallReads, persistence=persistence),
        Middleware(BodyLimits, stall_seconds=settings.stall_seconds),
    ]
    if prefix := settings.root_path.rstrip("/"):
        layers.insert(0, Middleware(UnderPrefix, prefix=prefix))
    return layers


def _open_persistence(settings: Settings) -> Persistence:
    if is_url(settings.registry):
        raise FormatError(
            f"The registry is {settings.registry}, but a server needs a directory. Pass --registry DIRECTORY."
        )
    database_url = settings.database_url.get_secret_value() if settings.database_url else None
    persistence = Persistence(registry_directory(settings.registry), database_url, settings.storage_url)
    persistence.prepare(create=True)
    return persistence


class _Service(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document
