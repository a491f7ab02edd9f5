"""Running a Keras model on named arrays, for `weightsvc run`.

The arrays come from a file, so they are first arranged as the model takes its inputs. Inputs with row splits
are cut into batches of whole events, by event_batches.py. Any others are cut into batches of rows, by Keras.
"""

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
from weightsvc._frameworks.keras.event_batches import Events, JoinedRun, named_arrays

# What Keras calls an input that the user gave no name.
_AUTOMATIC_INPUT_NAME = re.compile(r"(keras_tensor|input_layer|input)(_\d+)?")


def predict(
    model: Any,
    arrays: dict[str, Array],
    batch_size: int | None,
    on_progress: Progress = lambda done, total: None,
) -> dict[str, Array]:
    """Return the model's outputs by name.

    Args:
        batch_size: It counts events if the inputs have row splits, and otherwise rows. None is one batch.
    """
    arrays = _without_ignored(model, arrays)
    # With TF32, a GPU would find other neighbours than a CPU.
    with backend_of(model).full_precision():
        if not batch_size:
            outputs = _run_at_once(model, arrays)
        else:
            events = Events(arrays)
            if events.splits:
                outputs = _run_by_events(model, events, batch_size, on_progress)
            else:
                outputs = _run_by_rows(model, arrays, batch_size, on_progress)
        named = named_arrays(model, outputs)
    for name, array in named.items():
        # An .npz file has no bfloat16.
        if array.dtype.name == "bfloat16":
            named[name] = array.astype(np.float32)
    return named


def _without_ignored(model: Any, arrays: dict[str, Array]) -> dict[str, Array]:
    """Leave out the arrays that one of HGCalML's models ignores, since they may be impossible to cut."""
    if not hasattr(model, "_accepted_inputs") or _are_unnamed(arrays):
        return arrays
    accepted = {name: array for name, array in arrays.items() if name in model._accepted_inputs}
    # If it accepts none, its error should list them all.
    return accepted or arrays


def _run_at_once(model: Any, arrays: dict[str, Array]) -> Any:
    inputs = _as_inputs_of(model, arrays)
    with _errors_explained(model, arrays):
        return model(backend_of(model).as_tensors(inputs), training=False)


def _run_by_events(model: Any, events: Events, batch_size: int, on_progress: Progress) -> Any:
    run = JoinedRun(model, lambda inputs: model(inputs, training=False))
    on_progress(0, events.count)
    for number, batch in enumerate(events.batches(batch_size), 1):
        inputs = _as_inputs_of(model, batch)
        with _errors_explained(model, batch):
            run.add(backend_of(model).as_tensors(inputs), [batch[name].reshape(-1) for name in events.splits])
        on_progress(min(number * batch_size, events.count), events.count)
    return run.joined()


def _run_by_rows(model: Any, arrays: dict[str, Array], batch_size: int, on_progress: Progress) -> Any:
    backend = backend_of(model)
    library = keras if isinstance(model, keras.Model) else sys.modules["tf_keras"]
    inputs = _as_inputs_of(model, arrays)
    with _errors_explained(model, arrays):
        inputs = backend.as_tensors(inputs)
        rows = len(backend.flatten(inputs)[0])
        progress = library.callbacks.LambdaCallback(
            on_predict_batch_end=lambda batch, logs: on_progress(min((batch + 1) * batch_size, rows), rows)
        )
        return model.predict(inputs, batch_size, verbose=0, callbacks=[progress])


@contextlib.contextmanager
def _errors_explained(model: Any, arrays: dict[str, Array]) -> Iterator[None]:
    """Turn the framework's error for unsuitable inputs into one of ours, which lists those inputs."""
    try:
        yield
    except backend_of(model).errors as error:
        shapes = ", ".join(f"{name} {array.dtype} {array.shape}" for name, array in arrays.items())
        raise MismatchError(f"{model.name!r} does not run on {shapes}: {error}") from error


def _as_inputs_of(model: Any, arrays: dict[str, Array]) -> Any:
    """Return the arrays in the structure in which the model takes its inputs."""
    values = list(arrays.values())
    if hasattr(model, "_accepted_inputs"):
        # HGCalML's models match names by themselves, and take a list too.
        return values if _are_unnamed(arrays) else arrays
    if not getattr(model, "inputs", None):
        # A subclassed model declares no inputs, but its build config shows whether it took a mapping.
        shapes = (model.get_build_config() or {}).get("input_shape")
        if isinstance(shapes, Mapping):
            return arrays
        return values[0] if len(values) == 1 else values

    structure = keras_private.nested_inputs_of(model)
    if isinstance(structure, Mapping):
        return keras.tree.pack_sequence_as(structure, _in_order_of(sorted(structure), arrays, model))
    values = _in_order_of([tensor.name for tensor in model.inputs], arrays, model)
    return values[0] if len(values) == 1 else keras.tree.pack_sequence_as(structure, values)


def _in_order_of(names: list[str], arrays: dict[str, Array], model: Any) -> list[Array]:
    """Return one array for each named input. They go by position only if one side's names mean nothing."""
    if set(arrays) == set(names):
        return [arrays[name] for name in names]
    are_automatic = all(map(_AUTOMATIC_INPUT_NAME.fullmatch, names)) and arrays.keys().isdisjoint(names)
    if len(arrays) == len(names) and (len(names) == 1 or are_automatic or _are_unnamed(arrays)):
        return list(arrays.values())
    raise MismatchError(
        f"{model.name!r} takes {abridge(names, 20)}, but the file holds {abridge(list(arrays), 20)}."
    )


def _are_unnamed(arrays: dict[str, Array]) -> bool:
    """Return whether all have the names that `np.savez` gives to positional arguments."""
    return all(name.startswith("arr_") for name in arrays)
