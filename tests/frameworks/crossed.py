"""Crossing parameters without running the whole cross product in the default suite."""

import itertools

import pytest


def crossed(alternating, *others):
    """Return every combination of the parameters, for `parametrize`, with most of them marked slow.

    The default suite keeps each combination of the `others` once, and gives those the values of `alternating`
    in turn.
    """
    cases = []
    for numbered in itertools.product(*map(enumerate, (alternating, *others))):
        numbers, values = zip(*numbered, strict=True)
        is_kept = sum(numbers) % len(alternating) == 0
        cases.append(pytest.param(*values, marks=() if is_kept else pytest.mark.slow))
    return cases
