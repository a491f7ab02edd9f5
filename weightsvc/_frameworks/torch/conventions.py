"""How a module's variables are found in a source, also where the module's own loading decides that.

Names settle most restores. If they do not, and a module has hooks or the like, the planner tries those on
the values in question, and undoes that. It then plans again, for the keys that the module really takes.
"""

import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from weightsvc._base.names import join, relative_to, scopes_of
from weightsvc._checkpoint.boxes import whole
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of, is_quantised, why_unreadable
from weightsvc._checkpoint.derived import evaluate, with_slashes
from weightsvc._checkpoint.dtypes import STRING
from weightsvc._checkpoint.expressions import Expression, Rearrange, Stored
from weightsvc._checkpoint.nests import ABSENT, Foreign, Leaf, leaves_of, read_nest, to_tensor, variables_of
from weightsvc._checkpoint.selection import select_all
from weightsvc._frameworks.torch import private as torch_private
from weightsvc._frameworks.torch.loading import Trial, describe_failure, try_loading
from weightsvc._frameworks.torch.modules import COUNTER, LiveModule, follow_key, full_key_for
from weightsvc._frameworks.torch.sources import StoredState
from weightsvc._frameworks.torch.tensors import is_distributed
from weightsvc._restore.layouts import Converted, LayoutRule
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
from weightsvc._restore.plan import Plan, plan_by_names
from weightsvc._restore.scopes import Address, ScopeRule


class _Offer(NamedTuple):
    """A stored value that fits no variable by its name and shape, but that the module's loading may take."""

    key: str
    value: Expression


class TorchConventions(Conventions):
    def __init__(self, root: Any, model: LiveModel, layouts: LayoutRule) -> None:
        super().__init__(model, layouts)
        self.takes_whole_source = isinstance(root, torch.nn.Module)
        self._root = root
        self._states: dict[tuple[ScopeRule, Checkpoint], StoredState] = {}
        self._failure: str | None = None

    @property
    def module(self) -> LiveModule:
        return cast(LiveModule, self.model)

    def matchers(self) -> Sequence[Matcher]:
        return [by_name, self._by_key_with_wrappers, self._by_name_without_wrappers]

    def usual_spelling(self, name: str, source: Checkpoint) -> str:
        return with_slashes(name)

    def converted(self, wanted: Wanted, stored: Variable) -> Converted:
        # PyTorch takes a vector of one element for a single number, as its first releases stored those.
        if (stored.shape, wanted.variable.shape) == ((1,), ()):
            return Converted(Rearrange(Stored(stored), "1 ->"))
        return super().converted(wanted, stored)

    def excused(self, missing: Sequence[LiveVariable], matched: Sequence[Match]) -> Excused:
        counters = [variable for variable in missing if variable.name.rpartition("/")[2] == COUNTER]
        if not (counters and matched):
            return Excused()
        # A counter on the meta device has no value to keep.
        on_meta = [counter for counter in counters if counter.first_shard.is_meta]
        note = f"The source has no {COUNTER} for {len(counters)} of the normalizations."
        return Excused(counters, on_meta, [note])

    def advice_for(self, faulty: Wanted) -> str | None:
        return self._failure

    def revised(self, plan: Plan) -> Plan:
        if not self.module.own_loading:
            return plan
        plan = self._with_plain_state(plan)
        return cast(TorchConventions, plan.conventions)._after_trial(plan)

    def spare_extra_state(self, plan: Plan) -> list[str]:
        """Return the names of the source's extra state that is no tensor, and that nothing takes."""
        taken = {with_slashes(follow_key(self._root, key)[0]) for key in self.module.plain_to_load}
        return [
            name
            for name, (value, _) in self._spare_plain_values(plan.scope).items()
            if name.endswith(torch_private.EXTRA_STATE) and value is not None and name not in taken
        ]

    def _by_key_with_wrappers(self, search: Search) -> Answer:
        """Match by the key that the model's own state_dict has, such as "module.head.bias"."""

        def find(wanted: Wanted) -> Variable | None:
            stored_name = wanted.address.name
            if not f"/{stored_name}".endswith(f"/{wanted.name}"):
                return None
            stored_key = stored_name.removesuffix(wanted.name) + self.module.full_keys[wanted.name]
            return search.find(wanted.address._replace(name=stored_key))

        return find_each(search, find)

    def _by_name_without_wrappers(self, search: Search) -> Answer:
        """Match in a source that was saved through wrappers that the model lacks."""

        def find(wanted: Wanted) -> Variable | None:
            checkpoint, name = wanted.address
            return self._state_in(checkpoint, search.scope).variables.get(with_slashes(name))

        return find_each(search, find)

    def _state_in(self, checkpoint: Checkpoint, scope: ScopeRule) -> StoredState:
        if (scope, checkpoint) not in self._states:
            addresses = filter(None, map(scope.locate, self.module.keys))
            asked = scopes_of(with_slashes(name) for source, name in addresses if source is checkpoint)
            self._states[scope, checkpoint] = StoredState(checkpoint, asked)
        return self._states[scope, checkpoint]

    def _planned_for(self, plan: Plan, used: Collection[Variable] = (), **changes: Any) -> Plan:
        """Plan again, for a model with these changes. `used` are stored variables that it takes as well."""
        other = copy.copy(self)
        other.model = dataclasses.replace(self.module, **changes)
        other.takes_plain_values = bool(other.module.plain_to_load)
        other.also_used = {*self.also_used, *used}
        return plan_by_names(other, plan.scope, plan.options)

    # Extra state and metadata.

    def _with_plain_state(self, plan: Plan) -> Plan:
        """Return the plan for a model that knows its stored extra state, and the versions of its modules."""
        model = self.module
        # Extra state need not be of the kind that it is in a new model.
        unmatched = {
            wanted.name for wanted in plan.missing if wanted.name.endswith(torch_private.EXTRA_STATE)
        }
        keys = {name: model.full_keys[name] for name in unmatched}
        keys |= {with_slashes(key): each.full_key for key, each in model.plain.items()}
        empty = {each.full_key for each in model.plain.values() if each.value is None}
        values: dict[str, Any] = {}
        faults: dict[str, str] = {}
        used: set[Variable] = set()
        for name, key in keys.items():
            address = plan.scope.locate(name)
            if address is None:
                continue
            nest = self._state_in(address.checkpoint, plan.scope).value_at(address.name)
            fault = _why_not_rebuilt(nest, address)
            if fault is None:
                values[key] = read_nest(nest, address.checkpoint)
                used.update(variables_of(nest, address.checkpoint).values())
            elif name not in unmatched and not (nest is ABSENT and key in empty):
                faults[name] = fault
        return self._planned_for(
            plan,
            used,
            variables=[each for each in model.variables if model.full_keys[each.name] not in values],
            plain_to_load=values,
            plain_faults=faults,
            metadata=self._stored_metadata(plan),
            is_strict=plan.options.strict,
        )

    def _stored_metadata(self, plan: Plan) -> dict[str, Any]:
        """Return the `_metadata` that the source has for the model's modules, by their paths in the model."""
        beside_variables = {}
        for match in plan.matched:
            checkpoint, name = match.wanted.address
            stored_scope = with_slashes(name).rpartition("/")[0]
            beside_variables[match.wanted.name.rpartition("/")[0]] = Address(checkpoint, stored_scope)
        metadata = {}
        for path, _ in self._root.named_modules(remove_duplicate=False):
            name = with_slashes(follow_key(self._root, path)[0])
            located = plan.scope.locate(name) if plan.scope.locates_scopes else None
            address = beside_variables.get(name, located)
            state = self._state_in(address.checkpoint, plan.scope) if address else None
            if address and state and not state.may_have_lost_metadata:
                facts = state.metadata.get(with_slashes(address.name), {})
                metadata[path] = torch_private.without_load_options(read_nest(facts, address.checkpoint))
            else:
                metadata[path] = self.module.metadata.get(path, {})
        return metadata

    # Trying the module's own loading.

    def _after_trial(self, plan: Plan) -> Plan:
        """Return the plan for the keys that the module takes, if its own loading may change what fits."""
        offers = dict(self._offers(plan))
        plain = {
            full_key_for(self._root, name): read_nest(*stored)
            for name, stored in self._spare_plain_values(plan.scope).items()
            if self._has_own_loading(name)
        }
        lacks_some = any(self._has_own_loading(wanted.name) for wanted in plan.missing)
        if not (offers or plain or lacks_some or self.module.on_meta):
            return plan
        trial = self._try(plan, offers, plain)
        if trial is None:
            return plan

        model = self.module
        taken = {name: offer for name, offer in offers.items() if offer.key not in trial.unexpected}
        plain = {key: value for key, value in plain.items() if key not in trial.unexpected}
        filled = {
            wanted.variable
            for wanted in plan.missing
            if self._has_own_loading(wanted.name) and model.full_keys[wanted.name] in trial.written
        }
        variables = [each for each in model.variables if each not in filled and each.name not in taken]
        replaced = {each.name: each for each in model.variables}
        for name, (key, value) in taken.items():
            dtype = trial.written.get(key, value.dtype) if name in replaced else value.dtype
            variables.append(self._stand_in(name, value, dtype, replaced.get(name)))
        full_keys = {
            name: model.full_keys.get(name) or taken[name].key for each in variables for name in each.names
        }
        return self._planned_for(
            plan,
            variables=variables,
            full_keys=full_keys,
            plain_to_load={**plain, **model.plain_to_load},
            on_meta=trial.on_meta,
        )

    def _try(self, plan: Plan, offers: dict[str, _Offer], plain: Mapping[str, Any]) -> Trial | None:
        """Try the module's own loading. Remove from `offers` those for whose shapes it has no use."""
        while True:
            state = {**plain, **self._values_for_trial(plan, offers)}
            try:
                return try_loading(self._root, self.module, state)
            except Exception as error:
                unfit = [name for name, offer in offers.items() if f"mismatch for {offer.key}:" in str(error)]
                if not unfit:
                    self._failure = describe_failure(error)
                    return None
            for name in unfit:
                del offers[name]

    def _values_for_trial(self, plan: Plan, offers: Mapping[str, _Offer]) -> dict[str, Any]:
        """Return the part of a state_dict that the modules with a loading of their own would see."""
        state = {}
        wanted = list(offers.values())
        for match in plan.matched:
            names = filter(self._has_own_loading, match.target.names)
            for key in (self.module.full_keys[name] for name in names):
                if match.move or is_distributed(match.target.first_shard):
                    state[key] = match.target.first_shard.detach().clone()
                else:
                    wanted.append(_Offer(key, match.value.expression))
        arrays = evaluate([(value, select_all(value.shape)) for _, value in wanted])
        return state | {key: to_tensor(arrays.pop(0)).clone() for key, _ in wanted}

    def _offers(self, plan: Plan) -> Iterator[tuple[str, _Offer]]:
        """Yield, by their names in the model, the values of other shapes and those that nothing asks for."""
        for match, _ in plan.mismatched:
            name, value = match.target.name, match.value.expression
            is_whole = not is_distributed(match.target.first_shard) and _is_numbers(match.stored)
            if self._has_own_loading(name) and value.shape != match.target.shape and is_whole:
                yield name, _Offer(self.module.full_keys[name], value)
        unused = set(plan.unused)
        for key, address in plan.scope.places.items():
            stored = self._state_in(address.checkpoint, plan.scope).variables
            for name, variable in self._names_in_model(stored, key, plan.scope):
                if variable in unused and self._has_own_loading(name) and _is_numbers(variable):
                    yield name, _Offer(full_key_for(self._root, name), Stored(variable))

    def _spare_plain_values(self, scope: ScopeRule) -> dict[str, tuple[Any, Checkpoint]]:
        """Return, by their names in the model, the source's plain values that the model does not ask for."""
        asked = set(map(with_slashes, self.module.plain))
        spare = {}
        for key, address in scope.places.items():
            parts = self._state_in(address.checkpoint, scope).parts
            for name, part in self._names_in_model(parts, key, scope):
                is_plain = not any(isinstance(leaf, Leaf | Foreign) for leaf in leaves_of(part))
                is_value = name.endswith(torch_private.EXTRA_STATE) or not isinstance(part, dict)
                if is_value and is_plain and asked.isdisjoint(scopes_of([f"{name}/"])):
                    spare[name] = part, address.checkpoint
        return spare

    def _names_in_model(
        self, stored: Mapping[str, Any], key: str, scope: ScopeRule
    ) -> Iterator[tuple[str, Any]]:
        """Yield what lies at the place of one key of `scope`, under names that the model does not have."""
        place = with_slashes(scope.places[key].name)
        for stored_name, value in stored.items():
            if rest := relative_to(stored_name, place):
                name = join(key, rest)
                prefixes = scope.prefixes_for(name)
                if prefixes and prefixes[0] == key and name not in self.module.keys:
                    yield name, value

    def _has_own_loading(self, name: str) -> bool:
        return any(relative_to(name, scope) for scope in self.module.own_loading)

    def _stand_in(
        self, name: str, value: Expression, dtype: str, replaced: LiveVariable | None
    ) -> LiveVariable:
        """Return a variable for a key that the module takes. Its shard only tells `load` which key it is."""
        shards = {whole(value.shape): torch.empty(value.shape, dtype=getattr(torch, dtype), device="cpu")}
        if replaced:
            return dataclasses.replace(replaced, shape=value.shape, dtype=dtype, shards=shards)
        owner = follow_key(self._root, full_key_for(self._root, name))[1]
        return LiveVariable([name], value.shape, dtype, shards, {name: owner})


def _is_numbers(stored: Variable) -> bool:
    """Tell whether a stored variable can become a tensor that means what the stored one meant."""
    dtype = dtype_of(stored)
    return dtype != STRING and hasattr(torch, dtype) and not (why_unreadable(stored) or is_quantised(stored))


def _why_not_rebuilt(nest: Any, address: Address) -> str | None:
    """Return why a part of the source cannot be given to a module as its extra state, or None if it can."""
    if nest is ABSENT:
        return f"the source has no {address.name!r}"
    for leaf in leaves_of(nest):
        if isinstance(leaf, Foreign):
            return f"it holds a {leaf.class_name}, which only its own code could rebuild"
    for stored in variables_of(nest, address.checkpoint).values():
        if why_unreadable(stored) or is_quantised(stored):
            return f"it holds {stored.name!r}, which is no dense tensor of plain numbers"
    return None
