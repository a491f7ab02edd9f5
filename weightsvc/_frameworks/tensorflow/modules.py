"""What a tf.Module holds, as tf.train.Checkpoint sees it.

That is its variables, by their paths of attributes, and two kinds of other state: that of optimizers, and the
tensors of stateful objects such as mutable tables. saving.py stores all three as a TensorFlow checkpoint
would, so that optimizers.py and stateful.py restore them from a version and from a checkpoint alike.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError
from weightsvc._base.names import join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, scope_of
from weightsvc._formats.tensorflow.object_graph import object_path
from weightsvc._formats.tensorflow.state import tensors_by_key
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._restore.scopes import Address

VARIABLE_TYPES = (tf.Variable, keras.Variable, *tf_private.SHARDED_TYPES)

# What a module holds beside its variables, each with its path of attributes.
Objects = Sequence[tuple[str, Any]]


class Edge(NamedTuple):
    """An attribute by which one object holds another."""

    parent: Any
    attribute: str
    child: Any
    path: str
    # Whether no earlier edge leads to the child.
    is_first: bool


def require_eager(what: object) -> None:
    """Raise a FormatError if TensorFlow is building a graph."""
    if not tf.executing_eagerly():
        raise FormatError(
            f"Cannot save or restore a {type(what).__name__} while a graph is being built: it would happen "
            "once, not when the graph runs. Do it outside tf.function, or use restore_initializer."
        )


def edges_below(root: Any, scope: str = "") -> Iterator[Edge]:
    """Yield every edge of a module's graph, breadth first as tf.train.Checkpoint goes."""
    waiting = deque([(scope, root)])
    # Keeping what was seen prevents its id from being used again.
    seen = {id(root): root}
    while waiting:
        scope, parent = waiting.popleft()
        for attribute, child in tf_private.children_of(parent).items():
            if attribute == "save_counter" and isinstance(parent, tf.train.Checkpoint):
                continue
            edge = Edge(parent, attribute, child, join(scope, attribute), id(child) not in seen)
            seen[id(child)] = child
            if edge.is_first and not isinstance(child, VARIABLE_TYPES):
                waiting.append((edge.path, child))
            yield edge


def by_attribute_path(root: Any, scope: str = "") -> Iterator[tuple[str, Any]]:
    """Yield all that a module holds, each with its path, breadth first as tf.train.Checkpoint names them.

    A variable comes once for each object that holds it, and anything else only once.
    """
    for edge in edges_below(root, scope):
        if edge.is_first or isinstance(edge.child, VARIABLE_TYPES):
            yield edge.path, edge.child


def full_path_of(address: Address) -> str:
    """Return an address's name in the whole checkpoint, even if the source is a scope of that."""
    return join(scope_of(address.checkpoint), address.name)


def stored_by_path(source: Checkpoint) -> dict[str, Variable]:
    """Return all tensors of a source, also those outside its scope, by the paths in their keys."""
    return {object_path(key): variable for key, variable in tensors_by_key(source).items()}
