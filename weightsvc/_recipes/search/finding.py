"""`find_recipe`, which runs the steps of the search in turn. Keras and PyTorch are imported on a call."""

import sys
from collections.abc import Sequence
from typing import Any

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.libraries import is_instance
from weightsvc._base.terminal import progress_bar
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.derived import dropped_from, is_counter
from weightsvc._checkpoint.expressions import Expression
from weightsvc._frameworks.table import framework_of
from weightsvc._recipes.recipe import Recipe
from weightsvc._recipes.search.comparing import output_error
from weightsvc._recipes.writing import as_rules
from weightsvc._restore.restore import restore_into


def find_recipe(
    model: Any, reference: Any, inputs: Any, reference_inputs: Sequence[Any], *, tolerance: float = 2e-5
) -> Recipe:
    """Find the recipe that makes a Keras model compute what a PyTorch model does, and restore it by that.

    Args:
        model: A Keras model, with any weights.
        reference: The torch.nn.Module of which the model is a copy.
        inputs: A batch for the model, which is called as `model(inputs)`.
        reference_inputs: The same batch for the reference, which is called as `reference(*reference_inputs)`.
        tolerance: The largest error of an output, relative to its largest magnitude.

    Raises:
        MismatchError: No mapping gives the reference's outputs, or several do. Both models are as they were.
    """
    framework = framework_of(model)
    if framework is None or not _is_keras_layer(model):
        raise FormatError(f"`find_recipe` takes a Keras model first, not a {type(model).__name__}.")
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(reference, torch.nn.Module):
        raise FormatError(f"The reference must be a torch.nn.Module, not a {type(reference).__name__}.")
    if not isinstance(reference_inputs, list | tuple):
        reference_inputs = [reference_inputs]
    from weightsvc._recipes.search.backtracking import Search
    from weightsvc._recipes.search.reference import record
    from weightsvc._recipes.search.trial_model import TrialModel

    recording = record(reference, reference_inputs)
    trial_model = TrialModel(framework, model, inputs)
    try:
        with progress_bar("Matching layers", in_bytes=False) as on_progress:
            solution = Search(trial_model, recording, tolerance, on_progress).solve()
        expressions = {variable.name: expression for variable, expression in solution.items()}
        recipe = _as_recipe(expressions, recording.weights)

        restore_into(framework, model, recipe.apply(recording.weights), None)
        difference = output_error(trial_model.outputs(), recording.outputs)
        if difference > tolerance:
            raise MismatchError(
                f"The outputs agreed in one run, but differ by {difference:.1e} in the next. "
                "Is the model random?"
            )
    except MismatchError as error:
        trial_model.reset()
        advice = _advice_on_precision(recording.half_dtypes)
        raise MismatchError(
            f"Found no recipe for {trial_model.label}. {error}{advice} Nothing was changed."
        ) from None
    except BaseException:
        trial_model.reset()
        raise
    return recipe


def _advice_on_precision(half_dtypes: set[str]) -> str:
    """Return the sentences that an error gets if the reference uses half precision."""
    if not half_dtypes:
        return ""
    return (
        f" The reference uses {' and '.join(sorted(half_dtypes))}, whose rounding may be the cause. Give "
        "both models the same inputs in float32, and let neither cast or autocast to half precision."
    )


def _is_keras_layer(model: object) -> bool:
    """Tell whether it is a model or layer of Keras, without importing Keras if the program has not."""
    return is_instance(model, "keras", "Layer") or is_instance(model, "tf_keras.layers", "Layer")


def _as_recipe(expressions: dict[str, Expression], weights: Checkpoint) -> Recipe:
    """Return the recipe for a solution.

    A strict restore objects if a recipe leaves out part of a layer, such as a bias. But the outputs agree
    without those tensors, so the recipe lists them under `ignore`.
    """
    rules = as_rules(expressions, weights)
    dropped_by_layer = dropped_from(Recipe(rules).apply(weights))
    dropped = {tensor.name for tensors in dropped_by_layer.values() for tensor in tensors}
    return Recipe(rules, ignore=sorted(name for name in dropped if not is_counter(name)))
