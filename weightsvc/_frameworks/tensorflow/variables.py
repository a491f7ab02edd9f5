"""From live variables under their names to a model's variables: shards joined, and names unique.

Keras uses this on every back end, so TensorFlow is imported only for variables of its own.
"""

import functools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.names import abridge, name_fault
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._frameworks.keras.kinds import is_tensorflows, is_variable, shards_in
from weightsvc._frameworks.keras.variables import dtype_in
from weightsvc._restore.model import LiveModel, LiveVariable


class Found(NamedTuple):
    name: str
    variable: Any
    owner: Any = None


@functools.cache
def _private() -> Any:
    """An import statement is too slow to be run for each variable."""
    from weightsvc._frameworks.tensorflow import private

    return private


def own_name(variable: Any) -> str:
    """Return the name that a variable was made with. A shard goes by that of its whole."""
    if not is_tensorflows(variable):
        return str(getattr(variable, "path", ""))
    shard = shards_in(variable)[0]
    info, container = _private().slice_info_of(shard), _private().container_of(shard)
    if info:
        return str(info.full_name)
    if container is None:
        return str(shard.name).removesuffix(":0")
    # A strategy names the shards after the variable, and leaves their container its default name.
    part = re.fullmatch(r"(.*)/part_\d+(:0)?", shard.name)
    return str(part[1] if part else container.name)


def saved_name(variable: Any) -> str:
    """Return the name that an object graph records."""
    return own_name(variable.value if isinstance(variable, keras.Variable) else variable)


def _place_of(shard: Any, name: str, shape: Shape) -> tuple[Hashable, Shape, Box]:
    """Return what all the shards of one variable have in common, its shape, and this shard's box."""
    if not is_tensorflows(shard):
        return id(shard), shape, whole(shape)
    private = _private()
    if info := private.slice_info_of(shard):
        return name, info.full_shape, Box(info.offset, shape)
    if (container := private.container_of(shard)) is not None:
        return id(container), tuple(container.shape), Box(private.offset_in_container(shard), shape)
    return id(shard), shape, whole(shape)


def join_shards(found: Iterable[Found], label: str) -> list[LiveVariable]:
    variables: dict[Hashable, LiveVariable] = {}
    for name, variable, owner in found:
        for shard in shards_in(variable):
            if (shape := _known_shape(shard.shape)) is None:
                raise MismatchError(
                    f"{name!r} in {label} has the shape {shard.shape}, which is not fully known."
                )
            identity, shape, box = _place_of(shard, name, shape)
            if (joined := variables.get(identity)) is None:
                joined = variables[identity] = LiveVariable([], shape, live_dtype(shard), {}, {})
            if joined.shards.setdefault(box, shard) is not shard:
                raise _clash([name], label)
            joined.owners[name] = owner
    claims = Counter(name for variable in variables.values() for name in variable.owners)
    for variable in variables.values():
        variable.names = [name for name in variable.owners if claims[name] == 1]
    if clashes := [next(iter(variable.owners)) for variable in variables.values() if not variable.names]:
        raise _clash(list(dict.fromkeys(clashes)), label)
    return list(variables.values())


def live_dtype(shard: Any) -> str:
    if isinstance(shard, keras.Variable):
        return dtype_in(shard)
    dtype = getattr(shard, "true_dtype", shard.dtype)
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _known_shape(shape: Any) -> Shape | None:
    if not isinstance(shape, tuple) and shape.rank is None:
        return None
    sizes = tuple(shape if isinstance(shape, tuple) else shape.as_list())
    return None if None in sizes else sizes


def is_collection(what: object) -> bool:
    return isinstance(what, Mapping | list | tuple) or is_variable(what)


def in_collection(what: Any) -> Iterator[Found]:
    pairs = what.items() if isinstance(what, Mapping) else enumerate([what] if is_variable(what) else what)
    for key, variable in pairs:
        if not is_variable(variable):
            raise FormatError(
                f"Expected only variables, but {key!r} is of type {type(variable).__name__}. For a tree of "
                "arrays there is `restore_tree`."
            )
        if isinstance(what, Mapping) and not isinstance(key, str):
            raise FormatError(f"A variable name must be a string, not {type(key).__name__} {key!r}.")
        yield Found(str(key) if isinstance(what, Mapping) else own_name(variable), variable)


def aliases_in(model: LiveModel) -> dict[LiveVariable, tuple[str, ...]]:
    """The name that a variable was made with finds it too, since an initializer knows no other."""
    made_as = {variable: own_name(variable.first_shard) for variable in model.variables}
    claims = Counter([*made_as.values(), *(variable.name for variable in model.variables)])
    return {
        variable: (name,) if claims[name] == 1 and not name_fault(name) else ()
        for variable, name in made_as.items()
    }


def _clash(names: list[str], label: str) -> MismatchError:
    return MismatchError(
        f"In {label}, several variables are called {abridge(names)}. "
        "Give the layers or weights that lie side by side different names."
    )
