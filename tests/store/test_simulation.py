"""Processes save, tag, delete, back up and collect amid kills and flipped bits, and no version is lost.

tests/store/simulation has the operations, the faults and the oracle. `--store-seeds` sets how many stories
the slow test plays. With a grace of 0, no wait hides a blob that gc wrongly takes for dead.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

GRACES = ("default", "0")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(1, metafunc.config.getoption("--store-seeds") + 1))


def play(seed, rounds):
    """Play a seed with each grace. A failure prints its operations, and the command that repeats it."""
    stories = [f"{seed}:{grace}" for grace in GRACES]
    command = [sys.executable, "-m", "tests.store.simulation", f"--rounds={rounds}", *stories]
    # The order in which a set is walked decides the order of some steps.
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    assert subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode == 0


@pytest.mark.slow
def test_a_short_story():
    # With this seed, a bit flips before the first round.
    play(seed=10, rounds=1)


@pytest.mark.slow
def test_a_long_story(seed):
    play(seed, rounds=20)
