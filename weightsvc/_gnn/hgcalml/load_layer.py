"""From a layer in one of HGCalML's files to the same layer of ours."""

import itertools
import os
from collections.abc import Collection
from typing import Any

from weightsvc import _sources
from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._base.names import abridge, join, relative_to, scopes_of, suggest
from weightsvc._calls.restoring import restore
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    aliases_of,
    label_of,
)
from weightsvc._gnn.hgcalml.settings import implemented, stored_settings
from weightsvc._gnn.layers.gravnet import GravNet
from weightsvc._gnn.layers.message_passing import DistanceWeightedMessagePassing

_SUBLAYERS = ("features", "coordinates", "output")
# As h5 files and TensorFlow checkpoints call them.
_GRAVNET_LAYOUTS = (
    ("1", "2", "3"),
    ("input_feature_transform", "input_spatial_transform", "output_feature_transform"),
)
_ROUND_LISTS = ("5", "feature_tranformation_dense")  # sic
# The original's search radius, which only steers how it searches.
_WITHOUT_EFFECT = ("4/Variable", "dynamic_radius")
_KERAS_ARGUMENTS = {"name", "trainable", "dtype", "backend"}


def load_layer(source: Checkpoint | str | os.PathLike[str], scope: str, **settings: Any) -> Any:
    """Return HGCalML's RaggedGravNet or DistanceWeightedMessagePassing at `scope`, built and restored.

    Sizes come from the weights. The rest comes from the Keras config, if the source has one, and from
    `settings`, which win: HGCalML's own arguments, and `return_graph` and `backend`. Without a config a
    GravNet needs `n_neighbours`, and whatever else was not left at its default.

    Raises:
        FormatError: A setting or a weight belongs to a variant that weightsvc does not implement.
    """
    with _sources.open(source) as checkpoint:
        scope = scope.strip("/")
        name = scope.rpartition("/")[2]
        # h5 files repeat the name of a layer that opens its own name scope.
        for root in (scope, join(scope, name)):
            for layout in _GRAVNET_LAYOUTS:
                scopes = {ours: join(root, theirs) for ours, theirs in zip(_SUBLAYERS, layout, strict=True)}
                if all(f"{sublayer}/kernel" in checkpoint for sublayer in scopes.values()):
                    given = stored_settings(checkpoint, name, "RaggedGravNet") | settings
                    return _restored(_gravnet(checkpoint, scopes, given), checkpoint, root, scopes)
            for rounds in _ROUND_LISTS:
                numbered = (f"{join(root, rounds)}/{number}" for number in itertools.count())
                present = itertools.takewhile(lambda dense: f"{dense}/kernel" in checkpoint, numbered)
                if scopes := {f"features_{number}": dense for number, dense in enumerate(present)}:
                    given = stored_settings(checkpoint, name, "DistanceWeightedMessagePassing") | settings
                    return _restored(_message_passing(checkpoint, scopes, given), checkpoint, root, scopes)
        if held := list(_held_under(checkpoint, scope)):
            raise _unknown_layout(checkpoint, scope, held)
        hint = suggest(scope, sorted(scopes_of(checkpoint)))
        raise NotFoundError(f"No scope {scope!r} in {label_of(checkpoint)}.{hint}")


def _kernel_shapes(checkpoint: Checkpoint, scopes: Collection[str]) -> list[tuple[int, ...]]:
    shapes = [checkpoint[f"{scope}/kernel"].shape for scope in scopes]
    if any(len(shape) != 2 for shape in shapes):
        raise FormatError(f"The kernels of {abridge(list(scopes))} should be matrices, not {shapes}.")
    return shapes


def _gravnet(checkpoint: Checkpoint, scopes: dict[str, str], settings: dict[str, Any]) -> Any:
    (width, propagate), (_, dimensions), (_, filters) = _kernel_shapes(checkpoint, scopes.values())
    sizes = {"n_dimensions": dimensions, "n_filters": filters, "n_propagate": propagate}
    if not settings.pop("return_self", True) and settings.get("return_graph"):
        raise FormatError("weightsvc's graph always includes the point itself: return_self must be True.")
    arguments = implemented(settings, sizes, {*_KERAS_ARGUMENTS, "n_neighbours", "return_graph"})
    if "n_neighbours" not in arguments:
        raise FormatError(
            f"{label_of(checkpoint)} does not say for certain how many neighbours the layer had. "
            "Pass n_neighbours, as it was given to RaggedGravNet."
        )
    layer = GravNet(**sizes, **arguments)  # type: ignore[arg-type]
    layer.build([(None, width), (None,)])
    return layer


def _message_passing(checkpoint: Checkpoint, scopes: dict[str, str], settings: dict[str, Any]) -> Any:
    shapes = _kernel_shapes(checkpoint, scopes.values())
    units = [shape[1] for shape in shapes]
    arguments = implemented(settings, {"n_feature_transformation": units}, _KERAS_ARGUMENTS)
    layer = DistanceWeightedMessagePassing(units, **arguments)
    layer.build([(None, shapes[0][0]), (None, None), (None, None)])
    return layer


def _restored(layer: Any, checkpoint: Checkpoint, root: str, scopes: dict[str, str]) -> Any:
    used = set(restore(layer, checkpoint, scopes, strict=False, dry_run=True).restored.values())
    foreign = [
        name
        for name, within in _held_under(checkpoint, root).items()
        if name not in used and within not in _WITHOUT_EFFECT and not _is_training_state(within)
    ]
    if foreign:
        raise _unknown_layout(checkpoint, root, foreign)
    restore(layer, checkpoint, scopes)
    return layer


def _held_under(checkpoint: Checkpoint, scope: str) -> dict[str, str]:
    """Map the name of each variable that any of its names places under `scope` to the rest of that name."""
    return {
        variable.name: within
        for variable in checkpoint.values()
        for name in (*aliases_of(variable), variable.name)
        if (within := relative_to(name, scope))
    }


def _is_training_state(name: str) -> bool:
    return not {".OPTIMIZER_SLOT", "keras_api"}.isdisjoint(name.split("/"))


def _unknown_layout(checkpoint: Checkpoint, scope: str, names: list[str]) -> FormatError:
    return FormatError(
        f"{scope!r} in {label_of(checkpoint)} holds {abridge(names)}, which is not the weight layout of "
        "RaggedGravNet or DistanceWeightedMessagePassing. weightsvc implements only those two."
    )
