"""Variables under TensorFlow's distribution strategies. The programs beside this file have the checks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import weightsvc
from tests.frameworks.tensorflow import parameter_servers, workers
from tests.frameworks.tensorflow.cluster import COMMAND, TABLE, name_of
from tests.services import in_own_network

ROOT = Path(__file__).parents[3]


def run(name, *arguments):
    command = [*COMMAND, name, json.dumps(arguments)]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=240).stdout


def failures_in_cluster(module, directory):
    """Run a program that starts a cluster, and return the traceback of each of its checks, by name."""
    command = [*in_own_network(), sys.executable, "-m", module.__name__]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {
        "PYTHONPATH": path,
        "WEIGHTSVC_REGISTRY": str(directory / "registry"),
        "WEIGHTSVC_CACHE": "off",
    }
    output = subprocess.run(
        command, cwd=directory, env=os.environ | settings, stdout=subprocess.PIPE, text=True, timeout=400
    ).stdout
    failures = {}
    for name, failure in map(json.loads, output.splitlines()):
        failures[name] = failures.get(name, "") + failure
    return failures


@pytest.fixture(scope="module")
def with_parameter_servers(tmp_path_factory):
    return failures_in_cluster(parameter_servers, tmp_path_factory.mktemp("servers"))


@pytest.mark.slow
@pytest.mark.parametrize("check", [*map(name_of, parameter_servers.CHECKS)])
def test_parameter_servers(with_parameter_servers, check):
    assert not with_parameter_servers[check], with_parameter_servers[check]


@pytest.fixture(scope="module")
def with_workers(tmp_path_factory):
    return failures_in_cluster(workers, tmp_path_factory.mktemp("workers"))


@pytest.mark.slow
@pytest.mark.parametrize("check", [*map(name_of, workers.CHECKS)])
def test_mirrored_workers(with_workers, check):
    assert not with_workers[check], with_workers[check]


@pytest.mark.slow
def test_mirrored_variables():
    weightsvc.save({"table": TABLE}, "net")
    assert run("mirrored", "net:1") == "done\n"


@pytest.mark.slow
def test_a_mirrored_optimizer_resumes_before_its_first_step():
    assert run("mirrored_optimizer") == "done\n"
