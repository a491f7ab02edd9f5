"""How far a branch of the search came, and the messages that say why the search found no single solution."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from weightsvc._base.names import abridge
from weightsvc._recipes.search.candidates import uses_of
from weightsvc._recipes.search.comparing import output_errors
from weightsvc._recipes.search.reference import Recording
from weightsvc._recipes.search.trial_model import Assignment, Layer, TrialModel
from weightsvc._recipes.writing import as_fields

# The error that rounding to float32 gives a single layer.
_ROUNDING_ERROR = 3e-7
# An error that is this many times all earlier ones is not from rounding.
_JUMP_FACTOR = 10
# An error up to this may have built up over several layers. A larger one arises where it shows.
_SMALL_ERROR = 1e-3


class Branch(NamedTuple):
    """The weights of the layers up to some point."""

    assignment: Assignment
    # The error of each of those layers' outputs, in order.
    errors: tuple[tuple[Layer, float], ...] = ()


class DeadEnd(NamedTuple):
    """A branch, and the next layer, for which no candidate fits. That may also be the model's output."""

    branch: Branch
    layer: Layer
    error: float
    # The candidate that has this error, if the layer had any.
    nearest: Assignment | None


def explain_failure(
    failures: Sequence[DeadEnd], model: TrialModel, recording: Recording, tolerance: float
) -> str:
    """Return why there is no solution, given the best dead end at each layer where the search got stuck.

    The message is about the first of them, since the search got past that one only by guessing.
    """
    if not failures:
        return "Too many mappings fit to try them all. Use a longer and more varied batch."
    first, last = failures[0], failures[-1]
    layer = first.layer
    if layer is model.end:
        sentences = _describe_wrong_outputs(first, model, recording, tolerance)
    elif first.nearest is None:
        shapes = {
            variable.name.removeprefix(f"{layer.name}/"): variable.shape for variable in layer.variables
        }
        return f"Nothing fits the layer {layer.name!r}: no module of the reference has tensors for {shapes}."
    else:
        tensors = list(dict.fromkeys(use.tensor.name for use in uses_of(first.nearest)))
        sentences = [
            f"Nothing fits the layer {layer.name!r}.",
            f"The nearest candidate, {abridge(tensors)}, has an error of {first.error:.1e}.",
        ]

    if drift := _start_of_drift(first, tolerance):
        start, error = drift
        sentences.append(f"The error first rises above rounding at {start.name!r}, with {error:.1e}.")
    sentences.append("Compare activations, epsilons, padding, masks and inputs, there and just before.")
    later_errors = last.branch.errors[len(first.branch.errors) :]
    if any(error <= tolerance for _, error in later_errors):
        sentences.append("Some later layers fit, so the fault may also lie further on.")
    return " ".join(sentences)


def _describe_wrong_outputs(
    end: DeadEnd, model: TrialModel, recording: Recording, tolerance: float
) -> list[str]:
    """Return the sentences for a branch on which every layer fits. This runs the model again."""
    model.assign(end.branch.assignment)
    outputs = model.outputs()
    if math.isfinite(end.error):
        how = f"by {end.error:.1e}"
    else:
        shapes = [array.shape for array in outputs.values()]
        reference_shapes = [array.shape for array in recording.outputs.values()]
        how = f"in shape or by NaN: {shapes} and {reference_shapes}"
    if end.branch.errors:
        last_layer, _ = end.branch.errors[-1]
        how += f", after {last_layer.name!r}"
    sentences = [f"Every layer fits, but the outputs differ {how}."]

    if len(outputs) > 1:
        errors = output_errors(outputs, recording.outputs)
        wrong = ["/".join(map(str, path)) for path, error in errors.items() if error > tolerance]
        sentences.append(f"Those that differ, by key or position, are {abridge(wrong)}.")
    return sentences


def _start_of_drift(end: DeadEnd, tolerance: float) -> tuple[Layer, float] | None:
    """Return the layer before a dead end at which the error jumps, and its error, if there is one.

    A small difference between the models, such as an approximate GELU, fits in its own layer. Its error
    becomes too large only some layers later.
    """
    was_off_before = any(error > tolerance for _, error in end.branch.errors)
    if end.error > _SMALL_ERROR and not was_off_before:
        return None
    largest_so_far = _ROUNDING_ERROR
    for layer, error in end.branch.errors:
        if error > min(tolerance, _JUMP_FACTOR * largest_so_far):
            return layer, error
        largest_so_far = max(largest_so_far, error)
    return None


def explain_ambiguity(one: Assignment, other: Assignment) -> str:
    """Return how two solutions differ."""
    differing = [variable for variable in one if one[variable] != other[variable]]
    alternatives = [json.dumps(as_fields(solution[differing[0]])) for solution in (one, other)]
    return (
        "The batch cannot tell two mappings apart: both give the reference's outputs, but they differ in "
        f"{abridge([variable.name for variable in differing])}. The first is {' or '.join(alternatives)}. "
        "Use a longer and more varied batch, or write a Recipe."
    )
