"""Opening an HDF5 file and listing what it holds, without ever following it to another file."""

import contextlib
import functools
import importlib
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5l, h5o, h5t

from weightsvc._base.errors import CorruptionError, FormatError, LimitError, WeightsvcError
from weightsvc._base.limits import MAX_SCOPE_DEPTH, MAX_VARIABLES
from weightsvc._base.names import abridge, join
from weightsvc._checkpoint.boxes import Shape, whole
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, OPAQUE_BFLOAT16, STRING, VARIANT, Array
from weightsvc._checkpoint.reader import Entry, PartReader, check_size
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats.naming import decode, settle_names
from weightsvc._formats.runs import Run, read_plain, read_selection
from weightsvc._io.files import File, OpenFile, check_expansion

# h5py reports a damaged file through any of these.
_H5PY_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError)
# Keras gives each variable up to a few groups of its own.
_MAX_LINKS = 4 * MAX_VARIABLES
_MAX_LINK_HOPS = 16


class Dataset(NamedTuple):
    file: File
    path: bytes
    dtype: str
    shape: Shape
    # Where the values lie in the file just as they do in memory, or None if only HDF5 can decode them.
    offset: int | None
    why_unreadable: str | None = None


class Contents(NamedTuple):
    """Everything in a file by its path, with "" for the root. The groups are valid while it is open."""

    groups: dict[str, h5py.Group]
    datasets: dict[str, Dataset]


@contextmanager
def opened(source: OpenFile) -> Iterator[h5py.File]:
    # Given a name, HDF5 would lock the file against the job that writes it.
    try:
        with source.stream() as stream, h5py.File(stream, "r") as root:
            yield root
    except WeightsvcError:
        raise
    except _H5PY_ERRORS as error:
        fault = "cut short" if "truncated file" in str(error) else "damaged"
        raise CorruptionError(
            f"Cannot {source.doing}: the file is {fault}. Copy it again. HDF5 says: {error}"
        ) from None


def scan(root: h5py.File, file: File) -> Contents:
    contents = Contents({}, {})
    waiting, seen = [(b"", root["/"].id)], set()
    soft_links: dict[str, str] = {}
    while waiting:
        group_path, group = waiting.pop()
        if group in seen:
            raise FormatError(f"{file} links to the group {decode(group_path)!r} more than once.")
        if group_path.count(b"/") >= MAX_SCOPE_DEPTH:
            raise LimitError(f"{file} nests groups deeper than the limit of {MAX_SCOPE_DEPTH}.")
        if len(contents.groups) + len(waiting) + len(contents.datasets) + len(group) > _MAX_LINKS:
            raise LimitError(f"{file} holds more than the limit of {_MAX_LINKS} groups and datasets.")
        seen.add(group)
        contents.groups[decode(group_path)] = h5py.Group(group)
        for name, link_type in _links_in(group):
            path = group_path + b"/" + name if group_path else name
            if link_type == h5l.TYPE_SOFT:
                soft_links[decode(path)] = resolve(decode(group_path), decode(group.links.get_val(name)))
                continue
            if link_type != h5l.TYPE_HARD:
                raise _leaves_file(decode(path), file, "is a link to another file")
            member = h5o.open(group, name)
            if isinstance(member, h5py.h5g.GroupID):
                waiting.append((path, member))
            elif isinstance(member, h5d.DatasetID):
                contents.datasets[decode(path)] = _describe(path, member, file)
        if len(contents.datasets) + len(soft_links) > MAX_VARIABLES:
            raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables.")
    _add_soft_links(soft_links, contents.datasets, file)
    # A second link to a dataset takes no more room.
    sizes = {d.offset or d.path: math.prod(d.shape) * ITEMSIZES[d.dtype] for d in contents.datasets.values()}
    check_expansion(file, sum(sizes.values()))
    return contents


def resolve(group: str, name: str) -> str:
    """Return the path that HDF5 gives to `name` within `group`."""
    path = name if name.startswith("/") else join(group, name)
    return "/".join(segment for segment in path.split("/") if segment not in ("", "."))


def _add_soft_links(links: dict[str, str], datasets: dict[str, Dataset], file: File) -> None:
    """List tied weights under each of their names. HDF5 itself would follow a link anywhere."""
    for path, target in links.items():
        for _ in range(_MAX_LINK_HOPS):
            target = links.get(target, target)
        if target in datasets:
            datasets[path] = datasets[target]
    if others := [path for path in links if path not in datasets]:
        warnings.warn(
            f"{file} has soft links that lead to no dataset, and are left out: {abridge(others)}.",
            stacklevel=2,
        )


def _links_in(group: h5py.h5g.GroupID) -> list[tuple[bytes, int]]:
    links: list[tuple[bytes, int]] = []
    group.links.iterate(lambda name, info: links.append((name, info.type)), info=True)
    return links


def _describe(path: bytes, dataset: h5d.DatasetID, file: File) -> Dataset:
    key, properties = decode(path), dataset.get_create_plist()
    layout = properties.get_layout()
    if layout == h5d.VIRTUAL:
        raise _leaves_file(key, file, "is a virtual dataset")
    if properties.get_external_count():
        raise _leaves_file(key, file, "keeps its values in another file")
    shape, element = dataset.shape, dataset.dtype
    dtype = _dtype_name(dataset)
    if dtype is None or shape is None:
        found = "no shape" if shape is None else f"the dtype {element!s:.200}"
        check_size(key, VARIANT, shape or (), file)
        return Dataset(file, path, VARIANT, shape or (), None, f"it has {found}; expected numbers or strings")
    check_size(key, dtype, shape, file)
    if 0 in shape:
        return Dataset(file, path, dtype, shape, None)
    _check_storage(key, dataset, properties.get_chunk() if layout == h5d.CHUNKED else None, file)

    is_plain = layout == h5d.CONTIGUOUS and dtype != STRING and element.isnative
    if is_plain and (element.kind == "V" or dataset.get_type() == h5t.py_create(element, logical=True)):
        return Dataset(file, path, dtype, shape, dataset.get_offset())
    return Dataset(file, path, dtype, shape, None)


def _dtype_name(dataset: h5d.DatasetID) -> str | None:
    element = dataset.dtype
    if h5py.check_string_dtype(element):
        return STRING
    if element in (np.dtype("V1"), OPAQUE_BFLOAT16):
        name = str(h5py.Dataset(dataset).attrs.get("dtype", "bfloat16"))
        return name if name in DTYPES and name != STRING and ITEMSIZES[name] == element.itemsize else None
    return element.name if element.kind in "biufc" and element.name in DTYPES else None


def _check_storage(key: str, dataset: h5d.DatasetID, chunk: Shape | None, file: File) -> None:
    """Refuse a dataset that was never written, unless it was made to be read as its fill value."""
    stored, itemsize = dataset.get_storage_size(), dataset.get_type().get_size()
    if chunk is None:
        size = math.prod(dataset.shape) * itemsize
        complete = (
            stored >= size or dataset.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
        )
    else:
        chunks = math.prod(-(-extent // step) for extent, step in zip(dataset.shape, chunk, strict=True))
        size = chunks * math.prod(chunk) * itemsize
        complete = True
    if not complete or stored > file.size:
        raise CorruptionError(
            f"{file} does not hold all {size} bytes of {key!r}. Its save did not finish: save it again."
        )
    check_expansion(file, size)


def _leaves_file(key: str, file: File, how: str) -> FormatError:
    return FormatError(
        f"{key!r} in {file} {how}, and weightsvc reads only the file that it was given. "
        "If you trust it, copy the values into one file."
    )


# Reading the datasets of an HDF5 file, whichever dialect has named them.


class Description(NamedTuple):
    """What a dialect makes of a file."""

    origin: str
    # The name wanted for each dataset, by its path, in the order of listing.
    names: Mapping[str, str]
    # Hidden string scalars, by their names in the reserved scope.
    bookkeeping: Mapping[str, bytes]


class Hdf5Reader(PartReader):
    def __init__(self, label: str, datasets: Mapping[str, Dataset], description: Description) -> None:
        self._sources: dict[Entry, Dataset | bytes] = {}
        keys = list(description.names)
        for key, name in zip(keys, settle_names(keys, list(description.names.values())), strict=True):
            dataset = datasets[key]
            outline = name, key, dataset.dtype, dataset.shape, (whole(dataset.shape),)
            self._sources[Entry(*outline, why_unreadable=dataset.why_unreadable)] = dataset
        for name, value in description.bookkeeping.items():
            self._sources[Entry(name, name, STRING, (), (whole(()),), hidden=True)] = value
        super().__init__(label, list(self._sources), origin=description.origin)

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        source = self._sources[entry]
        if isinstance(source, bytes):
            out[()] = source
            return
        with source.file.reading(entry.name) as file:
            # Past h5py where that can be, since it serves one thread at a time.
            if source.offset is not None:
                read_plain(file, source.offset, entry.shape, selection, out)
                return
            with opened(file) as root:
                dataset = root[source.path]
                missing = _missing_filter(dataset)
                try:
                    read_selection(
                        entry.shape, entry.itemsize, selection, out, functools.partial(_decode, dataset)
                    )
                except OSError:
                    if missing is None:
                        raise
                    raise FormatError(
                        f"Cannot {file.doing}: it needs the HDF5 filter {missing}. Most come with "
                        "`pip install hdf5plugin`; set HDF5_PLUGIN_PATH for any other."
                    ) from None


def _missing_filter(dataset: h5py.Dataset) -> str | None:
    properties = dataset.id.get_create_plist()
    for number, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            # Importing it registers its filters.
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(number):
            return f"{number} ({decode(name):.40})" if name else str(number)
    return None


def _decode(dataset: h5py.Dataset, run: Run, out: Array) -> None:
    where = tuple(slice(start, start + size) for start, size in zip(*run.box, strict=True))
    if out.dtype == object:
        out[...] = np.asarray(dataset[(*where, ...)]).astype(object)
    else:
        dataset.read_direct(out.view(dataset.dtype) if dataset.dtype.kind == "V" else out, where or None)
