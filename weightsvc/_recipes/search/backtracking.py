"""The depth-first search over the layers of the Keras model.

To follow a branch is to run the model with its weights. At each layer that has none yet, LayerMatcher finds
the candidates that fit. The run goes on with the likeliest, and each other one waits as a new branch. If none
fits, the branch is a dead end. All branches are followed, since a second solution must not go unnoticed.

If all of them are dead ends, those that came furthest are resumed with a greater Effort at their last layer.
"""

import contextlib
import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from blake3 import blake3

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.derived import value_of
from weightsvc._checkpoint.dtypes import Array, to_bytes
from weightsvc._checkpoint.streaming import Progress
from weightsvc._recipes.search.candidates import Candidates, Use, uses_of
from weightsvc._recipes.search.comparing import (
    ACTIVATION_SLACK,
    FUSED_COUNTS,
    fingerprint,
    output_error,
    split_fused,
)
from weightsvc._recipes.search.failures import Branch, DeadEnd, explain_ambiguity, explain_failure
from weightsvc._recipes.search.reference import Recording
from weightsvc._recipes.search.trial_model import Assignment, Layer, LayerCall, StopRun, TrialModel
from weightsvc._restore.model import LiveVariable

# The search gives up after this many runs of the model, plus this many for each layer.
_BASE_RUNS = 300
_RUNS_PER_LAYER = 20
# How often one attention layer may run by itself, within one run of the model.
_MAX_ATTENTION_RUNS = 5000
# How many dead ends are resumed with a greater effort.
_MAX_RESUMED = 6
# How many candidates Effort.GUESS keeps, and for how many layers in a row it may be needed.
_GUESSES = 3
_MAX_GUESSED_IN_A_ROW = 2
# Among candidates that do not fit, an error that is smaller by less than this factor is so by chance.
_CHANCE_FACTOR = 5

_Item = TypeVar("_Item")


class Effort(enum.IntEnum):
    """How hard the search tries at one layer."""

    LIKELY_TENSORS = 0
    ALL_TENSORS = 1
    # Go on with the nearest candidates, though none fits. The models may take the same steps in another
    # order, so that PyTorch never computed this layer's output, and yet the next layer's.
    GUESS = 2


class _Trial(NamedTuple):
    """A candidate for one layer, and the error of the layer's output with it."""

    candidate: Assignment
    error: float


class Search:
    """One search for the weights with which the model gives the recorded outputs."""

    def __init__(
        self, model: TrialModel, recording: Recording, tolerance: float, on_progress: Progress
    ) -> None:
        self._model = model
        self._recording = recording
        self._tolerance = tolerance
        self._on_progress = on_progress
        self._layers = model.layers_in_order()
        self._matcher = LayerMatcher(model, recording, ACTIVATION_SLACK * tolerance)
        self._efforts = dict.fromkeys(self._layers, Effort.LIKELY_TENSORS)
        self._layers_reached = 0
        # The branch that the model is running with, and the stack of those that wait.
        self._branch = Branch({})
        self._waiting = [self._branch]
        self._solutions: list[Assignment] = []
        # The dead ends since the search was last resumed.
        self._dead_ends: list[DeadEnd] = []
        # For the error message: the best dead end at each layer where all branches ended, the latest last.
        self._failures: list[DeadEnd] = []

    def solve(self) -> Assignment:
        """Return the assignment with which the outputs agree. Raise MismatchError unless it is unique."""
        for _ in range(_BASE_RUNS + _RUNS_PER_LAYER * len(self._layers)):
            self._follow(self._waiting.pop())
            if len(self._solutions) > 1:
                raise MismatchError(explain_ambiguity(*self._solutions))
            if self._waiting:
                continue
            if self._solutions:
                return self._solutions[0]
            if not self._resume_furthest_dead_ends():
                break
        raise MismatchError(explain_failure(self._failures, self._model, self._recording, self._tolerance))

    def _follow(self, branch: Branch) -> None:
        """Run the model on one branch, until that is a solution or a dead end, or has been divided."""
        self._switch_to(branch)
        outputs = self._model.run(self._before_layer, self._before_attention)
        if outputs is None:
            return
        error = output_error(outputs, self._recording.outputs)
        if error <= self._tolerance:
            self._solutions.append(self._branch.assignment)
        else:
            self._dead_ends.append(DeadEnd(self._branch, self._model.end, error, None))

    def _switch_to(self, branch: Branch) -> None:
        self._branch = branch
        self._model.assign(branch.assignment)

    def _postpone(self, branches: list[Branch]) -> None:
        """Put branches on the stack, so that the first of them is followed first."""
        self._waiting += reversed(branches)

    def _undecided(self, variables: list[LiveVariable]) -> list[LiveVariable]:
        return [variable for variable in variables if variable not in self._branch.assignment]

    def _before_layer(self, layer: Layer, inputs: list[Array], call: LayerCall) -> None:
        """Give the layer the weights that fit, and leave a branch for each alternative."""
        branch = self._branch
        if bare_variables := self._undecided(layer.bare_variables):
            # The model has already used this variable, so it must start again for each candidate.
            candidates = self._matcher.candidates_for_bare(bare_variables[0], branch.assignment)
            self._postpone([Branch({**branch.assignment, **each}, branch.errors) for each in candidates])
            raise StopRun
        if not self._undecided(layer.variables):
            return

        kept, tried = self._matcher.match(layer, inputs, call, branch.assignment, self._efforts[layer])
        if not kept:
            if tried:
                nearest = _first_of_the_nearest(tried, lambda trial: trial.error)
                self._dead_ends.append(DeadEnd(branch, layer, nearest.error, nearest.candidate))
            else:
                self._dead_ends.append(DeadEnd(branch, layer, np.inf, None))
            raise StopRun

        likeliest, *others = [
            Branch({**branch.assignment, **candidate}, (*branch.errors, (layer, error)))
            for candidate, error in kept
        ]
        self._postpone(others)
        self._switch_to(likeliest)
        self._layers_reached = max(self._layers_reached, self._layers.index(layer) + 1)
        self._on_progress(self._layers_reached, len(self._layers))

    def _before_attention(self, layers: list[Layer], run_attention: Callable[[], None]) -> None:
        """Follow the branches within an attention layer by running only that layer.

        In a decoder, the keys and values of all blocks have the same input, and so all fit each other's
        places. That makes too many branches to run the whole model for each.
        """
        variables = [variable for layer in layers for variable in layer.variables]
        bare_variables = [variable for layer in layers for variable in layer.bare_variables]
        if not self._undecided(variables) or self._undecided(bare_variables):
            return

        waiting_outside = len(self._waiting)
        self._waiting.append(self._branch)
        completed = []
        for _ in range(_MAX_ATTENTION_RUNS):
            self._branch = self._waiting.pop()
            assignment = self._branch.assignment
            self._model.assign({each: assignment[each] for each in variables if each in assignment})
            with contextlib.suppress(StopRun):
                run_attention()
                completed.append(self._branch)
            if len(self._waiting) == waiting_outside:
                break
        if not completed:
            raise StopRun
        self._postpone(completed[1:])
        self._switch_to(completed[0])

    def _resume_furthest_dead_ends(self) -> bool:
        """Queue the branches that came furthest, with a greater effort. Return False if it is hopeless."""
        layer = max((end.layer for end in self._dead_ends), key=self._layers.index)
        ends = [end for end in self._dead_ends if end.layer is layer]
        self._dead_ends = []
        best = _first_of_the_nearest(ends, lambda end: end.error)
        self._failures = [failure for failure in self._failures if failure.layer is not layer]
        self._failures.append(best)

        guessed = self._guessed_in_a_row(best.branch)
        if (
            layer is self._model.end
            or self._efforts[layer] == Effort.GUESS
            or guessed >= _MAX_GUESSED_IN_A_ROW
        ):
            return False
        # After a guess, it is the layer's input that is wrong, so trying all tensors would not help.
        if guessed or self._efforts[layer] == Effort.ALL_TENSORS:
            self._efforts[layer] = Effort.GUESS
        else:
            self._efforts[layer] = Effort.ALL_TENSORS
        ends.sort(key=lambda end: (end is not best, end.error))
        self._postpone([end.branch for end in ends[:_MAX_RESUMED]])
        return True

    def _guessed_in_a_row(self, branch: Branch) -> int:
        """Return how many of the branch's last layers have an error beyond the tolerance."""
        count = 0
        for _, error in branch.errors:
            count = count + 1 if error > self._tolerance else 0
        return count


class LayerMatcher:
    """Tries candidates in one layer at a time. One fits if the output's error is within `max_error`."""

    def __init__(self, model: TrialModel, recording: Recording, max_error: float) -> None:
        self._model = model
        self._recording = recording
        self._max_error = max_error
        self._candidates = Candidates(recording)
        # The layers that have fitted on some branch, with an input that the reference had too.
        self._matched_with_known_input: set[Layer] = set()
        # Many branches bring a layer the same inputs, so these caches go by digests of the inputs.
        self._errors: dict[object, dict[object, float]] = defaultdict(dict)
        self._tensors_by_input: dict[bytes, list[Variable]] = {}
        self._digest_of_value = functools.cache(lambda expression: _digest(value_of(expression)))

    def match(
        self, layer: Layer, inputs: list[Array], call: LayerCall, assigned: Assignment, effort: Effort
    ) -> tuple[list[_Trial], list[_Trial]]:
        """Try candidates until some fit. Return those to go on with, and all that were tried."""
        digests = tuple(map(_digest, inputs))
        applied = self._tensors_applied_to(inputs[0], digests[0]) if inputs else []
        if not applied and layer in self._matched_with_known_input and effort == Effort.LIKELY_TENSORS:
            # Another branch gives this layer an input that the reference had. Most wrong branches end here.
            return [], []

        errors = self._errors[layer, digests]
        tried: list[_Trial] = []
        for group in self._groups_of_candidates(layer, applied, set(uses_of(assigned)), effort):
            for candidate in group:
                if any(candidate == trial.candidate for trial in tried):
                    continue
                key = tuple(candidate.items())
                if key not in errors:
                    self._model.assign(candidate)
                    errors[key] = self._error_of(call())
                tried.append(_Trial(candidate, errors[key]))

            kept = [trial for trial in tried if trial.error <= self._max_error]
            if kept and applied:
                self._matched_with_known_input.add(layer)
            if not kept and effort == Effort.GUESS:
                kept = sorted(tried, key=lambda trial: trial.error)[:_GUESSES]
            if kept:
                return _without_repeats(kept, lambda trial: self._digests_of(trial.candidate)), tried
        return [], tried

    def candidates_for_bare(self, variable: LiveVariable, assigned: Assignment) -> list[Assignment]:
        """Return the candidates for a variable that belongs to no layer, and so cannot be tried by itself."""
        candidates = self._candidates.from_next_unused([variable], set(uses_of(assigned)))
        if not candidates:
            # The variable may be tied to one that is already decided.
            candidates = self._candidates.from_next_unused([variable], set())
        if not candidates:
            raise MismatchError(
                f"No tensor that the reference uses fits {variable.name!r}, of shape {variable.shape}."
            )
        return _without_repeats(candidates, self._digests_of)

    def _groups_of_candidates(
        self, layer: Layer, applied: list[Variable], used: set[Use], effort: Effort
    ) -> Iterator[list[Assignment]]:
        """Yield ever less likely groups. `applied` are the tensors that PyTorch applied to this input."""
        candidates, variables = self._candidates, layer.variables
        from_applied = [
            each for tensor in applied for each in candidates.from_tensor(tensor, variables, used)
        ]
        yield [candidate for candidate in from_applied if used.isdisjoint(uses_of(candidate))]
        yield list(candidates.from_joined_modules(applied, variables))
        yield candidates.from_next_unused(variables, used)
        # Tied weights are used twice.
        yield from_applied
        if effort == Effort.ALL_TENSORS:
            yield candidates.from_next_unused(variables, set(), max_tensors=None)

    def _tensors_applied_to(self, array: Array, digest: bytes) -> list[Variable]:
        """Return the tensors that the reference applied to an input with the array's fingerprint."""
        if digest not in self._tensors_by_input:
            wanted = fingerprint(array)
            self._tensors_by_input[digest] = [
                tensor
                for tensor, inputs in self._recording.inputs.items()
                if inputs.error_of(wanted) <= self._max_error
            ]
        return self._tensors_by_input[digest]

    def _error_of(self, outputs: list[Array]) -> float:
        """Return the error of a layer's first output against the nearest activation of the reference."""
        if not outputs:
            return np.inf
        activations = self._recording.activations
        error = activations.error_of(fingerprint(outputs[0]))
        if error <= self._max_error:
            return error
        # The layer may fuse several of the reference's. Then each section of its output must be known.
        for count in FUSED_COUNTS:
            if sections := split_fused(outputs[0], count):
                error = min(error, max(activations.error_of(fingerprint(each)) for each in sections))
        return error

    def _digests_of(self, candidate: Assignment) -> object:
        """Return a key that is the same for candidates that give the variables the same values."""
        return tuple(self._digest_of_value(candidate[variable]) for variable in sorted(candidate, key=id))


def _without_repeats(items: list[_Item], key_of: Callable[[_Item], object]) -> list[_Item]:
    """Return the first, which is the likeliest, of the items with each key. A lone item needs no key."""
    if len(items) == 1:
        return items
    by_key: dict[object, _Item] = {}
    for item in items:
        by_key.setdefault(key_of(item), item)
    return list(by_key.values())


def _first_of_the_nearest(items: list[_Item], error_of: Callable[[_Item], float]) -> _Item:
    """Return the first, which is the likeliest, of the items whose error is about as small as any."""
    least = min(map(error_of, items))
    return next(item for item in items if error_of(item) <= _CHANCE_FACTOR * least)


def _digest(array: Array) -> bytes:
    return blake3(to_bytes(array)).digest()
