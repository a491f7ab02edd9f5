"""Files of the formats that weightsvc only reads.

Each writer takes a directory and arrays, and returns the path to open. test_real_writers.py checks the
formats that are imitated here against their own libraries.
"""

import io
import json
import struct
import tarfile

import flatbuffers
import msgspec
import numpy as np
import onnx
import tensorflow as tf
import tensorstore
from tensorflow.lite.python import schema_py_generated as lite

from tests.formats import torch_files
from tests.formats.torch_files import Call


def written(path, data):
    path.write_bytes(data)
    return path


def onnx_model(initializers, nodes=()):
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [], [], initializers))


def write_onnx(directory, values, **options):
    model = onnx_model([onnx.numpy_helper.from_array(value, key) for key, value in values.items()])
    onnx.save(model, directory / "sample.onnx", **options)
    return directory / "sample.onnx"


def write_external_onnx(directory, values):
    return write_onnx(directory, values, save_as_external_data=True, size_threshold=0, location="sample.data")


def write_frozen(directory, values):
    with tf.Graph().as_default() as graph:
        for key, value in values.items():
            tf.constant(value, name=key)
    return written(directory / "sample.pb", graph.as_graph_def().SerializeToString())


def write_tflite(directory, values, scaled=(), tables_end=0, padding=b""):
    """Write a model in which the `scaled` keys are quantised. With `tables_end`, the values start there."""
    tensors, buffers, after = [], [lite.BufferT()], b""
    for key, value in values.items():
        tensor, buffer = lite.TensorT(), lite.BufferT()
        tensors.append(tensor)
        tensor.name, tensor.shape, tensor.buffer = key, list(value.shape), len(buffers)
        tensor.type = getattr(lite.TensorType, value.dtype.name.upper())
        if key in scaled:
            tensor.quantization = lite.QuantizationParametersT()
            tensor.quantization.scale = [0.5] * value.shape[-1]
            tensor.quantization.quantizedDimension = value.ndim - 1
        buffers.append(buffer)
        if tables_end:
            buffer.offset, buffer.size = tables_end + len(after), value.nbytes
            after += value.tobytes()
        else:
            buffer.data = np.frombuffer(value.tobytes() + padding, np.uint8)
    model, subgraph, builder = lite.ModelT(), lite.SubGraphT(), flatbuffers.Builder()
    model.buffers, model.subgraphs, subgraph.tensors = buffers, [subgraph], tensors
    builder.Finish(model.Pack(builder), b"TFL3")
    return written(directory / "sample.tflite", builder.Output().ljust(tables_end, b"\0") + after)


def write_gguf(directory, values, kinds=None, list_key="tokens"):
    """Write a file with two settings. `kinds` gives a key another type number and shape."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    head = struct.pack("<4sIQQ", b"GGUF", 3, len(values), 2) + text("name") + struct.pack("<I", 8) + text("x")
    head += text(list_key) + struct.pack("<IIQ", 9, 8, 2) + text("a") + text("bc")
    data = b""
    for key, value in values.items():
        kind, shape = (kinds or {}).get(key) or ({"float32": 0, "int8": 24}[value.dtype.name], value.shape)
        head += text(key) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data))
        data += value.tobytes() + bytes(-value.nbytes % 32)
    return written(directory / "sample.gguf", head + bytes(-len(head) % 32) + data)


def write_flax(directory, values):
    def leaf(value):
        if not isinstance(value, np.ndarray):
            return value
        return msgspec.msgpack.Ext(
            1, msgspec.msgpack.encode((value.shape, value.dtype.name, value.tobytes()))
        )

    tree = {"note": None, **{key: leaf(value) for key, value in values.items()}}
    return written(directory / "sample.msgpack", msgspec.msgpack.encode(tree))


def write_tfjs(directory, values, fields=None, signature=0):
    """Write a model whose first shard ends within a tensor. `fields` are laid over a key's description."""
    data = b"".join(value.tobytes() for value in values.values())
    shards = {"sample1.bin": data[:5], "sample2.bin": data[5:]}
    for name, shard in shards.items():
        written(directory / name, shard)
    weights = [
        {"name": key, "shape": value.shape, "dtype": value.dtype.name, **(fields or {}).get(key, {})}
        for key, value in values.items()
    ]
    model = {
        "signature": {"inputs": {f"input_{number}": {"dtype": "DT_FLOAT"} for number in range(signature)}},
        "modelTopology": {"max": np.inf},
        "weightsManifest": [{"paths": list(shards), "weights": weights}],
    }
    return written(directory / "sample.json", json.dumps(model).encode())


def write_distributed(directory, values, objects=None, paths=None):
    """Write a checkpoint with a chunk for each row. `objects` are further values that are no tensors.

    `paths` has the steps that were joined to give each key.
    """

    def instance(kind, **fields):
        return Call(f"torch.distributed.checkpoint.metadata.{kind}", (), fields)

    class Key(Call):
        __hash__ = object.__hash__

    data, described, places = b"", {}, {}
    for key, value in values.items():
        chunks, properties = [], Call("a.TensorProperties", (), (Call("torch.float32"),))
        for row in range(len(value)):
            offset, chunk = (row, *[0] * (value.ndim - 1)), value[row : row + 1]
            saved = torch_files.archive(torch_files.tensor(chunk))
            chunks.append(instance("ChunkStorageMetadata", offsets=offset, sizes=chunk.shape))
            place = instance("Info", relative_path="sample.distcp", offset=len(data), length=len(saved))
            places[Key(*instance("MetadataIndex", fqn=key, offset=offset))] = place
            data += saved
        described[key] = instance(
            "TensorStorageMetadata", properties=properties, size=value.shape, chunks=chunks
        )
    for key, value in (objects or {}).items():
        described[key], saved = instance("BytesStorageMetadata"), torch_files.archive(value)
        place = instance("Info", relative_path="sample.distcp", offset=len(data), length=len(saved))
        places[Key(*instance("MetadataIndex", fqn=key))] = place
        data += saved
    root = instance("Metadata", state_dict_metadata=described, storage_data=places, planner_data=paths)
    written(directory / ".metadata", torch_files.pickled(root)[0])
    return written(directory / "sample.distcp", data)


def write_orbax(directory, values, *, is_ocdbt=True):
    """Write a tree with a shard for each row."""
    tree, root = {}, directory / "sample"
    for key, value in values.items():
        shard = [1, *value.shape[1:]]
        store = {"driver": "ocdbt", "base": f"file://{root}", "path": key.replace("/", ".")}
        if not is_ocdbt:
            store = {"driver": "file", "path": str(root / store["path"])}
        spec = {"driver": "zarr", "kvstore": store, "store_data_equal_to_fill_value": True}
        options = {"dtype": value.dtype, "shape": value.shape, "create": True}
        tensorstore.open(spec | {"metadata": {"chunks": shard}}, **options).result().write(value).result()
        tree[key] = {
            "key_metadata": [{"key": step} for step in key.split("/")],
            "value_metadata": {"value_type": "jax.Array", "write_shape": shard},
        }
    written(
        root / "_METADATA",
        json.dumps({"tree_metadata": tree, "store_array_data_equal_to_fill_value": True}).encode(),
    )
    return root


def tarred(directory, path, mode="w:gz", inside="./model/1"):
    """Pack a directory as the folder `inside` of a tar archive, and return the archive's path."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        archive.add(directory, inside)
    return written(path, buffer.getvalue())


WRITERS = {
    "onnx": write_onnx,
    "external onnx": write_external_onnx,
    "tensorflow.frozen": write_frozen,
    "tflite": write_tflite,
    "gguf": write_gguf,
    "flax": write_flax,
    "tfjs": write_tfjs,
    "distributed": write_distributed,
    "orbax": write_orbax,
}
