"""`restore`: plan, read, and only then assign."""

import os
from collections.abc import Sequence
from typing import Any

from weightsvc import _sources
from weightsvc._core.checkpoint import Checkpoint, entry_of, read_selections
from weightsvc._core.errors import FormatError, MismatchError
from weightsvc._core.selection import select_all
from weightsvc._tf.casting import cast_array
from weightsvc._tf.explain import refusal_of, report_of
from weightsvc._tf.plan import Match, make_plan
from weightsvc._tf.report import Report
from weightsvc._tf.scopes import Scope, ScopeRule
from weightsvc._tf.tensors import to_tensor
from weightsvc._tf.walkers import walk


def restore(
    model: object,
    source: Checkpoint | str | os.PathLike[str],
    scope: Scope = None,
    *,
    strict: bool = True,
    cast: bool = False,
    dry_run: bool = False,
) -> Report:
    """Assign stored values to the variables of a built Keras 3 model or layer: all of them, or none.

    A variable's name is the chain of layer names below `model`, as in "encoder/dense/kernel".

    Args:
        model: The model or layer.
        source: A Checkpoint, a path or a ref.
        scope: Where each variable lies in the source. None: under its own name. A string: under that scope.
            A mapping from scopes of the model to scopes of the source, or to other Checkpoints: the longest
            key wins, and variables under no key are left alone. A callable: it turns the model's name into
            the source's, or into None to skip the variable.
        strict: Whether a variable that is missing, differs in shape or dtype, or is left over in a restored
            layer is an error. Otherwise the rest is restored, and the report lists these.
        cast: Convert dtypes. Floats are rounded; a value that the new dtype cannot hold is an error.
        dry_run: Check and report, but read and assign nothing.

    Raises:
        MismatchError: With everything that does not fit. Matching nothing is an error even if not strict.
    """
    walked = walk(model)
    if walked is None:
        raise FormatError(
            f"Cannot restore into an object of type {type(model).__name__}: `restore` takes a Keras 3 model "
            "or layer, then the source. For other variables, use restore_initializer."
        )
    with _sources.open(source) as checkpoint:
        plan = make_plan(walked, ScopeRule(scope, checkpoint, walked), cast=cast)
        if not plan.matched or (strict and not plan.is_complete):
            raise MismatchError(refusal_of(plan))
        if not dry_run:
            for match, tensor in zip(plan.matched, _read(plan.matched), strict=True):
                match.target.assign(tensor)
        return report_of(plan)


def _read(matches: Sequence[Match]) -> list[Any]:
    """Return a tensor for each match. Variables may share one, since TensorFlow copies before it writes."""
    wanted = {entry_of(match.stored): match.stored for match in matches}
    arrays = read_selections([(stored, select_all(stored.shape)) for stored in wanted.values()])
    by_entry = dict(zip(wanted, arrays, strict=True))
    tensors = []
    for target, _, stored in matches:
        entry = entry_of(stored)
        array = by_entry[entry]
        if entry.dtype != target.dtype:
            array = cast_array(array, target.dtype, stored.name)
        tensors.append(to_tensor(array))
    return tensors
