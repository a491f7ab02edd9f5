"""Writing HDF5 in the layout that a checkpoint came in, so that Keras loads it again.

The datasets get their original keys back. The groups and attributes around them are made from the layout that
reading kept as a hidden variable. A checkpoint that did not come from Keras gets plain datasets.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import IO, Any

import h5py
import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.names import KERAS_LAYOUT, KERAS_SCOPE, join, scopes_of
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    hidden_variables,
    label_of,
    nbytes_of,
    origin_of,
)
from weightsvc._checkpoint.dtypes import STRING
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.format import is_added_dtype, is_from, strings_of, variables_to_write
from weightsvc._formats.keras import keras2, keras3
from weightsvc._formats.keras.attributes import ATTRIBUTE_BYTES, has_large_attribute, write_attributes
from weightsvc._formats.keras.reading import PLAIN_ORIGIN
from weightsvc._io.local import Output


def cannot_be_datasets(checkpoint: Checkpoint) -> Losses:
    """Return the variables that an HDF5 file has no way to store."""
    is_from_keras = is_from(checkpoint, keras2.ORIGIN) or is_from(checkpoint, keras3.ORIGIN)
    origin = origin_of(checkpoint) if is_from_keras else None
    variables = variables_to_write(checkpoint, origin or PLAIN_ORIGIN)
    groups = scopes_of(variables)
    losses = {}
    for key, variable in variables.items():
        if key in groups:
            losses[variable] = "it is also a scope, and a dataset of HDF5 cannot hold others"
        elif any(b"\0" in string for string in strings_of(variable)):
            losses[variable] = "the strings of HDF5 cannot hold a zero byte"
    return losses


def write_hdf5(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    if output.name.lower().endswith(".weights.h5"):
        require_keras3(checkpoint, output)
    with output.files(output.name) as [file]:
        if is_from(checkpoint, keras2.ORIGIN):
            _write_keras2(checkpoint, file, on_progress)
        elif is_from(checkpoint, keras3.ORIGIN):
            write_keras3(checkpoint, file, on_progress)
        else:
            with _new_hdf5(file, checkpoint, variables_to_write(checkpoint, PLAIN_ORIGIN), on_progress):
                pass


def layout_of(checkpoint: Checkpoint) -> Any:
    """Return what keras2.py or keras3.py recorded about the file that a checkpoint came from."""
    return json.loads(checkpoint[KERAS_LAYOUT][...].item())


@contextlib.contextmanager
def _new_hdf5(
    file: IO[bytes], checkpoint: Checkpoint, datasets: Mapping[str, Variable], on_progress: Progress | None
) -> Iterator[h5py.File]:
    """Write the datasets and the checkpoint's attributes, and yield the file for a layout to add to."""
    versions = ("v108", "latest") if has_large_attribute(checkpoint) else None
    # It writes through Python's file object and not to a path, so that a full disk is an ordinary OSError.
    with h5py.File(file, "w", libver=versions) as root:
        _write_datasets(root, datasets, on_progress)
        write_attributes(root, checkpoint, datasets)
        yield root


def _write_datasets(root: h5py.File, variables: Mapping[str, Variable], on_progress: Progress | None) -> None:
    stream = Stream([(variable, select_all(variable.shape)) for variable in variables.values()], on_progress)
    for key, variable in variables.items():
        dataset = _create_dataset(root, key, variable)
        is_opaque = is_added_dtype(variable.dtype)
        for selection, array in stream.take():
            index = tuple(slice(positions[0], positions[-1] + 1) for positions in selection)
            dataset[index] = array.view(dataset.dtype) if is_opaque else array


def _create_dataset(root: h5py.File, key: str, variable: Variable) -> h5py.Dataset:
    if dtype_of(variable) == STRING:
        return root.create_dataset(key, variable.shape, h5py.string_dtype())
    if not is_added_dtype(variable.dtype):
        return root.create_dataset(key, variable.shape, variable.dtype)
    # This is how Keras writes bfloat16: as opaque bytes, with the dtype's name in an attribute.
    dataset = root.create_dataset(key, variable.shape, f"V{variable.dtype.itemsize}")
    dataset.attrs["dtype"] = dtype_of(variable)
    return dataset


# Keras 3.


def require_keras3(checkpoint: Checkpoint, output: Output) -> None:
    """Raise unless the checkpoint has the keys by which Keras 3 finds weights."""
    if not is_from(checkpoint, keras3.ORIGIN):
        raise FormatError(
            f"Keras could not load {output}: it finds weights by their place in the model, which "
            f"{label_of(checkpoint)} does not record. Export a plain .h5, or use weightsvc.restore and then "
            "the model's own save."
        )


def write_keras3(checkpoint: Checkpoint, file: IO[bytes], on_progress: Progress | None) -> None:
    with _new_hdf5(file, checkpoint, keras3_variables(checkpoint), on_progress) as root:
        for path, name in layout_of(checkpoint)["layers"].items():
            group = root.require_group(join(path, keras3.VARS))
            if name is not None:
                group.attrs["name"] = name


def write_keras_shards(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    """Write a .weights.json, and beside it one shard that holds all the weights."""
    require_keras3(checkpoint, output)
    shard_name = output.name[: -len(".weights.json")] + "_00000.weights.h5"
    variables = keras3_variables(checkpoint)
    index = {
        "metadata": {"total_size": sum(nbytes_of(variable) for variable in variables.values())},
        "weight_map": {f"/{key.rpartition('/')[0]}": [shard_name] for key in variables},
    }
    with output.files(shard_name, output.name) as [shard_file, index_file]:
        write_keras3(checkpoint, shard_file, on_progress)
        index_file.write(json.dumps(index, indent=1).encode())


def keras3_variables(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return all that belongs in a file of Keras 3 by its key, which includes the optimizer's state."""
    variables = variables_to_write(checkpoint, keras3.ORIGIN)
    # `save` hides an optimizer's state, but gives it the key that Keras would. Bookkeeping has no such key.
    for variable in hidden_variables(checkpoint):
        if variable.key != variable.name:
            variables[variable.key] = variable
    return variables


# Keras 2.


def _write_keras2(checkpoint: Checkpoint, file: IO[bytes], on_progress: Progress | None) -> None:
    with _new_hdf5(file, checkpoint, variables_to_write(checkpoint, keras2.ORIGIN), on_progress) as root:
        layout = layout_of(checkpoint)
        weights_root = root.require_group("/" + layout["root"])
        _write_names(weights_root, "layer_names", layout["layer_names"])
        for path, names in layout["weight_names"].items():
            _write_names(root.require_group("/" + path), "weight_names", names)
        provenance = {name: layout[name] for name in keras2.PROVENANCE if name in layout}
        for group in (root, weights_root):
            group.attrs.update(provenance)
        for name in keras2.CONFIGS:
            if config := checkpoint.get(join(KERAS_SCOPE, name)):
                root.attrs.create(name, config[...].item(), dtype=h5py.string_dtype())


def _write_names(group: h5py.Group, attribute: str, names: list[str]) -> None:
    """Write a list of names. Keras 2 spreads a long one over several attributes."""
    encoded = np.array([name.encode() for name in names], bytes)
    if encoded.nbytes <= ATTRIBUTE_BYTES:
        group.attrs[attribute] = encoded
        return
    step = max(ATTRIBUTE_BYTES // encoded.itemsize, 1)
    for number, start in enumerate(range(0, len(encoded), step)):
        group.attrs[f"{attribute}{number}"] = encoded[start : start + step]
