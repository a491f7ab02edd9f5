"""The checks of sharded_runs.py, each as a test."""

import os
import subprocess
import sys

import pytest

from tests.frameworks.apart import HERE, only_with

only_with("torch")

from tests.frameworks.torch.sharded_runs import GROUPS

CHECKS = [(group, check.__name__) for group, (_, _, checks) in GROUPS.items() for check in checks]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, server):
    directory = tmp_path_factory.mktemp("sharded-runs")
    command = [sys.executable, "-m", "tests.frameworks.torch.sharded_runs", directory, server.url]
    environment = os.environ | {"WEIGHTSVC_REGISTRY": str(directory / "registry")}
    subprocess.run(command, cwd=HERE.parents[1], env=environment, check=True)
    return directory


@pytest.mark.parametrize(("group", "check"), CHECKS)
def test_on_every_rank(group, check, outcomes):
    for rank in GROUPS[group][1]:
        outcome = outcomes / f"{group}-{check}-{rank}"
        assert outcome.exists(), f"Rank {rank} did not finish this check."
        assert outcome.read_text() == "passed", outcome.read_text()
