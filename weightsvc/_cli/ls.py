import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from weightsvc._base.errors import (
    AccessError,
    FormatError,
    NotFoundError,
    UnauthenticatedError,
    UnavailableError,
    WeightsvcError,
)
from weightsvc._cli.options import JsonOption, RegistryOption
from weightsvc._cli.output import count_text, print_json, print_table, say, size_text, time_text
from weightsvc._registry.refs import Ref, is_ref_url, is_url, normalise_server, parse_ref

if TYPE_CHECKING:
    from weightsvc._checkpoint.checkpoint import Checkpoint, Listing
    from weightsvc._registry.backend import Backend


def ls(
    what: Annotated[str | None, typer.Argument(metavar="[MODEL | SOURCE]", show_default=False)] = None,
    scope: Annotated[str, typer.Option(help="List only the variables under this scope.")] = "",
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """List models, a model's versions, or the variables of a file or version."""
    from weightsvc import _sources

    if what is not None and is_url(what) and not is_ref_url(what):
        _list_url(what, scope, as_json)
        return
    if what is None:
        _refuse_scope(scope)
        _list_models(_sources.backend_for(), as_json)
        return
    found = _sources.file_or_ref(what)
    if not isinstance(found, Ref) or found.selector is not None:
        with _sources.open(what if isinstance(found, Ref) else found) as checkpoint:
            _list_variables(checkpoint.scope(scope), as_json)
        return
    _refuse_scope(scope)
    try:
        _list_versions(_sources.backend_for(), found.model, as_json)
    except NotFoundError as error:
        raise _sources.no_such_path(what, f" {error}") from None


def _list_url(url: str, scope: str, as_json: bool) -> None:
    """It may be a server, a model or a file, in that order."""
    from weightsvc import _sources

    path, model, refusal = None, None, None
    # A file's URL may have a query or a password, and a name that no model can have.
    with contextlib.suppress(FormatError):
        path = urlsplit(normalise_server(url)).path
        model = parse_ref(url)
    if path == "":
        _refuse_scope(scope)
        _list_models(_sources.backend_for(url), as_json)
        return
    if model and not scope:
        try:
            _list_model_or_prefix(model, as_json)
            return
        except (NotFoundError, AccessError, UnavailableError) as error:
            refusal = error
    is_named_as_a_file = not path or url.endswith("/") or "." in path.rpartition("/")[2]
    try:
        checkpoint = _sources.open(url)
    except (NotFoundError, AccessError, UnavailableError):
        # Only a registry says that a model is absent, or that it needs a token.
        if refusal and (isinstance(refusal, NotFoundError | UnauthenticatedError) or not is_named_as_a_file):
            raise refusal from None
        if not is_named_as_a_file:
            _refuse_scope(scope)
        raise
    with checkpoint:
        _list_variables(checkpoint.scope(scope), as_json)


def _list_model_or_prefix(found: Ref, as_json: bool) -> None:
    from weightsvc import _sources

    try:
        _list_versions(_sources.backend_for(found.server), found.model, as_json)
    except (NotFoundError, AccessError) as error:
        # The last segment may be no model, but the prefix under which the server lies.
        try:
            _list_models(_sources.backend_for(str(found)), as_json)
        except WeightsvcError:
            raise error from None


def _refuse_scope(scope: str) -> None:
    if scope:
        raise typer.BadParameter("it needs a file or a version, such as MODEL:latest.", param_hint="--scope")


def _list_models(backend: "Backend", as_json: bool) -> None:
    models = backend.list_models()
    if as_json:
        print_json(models)
    elif not models:
        say(f"No models in {backend.location}. Add one with `weightsvc push SOURCE MODEL`.")
    else:
        rows = [
            (
                m.name,
                m.versions,
                m.latest,
                time_text(m.updated),
                " ".join(f"{t}={n}" for t, n in m.tags.items()),
            )
            for m in models
        ]
        print_table(("MODEL", "VERSIONS", "LATEST", "UPDATED", "TAGS"), rows, right=("VERSIONS", "LATEST"))


def _list_versions(backend: "Backend", model: str, as_json: bool) -> None:
    versions = backend.list_versions(model)
    if as_json:
        print_json(versions)
        return
    rows = [
        (
            *(f"{model}:{v.number}", v.digest[:12], time_text(v.created)),
            *(v.variables, size_text(v.size), size_text(v.new_size), " ".join(v.tags)),
        )
        for v in versions
    ]
    header = ("VERSION", "DIGEST", "CREATED", "VARIABLES", "SIZE", "NEW", "TAGS")
    print_table(header, rows, right=("VARIABLES", "SIZE", "NEW"))


def _list_variables(checkpoint: "Checkpoint", as_json: bool) -> None:
    from weightsvc._checkpoint.checkpoint import files_of, listing_of

    entries = list(map(listing_of, checkpoint.values()))
    if as_json:
        print_json(entries)
        return
    print_table(("NAME", "SHAPE", "DTYPE", "PARTS", "SIZE"), list(_tree(entries)), right=("PARTS", "SIZE"))
    say(f"{count_text(len(entries), 'variable')}, {size_text(sum(e.size or 0 for e in entries))}")
    if files := files_of(checkpoint):
        say("")
        rows = [(path, size_text(file.shape[0])) for path, file in files.items()]
        print_table(("FILE", "SIZE"), rows, right=("SIZE",))


def _tree(entries: "list[Listing]") -> Iterator[tuple[object, ...]]:
    """Yield a row for each scope and variable, in the order in which scopes first appear."""
    sizes: Counter[tuple[str, ...]] = Counter()
    order: dict[tuple[str, ...], int] = {}
    places = []
    for entry in entries:
        path = tuple(entry.name.split("/"))
        prefixes = [path[:depth] for depth in range(1, len(path) + 1)]
        for scope in prefixes[:-1]:
            sizes[scope] += entry.size or 0
        places.append(([order.setdefault(prefix, len(order)) for prefix in prefixes], prefixes, entry))
    shown: set[tuple[str, ...]] = set()
    for _, prefixes, entry in sorted(places, key=lambda place: place[0]):
        *scopes, path = prefixes
        for scope in scopes:
            if scope not in shown:
                shown.add(scope)
                yield f"{'  ' * (len(scope) - 1)}{scope[-1]}/", "", "", "", size_text(sizes[scope])
        size = size_text(entry.size) if entry.size is not None else ""
        yield "  " * len(scopes) + path[-1], list(entry.shape), entry.dtype, len(entry.parts), size
