"""Describing the variables of Keras 3 and of TensorFlow as LiveVariables: shards joined, and names unique.

This serves every back end of Keras, so TensorFlow is imported only for variables of its own.
"""

import functools
import importlib
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import keras

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.names import abridge, name_fault
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.remote import RemoteArray
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import is_tf_variable, is_variable, shards_in
from weightsvc._frameworks.values import value_of
from weightsvc._restore.framework import NoValuesError
from weightsvc._restore.model import LiveModel, LiveVariable

if TYPE_CHECKING:
    from weightsvc._frameworks.keras.global_arrays import GlobalLeaf


class NamedVariable(NamedTuple):
    """A variable or a shard, as a walk over a model meets it."""

    name: str
    variable: Any
    # The layer that has it under that name, if any.
    owner: Any = None


def join_shards(found: Iterable[NamedVariable], label: str) -> list[LiveVariable]:
    """Return one LiveVariable for each variable, with all its shards and all the names that only it has."""
    variables: dict[Hashable, LiveVariable] = {}
    for name, variable, owner in found:
        for shard in shards_in(variable):
            shard_shape = _known_shape(shard.shape)
            if shard_shape is None:
                raise MismatchError(
                    f"{name!r} in {label} has the shape {shard.shape}, which is not fully known."
                )
            identity, shape, box = _place_of(shard, name, shard_shape)
            if identity not in variables:
                variables[identity] = LiveVariable([], shape, live_dtype(shard), {}, {})
            joined = variables[identity]
            if joined.shards.setdefault(box, shard) is not shard:
                raise _clash_of([name], label)
            joined.owners[name] = owner
    claims = Counter(name for variable in variables.values() for name in variable.owners)
    for variable in variables.values():
        variable.names = [name for name in variable.owners if claims[name] == 1]
    if clashes := [next(iter(variable.owners)) for variable in variables.values() if not variable.names]:
        raise _clash_of(list(dict.fromkeys(clashes)), label)
    return list(variables.values())


def is_collection(what: object) -> bool:
    """Tell whether it is a list, a mapping or a single variable, and so no model."""
    return isinstance(what, Mapping | list | tuple) or is_variable(what)


def walk_collection(what: Any) -> LiveModel:
    """Name variables by their keys in a mapping, and otherwise by their own names."""
    label = "the variables given"
    return LiveModel(label, join_shards(_variables_in(what), label))


def own_name(variable: Any) -> str:
    """Return the name that a variable was made with. A shard goes by that of its whole."""
    if not is_tf_variable(variable):
        return str(getattr(variable, "path", ""))
    shard = shards_in(variable)[0]
    if info := _tensorflow("private").slice_info_of(shard):
        return str(info.full_name)
    container = _tensorflow("private").container_of(shard)
    if container is None:
        return str(shard.name).removesuffix(":0")
    # A strategy names the shards after the variable, and leaves their container its default name.
    part = re.fullmatch(r"(.*)/part_\d+(:0)?", shard.name)
    return str(part[1] if part else container.name)


def saved_name(variable: Any) -> str:
    """Return the name that a TensorFlow checkpoint's object graph records for a variable."""
    return own_name(variable.value if isinstance(variable, keras.Variable) else variable)


def with_its_layer(name: str) -> str:
    """Return a weight's own name without the scopes around its layer, which depend on how that was built."""
    return "/".join(name.split("/")[-2:])


def aliases_in(model: LiveModel) -> dict[LiveVariable, tuple[str, ...]]:
    """Return each variable's own name as its alias, if that is unique. An initializer knows no other name."""
    own_names = {variable: own_name(variable.first_shard) for variable in model.variables}
    claims = Counter([*own_names.values(), *(variable.name for variable in model.variables)])
    return {
        variable: (name,)
        for variable, name in own_names.items()
        if claims[name] == 1 and not name_fault(name)
    }


def identity_of(weight: Any) -> int:
    """Return a number that is the same for the shards of one variable that a strategy has sharded."""
    container = _tensorflow("private").container_of(weight) if is_tf_variable(weight) else None
    return id(weight if container is None else container)


def live_dtype(variable: Any) -> str:
    """Return the dtype in which a variable really holds its values.

    That may not be what Keras says: JAX keeps a float64 in 32 bits unless x64 is enabled, and PyTorch widens
    a uint32.
    """
    if not isinstance(variable, keras.Variable):
        dtype = variable.true_dtype if hasattr(variable.__class__, "true_dtype") else variable.dtype
        return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    if keras.backend.backend() == "tensorflow" or not keras_private.has_value(variable):
        return str(variable.dtype)
    return str(keras.backend.standardize_dtype(variable.value.dtype))


def present_value(variable: Any) -> Array:
    """Return a variable's value, or raise a NoValuesError where Keras would make one up."""
    if isinstance(variable, keras.Variable) and not keras_private.has_value(variable):
        raise NoValuesError(
            "it has no value now. During `fit` on JAX, take the model from a callback's `self.model`"
        )
    if _is_on_tensorflow(variable):
        _tensorflow("workers").require_readable(variable)
    return value_of(variable)


def remote_of(variable: Any) -> RemoteArray | None:
    """Return what stands in for a variable's values if it lies on parameter servers, and otherwise None."""
    if not _is_on_tensorflow(variable):
        return None
    remote: RemoteArray | None = _tensorflow("parameter_servers").remote_array_of(variable)
    return remote


def global_leaf_of(variable: Any) -> "GlobalLeaf | None":
    """Return what reads and assigns this process's shards of a variable that JAX has on several processes."""
    if keras.backend.backend() != "jax":
        return None
    from weightsvc._frameworks.keras.global_arrays import GlobalLeaf, is_global

    return GlobalLeaf(variable) if is_global(variable) else None


def value_to_save(variable: Any) -> Array | RemoteArray | Variable:
    """Return the value of a variable or a tensor, without fetching what lies in other processes."""
    if leaf := global_leaf_of(variable):
        return leaf.as_stored()
    return remote_of(variable) or present_value(variable)


def _is_on_tensorflow(value: Any) -> bool:
    """Tell whether a value is a variable of TensorFlow, or one of Keras 3 on that back end."""
    return is_variable(value) and (is_tf_variable(value) or keras.backend.backend() == "tensorflow")


@functools.cache
def _tensorflow(module: str) -> Any:
    """Import one of our modules for TensorFlow once. An import statement is too slow for each variable."""
    return importlib.import_module(f"weightsvc._frameworks.tensorflow.{module}")


def _place_of(shard: Any, name: str, shape: Shape) -> tuple[Hashable, Shape, Box]:
    """Return what all the shards of one variable have in common, its whole shape, and this shard's box."""
    if is_tf_variable(shard):
        private = _tensorflow("private")
        if info := private.slice_info_of(shard):
            return name, info.full_shape, Box(info.offset, shape)
        if (container := private.container_of(shard)) is not None:
            return id(container), tuple(container.shape), Box(private.offset_in_container(shard), shape)
    return id(shard), shape, whole(shape)


def _known_shape(shape: Any) -> Shape | None:
    """Return a tuple or a tf.TensorShape as a tuple, or None if its rank or any size is unknown."""
    if not isinstance(shape, tuple):
        if shape.rank is None:
            return None
        shape = shape.as_list()
    return None if None in shape else tuple(shape)


def _variables_in(collection: Any) -> Iterator[NamedVariable]:
    has_keys = isinstance(collection, Mapping)
    if is_variable(collection):
        collection = [collection]
    items = collection.items() if has_keys else enumerate(collection)
    for key, variable in items:
        if not is_variable(variable):
            raise FormatError(
                f"Expected only variables, but {key!r} is of type {type(variable).__name__}. For a tree of "
                "arrays there is `restore_tree`."
            )
        if has_keys and not isinstance(key, str):
            raise FormatError(f"A variable name must be a string, not {type(key).__name__} {key!r}.")
        yield NamedVariable(str(key) if has_keys else own_name(variable), variable)


def _clash_of(names: list[str], label: str) -> MismatchError:
    return MismatchError(
        f"In {label}, several variables are called {abridge(names)}. "
        "Give the layers or weights that lie side by side different names."
    )
