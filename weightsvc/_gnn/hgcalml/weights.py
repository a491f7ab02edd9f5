"""What HGCalML calls the weights of its layers, and how stored weights get into ours.

`load_model` and `load_layer` both look names up in the table here. Each pairs every weight with a stored
variable, and only then calls `assign`, so a layer gets all of its weights or none.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge, join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, label_of, read_whole
from weightsvc._formats.keras.writing import layout_of
from weightsvc._gnn.hgcalml.layers.neighbours import KNN, MultiAttentionGravNetAdd
from weightsvc._gnn.hgcalml.layers.reduction import NeighbourGroups
from weightsvc._gnn.layers.gravnet import GravNet
from weightsvc._gnn.layers.message_passing import DistanceWeightedMessagePassing

# A weight of a live layer, and the stored variable that it gets.
Pair = tuple[Any, Variable]


class Naming(NamedTuple):
    """The names within RaggedGravNet and DistanceWeightedMessagePassing, in one kind of file."""

    # The three Dense sublayers of RaggedGravNet.
    features: str
    coordinates: str
    output: str
    # A weight of RaggedGravNet that only steers how the original searches. Our search needs none.
    search_radius: str
    # The list of the Dense sublayers of DistanceWeightedMessagePassing.
    rounds: str

    def scope_of_round(self, number: int) -> str:
        return f"{self.rounds}/{number}"


# h5 files hold the name scopes that the original opens.
NAME_SCOPES = Naming(features="1", coordinates="2", output="3", search_radius="4/Variable", rounds="5")
# TensorFlow checkpoints hold the names of its attributes.
ATTRIBUTES = Naming(
    features="input_feature_transform",
    coordinates="input_spatial_transform",
    output="output_feature_transform",
    search_radius="dynamic_radius",
    rounds="feature_tranformation_dense",  # sic
)
# The other layers are loaded only as part of a model, from an h5 file.
_THRESHOLD_OF_GROUPS = "1/Variable"
_SEARCH_RADII = {GravNet: NAME_SCOPES.search_radius, KNN: "1/Variable"}
_TIMERS_AND_METRICS = re.compile(r"(.*_time|(.*/)?(total|count)(_\d+)?)")


def weights_by_stored_name(layer: Any, naming: Naming) -> list[tuple[str, Any]]:
    """Return each weight of a layer, after the name that HGCalML gives it within that layer."""
    if type(layer) is NeighbourGroups:
        return [(_THRESHOLD_OF_GROUPS, layer.threshold)]
    if isinstance(layer, GravNet):
        sublayers = {
            naming.features: layer.features_dense,
            naming.coordinates: layer.coordinates_dense,
            naming.output: layer.output_dense,
        }
    elif isinstance(layer, DistanceWeightedMessagePassing):
        sublayers = {naming.scope_of_round(number): dense for number, dense in enumerate(layer.rounds)}
    elif isinstance(layer, MultiAttentionGravNetAdd):
        sublayers = {dense.name: dense for dense in layer.shifts}
    else:
        sublayers = {"": layer}
    named = []
    for scope, sublayer in sublayers.items():
        named += [(join(scope, weight.name), weight) for weight in sublayer.weights]
    return named


def shape_faults(layer: Any, pairs: Sequence[Pair]) -> list[str]:
    """Return a sentence for each stored variable whose shape is not that of its weight."""
    return [
        f"{layer.name!r} needs the shape {tuple(weight.shape)} for {stored.name!r}, not {stored.shape}."
        for weight, stored in pairs
        if stored.shape != tuple(weight.shape)
    ]


def assign(pairs: Sequence[Pair]) -> None:
    """Read all stored values in one batch, and then assign them."""
    values = read_whole(stored for _, stored in pairs)
    for (weight, _), value in zip(pairs, values, strict=True):
        weight.assign(value)


def pair_model_weights(layers: Sequence[Any], checkpoint: Checkpoint) -> list[Pair]:
    """Pair the weights of a rebuilt model's layers with the variables of the h5 file that it came from.

    Raises:
        MismatchError: With every layer whose stored weights do not fit.
    """
    layout = layout_of(checkpoint)
    pairs = []
    faults = []
    for layer in layers:
        group = join(layout["root"], layer.name)
        keys = layout["weight_names"].get(group, [])
        stored = {key.removesuffix(":0"): checkpoint[f"{group}/{key}"] for key in keys}
        try:
            of_layer = _pair_layer_weights(layer, stored)
        except MismatchError as error:
            faults.append(str(error))
        else:
            pairs += of_layer
            faults += shape_faults(layer, of_layer)
    if faults:
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise MismatchError(f"The weights in {label_of(checkpoint)} do not fit its config:{listed}")
    return pairs


def _pair_layer_weights(layer: Any, stored: Mapping[str, Variable]) -> list[Pair]:
    """Pair one layer's weights with the variables in its group of the file, or raise a MismatchError."""
    relevant = [name for name in stored if _affects_outputs(layer, name)]
    wanted = weights_by_stored_name(layer, NAME_SCOPES)
    endings = [ending for ending, _ in wanted]
    names = _names_ending_in(endings, list(stored))
    if names is not None:
        weights = [weight for _, weight in wanted]
    elif _is_users_class(layer) and len(relevant) == len(layer.weights):
        # A user's class may name its weights otherwise. They then go by order, as in Keras's own loader.
        names = relevant
        weights = [*layer.trainable_weights, *layer.non_trainable_weights]
    else:
        raise MismatchError(
            f"{layer.name!r} has the weights {abridge(endings, 20)}, "
            f"but the file has {abridge(relevant, 20) or 'none'}."
        )
    if extra := [name for name in relevant if name not in names]:
        raise MismatchError(f"{layer.name!r} has no place for {abridge(extra)}.")
    return [(weight, stored[name]) for weight, name in zip(weights, names, strict=True)]


def _names_ending_in(endings: Sequence[str], names: Sequence[str]) -> list[str] | None:
    """Return the name that has each ending, or None unless each ending picks one name of its own.

    Only endings are compared, since a stored name starts with the name scopes around its layer.
    """
    picked = []
    for ending in endings:
        matches = [name for name in names if _ends_in(name, ending)]
        if len(matches) != 1 or matches[0] in picked:
            return None
        picked.append(matches[0])
    return picked


def _affects_outputs(layer: Any, name: str) -> bool:
    if _TIMERS_AND_METRICS.fullmatch(name):
        return False
    search_radius = _SEARCH_RADII.get(type(layer))
    return search_radius is None or not _ends_in(name, search_radius)


def _ends_in(name: str, ending: str) -> bool:
    return f"/{name}".endswith(f"/{ending}")


def _is_users_class(layer: Any) -> bool:
    return not type(layer).__module__.startswith(("keras.", "weightsvc."))
