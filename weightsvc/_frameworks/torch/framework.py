"""torch.nn.Module, and mappings of tensors."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.dtypes import Array
from weightsvc._formats.pytorch.reader import ORIGIN
from weightsvc._frameworks.spellings import note_left_overs, pair_by_spellings
from weightsvc._frameworks.ties import settle_ties
from weightsvc._frameworks.torch.assigning import assign
from weightsvc._frameworks.torch.modules import LiveModule, state_of, walk_module, with_slashes
from weightsvc._frameworks.torch.tensors import is_distributed, value_of
from weightsvc._restore.framework import Carried, Extras, Framework, Team
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.plan import Options, Plan
from weightsvc._restore.scopes import ScopeRule

# Many published files lack this counter of a normalization, and load_state_dict does not miss it.
_COUNTER = "num_batches_tracked"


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

    def assign(self, what: Any, model: LiveModel, values: Sequence[tuple[Any, Array]]) -> Any:
        assign(what, cast(LiveModule, model), values, may_adopt=False)
        return what

    def hand_over(self, what: Any, model: LiveModel, values: Sequence[tuple[Any, Array]]) -> Any:
        assign(what, cast(LiveModule, model), values, may_adopt=True)
        return what

    def holder_of(self, variable: LiveVariable) -> object:
        # PyTorch refuses to swap a tensor that is referred to weakly, which `Module.to` may do.
        return variable.owners.get(variable.name)

    def team_for(self, what: Any) -> Team | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        if not any(is_distributed(held) and _is_spread(held) for held in state_of(what).values()):
            return None
        from weightsvc._frameworks.torch.distributed import AllRanks

        return AllRanks()

    def extras(self, what: Any, model: LiveModel) -> Extras:
        module = cast(LiveModule, model)
        if module.opaque:
            warnings.warn(
                f"Extra state that is no tensor is not saved: {abridge(module.opaque)}.", stacklevel=7
            )
        if module.unbuilt:
            raise MismatchError(
                f"Cannot save {model.label}: {abridge(list(model.unbuilt))} are lazy, and have no values "
                "yet. Call it once on an input."
            )
        keys = {variable: module.keys[variable.name] for variable in model.variables}
        return Extras(keys, ORIGIN, {variable: tuple(variable.names[1:]) for variable in model.variables})

    def pair(self, what: Any, model: LiveModel, rule: ScopeRule) -> Pairing:
        return pair_by_spellings(model, rule, with_slashes, cast(LiveModule, model).full_keys)

    def review(self, what: Any, plan: Plan, rule: ScopeRule, pairing: Pairing) -> None:
        note_left_overs(plan, with_slashes)
        settle_ties(plan, rule, pairing)
        counters = [miss.target for miss in plan.missing if _is_counter(miss.target)]
        if counters and plan.matched:
            plan.missing = [miss for miss in plan.missing if not _is_counter(miss.target)]
            plan.skipped += counters
            plan.notes.append(f"The source has no {_COUNTER} for {len(counters)} of the normalizations.")

    def other_state(self, what: Any, plan: Plan, rule: ScopeRule, options: Options) -> list[Carried]:
        module, restored = cast(LiveModule, plan.model), [match.target for match in plan.matched]
        on_meta = [target for target in restored if target.first_shard.is_meta]
        if spread := [target.name for target in on_meta if is_distributed(target.first_shard)]:
            raise MismatchError(
                f"{abridge(spread)} are DTensors on the meta device. Call to_empty(device=...) on the module "
                "first. Nothing was changed."
            )
        if module.opaque:
            plan.warnings.append(f"Extra state that is no tensor is not restored: {abridge(module.opaque)}.")
        if not on_meta:
            return []
        counters = [target for target in plan.skipped if _is_counter(target) and target.first_shard.is_meta]
        if left := _left_on_meta(what, [*on_meta, *counters]):
            plan.warnings.append(
                f"{abridge(left)} stay on the meta device, since they are not restored, or no state_dict "
                "holds them. Give them values before you call the module."
            )
        zeros = [(target.first_shard, np.zeros(target.shape, target.dtype)) for target in counters]
        return [Carried([], lambda _: self.assign(what, module, zeros))]


FRAMEWORK = Torch()


def _is_spread(tensor: Any) -> bool:
    return bool(tensor.device_mesh.size() > 1)


def _is_counter(variable: LiveVariable) -> bool:
    return variable.name.rpartition("/")[2] == _COUNTER


def _left_on_meta(what: Any, filled: Sequence[LiveVariable]) -> list[str]:
    is_module, ids = isinstance(what, torch.nn.Module), {id(variable.first_shard) for variable in filled}
    held = [*what.named_parameters(), *what.named_buffers()] if is_module else state_of(what).items()
    return [with_slashes(key) for key, tensor in held if tensor.is_meta and id(tensor) not in ids]
