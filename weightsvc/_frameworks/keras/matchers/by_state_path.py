"""Matching the variables in .keras and .weights.h5 files.

Keras stores each layer under its state path, which is the chain of attributes and lists that leads to it. In
a list, a layer is called by its class and a count, so `layers/dense_1` is no name, but the second Dense.
Within a layer, the weights are numbered. Newer files also hold each layer's real name, and that decides.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from weightsvc._base.names import abridge, join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, label_of
from weightsvc._formats.keras.keras3 import StateTree, state_tree_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import class_word, is_keras_layer, is_stock
from weightsvc._frameworks.keras.matchers.by_spelling import usual_leaf
from weightsvc._frameworks.keras.matchers.counterparts import Walk, match_by_walking
from weightsvc._restore.matching import Answer, Search, Wanted, find_each
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.scopes import without_number


class StoredLayer(NamedTuple):
    """A live layer, and the state path under which a file has its weights."""

    layer: Any
    path: str
    # False if the layer was found by its name, in another place than it has in the model.
    is_in_place: bool = True


class _Place(NamedTuple):
    """A child of a stored layer, and what the live layer has at the same attribute or position."""

    path: str
    live: Any
    # Whether the file has it under another number, having left out a shared layer before it.
    is_shifted: bool = False


def by_state_path(root: Any, model: LiveModel, search: Search) -> Answer:
    """Match variables as Keras's own loader would, but go by the layers' names where the file has them."""
    tree_of = functools.cache(state_tree_of)
    if not any(map(tree_of, search.scope.sources)):
        return Answer({})

    def walk_from(layer: Any, checkpoint: Checkpoint, scope: str) -> Walk | None:
        tree = tree_of(checkpoint)
        start = tree.path_of(scope) if tree else None
        if tree is None or start is None:
            return None
        return _walk(layer, tree, start)

    return match_by_walking(root, model, search, walk_from)


def by_weight_number(search: Search) -> Answer:
    """Match a weight by its number, where the source has its layer's name but only numbers the weights."""
    layers_of = functools.cache(_variables_by_layer)

    def find(wanted: Wanted) -> Variable | None:
        checkpoint, stored_name = wanted.address
        stored_layer, _, leaf = stored_name.rpartition("/")
        weights = layers_of(checkpoint).get(stored_layer, {})
        if leaf != wanted.name.rpartition("/")[2] or "0" not in weights:
            return None
        return _numbered_weight(wanted.variable, wanted.owner, weights)

    return find_each(search, find)


def layers_along(layer: Any, tree: StateTree, path: str) -> Iterator[StoredLayer]:
    """Yield a layer that is stored under `path`, and each layer within it that the file has too."""
    return _layers_along(StoredLayer(layer, path), tree, set())


def _walk(root: Any, tree: StateTree, start: str) -> Walk:
    stored_layers = list(layers_along(root, tree, start))
    paths = {id(each.layer): each.path for each in stored_layers}

    def find(wanted: Wanted) -> Variable | None:
        if _has_adapter_apart(wanted):
            return None
        for name, owner in wanted.variable.owners.items():
            if id(owner) not in paths:
                continue
            if stored := _weight_among(tree.weights_at(paths[id(owner)]), wanted.variable, name):
                return stored
        return None

    taken = {stored for path in paths.values() for stored in tree.weights_at(path).values()}
    warnings = filter(None, (_describe_other_counts(each, tree, paths) for each in stored_layers))
    is_in_order = all(each.is_in_place for each in stored_layers)
    return Walk(find, taken | tree.nameless_below(start), is_in_order, list(warnings))


def _has_adapter_apart(wanted: Wanted) -> bool:
    """Tell whether the source has a LoRA adapter beside this kernel.

    `save` then has the kernel twice: alone under its name, and with the adapter merged in under its path.
    """
    layer, _, leaf = wanted.address.name.rpartition("/")
    return join(layer, f"lora_{leaf}_b") in wanted.address.checkpoint


def _layers_along(parent: StoredLayer, tree: StateTree, met: set[int]) -> Iterator[StoredLayer]:
    """Do the work of `layers_along`. `met` gathers the ids of the layers that were yielded."""
    met.add(id(parent.layer))
    yield parent
    by_name = {child.name: child for child in keras_private.sublayers_of(parent.layer)}
    stored_names = set(map(tree.name_of, tree.children_of(parent.path)))
    for place in _places_in(parent, tree, met):
        name = tree.name_of(place.path)
        live: Any = place.live if _goes_by_place(place, name, parent) else by_name.get(name)
        if not is_keras_layer(live):
            continue
        if name is None and live.name in stored_names:
            # The file has this layer elsewhere, under its name.
            continue
        is_in_place = live is place.live or not live.weights
        yield from _layers_along(StoredLayer(live, place.path, is_in_place), tree, met)


def _goes_by_place(place: _Place, stored_name: str | None, parent: StoredLayer) -> bool:
    """Tell whether a stored layer is matched by its place, because its name is absent or means nothing."""
    # The names within a stock layer differ between releases of Keras.
    if stored_name is None or is_stock(parent.layer) or place.is_shifted:
        return True
    # An attribute identifies a layer better than an automatic name, which differs between builds.
    is_attribute = place.path.rpartition("/")[0] == parent.path
    if not (is_attribute and is_keras_layer(place.live)):
        return False
    return without_number(stored_name) == without_number(place.live.name) == class_word(place.live)


def _places_in(parent: StoredLayer, tree: StateTree, met: set[int]) -> Iterator[_Place]:
    """Yield each stored child of a layer, with what the live layer has in its place.

    A shared layer is stored only where the writer met it first. So this goes in tf-keras's order of writing,
    and relies on the caller to add to `met` as it goes.
    """
    # For each attribute, or path to a list, the children stored there by their step within it.
    containers: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for child in tree.children_of(parent.path):
        *route, step = child.removeprefix(parent.path).strip("/").split("/")
        if route:
            containers[tuple(route)][step] = child
        else:
            containers[(step,)][""] = child
    for steps, children in sorted(containers.items(), reverse=True):
        held = _follow(parent.layer, steps)
        items = _items_by_step(held) if isinstance(held, list | tuple | Mapping) else {}
        placed = set()
        for place in _places_in_list(items, children, tree, met):
            placed.add(place.path)
            yield place
        for step, child in children.items():
            if child in placed:
                continue
            if not step:
                yield _Place(child, held)
            else:
                yield _Place(child, None if items else _follow(held, [step]))


def _places_in_list(
    items: Mapping[str, Any], children: Mapping[str, str], tree: StateTree, met: set[int]
) -> Iterator[_Place]:
    """Pair the items of a live list with the children that are stored for it. Both are keyed by their steps.

    Where a list holds a layer that was stored earlier, Keras 3 leaves a gap in the numbers, but tf-keras
    gives the number to the next layer.
    """
    live_counts = Counter(map(without_number, items))
    stored_counts = Counter(map(without_number, children))
    classes_without_gaps = {
        word
        for word, count in stored_counts.items()
        if count < live_counts[word] and all(_step_for(word, number) in children for number in range(count))
    }
    numbers: Counter[str] = Counter()
    for step, item in items.items():
        word = without_number(step)
        stored_step = step
        if word in classes_without_gaps:
            if id(item) in met and not tree.holds_names:
                continue
            stored_step = _step_for(word, numbers[word])
        numbers[word] += 1
        if stored_step in children:
            yield _Place(children[stored_step], item, stored_step != step)


def _follow(held: Any, steps: Iterable[str]) -> Any:
    """Return the live object to which some steps of a state path lead, or None."""
    for step in steps:
        if isinstance(held, list | tuple | Mapping):
            held = _items_by_step(held).get(step)
        elif step in ("layers", "_layer_checkpoint_dependencies"):
            held = getattr(held, "layers", None)
        else:
            # Keras 2 and 3 disagree on which attributes are private.
            found = (getattr(held, name, None) for name in (step, f"_{step}", step.lstrip("_")))
            held = next((value for value in found if value is not None), None)
    return held


def _items_by_step(container: Any) -> dict[str, Any]:
    """Return the items of a list or a mapping under the steps by which Keras stores them."""
    if isinstance(container, Mapping):
        container = container.values()
    counts: Counter[str] = Counter()
    items = {}
    for item in container:
        word = "container" if isinstance(item, list | tuple | dict) else class_word(item)
        items[_step_for(word, counts[word])] = item
        counts[word] += 1
    return items


def _step_for(word: str, number: int) -> str:
    return f"{word}_{number}" if number else word


def _describe_other_counts(parent: StoredLayer, tree: StateTree, paths: Mapping[int, str]) -> str | None:
    """Return a warning if a file without names has more or fewer layers of a class than the model."""
    children = tree.children_of(parent.path)
    within = {child: child.removeprefix(parent.path).lstrip("/") for child in children}
    stored_counts = Counter(
        without_number(child.rpartition("/")[2])
        for child in children
        if tree.name_of(child) is None and within[child].startswith("layers/")
    )
    # A layer that an attribute holds too is stored under that attribute, so the counts then say nothing.
    are_all_listed = all("/layers/" in f"/{within[child]}" for child in children if child != "optimizer")
    if not stored_counts or not are_all_listed:
        return None
    # A shared layer that is stored elsewhere does not count.
    here = {None, *children}
    live_counts = Counter(
        class_word(child)
        for child in getattr(parent.layer, "layers", ())
        if child.weights and paths.get(id(child)) in here
    )
    differing = [word for word, count in stored_counts.items() if live_counts[word] not in (0, count)]
    if not differing:
        return None
    return (
        f"{label_of(tree.checkpoint)} only numbers its layers, and has another number of "
        f"{abridge(differing)} than {parent.layer.name!r}. They were paired from the first on; pass `scope` "
        "if that is wrong."
    )


def _weight_among(weights: Mapping[str, Variable], variable: LiveVariable, name: str) -> Variable | None:
    """Find a variable among the weights that are stored for its layer, by its name or else by its number."""
    layer, leaf = variable.owners[name], name.rpartition("/")[2]
    by_leaf = {usual_leaf(stored.name.rpartition("/")[2], layer): stored for stored in weights.values()}
    if not leaf.isdigit() and usual_leaf(leaf, layer) in by_leaf:
        return by_leaf[usual_leaf(leaf, layer)]
    if not any(map(str.isdigit, by_leaf)):
        return None
    stored = _numbered_weight(variable, layer, weights)
    # A stored weight that is known by a name is not taken for one of another name.
    return stored if stored and stored.name.rpartition("/")[2].isdigit() else None


def _numbered_weight(variable: LiveVariable, layer: Any, weights: Mapping[str, Variable]) -> Variable | None:
    """Return the stored weight that has the number under which the layer would write this variable."""
    live_weights = keras_private.numbered_weights_of(layer)
    # With one weight more or fewer, the numbers could have shifted.
    if len(live_weights) != len(weights):
        return None
    for number, weight in live_weights.items():
        if weight is variable.first_shard:
            return weights.get(number)
    return None


def _variables_by_layer(checkpoint: Checkpoint) -> dict[str, dict[str, Variable]]:
    layers: dict[str, dict[str, Variable]] = defaultdict(dict)
    for name, stored in checkpoint.items():
        layer, _, leaf = name.rpartition("/")
        layers[layer][leaf] = stored
    return layers
