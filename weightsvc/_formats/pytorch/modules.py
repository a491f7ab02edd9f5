"""Finding what `state_dict()` would return, in a module that was pickled whole or saved as TorchScript.

A pickled module keeps its parameters, buffers and submodules in three dicts. TorchScript pickles them among
all other attributes, and lists which is which at the head of each class, in a folder of source text. That
text is only searched.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_SCOPE_DEPTH
from weightsvc._formats.headers import decode, read_whole
from weightsvc._formats.pytorch.pickles import PickledObject, Work, name_of
from weightsvc._formats.pytorch.values import parse_container
from weightsvc._io.files import File

# Old releases wrote no list of buffers.
_SCRIPT_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]$(?:\n  __buffers__ = \[(.*)\]$)?", re.MULTILINE
)
_QUOTED = re.compile(r'"([^"]*)"')
# The classes that C++ defines, such as the packed weights of a quantised layer.
_NATIVE_CLASSES = ("torch.ScriptObject", "torch._C.ScriptObject", "__torch__.torch.classes.")


class _Members(NamedTuple):
    """The weights and the submodules that are direct attributes of one module, by their names."""

    weights: dict[str, Any]
    submodules: dict[str, Any]


class Modules:
    """The modules of one pickle. `code` has TorchScript's source files, by their paths within its folder."""

    def __init__(self, code: Mapping[str, File], work: Work) -> None:
        self._code = dict(code)
        self._work = work
        # The names of the parameters and buffers of each class of TorchScript that is a module.
        self._declared: dict[str, list[str]] = {}

    def is_module(self, node: Any) -> bool:
        return self._members_of(node) is not None

    def state_dict(self, module: PickledObject) -> Iterator[tuple[str, Any]]:
        """Yield each key with its pickled value, in PyTorch's order. A shared module has keys at each place.

        A submodule that has pickled itself in a way of its own is yielded whole.
        """
        waiting = [("", 0, module)]
        while waiting:
            prefix, depth, node = waiting.pop()
            members = self._members_of(node)
            if members is None:
                yield prefix.removesuffix("."), node
                continue
            if depth > MAX_SCOPE_DEPTH:
                raise LimitError(f"{self._work.label} nests modules beyond {MAX_SCOPE_DEPTH} levels.")
            names = [*members.weights, *members.submodules]
            self._work.count_bytes(sum(len(prefix) + len(name) for name in names))
            for name, weight in members.weights.items():
                yield prefix + name, weight
            for name, submodule in reversed(members.submodules.items()):
                waiting.append((f"{prefix}{name}.", depth + 1, submodule))

    def _members_of(self, node: Any) -> _Members | None:
        if not isinstance(node, PickledObject):
            return None
        attributes = self._work.attributes_of(node)
        match node.arguments:
            # A module of torch.fx passes its attributes to the function that rebuilds it.
            case (body, *_) if name_of(node.factory).startswith("torch.fx."):
                attributes = self._work.fields_of(body)
        if "_parameters" in attributes and "_modules" in attributes:
            members = self._of_python(attributes)
        elif attributes and (declared := self._declared_by(node)) is not None:
            self._work.count(len(declared))
            members = _Members(
                {name: attributes.get(name) for name in declared},
                {name: value for name, value in attributes.items() if self._declared_by(value) is not None},
            )
        else:
            return None
        native = {name: value for name, value in attributes.items() if _is_native(value)}
        return _Members(_without_none(members.weights | native), _without_none(members.submodules))

    def _of_python(self, attributes: Mapping[str, Any]) -> _Members:
        buffers = self._work.fields_of(attributes.get("_buffers"))
        if transient := parse_container(attributes.get("_non_persistent_buffers_set"), self._work):
            for _, name in transient.pairs:
                if isinstance(name, str):
                    buffers.pop(name, None)
        parameters = self._work.fields_of(attributes["_parameters"])
        return _Members(parameters | buffers, self._work.fields_of(attributes["_modules"]))

    def _declared_by(self, node: Any) -> list[str] | None:
        """Return the names of the parameters and buffers of a TorchScript module, or None if it is none."""
        class_name = name_of(node.factory) if isinstance(node, PickledObject) else ""
        package = class_name.rpartition(".")[0]
        # A file is taken out of the mapping, so that it is searched only once.
        if file := self._code.pop(f"{package.replace('.', '/')}.py", None):
            self._work.count_bytes(file.size)
            for name, parameters, buffers in _SCRIPT_CLASS.findall(decode(read_whole(file))):
                self._declared[f"{package}.{name}"] = _QUOTED.findall(parameters + buffers)
        return self._declared.get(class_name)


def _is_native(node: Any) -> bool:
    return isinstance(node, PickledObject) and name_of(node.factory).startswith(_NATIVE_CLASSES)


def _without_none(members: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value is not None}
