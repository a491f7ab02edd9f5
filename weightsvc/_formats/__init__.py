"""Weight files, opened as Checkpoints.

Every `open` of a ref passes through here, so a format's libraries are imported only once a file needs them.
"""

from pathlib import Path

from weightsvc._core.checkpoint import Checkpoint
from weightsvc._core.reader import Reader
from weightsvc._formats.locate import Container, Located, locate
from weightsvc._formats.tensorflow.paths import INDEX_SUFFIX


def open_path(path: Path) -> Checkpoint | None:
    """Open the weights that `path` points at. Return None only if nothing at all is there."""
    located = locate(path)
    return None if located is None else Checkpoint(_open_reader(located))


def tensorflow_prefix(path: Path) -> Path | None:
    """Return the absolute prefix of the TensorFlow V2 checkpoint that `open_path` would open, or None.

    A path that leads to no weights or to several raises what `open_path` raises.
    """
    located = locate(path)
    if located is None or located.container is not Container.TENSOR_BUNDLE:
        return None
    # TensorFlow itself finds no files whose suffixes are in upper case.
    return located.file.absolute().with_suffix("") if located.file.suffix == INDEX_SUFFIX else None


def _open_reader(located: Located) -> Reader:
    match located.container:
        case Container.TENSOR_BUNDLE:
            from weightsvc._formats.tensorflow.bundle import BundleReader

            return BundleReader(located.file)
        case Container.HDF5:
            from weightsvc._formats.hdf5.dialects import open_hdf5

            return open_hdf5(located.file)
