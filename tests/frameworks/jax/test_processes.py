import os
import subprocess
import sys

import numpy as np
import pytest

import weightsvc
from tests.frameworks.apart import HERE, only_with
from tests.values import assert_same

only_with("jax")

import jax

from tests.frameworks.jax import jobs


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The directory in which the jobs have left their registry, and the outcome of each check."""
    directory = tmp_path_factory.mktemp("jobs")
    settings = os.environ | {"WEIGHTSVC_REGISTRY": str(directory / "registry")}
    command = [sys.executable, "-m", jobs.__name__, directory]
    subprocess.run(command, cwd=HERE.parents[1], env=settings, check=True)
    return directory


@pytest.mark.parametrize("check", [*jobs.TWO, *jobs.THREE])
def test_on_every_process(outcomes, check):
    found = [file.read_text() for file in sorted(outcomes.glob(f"{check.__name__}.*"))]
    assert found == [jobs.PASSED] * (2 if check in jobs.TWO else 3), "\n".join(found)


def test_one_process_restores_what_two_saved(outcomes, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", str(outcomes / "registry"))
    new, _ = weightsvc.restore_tree(jobs.spread(jobs.training_state(0), jobs.like), "run:1")
    jax.tree.map(jobs.assert_holds, new, jobs.training_state(1))
    for name, value in jobs.VALUES.items():
        assert_same(weightsvc.open("net:1")[name][...], value)
    loaded = weightsvc.load_model("keras:latest")
    np.testing.assert_allclose(
        jobs.train(loaded, epochs=2), weightsvc.open("next:1")["losses"][...], rtol=1e-5
    )
