"""`load_layer`, which makes one of our graph layers from the stored weights of HGCalML's.

Unlike `load_model`, it works without a config. The names of the weights tell which of the two layers it is,
and their shapes give its sizes. The other settings come from the caller, or from a config if there is one.
"""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from weightsvc._base.errors import FormatError, MismatchError, NotFoundError
from weightsvc._base.names import MODEL_CONFIG, abridge, join, relative_to, scopes_of, suggest
from weightsvc._checkpoint.checkpoint import Checkpoint, aliases_of, dtype_of, label_of
from weightsvc._frameworks.capture import open_source
from weightsvc._gnn.hgcalml import catalog, weights
from weightsvc._gnn.hgcalml.weights import Naming
from weightsvc._gnn.layers.gravnet import GravNet
from weightsvc._gnn.layers.message_passing import DistanceWeightedMessagePassing
from weightsvc._restore.model import note_source

_NAMINGS = (weights.NAME_SCOPES, weights.ATTRIBUTES)
_ARGUMENTS_OF_BOTH_LAYERS = {*catalog.BASE_SETTINGS, "backend"}


def load_layer(source: Checkpoint | str | os.PathLike[str], scope: str, **settings: Any) -> Any:
    """Return HGCalML's RaggedGravNet or DistanceWeightedMessagePassing at `scope`, built and restored.

    Sizes come from the weights. The rest comes from the Keras config, if the source has one, and from
    `settings`, which win: HGCalML's own arguments, and `return_graph` and `backend`. Without a config a
    GravNet needs `n_neighbours`, and whatever else was not left at its default.

    Raises:
        FormatError: A setting or a weight belongs to a variant that weightsvc does not implement.
        MismatchError: A weight is missing, or its shape or dtype does not fit.
    """
    with open_source(source) as checkpoint:
        scope = scope.strip("/")
        name = scope.rpartition("/")[2]
        # h5 files repeat the name of a layer that opens its own name scope.
        for root, naming in itertools.product((scope, join(scope, name)), _NAMINGS):
            if sublayers := _gravnet_sublayers(checkpoint, root, naming):
                stored = _stored_settings(checkpoint, name, "RaggedGravNet")
                layer = _build_gravnet(checkpoint, sublayers, stored | settings)
            elif sublayers := _message_passing_sublayers(checkpoint, root, naming):
                stored = _stored_settings(checkpoint, name, "DistanceWeightedMessagePassing")
                layer = _build_message_passing(checkpoint, sublayers, stored | settings)
            else:
                continue
            _fill(layer, checkpoint, root, naming)
            return layer
        if names := list(_variables_under(checkpoint, scope)):
            raise _unknown_layout(checkpoint, scope, names)
        hint = suggest(scope, sorted(scopes_of(checkpoint)))
        raise NotFoundError(f"No scope {scope!r} in {label_of(checkpoint)}.{hint}")


# Recognising and building the layer.


def _gravnet_sublayers(checkpoint: Checkpoint, root: str, naming: Naming) -> list[str]:
    """Return the scopes of a GravNet's three sublayers under `root`, or none unless all are there."""
    scopes = [join(root, sublayer) for sublayer in (naming.features, naming.coordinates, naming.output)]
    return scopes if all(f"{scope}/kernel" in checkpoint for scope in scopes) else []


def _message_passing_sublayers(checkpoint: Checkpoint, root: str, naming: Naming) -> list[str]:
    """Return the scope of each round of message passing under `root`."""
    scopes: list[str] = []
    while True:
        scope = join(root, naming.scope_of_round(len(scopes)))
        if f"{scope}/kernel" not in checkpoint:
            return scopes
        scopes.append(scope)


def _build_gravnet(checkpoint: Checkpoint, sublayers: Sequence[str], settings: dict[str, Any]) -> Any:
    (width, n_propagate), (_, n_dimensions), (_, n_filters) = _kernel_shapes(checkpoint, sublayers)
    sizes: dict[str, Any] = {"n_dimensions": n_dimensions, "n_filters": n_filters, "n_propagate": n_propagate}
    if not settings.pop("return_self", True) and settings.get("return_graph"):
        raise FormatError("weightsvc's graph always includes the point itself: return_self must be True.")
    arguments = _arguments_among(
        settings, sizes, {*_ARGUMENTS_OF_BOTH_LAYERS, "n_neighbours", "return_graph"}
    )
    if "n_neighbours" not in arguments:
        raise FormatError(
            f"{label_of(checkpoint)} does not say for certain how many neighbours the layer had. "
            "Pass n_neighbours, as it was given to RaggedGravNet."
        )
    layer = GravNet(**sizes, **arguments)
    layer.build([(None, width), (None,)])
    return layer


def _build_message_passing(checkpoint: Checkpoint, sublayers: Sequence[str], settings: dict[str, Any]) -> Any:
    shapes = _kernel_shapes(checkpoint, sublayers)
    width = shapes[0][0]
    units = [shape[1] for shape in shapes]
    arguments = _arguments_among(settings, {"n_feature_transformation": units}, _ARGUMENTS_OF_BOTH_LAYERS)
    layer = DistanceWeightedMessagePassing(units, **arguments)
    layer.build([(None, width), (None, None), (None, None)])
    return layer


def _kernel_shapes(checkpoint: Checkpoint, scopes: Sequence[str]) -> list[tuple[int, ...]]:
    shapes = [checkpoint[f"{scope}/kernel"].shape for scope in scopes]
    if any(len(shape) != 2 for shape in shapes):
        raise FormatError(f"The kernels of {abridge(list(scopes))} should be matrices, not {shapes}.")
    return shapes


# Its settings.


def _stored_settings(checkpoint: Checkpoint, name: str, class_name: str) -> dict[str, Any]:
    """Return the settings of the one layer of this name in the stored Keras config, if there is one."""
    if MODEL_CONFIG not in checkpoint:
        return {}
    try:
        layers = list(_layers_in(json.loads(checkpoint[MODEL_CONFIG][...].item())))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"The stored Keras config cannot be parsed: {error}.") from None
    named = [layer for layer in layers if layer["config"].get("name") == name]
    if len(named) != 1:
        return {}
    [layer] = named
    if layer["class_name"] != class_name:
        raise FormatError(
            f"{name!r} is a {layer['class_name']}, which weightsvc does not implement. "
            f"With such weights it implements only {class_name}."
        )
    settings = dict(layer["config"])
    if catalog.is_early_gravnet_config(settings):
        settings.pop("n_neighbours", None)
    return settings


def _layers_in(node: Any) -> Iterator[dict[str, Any]]:
    """Yield the entry of a model or layer in a Keras config, and those of all layers inside it."""
    if isinstance(node, dict) and "class_name" in node and isinstance(node.get("config"), dict):
        yield node
        for child in node["config"].get("layers", ()):
            yield from _layers_in(child)


def _arguments_among(settings: dict[str, Any], sizes: dict[str, Any], parameters: set[str]) -> dict[str, Any]:
    """Return the settings that are `parameters` of our layer. Raise if any other would change its outputs.

    `sizes` has the settings that the shapes of the weights have decided.
    """
    arguments = {}
    for key, value in settings.items():
        if key in parameters:
            arguments[key] = value
        elif key in catalog.FIXED_SETTINGS:
            if value != catalog.FIXED_SETTINGS[key]:
                raise FormatError(
                    f"weightsvc implements only {key}={catalog.FIXED_SETTINGS[key]!r}, not {value!r}."
                )
        elif key in sizes:
            size = list(value) if isinstance(value, tuple) else value
            if size != sizes[key]:
                raise FormatError(f"{key} is {value!r}, but the stored weights say {sizes[key]}.")
        elif not catalog.is_ignored_setting(key) and key not in catalog.IGNORED_BY_GRAVNET:
            raise FormatError(
                f"weightsvc does not implement the setting {key}={value!r}. "
                f"This layer takes {', '.join(sorted(parameters))}."
            )
    return arguments


# Its weights.


def _fill(layer: Any, checkpoint: Checkpoint, root: str, naming: Naming) -> None:
    """Give a built layer the weights under `root`. Raise unless each of them has its place, and fits."""
    pairs = []
    faults = []
    for name, weight in weights.weights_by_stored_name(layer, naming):
        stored = checkpoint.get(join(root, name))
        if stored is None:
            faults.append(f"{layer.name!r} needs {join(root, name)!r}, which is missing.")
            continue
        pairs.append((weight, stored))
        if dtype_of(stored) != weight.dtype:
            faults.append(
                f"{layer.name!r} needs {weight.dtype} for {stored.name!r}, not {dtype_of(stored)}. "
                "Pass `dtype` to build the layer in another type."
            )
    faults += weights.shape_faults(layer, pairs)

    used = {stored.name for _, stored in pairs}
    extra = [
        name
        for name, within_layer in _variables_under(checkpoint, root).items()
        if name not in used and _affects_outputs(within_layer)
    ]
    if extra:
        raise _unknown_layout(checkpoint, root, extra)
    if faults:
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise MismatchError(f"The weights under {root!r} in {label_of(checkpoint)} do not fit:{listed}")
    weights.assign(pairs)
    for weight in layer.weights:
        note_source(weight, checkpoint)


def _variables_under(checkpoint: Checkpoint, scope: str) -> dict[str, str]:
    """Map the name of each variable that lies under `scope`, by that name or an alias, to its name there."""
    found = {}
    for variable in checkpoint.values():
        for name in (*aliases_of(variable), variable.name):
            if within_scope := relative_to(name, scope):
                found[variable.name] = within_scope
    return found


def _affects_outputs(name: str) -> bool:
    """Whether a variable of a layer is neither its search radius nor the state of an optimizer or metric."""
    is_search_radius = any(name == naming.search_radius for naming in _NAMINGS)
    is_training_state = any(part in (".OPTIMIZER_SLOT", "keras_api") for part in name.split("/"))
    return not is_search_radius and not is_training_state


def _unknown_layout(checkpoint: Checkpoint, scope: str, names: list[str]) -> FormatError:
    return FormatError(
        f"{scope!r} in {label_of(checkpoint)} holds {abridge(names)}, which is not the weight layout of "
        "RaggedGravNet or DistanceWeightedMessagePassing. weightsvc implements only those two."
    )
