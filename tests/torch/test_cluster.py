"""weightsvc.torch.cluster against brute force. Eighths add up without rounding, so ties are real ties."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")

from tests.torch import brute_force
from weightsvc.torch import cluster

SIZES = st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 33, 150])] * 2), min_size=1, max_size=3)
DIMS = st.sampled_from([1, 2, 3, 4, 9, 40])
SPREAD = st.sampled_from([1, 3, 16])
DTYPE = st.sampled_from([np.float32, np.float64, np.float16])


def clouds(sizes, dims, spread, dtype):
    """Return x, y and their batches. An event may be empty in either or in both."""
    random = np.random.default_rng([dims, spread])
    batches = [np.repeat(np.arange(len(sizes)), counts) for counts in np.transpose(sizes)]
    return *(dtype(random.integers(0, spread, (len(batch), dims)) / 8) for batch in batches), *batches


def call(function, device, *arguments, **options):
    tensors = (
        torch.tensor(each, device=device) if isinstance(each, np.ndarray) else each for each in arguments
    )
    return function(*tensors, **options).numpy(force=True)


def assert_same(seen, expected):
    np.testing.assert_array_equal(seen, expected, strict=True)


@settings(max_examples=25)
@given(SIZES, DIMS, SPREAD, DTYPE, st.sampled_from([1, 5, 120, 2**62]), st.booleans())
def test_nearest_neighbours(device, sizes, dims, spread, dtype, k, loop):
    x, y, batch_x, batch_y = clouds(sizes, dims, spread, dtype)
    assert_same(
        call(cluster.knn, device, x, y, k, batch_x, batch_y), brute_force.knn(x, y, k, batch_x, batch_y)
    )
    expected = brute_force.knn_graph(x, k, batch_x, loop)
    assert_same(call(cluster.knn_graph, device, x, k, batch_x, loop), expected)
    assert_same(call(cluster.knn_graph, device, x, k, batch_x, loop, "target_to_source"), expected[::-1])


@settings(max_examples=25)
@given(
    SIZES,
    DIMS,
    SPREAD,
    DTYPE,
    st.sampled_from([0, 0.125, 0.625, 3, np.inf]),
    st.sampled_from([1, 5, 70, 2**62]),
    st.booleans(),
)
def test_neighbours_within_a_radius(device, sizes, dims, spread, dtype, r, cap, loop):
    x, y, batch_x, batch_y = clouds(sizes, dims, spread, dtype)
    seen = call(cluster.radius, device, x, y, r, batch_x, batch_y, cap, ignore_same_index=loop)
    assert_same(seen, brute_force.radius(x, y, r, batch_x, batch_y, cap, loop))
    expected = brute_force.radius(x, x, r, batch_x, batch_x, cap, not loop)
    assert_same(call(cluster.radius_graph, device, x, r, batch_x, loop, cap), expected[::-1])
    assert_same(call(cluster.radius_graph, device, x, r, batch_x, loop, cap, "target_to_source"), expected)


@settings(max_examples=25)
@given(SIZES, DIMS, SPREAD, DTYPE, st.sampled_from([1 / 64, 0.25, 1.0]))
def test_farthest_points(device, sizes, dims, spread, dtype, ratio):
    x, _, batch, _ = clouds(sizes, dims, spread, dtype)
    expected = brute_force.fps(x, batch, ratio)
    assert_same(call(cluster.fps, device, x, batch, ratio, False), expected)
    ptr = np.cumsum([0, *np.transpose(sizes)[0]])
    for given_ptr in (ptr.tolist(), torch.tensor(ptr, dtype=torch.int32)):
        assert_same(call(cluster.fps, device, x, ratio=ratio, random_start=False, ptr=given_ptr), expected)


def test_one_large_event_of_real_numbers(device):
    x, y = np.random.default_rng(0).normal(size=(2, 3000, 3))
    batch = np.zeros(3000, int)
    assert_same(call(cluster.knn_graph, device, x, 7), brute_force.knn_graph(x, 7, batch))
    assert_same(call(cluster.nearest, device, y, x), brute_force.knn(x, y, 1, batch, batch)[1])
    for r, cap in ((0.4, 32), (9, 20), (1.5, 700)):
        seen = call(cluster.radius, device, x, y[:200], r, max_num_neighbors=cap)
        assert_same(seen, brute_force.radius(x, y[:200], r, batch, batch, cap))
    assert_same(call(cluster.fps, device, x, random_start=False), brute_force.fps(x, batch, 0.5))


def test_cosine_compares_angles_and_gives_zeros_no_edges(device):
    x, y = np.random.default_rng(0).normal(size=(2, 60, 5)) * np.logspace(-30, 30, 60)[:, None]
    x[[0, 31]] = y[7] = 0
    batch = np.repeat([0, 2], [4, 56])
    expected = brute_force.knn(x, y, 5, batch, batch, cosine=True)
    assert_same(call(cluster.knn, device, np.float32(x), np.float32(y), 5, batch, batch, True), expected)
    assert_same(
        call(cluster.knn_graph, device, x, 5, batch, cosine=True),
        brute_force.knn_graph(x, 5, batch, cosine=True),
    )


def test_the_first_pick_follows_torchs_generator(device):
    x, batch = np.random.default_rng(0).random((400, 2)), np.repeat([0, 3], 200)

    def sample(seed):
        torch.manual_seed(seed)
        return call(cluster.fps, device, x, batch, 0.125)

    picks = sample(0)
    assert_same(picks, sample(0))
    assert_same(picks, brute_force.fps(x, batch, 0.125, starts=picks[[0, 25]]))
    assert len({tuple(sample(seed)[[0, 25]]) for seed in range(5)}) == 5


def test_the_number_of_picks_is_computed_as_torch_cluster_does():
    x = torch.rand(100, 2)
    assert [len(cluster.fps(x.to(dtype), ratio=0.07)) for dtype in (torch.float32, torch.float64)] == [7, 8]
    batch = torch.tensor([0, 2]).repeat_interleave(50)
    assert batch[cluster.fps(x, batch, torch.tensor([0.5, 1, 0.25]))].bincount().tolist() == [25, 0, 13]


def test_points_may_be_a_vector_integers_a_view_or_of_mixed_types():
    line, expected = torch.tensor([0, 10, 4]), [[2, 2, 0], [0, 1, 2]]
    for x in (line, line.bfloat16(), torch.stack([line, line]).float().requires_grad_().T):
        assert cluster.knn_graph(x, 1).tolist() == expected
    assert cluster.nearest(line.float(), line.double() + 0.5).tolist() == [0, 1, 2]
    assert cluster.fps(line.view(3, 1, 1).float(), ratio=1, random_start=False).tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_event_numbers_may_be_huge(dtype):
    batch = torch.tensor([5, 5, 2**60, 2**60], dtype=dtype)
    assert cluster.knn_graph(torch.zeros(4, 1), 3, batch).tolist() == [[1, 0, 3, 2], [0, 1, 2, 3]]


def test_a_generous_cap_costs_no_memory():
    # An entry for each pair would take 360 GB.
    line = torch.arange(300_000.0)
    assert cluster.radius_graph(line, 1.5, max_num_neighbors=len(line)).shape == (2, 2 * len(line) - 2)


X, BATCH = torch.arange(8.0).view(4, 2), torch.tensor([0, 0, 1, 1])
SPOILT = X.index_fill(0, torch.tensor([2]), torch.nan)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("knn", (SPOILT, X, 1), r"^x must be finite, but x\[2, 0\] is nan"),
        ("knn", (X, SPOILT, 1), r"^y must be finite, but y\[2, 0\] is nan"),
        ("knn", (X, SPOILT, 1, None, None, True), "^y must be finite"),
        ("knn", (X, X[:, :1], 1), r"^y must have shape \[\?, 2\]"),
        ("knn", (X[None], X, 1), "^x must have shape"),
        ("knn", (X[:, :0], X[:, :0], 1), "^x must have at least one column"),
        ("knn", (X > 0, X, 1), "^x must be floats or integers"),
        ("knn", (X, X, 0), "^k must be at least 1"),
        ("knn", (X, X, 1.5), "argument 'k'"),
        ("knn", (X, X, 1, BATCH), "^batch_y must be given"),
        ("knn", (X, X, 1, BATCH, BATCH[1:]), r"^batch_y must have shape \[4\]"),
        ("knn", (X, X, 1, BATCH.flip(0), BATCH), "^batch_x must be sorted"),
        ("knn", (X, X, 1, BATCH - 1, BATCH), "^batch_x must not be negative"),
        ("knn", (X, X, 1, BATCH / 2, BATCH), "^batch_x must hold whole numbers"),
        ("knn", (X, X, 1, BATCH, BATCH, False, 1, 1), "^batch_size must be above"),
        ("knn_graph", (X, -1), "^k must be at least 1"),
        ("knn_graph", (X, 1, None, False, "up"), "^flow must be"),
        ("knn_graph", (X.numpy(), 1), "argument 'x'"),
        ("radius", (X, SPOILT, 1.0), "^y must be finite"),
        ("radius", (X, X, -1.0), "^r must be at least 0"),
        ("radius_graph", (X, np.nan), "^r must be at least 0"),
        ("radius_graph", (X, 1.0, None, False, 0), "^max_num_neighbors must be at least 1"),
        ("fps", (X, None, [0.5, 0.5]), "^ratio must have shape"),
        ("fps", (SPOILT,), "^src must be finite"),
        *(("fps", (X, None, ratio), "^ratio must lie above 0") for ratio in (0.0, 1.5, np.nan)),
        ("fps", (X, BATCH + 1, torch.ones(2)), "^ratio must have one value or one for each event"),
        ("fps", (X, None, 0.5, True, None, [0, 5]), "^ptr must rise"),
        ("nearest", (SPOILT, X), "^x must be finite"),
        ("nearest", (X, X, BATCH, BATCH * 2), "^y must have a point in each event of x, but has none in 1"),
        ("nearest", (X, X[:0]), "^y must have a point"),
    ],
)
def test_bad_input_is_named(device, name, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(cluster, name)(*(each.to(device) if torch.is_tensor(each) else each for each in arguments))
