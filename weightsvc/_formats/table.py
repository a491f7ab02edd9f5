"""The table of formats. The command line's help reads it too, so it imports a format only on request."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from weightsvc._formats.format import Format


class Row(NamedTuple):
    # The module in this package that defines the format, as `FORMAT`.
    module: str
    # What messages call its files. A format that only wraps others has no title.
    title: str | None
    # How its files are usually named. In a directory, a file so named is taken for weights even if it is
    # damaged. The suffix never decides how a file is read.
    suffixes: tuple[str, ...] = ()
    # The suffixes for which `export` writes this format.
    written: tuple[str, ...] = ()

    def load(self) -> "Format":
        loaded: Format = importlib.import_module(f"{__package__}.{self.module}").FORMAT
        return loaded


ARCHIVES = Row("archives", None)

# The first format that recognises a file opens it. HDF5 comes late because its signature may lie far inside
# a file, and so inside a file of any other format. A distributed checkpoint comes first because one of its
# data files may be a valid safetensors or PyTorch file, which holds only one rank's shards.
FORMATS = [
    Row("distributed", "torch.distributed.checkpoint", (".distcp",)),
    Row("safetensors", "safetensors", (".safetensors",), (".safetensors",)),
    Row("pytorch", "PyTorch files", (".pt", ".pth", ".pt2", ".bin"), (".pt", ".pth", ".bin")),
    Row("gguf", "GGUF", (".gguf",)),
    Row("tflite", "TFLite", (".tflite",)),
    ARCHIVES,
    Row("npz", ".npz", (".npz",), (".npz",)),
    Row("keras.archive", ".keras", (".keras",), (".keras",)),
    Row("tensorflow", "TensorFlow checkpoints, SavedModels", (".ckpt",), (".ckpt", ".index")),
    Row("keras", "Keras and other HDF5 files", (".h5", ".hdf5"), (".h5", ".hdf5", ".weights.json")),
    Row("shards", None),
    # The remaining formats have no signature, so they only guess from a file's first bytes or its name.
    Row("tensorflow.frozen", "frozen graphs"),
    Row("onnx", "ONNX", (".onnx",)),
    Row("tfjs", "TensorFlow.js"),
    Row("flax", "flax msgpack", (".msgpack",)),
    Row("orbax", "Orbax"),
]


def what_is_read() -> str:
    """Return a sentence that names the formats that weightsvc reads."""
    titles = [row.title for row in FORMATS if row.title]
    return f"weightsvc reads {_listed(titles, 'and')}."


def what_is_written() -> str:
    """Return the suffixes that `export` takes, as a phrase."""
    return _listed([suffix for row in FORMATS for suffix in row.written], "or")


def _listed(items: list[str], conjunction: str) -> str:
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"
