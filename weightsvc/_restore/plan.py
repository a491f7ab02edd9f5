"""Deciding what a restore will do. It reads no value, but to compare the copies of a shared layer."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from einops import EinopsError

from weightsvc._base.names import KERAS_LAYOUT, join, relative_to
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    is_quantised,
    scope_of,
    whole_of,
)
from weightsvc._checkpoint.derived import dropped_from, left_out_of
from weightsvc._checkpoint.dtypes import can_cast
from weightsvc._restore.from_torch import TorchSources, untransposed_kernel
from weightsvc._restore.layouts import AS_STORED, TORCH_BOOKKEEPING, Layout, LayoutRule, fitted_to_torch
from weightsvc._restore.model import LiveModel, LiveVariable, derives_from
from weightsvc._restore.old_layouts import MIRRORED, from_cudnn, is_convolution, is_from_theano
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.resize import OVERLAP, Move, ResizeRule, move_for
from weightsvc._restore.scopes import Address, ScopeRule

# What tf.train.Checkpoint.save adds.
_BOOKKEEPING = {"save_counter"}


class Match(NamedTuple):
    target: LiveVariable
    checkpoint: Checkpoint
    stored: Variable
    layout: Layout
    move: Move | None = None
    # The source's own variables, if `stored` is computed from them.
    made_of: tuple[Variable, ...] = ()


class Miss(NamedTuple):
    target: LiveVariable
    address: Address


@dataclass
class Plan:
    model: LiveModel
    sources: list[Checkpoint]
    matched: list[Match] = field(default_factory=list)
    # Each with the way in which the two differ.
    mismatched: list[tuple[Match, str]] = field(default_factory=list)
    missing: list[Miss] = field(default_factory=list)
    skipped: list[LiveVariable] = field(default_factory=list)
    # Layers that have no variables yet, though the source may hold some for them.
    unbuilt: list[str] = field(default_factory=list)
    unused: list[Variable] = field(default_factory=list)
    # Those of the unused that belong to a layer of the model, with that layer's name.
    left_over: list[tuple[Variable, str]] = field(default_factory=list)
    # LoRA adapters whose product the source has merged into their kernel.
    merged: list[LiveVariable] = field(default_factory=list)
    is_in_order: bool = True
    warnings: list[str] = field(default_factory=list)
    # For the report.
    notes: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return not (self.mismatched or self.missing or self.unbuilt or self.left_over)


class Options(NamedTuple):
    layouts: LayoutRule
    resize: ResizeRule
    cast: bool


def make_plan(model: LiveModel, rule: ScopeRule, pairing: Pairing, options: Options) -> Plan:
    plan = Plan(model, rule.sources, is_in_order=pairing.is_in_order, warnings=list(pairing.warnings))
    layouts, mirrored = options.layouts, set(filter(is_from_theano, plan.sources))
    layers = functools.cache(_leaves_by_layer)
    # For each name in the model: what it leads to, or None where it is left alone. A miss has no item.
    found: dict[str, Match | None] = {}
    copies: set[Variable] = set()
    firsts: list[Match] = []
    torch = TorchSources(model, rule)
    for target in model.variables:
        misses, matches = [], []
        for name in target.names:
            if (address := rule.locate(name)) is None:
                found[name] = None
                continue
            follows_torch = layouts.follows_torch(name)
            if (
                follows_torch
                and name not in pairing.certain
                and (made := torch.assemble(target, name, address))
            ):
                matches.append(
                    Match(target, address.checkpoint, made.stored, made.layout, None, made.made_of)
                )
                found[name] = matches[-1]
                continue
            layout = layouts.of(target, name)
            if layout.leaf and _split(address.name)[1] == _split(name)[1]:
                address = address._replace(name=join(_split(address.name)[0], layout.leaf))
            stored = pairing.certain.get(name) or _by_name(target, name, address, layers, pairing)
            if stored is None and layouts.knows_torch and address.name not in address.checkpoint:
                stored = torch.find(address)
            if stored is None:
                misses.append(Miss(target, address))
                continue
            layout = fitted_to_torch(layout, target, name, stored.shape) if follows_torch else layout
            if (owner := target.owners.get(name)) is not None and not layout.reordering:
                is_mirrored = (
                    address.checkpoint in mirrored and len(stored.shape) > 2 and is_convolution(owner)
                )
                old = (
                    MIRRORED
                    if is_mirrored
                    else from_cudnn(owner, _split(name)[1], stored, address.checkpoint)
                )
                layout = layout._replace(reordering=old) if old else layout
            matches.append(Match(target, address.checkpoint, stored, layout))
            found[name] = matches[-1]
        if matches:
            if len(matches) > 1:
                copies.update(other.stored for other in matches[1:] if _is_copy(other, matches[0]))
            firsts.append(matches[0])
        elif misses:
            plan.missing.append(misses[0])
        else:
            plan.skipped.append(target)

    for match, difference in (_fitted(match, options) for match in _with_squares_doubted(firsts)):
        if difference:
            plan.mismatched.append((match, difference))
        else:
            plan.matched.append(match)
    _settle_adapters(plan)
    claimed = copies | {stored for match in firsts for stored in (match.stored, *match.made_of)}
    everything = dict.fromkeys(v for source in plan.sources for v in (*source.values(), *left_out_of(source)))
    plan.unused = [stored for stored in everything if stored not in claimed]
    overlooked = (
        plan.unused if layouts.knows_torch else (v for source in plan.sources for v in left_out_of(source))
    )
    claimed.update(stored for stored in overlooked if stored.name.endswith(TORCH_BOOKKEEPING))
    if plan.unused or any(map(dropped_from, plan.sources)):
        plan.left_over = list(_left_over(found, plan.sources, claimed, has_dots=layouts.knows_torch))
    plan.unbuilt = [layer for layer in model.unbuilt if _may_hold_variables_for(layer, rule)]
    return plan


_Layers = dict[str, set[str]]
_LayersOf = Callable[[Checkpoint], _Layers]


def _split(name: str) -> tuple[str, str]:
    layer, _, leaf = name.rpartition("/")
    return layer, leaf


def _leaves_by_layer(checkpoint: Checkpoint) -> _Layers:
    layers: _Layers = defaultdict(set)
    for layer, leaf in map(_split, checkpoint):
        layers[layer].add(leaf)
    return dict(layers)


def _by_name(
    target: LiveVariable, name: str, address: Address, layers: _LayersOf, pairing: Pairing
) -> Variable | None:
    for stored in (_find(target, name, address, layers), pairing.respelt.get(name)):
        if stored and stored not in pairing.barred.get(name, ()):
            return stored
    return None


def _with_squares_doubted(matches: list[Match]) -> Iterator[Match]:
    @functools.cache
    def witness_in(source: Checkpoint) -> str | None:
        return untransposed_kernel(source, ((m.target, m.stored) for m in matches if m.checkpoint is source))

    for match in matches:
        if (
            match.layout.is_assumed
            and len(set(shape := (match.made_of or (match.stored,))[0].shape)) == 1
            and shape[0] > 1
            and (witness := witness_in(match.checkpoint))
        ):
            doubt = (
                f"a square shape, which fits either way, while {witness!r} fits only untransposed; give its "
                "pattern in `layouts`, or let weightsvc.find_recipe prove the mapping"
            )
            match = match._replace(layout=match.layout._replace(doubt=doubt))
        yield match


def _is_copy(match: Match, first: Match) -> bool:
    """An .h5 file has a shared layer once for each layer of the model that holds it."""
    return (
        match.stored != first.stored
        and KERAS_LAYOUT in whole_of(match.checkpoint)
        and match.stored[...].tobytes() == first.stored[...].tobytes()
    )


def _settle_adapters(plan: Plan) -> None:
    """Keras's files hold a LoRA layer as a plain one. Its adapter is not missing, but must add nothing."""
    if not any(
        getattr(miss.target.owners.get(miss.target.name), "lora_enabled", False) for miss in plan.missing
    ):
        return
    restored = {match.target.name for match in plan.matched if KERAS_LAYOUT in whole_of(match.checkpoint)}
    missing = {miss.target.name for miss in plan.missing}
    merged = {
        name
        for layer, leaf in map(_split, restored)
        if (adapter := {join(layer, f"lora_{leaf}_{part}") for part in "ab"}) <= missing
        for name in adapter
    }
    plan.merged = [miss.target for miss in plan.missing if miss.target.name in merged]
    plan.missing = [miss for miss in plan.missing if miss.target.name not in merged]
    if merged:
        plan.notes.append("The source has no LoRA adapters, so the model's were set to add nothing.")


def _find(target: LiveVariable, name: str, address: Address, layers: _LayersOf) -> Variable | None:
    if address.name in address.checkpoint:
        return address.checkpoint[address.name]
    layer, leaf = _split(address.name)
    stored_leaves = layers(address.checkpoint).get(layer, set())
    if leaf != _split(name)[1] or "0" not in stored_leaves:
        return None
    # Keras 3 files number a layer's weights. With one more or one fewer, the numbers could have shifted.
    position = target.position(name)
    if position is None or position[0] not in stored_leaves or position[1] != len(stored_leaves):
        return None
    return address.checkpoint[join(layer, position[0])]


def _fitted(match: Match, options: Options) -> tuple[Match, str | None]:
    """Return the match with its move, and the way in which the two sides still differ."""
    target, stored = match.target, match.stored
    is_plain = match.layout is AS_STORED and not options.resize.by_glob
    if is_plain and stored.shape == target.shape and dtype_of(stored) == target.dtype:
        return match, None
    differences, shape, reordering = [], stored.shape, match.layout.reordering
    try:
        shape = reordering.shape_from(shape) if reordering else shape
    except EinopsError as error:
        return (
            match,
            f"shape {shape}, which '{reordering}' does not fit: {str(error).splitlines()[-1].strip()}",
        )
    resize = options.resize.of(target.names)
    move = (
        move_for(resize, shape, target.shape)
        if resize and (resize, shape) != (OVERLAP, target.shape)
        else None
    )
    if isinstance(move, str):
        differences.append(f"shape {shape} in the source, {target.shape} in the model, and {move}")
    elif shape != target.shape and not move:
        reordered = f" and {shape} after '{reordering}'" if reordering else ""
        differences.append(f"shape {stored.shape} in the source{reordered}, {target.shape} in the model")
    elif match.layout.doubt:
        differences.append(match.layout.doubt)
    if dtype_of(stored) != target.dtype:
        castable = can_cast(dtype_of(stored), target.dtype) and not is_quantised(stored)
        if not (options.cast and castable):
            advice = " (cast=True converts it)" if castable else ""
            if is_quantised(stored):
                advice = " (it is quantised, and no cast applies its scales)"
            differences.append(f"dtype {dtype_of(stored)} in the source, {target.dtype} in the model{advice}")
    return match._replace(move=None if isinstance(move, str) else move), "; ".join(differences) or None


def _left_over(
    found: dict[str, Match | None], sources: list[Checkpoint], claimed: set[Variable], *, has_dots: bool
) -> Iterator[tuple[Variable, str]]:
    """Yield what a layer has in the source and lacks in the model, such as a bias."""

    def place_of(name: str) -> tuple[str, str]:
        return _split(name.replace(".", "/") if has_dots else name)

    held: dict[Address, dict[str, Variable]] = defaultdict(dict)
    for source in sources:
        for name, stored in source.items():
            layer, leaf = place_of(name)
            if leaf not in _BOOKKEEPING:
                held[Address(source, layer)][leaf] = stored
    dropped = {source: dropped_from(source) for source in sources}
    origins: dict[str, dict[str, Address | None]] = defaultdict(dict)
    for name, match in found.items():
        layer, leaf = _split(name)
        origins[layer][leaf] = Address(match.checkpoint, place_of(match.stored.name)[0]) if match else None

    seen = set(claimed)
    owners = ((name, match.target.owners.get(name)) for name, match in found.items() if match)
    in_plain_layer = {_split(name)[0] for name, owner in owners if owner and not derives_from(owner, "Model")}
    for layer, by_leaf in origins.items():
        for origin in dict.fromkeys(filter(None, by_leaf.values())):
            # At the top, all kinds of things lie side by side, unless the whole is one layer.
            if not (origin.name or scope_of(origin.checkpoint) or layer in in_plain_layer):
                continue
            lost = dropped[origin.checkpoint].get(join(scope_of(origin.checkpoint), origin.name), ())
            beside = held[origin] | {stored.name: stored for stored in lost}
            spare = {leaf: stored for leaf, stored in beside.items() if stored not in seen}
            # The model does not lack what it was told to skip, or to take from elsewhere.
            declined = {leaf for leaf, other in by_leaf.items() if other != origin}
            if len(spare) > len(declined):
                for leaf in sorted(spare.keys() - declined):
                    seen.add(spare[leaf])
                    yield spare[leaf], layer


def _may_hold_variables_for(layer: str, rule: ScopeRule) -> bool:
    if not rule.locates_scopes:
        return True
    address = rule.locate(layer)
    return address is not None and any(relative_to(name, address.name) for name in address.checkpoint)
