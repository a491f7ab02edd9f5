"""The demo's steps."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from weightsvc import _sources, ops
from weightsvc._base.errors import MismatchError, UnavailableError
from weightsvc._calls import registries as _registries
from weightsvc._calls.restoring import restore
from weightsvc._checkpoint.dtypes import Array
from weightsvc._registry.client.transport import Transport
from weightsvc._registry.refs import is_url, normalise_server, parse_ref
from weightsvc.layers import GravNet

# A toy calorimeter. Each event has a narrow shower and a broad one; the task is to label their hits.


# Across the beam and along it: photons stop early and stay narrow, hadrons spread.
_WIDTHS = np.array([[0.05, 0.05, 0.15], [0.3, 0.3, 0.4]])
_HITS_PER_SHOWER = (40, 120)


class Events(NamedTuple):
    # Position and energy. One hit alone says little about its shower; its neighbourhood does.
    hits: Array
    row_splits: Array
    is_broad: Array


def generate_events(count: int, random: np.random.Generator) -> Events:
    sizes = random.integers(*_HITS_PER_SHOWER, size=(count, len(_WIDTHS)))
    shower = np.repeat(np.arange(sizes.size), sizes.reshape(-1))
    kind = shower % len(_WIDTHS)
    centres = random.uniform(-1, 1, (sizes.size, 3))
    positions = centres[shower] + _WIDTHS[kind] * random.normal(size=(len(shower), 3))
    hits = np.column_stack([positions, random.exponential(0.1, len(shower))])
    row_splits = np.append(0, sizes.sum(axis=1).cumsum())
    return Events(hits.astype(np.float32), row_splits.astype(np.int32), kind[:, None].astype(np.float32))


# The demo's network, and its training.


_STEPS = 200
_EVENTS_PER_STEP = 8


def make_network(block_name: str) -> Any:
    """Its one GravNet layer is called `block_name`."""
    hits, row_splits = keras.Input((4,)), keras.Input((), dtype="int32")
    block = GravNet(n_neighbours=16, n_dimensions=3, n_filters=32, n_propagate=16, name=block_name)
    logits = keras.layers.Dense(1, name="head")(block([hits, row_splits]))
    return keras.Model([hits, row_splits], logits)


def train(network: Any, random: np.random.Generator) -> None:
    def batches() -> Any:
        for _ in range(_STEPS):
            events = generate_events(_EVENTS_PER_STEP, random)
            yield (events.hits, events.row_splits), events.is_broad

    signature = ((tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int32)), tf.TensorSpec([None, 1]))
    data = tf.data.Dataset.from_generator(batches, output_signature=signature)
    network.compile(keras.optimizers.Adam(0.02), keras.losses.BinaryCrossentropy(from_logits=True))
    network.fit(data, steps_per_epoch=_STEPS, shuffle=False, verbose=0)


def predict(network: Any, events: Events) -> Any:
    return network([events.hits, events.row_splits]).numpy()


def accuracy(network: Any, events: Events) -> float:
    return float(np.mean((predict(network, events) > 0) == events.is_broad))


_MODEL = "showers"
_SEED = 0


def run_tour(registry: str, say: Callable[[str], None]) -> None:
    keras.utils.set_random_seed(_SEED)
    random = np.random.default_rng(_SEED)
    unseen = generate_events(32, random)

    say("\n1. Training a GravNet to tell the hits of narrow particle showers from those of broad ones")
    trained = make_network("gravnet")
    before = accuracy(trained, unseen)
    train(trained, random)
    after = accuracy(trained, unseen)
    say(f"   Accuracy on {len(unseen.hits):,} unseen hits: {before:.0%} before, {after:.0%} after")

    saved = _registries.connect(registry).save(trained, _MODEL, metadata={"accuracy": after})
    number = parse_ref(saved.ref).selector
    say(f"\n2. Saved its {len(saved)} variables as {saved.ref}")

    with _served(registry) as url:
        say(f"\n3. Serving the registry at {url}")
        path = (
            f"/v1/models/{_MODEL}/versions/{number}/variables/gravnet/output/kernel?slice=0:2,:3&format=json"
        )
        say(f"\n4. Fetching a slice over REST\n   GET {path}")
        for row in Transport(url, _sources.token_for(url)).call("GET", path)["values"]:
            say("   " + " ".join(f"{value:8.4f}" for value in row))

        say("\n5. Restoring by scope into a fresh model, whose layer has another name")
        fresh = make_network("encoder")
        report = restore(fresh, f"{url}/{_MODEL}:{number}", {"encoder": "gravnet", "head": "head"})
        say("   " + str(report).replace("\n", "\n   "))

    difference = np.abs(predict(fresh, unseen) - predict(trained, unseen)).max()
    if not difference == 0:
        raise MismatchError(f"The restored model's outputs differ from the trained one's by {difference}.")
    say(f"\n6. The outputs agree: the largest difference is {difference:g}. KNN kernels: {ops.backend()}")


@contextlib.contextmanager
def _served(registry: str) -> Iterator[str]:
    if is_url(registry):
        yield normalise_server(registry)
        return
    # -P keeps a folder called weightsvc in the working directory from standing in for the package.
    command = [sys.executable, "-P", "-m", "weightsvc", "serve", "--port", "0", "--registry", registry]
    # None of the user's settings for a real server applies to this one.
    settings = {name: value for name, value in os.environ.items() if not name.startswith("WEIGHTSVC_")}
    settings["WEIGHTSVC_ACCESS_LOG"] = "off"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=settings) as server:
        try:
            assert server.stdout is not None
            if not (announcement := server.stdout.readline()):
                raise UnavailableError("The demo's server did not start.")
            yield announcement.split()[-1]
        finally:
            server.terminate()
