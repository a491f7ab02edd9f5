"""Giving the layers of a rebuilt HGCalML model their stored weights: all of them, or an error."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge, join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, label_of
from weightsvc._formats.keras.writing import layout_of
from weightsvc._gnn.hgcalml.layers.neighbours import KNN, MultiAttentionGravNetAdd
from weightsvc._gnn.hgcalml.layers.reduction import NeighbourGroups
from weightsvc._gnn.layers.gravnet import GravNet
from weightsvc._gnn.layers.message_passing import DistanceWeightedMessagePassing

# Timers and metrics.
_BOOKKEEPING = re.compile(r"(.*_time|(.*/)?(total|count)(_\d+)?)")
# Radii that only steer how the original searches.
_WITHOUT_EFFECT = {KNN: "1/Variable", GravNet: "4/Variable"}


def assign_weights(layers: Sequence[Any], checkpoint: Checkpoint) -> None:
    layout = layout_of(checkpoint)
    pairs: list[tuple[Any, Variable]] = []
    faults = []
    for layer in layers:
        group = join(layout["root"], layer.name)
        keys = layout["weight_names"].get(group, [])
        stored = {key.removesuffix(":0"): checkpoint[f"{group}/{key}"] for key in keys}
        try:
            pairs += _paired(layer, stored)
        except MismatchError as error:
            faults.append(f"\n  {layer.name!r} {error}")
    if faults:
        raise MismatchError(f"The weights in {label_of(checkpoint)} do not fit its config:{''.join(faults)}")
    values = checkpoint.read(stored.name for _, stored in pairs)
    for weight, variable in pairs:
        weight.assign(values[variable.name])


def _paired(layer: Any, stored: dict[str, Variable]) -> list[tuple[Any, Variable]]:
    wanted = list(_stored_names(layer))
    found = [[name for name in stored if _ends_in(name, ending)] for ending, _ in wanted]
    idle = _WITHOUT_EFFECT.get(type(layer))
    relevant = [
        name for name in stored if not (_BOOKKEEPING.fullmatch(name) or (idle and _ends_in(name, idle)))
    ]
    if all(len(names) == 1 for names in found) and len({names[0] for names in found}) == len(found):
        names = [names[0] for names in found]
    elif _is_users(layer) and len(relevant) == len(layer.weights):
        # As Keras's own loader would.
        names, wanted = (
            relevant,
            [("", weight) for weight in (*layer.trainable_weights, *layer.non_trainable_weights)],
        )
    else:
        expected = abridge([ending for ending, _ in wanted], 20)
        raise MismatchError(
            f"has the weights {expected}, but the file has {abridge(relevant, 20) or 'none'}."
        )
    if extra := [name for name in relevant if name not in names]:
        raise MismatchError(f"has no place for {abridge(extra)}.")
    for name, (_, weight) in zip(names, wanted, strict=True):
        if stored[name].shape != tuple(weight.shape):
            raise MismatchError(
                f"needs the shape {tuple(weight.shape)} for {name!r}, not {stored[name].shape}."
            )
    return [(weight, stored[name]) for name, (_, weight) in zip(names, wanted, strict=True)]


def _stored_names(layer: Any) -> Iterator[tuple[str, Any]]:
    """Yield each weight with the way in which its name ends in HGCalML's files."""
    if type(layer) is NeighbourGroups:
        yield "1/Variable", layer.threshold
        return
    scopes: dict[str, Any] = {"": layer}
    if isinstance(layer, GravNet):
        scopes = {"1": layer.features_dense, "2": layer.coordinates_dense, "3": layer.output_dense}
    elif isinstance(layer, DistanceWeightedMessagePassing):
        scopes = {f"5/{number}": dense for number, dense in enumerate(layer.rounds)}
    elif isinstance(layer, MultiAttentionGravNetAdd):
        scopes = {dense.name: dense for dense in layer.shifts}
    for scope, owner in scopes.items():
        yield from ((join(scope, weight.name), weight) for weight in owner.weights)


def _ends_in(name: str, ending: str) -> bool:
    return f"/{name}".endswith(f"/{ending}")


def _is_users(layer: Any) -> bool:
    return not type(layer).__module__.startswith((f"{keras.__name__}.", "weightsvc."))
