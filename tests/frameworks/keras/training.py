"""A small model with an optimizer's and a BatchNormalization's state, and two steps an epoch to train it."""

import keras
import numpy as np

X, Y = np.random.default_rng(0).normal(size=(2, 16, 3)).astype(np.float32)


def compiled(library=keras, *more):
    layers = [library.Input((3,)), library.layers.Dense(3), library.layers.BatchNormalization(), *more]
    model = library.Sequential(layers)
    model.compile(library.optimizers.Adam(library.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)), "mse")
    return model


def fit(model, epochs=2, **options):
    return model.fit(X, Y, batch_size=8, epochs=epochs, shuffle=False, verbose=0, **options)
