"""Finding the stored variable that an initializer is to read, and checking that it fits.

`candidate_names` lists what the new variable may be called in the source, and `find` picks among those names.
An initializer sees one variable at a time, so it cannot do all that `restore` does. The checks at the end
raise or warn where that could give a wrong model.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.names import abridge, join, relative_to
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of, label_of
from weightsvc._frameworks.initializer.call_stack import CallStack, layers_behind
from weightsvc._frameworks.initializer.opened_sources import OpenedSource
from weightsvc._frameworks.keras import kinds
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import derives_from, is_convolution
from weightsvc._frameworks.keras.lookups import compare_lookups
from weightsvc._frameworks.keras.stored_lookups import StoredLookups
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._restore.resize import Resize

InitializerScope = str | Callable[[str], str] | None


class CandidateNames(NamedTuple):
    """The names under which the source may hold the new variable."""

    # These are equally likely, so it is an error if more than one of them fits.
    names: list[str]
    # These are tried only if the source has none of `names`.
    fallbacks: list[str]
    # Whether a stored name that ends in the first of `names` counts as one of them.
    may_be_nested: bool


def candidate_names(var_name: str | None, scope: InitializerScope, stack: CallStack) -> CandidateNames:
    """Return the names to look for. The call stack supplies what `var_name` and `scope` leave open."""
    if var_name is not None and isinstance(scope, str):
        return _exactly(scope, var_name)
    variable = stack.new_variable()
    name = var_name or variable.name
    if name is None:
        raise FormatError(
            "restore_initializer cannot tell the name of the variable being made: it has none, or gets it "
            "only after its value, as in Sonnet. "
            "Pass `var_name`, or build the model and call weightsvc.restore."
        )
    if isinstance(scope, str):
        return _exactly(scope, name)

    outermost = stack.owners[-1] if stack.owners else None
    scopes = _with_and_without(tf_private.name_of_module(outermost), variable.scope)
    if scope is not None:
        scopes = _translate(scopes, scope)
    names = [join(each.strip("/"), name) for each in scopes]
    may_be_nested = scope is None and stack.may_lack_outer_scopes
    if kinds.is_keras_model(outermost):
        return CandidateNames(names, [], may_be_nested)
    # A layer or a module is more often part of something larger than saved alone, so its name is preferred.
    return CandidateNames(names[:1], names[1:], may_be_nested)


def _exactly(scope: str, name: str) -> CandidateNames:
    return CandidateNames([join(scope.strip("/"), name)], [], False)


def _with_and_without(outermost_name: str, scope: str) -> list[str]:
    """Return the scope, and then the same without the name of the outermost model, if it starts with that.

    `save` leaves out the name of the model that it is given. But what is outermost now may have been saved
    as a layer of a larger model.
    """
    if not outermost_name:
        return [scope]
    if scope == outermost_name:
        return [scope, ""]
    within = relative_to(scope, outermost_name)
    return [scope] if within is None else [scope, within]


def _translate(scopes: list[str], function: Callable[[str], str]) -> list[str]:
    """Apply a callable `scope` to each spelling of a scope. A dict's `__getitem__` need know only one."""
    translated: list[str] = []
    for scope in scopes:
        try:
            result = function(scope)
        except KeyError:
            if translated or scope != scopes[-1]:
                continue
            raise
        if not isinstance(result, str):
            raise FormatError(f"`scope` returned {result!r:.80} for {scope!r}: expected a string.")
        translated.append(result)
    return translated


def find(checkpoint: Checkpoint, candidates: CandidateNames, shape: Shape) -> Variable:
    """Return the stored variable that the names mean. Where several exist, the shape decides.

    Raises a NotFoundError if there is none, and a MismatchError if several have that shape.
    """
    names = candidates.names
    if len(names) == 1 and not (candidates.may_be_nested or candidates.fallbacks):
        return checkpoint[names[0]]
    if candidates.may_be_nested:
        names = names + _names_ending_in(names[0], checkpoint)
    # Two names may be aliases of one variable.
    present = list(dict.fromkeys(checkpoint[name] for name in names if name in checkpoint))
    fitting = [stored for stored in present if stored.shape == shape]
    if len(fitting) > 1:
        raise MismatchError(
            f"The name {names[0]!r} is ambiguous in {label_of(checkpoint)}: it may mean "
            f"{abridge([stored.name for stored in fitting])}. "
            "Pass `scope` as a string, or use weightsvc.restore."
        )
    if fitting:
        return fitting[0]
    if present:
        return present[0]
    for name in candidates.fallbacks:
        if name in checkpoint:
            return checkpoint[name]
    # This raises the checkpoint's own error, which suggests similar names.
    return checkpoint[candidates.names[-1]]


# Each checkpoint's names by their last two components, so that no variable needs a search through all names.
_names_by_ending: weakref.WeakKeyDictionary[Checkpoint, dict[str, list[str]]] = weakref.WeakKeyDictionary()


def _names_ending_in(name: str, checkpoint: Checkpoint) -> list[str]:
    """Return the stored names that are `name` under further scopes. A bare "kernel" would match too much."""
    if "/" not in name:
        return []
    if checkpoint not in _names_by_ending:
        index: dict[str, list[str]] = {}
        for stored_name in checkpoint:
            index.setdefault(_ending_of(stored_name), []).append(stored_name)
        _names_by_ending[checkpoint] = index
    similar = _names_by_ending[checkpoint].get(_ending_of(name), [])
    return [stored_name for stored_name in similar if stored_name.endswith(f"/{name}")]


def _ending_of(name: str) -> str:
    return "/".join(name.rsplit("/", 2)[-2:])


def check_fit(
    stored: Variable, opened: OpenedSource, stack: CallStack, shape: Shape, dtype: Any, resize: Resize | None
) -> None:
    """Raise a MismatchError unless the stored variable has the dtype, and has or can be given the shape."""
    fault = _shape_fault(stored, stack, shape, resize) or _dtype_fault(stored, dtype)
    if fault:
        raise MismatchError(f"Cannot initialize a variable from {stored.name!r} in {opened.label}: {fault}")


def _shape_fault(stored: Variable, stack: CallStack, shape: Shape, resize: Resize | None) -> str | None:
    if stored.shape == shape:
        return None
    if stack.new_variable().shape not in (None, shape):
        return (
            f"its layer asks for a piece of shape {shape} without saying which, as LSTM does for its bias. "
            "Build the model and call weightsvc.restore."
        )
    if resize is None:
        return (
            f"the stored shape is {stored.shape}, but {shape} was asked for. Pass `resize`, change the "
            "variable's shape, or name another stored one with `scope` and `var_name`."
        )
    return None


def _dtype_fault(stored: Variable, dtype: Any) -> str | None:
    if dtype is None or dtype.name == dtype_of(stored):
        return None
    return (
        f"the stored dtype is {dtype_of(stored)}, but {dtype.name} was asked for. "
        f"Make the variable {dtype_of(stored)}, or convert with weightsvc.restore(..., cast=True)."
    )


def refuse_lora_adapter(stored: Variable, opened: OpenedSource) -> None:
    """Raise a MismatchError if the source holds a trained LoRA adapter beside the variable."""
    layer, _, leaf = stored.name.rpartition("/")
    adapter = opened.checkpoint.get(join(layer, f"lora_{leaf}_b"))
    if adapter is not None and adapter[...].any():
        raise MismatchError(
            f"{stored.name!r} in {opened.label} was trained with a LoRA adapter, which an initializer would "
            f"drop. Call enable_lora and weightsvc.restore, or pass var_name={leaf!r} for the base alone."
        )


def warn_if_layers_are_unnamed(stored: Variable, opened: OpenedSource) -> None:
    if stored in opened.in_unnamed_layers:
        _warn_once(
            opened,
            f"{opened.label} holds no names of layers: 'dense_1' there means the second Dense, and an "
            "initializer cannot know which its layer will be. Use weightsvc.restore, or pass `scope` as a "
            "string.",
        )


def warn_of_theano_kernel(stored: Variable, opened: OpenedSource, stack: CallStack) -> None:
    if len(stored.shape) > 2 and is_convolution(stack.owner) and opened.is_from_theano:
        _warn_once(
            opened,
            f"{opened.label} is from Theano, whose kernels are mirrored. "
            "weightsvc.restore mirrors them back.",
        )


def warn_of_other_vocabularies(
    stored: Variable, opened: OpenedSource, stack: CallStack, resize: Resize | None
) -> None:
    """Warn if a lookup layer near the new variable has a vocabulary or bins that the source does not hold."""
    if resize is not None or not opened.may_hold_lookups:
        return
    unchecked = [layer for layer in _lookups_near(stack) if id(layer) not in opened.checked_lookups]
    opened.checked_lookups.update(id(layer) for layer in unchecked)
    doubt, warning = compare_lookups(unchecked, stored, StoredLookups(opened.checkpoint))
    if doubt:
        warning = f"{stored.name!r} in {opened.label} has {doubt}."
    if warning:
        _warn_once(opened, warning)


def _lookups_near(stack: CallStack) -> list[Any]:
    """Return the lookup layers that feed the layer being built, or that are in the same model.

    There are none unless that layer is an Embedding or a Dense, since only those read a lookup's output.
    """
    if not derives_from(stack.owner, "Embedding", "Dense"):
        return []
    nearby = layers_behind(stack.symbolic_arguments())
    for owner in stack.owners:
        if kinds.is_keras_layer(owner):
            nearby += keras_private.sublayers_of(owner)
    for layer in list(nearby):
        if derives_from(layer, "TextVectorization"):
            nearby += keras_private.sublayers_of(layer)
    return [layer for layer in nearby if derives_from(layer, "IndexLookup", "Discretization")]


def _warn_once(opened: OpenedSource, message: str) -> None:
    if message not in opened.warnings_given:
        opened.warnings_given.add(message)
        warnings.warn(message, stacklevel=3)
