"""What PyTorch expects of an export: the keys of a state_dict, and the nest of a training checkpoint."""

from weightsvc._base.names import QUANTISED, relative_to
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    aliases_of,
    full_name_of,
    origin_of,
    scope_of,
    whole_of,
)
from weightsvc._checkpoint.nests import Leaf, leaves_of, nest_of
from weightsvc._formats.format import is_from, variables_to_write
from weightsvc._formats.pytorch.reader import ORIGIN

TENSOR_KINDS = ("tensor", "parameter")


def came_from_pytorch(checkpoint: Checkpoint) -> bool:
    """Tell whether it is all or a scope of a file or a module of PyTorch's, or a nest with its tensors."""
    origin = origin_of(whole_of(checkpoint))
    if origin is not None:
        return origin == ORIGIN
    leaves = leaves_of(nest_of(checkpoint))
    return any(isinstance(leaf, Leaf) and leaf.kind in TENSOR_KINDS for leaf in leaves)


def variables_by_torch_key(checkpoint: Checkpoint, origin: str) -> dict[str, Variable]:
    """Return the variables by their keys in a flat file of the format `origin`.

    Keys that had dots keep them, and a tied tensor comes under each of its keys, as `load_state_dict` needs.
    """
    if not came_from_pytorch(checkpoint):
        return _by_own_key(checkpoint, origin)
    return _as_in_state_dict(checkpoint) or _with_ties(checkpoint, _by_own_key(checkpoint, ORIGIN))


def _as_in_state_dict(checkpoint: Checkpoint) -> dict[str, Variable] | None:
    """Return the variables by the keys of the stored nest, if that is one dict with all of them in it."""
    nest, whole = nest_of(checkpoint), whole_of(checkpoint)
    if not isinstance(nest, dict):
        return None
    by_key = {
        key: whole[leaf.name]
        for key, leaf in nest.items()
        if isinstance(key, str) and isinstance(leaf, Leaf) and leaf.name in whole
    }
    return by_key if set(checkpoint.values()) <= set(by_key.values()) else None


def _by_own_key(checkpoint: Checkpoint, origin: str) -> dict[str, Variable]:
    if not scope_of(checkpoint):
        return variables_to_write(checkpoint, origin)
    by_key = {}
    for name, variable in checkpoint.items():
        if variable.key.replace(".", "/") == full_name_of(variable):
            # The end of the key is the name within the scope, spelled with the key's dots.
            by_key[variable.key[-len(name) :]] = variable
        else:
            by_key[name] = variable
    return by_key if len(by_key) == len(checkpoint) else dict(checkpoint)


def _with_ties(checkpoint: Checkpoint, by_key: dict[str, Variable]) -> dict[str, Variable]:
    """Add the further names of a module's tied tensors, which are stored as aliases."""
    whole = whole_of(checkpoint)
    if not is_from(whole, ORIGIN):
        return by_key
    ties = {}
    for variable in whole.values():
        for alias in aliases_of(variable):
            name = relative_to(alias, scope_of(checkpoint))
            if name and alias != QUANTISED and name.replace("/", ".") not in by_key:
                ties[name.replace("/", ".")] = variable
    return by_key | ties
