"""How the self-test's verdict is used. Scripts stand in for the program, which needs a card to fail."""

import subprocess
import sys

import pytest
import tensorflow as tf

from weightsvc._kernels import self_test
from weightsvc.ops import _compiled, select_knn


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def write(test, cards="A100 A100 T4"):
        (tmp_path / "cards").write_text("".join(f"{card}\n" for card in cards.split()))
        path = tmp_path / "program"
        path.write_text(
            f'#!/bin/sh\ncd {tmp_path}\n[ $# = 0 ] && exec cat cards\necho "$1" >> runs\n{test}\n'
        )
        path.chmod(0o755)
        return path

    return write


def runs(path):
    return path.with_name("runs").read_text().split()


def test_each_kind_of_card_is_tried_once_for_each_build(program):
    assert [self_test.find_fault(program("true")) for _ in range(2)] == [None, None]
    assert runs(program("true")) == ["1", "2"]
    assert self_test.find_fault(program("true", "T4 H100")) is None
    assert self_test.find_fault(path := program("true # another build", "T4")) is None
    assert runs(path) == ["1", "2", "1", "0"]


def test_one_card_can_be_tried_alone(program):
    path = program('[ "$1" = 0 ] || exit 2')
    assert self_test.find_fault(path, 0) is None
    assert runs(path) == ["0"]


@pytest.mark.parametrize(
    ("test", "said"), [("echo FAILED lattice; exit 1", "FAILED lattice"), ("kill -SEGV $$", "status -11")]
)
def test_a_failure_is_named_and_remembered(program, test, said):
    path = program(f'[ "$1" = 2 ] || exit 0; {test}')
    first, again = (self_test.find_fault(path) for _ in range(2))
    assert "self-test on T4" in first
    assert said in first
    assert said in again
    assert "To try again, delete" in again
    assert runs(path) == ["1", "2"]


@pytest.mark.parametrize("test", ["echo out of memory; exit 2", "kill -KILL $$"])
def test_a_test_that_could_not_end_is_tried_again(program, test):
    path = program(test, "T4")
    assert all("could not run" in self_test.find_fault(path) for _ in range(2))
    assert runs(path) == ["0", "0"]
    assert "could not run" in self_test.find_fault(path.with_name("absent"))


@pytest.mark.skipif(not _compiled.library().has_cuda, reason="built without CUDA")
def test_the_real_program_is_installed_and_passes():
    assert self_test.find_fault(_compiled.library().self_test) is None


@pytest.mark.slow
@pytest.mark.skipif(not _compiled.library().has_cuda, reason="built without CUDA")
def test_after_a_failure_a_saved_graph_runs_on_the_cpu(tmp_path):
    module = tf.Module()
    module.search = tf.function(lambda coords: select_knn(coords, 2)[0], [tf.TensorSpec([None, 1])])
    tf.saved_model.save(module, tmp_path)
    code = f"""
import subprocess, pytest, tensorflow as tf
from unittest import mock
from tensorflow.python.framework import kernels
crashing = mock.patch("subprocess.run", return_value=subprocess.CompletedProcess([], -11, ""))
with pytest.warns(RuntimeWarning, match="run these ops on the CPU"), crashing:
    import weightsvc.ops
assert [k.device_type for k in kernels.get_registered_kernels_for_op("WeightsvcSelectKnn").kernel] == ["CPU"]
assert tf.saved_model.load({str(tmp_path)!r}).search([[0.0], [1.0]]).numpy().tolist() == [[0, 1], [1, 0]]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
