"""The framework of torch.nn.Module, and of mappings of tensors."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
import torch

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge, relative_to
from weightsvc._checkpoint.attachments import stored_name
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.dtypes import VARIANT, Array
from weightsvc._checkpoint.memory import Fetch, Values, entries_for
from weightsvc._checkpoint.nests import Foreign, Leaf, nest_entries
from weightsvc._checkpoint.reader import Entry
from weightsvc._formats.pytorch.reader import ORIGIN
from weightsvc._frameworks.plain_values import take_apart
from weightsvc._frameworks.torch import private as torch_private
from weightsvc._frameworks.torch.assigning import assign, check_assignable
from weightsvc._frameworks.torch.conventions import TorchConventions
from weightsvc._frameworks.torch.loading import load
from weightsvc._frameworks.torch.modules import LiveModule, box_of, follow_key, state_of, walk_module
from weightsvc._frameworks.torch.pretrained.conventions import PretrainedConventions
from weightsvc._frameworks.torch.pretrained.saving import as_pretrained
from weightsvc._frameworks.torch.pretrained.table import libraries_in
from weightsvc._frameworks.torch.tensors import fetcher_of, is_distributed, value_of, view_of
from weightsvc._frameworks.torch.undoing import ModuleSnapshot
from weightsvc._restore.framework import Assignments, Extras, Framework, OtherState, ProcessGroup
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import Conventions
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan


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

    def view(self, shard: Any) -> Array | Fetch:
        return fetcher_of(shard) or view_of(shard)

    def check_values(self, model: LiveModel, values: Assignments) -> None:
        module = cast(LiveModule, model)
        if not module.own_loading:
            check_assignable(module, values)

    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        self.check_values(model, values)
        _give(what, cast(LiveModule, model), values, may_adopt=False)
        return what

    def hand_over(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        _give(what, cast(LiveModule, model), values, may_adopt=True)
        return what

    def way_back(self, what: Any, model: LiveModel) -> Callable[[], AbstractContextManager[object]] | None:
        return functools.partial(ModuleSnapshot, what) if cast(LiveModule, model).own_loading else None

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        if libraries := libraries_in(what, cast(LiveModule, model)):
            return PretrainedConventions(what, model, layouts, libraries)
        return TorchConventions(what, model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        on_meta = [match.target for match in plan.matched if match.target.first_shard.is_meta]
        if distributed := [variable.name for variable in on_meta if is_distributed(variable.first_shard)]:
            raise MismatchError(
                f"{abridge(distributed)} are DTensors on the meta device. Call to_empty(device=...) on the "
                "module first. Nothing was changed."
            )
        if on_meta:
            _check_not_offloaded(what, on_meta)
        model = cast(LiveModule, plan.model)
        missing = list(model.plain_faults.items())
        why = "it would stay on the meta device, since no state_dict holds it: give it values first"
        missing += [(name, why) for name in model.on_meta if _is_in_scope(name, plan)]
        _check_no_spare_extra_state(plan)
        return OtherState(missing=missing)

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

    def as_saved(self, what: Any, model: LiveModel) -> LiveModel:
        module = cast(LiveModule, model)
        library = libraries_in(what, module).get("")
        return as_pretrained(library, module) if library else model

    def extras(self, what: Any, model: LiveModel) -> Extras:
        module = cast(LiveModule, model)
        if lazy := [each.name for each in model.variables if torch.nn.parameter.is_lazy(each.first_shard)]:
            raise MismatchError(
                f"Cannot save {model.label}: {abridge(lazy)} are lazy, and have no values yet. Call it once "
                "on an input."
            )
        keys = {variable: module.keys[variable.name] for variable in model.variables}
        aliases = {variable: tuple(variable.names[1:]) for variable in model.variables}
        files = {
            stored_name(path): np.frombuffer(content, np.uint8) for path, content in module.files.items()
        }
        hidden = _rest_of_state_dict(what, module) | entries_for(files, hidden=True)
        return Extras(keys, ORIGIN, aliases, hidden=hidden)


FRAMEWORK = Torch()


def _give(what: Any, model: LiveModule, values: Assignments, *, may_adopt: bool) -> None:
    if model.own_loading:
        load(what, model, values, may_adopt=may_adopt)
    else:
        assign(values, may_adopt=may_adopt)


def _is_in_scope(name: str, plan: Plan) -> bool:
    """Tell whether a restore is meant to cover a tensor that is no variable."""
    if plan.scope.locates_scopes:
        return plan.scope.locate(name) is not None
    layer = name.rpartition("/")[0]
    return not any(relative_to(variable.name, layer) for variable in plan.skipped)


def _check_no_spare_extra_state(plan: Plan) -> None:
    if not (plan.refuses_extras and isinstance(plan.conventions, TorchConventions)):
        return
    if spare := plan.conventions.spare_extra_state(plan):
        raise MismatchError(
            f"{plan.model.label} takes no extra state where the source has {abridge(spare)}. Nothing was "
            'changed. Pass scope="" to restore it without that.'
        )


def _check_not_offloaded(what: Any, on_meta: Sequence[LiveVariable]) -> None:
    """Raise if accelerate would put the old values of one of these variables back at the next call."""
    modules = what.named_modules() if isinstance(what, torch.nn.Module) else ()
    scopes = [
        with_slashes(follow_key(what, path)[0]) for path, each in modules if torch_private.is_offloaded(each)
    ]
    if names := [each.name for each in on_meta if any(relative_to(each.name, scope) for scope in scopes)]:
        raise MismatchError(
            f"accelerate has offloaded {abridge(names)}, and would go on using the old values. Restore the "
            "model before it is dispatched. Nothing was changed."
        )


def _rest_of_state_dict(what: Any, model: LiveModule) -> dict[Entry, Values]:
    """Return the entries for what a module's state_dict holds beside its tensors, and for its `_metadata`."""
    if not isinstance(what, torch.nn.Module):
        return {}
    entries: dict[Entry, Values] = {}

    def foreign(value: Any, name: str) -> Foreign:
        why = f"it is a {type(value).__name__}, which only its own code could rebuild"
        entries[Entry(name, name, VARIANT, (), (), hidden=True, why_unreadable=why)] = ()
        return Foreign(type(value).__name__)

    def described(value: Any, name: str) -> Any:
        nest, arrays = take_apart(value, name, foreign)
        for array_name, array in arrays.items():
            if isinstance(array, torch.Tensor):
                box_of(array, array_name, model.label)
                entries.update(entries_for({array_name: value_of(array)}))
            else:
                entries.update(entries_for({array_name: array.copy()}))
        return nest

    first_names = {name: variable.name for variable in model.variables for name in variable.names}
    state = OrderedDict({key: Leaf(first_names[name]) for name, key in model.keys.items()})
    state.update({key: described(item.value, with_slashes(key)) for key, item in model.plain.items()})
    # A wrapper comes before its module, which so takes its place.
    metadata = OrderedDict({follow_key(what, path)[0]: facts for path, facts in model.metadata.items()})
    torch_private.set_metadata(state, described(metadata, "_metadata"))
    return entries | nest_entries(state)
