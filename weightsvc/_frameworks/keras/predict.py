"""Running a Keras model on named arrays, for `weightsvc run`."""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.streaming import Progress
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of
from weightsvc._frameworks.keras.event_batches import Events
from weightsvc._frameworks.keras.joining import JoinedRun, named_arrays

_MADE_UP = re.compile(r"(keras_tensor|input_layer|input)(_\d+)?")


def predict(
    model: Any,
    arrays: dict[str, Array],
    batch_size: int | None,
    on_progress: Progress = lambda done, total: None,
) -> dict[str, Array]:
    """A batch counts events if the inputs have row splits, and otherwise rows."""
    if hasattr(model, "_accepted_inputs") and not _are_unnamed(arrays):
        # What the model would ignore must not stand in the way of cutting batches.
        arrays = {name: array for name, array in arrays.items() if name in model._accepted_inputs} or arrays
    # As in `verify`: with TF32, a GPU would find other neighbours than a CPU.
    with backend_of(model).full_precision():
        events = Events(arrays) if batch_size else None
        if batch_size and events and events.splits:
            outputs = _run_by_events(model, events, batch_size, on_progress)
        else:
            outputs = _run(model, arrays, batch_size, on_progress)
        values = named_arrays(model, outputs)
    # An .npz has no bfloat16.
    return {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in values.items()}


def _run_by_events(model: Any, events: Events, batch_size: int, on_progress: Progress) -> Any:
    run, backend = JoinedRun(model, lambda inputs: model(inputs, training=False)), backend_of(model)
    on_progress(0, events.count)
    for number, batch in enumerate(events.batches(batch_size), 1):
        inputs = _arranged(model, batch)
        with _errors_explained(model, batch):
            run.add(backend.as_inputs(inputs), [batch[name].reshape(-1) for name in events.splits])
        on_progress(min(number * batch_size, events.count), events.count)
    return run.joined()


def _run(model: Any, arrays: dict[str, Array], batch_size: int | None, on_progress: Progress) -> Any:
    inputs, backend = _arranged(model, arrays), backend_of(model)
    with _errors_explained(model, arrays):
        inputs = backend.as_inputs(inputs)
        if not batch_size:
            return model(inputs, training=False)
        rows = len(backend.flatten(inputs)[0])
        library = keras if isinstance(model, keras.Model) else sys.modules["tf_keras"]
        callback = library.callbacks.LambdaCallback(
            on_predict_batch_end=lambda batch, logs: on_progress(min((batch + 1) * batch_size, rows), rows)
        )
        return model.predict(inputs, batch_size, verbose=0, callbacks=[callback])


@contextlib.contextmanager
def _errors_explained(model: Any, arrays: dict[str, Array]) -> Iterator[None]:
    try:
        yield
    except backend_of(model).errors as error:
        shapes = ", ".join(f"{name} {array.dtype} {array.shape}" for name, array in arrays.items())
        raise MismatchError(f"{model.name!r} does not run on {shapes}: {error}") from error


def _are_unnamed(arrays: dict[str, Array]) -> bool:
    return all(name.startswith("arr_") for name in arrays)


def _arranged(model: Any, arrays: dict[str, Array]) -> Any:
    values = list(arrays.values())
    if hasattr(model, "_accepted_inputs"):
        return values if _are_unnamed(arrays) else arrays
    if not getattr(model, "inputs", None):
        # A subclassed model declares nothing, but its build config shows whether it took a mapping.
        shapes = (model.get_build_config() or {}).get("input_shape")
        return arrays if isinstance(shapes, Mapping) else values[0] if len(values) == 1 else values
    structure = keras_private.nested_inputs_of(model)
    names = sorted(structure) if isinstance(structure, Mapping) else [tensor.name for tensor in model.inputs]
    # Names that Keras made up mean nothing to the user, and neither do NumPy's.
    is_positional = (all(map(_MADE_UP.fullmatch, names)) and arrays.keys().isdisjoint(names)) or _are_unnamed(
        arrays
    )
    if set(arrays) == set(names):
        values = [arrays[name] for name in names]
    elif len(arrays) != len(names) or not (is_positional or len(names) == 1):
        raise MismatchError(
            f"{model.name!r} takes {abridge(names, 20)}, but the file holds {abridge(list(arrays), 20)}."
        )
    return (
        values[0]
        if len(values) == 1 and not isinstance(structure, Mapping)
        else keras.tree.pack_sequence_as(structure, values)
    )
