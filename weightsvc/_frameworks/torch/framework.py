"""The framework of torch.nn.Module, and of mappings of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.dtypes import VARIANT, Array
from weightsvc._checkpoint.reader import Entry
from weightsvc._formats.pytorch.reader import ORIGIN
from weightsvc._frameworks.torch.assigning import assign
from weightsvc._frameworks.torch.modules import LiveModule, state_of, walk_module
from weightsvc._frameworks.torch.tensors import is_distributed, value_of
from weightsvc._restore.framework import Assignments, Extras, Framework, OtherState, ProcessGroup
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import (
    Answer,
    Conventions,
    Excused,
    Match,
    Matcher,
    Search,
    Wanted,
    by_name,
    find_each,
)
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan

# Many published files lack this counter of a normalization, and load_state_dict does not miss it.
_COUNTER = "num_batches_tracked"


class _TorchConventions(Conventions):
    def matchers(self) -> Sequence[Matcher]:
        return [by_name, self._by_key_with_wrappers]

    def usual_spelling(self, name: str, source: Checkpoint) -> str:
        return with_slashes(name)

    def excused(self, missing: Sequence[LiveVariable], matched: Sequence[Match]) -> Excused:
        counters = [variable for variable in missing if variable.name.rpartition("/")[2] == _COUNTER]
        if not (counters and matched):
            return Excused()
        # A counter on the meta device has no value to keep.
        on_meta = [counter for counter in counters if counter.first_shard.is_meta]
        note = f"The source has no {_COUNTER} for {len(counters)} of the normalizations."
        return Excused(counters, on_meta, [note])

    def _by_key_with_wrappers(self, search: Search) -> Answer:
        """Match by the key that the model's own state_dict has, such as "module.head.bias"."""
        full_keys = cast(LiveModule, self.model).full_keys

        def find(wanted: Wanted) -> Variable | None:
            stored_name = wanted.address.name
            if not f"/{stored_name}".endswith(f"/{wanted.name}"):
                return None
            stored_key = stored_name.removesuffix(wanted.name) + full_keys[wanted.name]
            return search.find(wanted.address._replace(name=stored_key))

        return find_each(search, find)


class Torch(Framework):
    def claims(self, what: object) -> bool:
        if isinstance(what, Mapping):
            return bool(what) and all(
                isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in what.items()
            )
        return isinstance(what, torch.nn.Module | torch.Tensor)

    def walk(self, what: Any) -> LiveModel:
        return walk_module(what)

    def read(self, shard: Any) -> Array:
        return value_of(shard)

    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        assign(what, cast(LiveModule, model), values, may_adopt=False)
        return what

    def hand_over(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        assign(what, cast(LiveModule, model), values, may_adopt=True)
        return what

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        return _TorchConventions(model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        on_meta = [match.target for match in plan.matched if match.target.first_shard.is_meta]
        if distributed := [variable.name for variable in on_meta if is_distributed(variable.first_shard)]:
            raise MismatchError(
                f"{abridge(distributed)} are DTensors on the meta device. Call to_empty(device=...) on the "
                "module first. Nothing was changed."
            )
        messages = []
        if extra_state := cast(LiveModule, plan.model).non_tensor_keys:
            messages.append(f"Extra state that is no tensor is not restored: {abridge(extra_state)}.")
        if on_meta and (staying := _staying_on_meta(what, [*on_meta, *plan.excused.zeroed])):
            messages.append(
                f"{abridge(staying)} stay on the meta device, since they are not restored, or no state_dict "
                "holds them. Give them values before you call the module."
            )
        return OtherState(warnings=messages)

    def source_bearer(self, variable: LiveVariable) -> object:
        # PyTorch refuses to swap a tensor that is referred to weakly, which `Module.to` may do.
        return variable.owners.get(variable.name)

    def process_group(self, what: Any) -> ProcessGroup | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        tensors = state_of(what).values()
        if not any(is_distributed(tensor) and tensor.device_mesh.size() > 1 for tensor in tensors):
            return None
        from weightsvc._frameworks.torch.distributed import AllRanks

        return AllRanks()

    def extras(self, what: Any, model: LiveModel) -> Extras:
        module = cast(LiveModule, model)
        if module.unbuilt:
            raise MismatchError(
                f"Cannot save {model.label}: {abridge(list(model.unbuilt))} are lazy, and have no values "
                "yet. Call it once on an input."
            )
        keys = {variable: module.keys[variable.name] for variable in model.variables}
        aliases = {variable: tuple(variable.names[1:]) for variable in model.variables}
        why = "it is extra state that is no tensor"
        extra_state = [
            Entry(with_slashes(key), key, VARIANT, (), (), hidden=True, why_unreadable=why)
            for key in module.non_tensor_keys
        ]
        return Extras(keys, ORIGIN, aliases, hidden=dict.fromkeys(extra_state, ()))


FRAMEWORK = Torch()


def _staying_on_meta(what: Any, restored: Sequence[LiveVariable]) -> list[str]:
    """Return the names of the tensors that are on the meta device and get no values."""
    if isinstance(what, torch.nn.Module):
        tensors = [*what.named_parameters(), *what.named_buffers()]
    else:
        tensors = list(state_of(what).items())
    restored_ids = {id(variable.first_shard) for variable in restored}
    return [with_slashes(key) for key, tensor in tensors if tensor.is_meta and id(tensor) not in restored_ids]
