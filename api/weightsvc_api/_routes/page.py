"""The web page and the API reference, from ../static. They hold no data, and load from no other site."""

from importlib import resources

from fastapi import APIRouter, Response

from weightsvc import NotFoundError

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_SWAGGER_UI = resources.files("fastapi_swagger") / "resources"
_FILES = {
    file.name: file.read_bytes()
    for file in (
        *(resources.files("weightsvc_api") / "static").iterdir(),
        _SWAGGER_UI / "swagger-ui-bundle.js",
        _SWAGGER_UI / "swagger-ui.css",
    )
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name not in _FILES:
        raise NotFoundError(f"The page has no file {name!r:.80}.")
    return Response(_FILES[name], headers=_HEADERS, media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))


@router.get("/")
async def web_page() -> Response:
    return await static_file("index.html")


@router.get("/docs")
async def api_reference() -> Response:
    return await static_file("docs.html")
