"""Describing live values, such as an optimizer's state_dict, as a nest that can be stored."""

import argparse
import io
import pathlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.libraries import is_instance
from weightsvc._base.limits import MAX_SCOPE_DEPTH
from weightsvc._base.names import join, name_fault
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.nests import Leaf, Special, mapping_like

# Subclasses, such as an enum's members, are not among these: they would come back as something else.
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, bytearray)


def take_apart(
    value: Any, name: str, foreign: Callable[[Any, str], Any] | None = None
) -> tuple[Any, dict[str, Any]]:
    """Return a value as a nest, and the arrays and tensors for which its leaves stand, by their names.

    Those names start with `name`. An object that is no plain data is an error, unless `foreign` is given.
    That is called with the object and its name, and returns what takes its place.
    """
    arrays: dict[str, Any] = {}

    def describe(node: Any, name: str, depth: int) -> Any:
        check_depth(depth)
        if type(node) in _PLAIN_TYPES:
            return node
        if is_array(node) or isinstance(node, np.generic):
            if name in arrays:
                raise FormatError(f"Cannot save {name!r}: two paths of keys give that name.")
            arrays[name] = node
            return leaf_for(node, name)
        if special := special_for(node):
            return Special(special.kind, describe(special.value, name, depth + 1))
        if isinstance(node, Mapping):
            items = {}
            for position, (key, item) in enumerate(node.items()):
                items[plain_key(key, name)] = describe(item, join(name, step_for(key, position)), depth + 1)
            return mapping_like(node, items)
        for kind in (list, tuple, set, frozenset, deque):
            if isinstance(node, kind):
                members = [describe(item, join(name, str(n)), depth + 1) for n, item in enumerate(node)]
                return deque(members, node.maxlen) if isinstance(node, deque) else kind(members)
        if foreign:
            return foreign(node, name)
        raise FormatError(
            f"Cannot save {name!r}: it is a {type(node).__name__}, which only its own code could rebuild. "
            "Turn it into arrays, numbers, text, lists and dicts."
        )

    return describe(value, name, 0), arrays


def check_depth(depth: int) -> None:
    if depth > MAX_SCOPE_DEPTH:
        raise LimitError(f"The mapping nests its values beyond the limit of {MAX_SCOPE_DEPTH} levels.")


def is_array(value: object) -> bool:
    """Tell whether a value is any library's array, tensor or variable. NumPy's scalars count as numbers."""
    return isinstance(value, Variable) or (
        hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, np.generic | type)
    )


def leaf_for(array: Any, name: str) -> Leaf:
    """Return the Leaf for an array, a tensor or one of NumPy's scalars."""
    if is_instance(array, "torch", "Tensor"):
        kind = "parameter" if is_instance(array, "torch.nn", "Parameter") else "tensor"
        return Leaf(name, kind, array.requires_grad)
    return Leaf(name, "scalar" if isinstance(array, np.generic) else "array")


def plain_key(key: Any, scope: str) -> Any:
    """Return a mapping's key as plain data, or raise if it is none."""
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return tuple(plain_key(part, scope) for part in key)
    if not isinstance(key, _PLAIN_TYPES):
        raise FormatError(f"Cannot save {scope!r}: one of its keys is a {type(key).__name__}.")
    return key


def step_for(key: Any, position: int) -> str:
    """Return what a key adds to the names of the variables under it: its position, if no name can hold it."""
    if isinstance(key, str | int | float | np.number) and not name_fault(str(key)):
        return str(key)
    return str(position)


def special_for(value: Any) -> Special | None:
    """Return the Special that stands for a value, if it is of such a kind."""
    if is_instance(value, "torch", "dtype"):
        return Special("torch.dtype", str(value).removeprefix("torch."))
    if is_instance(value, "torch", "device"):
        return Special("torch.device", str(value))
    if is_instance(value, "torch", "Size"):
        return Special("torch.Size", tuple(value))
    if isinstance(value, np.dtype) and value.isbuiltin == 1:
        return Special("numpy.dtype", value.str)
    if isinstance(value, pathlib.PurePath):
        return Special("path", str(value))
    if isinstance(value, argparse.Namespace):
        return Special("namespace", vars(value))
    if type(value) is io.BytesIO and not value.closed:
        return Special("io.BytesIO", (value.getvalue(), value.tell()))
    return None
