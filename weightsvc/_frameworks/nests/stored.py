"""The parts of a nest whose form the source decides: the state of an object, and plain values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightsvc._base.names import CLASSES_SCOPE, join, relative_to
from weightsvc._checkpoint.checkpoint import Variable, full_name_of, read_whole
from weightsvc._checkpoint.dtypes import STRING, dtype_name
from weightsvc._checkpoint.nests import (
    ABSENT,
    Foreign,
    Leaf,
    as_kind,
    leaves_of,
    mapping_like,
    rebuild,
    replace_leaves,
    variables_of,
)
from weightsvc._frameworks.nests.objects import is_optimizer_state
from weightsvc._frameworks.plain_values import is_array, leaf_for
from weightsvc._restore.scopes import Address

# The kinds of Leaf that stand for plain values.
PLAIN_KINDS = ("python", "tuple", "text")


@dataclass
class StoredPart:
    """A part of the source's nest whose plain values have been read, but not its tensors."""

    # The nest, in which a Leaf still stands for each tensor and array.
    nest: Any
    variables: dict[Leaf, Variable]
    # The classes of the foreign objects in it.
    foreign: list[str]

    def read(self, images: Mapping[Leaf, Any]) -> Any:
        """Read the tensors, and return the whole value.

        A leaf that has a DTensor of its shape in `images` is sharded so, and only this rank's slice is read.
        """
        nest = self.nest
        unread = {leaf: variable for leaf, variable in self.variables.items() if leaf.kind not in PLAIN_KINDS}
        sharded = [leaf for leaf in images if unread[leaf].shape == tuple(images[leaf].shape)]
        if sharded:
            from weightsvc._frameworks.torch.distributed import read_like

            tensors = read_like([(unread.pop(leaf), images[leaf]) for leaf in sharded])
            by_leaf = dict(zip(sharded, tensors, strict=True))
            nest = replace_leaves(
                nest, lambda node: by_leaf.get(node, node) if isinstance(node, Leaf) else node
            )
        return rebuild(nest, dict(zip(unread, read_whole(unread.values()), strict=True)))


def stored_part(nest: Any, address: Address, live: Any) -> StoredPart:
    """Read the plain values of a part of the source's nest. `live` is the value that it is to replace."""
    nest = _with_live_functions(nest, live)
    variables = variables_of(nest, address.checkpoint)
    plain = [leaf for leaf in variables if leaf.kind in PLAIN_KINDS]
    arrays = dict(zip(plain, read_whole(variables[leaf] for leaf in plain), strict=True))

    def with_value(node: Any) -> Any:
        if isinstance(node, Leaf) and node in arrays:
            return as_kind(arrays[node], node)
        return node

    foreign = [each.class_name for each in leaves_of(nest) if isinstance(each, Foreign)]
    return StoredPart(replace_leaves(nest, with_value), variables, foreign)


def _with_live_functions(nest: Any, live: Any) -> Any:
    """Return the nest with the live value's functions in the places where the source could not keep them."""
    if isinstance(nest, Foreign) and callable(live):
        return live
    if isinstance(nest, dict) and isinstance(live, Mapping):
        return mapping_like(nest, {key: _with_live_functions(nest[key], live.get(key)) for key in nest})
    if isinstance(nest, list) and isinstance(live, list) and len(nest) == len(live):
        return list(map(_with_live_functions, nest, live))
    return nest


def stored_class(address: Address) -> str | None:
    """Return the class of the optimizer or scheduler that was saved at an address, if the source tells it."""
    variable = address.checkpoint.get(join(join(CLASSES_SCOPE, address.name), "class"))
    if variable is None or variable.shape or dtype_name(variable.dtype) != STRING:
        return None
    return str(variable[...].item().decode(errors="replace"))


def nest_from_names(address: Address, live: Any, new_arrays: str) -> Any:
    """Return the nest that the names at an address suggest, for a source that stores none. It may be ABSENT.

    The types come from `live`, the value that is to be replaced. An array for which that has no place gets
    the kind `new_arrays`.
    """
    checkpoint, scope = address
    if scope in checkpoint:
        return _shaped_like(checkpoint[scope], live, new_arrays)
    tree: dict[str, Any] = {}
    for name, variable in checkpoint.items():
        if rest := relative_to(name, scope):
            *steps, last = rest.split("/")
            node = tree
            for step in steps:
                if not isinstance(node.get(step), dict):
                    node[step] = {}
                node = node[step]
            node.setdefault(last, variable)
    return _shaped_like(tree, live, new_arrays) if tree else ABSENT


def _shaped_like(found: Any, live: Any, new_arrays: str) -> Any:
    if isinstance(found, Variable):
        return _leaf_like(found, live, new_arrays)
    found = {int(key) if key.isdecimal() else key: value for key, value in found.items()}
    if is_optimizer_state(live):
        # A fresh optimizer has no state to go by. Its groups hold plain values, and its state tensors.
        groups = _shaped_like(found.get("param_groups", {}), live["param_groups"], "python")
        return {"state": _shaped_like(found.get("state", {}), None, "tensor"), "param_groups": groups}
    is_sequence = isinstance(live, list | tuple)
    present: Mapping[Any, Any] = {}
    if is_sequence:
        present = dict(enumerate(live))
    elif isinstance(live, Mapping):
        present = live
    items = {key: _shaped_like(value, present.get(key), new_arrays) for key, value in found.items()}
    # None and empty containers have no names.
    items |= {key: value for key, value in present.items() if key not in items and _holds_nothing(value)}
    if is_sequence and items.keys() == set(range(len(items))):
        values = [items[position] for position in range(len(items))]
        return values if isinstance(live, list) else tuple(values)
    return mapping_like(present, items)


def _holds_nothing(value: Any) -> bool:
    return all(leaf is None for leaf in leaves_of(value))


def _leaf_like(variable: Variable, live: Any, new_arrays: str) -> Leaf:
    name = full_name_of(variable)
    if is_array(live):
        return leaf_for(live, name)
    if dtype_name(variable.dtype) == STRING:
        return Leaf(name, "python" if isinstance(live, bytes) else "text")
    if live is None and (variable.shape or new_arrays == "tensor"):
        return Leaf(name, new_arrays)
    return Leaf(name, "tuple" if isinstance(live, tuple) and len(variable.shape) == 1 else "python")
