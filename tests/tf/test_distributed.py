import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import weightsvc
from tests.servers import free_ports
from tests.tf.cluster import TABLE


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(program, *arguments):
            command = [sys.executable, "-m", "tests.tf.cluster", program, json.dumps(arguments)]
            process = subprocess.Popen(
                command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def test_parameter_servers_save_3_shards_and_restore_2(start, server):
    *servers, worker = addresses(3)
    cluster = {"ps": servers, "worker": [worker]}
    for job, tasks in cluster.items():
        for index in range(len(tasks)):
            start("serve", cluster, job, index)
    assert start("chief", cluster, f"{server.url}/sharded:prod").communicate(timeout=180)[0] == "done\n"


def test_mirrored_variables(start):
    weightsvc.save({"table": TABLE}, "net")
    assert start("mirrored", "net:1").communicate(timeout=180)[0] == "done\n"
