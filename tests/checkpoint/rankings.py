"""Checking the ranking of a comparison with plain NumPy."""

import numpy as np
import pytest

import weightsvc


def outermost(found):
    """Return the names of the outermost scopes and variables of a Diff, in the order of its ranking."""
    return [each.name for each in found.ranking if "/" not in each.name[:-1]]


def checked_diff(a, b):
    """Return the Diff of two sources, after checking the figure and the place of each of its scopes."""
    found = weightsvc.diff(a, b, overall=True)
    old, new = weightsvc.open(a).read(), weightsvc.open(b).read()
    old = {found.renamed.get(name, name): values for name, values in old.items()}
    kept = [name for name in old if name in new and old[name].shape == new[name].shape]
    kept = [name for name in kept if old[name].dtype.kind == "f"]
    last_in = {}
    for scope in (each for each in found.ranking if each.name.endswith("/")):
        names = [name for name in kept if name.startswith(scope.name)]
        if not names:
            assert scope.overall is None
            continue
        before, after = (np.concatenate([side[n].ravel() for n in names], dtype="f8") for side in (old, new))
        if after.any() and not before.any():
            assert (scope.overall, scope.reason) == (None, "from all zeros")
            continue
        expected = np.linalg.norm(after - before) / (np.linalg.norm(before) or 1)
        assert scope.overall == pytest.approx(expected, rel=1e-9), scope.name
        if scope.reason is None:
            around = scope.name[:-1].rpartition("/")[0]
            assert scope.overall <= last_in.get(around, np.inf)
            last_in[around] = scope.overall
    return found
