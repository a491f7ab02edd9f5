"""Telling an optimizer's class from the names of its variables, which is all that some sources hold of it."""

import re

from weightsvc._base.environment import require_keras

require_keras()

import keras


def plain_name(name: str) -> str:
    """Return what an optimizer's class and its automatic name have in common, such as "adamw"."""
    return re.sub(r"_\d+\Z|_", "", name.rpartition(">")[2]).lower()


_STOCK_NAMES = {plain_name(name) for name in dir(keras.optimizers) if name[0].isupper()}


def is_stock_name(name: str) -> bool:
    """Tell whether it is the name of one of Keras's own optimizers that makes steps by itself."""
    return plain_name(name) in _STOCK_NAMES - {"optimizer", "lossscaleoptimizer"}
