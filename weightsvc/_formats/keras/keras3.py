"""The HDF5 layout of Keras 3.

Each layer has a group `PATH/vars`, which holds its weights under the numbers 0, 1 and so on, and its name as
an attribute. The path is how Keras reaches the layer from the model: through attributes and lists. In a list
a layer goes by its class and a count, as in `layers/dense_1`, whatever its name is.

`describe` turns such keys into names like `encoder/kernel`, where that is certain. `StateTree` gives the
paths back to code that restores a live model in the way that Keras does.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from weightsvc._base.names import KERAS_LAYOUT, MODEL_CONFIG, join, snake_case
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, variables_by_key, whole_of
from weightsvc._formats.format import is_from
from weightsvc._formats.headers import parse_object
from weightsvc._formats.keras.hdf5 import Contents, Dataset, Description

ORIGIN = "keras3"
VARS = "vars"
# The attributes of groups that the layout keeps.
ATTRIBUTES = re.compile("name")
# The attributes in which a model keeps its list of layers.
_LISTS_OF_LAYERS = ("layers", "_layer_checkpoint_dependencies")
_OPTIMIZER = "optimizer"

_CELLS = r"(lstm|gru|simple_rnn|conv_lstm)_cell"
# The weights of stock layers in their order, by a pattern for the class. A final bias may be absent.
_WEIGHT_NAMES = {
    r"(einsum_)?dense|(depthwise_)?conv\dd(_transpose)?": ("kernel", "bias"),
    r"separable_conv\dd": ("depthwise_kernel", "pointwise_kernel", "bias"),
    _CELLS: ("kernel", "recurrent_kernel", "bias"),
    "embedding": ("embeddings",),
    "normalization": ("mean", "variance", "count"),
    "rms_normalization": ("scale",),
    "p_re_lu": ("alpha",),
}
# In these classes, gamma and beta are each optional.
_CLASSES_WITH_GAMMA_AND_BETA = ("batch_normalization", "layer_normalization", "group_normalization")
# The class of a layer that another holds in an attribute, by a pattern for PARENT_CLASS/ATTRIBUTE.
_SUBLAYER_CLASSES = {
    r"(multi_head|grouped_query)_attention/_?(query|key|value|output)_dense": "einsum_dense",
    r"(lstm|gru|simple_rnn)/cell": "lstm_cell",
    r"conv_lstm\dd/cell": "conv_lstm_cell",
    r"grav_net/(features|coordinates|output)_dense": "dense",
}


def recognises(contents: Contents) -> bool:
    group_names = {_last_segment(_parent(key)) for key in contents.datasets}
    has_model = any(group in contents.groups for group in (VARS, *_LISTS_OF_LAYERS))
    return group_names == {VARS} and has_model


def layer_names(contents: Contents) -> dict[str, str | None]:
    """Map the path of each layer to its name, or to None. Releases before 3.6 wrote no names."""
    names = {}
    for path, group in contents.groups.items():
        if _last_segment(path) == VARS:
            name = group.attrs.get("name")
            names[_parent(path)] = name if isinstance(name, str) else None
    return names


def describe(
    layers: Mapping[str, str | None], datasets: Mapping[str, Dataset], bookkeeping: Mapping[str, bytes]
) -> Description:
    """Name the datasets, given the result of `layer_names`. The bookkeeping may hold the model's config."""
    config = {}
    if MODEL_CONFIG in bookkeeping:
        config = parse_object(bookkeeping[MODEL_CONFIG], "The Keras config")
    known = _Layers(layers, config)
    by_group: dict[str, dict[str, Dataset]] = defaultdict(dict)
    for key in sorted(datasets, key=_natural_order):
        by_group[_parent(key)][_last_segment(key)] = datasets[key]

    names: dict[str, str] = {}
    for group, weights in by_group.items():
        path = _parent(group)
        if path in layers and _last_segment(group) == VARS:
            scope = known.scope_of(path)
            dtypes = {number: dataset.dtype for number, dataset in weights.items()}
            weight_names = names_of_weights(known.class_of(path), dtypes, known.config_of(path))
        else:
            scope, weight_names = group, {}
        for number in weights:
            names[join(group, number)] = join(scope, weight_names.get(number, number))
    return Description(ORIGIN, names, {**bookkeeping, KERAS_LAYOUT: encode_layout(layers)})


def encode_layout(layers: Mapping[str, str | None]) -> bytes:
    """Return the paths and names of all layers as JSON. Keras needs even those without weights to load."""
    return json.dumps({"layers": layers}, sort_keys=True).encode()


# What the numbers of a layer's weights stand for.


def names_of_weights(layer_class: str | None, dtypes: Mapping[str, str], config: Any) -> dict[str, str]:
    """Map the numbers of a layer's weights to their names, as far as its class makes those certain."""
    numbers = [str(number) for number in range(len(dtypes))]
    if layer_class is None or list(dtypes) != numbers:
        return {}
    if layer_class in _CLASSES_WITH_GAMMA_AND_BETA:
        return dict(zip(numbers, _normalization_weights(layer_class, len(dtypes), config), strict=False))
    # A quantised layer has other weights, in an order of its own.
    if "float" not in dtypes["0"]:
        return {}
    for pattern, names in _WEIGHT_NAMES.items():
        if re.fullmatch(pattern, layer_class):
            lacks_only_bias = names[len(dtypes) :] == ("bias",)
            if len(dtypes) == len(names) or lacks_only_bias:
                return dict(zip(numbers, names, strict=False))
    return {}


def _normalization_weights(layer_class: str, count: int, config: Any) -> list[str]:
    statistics = ["moving_mean", "moving_variance"] if layer_class == "batch_normalization" else []
    match count - len(statistics):
        case 0:
            return statistics
        case 2:
            return ["gamma", "beta", *statistics]
        case 1 if config is None:
            # center=False and scale=False write files that look the same, so the number stays.
            return ["0", *statistics]
        case 1 if config.get("scale", True) or config.get("rms_scaling"):
            return ["gamma", *statistics]
        case 1:
            return ["beta", *statistics]
    return []


# The layers, by their paths.


class _Layers:
    """What the file of weights and the model's config, if there is one, tell about the layer at each path."""

    def __init__(self, names: Mapping[str, str | None], model_config: Mapping[str, Any]) -> None:
        self._names = names
        self._config_entries = dict(_config_entries(model_config, ""))

    def config_of(self, path: str) -> dict[str, Any] | None:
        entry = self._config_entries.get(path)
        return entry["config"] if entry else None

    def name_of(self, path: str) -> str | None:
        name = self._names[path] or (self.config_of(path) or {}).get("name")
        return name if isinstance(name, str) else None

    def name_in_graph(self, path: str) -> str | None:
        """Return a functional model's name for a layer, which it has even if the layer's config has none."""
        name = self._config_entries.get(path, {}).get("name")
        return name if isinstance(name, str) else None

    def scope_of(self, path: str) -> str:
        """Return the names of the layers along a path. A layer without a name keeps its segment."""
        if path in ("", _OPTIMIZER):
            return path
        parent, _, segment = path.rpartition("/")
        # A list is no layer, and adds nothing to the scope.
        if path not in self._names:
            return self.scope_of(parent)
        name = self.name_of(path)
        return join(self.scope_of(parent), segment if name is None else name)

    def class_of(self, path: str) -> str | None:
        """Return a layer's class in snake case, or None if that is not certain."""
        if not path:
            return None
        parent, _, segment = path.rpartition("/")
        is_attribute = not parent or parent in self._names
        if is_attribute:
            return _sublayer_class(self.class_of(parent), segment, self._names.get(path))
        # Somebody's own class may be called Dense too.
        module = str(self._config_entries.get(path, {}).get("module") or "keras")
        if not module.startswith(("keras", "tf_keras", "weightsvc")):
            return None
        return re.sub(r"_\d+\Z", "", segment)


def _sublayer_class(parent_class: str | None, attribute: str, name: str | None) -> str | None:
    # A recurrent layer names its cell after the cell's class, also inside Bidirectional.
    if attribute == "cell" and name and re.fullmatch(_CELLS, name):
        return name
    for pattern, layer_class in _SUBLAYER_CLASSES.items():
        if re.fullmatch(pattern, f"{parent_class}/{attribute}"):
            return layer_class
    return None


def _config_entries(model: Mapping[str, Any], path: str) -> Iterator[tuple[str, Any]]:
    """Yield the path and the entry of each layer that a model's config lists, at any depth."""
    config = model.get("config")
    if not isinstance(config, dict) or not isinstance(config.get("layers"), list):
        return
    seen: Counter[str] = Counter()
    for entry in config["layers"]:
        if not isinstance(entry, dict) or not isinstance(entry.get("config"), dict):
            continue
        # A functional model lists its operations too, but they are not among its layers.
        if ".ops." in str(entry.get("module")):
            continue
        layer_class = snake_case(str(entry.get("class_name")))
        segment = f"{layer_class}_{seen[layer_class]}" if seen[layer_class] else layer_class
        seen[layer_class] += 1
        layer_path = join(path, f"layers/{segment}")
        yield layer_path, entry
        yield from _config_entries(entry, layer_path)


def state_tree_of(checkpoint: Checkpoint) -> "StateTree | None":
    """Return a checkpoint's layers by their paths, or None unless it came from a file in this layout."""
    whole = whole_of(checkpoint)
    return StateTree(checkpoint) if is_from(whole, ORIGIN) and KERAS_LAYOUT in whole else None


class StateTree:
    """The layers of a checkpoint and their variables, by the paths under which Keras finds them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        whole = whole_of(checkpoint)
        layout = json.loads(whole[KERAS_LAYOUT][...].item())
        names = {_with_slashes(path): name for path, name in layout["layers"].items()}
        self._paths = list(names)
        # Whether the file of weights has names itself. Those that only the config gives do not count.
        self.holds_names = any(names.values())

        config = {}
        lacks_a_name = any(path and not name for path, name in names.items())
        if lacks_a_name and MODEL_CONFIG in whole:
            config = json.loads(whole[MODEL_CONFIG][...].item())
        self._layers = _Layers(names, config)

        self._weights: dict[str, dict[str, Variable]] = defaultdict(dict)
        for key, variable in variables_by_key(checkpoint, hidden=False).items():
            # The leading slash lets the model's own weights match too, under the path "".
            path, is_in_layer, number = f"/{_with_slashes(key)}".rpartition(f"/{VARS}/")
            if is_in_layer:
                self._weights[path.removeprefix("/")][number] = variable

        self._children: dict[str, list[str]] = defaultdict(list)
        for path in filter(None, names):
            parent = _parent(path)
            while parent and parent not in names:
                parent = _parent(parent)
            self._children[parent].append(path)

    def children_of(self, path: str) -> list[str]:
        """Return the paths of the layers that a layer holds, in attributes or in lists."""
        return self._children.get(path, [])

    def name_of(self, path: str) -> str | None:
        """Return a layer's name if the file or its config really holds it."""
        return self._layers.name_of(path)

    def scope_of(self, path: str) -> str:
        """Return the scope under which the variables of the layer at a path are listed."""
        return self._layers.scope_of(path)

    def weights_at(self, path: str) -> dict[str, Variable]:
        """Return a layer's own weights, by their numbers."""
        return self._weights.get(path, {})

    def path_of(self, scope: str) -> str | None:
        """Return the path of the layer that has this scope, or None unless there is exactly one."""
        if not scope:
            return ""
        paths = self._paths_by_scope.get(scope, [])
        return paths[0] if len(paths) == 1 else None

    def nameless_below(self, path: str, is_nameless: bool = False) -> set[Variable]:
        """Return the weights below `path` whose names only look like names.

        They belong to a layer in a list whose name the file lacks, so `dense_1` means "the second Dense".
        """
        found = set(self.weights_at(path).values()) if is_nameless else set()
        for child in self.children_of(path):
            is_in_list = _parent(child) != path
            is_only_numbered = is_in_list and self.name_of(child) is None
            found |= self.nameless_below(child, is_nameless or is_only_numbered)
        return found

    @cached_property
    def _paths_by_scope(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._paths:
            scope = self._layers.scope_of(path)
            paths[scope].append(path)
            name_in_graph = self._layers.name_in_graph(path)
            if self.name_of(path) is None and name_in_graph is not None:
                paths[join(_parent(scope), name_in_graph)].append(path)
        return paths


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _last_segment(path: str) -> str:
    return path.rpartition("/")[2]


def _natural_order(key: str) -> str:
    """Return a sort key that puts 9 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), key)


def _with_slashes(path: str) -> str:
    """Replace the backslashes with which tf-keras joins paths on Windows."""
    return path.replace("\\", "/")
