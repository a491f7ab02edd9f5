"""Loading through load_state_dict, for a module that has code of its own for that.

Such code renames keys, converts old values, shapes lazy parameters or rebuilds caches. It cannot be imitated.
"""

import copy
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.nests import to_tensor
from weightsvc._frameworks.torch import private as torch_private
from weightsvc._frameworks.torch.modules import COUNTER, LiveModule, accepts, left_on_meta, state_of
from weightsvc._frameworks.torch.tensors import dtype_of, is_distributed
from weightsvc._frameworks.torch.undoing import ModuleSnapshot, data_of
from weightsvc._restore.framework import Assignments

# Smaller arrays are copied, since a module may keep a tensor and resize it, which an array's memory forbids.
_MIN_SHARED_BYTES = 1024 * 1024


class Trial(NamedTuple):
    """What a module's own loading did with a state_dict."""

    # The keys that it did not take.
    unexpected: set[str]
    # The dtype of each tensor that the loading wrote to, by the tensor's key in the state_dict.
    written: dict[str, str]
    # As in LiveModule.
    on_meta: list[str]


def try_loading(root: Any, model: LiveModule, state: Mapping[str, Any]) -> Trial:
    """Load a state_dict, note what that did, and put the module back. Raise what the module raises."""
    snapshot = ModuleSnapshot(root)
    try:
        # The real load will give the same warnings.
        with warnings.catch_warnings(action="ignore"):
            _, unexpected = _load(root, model, state, snapshot)
        tensors = {key: value for key, value in state_of(root).items() if isinstance(value, torch.Tensor)}
        held = {id(tensor) for tensor in _tensors_of(root)}
        written = {
            key: dtype_of(tensor)
            for key, tensor in tensors.items()
            if snapshot.was_written(tensor) and (id(tensor) in held or key in state)
        }
        return Trial(set(unexpected), written, left_on_meta(root, tensors))
    finally:
        snapshot.put_back()


def load(root: Any, model: LiveModule, values: Assignments, *, may_adopt: bool) -> None:
    """Give the values to the module's load_state_dict. If that fails, put the module back and raise."""
    variables = {id(variable.first_shard): variable for variable in model.variables}
    state, adopted = {}, set()
    for shard, array in values:
        may_share = may_adopt and array.nbytes >= _MIN_SHARED_BYTES and id(array) not in adopted
        adopted.add(id(array))
        tensor = _tensor_like(shard, array, may_share)
        state.update({model.full_keys[name]: tensor for name in variables[id(shard)].names})
    is_whole = all(key in state or key.endswith(COUNTER) for key in model.full_keys.values())

    try:
        with ModuleSnapshot(root) as snapshot:
            missing, unexpected = _load(root, model, state, snapshot)
            missing = [key for key in missing if not key.endswith((COUNTER, torch_private.EXTRA_STATE))]
            if unexpected:
                raise MismatchError(f"it does not take {abridge(unexpected)}")
            if missing and is_whole and model.is_strict:
                raise MismatchError(f"it misses {abridge(missing)}")
    except Exception as error:
        raise MismatchError(
            f"Cannot restore {model.label}. {describe_failure(error)} Nothing was changed."
        ) from error


def describe_failure(error: Exception) -> str:
    """Return a sentence about what a module's own loading raised."""
    cause = str(error) if isinstance(error, MismatchError) else f"{type(error).__name__}: {error}"
    return f"Its own load_state_dict refuses the source: {' '.join(cause.split()).rstrip('.')}."


def _tensor_like(shard: Any, array: Array, may_share: bool) -> Any:
    tensor = to_tensor(array) if may_share else to_tensor(array).clone()
    if not is_distributed(shard):
        return tensor
    mesh, placements = shard.device_mesh, shard.placements
    return type(shard.data).from_local(tensor, mesh, placements, shape=shard.shape, stride=shard.stride())


def _load(
    root: Any, model: LiveModule, tensors: Mapping[str, Any], snapshot: ModuleSnapshot
) -> tuple[list[str], list[str]]:
    """Call load_state_dict, and return the keys that it misses and those that it does not expect."""
    # Hooks change what they are given, and a plan's values must outlast a trial.
    state: Any = OrderedDict({**tensors, **copy.deepcopy(model.plain_to_load)})
    torch_private.set_metadata(state, copy.deepcopy(model.metadata))
    is_inference = any(data_of(tensor).is_inference() for tensor in _tensors_of(root))
    # Copying to a tensor on the meta device does nothing.
    snapshot.leave_meta(_tensors_of(root))
    options = {"strict": False} if accepts(root.load_state_dict, "strict") else {}
    with _noting_keys(root) as keys, torch.inference_mode(is_inference or torch.is_inference_mode_enabled()):
        root.load_state_dict(state, **options)
    snapshot.return_to_meta()
    return keys


@contextmanager
def _noting_keys(root: Any) -> Iterator[tuple[list[str], list[str]]]:
    """Yield lists that get the missing and the unexpected keys, which an override may not return."""
    missing: list[str] = []
    unexpected: list[str] = []

    def note(module: Any, keys: Any) -> None:
        missing[:], unexpected[:] = keys

    with torch.nn.Module.register_load_state_dict_post_hook(root, note):
        yield missing, unexpected


def _tensors_of(root: Any) -> list[Any]:
    return list(
        {id(tensor): tensor for tensor in itertools.chain(root.parameters(), root.buffers())}.values()
    )
