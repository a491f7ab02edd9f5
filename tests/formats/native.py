"""Each format's own writer and reader."""

import json

import h5py
import numpy as np
import safetensors
import tensorflow as tf

from tests.strategies import slices_of
from weightsvc._checkpoint.dtypes import DTYPES

PLAIN = [name for name, dtype in DTYPES.items() if dtype.isbuiltin == 1 and dtype.kind in "biufc"]
SLICEABLE = ["float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool", "complex64"]


def write_tensorflow(path, values, parts=None, v1=False):
    names, specs, tensors = [], [], []
    for name, value in values.items():
        for box in (parts or {}).get(name) or [None]:
            extents = ":".join(f"{start},{size}" for start, size in zip(*box, strict=True)) if box else ""
            names.append(name)
            specs.append(" ".join([*map(str, value.shape), extents]) if extents else "")
            tensors.append(tf.constant(value[slices_of(box)] if box else value))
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
    from safetensors.numpy import save_file

    save_file(values, path)
    return path


def write_safetensors_shards(directory, values):
    directory.mkdir(exist_ok=True)
    weight_map = {name: f"shard-{number}.safetensors" for number, name in enumerate(values)}
    for name, shard in weight_map.items():
        write_safetensors(directory / shard, {name: values[name]})
    (index := directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return index


def read(path):
    """Return each key's shape and bytes, or its list of strings."""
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
            file.visit((keys := []).append)
            return {key: summary(file[key][...]) for key in keys if isinstance(file[key], h5py.Dataset)}
    reader = tf.train.load_checkpoint(str(path))
    dtypes = reader.get_variable_to_dtype_map()
    return {
        key: summary(
            tf.raw_ops.RestoreV2(prefix=str(path), tensor_names=[key], shape_and_slices=[""], dtypes=[dtype])[
                0
            ]
        )
        for key, dtype in dtypes.items()
    }


def summary(array):
    if tf.is_tensor(array):
        array = np.asarray(array.numpy(), object if array.dtype == tf.string else None)
    return array.shape, array.tolist() if array.dtype.kind in "OS" else array.tobytes()
