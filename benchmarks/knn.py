"""The KNN ops on the CPU, through TensorFlow, against the fastest peers: `python -m benchmarks.knn`."""

import functools
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flannrust
import keras
import numpy as np
import tensorflow as tf
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree

from benchmarks.race import peak_memory_of, print_header, print_row, print_table_head, race, run_parts
from weightsvc._base.threads import usable_cores
from weightsvc._checkpoint.dtypes import Array
from weightsvc.layers import GravNet
from weightsvc.ops import accumulate_knn, backend, select_knn

POINTS = 100_000
FEATURES = 64
FLANNRUST = "flannrust, sorted first"
random = np.random.default_rng(0)


def uniform(points: int, dims: int) -> Array:
    return random.random((points, dims), np.float32)


def clustered(points: int, dims: int) -> Array:
    """Return points in Gaussian blobs of unequal sizes and widths, in no order."""
    blobs = 50
    blob = random.choice(blobs, points, p=random.dirichlet(np.ones(blobs)))
    spread = random.uniform(0.005, 0.05, (blobs, 1))[blob] * random.normal(size=(points, dims))
    return np.asarray(uniform(blobs, dims)[blob] + spread, np.float32)


def morton_order(points: Array) -> Array:
    bits, span = 5, np.maximum(np.ptp(points, axis=0), 1e-30)
    cells = ((points - points.min(axis=0)) / span * (2**bits - 1)).astype(np.intp)
    spread = sum((np.arange(2**bits) >> bit & 1) << bit * points.shape[1] for bit in range(bits))
    return np.argsort(sum(np.take(spread, column) << axis for axis, column in enumerate(cells.T)))


def flannrust_sorted(points: Array, k: int) -> Any:
    """Search points in Morton order. The time includes the sort, but not the way back to their own order."""
    order = morton_order(points)
    ordered = points[order]
    return flannrust.KDTree(ordered, leaf_size=32).query(ordered, k, workers=-1)[0], order


def race_search(work: str, events: list[Array], k: int, rounds: int, *, is_hard_case: bool = False) -> None:
    """Race `select_knn` against pykdtree, and against the other peer that suits these points, if any."""
    coords, row_splits = tf.constant(np.concatenate(events)), np.cumsum([0, *map(len, events)])

    def scipy_in_threads() -> list[Any]:
        with ThreadPoolExecutor(usable_cores()) as pool:
            return list(pool.map(lambda event: cKDTree(event).query(event, k), events))

    peers: dict[str, Callable[[], Any]] = {
        "pykdtree": lambda: [KDTree(event).query(event, k) for event in events]
    }
    if is_hard_case:
        peers["cKDTree"] = lambda: [cKDTree(event).query(event, k, workers=-1) for event in events]
    elif len(events) > 1:
        peers["cKDTree, an event a thread"] = scipy_in_threads
    elif coords.shape[1] <= 4:
        peers[FLANNRUST] = lambda: flannrust_sorted(events[0], k)

    # Only the distances are compared, because the peers break ties in their own ways.
    def check(results: dict[str, Any]) -> None:
        ours = results["ours"][1].numpy()
        for peer in peers:
            if peer == FLANNRUST:
                np.testing.assert_allclose(ours[results[peer][1]], results[peer][0], rtol=1e-4, atol=1e-9)
            else:
                distances = np.concatenate([distances for distances, _ in results[peer]])
                np.testing.assert_allclose(np.sqrt(ours), distances, rtol=1e-4, atol=1e-6)

    seconds = race({"ours": lambda: select_knn(coords, k, row_splits), **peers}, check, rounds)
    for peer in peers:
        print_row(work, seconds["ours"], peer, seconds[peer])


def gather_and_reduce(weights: Any, features: Any, indices: Any) -> Any:
    products = weights[:, :, None] * tf.gather(features, indices)
    return tf.concat([tf.reduce_mean(products, 1), tf.reduce_max(products, 1)], 1)


def with_gradients(forward: Any) -> Any:
    def both(weights: Any, features: Any, indices: Any, grad_out: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch([weights, features])
            out = forward(weights, features, indices)
        return out, *map(tf.convert_to_tensor, tape.gradient(out, [weights, features], grad_out))

    return both


def graph_inputs(points: int, k: int) -> list[Any]:
    """Return weights, features, the neighbours of points in no order, and a gradient for the result."""
    indices, _ = select_knn(uniform(points, 4), k)
    arrays = (uniform(points, k), uniform(points, FEATURES), indices, uniform(points, 2 * FEATURES))
    return list(map(tf.constant, arrays))


def race_accumulate(k: int, backward: bool, rounds: int) -> None:
    def wrap(forward: Any) -> Any:
        if backward:
            return with_gradients(forward)
        return lambda *tensors: [forward(*tensors)]

    inputs = graph_inputs(POINTS, k)[: 4 if backward else 3]
    ours, theirs = tf.function(wrap(accumulate_knn)), tf.function(wrap(gather_and_reduce), jit_compile=True)

    def check(results: dict[str, Any]) -> None:
        for position, (a, b) in enumerate(zip(*results.values(), strict=True)):
            # TensorFlow shares a tied maximum's gradient out, where the op gives it to one column.
            allowed = 1e-5 if position else 0
            assert np.mean(~np.isclose(a, b, rtol=1e-4, atol=1e-4)) <= allowed

    seconds = race({"ours": lambda: ours(*inputs), "XLA": lambda: theirs(*inputs)}, check, rounds)
    work = f"`accumulate_knn`, K={k}, forward{' and backward' if backward else ''}"
    print_row(work, seconds["ours"], "XLA", seconds["XLA"])


def search(rounds: int) -> None:
    for (dims, k), make in itertools.product([(3, 40), (4, 40), (6, 64), (8, 40)], [uniform, clustered]):
        work = f"`select_knn`, {make.__name__}, D={dims}, k={k}"
        race_search(work, [make(POINTS, dims)], k, rounds)
    for make in (uniform, clustered):
        events = [make(size, 4) for size in random.integers(1200, 1800, 64)]
        race_search(f"`select_knn`, 64 {make.__name__} events, D=4, k=40", events, 40, rounds)
    race_search("`select_knn`, 1,000,000 points, D=4, k=40", [uniform(10 * POINTS, 4)], 40, min(rounds, 2))


def queries(rounds: int) -> None:
    points = uniform(POINTS, 4)
    for count in (100, POINTS):
        asked = uniform(count, 4)

        def check(results: dict[str, Any]) -> None:
            np.testing.assert_allclose(np.sqrt(results["ours"][1]), results["peer"][0], rtol=1e-4)

        contenders = {
            "ours": lambda q=asked: select_knn(points, 40, queries=q),
            "peer": lambda q=asked: KDTree(points).query(q, 40),
        }
        seconds = race(contenders, check, rounds)
        print_row(f"{count:,} queries, D=4, k=40", seconds["ours"], "pykdtree", seconds["peer"])


def accumulate(rounds: int) -> None:
    for backward, k in itertools.product([False, True], [40, 64]):
        race_accumulate(k, backward, rounds)


def stock_gravnet(layer: Any, x: Any) -> Any:
    """Compute the same layer on [events, points, features], as one would write it without these ops."""
    coords, features = layer.coordinates_dense(x), layer.features_dense(x)
    distsq = tf.reduce_sum(tf.square(coords[:, :, None] - coords[:, None]), 3)
    indices = tf.math.top_k(-tf.stop_gradient(distsq), layer.n_neighbours + 1).indices[:, :, 1:]
    gaps = tf.gather(coords, indices, batch_dims=1) - coords[:, :, None]
    products = tf.exp(-10 * tf.reduce_sum(tf.square(gaps), 3, keepdims=True)) * tf.gather(
        features, indices, batch_dims=1
    )
    messages = [tf.reduce_mean(products, 2) - features, tf.reduce_max(products, 2) - features]
    return layer.output_dense(tf.concat([*messages, x], 2))


def training(rounds: int) -> None:
    keras.utils.set_random_seed(0)
    x = tf.constant(uniform(16 * 1500, FEATURES).reshape(16, 1500, -1))

    def step_of(forward: Any, jit_compile: bool) -> Any:
        layer, optimizer = GravNet(40, 4, FEATURES, FEATURES), keras.optimizers.Adam()
        layer.build(tuple(x.shape))
        layer.set_weights(first.get_weights())

        def step(batch: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(forward(layer, batch) - batch))
            gradients = tape.gradient(loss, layer.trainable_variables)
            optimizer.apply(gradients, layer.trainable_variables)
            return loss, tf.linalg.global_norm(gradients)

        return functools.partial(tf.function(step, jit_compile=jit_compile), x)

    (first := GravNet(40, 4, FEATURES, FEATURES)).build(tuple(x.shape))
    peers = {"stock ops": step_of(stock_gravnet, False), "stock ops under XLA": step_of(stock_gravnet, True)}

    def check(results: dict[str, Any]) -> None:
        for peer in peers:
            np.testing.assert_allclose(results["ours"], results[peer], rtol=1e-3)

    seconds = race({"ours": step_of(GravNet.__call__, False), **peers}, check, rounds)
    for peer in peers:
        print_row("a GravNet training step, 16 events of 1,500", seconds["ours"], peer, seconds[peer])


def hard_cases(rounds: int) -> None:
    # Some cases have fewer points, because the peers take time quadratic in them.
    cases = {
        "20,000 identical points, D=3": np.ones((20_000, 3), np.float32),
        "100,000 points on a line, D=3": uniform(POINTS, 1) * np.array([1, 2, 3], np.float32),
        "100,000 points, D=1": uniform(POINTS, 1),
        **{f"10,000 points, D={dims}": uniform(10_000, dims) for dims in (16, 32, 64)},
    }
    for work, coords in cases.items():
        race_search(f"`select_knn`, {work}, k=40", [coords], 40, min(rounds, 2), is_hard_case=True)


def growth(rounds: int) -> None:
    print_table_head("work", "points", "time", "peak memory", "its outputs")
    for points in (POINTS, 10 * POINTS):
        works = {
            "`select_knn`, D=4, k=40": (
                lambda coords: select_knn(coords, 40),
                [tf.constant(uniform(points, 4))],
            ),
            "`accumulate_knn`, K=40, with gradients": (
                with_gradients(accumulate_knn),
                graph_inputs(points, 40),
            ),
        }
        for work, (function, inputs) in works.items():
            outputs = sum(result.numpy().nbytes for result in function(*inputs))
            peak = peak_memory_of(lambda: function(*inputs))  # noqa: B023
            start = time.perf_counter()
            for _ in range(rounds):
                function(*inputs)
            milliseconds = (time.perf_counter() - start) / rounds * 1000
            memory = f"{peak / 1e6:,.0f} MB | {outputs / 1e6:,.0f} MB"
            print(f"| {work} | {points:,} | {milliseconds:,.0f} ms | {memory} |")


if __name__ == "__main__":
    with tf.device("CPU"):
        print_header(f"{backend()} kernels", f"TensorFlow {tf.__version__}")
        run_parts(__doc__, search, queries, accumulate, training, hard_cases, growth)
