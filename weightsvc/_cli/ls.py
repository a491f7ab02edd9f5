"""The verb `ls`, which lists a registry's models, a model's versions, or a checkpoint's variables.

The first half of this file works out which of those the argument names. The second half prints the tables.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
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
from weightsvc._cli.common import (
    JsonOption,
    RegistryOption,
    count_text,
    print_json,
    print_table,
    say,
    size_text,
    time_text,
)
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

    if what is None:
        _refuse_scope(scope)
        _list_models(_sources.backend_for(), as_json)
    elif is_url(what) and not is_ref_url(what):
        _list_url(what, scope, as_json)
    else:
        _list_path_or_ref(what, scope, as_json)


def _list_path_or_ref(text: str, scope: str, as_json: bool) -> None:
    from weightsvc import _sources

    found = _sources.file_or_ref(text)
    if not isinstance(found, Ref):
        _list_variables(found, scope, as_json)
    elif found.selector is not None:
        _list_variables(_sources.open(text), scope, as_json)
    else:
        _refuse_scope(scope)
        try:
            _list_versions(_sources.backend_for(), found.model, as_json)
        except NotFoundError as error:
            # The user may just as well have meant a file.
            raise _sources.no_such_path(text, f" {error}") from None


def _list_url(url: str, scope: str, as_json: bool) -> None:
    """List a URL that names no version. It is tried as a server, then as a model, and then as a file."""
    from weightsvc import _sources

    # These stay None for a URL that only a file can have: with a query, a password or an unusual name.
    path = model = None
    with contextlib.suppress(FormatError):
        path = urlsplit(normalise_server(url)).path
        model = parse_ref(url)
    if path == "":
        _refuse_scope(scope)
        _list_models(_sources.backend_for(url), as_json)
        return

    model_error = None
    if model and not scope:
        try:
            _list_model_or_server(model, as_json)
            return
        except (NotFoundError, AccessError, UnavailableError) as error:
            model_error = error

    try:
        checkpoint = _sources.open(url)
    except (NotFoundError, AccessError, UnavailableError):
        # Nothing worked, so report the error about what the user most likely meant.
        looks_like_a_file = path is None or url.endswith("/") or "." in path.rpartition("/")[2]
        # Only a registry says that a model is absent, or that it needs a token.
        is_a_registry = isinstance(model_error, NotFoundError | UnauthenticatedError)
        if model_error and (is_a_registry or not looks_like_a_file):
            raise model_error from None
        if not looks_like_a_file:
            _refuse_scope(scope)
        raise
    _list_variables(checkpoint, scope, as_json)


def _list_model_or_server(ref: Ref, as_json: bool) -> None:
    """List http://host/name as the model `name`, or else as a server whose path prefix is /name."""
    from weightsvc import _sources

    try:
        _list_versions(_sources.backend_for(ref.server), ref.model, as_json)
    except (NotFoundError, AccessError) as model_error:
        try:
            _list_models(_sources.backend_for(str(ref)), as_json)
        except WeightsvcError:
            raise model_error from None


def _refuse_scope(scope: str) -> None:
    """Raise if `--scope` was given. Lists of models and of versions have no use for it."""
    if scope:
        raise typer.BadParameter("it needs a file or a version, such as MODEL:latest.", param_hint="--scope")


def _list_models(backend: "Backend", as_json: bool) -> None:
    models = backend.list_models()
    if as_json:
        print_json(models)
        return
    if not models:
        say(f"No models in {backend.location}. Add one with `weightsvc push SOURCE MODEL`.")
        return
    rows = []
    for model in models:
        tags = " ".join(f"{tag}={number}" for tag, number in model.tags.items())
        rows.append((model.name, model.versions, model.latest, time_text(model.updated), tags))
    print_table(("MODEL", "VERSIONS", "LATEST", "UPDATED", "TAGS"), rows, right=("VERSIONS", "LATEST"))


def _list_versions(backend: "Backend", model: str, as_json: bool) -> None:
    versions = backend.list_versions(model)
    if as_json:
        print_json(versions)
        return
    rows = [
        (
            f"{model}:{version.number}",
            version.digest[:12],
            time_text(version.created),
            version.variables,
            size_text(version.size),
            size_text(version.new_size),
            " ".join(version.tags),
        )
        for version in versions
    ]
    header = ("VERSION", "DIGEST", "CREATED", "VARIABLES", "SIZE", "NEW", "TAGS")
    print_table(header, rows, right=("VARIABLES", "SIZE", "NEW"))


def _list_variables(checkpoint: "Checkpoint", scope: str, as_json: bool) -> None:
    """Print the variables under `scope` as a tree, and then the files. This closes the checkpoint."""
    from weightsvc._checkpoint.checkpoint import files_of, listing_of

    with checkpoint:
        scoped = checkpoint.scope(scope)
        listings = [listing_of(variable) for variable in scoped.values()]
        files = files_of(scoped)
    if as_json:
        print_json(listings)
        return
    tree = _build_tree(listings)
    print_table(("NAME", "SHAPE", "DTYPE", "PARTS", "SIZE"), list(_tree_rows(tree)), right=("PARTS", "SIZE"))
    say(f"{count_text(len(listings), 'variable')}, {size_text(tree.scope_size)}")
    if files:
        say("")
        rows = [(path, size_text(file.shape[0])) for path, file in files.items()]
        print_table(("FILE", "SIZE"), rows, right=("SIZE",))


@dataclass
class _Node:
    """A name in the tree. It may be a variable and a scope at once, since `a` and `a/b` may both exist."""

    variable: "Listing | None" = None
    # By the next segment of the name, in the order in which they first appear.
    children: "dict[str, _Node]" = field(default_factory=dict)
    # The bytes of all variables below this name.
    scope_size: int = 0


def _build_tree(listings: "list[Listing]") -> _Node:
    root = _Node()
    for listing in listings:
        node = root
        for segment in listing.name.split("/"):
            node.scope_size += listing.size or 0
            node = node.children.setdefault(segment, _Node())
        node.variable = listing
    return root


def _tree_rows(scope: _Node, indent: str = "") -> Iterator[tuple[object, ...]]:
    """Yield a table row for each variable and each scope below `scope`."""
    for segment, node in scope.children.items():
        if variable := node.variable:
            size = "" if variable.size is None else size_text(variable.size)
            yield indent + segment, list(variable.shape), variable.dtype, len(variable.parts), size
        if node.children:
            yield f"{indent}{segment}/", "", "", "", size_text(node.scope_size)
            yield from _tree_rows(node, indent + "  ")
