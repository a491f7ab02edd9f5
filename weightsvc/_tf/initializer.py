"""`restore_initializer`: a variable that starts from a stored value."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from weightsvc import _sources
from weightsvc._core.checkpoint import Checkpoint, Variable, entry_of, label_of, scope_of
from weightsvc._core.errors import FormatError, MismatchError
from weightsvc._core.names import join
from weightsvc._core.refs import is_url, parse_ref
from weightsvc._tf.graph_reads import callback_op, read_shard, restore_op, restore_op_can_read
from weightsvc._tf.graph_sources import open_for_graph
from weightsvc._tf.hosts import Shard, Site, current_site, requested_shard
from weightsvc._tf.tensors import to_tensor

InitializerScope = str | Callable[[str], str] | None

_ANY_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def restore_initializer(
    filename: "Checkpoint | str | os.PathLike[str] | tf.Tensor",
    var_name: str | None = None,
    scope: InitializerScope = None,
) -> "RestoreInitializer":
    """Return an initializer that reads `scope + "/" + var_name`, or just `var_name` if the scope is "".

    Each shard of a partitioned variable reads only its own slice, however the variable was saved.

    Args:
        filename: A Checkpoint, a path or a ref. A TensorFlow checkpoint may also be given as a string tensor,
            or as a URL that TensorFlow's file systems read.
        var_name: The name within the scope. None: that of the variable being made.
        scope: None: the scope in which the variable is being made. A callable: it receives that scope and
            returns the one to read. A string: that scope.

    Only `tf.compat.v1.get_variable` reveals the name and scope. Elsewhere, give both as strings.
    """
    return RestoreInitializer(filename, var_name, scope)


class RestoreInitializer(keras.initializers.Initializer):  # type: ignore[misc]
    def __init__(self, filename: Any, var_name: str | None = None, scope: InitializerScope = None) -> None:
        if not (var_name is None or (isinstance(var_name, str) and var_name)):
            raise FormatError(f"`var_name` must be a variable's name or None, not {var_name!r:.80}.")
        if not (scope is None or isinstance(scope, str) or callable(scope)):
            raise FormatError(f"`scope` must be None, a string or a callable, not {scope!r:.80}.")
        self._source = _checked_source(filename)
        self._var_name = var_name
        self._scope = scope

    # Hosts look for these parameters by name, to decide whether to tell which shard they want. A decorator
    # would hide them.
    def __call__(
        self,
        shape: Any,
        dtype: Any = None,
        partition_info: Any = None,
        partition_shape: Any = None,
        partition_offset: Any = None,
    ) -> Any:
        return self._initial_value(shape, dtype, partition_info, partition_shape, partition_offset)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _initial_value(self, shape: Any, dtype: Any, *partition: Any) -> Any:
        name = self._stored_name()
        shard = requested_shard(shape, *partition)
        dtype = None if dtype is None else tf.as_dtype(dtype).base_dtype
        if _only_tensorflow_reads(self._source):
            return restore_op(self._source, name, shard, dtype or tf.float32)
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return _read_when_graph_runs(self._source, name, shard, dtype)
        with tf.init_scope(), _sources.open(self._source) as checkpoint:
            return to_tensor(read_shard(_find(checkpoint, name, shard, dtype), shard))

    def get_config(self) -> dict[str, Any]:
        if callable(self._scope):
            raise FormatError("A callable `scope` cannot be stored in a Keras config: pass a string.")
        return {"filename": _as_text(self._source), "var_name": self._var_name, "scope": self._scope}

    def _stored_name(self) -> str:
        is_explicit = isinstance(self._scope, str) and self._var_name is not None
        site = Site() if is_explicit else current_site()
        name = self._var_name or _revealed(site.name, "name")
        scope = self._scope if isinstance(self._scope, str) else _revealed(site.scope, "scope")
        if callable(self._scope):
            given, scope = scope, self._scope(scope)
            if not isinstance(scope, str):
                raise FormatError(f"`scope` returned {scope!r:.80} for {given!r}: expected a string.")
        return join(scope.strip("/"), name)


keras.saving.register_keras_serializable("weightsvc")(RestoreInitializer)


def _revealed(value: str | None, what: str) -> str:
    if value is None:
        raise FormatError(
            f"restore_initializer cannot tell the {what} of the variable being made: only "
            "tf.compat.v1.get_variable reveals it. Pass `var_name` and `scope` as strings "
            "(scope='' for none), or build the model and call weightsvc.restore."
        )
    return value


def _checked_source(filename: Any) -> Any:
    if isinstance(filename, os.PathLike):
        return Path(filename)
    if isinstance(filename, str):
        # Refuses a URL with a password or a query, before a config could record it.
        if is_url(filename):
            parse_ref(filename)
    elif not (isinstance(filename, Checkpoint) or (tf.is_tensor(filename) and filename.dtype == tf.string)):
        raise FormatError(
            f"`filename` must be a Checkpoint, a path, a ref or a string tensor, not {filename!r:.80}."
        )
    return filename


def _only_tensorflow_reads(source: Any) -> bool:
    if isinstance(source, str):
        return _ANY_URL.match(source) is not None and not is_url(source)
    return not isinstance(source, Checkpoint | Path)


def _as_text(source: Any) -> str:
    if isinstance(source, str | Path):
        return str(source)
    if isinstance(source, Checkpoint) and source.ref and not scope_of(source):
        # In another registry, the version's number would find other weights.
        return str(dataclasses.replace(parse_ref(source.ref), selector=f"@{source.digest}"))
    raise FormatError(
        f"{source!r:.200} cannot be stored in a Keras config: pass a path or a ref as `filename`."
    )


def _read_when_graph_runs(source: Checkpoint | str | Path, name: str, shard: Shard, dtype: Any) -> Any:
    # Variables made inside a function belong to the graph around it.
    with tf.init_scope():
        graph = tf.compat.v1.get_default_graph()
    checkpoint, prefix = open_for_graph(source, graph)
    stored = _find(checkpoint, name, shard, dtype)
    dtype = tf.as_dtype(entry_of(stored).dtype)
    if prefix is not None and restore_op_can_read(stored, shard):
        return restore_op(str(prefix), stored.key, shard, dtype)
    return callback_op(stored, shard, dtype)


def _find(checkpoint: Checkpoint, name: str, shard: Shard, dtype: Any) -> Variable:
    stored = checkpoint[name]
    entry = entry_of(stored)
    refusal = f"Cannot initialize a variable from {name!r} in {label_of(checkpoint)}"
    if entry.shape != shard.full_shape:
        raise MismatchError(
            f"{refusal}: the stored shape is {entry.shape}, but {shard.full_shape} was asked for. "
            "Change the variable's shape, or name another stored one with `scope` and `var_name`."
        )
    if dtype is not None and entry.dtype != dtype.name:
        raise MismatchError(
            f"{refusal}: the stored dtype is {entry.dtype}, but {dtype.name} was asked for. "
            f"Make the variable {entry.dtype}, or convert with weightsvc.restore(..., cast=True)."
        )
    return stored
