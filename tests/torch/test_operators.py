"""The ops within PyTorch's machinery. tests/ops checks their values, together with TensorFlow's."""

import contextlib
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")

from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.torch.every_op import EveryOp, inputs, results
from weightsvc.torch import cluster, ops

# PyTorch's own modules use what PyTorch has deprecated.
pytestmark = [pytestmark, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]


DIFFERENTIABLE = ("select_knn", "query_knn", "accumulate_knn", "push_knn", "repulsion")


def copy_of(argument, has_gradient):
    if not torch.is_tensor(argument):
        return argument
    return argument.detach().clone().requires_grad_(has_gradient and argument.is_floating_point())


class Recorder(TorchDispatchMode):
    """Keeps the arguments of the last call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "weightsvc":
            self.calls[op] = args
        return op(*args, **kwargs or {})


def test_every_operator_passes_opcheck(device):
    with Recorder() as recorder:
        results(EveryOp(), *(each.to(device) for each in inputs()))
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("weightsvc::")}
    assert {op.name() for op in recorder.calls} == {name for name in registered if "pyg_" not in name}
    for op, arguments in recorder.calls.items():
        # opcheck differentiates every call that has an input with a gradient.
        has_gradient = op.name().split("::")[1] in DIFFERENTIABLE
        torch.library.opcheck(op, [copy_of(argument, has_gradient) for argument in arguments])


def test_gradients_equal_finite_differences(device):
    x, *others = (each.to(device) for each in inputs((3, 6)))
    assert torch.autograd.gradcheck(lambda x: tuple(EveryOp()(x, *others)[0]), [x], nondet_tol=1e-12)


def test_the_twins_take_over_with_one_warning(request):
    expected = results(EveryOp(), *inputs())
    request.getfixturevalue("without_library")
    with pytest.warns(RuntimeWarning, match="stock PyTorch ops.*has hidden the library") as caught:
        assert_close(results(EveryOp(), *inputs()), expected)
    assert len(caught) == 1
    assert ops.backend() == "torch"


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_all_sizes(compiler):
    torch.compiler.reset()
    compiled = torch.compile(EveryOp(), fullgraph=True, dynamic=True, backend=compiler)
    assert_close(results(compiled, *inputs()), results(EveryOp(), *inputs()))
    with torch.compiler.set_stance("fail_on_recompile"):
        other = inputs((40, 9, 2, 8))
        assert_close(results(compiled, *other), results(EveryOp(), *other))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")
def test_operators_that_a_compiler_leaves_out_of_its_graphs_run_as_they_are():
    # Without `fullgraph`, it leaves out each operator whose output's size depends on values.
    torch.compiler.reset()
    assert_close(results(torch.compile(EveryOp(), backend="eager"), *inputs()), results(EveryOp(), *inputs()))


def test_the_loss_of_a_single_event_compiles():
    arguments = torch.rand(50, 3), torch.rand(50), torch.arange(50) % 3
    assert_close(
        torch.compile(ops.condensation_loss, fullgraph=True)(*arguments), ops.condensation_loss(*arguments)
    )


def test_compiled_samples_start_anew_each_time():
    twice = torch.compile(lambda x: (cluster.fps(x), cluster.fps(x)), fullgraph=True, backend="aot_eager")
    torch.manual_seed(0)
    x = torch.rand(1000, 2)
    assert len({int(picks[0]) for picks in (*twice(x), *twice(x))}) == 4


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_loads_elsewhere_and_trains(strict, tmp_path):
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 3
    program = torch.export.export(EveryOp(), inputs(), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, tmp_path / "program.pt2")
    other = inputs((40, 9, 2, 8))
    assert_close(results(program.module(), *other), results(EveryOp(), *other))
    torch.save((other, EveryOp()(*other)), tmp_path / "case.pt")
    code = """
import torch, weightsvc.torch
given, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("program.pt2").module()(*given), expected)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_torchscript_compiles_the_cluster_functions():
    x, _, batch = inputs()
    for function, arguments in {
        cluster.knn: (x, x, 2, batch, batch),
        cluster.knn_graph: (x, 2, batch),
        cluster.radius: (x, x, 0.5, batch, batch),
        cluster.radius_graph: (x, 0.5, batch),
        cluster.fps: (x, batch, 0.25, False),
        cluster.nearest: (x, x, batch, batch),
    }.items():
        assert_close(torch.jit.script(function)(*arguments), function(*arguments))


def test_torch_func_takes_gradients():
    x, *others = inputs()
    gradient = torch.func.grad(lambda x: sum(each.sin().sum() for each in EveryOp()(x, *others)[0]))(x)
    assert_close(gradient, results(EveryOp(), x, *others)[-1])


@pytest.mark.parametrize("output", [0, 1, 5, 6])
def test_second_derivatives_are_refused(output):
    x, *others = inputs()
    [gradient] = torch.autograd.grad(EveryOp()(x, *others)[0][output].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


def test_under_autocast_types_mix_and_float32_is_searched():
    x, splits, batch = inputs(dtype=torch.float32)
    linear = torch.nn.Linear(6, 6)
    with torch.autocast("cpu"):
        rounded = linear(x)
        indices, distsq = ops.select_knn(rounded, 7, splits)
        pooled = ops.accumulate_knn(torch.exp(-distsq), rounded, indices)
        assert ops.gather_knn(x.half(), indices).dtype == torch.float16
        whole = results(EveryOp(), x, splits, batch)
    assert (rounded.dtype, distsq.dtype, pooled.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_close((indices, distsq), ops.select_knn(rounded.float(), 7, splits), rtol=0, atol=0)
    assert_close(whole, results(EveryOp(), x, splits, batch), rtol=0, atol=0)
    pooled.sum().backward()
    assert linear.weight.grad.abs().sum() > 0


def test_results_may_be_changed_in_place_before_the_backward_pass():
    x, _, _ = inputs()
    expected = torch.autograd.grad(ops.select_knn(x, 3)[1].sum() * 2, x)
    assert_close(torch.autograd.grad(ops.select_knn(x, 3)[1].mul_(2).sum(), x), expected)


def test_inference_mode_and_the_meta_device():
    expected = EveryOp()(*inputs())
    with torch.inference_mode():
        assert_close(EveryOp()(*inputs()), expected)
    assert ops.select_knn(torch.empty(2, 9, 3, device="meta"), 4)[0].shape == (2, 9, 4)
    x, splits, batch = inputs()
    with torch.device("meta"):
        assert_close(ops.select_knn(x, 7, splits.numpy())[0], ops.select_knn(x, 7, splits)[0])
    for call in (
        lambda: ops.select_knn(x, 3, splits.to("meta")),
        lambda: cluster.nearest(x, x, batch.to("meta")),
    ):
        with pytest.raises(RuntimeError, match="No argument may be on the meta device"):
            call()


def edges_of_a_large_cloud(_):
    torch.set_num_threads(2)
    x = torch.rand(20_000, 3, generator=torch.Generator().manual_seed(0))
    return cluster.knn_graph(x, 8)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forked_workers_run_the_kernels_after_the_parent_has():
    expected = edges_of_a_large_cloud(None)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(range(4), collate_fn=edges_of_a_large_cloud, **options)
    assert [torch.equal(edges, expected) for edges in loader] == [True] * 4


def test_a_forked_process_may_import_the_ops_after_its_parent_has_used_threads():
    code = """
import multiprocessing, torch
torch.set_num_threads(2)
x = torch.ones(10**6).cumsum(0).sqrt()[:20_000]

def count_edges():
    from weightsvc.torch import cluster
    return cluster.knn_graph(x, 2).shape[1]

with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(count_edges).get(120) == 40_000
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_threads_may_call_at_once():
    expected = results(EveryOp(), *inputs((3000,)))
    with ThreadPoolExecutor(4) as pool:
        for seen in pool.map(lambda _: results(EveryOp(), *inputs((3000,))), range(8)):
            assert_close(seen, expected)


def test_the_kernels_follow_torchs_threads_and_need_no_other_package():
    code = """
import os, sys, numpy, torch, torch._dynamo
x, before = torch.rand(50_000, 3), set(sys.modules)
from weightsvc.torch import cluster
imported = {name.split(".")[0] for name in set(sys.modules) - before}
assert imported - sys.stdlib_module_names <= {"weightsvc", "torch"}

def threads_started_with(limit):
    torch.set_num_threads(limit)
    before = len(os.listdir("/proc/self/task"))
    cluster.knn_graph(x, 8)
    return len(os.listdir("/proc/self/task")) - before

# The threads that the kernels start are the ones that PyTorch then finds.
assert threads_started_with(1) == 0 < threads_started_with(3)
before = os.listdir("/proc/self/task")
torch.ones(10**6).sin()
assert os.listdir("/proc/self/task") == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_allocation_that_fails_raises_torchs_own_error():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        ops.select_knn(torch.zeros(2**20, 1), 2**31 - 1)


def test_a_failed_call_frees_its_tensors_at_once(monkeypatch):
    empty, made = torch.empty, []

    def failing_the_second_time(*arguments, **options):
        if made:
            raise torch.OutOfMemoryError
        tensor = empty(*arguments, **options)
        made.append(weakref.ref(tensor))
        return tensor

    monkeypatch.setattr(torch, "empty", failing_the_second_time)
    gc.disable()
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            cluster.knn_graph(torch.zeros(4, 1), 1)
        assert made[0]() is None
    finally:
        gc.enable()


def test_an_interrupt_during_a_search_is_raised():
    code = """
import signal, torch
from weightsvc.torch import cluster
x = torch.rand(6000, 48)
cluster.knn_graph(x[:10], 1)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.02)
while True:
    cluster.knn_graph(x, 16)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.stderr.splitlines()[-1] == "KeyboardInterrupt"


def test_the_library_checks_a_call_that_goes_around_the_public_functions():
    x, indices = torch.zeros(4, 2), torch.zeros(4, 2, dtype=torch.int64)
    for arguments, message in (
        ((x.double(), x, indices), "weights must be float32, but is float64"),
        ((x, x.half(), indices), "features must be float32 or float64"),
        ((x, x, x), "indices must be int32 or int64"),
        ((x[:3], x, indices), r"weights must have shape \[4, 2\]"),
        ((x[None], x, indices), "at most 2 axes"),
        ((x, x, indices + 4), "indices must be below"),
    ):
        with pytest.raises(RuntimeError, match=message):
            torch.ops.weightsvc.push_knn(*arguments, False)


def test_bad_arguments_of_pytorchs_own_kinds_are_named():
    x = torch.zeros(4, 2)
    for call, message in (
        (lambda: ops.select_knn(x.to_sparse(), 1), "coords must be a dense tensor"),
        (lambda: ops.select_knn(None, 1), "coords must be a tensor"),
        (lambda: ops.select_knn(x, 1, queries="near"), "queries must be a tensor"),
        (lambda: ops.select_knn(x, 1, queries=[[0.0], [0.0, 1.0]]), "queries must be a tensor"),
        (lambda: ops.select_knn(x, 1, queries=x.to("meta")), "queries must be on cpu"),
        (lambda: ops.select_knn(x, 1, backend="tensorflow"), 'backend must be "torch"'),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
