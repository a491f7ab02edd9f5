"""The search. A path gives weights to the units so far; it lives while their outputs were seen in PyTorch.

Query, key and value all give such outputs, in any order, so every choice that fits is followed to the end.
"""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from blake3 import blake3

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.derived import value_of
from weightsvc._checkpoint.dtypes import Array, to_bytes
from weightsvc._checkpoint.streaming import Progress
from weightsvc._recipes.search.candidates import Candidates, Use, uses_of
from weightsvc._recipes.search.fingerprints import fingerprint, sections_of
from weightsvc._recipes.search.outcomes import SLACK, DeadEnd, Path, ambiguity, nearest_of, refusal
from weightsvc._recipes.search.outputs import output_error
from weightsvc._recipes.search.reference import Recording
from weightsvc._recipes.search.units import Choice, Stop, Subject, Unit
from weightsvc._restore.model import LiveVariable

# How many tensors are tried, in the order of their use, where nothing points to one.
_NEARBY = 6
_RUNS, _RUNS_PER_UNIT, _MAX_REHEARSALS = 300, 20, 5000
_MAX_RESUMED, _MAX_UNCHECKED_IN_A_ROW, _GUESSES = 6, 2, 3
# How hard a unit is tried: with the likely tensors, with all, or without a look at its output.
_LIKELY, _ALL, _UNCHECKED = range(3)


class Search:
    def __init__(
        self, subject: Subject, recording: Recording, tolerance: float, on_progress: Progress
    ) -> None:
        self._subject, self._recording, self._tolerance, self._on_progress = (
            subject,
            recording,
            tolerance,
            on_progress,
        )
        self._candidates, self._units = Candidates(recording), subject.units()
        self._efforts: Counter[Unit] = Counter()
        self._runs_left, self._reached = _RUNS + _RUNS_PER_UNIT * len(self._units), 0
        self._waiting = [Path({})]
        self._dead_ends: list[DeadEnd] = []
        self._survivors: list[Choice] = []
        self._fed_as_in_pytorch: set[Unit] = set()
        # The error of each choice, by the unit and the digests of its inputs. Many paths share those.
        self._trials: dict[object, dict[object, float]] = defaultdict(dict)
        self._applied: dict[bytes, list[Variable]] = {}
        self._digest_of = functools.cache(lambda expression: _digest(value_of(expression)))

    def solve(self) -> Choice:
        """Return the choice with which the outputs agree. Raise MismatchError unless there is just one."""
        failures: list[DeadEnd] = []
        while True:
            while self._waiting and self._runs_left and len(self._survivors) < 2:
                self._runs_left -= 1
                self._follow(self._waiting.pop())
            if len(self._survivors) > 1:
                raise MismatchError(ambiguity(*self._survivors))
            if self._survivors and not self._waiting:
                return self._survivors[0]
            if self._waiting or not self._try_harder(failures):
                raise MismatchError(refusal(failures, self._subject, self._recording, self._tolerance))

    def _try_harder(self, failures: list[DeadEnd]) -> bool:
        """Resume the paths that came furthest, unless that is hopeless. Note where they failed."""
        unit = max((end.unit for end in self._dead_ends), key=self._units.index)
        ends = [end for end in self._dead_ends if end.unit is unit]
        failures[:] = [
            *(end for end in failures if end.unit is not unit),
            nearest_of(ends, lambda e: e.error),
        ]
        ends.sort(key=lambda end: (end is not failures[-1], end.error))
        errors = (error for _, error in reversed(ends[0].path.errors))
        unchecked = len(list(itertools.takewhile(lambda error: error > self._tolerance, errors)))
        # After a unit that did not fit, it is the input that is wrong, whichever tensor is tried.
        self._efforts[unit] = max(self._efforts[unit] + 1, _UNCHECKED if unchecked else _ALL)
        self._waiting, self._dead_ends = [end.path for end in ends[:_MAX_RESUMED]][::-1], []
        is_spent = self._efforts[unit] > _UNCHECKED or unchecked >= _MAX_UNCHECKED_IN_A_ROW
        return not (is_spent or unit is self._subject.end)

    def _follow(self, path: Path) -> None:
        def visit(unit: Unit, inputs: list[Array], call: Callable[[], list[Array]]) -> None:
            nonlocal path
            if loose := [variable for variable in unit.loose if variable not in path.choice]:
                # The run has gone past their use, so it starts again with each option.
                self._branch(path, unit, loose[0])
                raise Stop
            if not unit.variables or unit.variables[0] in path.choice:
                return
            path, *others = self._extended(path, unit, inputs, call)
            self._waiting += others[::-1]
            self._subject.give(path.choice)
            self._reached = max(self._reached, self._units.index(unit))
            self._on_progress(self._reached + 1, len(self._units))

        def rehearse(units: list[Unit], run: Callable[[], object]) -> None:
            """A decoder's keys and values all have one input, and so make too many paths to run in full."""
            nonlocal path
            is_decided = all(variable in path.choice for unit in units for variable in unit.variables)
            if is_decided or any(variable not in path.choice for unit in units for variable in unit.loose):
                return
            outside, through = len(self._waiting), []
            self._waiting.append(path)
            for _ in range(_MAX_REHEARSALS):
                path = self._waiting.pop()
                self._subject.give(
                    {v: path.choice[v] for u in units for v in u.variables if v in path.choice}
                )
                with contextlib.suppress(Stop):
                    run()
                    through.append(path)
                if len(self._waiting) == outside:
                    break
            if not through:
                raise Stop
            path, *others = through
            self._waiting += others[::-1]
            self._subject.give(path.choice)

        self._subject.give(path.choice)
        if (outputs := self._subject.run(visit, rehearse)) is not None:
            if (error := output_error(outputs, self._recording.outputs)) <= self._tolerance:
                self._survivors.append(path.choice)
            else:
                self._dead_ends.append(DeadEnd(path, self._subject.end, error, None))

    def _branch(self, path: Path, unit: Unit, variable: LiveVariable) -> None:
        used = set(uses_of(path.choice))
        options = self._distinct(self._nearby([variable], used) or self._nearby([variable], set()))
        if not options:
            raise MismatchError(
                f"No tensor that the reference uses fits {variable.name!r}, of shape {variable.shape}."
            )
        self._waiting += [path._replace(choice={**path.choice, **option}) for option in options[::-1]]

    def _extended(
        self, path: Path, unit: Unit, inputs: list[Array], call: Callable[[], list[Array]]
    ) -> list[Path]:
        """Return the paths on which the unit fits. Raise Stop if there are none."""
        limit, tried = SLACK * self._tolerance, list[tuple[float, Choice]]()
        digests = tuple(map(_digest, inputs))
        applied = self._applied_to(inputs[0], digests[0]) if inputs else []
        # Most paths end here: another has brought this unit an input that PyTorch has too.
        is_astray = not applied and unit in self._fed_as_in_pytorch and self._efforts[unit] == _LIKELY
        known = self._trials[unit, digests]
        fitting: list[Choice] = []
        for tier in () if is_astray else self._tiers(unit, applied, set(uses_of(path.choice))):
            for choice in (choice for choice in tier if not any(choice == other for _, other in tried)):
                if (key := tuple(choice.items())) not in known:
                    self._subject.give(choice)
                    known[key] = self._error_of(call())
                tried.append((known[key], choice))
            if fitting := [choice for error, choice in tried if error <= limit]:
                self._fed_as_in_pytorch.update([unit] if applied else [])
                break
            if tried and self._efforts[unit] == _UNCHECKED:
                fitting = [choice for _, choice in sorted(tried, key=lambda each: each[0])[:_GUESSES]]
                break
        if fitting:
            errors = {id(choice): error for error, choice in tried}
            return [
                Path({**path.choice, **choice}, (*path.errors, (unit, errors[id(choice)])))
                for choice in self._distinct(fitting)
            ]
        nearest = nearest_of(tried, lambda each: each[0]) if tried else (np.inf, None)
        self._dead_ends.append(DeadEnd(path, unit, *nearest))
        raise Stop

    def _applied_to(self, array: Array, digest: bytes) -> list[Variable]:
        """Return the tensors that PyTorch applied to such values."""
        if digest not in self._applied:
            found, limit = fingerprint(array), SLACK * self._tolerance
            self._applied[digest] = [
                t for t, seen in self._recording.inputs.items() if seen.error_of(found) <= limit
            ]
        return self._applied[digest]

    def _tiers(self, unit: Unit, applied: list[Variable], used: set[Use]) -> Iterator[list[Choice]]:
        """Yield ever less likely choices. The first are of the tensors that PyTorch applied to this input."""
        direct = [
            choice for tensor in applied for choice in self._candidates.led_by(tensor, unit.variables, used)
        ]
        yield [choice for choice in direct if used.isdisjoint(uses_of(choice))]
        yield list(self._candidates.fused_from(applied, unit.variables))
        yield self._nearby(unit.variables, used)
        # Tied weights are used twice.
        yield direct
        if self._efforts[unit] == _ALL:
            yield self._nearby(unit.variables, set(), None)

    def _nearby(
        self, variables: list[LiveVariable], used: set[Use], count: int | None = _NEARBY
    ) -> list[Choice]:
        def unused(tensor: Variable) -> list[Choice]:
            choices = () if (tensor, None) in used else self._candidates.led_by(tensor, variables, used)
            return [choice for choice in choices if used.isdisjoint(uses_of(choice))]

        fitting = itertools.islice(filter(None, map(unused, self._recording.inputs)), count)
        return [choice for choices in fitting for choice in choices]

    def _error_of(self, outputs: list[Array]) -> float:
        def of(array: Array) -> float:
            return self._recording.activations.error_of(fingerprint(array))

        if not outputs or (whole := of(outputs[0])) <= SLACK * self._tolerance:
            return whole if outputs else np.inf
        return min(whole, *(max(map(of, sections_of(outputs[0], count)), default=np.inf) for count in (2, 3)))

    def _distinct(self, choices: list[Choice]) -> list[Choice]:
        """Of those with equal values, keep the likeliest."""
        if len(choices) < 2:
            return choices
        by_values: dict[tuple[bytes, ...], Choice] = {}
        for choice in choices:
            by_values.setdefault(tuple(self._digest_of(choice[v]) for v in sorted(choice, key=id)), choice)
        return list(by_values.values())


def _digest(array: Array) -> bytes:
    return blake3(to_bytes(array)).digest()
