"""Distributed checkpoints, pickled by Python's own pickler as PyTorch's are, but without PyTorch."""

import json
import pickle
import sys
import types
from unittest import mock

import numpy as np

from tests.formats import torch_files

_MODULE = "torch.distributed.checkpoint.metadata"
_KINDS = (
    "Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata MetadataIndex Properties Place"
)


class Size(tuple):
    __slots__ = ()
    __module__ = "torch"

    def __reduce__(self):
        return Size, (tuple(self),)


class float32:  # noqa: N801
    __module__ = "torch"


_CLASSES = {kind: type(kind, (), {"__module__": _MODULE}) for kind in _KINDS.split()}


def instance(kind, **fields):
    made = _CLASSES[kind]()
    vars(made).update(fields)
    return made


def pickled(root, protocol=4):
    torch = types.SimpleNamespace(Size=Size, float32=float32)
    with mock.patch.dict(sys.modules, {"torch": torch, _MODULE: types.SimpleNamespace(**_CLASSES)}):
        return pickle.dumps(root, protocol)


def write_ranks(directory, ranks, metadata=".metadata", protocol=4, **place_fields):
    """Write the data files of some ranks, and one file of metadata for them.

    `ranks` maps each rank to its values by key. A chunk is an array, its offset and the whole shape.
    """
    described, places = {}, {}
    for rank, values in ranks.items():
        name, data = f"__{rank}_0.distcp", b""
        for key, value in values.items():
            index = instance("MetadataIndex", fqn=key, index=None)
            if isinstance(value, tuple):
                array, offset, shape = value
                properties = instance("Properties", dtype=float32)
                tensor = instance("TensorStorageMetadata", properties=properties, size=Size(shape), chunks=[])
                box = instance("ChunkStorageMetadata", offsets=Size(offset), sizes=Size(array.shape))
                described.setdefault(key, tensor).chunks.append(box)
                index.offset, saved = Size(offset), torch_files.archive(torch_files.tensor(array))
            else:
                described[key], saved = instance("BytesStorageMetadata"), torch_files.archive(value)
            where = {"relative_path": name, "offset": len(data), "length": len(saved)}
            places[index] = instance("Place", **where, **place_fields)
            data += saved
        (directory / name).write_bytes(data)
    root = instance("Metadata", state_dict_metadata=described, storage_data=places)
    (directory / metadata).write_bytes(pickled(root, protocol))


def rows_of(array, start, end):
    return array[start:end], (start, *[0] * (array.ndim - 1)), array.shape


def write_rank_shard(path, chunks):
    """Write float32 chunks as HuggingFaceStorageWriter does."""
    sharding = {key: {"saved_offsets": offset} for key, (_, offset, _) in chunks.items()}
    header, data = {"__metadata__": {"DCP_SHARDING_INFO": json.dumps(sharding)}}, b""
    for key, (array, _, _) in chunks.items():
        span = [len(data), len(data) + array.nbytes]
        header[key] = {"dtype": "F32", "shape": array.shape, "data_offsets": span}
        data += np.ascontiguousarray(array).tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
