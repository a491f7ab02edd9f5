"""Writing HDF5 in the dialect that a checkpoint came in, so that Keras loads it again."""

import json
from collections.abc import Callable, Mapping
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
)
from weightsvc._checkpoint.dtypes import STRING
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.exporting import cannot_hold, is_from, keyed
from weightsvc._formats.keras import keras2, keras3
from weightsvc._formats.keras.dialects import PLAIN_ORIGIN
from weightsvc._io.local import Output

# Writing variables as HDF5 datasets.


def write_datasets(
    file: IO[bytes],
    variables: Mapping[str, Variable],
    on_progress: Progress | None,
    annotate: Callable[[h5py.File], None],
) -> None:
    groups = scopes_of(variables)
    for key, variable in variables.items():
        if key in groups:
            raise cannot_hold("HDF5", variable, "it is also a scope, and a dataset cannot hold others")
    stream = Stream([(variable, select_all(variable.shape)) for variable in variables.values()], on_progress)
    # Through Python's file object, so that a full disk is an ordinary OSError.
    with h5py.File(file, "w") as root:
        for key, variable in variables.items():
            dtype = dtype_of(variable)
            # As Keras writes bfloat16: opaque bytes, with the dtype's name in an attribute.
            is_opaque = variable.dtype.isbuiltin == 2
            element = f"V{variable.dtype.itemsize}" if is_opaque else variable.dtype
            dataset = root.create_dataset(
                key, variable.shape, h5py.string_dtype() if dtype == STRING else element
            )
            if is_opaque:
                dataset.attrs["dtype"] = dtype
            for selection, array in stream.take():
                if dtype == STRING and any(b"\0" in string for string in array.flat):
                    raise cannot_hold("HDF5", variable, "its strings cannot hold a zero byte")
                box = tuple(slice(axis[0], axis[-1] + 1) for axis in selection)
                dataset[box] = array.view(element) if is_opaque else array
        annotate(root)


# HDF5 allows an attribute 64 KiB, so Keras spreads long lists of names over several.
_ATTRIBUTE_BYTES = 60_000


def write_hdf5(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    if output.name.lower().endswith(".weights.h5"):
        require_keras3(checkpoint, output)
    with output.files(output.name) as [file]:
        if is_from(checkpoint, keras2.ORIGIN):
            variables = keyed(checkpoint, keras2.ORIGIN)
            write_datasets(file, variables, on_progress, lambda root: _annotate_keras2(root, checkpoint))
        elif is_from(checkpoint, keras3.ORIGIN):
            write_keras3(checkpoint, file, on_progress)
        else:
            write_datasets(file, keyed(checkpoint, PLAIN_ORIGIN), on_progress, lambda root: None)


def write_keras_shards(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    require_keras3(checkpoint, output)
    shard = output.name[: -len(".weights.json")] + "_00000.weights.h5"
    variables = keras3_variables(checkpoint)
    index = {
        "metadata": {"total_size": sum(nbytes_of(variable) for variable in variables.values())},
        "weight_map": {f"/{key.rpartition('/')[0]}": [shard] for key in variables},
    }
    with output.files(shard, output.name) as [shard_file, index_file]:
        write_keras3(checkpoint, shard_file, on_progress)
        index_file.write(json.dumps(index, indent=1).encode())


def require_keras3(checkpoint: Checkpoint, output: Output) -> None:
    if not is_from(checkpoint, keras3.ORIGIN):
        raise FormatError(
            f"Keras could not load {output}: it finds weights by their place in the model, which "
            f"{label_of(checkpoint)} "
            "does not record. Export a plain .h5, or use weightsvc.restore and then the model's own save."
        )


def write_keras3(checkpoint: Checkpoint, file: IO[bytes], on_progress: Progress | None) -> None:
    def annotate(root: h5py.File) -> None:
        for layer, name in layout_of(checkpoint)["layers"].items():
            group = root.require_group(join(layer, keras3.VARS))
            if name is not None:
                group.attrs["name"] = name

    write_datasets(file, keras3_variables(checkpoint), on_progress, annotate)


def keras3_variables(checkpoint: Checkpoint) -> dict[str, Variable]:
    # `save` keeps an optimizer's state out of the listing, but gives it the key that Keras would.
    state = {
        variable.key: variable for variable in hidden_variables(checkpoint) if variable.key != variable.name
    }
    return keyed(checkpoint, keras3.ORIGIN) | state


def layout_of(checkpoint: Checkpoint) -> Any:
    return json.loads(checkpoint[KERAS_LAYOUT][...].item())


def _annotate_keras2(root: h5py.File, checkpoint: Checkpoint) -> None:
    layout = layout_of(checkpoint)
    weights_root = root.require_group("/" + layout["root"])
    _write_names(weights_root, "layer_names", layout["layer_names"])
    for group, names in layout["weight_names"].items():
        _write_names(root.require_group("/" + group), "weight_names", names)
    for group in (root, weights_root):
        group.attrs.update({name: layout[name] for name in keras2.PROVENANCE if name in layout})
    for name in keras2.CONFIGS:
        if config := checkpoint.get(join(KERAS_SCOPE, name)):
            root.attrs.create(name, config[...].item(), dtype=h5py.string_dtype())


def _write_names(group: h5py.Group, attribute: str, names: list[str]) -> None:
    encoded = np.array([name.encode() for name in names], bytes)
    if encoded.nbytes <= _ATTRIBUTE_BYTES:
        group.attrs[attribute] = encoded
        return
    step = max(_ATTRIBUTE_BYTES // encoded.itemsize, 1)
    for number, start in enumerate(range(0, len(encoded), step)):
        group.attrs[f"{attribute}{number}"] = encoded[start : start + step]
