"""Telling who wrote an HDF5 file."""

from pathlib import Path

from weightsvc._core.errors import FormatError
from weightsvc._core.reader import Reader
from weightsvc._formats import signatures
from weightsvc._formats.files import DataFile
from weightsvc._formats.hdf5 import keras2
from weightsvc._formats.hdf5.container import opened, scan
from weightsvc._formats.hdf5.reader import Hdf5Reader


def open_hdf5(path: Path) -> Reader:
    file = DataFile(path)
    with file.reading() as source, opened(source) as root:
        contents = scan(root, file)
        if keras2.recognises(contents):
            return Hdf5Reader(file, contents.datasets, keras2.describe(contents, file))
    raise FormatError(
        f"{path} is an HDF5 file, but not one of Keras 2: it has no 'layer_names'. {signatures.READS}"
    )
