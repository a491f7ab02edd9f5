"""Variables under TensorFlow's distribution strategies. cluster.py has the programs, and their checks."""

import json
import subprocess
from pathlib import Path

import pytest

import weightsvc
from tests.frameworks.tensorflow.cluster import COMMAND, TABLE
from tests.services import program, require


def run(name, *arguments, prefix=()):
    command = [*prefix, *COMMAND, name, json.dumps(arguments)]
    return subprocess.run(
        command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True, timeout=240
    ).stdout


@pytest.mark.slow
def test_parameter_servers_save_3_shards_and_restore_2():
    # TensorFlow's servers listen on every interface, so they get a network that has only loopback. All of
    # their processes end with the first.
    isolated = [program("unshare"), "--net", "--map-root-user", "--pid", "--fork", "--kill-child"]
    require(subprocess.run([*isolated, "true"]).returncode == 0, "a network namespace")
    assert run("chief", "sharded:prod", prefix=isolated) == "done\n"


@pytest.mark.slow
def test_mirrored_variables():
    weightsvc.save({"table": TABLE}, "net")
    assert run("mirrored", "net:1") == "done\n"


@pytest.mark.slow
def test_a_mirrored_optimizer_resumes_before_its_first_step():
    assert run("mirrored_optimizer") == "done\n"
