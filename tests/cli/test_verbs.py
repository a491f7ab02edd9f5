"""The verbs that run no model: what they do, what they print, and how they exit."""

import json
import logging.config
import os
import shlex
import signal
import socket
import subprocess
import sys
from datetime import datetime, timedelta
from unittest import mock

import numpy as np
import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.frameworks.graphs import write_parts
from tests.relay import Relay
from tests.servers import COMMAND, serve_in_process, serve_in_thread
from tests.services import eventually
from tests.values import assert_same, counting, flip_bit

VALUES = {"encoder/[b]kernel": counting(10, 100), "head": counting(2), "encoder/bias": counting(100, start=7)}


@pytest.fixture
def prefix(tmp_path):
    """The prefix of a TensorFlow checkpoint of VALUES, whose kernel is saved in two parts."""
    parts = {"encoder/[b]kernel": [((0, 0), (4, 100)), ((4, 0), (6, 100))]}
    return write_parts(tmp_path / "model.ckpt", VALUES, parts)


@pytest.fixture
def unchanged_logging(monkeypatch):
    """Keeps `serve` from setting up the logging of the tests' process."""
    monkeypatch.setattr(logging.config, "dictConfig", lambda config: None)


def words(text):
    return [line.split() for line in text.splitlines()]


def test_push_says_how_much_was_new(prefix):
    first, second = run_cli("push", prefix, "net:prod"), run_cli("push", prefix, "net", "--json")
    assert first.stdout == "Pushed net:1, tagged prod: 3 variables, 4.41 kB, of which 4.41 kB new.\n"
    assert json.loads(second.stdout)["new_size"] == 0
    assert_same(weightsvc.open("net:prod")["head"][...], VALUES["head"])


def test_ls_of_a_source_is_a_scope_tree(prefix):
    assert run_cli("ls", prefix).stdout.splitlines() == [
        "NAME         SHAPE      DTYPE    PARTS    SIZE",
        "encoder/                                4.4 kB",
        "  [b]kernel  [10, 100]  float32      2    4 kB",
        "  bias       [100]      float32      1   400 B",
        "head         [2]        float32      1     8 B",
        "3 variables, 4.41 kB",
    ]
    listed = json.loads(run_cli("ls", prefix, "--scope", "encoder", "--json").stdout)
    assert [(item["name"], item["size"]) for item in listed] == [
        ("encoder/[b]kernel", 4000),
        ("encoder/bias", 400),
    ]


def test_ls_of_a_name_that_is_both_a_variable_and_a_scope():
    weightsvc.save({"a/b": counting(2), "words": np.array(["x"]), "a": counting(1)}, "net")
    assert words(run_cli("ls", "net:1").stdout)[1:-1] == [
        ["a", "[1]", "float32", "1", "4", "B"],
        ["a/", "8", "B"],
        ["b", "[2]", "float32", "1", "8", "B"],
        ["words", "[1]", "string", "1"],
    ]


def test_ls_of_models_and_versions(own_server):
    weightsvc.save(VALUES, f"{own_server.url}/net:prod")
    assert "No models" in run_cli("ls").stdout
    [_, model] = words(run_cli("ls", own_server.url).stdout)
    assert (model[0], model[-1]) == ("net", "prod=1")
    [_, version] = words(run_cli("ls", "net", "--registry", own_server.url).stdout)
    assert (version[0], version[-1]) == ("net:1", "prod")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["push", "missing.h5", "net"], 1, "No file, directory or checkpoint prefix 'missing.h5'"),
        (["push", "a.h5", "net:7"], 1, "cannot be a tag"),
        (["push", "a.h5", "127.0.0.1:8470/net"], 1, "Start a server's URL with http://"),
        (["ls", "\x1b[2J"], 1, r"'\x1b[2J'"),
        (["tag", "net", "prod", "--remove", "--if-at", "1"], 2, "not for --remove"),
        (["token", "create", "--expires", "soon"], 2, "expected a time such as 12h"),
        (["push", "a.h5"], 2, "Missing argument"),
        (["frobnicate"], 2, "No such command"),
    ],
)
def test_mistakes(arguments, status, message):
    assert message in run_cli(*arguments, status=status).stderr


def test_a_damaged_file_leaves_no_version(prefix):
    flip_bit(prefix.with_name("model.ckpt.data-00000-of-00001"), 10)
    assert "checksum" in run_cli("push", prefix, "net", status=1).stderr
    assert weightsvc.connect().models() == []


def test_serve_needs_a_token_to_listen_beyond_loopback(unchanged_logging):
    with mock.patch.object(socket, "create_server", side_effect=AssertionError("It tried to listen.")):
        assert "Refusing to listen on 0.0.0.0" in run_cli("serve", "--host", "0.0.0.0", status=1).stderr


def test_serve_refuses_another_server_as_its_registry(server):
    assert "needs a directory" in run_cli("serve", "--registry", server.url, "--port", 0, status=1).stderr


def test_serve_on_a_port_that_is_taken(unchanged_logging):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Try another --port" in run_cli("serve", "--port", taken.getsockname()[1], status=1).stderr


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.slow
def test_serve_answers_and_stops_on_a_signal(registry_path, workers):
    with serve_in_process(registry_path, "--workers", workers) as server:
        weightsvc.save(VALUES, f"{server.url}/net")
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert_same(weightsvc.open("net:1")["head"][...], VALUES["head"])


RUN_COMMANDS = """
import json, sys
from weightsvc._cli import run_command
for arguments in json.loads(sys.argv[1]):
    try:
        run_command(arguments)
    except SystemExit as ended:
        print(arguments[0], "ended with", ended.code)
"""


def test_verbs_that_run_no_model_leave_tensorflow_alone(prefix, registry_path, tmp_path):
    """The demo comes last, to show that the stand-in for TensorFlow would have been noticed."""
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    with serve_in_process(registry_path, PYTHONPATH=str(tmp_path)) as server:
        commands = [["push", str(prefix), f"{server.url}/net"], ["ls", "net:1"], ["check"], ["gc"], ["demo"]]
        printed = subprocess.check_output(
            [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)],
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
            text=True,
        )
    assert [line for line in printed.splitlines() if " ended with " in line] == [
        *(f"{verb} ended with 0" for verb in ("push", "ls", "check", "gc")),
        "demo ended with TensorFlow was imported",
    ]


def test_the_program_reports_an_error_in_one_line():
    done = subprocess.run(
        [*COMMAND, "push", "größe.h5", "net"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr == "error: No file, directory or checkpoint prefix 'gr\\xf6\\xdfe.h5'.\n"


def test_tag_rm_gc_and_check(registry_path):
    for start in (0, 1, 2):
        weightsvc.save({"w": counting(1000, start=start)}, "net")
    assert run_cli("tag", "net:1", "prod").stdout == "net:prod is now version 1.\n"
    assert "pass --force" in run_cli("rm", "net:1", status=1).stderr
    assert run_cli("rm", "net", "--force", "--dry-run").stdout == "Would delete net with its 3 versions.\n"
    said = run_cli("gc", "--keep-last", "1", "--grace", "0", "--dry-run").stdout
    assert said.startswith("Would delete net:2\nWould free net:2 for good\nWould free 4.")
    assert run_cli("rm", "net:latest").stdout == (
        "Deleted net:3.\n"
        "For 7 days or more, unless gc gets a shorter --grace, this undoes it: weightsvc undelete net:3\n"
    )
    assert json.loads(run_cli("gc", "--json").stdout)["waiting"][0]["versions"] == ["net:3"]
    assert json.loads(run_cli("gc", "--grace", "0", "--json").stdout)["chunks"] == 1
    for pack in (registry_path / "packs").iterdir():
        flip_bit(pack, 100)
    _, *damaged, verdict = run_cli("check", status=1).stdout.splitlines()
    assert damaged == ["net:1    w", "net:2    w"]
    assert verdict.endswith("Push the same weights again to heal them, or restore a backup.")
    run_cli("tag", "net", "prod", "--remove")
    run_cli("rm", "net")
    assert weightsvc.connect().models() == []


def test_a_tag_is_not_removed_from_another_version_than_the_one_named():
    for target in ("net", "net:prod"):
        weightsvc.save(VALUES, target)
    assert "net:1 has no tag 'prod'" in run_cli("tag", "net:1", "prod", "--remove", status=1).stderr
    run_cli("tag", "net:2", "prod", "--remove")
    assert [version.tags for version in weightsvc.connect().versions("net")] == [[], []]


def test_token_list_says_how_long_each_is_valid():
    revoked = json.loads(run_cli("token", "create", "gone", "--json").stdout)["id"]
    assert run_cli("token", "revoke", revoked).stdout == f"Revoked the token {revoked}.\n"
    run_cli("token", "create", "lasting")
    run_cli("token", "create", "dated", "--expires", "2999-01-31")
    timed = json.loads(run_cli("token", "create", "timed", "--expires", "2d", "--json").stdout)
    lifetime = datetime.fromisoformat(timed["expires"]) - datetime.fromisoformat(timed["created"])
    assert round(lifetime / timedelta(hours=1)) == 48
    validity = {row[-1]: " ".join(row[5:-1]) for row in words(run_cli("token", "list").stdout)[1:]}
    del validity["timed"]
    assert validity == {"gone": "revoked", "lasting": "for ever", "dated": "until 2999-01-31 00:00"}


def test_ls_of_a_server_under_a_prefix(registry_path):
    weightsvc.save(VALUES, "net")
    with serve_in_thread(registry_path, WEIGHTSVC_ROOT_PATH="/weights") as server:
        assert words(run_cli("ls", f"{server.url}/weights").stdout)[1][0] == "net"
        assert "No model 'other'" in run_cli("ls", f"{server.url}/weights/other", status=1).stderr


def test_push_copies_between_registries_that_each_need_a_token(registry_path, tmp_path):
    weightsvc.save(VALUES, "net")
    one, two = "1" * 40, "2" * 40
    with (
        serve_in_thread(tmp_path / "a", WEIGHTSVC_ADMIN_TOKEN=one) as a,
        serve_in_thread(tmp_path / "b", WEIGHTSVC_ADMIN_TOKEN=two) as b,
    ):
        for source, target, from_token, token in [
            (registry_path, a.url, "", one),
            (a.url, b.url, one, two),
            (b.url, tmp_path / "back", two, ""),
        ]:
            tokens = {"WEIGHTSVC_FROM_TOKEN": from_token, "WEIGHTSVC_TOKEN": token}
            run_cli("push", "net:1", "net", "--from", source, "--registry", target, environment=tokens)
    assert weightsvc.connect(tmp_path / "back").open("net:1").digest == weightsvc.open("net:1").digest


def test_a_pull_that_is_terminated_leaves_nothing(own_server, tmp_path):
    weightsvc.save(VALUES, f"{own_server.url}/net")

    def has_begun():
        assert list(tmp_path.iterdir())

    with (
        Relay(own_server.port, delay=1) as relay,
        subprocess.Popen([*COMMAND, "pull", f"{relay.url}/net:1", tmp_path / "out.npz"]) as process,
    ):
        eventually(has_begun)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


def test_pull_puts_back_the_handler_of_sigterm(prefix, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    assert run_cli("pull", prefix, tmp_path / "out.npz").stdout.startswith("Wrote 3 variables of ")
    assert signal.getsignal(signal.SIGTERM) is handler


def test_metadata_becomes_a_number_only_where_nothing_is_lost(tmp_path):
    weightsvc.open(VALUES).export(tmp_path / "net.npz")
    texts = ["1234e56", "12E3", "0e12345", "1.10", "2.00", "007", "20240101.123456789012", "NaN", "1.2.3"]
    parsed = {"0.31": 0.31, "-2.0": -2.0, "0.00001": 1e-5, "3e-4": 3e-4, "1.5e3": 1500.0, "[1.10]": [1.1]}
    parsed |= {"12345678901234567890123": 12345678901234567890123, "true": True, '"7"': "7"}
    given = [f"--metadata={text}={text}" for text in (*texts, *parsed)]
    run_cli("push", tmp_path / "net.npz", "net", *given)
    assert weightsvc.open("net:1").metadata == {text: text for text in texts} | parsed


def test_log_rollback_and_the_line_that_undoes_rm(tmp_path):
    where = ("--registry", str(tmp_path / "my registry"))
    file = tmp_path / "net.npz"
    weightsvc.open(VALUES).export(file)
    given = ("--metadata", "loss=0.5", "--metadata", "note=a=b", "--metadata", "commit=12e4567")
    pushed = json.loads(run_cli("push", file, "net:prod", *given, "--json", *where).stdout)
    assert pushed["metadata"] == {"loss": 0.5, "note": "a=b", "commit": "12e4567"}
    assert pushed["parents"] == [str(file)]
    weightsvc.connect(where[1]).save(VALUES, "net:prod")
    assert "is at version 2" in run_cli("tag", "net:1", "prod", "--if-at", 0, *where, status=1).stderr
    assert run_cli("rollback", "net:prod", *where).stdout == "net:prod is now version 1.\n"
    changes = [" ".join(row[4:]) for row in words(run_cli("log", "net:prod", *where).stdout)[1:]]
    assert changes == ["prod back from 2 to 1", "prod from 1 to 2", "prod to 1"]
    undo = shlex.split(run_cli("rm", "net", "--force", *where).stdout.rpartition("weightsvc ")[2])
    assert run_cli("gc", "net", "--keep-days", 1, *where).stdout.startswith("Freed 0 B")
    assert run_cli(*undo).stdout == "Brought back net:1, tagged prod.\nBrought back net:2.\n"
