"""Ranking the scopes of a comparison by how far they moved.

A scope is judged by all its floats together, so no single small variable, such as a bias that began at zero,
decides for it. The command line and the web page both show this ranking.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Movement:
    """How far a variable moved, or a scope, whose name ends in a slash."""

    name: str
    overall: float | None
    """`norm(new - old) / norm(old)`, over the finite floats that both sides have in one shape."""
    reason: Literal["not finite", "replaced", "new", "from all zeros"] | None
    """Why it comes first, whatever its `overall`."""


@dataclass
class Totals:
    """What a variable adds to each scope around it. Only floats count in the sizes and the norms."""

    differs: bool = False
    is_broken: bool = False
    # How many values both sides have, how many only the new side has, and how many only the old one.
    kept: int = 0
    gained: int = 0
    lost: int = 0
    # The norms of the kept values' change, and of what they were.
    distance: float = 0.0
    old_norm: float = 0.0

    def add(self, other: "Totals") -> None:
        self.differs |= other.differs
        self.is_broken |= other.is_broken
        self.kept += other.kept
        self.gained += other.gained
        self.lost += other.lost
        self.distance = math.hypot(self.distance, other.distance)
        self.old_norm = math.hypot(self.old_norm, other.old_norm)


def rank(variables: Mapping[str, Totals]) -> list[Movement]:
    """Return the scopes and variables that differ. Each scope is followed by its contents, in their order."""
    totals: dict[str, Totals] = defaultdict(Totals)
    for name, own in variables.items():
        for path in _paths_to(name):
            totals[path].add(own)
    movements = {path: _movement(path, total) for path, total in totals.items() if total.differs}
    # The position of the name settles ties, so that two equal scopes do not mix their contents.
    places = {path: (*_place(each), at) for at, (path, each) in enumerate(movements.items())}
    return sorted(movements.values(), key=lambda each: [places[path] for path in _paths_to(each.name)])


def ratio(distance: float, old_norm: float) -> float | None:
    """Return `distance / old_norm`, or None where that is no finite number."""
    if distance == 0:
        return 0.0
    if old_norm in (0, math.inf) or math.isinf(distance / old_norm):
        return None
    return distance / old_norm


def _paths_to(name: str) -> Iterator[str]:
    """Yield the scopes around a name from the outermost, and then the name."""
    for end, character in enumerate(name[:-1], start=1):
        if character == "/":
            yield name[:end]
    yield name


def _movement(name: str, totals: Totals) -> Movement:
    overall = ratio(totals.distance, totals.old_norm) if totals.kept else None
    if totals.is_broken:
        return Movement(name, overall, "not finite")
    # Most of it must be new: a backbone that has gained an adapter is still the same backbone.
    if totals.gained > totals.kept:
        return Movement(name, overall, "replaced" if totals.lost or totals.kept else "new")
    if totals.distance > 0 and totals.old_norm == 0:
        return Movement(name, overall, "from all zeros")
    return Movement(name, overall, None)


def _place(movement: Movement) -> tuple[int, float]:
    """Return a key that sorts a movement among those of the same scope."""
    if movement.reason == "not finite":
        return 0, 0
    if movement.reason is not None:
        return 1, 0
    if movement.overall is not None:
        return 2, -movement.overall
    return 3, 0
