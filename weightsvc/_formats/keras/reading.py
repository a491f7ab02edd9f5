"""Reading HDF5 files: telling which layout a file has, and reading the values of its datasets."""

import contextlib
import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import h5py
import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats.headers import decode
from weightsvc._formats.keras import keras2, keras3
from weightsvc._formats.keras.attributes import Attribute, as_tensors, read_attributes
from weightsvc._formats.keras.hdf5 import Dataset, Description, opened, scan
from weightsvc._formats.runs import Run, read_selection
from weightsvc._formats.shards import check_shard, in_two_shards
from weightsvc._formats.tensors import Plain, Tensor, TensorReader, Values, in_memory, settle_names
from weightsvc._io.files import File

# The origin of a file in neither of Keras's layouts.
PLAIN_ORIGIN = "hdf5"


def open_hdf5(file: File) -> Reader:
    with file.reading() as source, opened(source) as root:
        contents = scan(root, file)
        if keras2.recognises(contents):
            description, of_layout = keras2.describe(contents, file), keras2.ATTRIBUTES
        elif keras3.recognises(contents):
            description = keras3.describe(keras3.layer_names(contents), contents.datasets, bookkeeping={})
            of_layout = keras3.ATTRIBUTES
        else:
            names = {key: key for key in sorted(contents.datasets)}
            description, of_layout = Description(PLAIN_ORIGIN, names, bookkeeping={}), None
        attributes = read_attributes(root, contents, of_layout, file)
    return _reader(str(file), contents.datasets, description, attributes)


def open_keras3(label: str, shards: Mapping[File, Sequence[str]], bookkeeping: Mapping[str, bytes]) -> Reader:
    """Open files in Keras 3's layout as one checkpoint. `shards` gives the groups that each must hold."""
    layers: dict[str, str | None] = {}
    datasets: dict[str, Dataset] = {}
    attributes: list[Attribute] = []
    for shard, promised in shards.items():
        with shard.reading() as source, opened(source) as root:
            contents = scan(root, shard)
            attributes += read_attributes(root, contents, keras3.ATTRIBUTES, shard)
            # A layer's group may be in several shards, and have its name in only one.
            for path, name in keras3.layer_names(contents).items():
                layers[path] = name or layers.get(path)
        check_shard(label, shard, [group.strip("/") for group in promised], contents.groups)
        if repeated := datasets.keys() & contents.datasets.keys():
            key = min(repeated)
            raise in_two_shards(key, datasets[key].file, shard)
        datasets |= contents.datasets
    return _reader(label, datasets, keras3.describe(layers, datasets, bookkeeping), attributes)


def starts_keras3_model(file: File) -> bool:
    """Tell whether a file has the model's own group, which Keras 3 puts in a whole file or a first shard."""
    return keras3.VARS in _groups_in(file)


def is_later_shard(file: File) -> bool:
    """Tell whether a file has the groups of some of Keras 3's layers, but not that of their model."""
    groups = _groups_in(file)
    return keras3.VARS not in groups and any(group.endswith(f"/{keras3.VARS}") for group in groups)


def _groups_in(file: File) -> list[str]:
    with file.reading() as source, opened(source) as root:
        return list(scan(root, file).groups)


def _reader(
    label: str, datasets: Mapping[str, Dataset], description: Description, attributes: Sequence[Attribute]
) -> Reader:
    tensors = []
    for key, name in description.names.items():
        file, path, dtype, shape, offset, why_unreadable, _ = datasets[key]
        # h5py serves one thread at a time, so values that need no decoding are read without it.
        values: Values = _ThroughH5py(file, path) if offset is None else Plain(file, offset)
        tensors.append(Tensor(key, dtype, shape, values, name, why_unreadable=why_unreadable))
    hidden = [in_memory(name, np.array(text, object)) for name, text in description.bookkeeping.items()]
    if attributes:
        keys = list(description.names)
        names = settle_names(keys, list(description.names.values()))
        hidden += as_tensors(attributes, dict(zip(keys, names, strict=True)))
    return TensorReader(label, description.origin, tensors, storage=None, hidden=hidden)


class _ThroughH5py(NamedTuple):
    """The values of a dataset that HDF5 must decode, such as a compressed one."""

    file: File
    path: bytes

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        with self.file.reading(name) as source, opened(source) as root:
            dataset = root[self.path]
            missing_filter = _load_filters(dataset)
            try:
                read_selection(shape, out.itemsize, selection, out, functools.partial(_read_run, dataset))
            except OSError:
                # A missing filter is blamed only now, since chunks may have been written without it.
                if missing_filter is None:
                    raise
                raise FormatError(
                    f"Cannot {source.doing}: it needs the HDF5 filter {missing_filter}. Most come with "
                    "`pip install hdf5plugin`; set HDF5_PLUGIN_PATH for any other."
                ) from None


def _load_filters(dataset: h5py.Dataset) -> str | None:
    """Make a dataset's filters available where possible. Return the name of one that is still missing."""
    properties = dataset.id.get_create_plist()
    for position in range(properties.get_nfilters()):
        number, _, _, name = properties.get_filter(position)
        if not h5py.h5z.filter_avail(number):
            # Importing hdf5plugin registers its filters.
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(number):
            return f"{number} ({decode(name):.40})" if name else str(number)
    return None


def _read_run(dataset: h5py.Dataset, run: Run, out: Array) -> None:
    index = tuple(slice(start, start + size) for start, size in zip(*run.box, strict=True))
    if out.dtype == object:
        out[...] = np.asarray(dataset[(*index, ...)]).astype(object)
        return
    # HDF5 cannot convert opaque bytes to bfloat16, so it gets a view of the same type.
    target = out.view(dataset.dtype) if dataset.dtype.kind == "V" else out
    dataset.read_direct(target, index or None)
