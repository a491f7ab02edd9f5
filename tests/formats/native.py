"""The formats that weightsvc also writes, written and read by their own libraries."""

import functools
import json

import h5py
import numpy as np
import safetensors
import tensorflow as tf
from safetensors.numpy import save_file

from tests.strategies import slices_of
from weightsvc._checkpoint.dtypes import DTYPES

PLAIN = [name for name, dtype in DTYPES.items() if dtype.isbuiltin == 1 and dtype.kind in "biufc"]
SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
SLICEABLE = ["float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool", "complex64"]


def write_tensorflow(path, values, parts=None, v1=False):
    """Write a checkpoint. `parts` gives some of the names a list of boxes, to save as slices."""
    names, specs, tensors = [], [], []
    for name, value in values.items():
        boxes = (parts or {}).get(name)
        if not boxes:
            names.append(name)
            specs.append("")
            tensors.append(tf.constant(value))
            continue
        for box in boxes:
            extents = ":".join(f"{start},{size}" for start, size in zip(*box, strict=True))
            names.append(name)
            specs.append(" ".join([*map(str, value.shape), extents]))
            tensors.append(tf.constant(value[slices_of(box)]))
    if v1:
        tf.raw_ops.SaveSlices(filename=str(path), tensor_names=names, shapes_and_slices=specs, data=tensors)
    else:
        tf.raw_ops.SaveV2(prefix=str(path), tensor_names=names, shape_and_slices=specs, tensors=tensors)
    return path


def write_hdf5(path, values, **options):
    with h5py.File(path, "w") as file:
        for name, value in values.items():
            file.create_dataset(name, data=value, **(options if value.ndim and value.size else {}))
    return path


def write_npz(path, values, save=np.savez):
    with path.open("wb") as file:
        save(file, **values)
    return path


def write_safetensors(path, values):
    save_file(values, path)
    return path


def write_safetensors_shards(directory, values):
    directory.mkdir(exist_ok=True)
    weight_map = {name: f"shard-{number}.safetensors" for number, name in enumerate(values)}
    for name, shard in weight_map.items():
        write_safetensors(directory / shard, {name: values[name]})
    index = directory / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    return index


def write_big_endian_fortran_npz(path, values):
    swapped = {name: value.astype(value.dtype.newbyteorder(">"), order="F") for name, value in values.items()}
    return write_npz(path, swapped)


# Each kind of file has a function that writes it, and the dtypes that it holds.
WRITERS = {
    "tensorflow": (write_tensorflow, [*PLAIN, *SMALL_FLOATS, "string"]),
    "tensorflow v1": (
        functools.partial(write_tensorflow, v1=True),
        [*SLICEABLE, "float16", "string"],
    ),
    "hdf5": (write_hdf5, PLAIN),
    "hdf5, compressed": (
        functools.partial(write_hdf5, compression="gzip", fletcher32=True),
        PLAIN,
    ),
    "npz": (write_npz, [*PLAIN, "bfloat16"]),
    "npz, compressed": (functools.partial(write_npz, save=np.savez_compressed), PLAIN),
    "npz, swapped and in Fortran order": (write_big_endian_fortran_npz, PLAIN),
    "safetensors": (write_safetensors, [*set(PLAIN) - {"complex128"}, *SMALL_FLOATS]),
    "safetensors, sharded": (write_safetensors_shards, ["float32", "uint8"]),
}


def read(path):
    """Return the `summary` of each tensor in a file, by its key."""
    if path.suffix == ".safetensors":
        return {
            key: (tuple(t["shape"]), bytes(t["data"]))
            for key, t in safetensors.deserialize(path.read_bytes())
        }
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return {key: summary(arrays[key]) for key in arrays}
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            keys = []
            file.visit(keys.append)
            return {key: summary(file[key][...]) for key in keys if isinstance(file[key], h5py.Dataset)}
    summaries = {}
    for key, dtype in tf.train.load_checkpoint(str(path)).get_variable_to_dtype_map().items():
        [tensor] = tf.raw_ops.RestoreV2(
            prefix=str(path), tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
        )
        summaries[key] = summary(tensor)
    return summaries


def summary(array):
    """Return an array's shape and bytes, or its list of strings, in a form that `==` can compare."""
    if tf.is_tensor(array):
        array = np.asarray(array.numpy(), object if array.dtype == tf.string else None)
    return array.shape, array.tolist() if array.dtype.kind in "OS" else array.tobytes()
