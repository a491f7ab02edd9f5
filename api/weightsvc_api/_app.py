"""Putting the application together."""

from importlib import metadata

from fastapi import FastAPI

from weightsvc._core.errors import FormatError
from weightsvc._core.refs import is_url
from weightsvc._sources import registry_directory
from weightsvc._store.store import Store
from weightsvc_api import _problems
from weightsvc_api._bodies import BodyLimits
from weightsvc_api._loopback import LoopbackOnly
from weightsvc_api._routes import batch, health, models, uploads, variables
from weightsvc_api._settings import Settings, load_settings


def create_app() -> FastAPI:
    """Return the ASGI application, configured from the environment."""
    settings = load_settings()
    app = FastAPI(
        title="weightsvc",
        summary="A registry for model weights that addresses variables and slices.",
        version=metadata.version("weightsvc"),
        docs_url=None,
        redoc_url=None,
        responses=_problems.DOCUMENTED,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.settings = settings
    app.state.store = open_store(settings)
    for routes in (variables, batch, models, uploads, health):
        app.include_router(routes.router)
    _problems.install(app)
    app.add_middleware(BodyLimits, stall_seconds=settings.stall_seconds)
    app.add_middleware(LoopbackOnly)
    return app


def open_store(settings: Settings) -> Store:
    if is_url(settings.registry):
        raise FormatError(
            f"The registry is {settings.registry}, but a server needs a directory. Pass --registry DIRECTORY."
        )
    store = Store(registry_directory(settings.registry))
    store.prepare(create=True)
    return store
