"""Telling who wrote an HDF5 file."""

from collections.abc import Mapping, Sequence

from weightsvc._base.errors import CorruptionError
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.keras import keras2, keras3
from weightsvc._formats.keras.datasets import Dataset, Description, Hdf5Reader, opened, scan
from weightsvc._io.files import File

PLAIN_ORIGIN = "hdf5"


def open_hdf5(file: File) -> Reader:
    with file.reading() as source, opened(source) as root:
        contents = scan(root, file)
        if keras2.recognises(contents):
            description = keras2.describe(contents, file)
        elif keras3.recognises(contents):
            description = keras3.describe(keras3.layer_names(contents), contents.datasets, {})
        else:
            description = Description(PLAIN_ORIGIN, {key: key for key in sorted(contents.datasets)}, {})
    return Hdf5Reader(str(file), contents.datasets, description)


def open_keras3(label: str, shards: Mapping[File, Sequence[str]], bookkeeping: Mapping[str, bytes]) -> Reader:
    """`shards` gives the groups that each file must hold."""
    layers: dict[str, str | None] = {}
    datasets: dict[str, Dataset] = {}
    for file, promised in shards.items():
        with file.reading() as source, opened(source) as root:
            contents = scan(root, file)
            layers |= {path: name or layers.get(path) for path, name in keras3.layer_names(contents).items()}
        if absent := [group for group in promised if group.strip("/") not in contents.groups]:
            raise CorruptionError(
                f"{label} places {absent[0]!r} in {file}, which lacks it. They are from different saves."
            )
        if twice := datasets.keys() & contents.datasets.keys():
            raise CorruptionError(f"{min(twice)!r} is both in {datasets[min(twice)].file} and in {file}.")
        datasets |= contents.datasets
    return Hdf5Reader(label, datasets, keras3.describe(layers, datasets, bookkeeping))
