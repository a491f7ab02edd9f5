"""Telling what kind of layer or variable an object is, in Keras 3 and in tf-keras alike.

Nothing here imports TensorFlow, tf-keras or PyTorch unless the program has done so.
"""

import functools
import re
import sys
from typing import Any

import keras

from weightsvc._base.names import snake_case

# The name of a weight that was given none. Its number depends on all that the process has built before.
AUTOMATIC_NAME = re.compile(r"(keras_)?[vV]ariable(_\d+)?")


def is_tf_keras_layer(what: object) -> bool:
    tf_keras = sys.modules.get("tf_keras")
    return tf_keras is not None and isinstance(what, tf_keras.layers.Layer)


def is_keras_layer(what: object) -> bool:
    return isinstance(what, keras.Layer) or is_tf_keras_layer(what)


def is_keras_model(what: object) -> bool:
    return isinstance(what, keras.Model) or (is_tf_keras_layer(what) and hasattr(what, "fit"))


def is_model_class(kind: type) -> bool:
    """Tell whether a class is one of Keras models. This is safe for the type of any object, even a proxy."""
    return issubclass(kind, keras.Model) or _is_subclass(kind, "tf_keras", "Model")


def is_stock(what: object) -> bool:
    """Tell whether it is one of Keras's own layers, so that Keras has named all that lies within it."""
    return _is_of_keras(type(what)) and is_keras_layer(what) and not is_keras_model(what)


def derives_from(layer: object, *class_names: str) -> bool:
    """Tell whether a layer derives from one of Keras's own classes that are named.

    Keras 3 and tf-keras have separate classes under the same names, and export only some of them.
    """
    kind: type = type(layer)
    return not _keras_bases_of(kind).isdisjoint(class_names)


def is_convolution(layer: object) -> bool:
    """Tell whether a layer is any kind of convolution, including a ConvLSTM's cell or a user's own."""
    return any("Conv" in kind.__name__ for kind in type(layer).__mro__)


def is_lookup(layer: object) -> bool:
    """Tell whether a layer turns its input into indices by a vocabulary or by bin boundaries."""
    return derives_from(layer, "IndexLookup", "TextVectorization", "Discretization")


def class_word(what: object) -> str:
    """Return the class as Keras spells it in automatic names and in its files' paths, such as "conv2d"."""
    return snake_case(type(what).__name__)


def has_automatic_name(layer: Any) -> bool:
    """Tell whether a layer's name is one that Keras makes up, such as "dense_3"."""
    return re.fullmatch(rf"{re.escape(class_word(layer))}(_\d+)?", layer.name) is not None


# The next three ask `__class__`, as `isinstance` does, since `type` would not see through a proxy.
def is_variable(what: Any) -> bool:
    """Tell whether it is a variable of Keras 3 or of TensorFlow, sharded or not."""
    return _is_variable_type(what.__class__)


def is_tf_variable(variable: Any) -> bool:
    """Tell whether a layer's weight is TensorFlow's own variable, and so may be a shard."""
    return _is_tf_variable_type(variable.__class__)


def shards_in(variable: Any) -> list[Any]:
    """Return the shards of a sharded variable, or else a list of just the variable."""
    return list(variable) if _is_sharded_type(variable.__class__) else [variable]


def _is_of_keras(kind: type) -> bool:
    return kind.__module__.startswith(("keras.", "tf_keras."))


@functools.lru_cache(256)
def _keras_bases_of(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if _is_of_keras(base))


def _is_subclass(kind: type, library: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(library), name, ()))


# These answers can be cached: a class that derives from a library's exists only once that is imported.
@functools.lru_cache(256)
def _is_variable_type(kind: type) -> bool:
    if issubclass(kind, keras.Variable) or _is_subclass(kind, "tensorflow", "Variable"):
        return True
    return _is_sharded_type(kind)


@functools.lru_cache(256)
def _is_tf_variable_type(kind: type) -> bool:
    return not issubclass(kind, keras.Variable) and not _is_subclass(kind, "torch", "Tensor")


@functools.lru_cache(256)
def _is_sharded_type(kind: type) -> bool:
    if not (_is_tf_variable_type(kind) and sys.modules.get("tensorflow")):
        return False
    from weightsvc._frameworks.tensorflow.private import SHARDED_TYPES

    return issubclass(kind, SHARDED_TYPES)
