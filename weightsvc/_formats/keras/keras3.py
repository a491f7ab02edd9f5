"""The HDF5 layout of Keras 3.

Each layer has a group `PATH/vars`, with its name as an attribute and its weights numbered within. A path
leads through attributes and lists; in a list, a layer goes by its class.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from weightsvc._base.names import KERAS_LAYOUT, MODEL_CONFIG, join, snake_case
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, variables_by_key, whole_of
from weightsvc._formats.exporting import is_from
from weightsvc._formats.json_text import parse_object
from weightsvc._formats.keras.datasets import Contents, Dataset, Description

# Keras 3 numbers a layer's weights. For stock layers, their class says what each number is.


_CELLS = r"(lstm|gru|simple_rnn|conv_lstm)_cell"
# The last may be absent only where it is "bias".
_WEIGHTS = {
    r"(einsum_)?dense|(depthwise_)?conv\dd(_transpose)?": ("kernel", "bias"),
    r"separable_conv\dd": ("depthwise_kernel", "pointwise_kernel", "bias"),
    _CELLS: ("kernel", "recurrent_kernel", "bias"),
    "embedding": ("embeddings",),
    "normalization": ("mean", "variance", "count"),
    "rms_normalization": ("scale",),
    "p_re_lu": ("alpha",),
}
# The class of a parent, and an attribute of it, give the class of the sublayer.
_SUBLAYERS = {
    r"(multi_head|grouped_query)_attention/_?(query|key|value|output)_dense": "einsum_dense",
    r"(lstm|gru|simple_rnn)/cell": "lstm_cell",
    r"conv_lstm\dd/cell": "conv_lstm_cell",
    r"grav_net/(features|coordinates|output)_dense": "dense",
}
_GAMMA_AND_BETA = ("batch_normalization", "layer_normalization", "group_normalization")


def sublayer_class(parent_class: str | None, attribute: str, name: str | None) -> str | None:
    # A recurrent layer gives its cell a fixed name, also inside Bidirectional.
    if attribute == "cell" and name and re.fullmatch(_CELLS, name):
        return name
    return next(
        (kind for path, kind in _SUBLAYERS.items() if re.fullmatch(path, f"{parent_class}/{attribute}")), None
    )


def leaf_names(layer_class: str | None, weights: Mapping[str, Dataset], config: Any) -> dict[str, str]:
    """Map positions to names, as far as those are certain."""
    positions = list(map(str, range(len(weights))))
    if layer_class is None or list(weights) != positions:
        return {}
    if layer_class in _GAMMA_AND_BETA:
        return dict(zip(positions, _normalization(layer_class, len(weights), config), strict=False))
    names = next((names for kind, names in _WEIGHTS.items() if re.fullmatch(kind, layer_class)), ())
    fits = len(weights) == len(names) or (len(weights) == len(names) - 1 and names[-1] == "bias")
    # A quantized layer has other weights, in an order of its own.
    return dict(zip(positions, names, strict=False)) if fits and "float" in weights["0"].dtype else {}


def _normalization(layer_class: str, count: int, config: Any) -> list[str]:
    statistics = ["moving_mean", "moving_variance"] if layer_class == "batch_normalization" else []
    match count - len(statistics):
        case 0:
            return statistics
        case 2:
            return ["gamma", "beta", *statistics]
        case 1 if config is None:
            # center=False and scale=False write files that look the same.
            return ["0", *statistics]
        case 1:
            return [
                "gamma" if config.get("scale", True) or config.get("rms_scaling") else "beta",
                *statistics,
            ]
    return []


ORIGIN = "keras3"
VARS = "vars"

_LISTS_OF_LAYERS = ("layers", "_layer_checkpoint_dependencies")
_OPTIMIZER = "optimizer"


def recognises(contents: Contents) -> bool:
    holders = {key.rpartition("/")[0].rpartition("/")[2] for key in contents.datasets}
    return holders == {VARS} and (
        VARS in contents.groups or any(g in contents.groups for g in _LISTS_OF_LAYERS)
    )


def layer_names(contents: Contents) -> dict[str, str | None]:
    """Map the path of each layer to its name. Releases before 3.6 wrote no names."""
    names = {
        _parent(path): group.attrs.get("name")
        for path, group in contents.groups.items()
        if path.rpartition("/")[2] == VARS
    }
    return {path: name if isinstance(name, str) else None for path, name in names.items()}


def describe(
    layers: Mapping[str, str | None], datasets: Mapping[str, Dataset], bookkeeping: Mapping[str, bytes]
) -> Description:
    model = parse_object(bookkeeping[MODEL_CONFIG], "The Keras config") if MODEL_CONFIG in bookkeeping else {}
    tree = Tree(layers, model)
    by_group: dict[str, dict[str, Dataset]] = defaultdict(dict)
    for key in sorted(datasets, key=_natural_order):
        by_group[_parent(key)][key.rpartition("/")[2]] = datasets[key]
    names: dict[str, str] = {}
    for group, weights in by_group.items():
        path = _parent(group)
        if path not in layers or group != join(path, VARS):
            names |= {join(group, leaf): join(group, leaf) for leaf in weights}
            continue
        leaves = leaf_names(tree.class_of(path), weights, tree.config_of(path))
        names |= {join(group, leaf): join(tree.scope_of(path), leaves.get(leaf, leaf)) for leaf in weights}
    return Description(ORIGIN, names, {**bookkeeping, KERAS_LAYOUT: encode_layout(layers)})


def encode_layout(layers: Mapping[str, str | None]) -> bytes:
    """Keras looks for the groups of layers without weights, too."""
    return json.dumps({"layers": layers}, sort_keys=True).encode()


class Tree:
    def __init__(self, layers: Mapping[str, str | None], model: Mapping[str, Any]) -> None:
        self._layers, self._configured = layers, dict(_configured_layers(model, ""))

    def config_of(self, path: str) -> dict[str, Any] | None:
        return self._configured[path]["config"] if path in self._configured else None

    def scope_of(self, path: str) -> str:
        if path in ("", _OPTIMIZER):
            return path
        parent, _, segment = path.rpartition("/")
        if path not in self._layers:
            return self.scope_of(parent)
        name = self.name_of(path)
        return join(self.scope_of(parent), segment if name is None else name)

    def name_of(self, path: str) -> str | None:
        name = self._layers[path] or (self.config_of(path) or {}).get("name")
        return name if isinstance(name, str) else None

    def name_in_graph(self, path: str) -> Any:
        """A functional model names each of its layers, even one whose own config leaves the name out."""
        return self._configured.get(path, {}).get("name")

    def class_of(self, path: str) -> str | None:
        """Return the class in snake case, if it is certain."""
        parent, _, segment = path.rpartition("/")
        if not path:
            return None
        if parent in self._layers or not parent:
            return sublayer_class(self.class_of(parent), segment, self._layers.get(path))
        module = str(self._configured.get(path, {}).get("module") or "keras")
        # Somebody's own class may be called Dense too.
        return (
            re.sub(r"_\d+\Z", "", segment) if module.startswith(("keras", "tf_keras", "weightsvc")) else None
        )


def _configured_layers(model: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the path and the entry of each layer that a model's config lists."""
    layers = model["config"].get("layers") if isinstance(model.get("config"), dict) else None
    seen: Counter[str] = Counter()
    for layer in layers if isinstance(layers, list) else ():
        if isinstance(layer, dict) and isinstance(layer.get("config"), dict):
            if ".ops." in str(layer.get("module")):
                continue
            words = snake_case(str(layer.get("class_name")))
            place = join(path, f"layers/{words}_{seen[words]}" if seen[words] else f"layers/{words}")
            seen[words] += 1
            yield place, layer
            yield from _configured_layers(layer, place)


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _natural_order(key: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), key)


# The layers of a checkpoint from a .keras or .weights.h5 file, by the paths under which Keras finds them.


class StateTree:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, whole = checkpoint, whole_of(checkpoint)
        self._layers = {
            _with_slashes(path): name
            for path, name in json.loads(whole[KERAS_LAYOUT][...].item())["layers"].items()
        }
        # Those that a config gives are not in the weights' file itself.
        self.holds_names = any(self._layers.values())
        is_named = all(name for path, name in self._layers.items() if path)
        config = {} if is_named or MODEL_CONFIG not in whole else json.loads(whole[MODEL_CONFIG][...].item())
        self._tree = Tree(self._layers, config)
        self._weights: dict[str, dict[str, Variable]] = defaultdict(dict)
        for key, variable in variables_by_key(checkpoint, hidden=False).items():
            path, is_in_layer, number = f"/{_with_slashes(key)}".rpartition(f"/{VARS}/")
            if is_in_layer:
                self._weights[path[1:]][number] = variable
        self._children = defaultdict(list)
        for path in filter(None, self._layers):
            parent = path.rpartition("/")[0]
            while parent and parent not in self._layers:
                parent = parent.rpartition("/")[0]
            self._children[parent].append(path)

    def children_of(self, path: str) -> list[str]:
        return self._children.get(path, [])

    def name_of(self, path: str) -> str | None:
        """Return the layer's name if the file really holds it."""
        return self._tree.name_of(path)

    def weights_at(self, path: str) -> dict[str, Variable]:
        """Return a layer's own weights, by their numbers."""
        return self._weights.get(path, {})

    def path_of(self, scope: str) -> str | None:
        """Return the path of the one layer that is listed under a scope."""
        found = self._paths_by_scope.get(scope, []) if scope else [""]
        return found[0] if len(found) == 1 else None

    def nameless_below(self, path: str, is_nameless: bool = False) -> set[Variable]:
        """Return the weights whose names, below `path`, hold a place in a list where a name would be."""
        found = set(self.weights_at(path).values()) if is_nameless else set()
        for child in self.children_of(path):
            is_numbered = self.name_of(child) is None and child.rpartition("/")[0] != path
            found |= self.nameless_below(child, is_nameless or is_numbered)
        return found

    @cached_property
    def _paths_by_scope(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._layers:
            paths[scope := self._tree.scope_of(path)].append(path)
            if self.name_of(path) is None and isinstance(name := self._tree.name_in_graph(path), str):
                paths[join(scope.rpartition("/")[0], name)].append(path)
        return paths


def state_tree_of(checkpoint: Checkpoint) -> StateTree | None:
    whole = whole_of(checkpoint)
    return StateTree(checkpoint) if is_from(whole, ORIGIN) and KERAS_LAYOUT in whole else None


def _with_slashes(path: str) -> str:
    """tf-keras joins paths as the system does."""
    return path.replace("\\", "/")
