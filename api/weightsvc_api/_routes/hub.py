"""The reading half of the Hugging Face Hub's protocol, for clients with HF_ENDPOINT=SERVER/hub.

A repository is a model, and a commit is the start of a version's digest. A commit's files are the folder that
`list_folder` describes. No answer holds a URL, so nothing here needs to know of a proxy or its prefix.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from xxhash import xxh3_128_hexdigest

from weightsvc import Checkpoint, FormatError, LimitError, NotFoundError
from weightsvc._base.limits import MIB
from weightsvc._formats.folder_listing import FolderListing, list_folder
from weightsvc._registry.backend import Version
from weightsvc._registry.manifest import ManifestCache
from weightsvc._registry.refs import LATEST, check_model, parse_ref
from weightsvc_api._access import READ, READ_WITH_ANY_INPUT, caller_of, store_of
from weightsvc_api._hub_errors import COMMIT_HEADER, HUB, no_entry, no_repository, no_revision
from weightsvc_api._responses import answer, attachment_headers, etag_headers, representation_of
from weightsvc_api._routes.common import DEFAULT_PAGE, VERSION, ModelName, Selector, new_router, open_version

_OWNER = "weightsvc"
_MAIN = "main"
_COMMIT_LENGTH = 40
_COMMIT = re.compile(f"[0-9a-f]{{{_COMMIT_LENGTH}}}")
_OTHER_KIND_OF_REPOSITORY = re.compile("(api/)?(datasets|spaces|kernels|buckets)/")
# Versions are listed in pages with at most this much metadata.
_PAGE_BYTES = 4 * MIB

_Json = dict[str, Any]


class _RepositoryInPath(StringConvertor):
    """A repository takes one or two segments of a path. Where both would fit, the first form here wins."""

    regex = f"{_OWNER}/[^/]+|[^/]+|[^/]+/[^/]+"


register_url_convertor("hub_repository", _RepositoryInPath())
_API = "/api/models/{repository:hub_repository}"

# The protocol is Hugging Face's, so the API reference leaves it out.
router = APIRouter(prefix=HUB, include_in_schema=False, dependencies=READ_WITH_ANY_INPUT["dependencies"])
version_router = new_router("models")


class OnHub(BaseModel):
    commit: str = Field(description="The revision that always names these files.")
    code: str | None = Field(description="Python that loads the version, or null if no library would.")
    refusal: str | None = Field(description="Why `/hub` does not serve the version, or null if it does.")


@version_router.get(VERSION + "/hub", **READ)
async def describe_on_hub(request: Request, model: ModelName, version: Selector) -> OnHub:
    """Say how Hugging Face's libraries load a version, with `HF_ENDPOINT` set to this server's `/hub`."""
    checkpoint = await open_version(request, model, version)
    commit = _commit_of(checkpoint.digest)
    try:
        loader = (await _listing_of(request, model, checkpoint)).loader
    except (FormatError, LimitError) as error:
        return OnHub(commit=commit, code=None, refusal=str(error))
    code = None
    # huggingface_hub refuses such names before it asks a server.
    if loader and not re.search(r"--|\.\.|[.-]$|\.git$|.{97}", model):
        code = loader.code(f"{_OWNER}/{model}", str(_number_of(checkpoint)))
    return OnHub(commit=commit, code=code, refusal=None)


@router.get("/api/whoami-v2")
async def describe_caller(request: Request) -> _Json:
    caller = caller_of(request)
    name = caller.name or "anonymous"
    # Whatever the token's role, it can only read here.
    token = {"displayName": name, "role": "read"}
    return {"type": "user", "name": name, "orgs": [], "auth": {"type": "access_token", "accessToken": token}}


@router.get(_API + "/revision/{revision:path}")
async def describe_revision(request: Request, repository: str, revision: str) -> Response:
    folder = await _open_folder(request, repository, revision)
    files = folder.listing.files
    siblings = [{"rfilename": path, "size": file.size, "blobId": file.etag} for path, file in files.items()]
    described = {"id": repository, "sha": folder.commit, "private": True, "tags": [], "siblings": siblings}
    return JSONResponse(described)


@router.get(_API + "/tree/{revision}/{path:path}")
async def list_tree(
    request: Request, repository: str, revision: str, path: str, recursive: bool = False
) -> Response:
    """List a directory, always on one page."""
    folder = await _open_folder(request, repository, revision)
    directory = path.strip("/")
    prefix = f"{directory}/" if directory else ""
    entries = await run_in_threadpool(_entries_of, folder)
    inside = [name for name in entries if name.startswith(prefix)]
    if directory and not inside:
        raise no_entry(f"{folder.ref} has no directory {directory!r:.200}.", folder.commit)
    if not recursive:
        inside = [name for name in inside if "/" not in name.removeprefix(prefix)]
    return JSONResponse([entries[name] for name in inside])


@router.get(_API + "/tree/{revision}")
async def list_root(request: Request, repository: str, revision: str, recursive: bool = False) -> Response:
    return await list_tree(request, repository, revision, "", recursive)


@router.post(_API + "/paths-info/{revision:path}")
async def describe_paths(request: Request, repository: str, revision: str) -> Response:
    """Describe those of the form's `paths` that exist."""
    folder = await _open_folder(request, repository, revision)
    form = parse_qs((await request.body()).decode(errors="replace"))
    entries = await run_in_threadpool(_entries_of, folder)
    return JSONResponse([entries[path] for path in dict.fromkeys(form.get("paths", ())) if path in entries])


@router.get(_API + "/commits/{revision:path}")
async def list_commits(request: Request, repository: str, revision: str) -> Response:
    """List the versions up to a revision, newest first."""
    model, checkpoint = await _open_revision(request, repository, revision)
    last_number = _number_of(checkpoint)

    def describe() -> Response:
        commits = [
            {
                "id": _commit_of(version.digest),
                "title": f"{model}:{version.number}",
                "message": "",
                "authors": [{"user": version.author}] if version.author else [],
                "date": version.created.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            }
            for version in _versions_of(request, model)
            if version.number <= last_number
        ]
        return JSONResponse(commits[::-1])

    return await run_in_threadpool(describe)


@router.get(_API + "/refs")
async def list_refs(request: Request, repository: str) -> Response:
    """List `main` as the one branch, and the model's other tags."""
    model, main = await _open_revision(request, repository, _MAIN)

    def describe() -> Response:
        branch = {"name": _MAIN, "ref": f"refs/heads/{_MAIN}", "targetCommit": _commit_of(main.digest)}
        tags = [
            {"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": _commit_of(version.digest)}
            for version in _versions_of(request, model)
            for tag in version.tags
            if tag != _MAIN
        ]
        return JSONResponse({"branches": [branch], "tags": tags, "converts": [], "pullRequests": []})

    return await run_in_threadpool(describe)


@router.get(_API + "/auth-check")
async def check_access(request: Request, repository: str) -> Response:
    await _open_revision(request, repository, LATEST)
    return Response()


@router.get(_API + "/discussions")
async def refuse_discussions() -> Response:
    # Given an empty list, transformers would send the model's name and the token to Hugging Face's converter.
    raise NotFoundError("A weightsvc server has no discussions or pull requests.")


# This follows the routes above, since it would take their last segment for a model's name.
@router.get(_API)
async def describe_main(request: Request, repository: str) -> Response:
    return await describe_revision(request, repository, _MAIN)


@router.api_route("/{repository:hub_repository}/resolve/{revision}/{path:path}", methods=["GET", "HEAD"])
async def download_file(request: Request, repository: str, revision: str, path: str) -> Response:
    folder = await _open_folder(request, repository, revision)
    file = folder.listing.files.get(path)
    if file is None:
        raise no_entry(f"{folder.ref} has no file {path!r:.200}.", folder.commit)
    headers = {COMMIT_HEADER: folder.commit, **etag_headers(file.etag), **attachment_headers(path)}
    return await answer(request, representation_of(file), headers)


@router.api_route("/{rest:path}", methods=["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"])
async def refuse_the_rest(request: Request, rest: str) -> Response:
    if request.method not in ("GET", "HEAD"):
        detail = "This weightsvc server's /hub only reads. Store a model with `weightsvc push`."
        raise HTTPException(405, detail, {"Allow": "GET, HEAD"})
    if _OTHER_KIND_OF_REPOSITORY.match(rest):
        raise no_repository("This weightsvc server has only models. For anything else, unset HF_ENDPOINT.")
    raise NotFoundError(f"This weightsvc server's /hub only serves models' files, and not {rest!r:.200}.")


class _Folder(NamedTuple):
    ref: str
    commit: str
    listing: FolderListing


async def _open_folder(request: Request, repository: str, revision: str) -> _Folder:
    model, checkpoint = await _open_revision(request, repository, revision)
    try:
        listing = await _listing_of(request, model, checkpoint)
    except (FormatError, LimitError) as error:
        # After any other error, a client would silently load the version that the tag named before.
        raise no_revision(f"{checkpoint.ref} cannot be served. {error}", 400) from None
    return _Folder(str(checkpoint.ref), _commit_of(checkpoint.digest), listing)


async def _open_revision(request: Request, repository: str, revision: str) -> tuple[str, Checkpoint]:
    """Return the model that a repository names, and the version that a revision names."""
    model = repository.removeprefix(f"{_OWNER}/")
    if "/" in model:
        raise no_repository(
            f"This weightsvc server has no {repository!r:.200}: its models are named NAME or {_OWNER}/NAME. "
            "For a model of Hugging Face, unset HF_ENDPOINT."
        )
    # The same words serve for a model that the token does not cover, so they suggest no name.
    absent = no_repository(f"This weightsvc server has no model {model!r:.200} that the token may read.")
    if not caller_of(request).grant.sees(model):
        raise absent
    selector = f"@{revision}" if _COMMIT.fullmatch(revision) else revision
    try:
        return model, await open_version(request, model, selector)
    except (FormatError, NotFoundError) as error:
        cause = str(error)
    try:
        if revision == _MAIN:
            return model, await open_version(request, model, LATEST)
        await run_in_threadpool(store_of(request).resolve, check_model(model), LATEST)
    except (FormatError, NotFoundError):
        raise absent from None
    raise no_revision(cause)


async def _listing_of(request: Request, model: str, checkpoint: Checkpoint) -> FolderListing:
    listings: ManifestCache[FolderListing] = request.app.state.listings
    # Models share no listing: its errors name its model, which another token may not see.
    key = model, checkpoint.digest

    def make() -> tuple[FolderListing, int]:
        listing = list_folder(checkpoint)
        # A file works out its ETag at the first use, which must not be on the event loop.
        for file in listing.files.values():
            _ = file.etag
        return listing, listing.footprint

    return listings.peek(key) or await run_in_threadpool(listings.get, key, make)


def _entries_of(folder: _Folder) -> dict[str, _Json]:
    """Describe each file and directory, by its path."""
    entries: dict[str, _Json] = {}
    for path, file in folder.listing.files.items():
        for slash in re.finditer("/", path):
            directory = path[: slash.start()]
            identity = xxh3_128_hexdigest(f"{folder.commit}/{directory}".encode())
            entries[directory] = {"type": "directory", "path": directory, "size": 0, "oid": identity}
        entries[path] = {"type": "file", "path": path, "size": file.size, "oid": file.etag}
    return entries


def _versions_of(request: Request, model: str) -> Iterator[Version]:
    """Yield a model's versions, oldest first, with the metadata of only a few in memory at once."""
    after, has_more = 0, True
    while has_more:
        page, has_more = store_of(request).page_of_versions(model, after, DEFAULT_PAGE, _PAGE_BYTES)
        for version in page:
            after = version.number
            yield version


def _commit_of(digest: str | None) -> str:
    return str(digest)[:_COMMIT_LENGTH]


def _number_of(checkpoint: Checkpoint) -> int:
    return int(str(parse_ref(str(checkpoint.ref)).selector))
