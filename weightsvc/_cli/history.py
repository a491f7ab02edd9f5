"""The verbs that change a model's tags and versions, undo such changes, and list them.

`rollback` undoes `tag`, `undelete` undoes `rm`, and `log` lists what was done.
"""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from weightsvc._base.errors import ConflictError, NotFoundError
from weightsvc._base.limits import GRACE_DAYS
from weightsvc._base.names import abridge
from weightsvc._cli.common import (
    DryRunOption,
    JsonOption,
    RegistryOption,
    count_text,
    print_json,
    print_table,
    say,
)
from weightsvc._registry.refs import LATEST, Ref, check_tag, parse_ref, parse_version_ref

if TYPE_CHECKING:
    from weightsvc._registry.backend import Backend, HistoryEvent


def tag(
    ref: Annotated[str, typer.Argument(help="A version, such as MODEL:7. With --remove, a model will do.")],
    name: Annotated[str, typer.Argument(metavar="TAG")],
    remove: Annotated[bool, typer.Option("--remove", help="Remove the tag. Its version stays.")] = False,
    if_at: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only if the tag is at version N; 0 for absent.")
    ] = None,
    registry: RegistryOption = None,
) -> None:
    """Point a tag at a version."""
    if not remove:
        _set_tag(parse_version_ref(ref), name, if_at)
    elif if_at is None:
        _remove_tag(parse_ref(ref), name)
    else:
        raise typer.BadParameter("it is for moving a tag, not for --remove.", param_hint="--if-at")


def _set_tag(ref: Ref, name: str, if_at: int | None) -> None:
    from weightsvc._sources import backend_for

    version = backend_for(ref.server).set_tag(ref.model, check_tag(name), str(ref.selector), if_at=if_at)
    say(f"{Ref(ref.model, name, ref.server)} is now version {version.number}.")


def _remove_tag(ref: Ref, name: str) -> None:
    """Remove a tag of a model. If `ref` names a version, the tag must be at that version."""
    from weightsvc._sources import backend_for

    backend = backend_for(ref.server)
    check_tag(name)
    if ref.selector is not None and name not in backend.resolve(ref.model, ref.selector).tags:
        raise NotFoundError(f"{ref} has no tag {name!r}. Name just the model to remove it wherever it is.")
    backend.remove_tag(ref.model, name)
    say(f"Removed the tag {Ref(ref.model, name, ref.server)}.")


def rollback(
    ref: Annotated[str, typer.Argument(metavar="MODEL:TAG")], registry: RegistryOption = None
) -> None:
    """Return a tag to its previous version. A second call goes further back."""
    from weightsvc._registry.rollback import roll_back
    from weightsvc._sources import backend_for

    parsed = parse_ref(ref)
    if parsed.selector is None or parsed.selector.isdecimal():
        raise typer.BadParameter(f"expected a tag, as in {parsed.model}:prod.", param_hint="MODEL:TAG")
    version = roll_back(backend_for(parsed.server), parsed.model, check_tag(parsed.selector))
    say(f"{parsed} is now version {version.number}.")


def rm(
    ref: Annotated[str, typer.Argument(help="A version, or a model with all its versions.")],
    force: Annotated[bool, typer.Option("--force", help="Delete even what is tagged.")] = False,
    dry_run: DryRunOption = False,
    registry: RegistryOption = None,
) -> None:
    """Delete a version or a model. `weightsvc gc` reclaims the space after its grace."""
    from weightsvc._sources import backend_for

    parsed = parse_ref(ref)
    backend = backend_for(parsed.server)
    if parsed.selector is None:
        versions = backend.list_versions(parsed.model)
        deleted = parsed
        description = f"{parsed} with its {count_text(len(versions), 'version')}"
    else:
        versions = [backend.resolve(parsed.model, parsed.selector)]
        deleted = Ref(parsed.model, str(versions[0].number), parsed.server)
        description = str(deleted)

    tags = [name for version in versions for name in version.tags]
    if tags and not force:
        raise ConflictError(f"{parsed} is tagged {abridge(tags)}. Remove the tag, or pass --force.")
    if dry_run:
        say(f"Would delete {description}.")
        return

    if parsed.selector is None:
        backend.delete_model(parsed.model, force=force)
    elif parsed.selector.startswith("@"):
        # Several versions may have one digest, so the registry decides whether that names a single one.
        backend.delete_version(parsed.model, parsed.selector, force=force)
    else:
        # The number stays with the version that was checked, even if a tag moves meanwhile.
        backend.delete_version(parsed.model, str(versions[0].number), force=force)
    say(f"Deleted {description}.")
    undo = ["weightsvc", "undelete", str(deleted)]
    if registry:
        undo += ["--registry", registry]
    say(
        f"For {GRACE_DAYS} days or more, unless gc gets a shorter --grace, this undoes it: {shlex.join(undo)}"
    )


def undelete(
    ref: Annotated[str, typer.Argument(help="A version, or a model for all that its last deletion took.")],
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Bring back what `rm` deleted, until `gc` has freed it."""
    from weightsvc._sources import backend_for

    parsed = parse_ref(ref)
    versions = backend_for(parsed.server).undelete(parsed.model, parsed.selector)
    if as_json:
        print_json(versions)
        return
    for version in versions:
        tagged = f", tagged {' and '.join(version.tags)}" if version.tags else ""
        say(f"Brought back {Ref(parsed.model, str(version.number), parsed.server)}{tagged}.")


def log(
    ref: Annotated[str, typer.Argument(metavar="MODEL[:TAG]")],
    registry: RegistryOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the changes to a model, a tag or a version, newest first."""
    from weightsvc._sources import backend_for

    parsed = parse_ref(ref)
    events = _history_of(backend_for(parsed.server), parsed.model, parsed.selector)
    if as_json:
        print_json(events)
        return
    rows = []
    for event in events:
        time = event.time.astimezone().strftime("%Y-%m-%d %H:%M:%S")
        rows.append((time, event.actor or "", event.action, _describe_change(parsed.model, event)))
    print_table(("TIME", "ACTOR", "ACTION", "CHANGE"), rows)


def _history_of(backend: "Backend", model: str, selector: str | None) -> "list[HistoryEvent]":
    """Return the events of a whole model, of one version or of one tag, as the selector says."""
    if selector is None:
        return backend.history(model)
    if selector.isdecimal():
        # A number is not resolved, because a deleted version still has a history.
        return _history_of_version(backend, model, int(selector))
    if selector.startswith("@") or selector == LATEST:
        return _history_of_version(backend, model, backend.resolve(model, selector).number)
    events = backend.history(model, selector)
    if not events:
        # For an unknown tag, this raises an error that lists the model's tags.
        backend.resolve(model, selector)
    return events


def _history_of_version(backend: "Backend", model: str, number: int) -> "list[HistoryEvent]":
    return [event for event in backend.history(model) if number in (event.version, event.previous)]


def _describe_change(model: str, event: "HistoryEvent") -> str:
    """Return the text of the column CHANGE, such as "net:3" or "prod back from 2 to 1"."""
    if event.tag is None:
        return f"{model}:{event.version}"
    if event.version is None:
        return f"{event.tag}, which was at {event.previous}"
    back = " back" if event.is_rollback else ""
    previous = f" from {event.previous}" if event.previous else ""
    return f"{event.tag}{back}{previous} to {event.version}"
