"""What users do to a registry. Each operation is plain data, which a worker can perform."""

import contextlib
import io
import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import weightsvc
from tests.registry.tables import versions_of_rows
from weightsvc._cli import run_command

MODELS = ("net", "net", "other")
TAGS = ("prod", "prod", "best")
# Each table differs from the one before in two rows, so the store keeps most of them as patches.
TABLES = versions_of_rows(12, rows=48, share=0.04)


class Weights(NamedTuple):
    """The contents of a version: a table, a variable that other versions share, and one of its own."""

    table: int
    shared: int
    own: int

    def values(self):
        # The third is often most of a pack, so that gc rewrites the pack when the version goes.
        own_size = 20_000 if self.own % 3 else 100
        return {
            "table": TABLES[self.table],
            f"shared{self.shared}": np.random.default_rng([0, self.shared]).random(500),
            f"own{self.own}": np.random.default_rng([1, self.own]).random(own_size, "float32"),
        }


class Output(NamedTuple):
    """A command's exit status, the JSON that it printed if any, and its warnings and errors."""

    status: int
    report: dict | None
    errors: str


def command(*arguments, registry):
    """Run a verb of the command line in this process."""
    printed, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(errors):
        try:
            run_command([*map(str, arguments), "--registry", str(registry), "--json"])
        except SystemExit as end:
            status = end.code or 0
    assert status in (0, 1), errors.getvalue()
    return Output(status, json.loads(printed.getvalue() or "null"), errors.getvalue())


class CommandError(weightsvc.WeightsvcError):
    """A command exited with 1."""


class User:
    """One process's access to the registry and the backup in a directory."""

    def __init__(self, directory):
        self._directory = directory
        self.backup = directory / "backup"
        self.registry = weightsvc.connect(directory / "registry")

    def run(self, *arguments):
        output = command(*arguments, registry=self._directory / "registry")
        if output.status:
            raise CommandError(output.errors or output.report)


@dataclass(frozen=True)
class Save:
    model: str
    weights: Weights
    tag: str | None = None
    draft: str | None = None

    def perform(self, user):
        values, metadata = self.weights.values(), self.weights._asdict()
        if self.draft is None:
            target = f"{self.model}:{self.tag}" if self.tag else self.model
            return user.registry.save(values, target, metadata=metadata).ref
        draft = user.registry.draft(self.model, self.draft)
        for name, value in values.items():
            draft.write(name, value)
        return draft.commit(self.tag, expect=list(values), metadata=metadata).ref


@dataclass(frozen=True)
class Read:
    ref: str
    weights: Weights

    def perform(self, user):
        assert_holds(user.registry.open(self.ref).read(), self.weights, self.ref)


@dataclass(frozen=True)
class Tag:
    ref: str
    tag: str

    def perform(self, user):
        user.registry.tag(self.ref, self.tag)


@dataclass(frozen=True)
class RollBack:
    model: str
    tag: str

    def perform(self, user):
        return f"{self.model}:{user.registry.rollback(self.model, self.tag).number}"


@dataclass(frozen=True)
class Delete:
    ref: str

    def perform(self, user):
        user.registry.delete(self.ref, force=True)


@dataclass(frozen=True)
class Undelete:
    ref: str

    def perform(self, user):
        user.registry.undelete(self.ref)


@dataclass(frozen=True)
class Collect:
    grace: int | None
    keep_last: int | None = None
    expire_hours: int | None = None

    def arguments(self):
        return ["gc", *_options(grace=self.grace, keep_last=self.keep_last, expire_hours=self.expire_hours)]

    def perform(self, user):
        user.run(*self.arguments())


@dataclass(frozen=True)
class BackUp:
    grace: int | None

    def perform(self, user):
        user.run("backup", user.backup, *_options(grace=self.grace))


@dataclass(frozen=True)
class Check:
    def perform(self, user):
        user.run("check")


@dataclass(frozen=True)
class Recover:
    def perform(self, user):
        user.run("recover")


def _options(**values):
    """Return a command's options, without those that are None."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def assert_holds(values, weights, label):
    """Assert that what was read of a version is exactly what was saved."""
    expected = weights.values()
    assert values.keys() == expected.keys(), f"{label} has the variables {list(values)}."
    for name, value in values.items():
        assert_right_bytes(value, expected[name], f"{name} of {label}")


def assert_right_bytes(value, expected, label):
    is_same = (value.dtype, value.shape) == (expected.dtype, expected.shape)
    assert is_same and value.tobytes() == expected.tobytes(), f"{label} has wrong bytes."  # noqa: PT018


class Chooser:
    """Draws operations that make sense in a state of the model."""

    def __init__(self, random, grace):
        self._random, self._grace = random, grace
        self._saved = []
        self._deleted = set()

    def operations(self, state):
        """Return up to three operations to run side by side."""
        random = self._random
        newly_deleted = [ref for ref in state.deleted if ref not in self._deleted]
        self._deleted = set(state.deleted)
        if newly_deleted and random.random() < 0.6:
            # The sharpest race: while gc frees a version, something comes to need its chunks again.
            ref = random.choice(newly_deleted)
            save = Save(random.choice(MODELS), state.deleted[ref].weights)
            return [Collect(self._grace), save, random.choice([Undelete(ref), BackUp(self._grace), save])]
        return [self._operation(state) for _ in range(random.choice([1, 2, 3, 3]))]

    def save(self):
        random = self._random
        if self._saved and random.random() < 0.2:
            # Equal weights have an equal manifest, and need chunks that gc may be about to free.
            weights = random.choice(self._saved)
        else:
            table = self._saved[-1].table + random.choice([-2, -1, 0, 1, 1, 1]) if self._saved else 0
            weights = Weights(table % len(TABLES), random.randrange(4), len(self._saved))
        self._saved.append(weights)
        draft = random.choice([None, None, None, f"draft{len(self._saved)}"])
        return Save(random.choice(MODELS), weights, random.choice([None, None, *TAGS]), draft)

    def collect(self):
        keep_last = self._random.choice([None, None, 2, 3])
        return Collect(self._grace, keep_last, expire_hours=self._random.choice([None, None, None, 0]))

    def _operation(self, state):
        random = self._random
        # The numbers say how often each is drawn.
        choices = [(self.save, 8), (self.collect, 6), (Check, 1), (Recover, 1)]
        choices.append((lambda: BackUp(self._grace), 3))
        if state.live:
            ref = random.choice(list(state.live))
            choices.append((lambda: Read(ref, state.live[ref]), 2))
            choices.append((lambda: Tag(ref, random.choice(TAGS)), 2))
            choices.append((lambda: Delete(ref), len(state.live)))
        if moved_tags := [tag for tag, trail in state.trails.items() if len(trail) > 2]:
            choices.append((lambda: RollBack(*random.choice(moved_tags)), 2))
        if state.deleted:
            choices.append((lambda: Undelete(random.choice(list(state.deleted)[-3:])), 3))
        makers, frequencies = zip(*choices, strict=True)
        return random.choices(makers, frequencies)[0]()
