"""Pairing with .keras and .weights.h5 files. There `layers/dense_1` is no name, but the second Dense."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from weightsvc._base.names import abridge, join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, label_of
from weightsvc._formats.keras.keras3 import StateTree, state_tree_of
from weightsvc._frameworks.anchors import Pairs, pair_by
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import class_word, is_keras_layer, is_stock
from weightsvc._frameworks.keras.pairing.by_spelling import usual_leaf
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.scopes import ScopeRule

_NUMBER = re.compile(r"_\d+\Z")


def pair_by_state_path(root: Any, model: LiveModel, rule: ScopeRule, pairing: Pairing) -> None:
    tree_of = cache(state_tree_of)

    def pair_from(layer: Any, checkpoint: Checkpoint, scope: str) -> Pairs | None:
        tree = tree_of(checkpoint)
        if tree is None or (start := tree.path_of(scope)) is None:
            return None
        placed = list(layers_along(layer, tree, start, pairing))
        paths = {id(live): path for live, path in placed}
        for live, path in placed:
            pairing.warnings.extend(_other_counts(live, tree, path, paths))
        taken = {stored for path in paths.values() for stored in tree.weights_at(path).values()}

        def find(variable: LiveVariable, wanted: str) -> Variable | None:
            if _has_adapter_apart(wanted, rule):
                return None
            found = (
                _weight_for(variable, name, tree.weights_at(paths[id(owner)]))
                for name, owner in variable.owners.items()
                if id(owner) in paths
            )
            return next(filter(None, found), None)

        return Pairs(find, taken | tree.nameless_below(start))

    if any(map(tree_of, rule.sources)):
        pair_by(pair_from, root, model, rule, pairing)


def _has_adapter_apart(name: str, rule: ScopeRule) -> bool:
    """What `save` took from a LoRA layer has the kernel twice: by name, and merged in Keras's place."""
    if (address := rule.locate(name)) is None:
        return False
    layer, _, leaf = address.name.rpartition("/")
    return join(layer, f"lora_{leaf}_b") in address.checkpoint


def layers_along(
    layer: Any, tree: StateTree, path: str, pairing: Pairing, met: set[int] | None = None
) -> Iterator[tuple[Any, str]]:
    """Yield each live layer with its path in the file."""
    (met := met or set()).add(id(layer))
    yield layer, path
    named = {child.name: child for child in keras_private.sublayers_of(layer)}
    stored_names = set(map(tree.name_of, tree.children_of(path)))
    for child, placed, is_shifted in _places(layer, tree, path, met):
        name = tree.name_of(child)
        # Names within a stock layer differ between releases, and automatic ones between builds.
        is_by_place = name is None or is_stock(layer) or is_shifted
        if not is_by_place and child.rpartition("/")[0] == path and is_keras_layer(placed):
            is_by_place = _NUMBER.sub("", name or "") == _NUMBER.sub("", placed.name) == class_word(placed)
        live: Any = placed if is_by_place else named.get(name)
        if name is None and is_keras_layer(live) and live.name in stored_names:
            continue
        if is_keras_layer(live):
            pairing.is_in_order &= live is placed or not live.weights
            yield from layers_along(live, tree, child, pairing, met)


def _places(layer: Any, tree: StateTree, path: str, met: set[int]) -> Iterator[tuple[str, Any, bool]]:
    """Yield each stored child, what the layer has in its place, and whether the numbers before it differ.

    A layer is stored only where the writer met it first. In a later list Keras 3 leaves a gap for it, but
    tf-keras gives its number to the next. So this goes in tf-keras's order, while `met` grows.
    """
    lists: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for child in tree.children_of(path):
        *way, step = child.removeprefix(path).strip("/").split("/")
        lists[tuple(way or [step])][step if way else ""] = child
    for way_there, stored in sorted(lists.items(), reverse=True):
        held = _follow(layer, way_there)
        counted = _by_class(held) if isinstance(held, list | tuple | Mapping) else {}
        ours, theirs = (Counter(_NUMBER.sub("", step) for step in steps) for steps in (counted, stored))
        without_gaps = {
            word
            for word, count in theirs.items()
            if count < ours[word] and all(_numbered(word, number) in stored for number in range(count))
        }
        numbers: Counter[str] = Counter()
        for step, item in counted.items():
            word = _NUMBER.sub("", step)
            if word in without_gaps and id(item) in met and not tree.holds_names:
                continue
            there = _numbered(word, numbers[word]) if word in without_gaps else step
            numbers[word] += 1
            if there in stored:
                yield stored.pop(there), item, there != step
        for step, child in stored.items():
            yield child, (None if counted else _follow(held, [step])) if step else held, False


def _follow(held: Any, steps: Iterable[str]) -> Any:
    for step in steps:
        if isinstance(held, list | tuple | Mapping):
            held = _by_class(held).get(step)
        elif step in ("layers", "_layer_checkpoint_dependencies"):
            held = getattr(held, "layers", None)
        else:
            # Keras 2 and 3 disagree on which attributes are private.
            found = (getattr(held, name, None) for name in (step, f"_{step}", step.lstrip("_")))
            held = next((value for value in found if value is not None), None)
    return held


def _numbered(word: str, number: int) -> str:
    return f"{word}_{number}" if number else word


def _by_class(container: Any) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    found = {}
    for item in container.values() if isinstance(container, Mapping) else container:
        word = "container" if isinstance(item, list | tuple | dict) else class_word(item)
        found[_numbered(word, seen[word])] = item
        seen[word] += 1
    return found


def _other_counts(layer: Any, tree: StateTree, path: str, paths: Mapping[int, str]) -> Iterator[str]:
    theirs = defaultdict(list)
    for child in tree.children_of(path):
        if tree.name_of(child) is None and child.removeprefix(path).lstrip("/").startswith("layers/"):
            theirs[_NUMBER.sub("", child.rpartition("/")[2])].append(child)
    # A shared layer is stored only where Keras met it first.
    here = {None, *tree.children_of(path)}
    listed = getattr(layer, "layers", ()) if theirs else ()
    ours = Counter(class_word(child) for child in listed if child.weights and paths.get(id(child)) in here)
    # Layers that an attribute holds too are stored under that.
    is_only_listed = all(
        "/layers/" in f"/{c.removeprefix(path)}" for c in tree.children_of(path) if c != "optimizer"
    )
    if is_only_listed and (
        differing := [word for word in theirs if ours[word] not in (0, len(theirs[word]))]
    ):
        yield (
            f"{label_of(tree.checkpoint)} only numbers its layers, and has another number of "
            f"{abridge(differing)} than {layer.name!r}. They were paired from the first on; pass `scope` "
            "if that is wrong."
        )


def _weight_for(variable: LiveVariable, name: str, weights: Mapping[str, Variable]) -> Variable | None:
    layer, leaf = variable.owners[name], name.rpartition("/")[2]
    by_leaf = {usual_leaf(stored.name.rpartition("/")[2], layer): stored for stored in weights.values()}
    if not leaf.isdigit() and usual_leaf(leaf, layer) in by_leaf:
        return by_leaf[usual_leaf(leaf, layer)]
    if not any(map(str.isdigit, by_leaf)):
        return None
    # With one weight more or fewer, the numbers could have shifted.
    ours = keras_private.numbered_weights_of(layer)
    position = next((number for number, weight in ours.items() if weight is variable.first_shard), None)
    stored = weights.get(position) if position is not None and len(ours) == len(weights) else None
    return stored if stored is not None and stored.name.rpartition("/")[2].isdigit() else None
