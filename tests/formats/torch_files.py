"""PyTorch's files, written without PyTorch. test_real_writers.py has those of the real one."""

import pickle
import struct
from typing import NamedTuple

import numpy as np

from tests.formats.damage import zipped


class Call(NamedTuple):
    """A call to pickle, by the name of its function. Nothing needs to exist under that name."""

    name: str
    # With None, the function itself is pickled.
    arguments: tuple | None = None
    state: object = None


class Stored(NamedTuple):
    """A storage."""

    values: np.ndarray
    kind: str = "FloatStorage"


def tensor(values, shape=None, strides=None, offset=0, *flags):
    """Return the call that rebuilds a view of an array or a storage. By default it views all of it."""
    stored = values if isinstance(values, Stored) else Stored(values)
    shape = stored.values.shape if shape is None else shape
    strides = strides or tuple(stride // stored.values.itemsize for stride in stored.values.strides)
    hooks = Call("collections.OrderedDict", ())
    return Call("torch._utils._rebuild_tensor_v2", (stored, offset, shape, strides, False, hooks, *flags))


def pickled(root):
    """Return the pickle, and the arrays of its storages."""
    # The objects are kept beside their numbers, so that no id is used twice.
    written, storages = {}, []

    def write(node):
        if node is None or isinstance(node, int | float | str):
            return plain(node)
        if id(node) in written:
            return pickle.LONG_BINGET + written[id(node)][0]
        number = struct.pack("<I", len(written))
        written[id(node)] = number, node
        remember = pickle.LONG_BINPUT + number
        if isinstance(node, Stored):
            key = str(len(storages))
            storages.append(node.values)
            persistent_id = ("storage", Call(f"torch.{node.kind}"), key, "cuda:1", node.values.size)
            return write(persistent_id) + pickle.BINPERSID + remember
        if isinstance(node, Call):
            module, name = node.name.rsplit(".", 1)
            code = pickle.GLOBAL + f"{module}\n{name}\n".encode()
            if node.arguments is not None:
                code += write(node.arguments) + pickle.REDUCE
            code += remember
            if node.state is not None:
                code += write(node.state) + pickle.BUILD
            return code
        if isinstance(node, dict):
            pairs = b"".join(write(key) + write(value) for key, value in node.items())
            return pickle.EMPTY_DICT + remember + pickle.MARK + pairs + pickle.SETITEMS
        items = pickle.MARK + b"".join(map(write, node))
        if isinstance(node, tuple):
            return items + pickle.TUPLE + remember
        return pickle.EMPTY_LIST + remember + items + pickle.APPENDS

    return pickle.PROTO + b"\2" + write(root) + pickle.STOP, storages


def plain(value):
    """Return the one opcode that pushes a number, a string or None."""
    return pickle.dumps(value, 2)[2:-1].removesuffix(b"q\0" if isinstance(value, str) else b"")


def archive(root, **other_members):
    """Return a file in the zip layout."""
    code, storages = pickled(root)
    data = {f"data/{key}": array.tobytes() for key, array in enumerate(storages)}
    members = {"data.pkl": code, **data, **other_members}
    return zipped({f"archive/{name}": content for name, content in members.items()})


def legacy(root):
    """Return a file in the legacy layout."""
    code, storages = pickled(root)
    magic, version, machine = 0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}
    head = b"".join(pickle.dumps(value, 2) for value in (magic, version, machine))
    keys = pickle.dumps([str(key) for key in range(len(storages))], 2)
    data = b"".join(struct.pack("<Q", array.size) + array.tobytes() for array in storages)
    return head + code + keys + data
