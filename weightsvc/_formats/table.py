"""The formats. The command line's help reads this too, so it imports none of them until one is asked for."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from weightsvc._formats.format import Format


class Row(NamedTuple):
    # The module in this package whose FORMAT it is.
    module: str
    # What messages call its files. A mere container of other formats has none.
    title: str | None
    # How its files are usually named. That only picks the files of a directory that are worth an error.
    suffixes: tuple[str, ...] = ()
    # The suffixes that `export` writes in it.
    written: tuple[str, ...] = ()
    # In a directory, it counts only where no other does, which keeps what older releases opened there.
    gives_way: bool = False

    def load(self) -> "Format":
        loaded: Format = importlib.import_module(f"{__package__}.{self.module}").FORMAT
        return loaded


# The first that recognises a file wins. HDF5's signature may lie far inside a file, and so inside any other.
FORMATS = [
    Row("safetensors", "safetensors", (".safetensors",), (".safetensors",)),
    Row("pytorch.distributed", "torch.distributed.checkpoint", (".distcp",), gives_way=True),
    Row("pytorch", "PyTorch files", (".pt", ".pth", ".bin"), gives_way=True),
    Row("gguf", "GGUF", (".gguf",), gives_way=True),
    Row("tflite", "TFLite", (".tflite",), gives_way=True),
    Row("archives", None),
    Row("npz", ".npz", (".npz",), (".npz",)),
    Row("keras.archive", ".keras", (".keras",), (".keras",)),
    Row("tensorflow", "TensorFlow checkpoints, SavedModels", (".ckpt",), (".ckpt", ".index")),
    Row("keras", "Keras and other HDF5 files", (".h5", ".hdf5"), (".h5", ".hdf5", ".weights.json")),
    Row("shard_index", None),
    # These have no signature.
    Row("tensorflow.frozen", "frozen graphs", gives_way=True),
    Row("onnx", "ONNX", (".onnx",), gives_way=True),
    Row("tfjs", "TensorFlow.js", gives_way=True),
    Row("flax", "flax msgpack", (".msgpack",), gives_way=True),
    Row("orbax", "Orbax", gives_way=True),
]


def what_is_read() -> str:
    return f"weightsvc reads {_listed([row.title for row in FORMATS if row.title], 'and')}."


def what_is_written() -> str:
    return _listed([suffix for row in FORMATS for suffix in row.written], "or")


def _listed(items: list[str], conjunction: str) -> str:
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"
