"""From live variables under their names to a model's variables: shards joined, and names unique."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import keras

from weightsvc._core.boxes import Box, whole
from weightsvc._core.errors import MismatchError
from weightsvc._core.names import abridge
from weightsvc._tf.model import ModelVariable
from weightsvc._tf.walkers.kinds import shards_in


class Found(NamedTuple):
    name: str
    variable: Any
    owner: Any = None


def own_name(variable: Any) -> str:
    """Return the name that a variable was made with. A shard goes by that of its whole."""
    if isinstance(variable, keras.Variable):
        return str(variable.path)
    info = getattr(shards_in(variable)[0], "_save_slice_info", None)
    return str(info.full_name if info else variable.name).removesuffix(":0")


def join_shards(found: Iterable[Found], label: str) -> list[ModelVariable]:
    variables: dict[Hashable, ModelVariable] = {}
    for name, variable, owner in found:
        for shard in shards_in(variable):
            info = getattr(shard, "_save_slice_info", None)
            shape = tuple(info.full_shape if info else shard.shape)
            if None in shape:
                raise MismatchError(f"{name!r} in {label} has the shape {shape}, which is not fully known.")
            box = Box(tuple(info.var_offset), tuple(info.var_shape)) if info else whole(shape)
            container = getattr(shard, "_sharded_container", None)
            identity = (
                id(container()) if container and container() is not None else name if info else id(shard)
            )
            dtype = getattr(shard, "true_dtype", shard.dtype)
            joined = variables.setdefault(
                identity, ModelVariable([], shape, getattr(dtype, "name", dtype), {}, {})
            )
            if joined.shards.setdefault(box, shard) is not shard:
                raise _clash([name], label)
            joined.owners[name] = owner
    claims = Counter(name for variable in variables.values() for name in variable.owners)
    for variable in variables.values():
        variable.names = [name for name in variable.owners if claims[name] == 1]
    if clashes := [next(iter(variable.owners)) for variable in variables.values() if not variable.names]:
        raise _clash(list(dict.fromkeys(clashes)), label)
    return list(variables.values())


def _clash(names: list[str], label: str) -> MismatchError:
    return MismatchError(
        f"In {label}, several variables are called {abridge(names)}. "
        "Give the layers or weights that lie side by side different names."
    )
