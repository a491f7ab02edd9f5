"""Object condensation beside its peers, and one of HGCalML's trained networks on large events.

The part `dec13` needs WEIGHTSVC_TEST_DATA to name a folder that has checkpoints/hgcalml-gravnet.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from scipy.spatial import cKDTree

import weightsvc
from benchmarks.race import peak_memory_of, print_header, print_row, print_table_head, race, run_parts
from weightsvc.ops import _compiled, backend, condensation_loss, condense

HITS = 100_000


def clustering(rounds: int) -> None:
    print_header(backend())
    random = np.random.default_rng(0)
    cores = random.uniform(0, 60, (2000, 3))
    coords = np.float32(cores[random.integers(len(cores), size=HITS)] + random.normal(0, 0.08, (HITS, 3)))
    beta, radius, min_beta = random.random(HITS, np.float32), 0.8, 0.1

    def with_scipy() -> Any:
        tree, centres = cKDTree(coords, balanced_tree=False, compact_nodes=False), np.full(HITS, -1)
        for hit in np.argsort(-beta, kind="stable")[: np.sum(beta > min_beta)].tolist():
            if centres[hit] < 0:
                near = np.array(tree.query_ball_point(coords[hit], radius))
                centres[near[centres[near] < 0]] = hit
        return centres

    def ours() -> Any:
        return condense(coords, beta, radius=radius, min_beta=min_beta).numpy()

    seconds = race(
        {"ours": ours, "scipy": with_scipy},
        lambda found: np.testing.assert_array_equal(*found.values()),
        rounds,
    )
    work = f"condense, {HITS:,} hits, {len(set(ours()) - {-1}):,} centres"
    print_row(work, seconds["ours"], "a loop over SciPy's kd-tree", seconds["scipy"])


def dense_loss(
    coords: tf.Tensor, beta: tf.Tensor, objects: tf.Tensor, count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    belongs, is_noise = tf.one_hot(objects, count), tf.cast(objects < 0, tf.float32)
    centres, charges = tf.argmax(belongs * beta[:, None]), tf.square(tf.atanh(beta)) + 0.1
    distsq = tf.reduce_sum(tf.square(coords[:, None] - tf.gather(coords, centres)), 2)
    pairs = belongs * distsq + (1 - belongs) * tf.nn.relu(1 - tf.sqrt(distsq + 1e-12))
    potentials = tf.reduce_sum(pairs * tf.gather(charges, centres), 1)
    of_noise = tf.reduce_sum(beta * is_noise) / tf.reduce_sum(is_noise)
    return tf.reduce_mean(charges * potentials), tf.reduce_mean(1 - tf.gather(beta, centres)) + of_noise


def loss(rounds: int) -> None:
    print_header(backend())
    random, count = np.random.default_rng(0), 500
    objects, beta = (
        tf.constant(random.integers(-1, count, HITS)),
        tf.constant(random.uniform(0.01, 0.99, HITS), tf.float32),
    )

    def with_gradients(function: Callable[..., Any], **options: Any) -> Any:
        def run(coords: tf.Tensor, beta: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch([coords, beta])
                total = tf.reduce_sum(function(coords, beta))
            return [total, *map(tf.convert_to_tensor, tape.gradient(total, [coords, beta]))]

        return tf.function(run, **options)

    def check(found: dict[str, Any]) -> None:
        for ours, theirs in zip(*found.values(), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max())

    ours = with_gradients(lambda coords, beta: condensation_loss(coords, beta, objects))
    dense = with_gradients(lambda coords, beta: dense_loss(coords, beta, objects, count), jit_compile=True)
    for spread, stage in ((0.2, "all within reach"), (3, "spread out")):
        coords = tf.constant(random.normal(0, spread, (HITS, 3)), tf.float32)
        contenders = {"ours": lambda at=coords: ours(at, beta), "dense": lambda at=coords: dense(at, beta)}
        seconds = race(contenders, check, rounds)
        work = f"the loss and its gradients, {count} objects, {stage}"
        print_row(work, seconds["ours"], "the dense form under XLA", seconds["dense"])
    print(
        "\nPeak memory:", {name: f"{peak_memory_of(run) / 1e6:,.0f} MB" for name, run in contenders.items()}
    )


def generated_event(hits: int) -> dict[str, Any]:
    """Generate showers of 200 hits in one end cap of CMS's HGCAL, with a fifth of the hits as noise."""
    random = np.random.default_rng(0)
    shower, is_noise = random.integers(hits // 200, size=hits), random.random(hits) < 0.2
    axis_eta, axis_phi = (random.uniform(*span, hits // 200)[shower] for span in ((1.6, 2.9), (0, 2 * np.pi)))
    eta = np.where(is_noise, random.uniform(1.5, 3, hits), axis_eta + random.normal(0, 0.02, hits))
    phi = np.where(is_noise, random.uniform(0, 2 * np.pi, hits), axis_phi + random.normal(0, 0.02, hits))
    z, theta = 322 + random.gamma(3, 7, hits), 2 * np.arctan(np.exp(-eta))
    x, y = z * np.tan(theta) * np.cos(phi), z * np.tan(theta) * np.sin(phi)
    energy = random.exponential(np.where(is_noise, 0.005, 0.08))
    features = np.broadcast_arrays(energy, eta, 0, theta, z / np.cos(theta), x, y, z, -1, 0.7)
    return {"recHitFeatures": np.float32(np.stack(features, 1)), "recHitFeatures_rowsplits": np.c_[[0, hits]]}


def dec13(rounds: int) -> None:
    if "WEIGHTSVC_TEST_DATA" not in os.environ:
        print("Dec13 is left out: WEIGHTSVC_TEST_DATA is not set.")
        return
    print_header(backend(), table=False)
    model = weightsvc.load_model(
        Path(os.environ["WEIGHTSVC_TEST_DATA"], "checkpoints/hgcalml-gravnet/Dec13_model_renewed.h5")
    )
    print_table_head("hits", "left for GravNet", "time", "peak memory", "in our ops")
    for hits in (20_000, 200_000):
        event = generated_event(hits)
        seconds = race({"ours": lambda given=event: model(given)}, lambda found: None, rounds)["ours"]
        memory = peak_memory_of(lambda given=event: model(given))
        share, left = share_of_our_ops(lambda given=event: model(given))
        print(f"| {hits:,} | {left:,} | {seconds:.2f} s | {memory / 1e6:,.0f} MB | {share:.0%} |", flush=True)


def share_of_our_ops(work: Callable[[], Any]) -> tuple[float, int]:
    """Return the share of the time of `work` that our ops take, and the number of points in their last call.

    Eager ops on a CPU end before they return, so timing the calls is enough.
    """
    calls = []

    def timed(op: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = time.perf_counter()
            results = op(*arguments)
            calls.append((time.perf_counter() - start, len(arguments[0])))
            return results

        return run

    timed_ops = {
        name: timed(getattr(_compiled, name)) for name in ("select_knn", "accumulate_knn", "local_group")
    }
    with mock.patch.multiple(_compiled, **timed_ops):
        start = time.perf_counter()
        work()
        total = time.perf_counter() - start
    return sum(seconds for seconds, _ in calls) / total, calls[-1][1]


if __name__ == "__main__":
    run_parts(__doc__, clustering, loss, dec13)
