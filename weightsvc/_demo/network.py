"""The demo's network, and its training."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightsvc._demo.showers import Events, generate_events
from weightsvc.layers import GravNet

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
