"""`find_recipe`: record the reference, search, restore by the result, and prove it."""

import sys
from collections.abc import Sequence
from typing import Any

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.terminal import progress_bar
from weightsvc._checkpoint.derived import dropped_from
from weightsvc._frameworks.table import framework_of
from weightsvc._recipes.folding import as_rules
from weightsvc._recipes.recipe import Recipe
from weightsvc._restore.layouts import TORCH_BOOKKEEPING
from weightsvc._restore.model import derives_from
from weightsvc._restore.restore import restore_into


def find_recipe(
    model: Any, reference: Any, inputs: Any, reference_inputs: Sequence[Any], *, tolerance: float = 2e-5
) -> Recipe:
    """Find the recipe that makes a Keras model compute what a PyTorch model does, and restore it by that.

    Args:
        model: A Keras model, with any weights. It is called as `model(inputs)`.
        reference: The torch.nn.Module that it copies. It is called as `reference(*reference_inputs)`.
        tolerance: The largest error of an output, relative to its largest magnitude.

    Raises:
        MismatchError: No mapping gives the reference's outputs, or several do. Both models are as they were.
    """
    if (framework := framework_of(model)) is None or not derives_from(model, "Layer"):
        raise FormatError(f"`find_recipe` takes a Keras model first, not a {type(model).__name__}.")
    if "torch" not in sys.modules:
        raise FormatError(f"The reference must be a torch.nn.Module, not a {type(reference).__name__}.")
    from weightsvc._recipes.search.outputs import output_error
    from weightsvc._recipes.search.reference import record
    from weightsvc._recipes.search.searching import Search
    from weightsvc._recipes.search.units import Subject

    recording = record(
        reference, reference_inputs if isinstance(reference_inputs, list | tuple) else [reference_inputs]
    )
    subject, weights = Subject(framework, model, inputs), recording.weights
    try:
        with progress_bar("Matching layers", in_bytes=False) as on_progress:
            choice = Search(subject, recording, tolerance, on_progress).solve()
        rules = as_rules({variable.name: expression for variable, expression in choice.items()}, weights)
        # The proof shows that what is left out of a layer does not matter.
        dropped = {v.name for each in dropped_from(Recipe(rules).apply(weights)).values() for v in each}
        recipe = Recipe(
            rules, ignore=sorted(name for name in dropped if not name.endswith(TORCH_BOOKKEEPING))
        )
        restore_into(framework, model, recipe.apply(weights), None)
        if (error := output_error(subject.outputs(), recording.outputs)) > tolerance:
            raise MismatchError(
                f"The outputs agreed in one run, but differ by {error:.1e} in the next. Is the model random?"
            )
    except BaseException as error:
        subject.put_back()
        if isinstance(error, MismatchError):
            raise MismatchError(
                f"Found no recipe for {subject.live.label}. {error} Nothing was changed."
            ) from None
        raise
    return recipe
