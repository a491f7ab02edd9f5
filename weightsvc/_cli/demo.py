"""What `weightsvc demo` does: it trains a GravNet, saves it, serves it, and restores it into a fresh model.

The data comes from a toy calorimeter. Each event has the hits of one narrow particle shower and of one broad
one, and the task is to say which each hit belongs to. One hit alone says little about that, but its
neighbours do.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from weightsvc._base.environment import require_tensorflow

require_tensorflow()

import keras
import numpy as np
import tensorflow as tf

from weightsvc import _sources, ops
from weightsvc._base.errors import MismatchError, UnavailableError
from weightsvc._base.secret import Secret
from weightsvc._calls.registries import connect
from weightsvc._calls.restoring import restore
from weightsvc._checkpoint.dtypes import Array
from weightsvc._cli.common import say
from weightsvc._registry.access import new_secret
from weightsvc._registry.client.transport import Transport
from weightsvc._registry.refs import is_url, normalise_server, parse_ref
from weightsvc.layers import GravNet

_MODEL = "showers"
_SEED = 0
_TRAINING_STEPS = 200
_EVENTS_PER_STEP = 8
_TEST_EVENTS = 32
# The spread of a shower in x and y, across the beam, and in z. Photons stay narrow, and hadrons spread.
_SHOWER_WIDTHS = np.array([[0.05, 0.05, 0.15], [0.3, 0.3, 0.4]])
_MIN_HITS, _MAX_HITS = 40, 120


def run_demo(registry: str) -> None:
    keras.utils.set_random_seed(_SEED)
    random = np.random.default_rng(_SEED)
    unseen = _generate_events(_TEST_EVENTS, random)

    say("\n1. Training a GravNet to tell the hits of narrow particle showers from those of broad ones")
    trained = _make_network(gravnet_name="gravnet")
    before = _accuracy(trained, unseen)
    _train(trained, random)
    after = _accuracy(trained, unseen)
    say(f"   Accuracy on {len(unseen.hits):,} unseen hits: {before:.0%} before, {after:.0%} after")

    saved = connect(registry).save(trained, _MODEL, metadata={"accuracy": after})
    number = parse_ref(saved.ref).selector
    say(f"\n2. Saved its {len(saved)} variables as {saved.ref}")

    with _serve(registry) as (url, token):
        say(f"\n3. Serving the registry at {url}")

        kernel = f"/v1/models/{_MODEL}/versions/{number}/variables/gravnet/output/kernel"
        path = f"{kernel}?slice=0:2,:3&format=json"
        say(f"\n4. Fetching a slice over REST\n   GET {path}")
        for row in Transport(url, Secret(token)).call("GET", path)["values"]:
            say("   " + " ".join(f"{value:8.4f}" for value in row))

        say("\n5. Restoring by scope into a fresh model, whose layer has another name")
        fresh = _make_network(gravnet_name="encoder")
        served = connect(url, token=token).open(f"{_MODEL}:{number}")
        report = restore(fresh, served, {"encoder": "gravnet", "head": "head"})
        say("   " + str(report).replace("\n", "\n   "))

    difference = np.abs(_predict(fresh, unseen) - _predict(trained, unseen)).max()
    if difference != 0:
        raise MismatchError(f"The restored model's outputs differ from the trained one's by {difference}.")
    say(f"\n6. The outputs agree: the largest difference is {difference:g}. KNN kernels: {ops.backend()}")


class _Events(NamedTuple):
    """A batch of events, with the hits of one after those of another."""

    # The x, y, z and energy of each hit.
    hits: Array
    # The row at which each event starts, and then the number of rows.
    row_splits: Array
    # The label of each hit: 1 if its shower is the broad one.
    is_broad: Array


def _generate_events(count: int, random: np.random.Generator) -> _Events:
    shower_sizes = random.integers(_MIN_HITS, _MAX_HITS, size=(count, len(_SHOWER_WIDTHS)))
    shower_of_hit = np.repeat(np.arange(shower_sizes.size), shower_sizes.reshape(-1))
    kind_of_hit = shower_of_hit % len(_SHOWER_WIDTHS)
    hit_count = len(shower_of_hit)

    centres = random.uniform(-1, 1, (shower_sizes.size, 3))
    positions = centres[shower_of_hit] + _SHOWER_WIDTHS[kind_of_hit] * random.normal(size=(hit_count, 3))
    energies = random.exponential(0.1, hit_count)
    return _Events(
        hits=np.column_stack([positions, energies]).astype(np.float32),
        row_splits=np.append(0, shower_sizes.sum(axis=1).cumsum()).astype(np.int32),
        is_broad=kind_of_hit[:, None].astype(np.float32),
    )


def _make_network(gravnet_name: str) -> Any:
    """Return a model with one GravNet layer, which gives each hit a logit."""
    hits = keras.Input((4,))
    row_splits = keras.Input((), dtype="int32")
    gravnet = GravNet(n_neighbours=16, n_dimensions=3, n_filters=32, n_propagate=16, name=gravnet_name)
    logits = keras.layers.Dense(1, name="head")(gravnet([hits, row_splits]))
    return keras.Model([hits, row_splits], logits)


def _train(network: Any, random: np.random.Generator) -> None:
    def batches() -> Any:
        for _ in range(_TRAINING_STEPS):
            events = _generate_events(_EVENTS_PER_STEP, random)
            yield (events.hits, events.row_splits), events.is_broad

    signature = ((tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int32)), tf.TensorSpec([None, 1]))
    data = tf.data.Dataset.from_generator(batches, output_signature=signature)
    network.compile(keras.optimizers.Adam(0.02), keras.losses.BinaryCrossentropy(from_logits=True))
    network.fit(data, steps_per_epoch=_TRAINING_STEPS, shuffle=False, verbose=0)


def _predict(network: Any, events: _Events) -> Any:
    return network([events.hits, events.row_splits]).numpy()


def _accuracy(network: Any, events: _Events) -> float:
    return float(np.mean((_predict(network, events) > 0) == events.is_broad))


@contextlib.contextmanager
def _serve(registry: str) -> Iterator[tuple[str, str | None]]:
    """Yield the URL of the registry's server and a token. For a directory, another process is started."""
    if is_url(registry):
        url = normalise_server(registry)
        yield url, _sources.token_for(url)
        return
    # -P keeps a folder called weightsvc in the working directory from standing in for the package.
    command = [sys.executable, "-P", "-m", "weightsvc", "serve", "--port", "0", "--registry", registry]
    # None of the user's settings for a real server applies to this one.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WEIGHTSVC_")}
    environment["WEIGHTSVC_ACCESS_LOG"] = "off"
    # Without a token, the server would refuse us where the system does not tell it who is asking.
    token = environment["WEIGHTSVC_ADMIN_TOKEN"] = new_secret()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout is not None
            # The server's first line ends in its URL.
            announcement = server.stdout.readline()
            if not announcement:
                raise UnavailableError("The demo's server did not start.")
            yield announcement.split()[-1], token
        finally:
            server.terminate()
