"""Taking a nest apart for `save`: what becomes a variable under which name, and what stays plain data."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.libraries import is_instance
from weightsvc._base.limits import MAX_RANK
from weightsvc._base.names import check_name, join
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.memory import as_array, as_numbers
from weightsvc._checkpoint.nests import Foreign, Leaf, mapping_like, replace_leaves
from weightsvc._frameworks.nests.objects import accessors_of, advice_on, class_of
from weightsvc._frameworks.plain_values import (
    check_depth,
    is_array,
    leaf_for,
    plain_key,
    special_for,
    step_for,
    take_apart,
)
from weightsvc._frameworks.table import framework_of
from weightsvc._restore.framework import Framework

# The kind of a Leaf that stands for a whole model, until the model's own nest takes its place.
MODEL = "model"
# The name of a generator's state that is saved alone, as it is for a lone tensor in PyTorch's files.
_BARE_TENSOR = "tensor"
_SCALARS = (bool, int, float, complex, str, bytes, type(None))


class Member(NamedTuple):
    """An array or a model in a nest."""

    value: Any
    # The path of keys that leads to it. Unlike a tensor's name, that keeps the dots of a state_dict.
    key: str
    # The framework of a model.
    framework: Framework | None = None
    # The further names of a tied weight.
    aliases: tuple[str, ...] = ()


def framework_of_model(value: object) -> Framework | None:
    """Return the framework of a member of a nest that is a model, and so no array, container or scalar."""
    if isinstance(value, (*_SCALARS, np.generic, list, tuple, dict)) or is_array(value):
        return None
    framework = framework_of(value)
    if isinstance(value, Mapping) and not is_instance(value, "torch.nn", "Module"):
        return None
    return framework


class NestWalk:
    """One walk through a nest, which reads no array.

    A key that no name can hold, such as a URL, is refused outside the state of objects, unless `any_keys`.
    """

    def __init__(self, root: Any, *, any_keys: bool = False) -> None:
        self._any_keys = any_keys
        self.members: dict[str, Member] = {}
        # By their names, the classes of optimizers and schedulers, and why other objects cannot be stored.
        self.classes: dict[str, str] = {}
        self.foreign: dict[str, str] = {}
        # Why each list that is kept as plain data is no array.
        self.irregular: list[FormatError] = []
        self.has_torch = False
        self._has_objects = False
        self._names: set[str] = set()
        self.nest = self._visit(root, "", 0, in_object=False)
        if self.has_torch or self._has_objects:
            self.nest = replace_leaves(self.nest, self._with_text_inline)

    def _with_text_inline(self, node: Any) -> Any:
        """Take text out of the variables. Only among plain arrays is it meant as a tensor of strings."""
        if isinstance(node, Leaf) and node.kind != MODEL:
            member = self.members.get(node.name)
            if member and (node.kind == "text" or isinstance(member.value, bytes)):
                return self.members.pop(node.name).value
        return node

    def _visit(self, value: Any, key: str, depth: int, *, in_object: bool) -> Any:
        """Return what stands for a value in the stored nest."""
        check_depth(depth)
        if value is None:
            return None
        if is_array(value) or isinstance(value, np.generic):
            return self._add_array(value, key or _BARE_TENSOR)
        if framework := framework_of_model(value):
            self.has_torch |= is_instance(value, "torch.nn", "Module")
            self._add(key, Member(value, key, framework))
            return Leaf(key, MODEL)
        if not isinstance(value, _SCALARS) and (accessors := accessors_of(value)):
            self._has_objects = True
            if class_name := class_of(value):
                self.classes[key] = class_name
            return self._visit(accessors.get(), key, depth + 1, in_object=True)
        if special_for(value) or isinstance(value, set | frozenset | deque):
            return self._inline(value, key, in_object)
        if isinstance(value, Mapping):
            return self._visit_mapping(value, key, depth, in_object)
        if not is_subtree(value):
            return self._add_plain(value, key, in_object)
        if hasattr(value, "_fields"):
            return self._visit_mapping(value._asdict(), key, depth, in_object)
        items = [
            self._visit(item, join(key, str(position)), depth + 1, in_object=in_object)
            for position, item in enumerate(value)
        ]
        return items if isinstance(value, list) else tuple(items)

    def _visit_mapping(self, mapping: Mapping[Any, Any], scope: str, depth: int, in_object: bool) -> Any:
        first_keys = _tied_in(mapping)
        items: dict[Any, Any] = {}
        for position, (key, value) in enumerate(mapping.items()):
            must_be_name = isinstance(key, str) and not (in_object or self._any_keys)
            step = check_name(key) if must_be_name else step_for(key, position)
            path = join(scope, step)
            if key in first_keys:
                items[key] = items[first_keys[key]]
                self._add_alias(items[key].name, with_slashes(path))
            elif step.endswith("_extra_state") and not is_array(value):
                items[key] = self._inline(value, with_slashes(path), in_object)
            else:
                items[plain_key(key, scope)] = self._visit(value, path, depth + 1, in_object=in_object)
        return mapping_like(mapping, items)

    def _add_plain(self, value: Any, name: str, in_object: bool) -> Any:
        """Add a number, a text, lists of those or anything else that NumPy takes, if an array can hold it."""
        if in_object and isinstance(value, list | tuple) and not value:
            return self._inline(value, name, in_object)
        try:
            array = as_array(name, value)
        except FormatError as error:
            self.irregular.append(error)
            return self._inline(value, name, in_object)
        if not isinstance(value, (*_SCALARS, list, tuple)):
            return self._add_array(array, name)
        items = np.asarray(value, object).reshape(-1)
        types = {type(item.item() if isinstance(item, np.generic) else item) for item in items}
        is_text = bool(types) and all(issubclass(each, str) for each in types)
        if isinstance(value, tuple) and array.ndim == 1 and not is_text:
            kind = "tuple"
        else:
            kind = "text" if is_text else "python"
        self._add(name, Member(value, name))
        leaf = Leaf(name, kind)
        if len(types) > 1 or (kind != "tuple" and _has_tuple(value, array.ndim)):
            # The array cannot tell the types within it, so the nest has the values too.
            return _as_python(value)
        return leaf

    def _inline(self, value: Any, name: str, in_object: bool) -> Any:
        def foreign(found: Any, name: str) -> Foreign:
            # An object that is built anew has its functions already.
            if not (in_object and callable(found)):
                why = f"it is a {type(found).__name__}, which only its own code could rebuild."
                self.foreign[name] = (why + advice_on(found)).removesuffix(".")
            return Foreign(type(found).__name__)

        nest, arrays = take_apart(value, name, foreign)
        for array_name, array in arrays.items():
            self._add(array_name, Member(array, array_name))
        return nest

    def _add_array(self, array: Any, key: str) -> Leaf:
        name = key
        if is_instance(array, "torch", "Tensor"):
            self.has_torch, name = True, with_slashes(key)
        self._add(name, Member(array, key))
        return leaf_for(array, name)

    def _add(self, name: str, member: Member) -> None:
        self._claim(name)
        self.members[name] = member

    def _add_alias(self, name: str, alias: str) -> None:
        self._claim(alias)
        self.members[name] = self.members[name]._replace(aliases=(*self.members[name].aliases, alias))

    def _claim(self, name: str) -> None:
        if name in self._names:
            raise name_clash(name)
        self._names.add(name)


def name_clash(name: str) -> FormatError:
    return FormatError(f"Cannot save {name!r}: two paths of keys give that name.")


def _tied_in(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Map each key of a module's state_dict that repeats a tied weight to the first key of that weight."""
    tensors = {
        key: value
        for key, value in mapping.items()
        if isinstance(key, str) and is_instance(value, "torch", "Tensor")
    }
    is_state_dict = hasattr(mapping, "_metadata") or any("." in key for key in tensors)
    framework = framework_of(tensors) if is_state_dict and tensors else None
    if framework is None:
        return {}
    keys = {with_slashes(key): key for key in tensors}
    variables = framework.walk(tensors).variables
    return {
        keys[name]: keys[variable.name]
        for variable in variables
        for name in variable.names[1:]
        if name in keys and variable.name in keys
    }


def _has_tuple(value: Any, levels: int) -> bool:
    if isinstance(value, tuple):
        return True
    return levels > 1 and any(_has_tuple(item, levels - 1) for item in value)


def _as_python(value: Any) -> Any:
    """Return lists and tuples of numbers with Python's own numbers in place of NumPy's."""
    if isinstance(value, list | tuple):
        items: Iterable[Any] = map(_as_python, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return value.item() if isinstance(value, np.generic) else value


def is_subtree(value: object, depth: int = 0) -> bool:
    """Tell whether a value is a mapping, or a list or tuple of arrays, mappings or objects with state.

    A list of numbers is one array, unless no dtype holds all of them.
    """
    if isinstance(value, Mapping):
        return True
    if not isinstance(value, list | tuple):
        return False
    if not value:
        # An empty list is an array of no numbers. An empty tuple, such as optax's EmptyState, holds nothing.
        return isinstance(value, tuple) and depth == 0
    if depth > MAX_RANK:
        return True
    for item in value:
        if isinstance(item, _SCALARS):
            continue
        if is_array(item) or is_subtree(item, depth + 1) or accessors_of(item) or framework_of_model(item):
            return True
    return depth == 0 and _would_round_an_integer(value)


def _would_round_an_integer(values: Sequence[Any]) -> bool:
    """Tell whether lists of numbers become an array of floats that cannot hold one of their integers."""
    array = as_numbers(values)
    if array is None or array.dtype.kind not in "fc":
        return False
    # Only integers from this size on can be rounded, so most lists need no look at each number.
    if not (np.abs(array.real.astype(np.float64)) >= 2**53).any():
        return False
    pairs = zip(np.asarray(values, object).flat, array.real.flat, strict=True)
    return any(isinstance(given, int | np.integer) and int(given) != int(held) for given, held in pairs)
