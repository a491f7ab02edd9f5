"""The verbs that take checkpoints from files or registries: `push`, `pull` and `diff`."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weightsvc._base.environment import FROM_TOKEN_VARIABLE
from weightsvc._base.names import abridge
from weightsvc._base.terminal import progress_bar
from weightsvc._cli.common import (
    JsonOption,
    RegistryOption,
    count_text,
    print_json,
    print_to_stderr,
    say,
    size_text,
)
from weightsvc._formats.table import what_is_written
from weightsvc._registry.refs import Ref, is_local_ref, parse_target

if TYPE_CHECKING:
    from weightsvc._checkpoint.checkpoint import Checkpoint
    from weightsvc._checkpoint.partial import Losses
    from weightsvc._registry.backend import Backend

_MAX_FILES_SHOWN = 40

_RecipeOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Apply this recipe, after --scope. The model's files are left out."),
]
_PartialOption = Annotated[
    bool, typer.Option("--partial", help="Leave out what cannot be carried. By default that is an error.")
]


def push(
    source: Annotated[str, typer.Argument(help="A checkpoint's file or directory, or a ref.")],
    target: Annotated[str, typer.Argument(help="MODEL or MODEL:TAG, perhaps after a server's URL.")],
    from_registry: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="DIR|URL", help=f"The registry of SOURCE. Its token is {FROM_TOKEN_VARIABLE}."
        ),
    ] = None,
    scope: Annotated[
        str, typer.Option(help="Store only what lies under this scope, without that prefix, and no files.")
    ] = "",
    metadata: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Stored with the version. A value is JSON, or else text."),
    ] = None,
    parents: Annotated[
        list[str] | None,
        typer.Option(
            "--parent", metavar="REF", help="What it was trained from. By default the parent is SOURCE."
        ),
    ] = None,
    all_files: Annotated[
        bool,
        typer.Option("--all-files", help="Take the folder's other files too, such as a trainer's state."),
    ] = False,
    recipe: _RecipeOption = None,
    partial: _PartialOption = False,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store a checkpoint as a model's next version."""
    from weightsvc._checkpoint.partial import unreadable_in
    from weightsvc._formats.all_files import with_all_files
    from weightsvc._registry.push import push as push_checkpoint
    from weightsvc._sources import backend_for

    if all_files and (scope or recipe):
        raise typer.BadParameter("a scope or a recipe's result has no files.", param_hint="--all-files")
    ref = parse_target(target)
    given_metadata = dict(_parse_metadata_item(text) for text in metadata or ())
    with _open_source(source, from_registry) as checkpoint, progress_bar("Pushing") as on_progress:
        backend = backend_for(ref.server)
        named = _resolve_parents(backend, parents) if parents else None
        whole = with_all_files(checkpoint) if all_files else checkpoint
        selected = _select(whole, scope, recipe)
        version = push_checkpoint(
            selected, backend, ref.model, ref.selector, given_metadata, on_progress, named, partial=partial
        )
    _print_losses(unreadable_in(selected))
    if as_json:
        print_json(version)
        return
    tagged = f", tagged {ref.selector}" if ref.selector else ""
    say(
        f"Pushed {Ref(ref.model, str(version.number), ref.server)}{tagged}: "
        f"{count_text(version.variables, 'variable')}, {size_text(version.size)}, "
        f"of which {size_text(version.new_size)} new."
    )
    _print_pushed_files(whole, selected)


def _resolve_parents(backend: "Backend", given: list[str]) -> list[str]:
    """Return the values of `--parent` as they are recorded. A ref must name a version that exists."""
    from weightsvc._sources import as_parents

    parents = as_parents(backend, given)
    for parent in parents:
        if "/" not in parent and not is_local_ref(parent):
            raise typer.BadParameter(f"name a version, as in '{parent}:latest'.", param_hint="--parent")
    return parents


def _parse_metadata_item(text: str) -> tuple[str, Any]:
    """Split KEY=VALUE. The value is parsed as JSON where that loses nothing, and else stays text."""
    key, equals_sign, value = text.partition("=")
    if not (key and equals_sign):
        raise typer.BadParameter(f"expected KEY=VALUE, not {text!r:.80}.", param_hint="--metadata")
    try:
        parsed = json.loads(value)
        # Python's parser also takes NaN and Infinity, which are not JSON.
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError):
        return key, value
    if isinstance(parsed, float) and not _is_surely_a_number(value.strip(), parsed):
        return key, value
    return key, parsed


def _is_surely_a_number(text: str, number: float) -> bool:
    """Return False for what may be a name that the number would lose: the hash 1234e56, the release 1.10."""
    if "e" in text.lower():
        return not text.isalnum()
    return f"{Decimal(repr(number)):f}" == text


def _open_source(source: str, from_registry: str | None) -> "Checkpoint":
    from weightsvc import _sources
    from weightsvc._calls.registries import connect

    if from_registry is None:
        return _sources.open(source)
    return connect(from_registry, token=os.environ.get(FROM_TOKEN_VARIABLE)).open(source)


def _select(source: "Checkpoint", scope: str, recipe: str | None) -> "Checkpoint":
    """Apply `--scope` and then `--recipe`, and print a note if the recipe leaves variables out."""
    if recipe is None:
        return source.scope(scope)
    from weightsvc._checkpoint.derived import left_out_of
    from weightsvc._recipes.recipe import Recipe

    result = Recipe.load(recipe).apply(source.scope(scope))
    left_out = [variable.name for variable in left_out_of(result)]
    if left_out:
        count = count_text(len(left_out), "variable")
        print_to_stderr("note", f"The recipe leaves out {count}: {abridge(left_out)}.")
    return result


def _print_losses(losses: "Losses") -> None:
    """Say what `--partial` has left out, and why."""
    from weightsvc._checkpoint.partial import describe

    if losses:
        print_to_stderr("note", f"Left out {describe(losses)}.")


def _print_pushed_files(source: "Checkpoint", pushed: "Checkpoint") -> None:
    """Say which files beside the weights were stored with the version, and which were not."""
    from weightsvc._checkpoint.checkpoint import files_left_by

    taken = list(pushed.files)
    left = [path for path in source.files if path not in pushed.files]
    left += files_left_by(source)
    if taken:
        say(f"Took {count_text(len(taken), 'file')}: {abridge(taken, _MAX_FILES_SHOWN)}.")
    if left:
        say(f"Left {count_text(len(left), 'file')}: {abridge(left, _MAX_FILES_SHOWN)}.")


def pull(
    source: Annotated[str, typer.Argument(help="A ref, or a checkpoint's file or directory.")],
    file: Annotated[
        str,
        typer.Argument(
            help=f"Its suffix is the format: {what_is_written()}. DIR/ is a folder with the files too."
        ),
    ],
    scope: Annotated[
        str, typer.Option(help="Write only what lies under this scope, without that prefix.")
    ] = "",
    recipe: _RecipeOption = None,
    partial: _PartialOption = False,
    registry: RegistryOption = None,
) -> None:
    """Write a version to a file or a folder, or convert one file to another format."""
    from weightsvc import _sources
    from weightsvc._checkpoint.checkpoint import label_of
    from weightsvc._formats.export import export

    with _exit_on_sigterm(), _sources.open(source) as checkpoint, progress_bar("Pulling") as on_progress:
        selected = _select(checkpoint, scope, recipe)
        written, losses, is_only_model = export(selected, file, on_progress, partial=partial)
    _print_losses(losses)
    is_folder = file.endswith("/")
    files = count_text(len(written.files if is_folder else selected.files), "file")
    what = count_text(len(written), "variable")
    if selected.files and is_folder:
        what += f" and {files}"
    say(f"Wrote {what} of {checkpoint.ref or label_of(checkpoint)} to {file}.")
    if is_only_model:
        say("The folder has only the model, without the rest of the training state. To resume, pull FILE.pt.")
    if selected.files and not is_folder:
        say(f"To get its {files} too, pull it into a folder: DIR/.")


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that the stack unwinds and a half-written file is removed."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def diff(
    a: Annotated[str, typer.Argument(help="The older side: a file, a directory or a ref.")],
    b: Annotated[str, typer.Argument(help="The newer side.")],
    overall: Annotated[
        bool, typer.Option("--overall", help="Rank the scopes and variables by how far they moved.")
    ] = False,
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the variables that were added, removed, renamed, reshaped and changed."""
    from weightsvc._calls import opening

    differences = opening.diff(a, b, overall=overall)
    if as_json:
        print_json(differences)
    else:
        say(differences)
