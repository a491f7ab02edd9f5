"""Matching the variables in .keras and .weights.h5 files.

Keras stores each layer under its state path, which is the chain of attributes and lists that leads to it. In
a list, a layer is called by its class and a count, so `layers/dense_1` is no name, but the second Dense.
Within a layer, the weights are numbered. Newer files also hold each layer's real name, and that decides.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightsvc._base.names import join
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._formats.keras.keras3 import StateTree, state_tree_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import class_word, is_keras_layer, is_stock
from weightsvc._frameworks.keras.layers import layers_under
from weightsvc._frameworks.keras.matchers.by_spelling import usual_leaf
from weightsvc._frameworks.keras.matchers.counterparts import Candidate, Counterparts, Walk, match_by_walking
from weightsvc._restore.matching import Answer, Search, Wanted, find_each
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.scopes import number_of, without_number


class StoredLayer(NamedTuple):
    """A live layer, and the state path under which a file has its weights."""

    layer: Any
    path: str
    # False if the layer was found by its name, in another place than it has in the model.
    is_in_place: bool = True


class _Visit(NamedTuple):
    """What a StoredLayer says, and how the layer was reached. A shared one may be reached more than once."""

    layer: Any
    path: str
    # The layer's scope in the model.
    scope: str = ""
    is_in_place: bool = True
    # False if it was found by its name, or lies within a layer that was.
    is_by_place: bool = True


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
    # For each source, the ids of the layers that are to get something from it.
    wanted_from = defaultdict(set)
    for wanted in search.wanted:
        wanted_from[wanted.address.checkpoint].add(id(wanted.owner))

    def walk_from(start: Counterparts) -> Walk | None:
        tree = tree_of(start.checkpoint)
        path = tree.path_of(start.stored_scope) if tree else None
        if tree is None or path is None:
            return None
        top = _Visit(start.layer, path, start.scope)
        return _walk(top, tree, search.scope.stored_names_within(start.scope), wanted_from[start.checkpoint])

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
    for visit in _visits_from(_Visit(layer, path), tree, {}, set()):
        yield StoredLayer(visit.layer, visit.path, visit.is_in_place)


def _walk(top: _Visit, tree: StateTree, stored_names: Mapping[str, str], to_restore: set[int]) -> Walk:
    """Match the variables below a layer. `to_restore` has the ids of the layers that are wanted."""
    visits = list(_visits_from(top, tree, stored_names, set()))
    visits_by_layer = defaultdict(list)
    for visit in visits:
        visits_by_layer[id(visit.layer)].append(visit)

    def find(wanted: Wanted) -> list[Candidate]:
        if _has_adapter_apart(wanted):
            return []
        candidates = {}
        for name, owner in wanted.variable.owners.items():
            for visit in visits_by_layer.get(id(owner), ()):
                if stored := _weight_among(tree.weights_at(visit.path), wanted.variable, name):
                    candidates[stored] = Candidate(stored, visit.scope, visit.is_by_place)
        return list(candidates.values())

    taken = {stored for visit in visits for stored in tree.weights_at(visit.path).values()}
    is_in_order = all(visit.is_in_place for visit in visits)
    doubts = _doubts_about_counts(visits, tree, to_restore)
    return Walk(find, taken | tree.nameless_below(top.path), is_in_order, doubts)


def _has_adapter_apart(wanted: Wanted) -> bool:
    """Tell whether the source has a LoRA adapter beside this kernel.

    `save` then has the kernel twice: alone under its name, and with the adapter merged in under its path.
    """
    layer, _, leaf = wanted.address.name.rpartition("/")
    return join(layer, f"lora_{leaf}_b") in wanted.address.checkpoint


def _visits_from(
    parent: _Visit, tree: StateTree, stored_names: Mapping[str, str], met: set[int]
) -> Iterator[_Visit]:
    """Yield a layer, and each layer within it that the file has too.

    `stored_names` renames the layers that the file numbers otherwise. `met` gathers the ids of those yielded.
    """
    met.add(id(parent.layer))
    yield parent
    sublayers = keras_private.sublayers_of(parent.layer)
    by_name = {stored_names.get(child.name, child.name): child for child in sublayers}
    names_in_file = set(map(tree.name_of, tree.children_of(parent.path)))
    for place in _places_in(parent, tree, met):
        name = tree.name_of(place.path)
        goes_by_place = _goes_by_place(place, name, parent)
        live: Any = place.live if goes_by_place else by_name.get(name)
        if live is None and _is_held_twice(place, parent):
            live = place.live
        if not is_keras_layer(live):
            continue
        if name is None and live.name in names_in_file:
            # The file has this layer elsewhere, under its name.
            continue
        is_in_place = live is place.live or not live.weights
        is_by_place = parent.is_by_place and goes_by_place
        visit = _Visit(live, place.path, join(parent.scope, live.name), is_in_place, is_by_place)
        yield from _visits_from(visit, tree, stored_names, met)


def _is_held_twice(place: _Place, parent: _Visit) -> bool:
    """Tell whether the place is one of several attributes in which a live layer holds the same sublayer."""
    if place.path.rpartition("/")[0] != parent.path or not is_keras_layer(place.live):
        return False
    return sum(held is place.live for held in vars(parent.layer).values()) > 1


def _goes_by_place(place: _Place, stored_name: str | None, parent: _Visit) -> bool:
    """Tell whether a stored layer is matched by its place, because its name is absent or means nothing."""
    # The names within a stock layer differ between releases of Keras.
    if stored_name is None or is_stock(parent.layer) or place.is_shifted:
        return True
    # An attribute identifies a layer better than an automatic name, which differs between builds.
    is_attribute = place.path.rpartition("/")[0] == parent.path
    if not (is_attribute and is_keras_layer(place.live)):
        return False
    return without_number(stored_name) == without_number(place.live.name) == class_word(place.live)


def _places_in(parent: _Visit, tree: StateTree, met: set[int]) -> Iterator[_Place]:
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


def _doubts_about_counts(visits: Sequence[_Visit], tree: StateTree, to_restore: set[int]) -> dict[int, str]:
    """Return a doubt for each layer in a list of which a file without names has more or fewer than the model.

    Keras pairs the layers of a class from the first on. That stands only if their shapes allow nothing else.
    """
    layers_by_path = {visit.path: visit.layer for visit in visits}
    reached = {id(visit.layer) for visit in visits}
    doubts: dict[int, str] = {}
    for parent in visits:
        for (route, word), paths in _nameless_rows_in(parent.path, tree).items():
            paired = [path for path in paths if path in layers_by_path]
            held = _follow(parent.layer, route.split("/"))
            if not paired or not isinstance(held, list | tuple | Mapping):
                continue
            items = [item for step, item in _items_by_step(held).items() if without_number(step) == word]
            unpaired = [item for item in items if id(item) not in reached and _ids_within(item) & to_restore]
            surplus = [_stored_shapes(path, tree) for path in paths if path not in layers_by_path]
            surplus = list(filter(None, [*surplus, *map(_live_shapes, unpaired)]))
            if not surplus:
                continue
            shapes = [_stored_shapes(path, tree) for path in paired]
            all_fit = shapes == [_live_shapes(layers_by_path[path]) for path in paired]
            # Any other pairing in order would put one of the surplus layers in the place of the last.
            last = next(filter(None, reversed(shapes)), None)
            if all_fit and last not in surplus:
                continue
            reason = (
                f"has no name in the source, which has {len(paths)} of {word!r} for the model's {len(items)}"
            )
            for layer in (*map(layers_by_path.get, paired), *unpaired):
                doubts |= dict.fromkeys(_ids_within(layer), reason)
    return doubts


def _nameless_rows_in(parent: str, tree: StateTree) -> dict[tuple[str, str], list[str]]:
    """Return the paths of the nameless layers in a layer's lists, in order, by their list and their class."""
    rows = defaultdict(list)
    for path in sorted(tree.children_of(parent), key=number_of):
        route, _, step = path.removeprefix(parent).strip("/").rpartition("/")
        if route and tree.name_of(path) is None:
            rows[route, without_number(step)].append(path)
    return rows


def _ids_within(layer: Any) -> set[int]:
    return {id(each) for _, each in layers_under(layer)} if is_keras_layer(layer) else set()


def _live_shapes(layer: Any) -> list[Shape]:
    # tf-keras also lists a lookup table as a weight.
    return sorted(tuple(weight.shape) for weight in layer.weights if hasattr(weight, "assign"))


def _stored_shapes(path: str, tree: StateTree) -> list[Shape]:
    shapes = [stored.shape for stored in tree.weights_at(path).values()]
    for child in tree.children_of(path):
        shapes += _stored_shapes(child, tree)
    return sorted(shapes)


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
