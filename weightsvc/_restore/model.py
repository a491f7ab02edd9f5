"""A model as `restore` and `save` see it, whichever library built it."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import suggest
from weightsvc._checkpoint.boxes import Box, Shape


@dataclass(eq=False, slots=True)
class LiveVariable:
    # One for each path that reaches the variable: layers can be shared, and weights tied.
    names: list[str]
    shape: Shape
    dtype: str
    # The live variable that holds each box: one for all of it, unless it is sharded.
    shards: dict[Box, Any]
    # The Keras layer or PyTorch module that has it under each of its names.
    owners: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def first_shard(self) -> Any:
        return next(iter(self.shards.values()))

    def position(self, name: str) -> tuple[str, int] | None:
        """Return the leaf that stands for `name` in files that number a layer's weights, and their count."""
        # Only the layer knows the order in which it writes: a quantized Dense has one of its own.
        written: dict[str, Any] = {}
        if hasattr(self.owners.get(name), "save_own_variables"):
            self.owners[name].save_own_variables(written)
        weight = self.first_shard
        return next(((leaf, len(written)) for leaf, value in written.items() if value is weight), None)


@dataclass(frozen=True)
class LiveModel:
    # How error messages call it.
    label: str
    variables: Sequence[LiveVariable]
    # The scopes of layers that would make variables if they were ever called.
    unbuilt: Sequence[str] = ()
    # Every Keras layer within it, with its scope.
    layers: Sequence[tuple[str, Any]] = ()
    # All else that a tf.Module holds, with its path.
    objects: Sequence[tuple[str, Any]] = field(default=(), kw_only=True)
    # For a Dense layer, the channels of the feature map that was flattened to feed it, if one was.
    flattened_channels: Callable[[Any], int | None] = lambda layer: None


def derives_from(layer: object, *class_names: str) -> bool:
    """By name, which Keras 3 and tf-keras share."""
    kind: type = type(layer)
    return not _class_names(kind).isdisjoint(class_names)


@functools.lru_cache(256)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def require_match(glob: object, argument: str, model: LiveModel) -> None:
    """A misspelt glob would leave a square kernel transposed, or rows unmoved, without a word."""
    names = [name for variable in model.variables for name in variable.names]
    if not isinstance(glob, str) or not any(fnmatch.fnmatchcase(name, glob) for name in names):
        hint = suggest(str(glob), names)
        raise MismatchError(f"The key {glob!r} of `{argument}` matches no variable of {model.label}.{hint}")
