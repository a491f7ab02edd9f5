"""Which stored variable an initializer is to read."""

import contextlib
import weakref
from collections.abc import Callable
from typing import NamedTuple

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.names import abridge, join, relative_to
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    label_of,
)
from weightsvc._frameworks.initializer.hosts import CallStack
from weightsvc._frameworks.keras import kinds
from weightsvc._frameworks.tensorflow import private as tf_private

InitializerScope = str | Callable[[str], str] | None

_names_by_ending: weakref.WeakKeyDictionary[Checkpoint, dict[str, list[str]]] = weakref.WeakKeyDictionary()


class CandidateNames(NamedTuple):
    # Equally likely, so that only one may exist.
    names: list[str]
    # Tried if none does.
    fallbacks: list[str]
    # Whether the first name may lie under further scopes.
    may_be_nested: bool


def candidate_names(var_name: str | None, scope: InitializerScope, stack: CallStack) -> CandidateNames:
    if var_name is not None and isinstance(scope, str):
        return CandidateNames([join(scope.strip("/"), var_name)], [], False)
    place = stack.place()
    if (name := var_name or place.name) is None:
        raise FormatError(
            "restore_initializer cannot tell the name of the variable being made: it has none, or gets it "
            "only after its value, as in Sonnet. "
            "Pass `var_name`, or build the model and call weightsvc.restore."
        )
    if isinstance(scope, str):
        return CandidateNames([join(scope.strip("/"), name)], [], False)

    # `save` leaves the outermost name out, but that may turn out to be a layer of a larger model.
    root = stack.owners[-1] if stack.owners else None
    root_name = tf_private.name_of_module(root)
    within_root = "" if place.scope == root_name else relative_to(place.scope, root_name)
    scopes = [place.scope, *([within_root] if root_name and within_root is not None else [])]
    names = [join(found.strip("/"), name) for found in (scopes if scope is None else _mapped(scope, scopes))]
    equals = len(names) if kinds.is_keras_model(root) else 1
    return CandidateNames(names[:equals], names[equals:], scope is None and not stack.is_exact)


def _mapped(function: Callable[[str], str], scopes: list[str]) -> list[str]:
    results: list[str] = []
    for given in scopes:
        # A table of scopes need only know one of the two spellings.
        with contextlib.suppress(KeyError) if results or given != scopes[-1] else contextlib.nullcontext():
            results.append(function(given))
            if not isinstance(results[-1], str):
                raise FormatError(f"`scope` returned {results[-1]!r:.80} for {given!r}: expected a string.")
    return results


def find(checkpoint: Checkpoint, candidates: CandidateNames, shape: Shape) -> Variable:
    if len(candidates.names) == 1 and not (candidates.may_be_nested or candidates.fallbacks):
        return checkpoint[candidates.names[0]]
    names = candidates.names + (_nested(checkpoint, candidates.names[0]) if candidates.may_be_nested else [])
    present = list(dict.fromkeys(checkpoint[name] for name in names if name in checkpoint))
    fitting = [stored for stored in present if stored.shape == shape]
    if len(fitting) > 1:
        raise MismatchError(
            f"The name {candidates.names[0]!r} is ambiguous in {label_of(checkpoint)}: it may mean "
            f"{abridge([stored.name for stored in fitting])}. "
            "Pass `scope` as a string, or use weightsvc.restore."
        )
    if present:
        return (fitting or present)[0]
    return checkpoint[
        next((name for name in candidates.fallbacks if name in checkpoint), candidates.names[-1])
    ]


def _nested(checkpoint: Checkpoint, name: str) -> list[str]:
    if "/" not in name:
        return []
    if checkpoint not in _names_by_ending:
        index: dict[str, list[str]] = {}
        for stored in checkpoint:
            index.setdefault(_ending(stored), []).append(stored)
        _names_by_ending[checkpoint] = index
    return [
        stored
        for stored in _names_by_ending[checkpoint].get(_ending(name), ())
        if stored.endswith(f"/{name}")
    ]


def _ending(name: str) -> str:
    return "/".join(name.rsplit("/", 2)[-2:])
