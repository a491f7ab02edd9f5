"""From PyTorch to the CUDA kernels, which run on the emulator, on tensors in host memory."""

import contextlib
import ctypes

import pytest

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")

from tests.ops.devices import emulated_library
from tests.torch.every_op import EveryOp, inputs, results
from weightsvc.torch import _compiled, cluster, ops

STREAM = 0x5EED


@pytest.fixture
def emulator(monkeypatch):
    """Return a function that moves every op but the sequential one to the emulated card."""
    library = _compiled.Library(emulated_library("emulated_kernels"))
    on_card = _compiled.Place(0, STREAM, contextlib.nullcontext())
    run, place_of = library.run, _compiled.place_of

    def run_on_card(op, device, given):
        monkeypatch.setattr(_compiled, "place_of", place_of if op == "condense" else lambda _: on_card)
        return run(op, device, given)

    def switch_on():
        monkeypatch.setattr(library, "run", run_on_card)
        monkeypatch.setattr(_compiled, "LIBRARY", library)
        return library.functions

    return switch_on


def test_the_kernels_keep_to_the_callers_stream_and_never_wait_for_the_device(emulator):
    # The last event is large enough for the spatial index.
    expected = results(EveryOp(), *inputs((5, 0, 2100)))
    counters = emulator()
    torch.testing.assert_close(results(EveryOp(), *inputs((5, 0, 2100))), expected)
    assert counters.weightsvc_emulated_fences() == 0
    assert counters.weightsvc_emulated_work_on(None) == 0
    assert counters.weightsvc_emulated_work_on(ctypes.c_void_p(STREAM)) > 100


def test_an_op_waits_for_its_stream_only_for_a_verdict_and_a_size(emulator):
    counters, x = emulator(), torch.rand(2100, 3)
    waits = []
    for call in (
        lambda: ops.select_knn(x, 4),
        lambda: cluster.fps(x, ratio=0.01),
        lambda: cluster.knn_graph(x, 4),
    ):
        before = counters.weightsvc_emulated_stream_waits()
        call()
        waits.append(counters.weightsvc_emulated_stream_waits() - before)
    assert waits == [1, 1, 2]


def test_scratch_memory_comes_from_torchs_allocator(emulator):
    def allocated_by_a_search():
        with torch.profiler.profile(profile_memory=True) as profile:
            ops.select_knn(x, 1)
        return sum(event.cpu_memory_usage for event in profile.events() if event.name == "aten::empty")

    x = torch.rand(2100, 50)
    outputs_alone = allocated_by_a_search()
    emulator()
    # The tree holds a copy of the points.
    assert outputs_alone < x.nbytes < allocated_by_a_search() - outputs_alone


def test_bad_values_are_named(emulator):
    emulator()
    with pytest.raises(RuntimeError, match=r"y must be finite, but y\[0, 0\] is inf"):
        cluster.radius(torch.zeros(2), torch.tensor([torch.inf]), 1.0)
