"""Rebuilds one of HGCalML's networks from the Keras 2 config in its file.

The config has an entry for each layer, with its class, its settings and an "inbound node" for each call of
it. A node holds the call's arguments, nested as the layer took them. Keras 2 writes each tensor in it as
[name of a layer, number of its call, number of its output], and appends the keywords of the call.
"""

import graphlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of
from weightsvc._gnn.hgcalml import catalog, weights
from weightsvc._gnn.hgcalml.model import DictModel
from weightsvc._gnn.hgcalml.wiring import Call, Wiring, call_of, tensor_name

# A layer's entry in the config.
Entry = Mapping[str, Any]

_FUNCTIONAL_CLASSES = ("DictModel", "Functional", "Model")


def is_hgcalml_model(config: Mapping[str, Any], custom_objects: Mapping[str, Any]) -> bool:
    """Whether the config of a Keras 2 file has a class of HGCalML's that the user has not supplied."""
    graph = config["config"]
    # The config of an early Sequential is only the list of its layers.
    entries = graph.get("layers", ()) if isinstance(graph, dict) else graph
    class_names = [config["class_name"], *(entry["class_name"] for entry in entries)]
    return any(
        (name == "DictModel" or catalog.is_hgcalml_class(name)) and not _is_supplied(name, custom_objects)
        for name in class_names
    )


def load_hgcalml_model(
    checkpoint: Checkpoint, config: Mapping[str, Any], custom_objects: Mapping[str, Any]
) -> Any:
    """Return the model with its weights: a DictModel, unless the user supplies a class for the model."""
    graph = config["config"]
    users_model_class = keras.saving.get_registered_object(config["class_name"], custom_objects)
    entries = {}
    for entry in graph["layers"]:
        name = entry["config"].setdefault("name", entry.get("name"))
        entries[name] = entry

    layers, faults = _make_layers(entries.values(), custom_objects)
    is_users_functional = users_model_class and "input_layers" in graph
    if config["class_name"] not in _FUNCTIONAL_CLASSES and not is_users_functional:
        faults = {f"the class {config['class_name']}": [graph.get("name")], **faults}
    if faults:
        listed = "".join(f"\n  {fault}, in {abridge(names, 3)}" for fault, names in faults.items())
        raise FormatError(
            f"{label_of(checkpoint)} has what weightsvc does not implement of HGCalML:{listed}\n"
            "Pass classes of your own for these in `custom_objects`."
        )

    wiring = _wiring_of(graph, entries, layers, custom_objects)
    if users_model_class:
        inputs, outputs = wiring.connect()
        model = users_model_class(inputs=inputs, outputs=outputs, name=graph["name"])
    else:
        model = DictModel(wiring, name=graph["name"])
    weights.assign(weights.pair_model_weights(layers, checkpoint))
    return model


def _is_supplied(class_name: str, custom_objects: Mapping[str, Any]) -> bool:
    """Whether the user has passed or registered a class of this name."""
    return keras.saving.get_registered_object(class_name, custom_objects) is not None


# The layers.


def _make_layers(
    entries: Iterable[Entry], custom_objects: Mapping[str, Any]
) -> tuple[list[Any], dict[str, list[str]]]:
    """Return the layers, and for each thing that is not implemented the names of the layers that have it."""
    layers = []
    faults = defaultdict(list)
    for entry in entries:
        if entry["class_name"] == "InputLayer":
            continue
        layer, unsupported = _make_layer(entry, custom_objects)
        if layer is not None:
            layers.append(layer)
        for fault in unsupported:
            faults[fault].append(entry["config"]["name"])
    return layers, faults


def _make_layer(entry: Entry, custom_objects: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Return the layer or None, and a phrase for each thing about it that is not implemented."""
    class_name = entry["class_name"]
    config = dict(entry["config"])
    keywords: dict[str, Any] = {}
    for node in entry.get("inbound_nodes", ()):
        keywords |= _keywords_in(node)
    if class_name == "SlicingOpLambda":
        index = _index_of(keywords.get("slice_spec", {}))
        if index is not None:
            config["index"] = index
    faults = [
        f"{class_name} called with {key}={value!r:.60}"
        for key, value in keywords.items()
        if not _is_supported_keyword(key, value)
    ]
    try:
        return catalog.make_layer(class_name, config, custom_objects), faults
    except catalog.UnsupportedClassError:
        return None, [f"the class {class_name}"]
    except catalog.UnsupportedSettingsError as error:
        stored = config | keywords
        for key in error.settings:
            if key in stored:
                faults.append(f"{class_name} with {key}={stored[key]!r:.60}")
            else:
                faults.append(f"{class_name} without {key}")
        return None, faults


def _is_supported_keyword(key: str, value: Any) -> bool:
    """Whether a layer computes the same without this keyword. Our layers are called with none."""
    return key in ("name", "slice_spec") or value is None or (key, value) == ("training", False)


def _index_of(slice_spec: Any) -> list[Any] | None:
    """Return a slice_spec as the layer Slice takes it, or None if it is no constant index."""
    items = slice_spec if isinstance(slice_spec, list | tuple) else [slice_spec]
    index: list[Any] = []
    for item in items:
        match item:
            case None | int():
                index.append(item)
            case {"start": int() | None as start, "stop": int() | None as stop, "step": int() | None as step}:
                index.append([start, stop, step])
            case {"class_name": "__ellipsis__"}:
                index.append("...")
            case _:
                return None
    return index


# The connections between them.


def _wiring_of(
    graph: Mapping[str, Any],
    entries: Mapping[str, Entry],
    layers: list[Any],
    custom_objects: Mapping[str, Any],
) -> Wiring:
    inputs = {}
    for tensor in tf.nest.flatten(_tensor_names(graph["input_layers"])):
        name = tensor.partition("/")[0]
        config = entries[name]["config"]
        inputs[name] = {"shape": list(config["batch_input_shape"]), "dtype": config.get("dtype", "float32")}

    calls = []
    replaced = set()
    for layer in layers:
        entry = entries[layer.name]
        for number, node in enumerate(entry.get("inbound_nodes", ())):
            calls.append(Call(layer.name, number, _unwrapped(_tensor_names(node))))
        class_name = entry["class_name"]
        if class_name != type(layer).__name__ and not _is_supplied(class_name, custom_objects):
            replaced.add(class_name)

    outputs = _unwrapped(_tensor_names(graph["output_layers"]))
    return Wiring(inputs, layers, _in_running_order(calls), outputs, replaced)


def _in_running_order(calls: list[Call]) -> list[Call]:
    """Sort each call after those that it needs. The config does not, since it lists a shared layer once."""
    by_name = {call.name: call for call in calls}
    needs = {call.name: list(map(call_of, tf.nest.flatten(call.arguments))) for call in calls}
    return [by_name[name] for name in graphlib.TopologicalSorter(needs).static_order() if name in by_name]


def _is_tensor(item: Any) -> bool:
    return isinstance(item, list) and len(item) in (3, 4) and isinstance(item[0], str)


def _tensor_names(nested: Any) -> Any:
    """Replace each tensor in nested lists and dicts with its name."""
    if _is_tensor(nested):
        return tensor_name(*nested[:3])
    if isinstance(nested, dict):
        return {key: _tensor_names(item) for key, item in nested.items()}
    return [_tensor_names(item) for item in nested]


def _keywords_in(node: Any) -> dict[str, Any]:
    """Return the keywords of a call. Each tensor in its node repeats them, so the first one is asked."""
    if _is_tensor(node):
        return dict(node[3]) if len(node) == 4 else {}
    items = list(node.values()) if isinstance(node, dict) else node
    return _keywords_in(items[0]) if items else {}


def _unwrapped(tensors: Any) -> Any:
    """Take a single tensor out of the list that Keras 2 puts it in."""
    if isinstance(tensors, list) and len(tensors) == 1 and isinstance(tensors[0], str):
        return tensors[0]
    return tensors
