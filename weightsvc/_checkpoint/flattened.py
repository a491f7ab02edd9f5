"""Putting together again a nest that torch.distributed.checkpoint has flattened.

Flattening keeps each value with its path. It turns all keys into text, and drops empty mappings.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

# The way to a value in a nest: text for the key of a mapping, and a number for a position in a list.
Path = tuple[str | int, ...]

_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
# A list may have so many more gaps than members. A single far position must not be able to claim memory.
_MAX_SPARE_GAPS = 16


class _Branch(dict[str | int, Any]):
    """A container that was flattened: a list's members by their positions, or a mapping's by text."""


def unflattened(
    values: Iterable[tuple[Path, Any]], is_tensor: Callable[[Any], bool], clash: Callable[[Path], Exception]
) -> Any:
    """Return the nest that had these values, as far as their paths tell it.

    `clash` returns the error for a value that lies within another, or has the place of others.
    """
    root = _Branch()
    for path, value in values:
        branch = root
        for step in path[:-1]:
            branch = branch.setdefault(step, _Branch())
            if not isinstance(branch, _Branch):
                raise clash(path)
        if branch.setdefault(path[-1], value) is not value:
            raise clash(path)
    return _as_container(root, is_tensor)


def _as_container(node: Any, is_tensor: Callable[[Any], bool]) -> Any:
    if not isinstance(node, _Branch):
        return node
    members = {step: _as_container(value, is_tensor) for step, value in node.items()}
    positions = [step for step in members if isinstance(step, int)]
    if members and len(positions) == len(members) and max(positions) < 2 * len(positions) + _MAX_SPARE_GAPS:
        # Only an empty mapping leaves no trace.
        return [members.get(position, {}) for position in range(max(positions) + 1)]
    mapping: dict[str | int, Any] = {}
    for step, value in members.items():
        # A scheduler would pass over its milestone "30". But the tensors of a ParameterList have such keys.
        is_number = isinstance(step, str) and _NUMBER.fullmatch(step) and not is_tensor(value)
        mapping[int(step) if is_number else step] = value
    if isinstance(mapping.get("param_groups"), list) and isinstance(mapping.get("state", {}), dict):
        return _as_optimizer_state(mapping)
    return mapping


def _as_optimizer_state(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Return an optimizer's state with the very keys that its groups list, and also if it was empty."""
    groups = [group for group in mapping["param_groups"] if isinstance(group, dict)]
    lists = [group["params"] for group in groups if isinstance(group.get("params"), list)]
    if not lists:
        return mapping
    # Flattening has turned the keys of the state into text, whereas the groups still list the real ones.
    keys_by_text: dict[str, Any] = {}
    for keys in lists:
        for key in filter(_is_parameter_key, keys):
            keys_by_text[str(key)] = key
    state = {keys_by_text.get(str(key), key): value for key, value in mapping.pop("state", {}).items()}
    return {"state": state, **mapping}


def _is_parameter_key(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, int) and 0 <= key < 2**63)
