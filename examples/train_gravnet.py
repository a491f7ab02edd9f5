"""Train a GravNet to tell clustered hits from noise, keep its best epoch, reload it and verify it."""

import os
import tempfile

import keras
import numpy as np

import weightsvc
from weightsvc.callbacks import SaveVersion
from weightsvc.layers import GravNet

scratch = tempfile.TemporaryDirectory()
os.environ["WEIGHTSVC_REGISTRY"] = scratch.name
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)


def events(count, hits=96):
    """Generate events of varying length, padded with zeros."""
    in_cluster = random.random((count, hits, 1)) < 0.5
    cluster = random.uniform(-1, 1, (count, 1, 3)) + random.normal(0, 0.05, (count, hits, 3))
    points = np.where(in_cluster, cluster, random.uniform(-1, 1, (count, hits, 3)))
    exists = np.arange(hits)[:, None] < random.integers(hits // 2, hits, (count, 1, 1))
    return (points * exists).astype("float32"), in_cluster.astype("float32")


model = keras.Sequential(
    [
        keras.Input((None, 3), name="hits"),
        keras.layers.Masking(),
        GravNet(n_neighbours=12, n_dimensions=3, n_filters=32, n_propagate=16, name="gravnet"),
        keras.layers.Dense(1, "sigmoid", name="head"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
held_out = events(64)
model.fit(*events(512), 8, epochs=5, validation_data=held_out, callbacks=[SaveVersion("hits")], verbose=0)

best = weightsvc.load_model("hits:best")
_, accuracy = best.evaluate(*held_out, verbose=0)
with weightsvc.open("hits:best") as version:
    print(f"{version.ref}, from epoch {version.metadata['epoch']}, labels {accuracy:.1%} of the hits right.")
    np.testing.assert_allclose(accuracy, version.metadata["val_accuracy"], atol=1e-3)

# With a probe, whoever restores it can check that each layer computes what it does here.
weightsvc.save(best, "hits:prod", probe=held_out[0][:2])
verification = weightsvc.verify(weightsvc.load_model("hits:prod"), "hits:prod")
print(verification)
assert verification.ok
print("KNN kernels:", weightsvc.ops.backend())
scratch.cleanup()
