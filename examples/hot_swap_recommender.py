"""Workers save an embedding table in parts. A server swaps each version in, and reads only its changes."""

import multiprocessing
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import weightsvc

ITEMS, WIDTH, WORKERS, STEPS = 60_000, 128, 3, 4
SHARE = ITEMS // WORKERS


def train_and_save(location, worker, step, shard):
    """Train one worker's share of the items for a step, which moves 1% of them, and write it to a draft."""
    random = np.random.default_rng([worker, step])
    seen = random.choice(SHARE, SHARE // 100, replace=False)
    shard[seen] -= 0.1 * random.normal(size=(len(seen), WIDTH)).astype("float32")
    draft = weightsvc.connect(location).draft("ranker", f"step-{step}")
    draft.write("items", shard, offset=(worker * SHARE, 0), shape=(ITEMS, WIDTH))
    return shard


def train(location):
    shards = np.split(np.random.default_rng(0).normal(size=(ITEMS, WIDTH)).astype("float32"), WORKERS)
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as workers:
        for step in range(1, STEPS + 1):
            running = [workers.submit(train_and_save, location, n, step, shards[n]) for n in range(WORKERS)]
            shards = [each.result() for each in running]
            weightsvc.connect(location).draft("ranker", f"step-{step}").commit(
                "prod", metadata={"step": step}
            )


def serve(registry):
    import tensorflow as tf

    model, old = {"items": tf.Variable(tf.zeros((ITEMS, WIDTH)))}, None
    for new in registry.watch("ranker:prod", interval=0.1):
        weightsvc.restore(model, new, since=old)
        old = new

        scores = tf.linalg.matvec(model["items"], model["items"][7])
        print(f"{new.ref} recommends {tf.math.top_k(scores, 4).indices[1:].numpy()} for item 7.")
        if new.metadata["step"] == STEPS:
            return model["items"].numpy()
    return None


if __name__ == "__main__":
    # A server's URL would do as well.
    with tempfile.TemporaryDirectory() as location:
        registry = weightsvc.connect(location)
        (training := threading.Thread(target=train, args=(location,))).start()
        served = serve(registry)
        training.join()
        assert np.array_equal(served, registry.open("ranker:prod")["items"][...])
        for version in registry.versions("ranker"):
            print(f"Version {version.number} stored {version.new_size / version.size:.1%} of its size.")
        assert version.new_size < 0.015 * version.size
