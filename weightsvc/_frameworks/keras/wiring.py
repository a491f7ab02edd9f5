"""Which layer feeds which in Sequential and functional models, be they live or stored as a config.

The code of any other layer or model cannot be looked into, so what it holds is not part of a wiring.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from weightsvc._base.names import join
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import derives_from, is_keras_model


class _Output(NamedTuple):
    """The output of a layer. The layer's own key stands for its input."""

    key: Hashable


class Wiring:
    """A graph of layers and operations. A live one's key is its id, and a stored one's is its scope."""

    def __init__(self) -> None:
        self._before: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._after: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._models: set[Hashable] = set()

    def __contains__(self, key: Hashable) -> bool:
        """Tell whether it is a layer within a model, and not itself a model that was looked into."""
        return key in self._before and key not in self._models

    def add_model(self, key: Hashable, inputs: Iterable[Hashable], outputs: Iterable[Hashable]) -> None:
        """Note the layers at which a model starts and ends. What feeds it is taken to feed all inputs."""
        self._models.add(key)
        for layer in inputs:
            self._connect(key, layer)
        for layer in outputs:
            self._connect(_Output(layer), _Output(key))

    def add_chain(self, key: Hashable, layers: list[Hashable]) -> None:
        self.add_model(key, layers[:1], layers[-1:])
        for feeder, layer in itertools.pairwise(layers):
            self.add_feeder(feeder, layer)

    def add_feeder(self, feeder: Hashable, layer: Hashable) -> None:
        self._connect(_Output(feeder), layer)

    def upstream_of(self, key: Hashable, stops_at: Callable[[Any], bool] | None = None) -> list[Hashable]:
        """Return the layers whose outputs reach a layer, in the order of the inputs at which they arrive."""
        found = []
        waiting, seen = [key], {key}
        while waiting:
            node = waiting.pop()
            earlier = self._before.get(node, [])
            if isinstance(node, _Output) and node.key not in self._models:
                found.append(node.key)
                earlier = [] if stops_at and stops_at(node.key) else [node.key]
            waiting += [other for other in reversed(earlier) if other not in seen]
            seen.update(earlier)
        return found

    def downstream_of(self, key: Hashable, stops_at: Callable[[Any], bool]) -> list[Hashable]:
        """Return the layers that a layer's output reaches, as far as and including those that stop it."""
        found = []
        waiting: list[Hashable] = [_Output(key)]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            later = self._after.get(node, [])
            if not isinstance(node, _Output) and node not in self._models:
                found.append(node)
                later = [] if stops_at(node) else [_Output(node)]
            waiting += [other for other in later if other not in seen]
            seen.update(later)
        return found

    def _connect(self, earlier: Hashable, later: Hashable) -> None:
        if earlier not in self._before[later]:
            self._before[later].append(earlier)
            self._after[earlier].append(later)


def wiring_of(layers: Iterable[Any]) -> Wiring:
    """Return the wiring of the Sequential and functional models among some live layers."""
    wiring = Wiring()
    for model in filter(is_keras_model, layers):
        if derives_from(model, "Sequential"):
            wiring.add_chain(id(model), list(map(id, model.layers)))
        elif derives_from(model, "Functional"):
            wiring.add_model(id(model), _makers_of(model.inputs), _makers_of(model.outputs))
            _add_calls(model, wiring)
    return wiring


def _add_calls(model: Any, wiring: Wiring) -> None:
    waiting = list(model.outputs)
    seen = set(map(id, model.inputs))
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        inputs = keras_private.inputs_behind(tensor)
        for feeder in _makers_of(inputs):
            wiring.add_feeder(feeder, id(keras_private.maker_of(tensor)))
        waiting += inputs


def _makers_of(tensors: Iterable[Any]) -> list[int]:
    return [id(keras_private.maker_of(tensor)) for tensor in tensors]


def entries_under(entry: Any, scope: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield a stored model's entry, and that of each layer which its config lists, each with its scope."""
    if _has_config(entry):
        yield scope, entry
        for name, child in _children_of(entry).items():
            yield from entries_under(child, join(scope, name))


def wiring_in(entries: Iterable[tuple[str, Mapping[str, Any]]]) -> Wiring:
    """Return the wiring of a stored model, given what `entries_under` has yielded for it."""
    wiring = Wiring()
    for scope, entry in entries:
        config, children = entry["config"], _children_of(entry)
        scopes: dict[str, Hashable] = {name: join(scope, name) for name in children}
        if "input_layers" in config:
            inputs, outputs = (
                _named_in(config.get(key), scopes) for key in ("input_layers", "output_layers")
            )
            wiring.add_model(scope, inputs, outputs)
            for name, child in children.items():
                for feeder in _named_in(child.get("inbound_nodes"), scopes):
                    wiring.add_feeder(feeder, scopes[name])
        elif entry.get("class_name") == "Sequential":
            wiring.add_chain(scope, list(scopes.values()))
    return wiring


def _has_config(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("config"), dict)


def _children_of(entry: Mapping[str, Any]) -> dict[str, Any]:
    listed = entry["config"].get("layers")
    children = filter(_has_config, listed if isinstance(listed, list) else ())
    return {str(child.get("name") or child["config"].get("name")): child for child in children}


def _named_in(nest: Any, scopes: Mapping[str, Hashable]) -> Iterator[Hashable]:
    """Yield the layers that a nest refers to. Keras writes a tensor as [layer's name, call, output]."""
    if isinstance(nest, dict):
        nest = list(nest.values())
    if not isinstance(nest, list):
        return
    if len(nest) > 1 and isinstance(nest[0], str) and isinstance(nest[1], int) and nest[0] in scopes:
        yield scopes[nest[0]]
    for item in nest:
        yield from _named_in(item, scopes)
