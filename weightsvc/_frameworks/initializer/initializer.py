"""`restore_initializer`: a variable that starts from a stored value.

Stored Keras files name this module and the class `RestoreInitializer`, so neither may move.
"""

import dataclasses
import os
import secrets
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
import wrapt

from weightsvc._base.errors import FormatError, WeightsvcError
from weightsvc._base.names import join
from weightsvc._base.secret import Secret
from weightsvc._checkpoint.checkpoint import Checkpoint, scope_of
from weightsvc._frameworks.capture import capture
from weightsvc._frameworks.initializer import checks, finding, reading
from weightsvc._frameworks.initializer.call_stack import CallStack, read_call_stack
from weightsvc._frameworks.initializer.finding import Finding, InitializerScope, Sought
from weightsvc._frameworks.initializer.layers_around import LayersAround
from weightsvc._frameworks.initializer.opened_sources import OpenedSource
from weightsvc._frameworks.initializer.reading import Shard
from weightsvc._frameworks.initializer.series import Request, Series, joining_series, note_taken
from weightsvc._frameworks.initializer.unread import FailedRead, UnreadTensor
from weightsvc._frameworks.initializer.vocabularies import check_lookups
from weightsvc._io.urls import as_secret, scheme_of
from weightsvc._registry.refs import is_ref_url, parse_ref
from weightsvc._restore.model import note_source
from weightsvc._restore.resize import Resize
from weightsvc._sources import Source

# Keras copies an initializer through its config. Where JSON cannot describe the initializer, the config holds
# a random handle, by which this process finds the original again.
_by_handle: "weakref.WeakValueDictionary[str, RestoreInitializer]" = weakref.WeakValueDictionary()


def restore_initializer(
    filename: "Source | tf.Tensor",
    var_name: str | None = None,
    scope: InitializerScope = None,
    *,
    resize: Resize | None = None,
    fill: Any = None,
) -> "RestoreInitializer":
    """Return an initializer that reads `scope + "/" + var_name`, or just `var_name` if the scope is "".

    Each shard of a partitioned variable reads only its own slice, however the variable was saved. All the
    initializers of one model read one version, even if its tag moves meanwhile.

    Args:
        filename: A Checkpoint, a path, a URL, a ref or a mapping of arrays. A TensorFlow checkpoint may
            also be given as a string tensor, or as any URL that TensorFlow's file systems read.
        var_name: The name within the scope. None: that of the variable being made.
        scope: None: the scope in which the variable is being made. A callable: it receives that scope and
            returns the one to read. A string: that scope.
        resize: For a variable of another shape: "overlap", which copies the leading box that both shapes
            share, or a Vocabulary.
        fill: Any initializer, or its name in Keras. It gives what `resize` finds no source for.
    """
    return RestoreInitializer(filename, var_name, scope, resize, fill)


class RestoreInitializer(keras.initializers.Initializer):  # type: ignore[misc]
    """What `restore_initializer` returns. It opens nothing until it is called for a variable."""

    def __init__(
        self,
        filename: Any,
        var_name: str | None = None,
        scope: InitializerScope = None,
        resize: Resize | None = None,
        fill: Any = None,
    ) -> None:
        if not (var_name is None or (isinstance(var_name, str) and var_name)):
            raise FormatError(f"`var_name` must be a variable's name or None, not {var_name!r:.80}.")
        if not (scope is None or isinstance(scope, str) or callable(scope)):
            raise FormatError(f"`scope` must be None, a string or a callable, not {scope!r:.80}.")
        source = _checked_source(filename)
        is_url = isinstance(source, str) and scheme_of(source) in ("http", "https")
        self._given_source: Any = as_secret(source) if is_url else source
        self._var_name = var_name
        self._scope = scope
        self._resize = resize
        self._fill = reading.checked_fill(resize, fill)
        if resize is not None and reading.only_tensorflow_reads(self._source):
            raise FormatError(
                "`resize` needs the stored shape, so it takes no tensor or URL that only TensorFlow reads."
            )
        self._handle: str | None = None

    @property
    def _source(self) -> Any:
        given = self._given_source
        return given.reveal() if isinstance(given, Secret) else given

    # TensorFlow says which shard it wants only to an initializer whose signature names these parameters. A
    # decorator would hide them, so the one that keeps AutoGraph out is on the next method.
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
        stack = read_call_stack()
        try:
            if dtype is not None:
                dtype = tf.as_dtype(dtype).base_dtype
            shard = reading.requested_shard(shape, *partition)
            if stack.in_loader:
                return self._value_while_loading(stack, shard, dtype)
            return self._stored_value(stack, shard, dtype)
        except BaseException:
            # Keras empties this list only on success, so every later model would fail on the same variable.
            stack.deferred_variables.clear()
            raise

    def _value_while_loading(self, stack: CallStack, shard: Shard, dtype: Any) -> Any:
        """Return a value for a saved model that is being loaded, which must work with the source gone.

        Nothing is read for a weight that the loader goes on to assign. Any other tensor may yet become such
        a weight, so a source that cannot be read is an error only once the tensor is used in another way.
        """
        placeholder_dtype = dtype or tf.float32
        if stack.is_making_loaded_weight:
            return tf.zeros(shard.box.shape, placeholder_dtype)
        try:
            return self._stored_value(stack, shard, dtype)
        except WeightsvcError as error:
            return UnreadTensor(shard.box.shape, placeholder_dtype, [FailedRead(error, stack.owner)])

    def _stored_value(self, stack: CallStack, shard: Shard, dtype: Any) -> Any:
        if self._source is None:
            raise FormatError(
                "This restore_initializer comes from a config, which could not record its source, its "
                "callable scope or `resize`. Load the model with its weights, or build it from its code."
            )
        candidates = finding.candidate_names(self._var_name, self._scope, stack)
        if self._resize is None and reading.is_left_to_tensorflow(self._source):
            return reading.restore_op(self._source, candidates.names[-1], shard, dtype or tf.float32)

        variable, around = stack.new_variable(), LayersAround(stack)
        leaf = variable.name or candidates.names[0].rpartition("/")[2]
        sought = Sought(candidates, leaf, shard.full_shape, around, has_own_scope=self._scope is None)
        request = Request(
            join(variable.scope, leaf),
            shard.box.offset,
            candidates.names[0],
            lambda opened: self._fitting_name(opened, sought),
        )
        with joining_series(self._source, stack, request) as series:
            opened = series.opened
            found = finding.find(opened, sought)
            checks.refuse_piece(found, variable, sought)
            self._check(found, series, sought, dtype)
            if self._resize is None:
                value = reading.value(found.value.expression, opened, shard)
            else:
                value = reading.resized_value(found.value.expression, opened, shard, self._resize, self._fill)
        note_taken(series, request, found.stored.name)
        _note_as_parent(opened.checkpoint, stack)
        return value

    def _fitting_name(self, opened: OpenedSource, sought: Sought) -> str | None:
        """Return the name of the stored variable, or None if this version has none with a shape that fits."""
        try:
            found = finding.find(opened, sought)
        except WeightsvcError:
            return None
        is_fitting = found.value.expression.shape == sought.shape or self._resize is not None
        return found.stored.name if is_fitting else None

    def _check(self, found: Finding, series: Series, sought: Sought, dtype: Any) -> None:
        """Raise unless what was found is right for the variable. An argument that names it ends a doubt."""
        opened = series.opened
        if not isinstance(self._scope, str):
            checks.refuse_unnamed_layer(found, opened)
            checks.refuse_shifted_numbers(found, series, sought.around)
        checks.check_fit(found, opened, sought.shape, dtype, self._resize)
        if self._var_name is None:
            checks.refuse_part_of_weight(found.stored, opened)
        if self._resize is None and not isinstance(self._scope, str):
            checks.refuse_maybe_mirrored(found.stored, opened, sought.around)
            check_lookups(found.stored, opened, sought)

    def get_config(self) -> dict[str, Any]:
        filename = _filename_for_config(self._source)
        if filename is not None and not callable(self._scope) and self._resize is None:
            return {"filename": filename, "var_name": self._var_name, "scope": self._scope}
        if self._handle is None:
            self._handle = secrets.token_hex(8)
        _by_handle.setdefault(self._handle, self)
        return {"handle": self._handle}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RestoreInitializer":
        if "handle" not in config:
            return cls(**config)
        handle = str(config["handle"])
        original = _by_handle.get(handle)
        if original is not None:
            return original
        # The original is gone, or is in another process. That is no error yet: a loader needs no source.
        without_source = cls("")
        without_source._given_source = None
        without_source._handle = handle
        return without_source


def _checked_source(filename: Any) -> Any:
    """Return the `filename` argument as a string, a Path, a Checkpoint or a string tensor."""
    if isinstance(filename, str):
        if "://" in filename and is_ref_url(filename):
            # This refuses a ref with a password, before a config could record it.
            parse_ref(filename)
        return filename
    if isinstance(filename, Checkpoint):
        return filename
    if isinstance(filename, os.PathLike):
        return Path(filename)
    if isinstance(filename, Mapping):
        return capture(filename)
    if tf.is_tensor(filename) and filename.dtype == tf.string:
        return filename
    raise FormatError(
        f"`filename` must be a Checkpoint, a path, a ref or a string tensor, not {filename!r:.80}."
    )


def _note_as_parent(checkpoint: Checkpoint, stack: CallStack) -> None:
    """Note the source on the variable, or else on its layer, so that `save` names it as a parent."""
    if stack.keras_variable is not None:
        note_source(stack.keras_variable, checkpoint, replaces=False)
    elif stack.owner is not None:
        note_source(stack.owner, checkpoint, replaces=False)


def _filename_for_config(source: Any) -> str | None:
    """Return text by which another process can open the source, or None if there is none without secrets."""
    if isinstance(source, str | Path):
        return None if _may_hold_a_secret(str(source)) else str(source)
    if isinstance(source, Checkpoint) and source.ref and not scope_of(source):
        # The digest stands in for the version's number, which would find other weights in another registry.
        return str(dataclasses.replace(parse_ref(source.ref), selector=f"@{source.digest}"))
    return None


def _may_hold_a_secret(source: str) -> bool:
    """Return whether the source is a URL with a query or with a user's name, as a signed URL is."""
    scheme = scheme_of(source)
    if not scheme or is_ref_url(source):
        return False
    location = source.partition("://")[2]
    if "?" in location:
        return True
    if scheme == "hf":
        # On the Hub, an @ after the repository's owner only starts a revision.
        location = location.partition("/")[0]
    return "@" in location


def _register(library: Any) -> None:
    """Make the class known to Keras 3 or to tf-keras, so that its loader can rebuild the initializer."""
    # tf-keras warns about an initializer that does not derive from its own class.
    if not issubclass(RestoreInitializer, library.initializers.Initializer):
        RestoreInitializer.__bases__ += (library.initializers.Initializer,)
    library.saving.register_keras_serializable("weightsvc")(RestoreInitializer)
    # tf-keras looks up an initializer of an .h5 file by its bare class name.
    library.saving.get_custom_objects().setdefault(RestoreInitializer.__name__, RestoreInitializer)


_register(keras)
# The hook runs at once if tf-keras is imported already, and otherwise when the program imports it.
wrapt.register_post_import_hook(_register, "tf_keras")
