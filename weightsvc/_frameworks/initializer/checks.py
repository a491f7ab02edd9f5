"""Refusing a stored variable that was found, but that would give the model wrong values.

An initializer sees one variable at a time, so it must refuse some of what `restore` can work out.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import join
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable, aliases_of, is_quantised
from weightsvc._frameworks.initializer.call_stack import NewVariable
from weightsvc._frameworks.initializer.finding import Finding, Sought
from weightsvc._frameworks.initializer.layers_around import LayersAround, layers_in, unbuilt_layers
from weightsvc._frameworks.initializer.opened_sources import OpenedSource
from weightsvc._frameworks.initializer.series import Series
from weightsvc._frameworks.keras import kinds
from weightsvc._frameworks.keras.old_layouts import MAYBE_MIRRORED, may_be_mirrored
from weightsvc._restore.resize import Resize
from weightsvc._restore.scopes import number_of, without_number


def refuse_piece(found: Finding, variable: NewVariable, sought: Sought) -> None:
    """Raise a MismatchError if a layer asks for a piece of a variable, to put it together itself."""
    shape, around = sought.shape, sought.around
    if variable.shape in (None, shape) or found.value.expression.shape == shape:
        return
    advice = "Build the model and call weightsvc.restore."
    if around.chain and getattr(around.chain[-1], "unit_forget_bias", False):
        advice = (
            "Keras would set the forget gate's piece to ones. Pass unit_forget_bias=False to the layer, "
            "which changes nothing else, or build the model and call weightsvc.restore."
        )
    raise MismatchError(
        f"Cannot initialize a variable of shape {variable.shape}: its layer asks for a piece of shape "
        f"{shape} without saying which. {advice}"
    )


def check_fit(found: Finding, opened: OpenedSource, shape: Shape, dtype: Any, resize: Resize | None) -> None:
    """Raise a MismatchError unless the stored variable has the dtype, and has or can be given the shape."""
    stored, (value, _, doubt) = found.stored, found.value
    if doubt:
        fault = f"it has {doubt}. Build the model and call weightsvc.restore."
    elif value.shape != shape and resize is None:
        fault = (
            f"the stored shape is {value.shape}, but {shape} was asked for. Pass `resize`, change the "
            "variable's shape, or name another stored one with `scope` and `var_name`."
        )
    elif dtype is not None and dtype.name != value.dtype:
        advice = f"Make the variable {value.dtype}, or convert with weightsvc.restore(..., cast=True)."
        if is_quantised(stored):
            advice = "It is quantised, and no cast applies its scales."
        fault = f"the stored dtype is {value.dtype}, but {dtype.name} was asked for. {advice}"
    else:
        return
    raise MismatchError(f"Cannot initialize a variable from {stored.name!r} in {opened.label}: {fault}")


def refuse_part_of_weight(stored: Variable, opened: OpenedSource) -> None:
    """Raise a MismatchError if the variable is the weight only together with scales or a LoRA adapter."""
    layer, _, leaf = stored.name.rpartition("/")
    if is_quantised(stored):
        raise MismatchError(
            f"{stored.name!r} in {opened.label} is quantised, and an initializer would drop its scales. "
            f"Build the model and call weightsvc.restore, or pass var_name={leaf!r} for the values as stored."
        )
    adapter = opened.checkpoint.get(join(layer, f"lora_{leaf}_b"))
    if adapter is not None and adapter[...].any():
        raise MismatchError(
            f"{stored.name!r} in {opened.label} was trained with a LoRA adapter, which an initializer would "
            f"drop. Call enable_lora and weightsvc.restore, or pass var_name={leaf!r} for the base alone."
        )


def refuse_maybe_mirrored(stored: Variable, opened: OpenedSource, around: LayersAround) -> None:
    """Raise a MismatchError for a convolution's kernel of which the file does not say which way it lies."""
    if around.chain and kinds.is_convolution(around.chain[-1]) and may_be_mirrored(stored):
        raise MismatchError(
            f"Cannot initialize a variable from {stored.name!r} in {opened.label}: it is {MAYBE_MIRRORED}, "
            "or pass `scope` as a string to take it as it is."
        )


def refuse_unnamed_layer(found: Finding, opened: OpenedSource) -> None:
    """Raise a MismatchError if the variable was found by what only looks like its layer's name."""
    if found.stored in opened.in_unnamed_layers and not found.is_by_place:
        raise MismatchError(
            f"{opened.label} holds no names of layers: 'dense_1' there means the second Dense. The model is "
            f"not known to have the same layers, so {found.stored.name!r} may be another layer's. Pass "
            "`scope` as a string, or build the model and call weightsvc.restore."
        )


def refuse_shifted_numbers(found: Finding, series: Series, around: LayersAround) -> None:
    """Raise a MismatchError if a layer's automatic number means another place in the source.

    For example, `dense_1` is the first Dense of a model that was built after one other Dense, but the second
    of a source that also has `dense`.
    """
    stored, opened = found.stored, series.opened
    for layer in filter(kinds.has_automatic_name, around.chain):
        if found.is_by_place or opened.checked_numbers.get(id(layer)) is layer:
            continue
        if layer.name not in found.renumbered:
            theirs = _stored_place_of(layer.name, stored, opened)
            if theirs is None:
                continue
            siblings = around.siblings_of(layer)
            ours = _place_among(siblings, layer)
            if ours != theirs and not _fits_with_distant_layers(layer, siblings, series, theirs):
                raise MismatchError(
                    f"Keras's automatic numbers may be shifted: {layer.name!r} comes after {theirs} other "
                    f"{type(layer).__name__} layers in {opened.label}, but after {ours} in this model, so "
                    f"{stored.name!r} may be another layer's. {_HOW_TO_PAIR}"
                )
        _refuse_moved(layer, around, opened, found.renumbered)
        opened.checked_numbers[id(layer)] = layer


_HOW_TO_PAIR = "Pass `scope` as a string, or give the layers names."


def _refuse_moved(
    layer: Any, around: LayersAround, opened: OpenedSource, renumbered: Mapping[str, str]
) -> None:
    """Raise a MismatchError if a layer and a lookalike with an automatic name have changed places."""
    row = {}
    for each in filter(kinds.has_automatic_name, around.in_order_with(layer)):
        if weights := opened.by_scope_name.get(renumbered.get(each.name, each.name)):
            row[each.name] = weights[0]
    shapes = [stored.shape for stored in row.values()]
    has_lookalike = layer.name in row and shapes.count(row[layer.name].shape) > 1
    if has_lookalike and layer.name in opened.order.moved_among(row, renumbered):
        raise MismatchError(
            f"{layer.name!r} lies in another place among its neighbours than in {opened.label}, so its "
            f"automatic name may mean another layer there. {_HOW_TO_PAIR}"
        )


def _fits_with_distant_layers(layer: Any, siblings: list[Any], series: Series, stored_place: int) -> bool:
    """Tell whether a layer has the stored place once layers are counted that are not known siblings."""
    siblings = [*siblings, *_yet_to_be_called(layer, series.opened)]
    if _place_among(siblings, layer) == stored_place:
        return True
    # Another branch of a functional model is not connected to this one yet.
    siblings += filter(kinds.is_keras_layer, series.unfinished_parts())
    # The names that variables were made with may leave out the models around their layers.
    within = [each for sibling in siblings for each in layers_in(sibling)]
    return stored_place in (_place_among(siblings, layer), _place_among(within, layer))


def _yet_to_be_called(layer: Any, opened: OpenedSource) -> list[Any]:
    """Return the unbuilt layers that have a lower number than this one, and that the source has after it.

    In `Dense(2)(Dense(4)(x))`, the layer that is called last is made first, and so has the lower number.
    """
    stored = opened.by_scope_name
    later = set()
    for name in stored:
        if layer.name in stored and _count_before(layer.name, {name}):
            if_earlier = {each: stored[each][0] for each in (name, layer.name)}
            if opened.order.moved_among(if_earlier, {}):
                later.add(name)
    if not later:
        return []
    return [other for other in unbuilt_layers(type(layer)) if other.name in later]


def _stored_place_of(layer: str, stored: Variable, opened: OpenedSource) -> int | None:
    """Count the stored siblings that have a lower number than the layer so called, if `stored` lies in it."""
    for name in (stored.name, *aliases_of(stored)):
        segments = name.split("/")[:-1]
        if layer in segments:
            children = opened.children_by_name if name == stored.name else opened.children_by_alias
            return _count_before(layer, children["/".join(segments[: segments.index(layer)])])
    return None


def _place_among(others: Iterable[Any], layer: Any) -> int:
    return _count_before(layer.name, {other.name for other in others})


def _count_before(name: str, others: set[str]) -> int:
    """Count the other names that are this one with a lower number."""
    kind, number = without_number(name), number_of(name)
    return sum(without_number(other) == kind and number_of(other) < number for other in others)
