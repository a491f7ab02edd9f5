"""Rolling a tag back by its history. gc asks here too, to spare the version that a rollback needs."""

from collections.abc import Iterable
from typing import Protocol

from weightsvc._base.errors import ConflictError, NotFoundError
from weightsvc._registry.backend import Backend, Version


class TagMove(Protocol):
    """An event in the history of a tag."""

    @property
    def version(self) -> int | None: ...

    @property
    def is_rollback(self) -> bool: ...


def earlier_versions(moves: Iterable[TagMove]) -> list[int]:
    """Return the versions that a tag can go back to, the nearest first. `moves` starts with the oldest."""
    # The versions at which the tag has been, without those from which it was rolled back.
    trail: list[int | None] = []
    for move in moves:
        if move.is_rollback and move.version in trail:
            while trail[-1] != move.version:
                trail.pop()
        else:
            trail.append(move.version)
    return [number for number in reversed(trail) if number is not None and number != trail[-1]]


def roll_back(backend: Backend, model: str, tag: str) -> Version:
    """Move a tag to the version that it had before its present one, and return that version."""
    moves = backend.history(model, tag)
    if not moves:
        # The tag has never existed, so this raises an error that names the tags that do.
        backend.resolve(model, tag)
    earlier = earlier_versions(reversed(moves))
    if not earlier:
        raise ConflictError(f"Cannot roll back {model}:{tag}: it has been at no earlier version.")
    try:
        return backend.set_tag(model, tag, str(earlier[0]), if_at=moves[0].version or 0, is_rollback=True)
    except NotFoundError as error:
        advice = _suggest_earlier_version(backend, model, tag, earlier)
        raise NotFoundError(
            f"Cannot roll back {model}:{tag} to version {earlier[0]}. {error}{advice}"
        ) from None


def _suggest_earlier_version(backend: Backend, model: str, tag: str, earlier: Iterable[int]) -> str:
    """Return a sentence that names the nearest of these versions that is left, or "" if the model is gone.

    A rollback does not go there by itself, since the user expects the version that came right before.
    """
    try:
        live = {version.number for version in backend.list_versions(model)}
    except NotFoundError:
        return ""
    for number in earlier:
        if number in live:
            ref = f"{model}:{number}"
            return f" Of the tag's earlier versions, {ref} is left: `weightsvc tag {ref} {tag}` goes there."
    return " None of the tag's earlier versions is left."
