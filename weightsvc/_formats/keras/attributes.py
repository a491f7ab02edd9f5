"""Reading HDF5's attributes into hidden variables, and writing those into an HDF5 file again.

The attribute `scale` of the dataset `dense/kernel` becomes ATTRIBUTES_SCOPE/dense/kernel/@scale. Its name is
quoted as in a URL. Text of a fixed length, which h5py gives as bytes, gets the suffix ";bytes".
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes

import h5py
import numpy as np

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_HEADER_BYTES, MAX_VARIABLES
from weightsvc._base.names import ATTRIBUTES_SCOPE
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, attributes_of, itemsize_of, read_whole
from weightsvc._checkpoint.dtypes import DTYPES, Array
from weightsvc._formats.keras.hdf5 import Contents
from weightsvc._formats.tensors import Tensor, hidden_name, in_memory, variant
from weightsvc._io.files import File

# In the oldest form of file, which every reader knows, an attribute must stay below 64 KiB.
ATTRIBUTE_BYTES = 60_000
_MARK = "@"
_FIXED_LENGTH = ";bytes"


class Attribute(NamedTuple):
    # The path of the group or the dataset that has it.
    path: str
    # The last segment of its hidden variable's name.
    leaf: str
    # None if it has no array form, as a reference or a structure has none.
    value: Array | None


def read_attributes(
    root: h5py.File, contents: Contents, of_layout: re.Pattern[str] | None, file: File
) -> list[Attribute]:
    """Return a file's attributes. `of_layout` matches those of groups that a layout of Keras keeps itself."""
    attributes: list[Attribute] = []
    bytes_left = MAX_HEADER_BYTES
    for path, owner, name in _list_attributes(root, contents, of_layout):
        # An attribute without a shape has no value to keep.
        if owner.attrs.get_id(name).shape is None:
            continue
        attribute = _read_attribute(path, owner, name)
        attributes.append(attribute)
        bytes_left -= _size_of(attribute.value)
        if bytes_left < 0 or len(attributes) > MAX_VARIABLES:
            raise LimitError(
                f"{file} has more than the limit of {MAX_VARIABLES} attributes, or {MAX_HEADER_BYTES} bytes "
                "of them."
            )
    return attributes


def as_tensors(attributes: Iterable[Attribute], names: Mapping[str, str]) -> list[Tensor]:
    """Return the hidden tensors for the attributes. `names` has the name of each dataset, by its path."""
    # A group may be in several shards, each time with its attributes.
    tensors = {}
    for path, leaf, value in attributes:
        key = hidden_name(ATTRIBUTES_SCOPE, names.get(path, path), leaf)
        if value is None:
            tensors[key] = variant(key, (), "it is an attribute that holds neither numbers nor strings")
        elif not key.endswith(leaf):
            tensors[key] = variant(key, (), "it is an attribute whose path is too long")
        else:
            tensors[key] = in_memory(key, value)
    return list(tensors.values())


def _list_attributes(
    root: h5py.File, contents: Contents, of_layout: re.Pattern[str] | None
) -> Iterator[tuple[str, h5py.HLObject, str | bytes]]:
    """Yield the path and the object of each attribute's owner, and the attribute's name."""
    for path, group in contents.groups.items():
        for name in group.attrs:
            if of_layout is None or not of_layout.fullmatch(str(name)):
                yield path, group, name
    for path, dataset in contents.datasets.items():
        if not dataset.has_attributes:
            continue
        owner = root[dataset.path]
        for name in owner.attrs:
            # The attribute that names the type of opaque bytes has become the variable's dtype.
            if name != "dtype" or owner.dtype.kind != "V":
                yield path, owner, name


def _read_attribute(path: str, owner: h5py.HLObject, name: str | bytes) -> Attribute:
    leaf = _MARK + quote(name, safe="")
    try:
        element = owner.attrs.get_id(name).dtype
    # NumPy has no equivalent of some of HDF5's types.
    except TypeError:
        return Attribute(path, leaf, None)
    if element.kind == "S":
        leaf += _FIXED_LENGTH
    if h5py.check_string_dtype(element):
        return Attribute(path, leaf, _as_strings(owner.attrs[name]))
    if element.kind in "biufc" and element.name in DTYPES:
        return Attribute(path, leaf, np.asarray(owner.attrs[name], element.name))
    return Attribute(path, leaf, None)


def _as_strings(value: Any) -> Array:
    texts = np.asarray(value, object)
    strings = np.empty(texts.shape, object)
    for index, text in np.ndenumerate(texts):
        # h5py decodes text of varying length, and escapes the bytes that are not UTF-8.
        strings[index] = text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)
    return strings


def _size_of(value: Array | None) -> int:
    if value is None:
        return 0
    return sum(map(len, value.flat)) if value.dtype == object else value.nbytes


def write_attributes(root: h5py.File, checkpoint: Checkpoint, datasets: Mapping[str, Variable]) -> None:
    """Give the checkpoint's attributes back to their groups, and to the `datasets`, which are by path."""
    path_of_variable = {variable.name: path for path, variable in datasets.items()}
    variables = attributes_of(checkpoint)
    for full_name, value in zip(variables, read_whole(variables.values()), strict=True):
        path, _, leaf = full_name.removeprefix(ATTRIBUTES_SCOPE).rpartition("/")
        path = path_of_variable.get(path.removeprefix("/"), path) or "/"
        owner = root[path] if path in root else root.create_group(path)
        name = unquote_to_bytes(leaf.removeprefix(_MARK).removesuffix(_FIXED_LENGTH))
        if value.dtype != object:
            owner.attrs.create(name, value)
        elif leaf.endswith(_FIXED_LENGTH):
            owner.attrs.create(name, value.astype(bytes))
        else:
            owner.attrs.create(name, value, dtype=h5py.string_dtype())


def has_large_attribute(checkpoint: Checkpoint) -> bool:
    """Tell whether one of the checkpoint's attributes may be too large for the oldest form of file."""
    for name, variable in attributes_of(checkpoint).items():
        if name.endswith(_FIXED_LENGTH):
            size = variable[...].astype(bytes).nbytes
        else:
            size = math.prod(variable.shape) * itemsize_of(variable)
        if size > ATTRIBUTE_BYTES:
            return True
    return False
