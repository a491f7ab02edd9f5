"""Recognising the containers and the small values of a pickle, such as an OrderedDict, a path or a dtype."""

import posixpath
import re
from collections import Counter, OrderedDict, deque
from typing import Any, NamedTuple

from weightsvc._checkpoint.nests import Foreign, Special
from weightsvc._formats.pytorch.arrays import parse_bytes, parse_dtype, parse_scalar
from weightsvc._formats.pytorch.pickles import Global, PickledObject, Work, name_of

_TORCH_DTYPE = re.compile(r"torch\.(bool|(b?float|q?u?int|complex)[0-9][0-9a-z_]*)")
_PATH_CLASS = re.compile(r"pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path")
# These are dicts even while they are empty. The last is Lightning's, whose module has moved.
_DICT_CLASS = re.compile(r"collections\.defaultdict|.*\.AttributeDict")


class Container(NamedTuple):
    # The standard type that the container is, or is derived from.
    kind: Any
    # The members of a sequence or a set have their positions as keys.
    pairs: list[tuple[Any, Any]]
    # The longest that a deque may get.
    max_length: int | None = None


def parse_container(node: Any, work: Work) -> Container | None:
    """Return a dict, list, tuple, set or deque with its members, or None if the node is something else."""
    if isinstance(node, tuple):
        work.count(len(node))
        return Container(tuple, list(enumerate(node)))
    if not isinstance(node, PickledObject):
        return None
    pairs, items = work.pairs_of(node), list(enumerate(work.items_of(node)))
    if node.built_in:
        return Container(node.built_in, pairs if node.built_in is dict else items)
    match _class_of(node), node.arguments:
        case "collections.OrderedDict", _:
            return Container(OrderedDict, pairs)
        case "collections.Counter", (counts,):
            return Container(Counter, work.pairs_of(counts))
        case "collections.deque", (_, int(max_length)) if len(items) <= max_length < 2**31:
            return Container(deque, items, max_length)
        case "collections.deque", ():
            return Container(deque, items)
        case "set" | "frozenset" as name, (listed,):
            return Container(set if name == "set" else frozenset, list(enumerate(work.items_of(listed))))
    # Pickle gives pairs only to a kind of dict, and items only to a kind of list.
    if pairs or _DICT_CLASS.fullmatch(_class_of(node)):
        return Container(dict, pairs)
    return Container(list, items) if items else None


def parse_value(node: PickledObject | Global, work: Work) -> Any:
    """Return what stands in a nest for an object that is no container and no tensor. That may be Foreign."""
    if isinstance(node, Global):
        if _TORCH_DTYPE.fullmatch(node.name):
            return Special("torch.dtype", node.name.removeprefix("torch."))
        return Foreign(node.name)
    for parse in (parse_bytes, parse_scalar):
        if (value := parse(node, work)) is not None:
            return value
    if (dtype := parse_dtype(node)) is not None and dtype.kind != "V":
        return Special("numpy.dtype", dtype.str)
    match _class_of(node), node.arguments:
        case "complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "bytearray", ():
            return bytearray()
        case "bytearray", (data, *_) if (raw := parse_bytes(data, work)) is not None:
            return bytearray(raw)
        case "torch.device", (str(kind),):
            return Special("torch.device", kind[:100])
        case "torch.device", (str(kind), int(index)) if 0 <= index < 2**31:
            return Special("torch.device", f"{kind:.100}:{index}")
        case "torch.torch_version.TorchVersion", (str(version),):
            return version
        case "torch.Size", (tuple(sizes),) if _are_all(int, sizes, work):
            return Special("torch.Size", sizes)
        case name, tuple(parts) if _PATH_CLASS.fullmatch(name) and _are_all(str, parts, work):
            work.count_bytes(sum(map(len, parts)))
            return Special("path", posixpath.join("", *parts))
    return Foreign(name_of(node.factory) or "an object")


def _are_all(kind: type, values: tuple[Any, ...], work: Work) -> bool:
    work.count(len(values))
    return all(isinstance(value, kind) for value in values)


def _class_of(node: PickledObject) -> str:
    """Return the name of an object's class. A built-in class has no module."""
    return name_of(node.factory).removeprefix("__builtin__.").removeprefix("builtins.")
