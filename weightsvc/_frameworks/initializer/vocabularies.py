"""Refusing a variable that was trained for another vocabulary or other bins than its model has.

keras/lookups.py compares lookup layers. This module finds those that the new variable reads, in a model that
is not complete yet.
"""

import itertools
import warnings
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._frameworks.initializer.finding import Sought
from weightsvc._frameworks.initializer.layers_around import LayersAround, layers_in
from weightsvc._frameworks.initializer.opened_sources import OpenedSource
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import derives_from, is_keras_layer, is_lookup, is_stock
from weightsvc._frameworks.keras.lookups import compare_lookups
from weightsvc._frameworks.keras.wiring import Wiring, wiring_of


def check_lookups(stored: Variable, opened: OpenedSource, sought: Sought) -> None:
    """Raise a MismatchError if a lookup layer differs from the source's. Warn if the source cannot tell."""
    around = sought.around
    if not around.chain or sought.leaf == "recurrent_kernel":
        return
    # This saves most models a search of their layers for every variable.
    if not (opened.lookups.all or derives_from(around.chain[-1], "Embedding")):
        return
    layers: dict[Any, Any] = {
        id(each): each for layer in (*around.chain, *around.behind) for each in layers_in(layer)
    }
    if not any(map(is_lookup, layers.values())):
        return
    comparisons = [
        compare_lookups(_feeding(sought, layers), stored, opened.lookups),
        compare_lookups(_inverted(sought, layers), stored, opened.lookups, are_inverted=True),
    ]
    for doubt, warning in comparisons:
        if doubt:
            raise MismatchError(
                f"Cannot initialize a variable from {stored.name!r} in {opened.label}: it has {doubt}. Give "
                "that layer what the source has, move the rows with resize=weightsvc.Vocabulary(old, new), "
                "or pass `scope` as a string to take them as they are."
            )
        if warning and warning not in opened.warnings_given:
            opened.warnings_given.add(warning)
            warnings.warn(warning, stacklevel=2)


def _feeding(sought: Sought, layers: dict[Any, Any]) -> list[Any]:
    """Return the lookup layers for whose tokens or bins the variable has positions, in order of input."""
    chain = sought.around.chain
    # A bias lies behind its layer's matrix.
    if len(sought.shape) < 2 and _has_matrix(chain[-1]):
        return []
    wiring = _wiring_around(sought.around, layers)
    found = []
    for layer in reversed(chain):
        if not is_stock(layer) and not derives_from(layer, "Sequential", "Functional"):
            found += _likely_feeding(sought, layer)
        if id(layer) in wiring:
            upstream = wiring.upstream_of(id(layer), lambda key: _has_matrix(layers.get(key)))
            feeders = [layers[key] for key in upstream if key in layers]
            for feeder in itertools.filterfalse(_has_matrix, feeders):
                # A layer of the user's, or a FeatureSpace, may have lookups inside.
                found += filter(is_lookup, layers_in(feeder))
            if any(map(_has_matrix, feeders)):
                break
    return [lookup for lookup in found if not _is_inverted(lookup)]


def _wiring_around(around: LayersAround, layers: dict[Any, Any]) -> Wiring:
    """Return the wiring of the models among some layers, and of the calls that are in no model yet."""
    wiring = wiring_of(layers.values())
    waiting = [(layer, around.inputs_of(layer)) for layer in around.chain]
    seen = set()
    while waiting:
        layer, inputs = waiting.pop()
        for tensor in inputs:
            feeder = keras_private.maker_of(tensor)
            wiring.add_feeder(id(feeder), id(layer))
            if id(tensor) not in seen:
                seen.add(id(tensor))
                waiting.append((feeder, keras_private.inputs_behind(tensor)))
    return wiring


def _likely_feeding(sought: Sought, parent: Any) -> list[Any]:
    """Return the lookups within a layer whose own code connects its parts, that the variable could read."""
    if len(sought.shape) < 2:
        return []
    within = layers_in(parent)
    is_embedding = derives_from(sought.around.chain[-1], "Embedding")
    has_embedding = any(derives_from(layer, "Embedding") for layer in within)
    likely = []
    for lookup in filter(is_lookup, within):
        # Indices go into an Embedding if there is one, and the other modes' vectors into any other layer.
        is_for_embedding = has_embedding and lookup.get_config()["output_mode"] == "int"
        if is_for_embedding == is_embedding and sought.shape[-2] >= _size_of(lookup):
            likely.append(lookup)
    return likely


def _inverted(sought: Sought, layers: dict[Any, Any]) -> list[Any]:
    """Return the lookup layers that could turn the positions of the variable's last axis into tokens."""
    inverted = filter(_is_inverted, layers.values())
    return [lookup for lookup in inverted if sought.shape[-1:] == (_size_of(lookup),)]


def _is_inverted(layer: Any) -> bool:
    return is_lookup(layer) and getattr(layer, "invert", False)


def _size_of(lookup: Any) -> int:
    """Return the number of a lookup's tokens or bins."""
    if derives_from(lookup, "Discretization"):
        return 0 if lookup.bin_boundaries is None else len(lookup.bin_boundaries) + 1
    return int(lookup.vocabulary_size())


def _has_matrix(layer: Any) -> bool:
    """Tell whether a layer has a weight that mixes the positions of its input."""
    if not is_keras_layer(layer) or is_lookup(layer):
        return False
    weights = (weight for each in layers_in(layer) for weight in keras_private.own_weights_of(each))
    return any(len(getattr(weight, "shape", ())) > 1 for weight in weights)
