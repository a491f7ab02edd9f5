"""Opening an HDF5 file and listing its groups and datasets.

HDF5 can refer to other files, link in circles, and claim values that were never written. So the file is
walked through h5py's low-level interface, which follows no link by itself, and each dataset is checked.
"""

import bisect
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5t

from weightsvc._base.errors import CorruptionError, FormatError, LimitError, WeightsvcError
from weightsvc._base.limits import MAX_SCOPE_DEPTH, MAX_VARIABLES
from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, OPAQUE_BFLOAT16, STRING, VARIANT
from weightsvc._checkpoint.reader import check_size
from weightsvc._formats.headers import decode
from weightsvc._io.files import File, OpenFile, check_expansion

# h5py reports a damaged file through any of these.
_H5PY_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError)
# Keras gives each variable up to a few groups of its own.
_MAX_LINKS = 4 * MAX_VARIABLES
_MAX_LINK_HOPS = 16
_LEADS_NOWHERE = "it is a soft link that leads nowhere"


class Dataset(NamedTuple):
    file: File
    path: bytes
    dtype: str
    shape: Shape
    # Where the values lie in the file just as they would in memory, or None if only HDF5 can decode them.
    offset: int | None = None
    why_unreadable: str | None = None
    has_attributes: bool = False


class Contents(NamedTuple):
    """Everything in a file by its path, with "" for the root. The groups are valid while the file is open."""

    groups: dict[str, h5py.Group]
    datasets: dict[str, Dataset]


class Description(NamedTuple):
    """The contents of a file as its layout explains them, whether that is Keras 2's, Keras 3's or none."""

    origin: str
    # The name that each dataset should get, by its path, in the order in which they are listed.
    names: Mapping[str, str]
    # Texts to keep as hidden variables, by their names in the reserved scope.
    bookkeeping: Mapping[str, bytes]


@contextlib.contextmanager
def opened(source: OpenFile) -> Iterator[h5py.File]:
    """Open a file with h5py. An error of h5py's within the block becomes a CorruptionError."""
    try:
        # Given a path in place of a stream, HDF5 would lock the file against the job that writes it.
        with source.stream() as stream, h5py.File(stream, "r") as root:
            yield root
    except WeightsvcError:
        raise
    except _H5PY_ERRORS as error:
        # h5py has no type or code for a short file. Its text only chooses a word in the message here.
        fault = "cut short" if "truncated file" in str(error) else "damaged"
        raise CorruptionError(
            f"Cannot {source.doing}: the file is {fault}. Copy it again. HDF5 says: {error}"
        ) from None


def scan(root: h5py.File, file: File) -> Contents:
    """List a file's groups and datasets. Raise if it refers to another file or is beyond a limit."""
    contents = Contents({}, {})
    soft_links: dict[str, str] = {}
    seen: set[h5g.GroupID] = set()
    waiting = [(b"", root["/"].id)]
    while waiting:
        group_path, group = waiting.pop()
        group_key = decode(group_path)
        if group in seen:
            raise FormatError(f"{file} links to the group {group_key!r} more than once.")
        if group_path.count(b"/") >= MAX_SCOPE_DEPTH:
            raise LimitError(f"{file} nests groups deeper than the limit of {MAX_SCOPE_DEPTH}.")
        if len(contents.groups) + len(waiting) + len(contents.datasets) + len(group) > _MAX_LINKS:
            raise LimitError(f"{file} holds more than the limit of {_MAX_LINKS} groups and datasets.")
        seen.add(group)
        contents.groups[group_key] = h5py.Group(group)

        for name, link_type in _links_in(group):
            path = group_path + b"/" + name if group_path else name
            if link_type == h5l.TYPE_SOFT:
                soft_links[decode(path)] = resolve(group_key, decode(group.links.get_val(name)))
                continue
            if link_type != h5l.TYPE_HARD:
                raise _refers_elsewhere(decode(path), file, "is a link to another file")
            member = h5o.open(group, name)
            if isinstance(member, h5g.GroupID):
                waiting.append((path, member))
            elif isinstance(member, h5d.DatasetID):
                has_attributes = h5a.get_num_attrs(member) > 0
                contents.datasets[decode(path)] = _describe(path, member, file)._replace(
                    has_attributes=has_attributes
                )
        if len(contents.datasets) + len(soft_links) > MAX_VARIABLES:
            raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables.")
    _add_soft_links(soft_links, contents, file)
    check_expansion(file, _total_bytes(contents))
    return contents


def resolve(group: str, name: str) -> str:
    """Return the path that HDF5 gives to `name` within `group`."""
    path = name if name.startswith("/") else join(group, name)
    return "/".join(segment for segment in path.split("/") if segment not in ("", "."))


def _links_in(group: h5g.GroupID) -> list[tuple[bytes, int]]:
    """Return the name and the type of each link in a group."""
    links: list[tuple[bytes, int]] = []
    group.links.iterate(lambda name, info: links.append((name, info.type)), info=True)
    return links


def _add_soft_links(links: dict[str, str], contents: Contents, file: File) -> None:
    """List a dataset again under each soft link to it or to a group around it, as for tied weights."""
    targets = {path: _follow(target, links) for path, target in links.items()}
    datasets = contents.datasets
    datasets.update({path: datasets[target] for path, target in targets.items() if target in datasets})
    keys = sorted(datasets)
    for path, target in targets.items():
        if target not in contents.groups and path not in datasets:
            datasets[path] = Dataset(file, path.encode(), VARIANT, (), why_unreadable=_LEADS_NOWHERE)
        # A link to a group around itself adds nothing but endless names.
        elif target in contents.groups and not relative_to(path, target):
            # The digit 0 comes right after the slash, so these are the keys within the group.
            within = keys[bisect.bisect(keys, f"{target}/") : bisect.bisect_left(keys, f"{target}0")]
            datasets.update({path + key.removeprefix(target): datasets[key] for key in within})
        if len(datasets) > MAX_VARIABLES:
            raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables.")


def _follow(path: str, links: Mapping[str, str]) -> str:
    """Return where a path leads, if it or any group on its way may be a soft link."""
    for _ in range(_MAX_LINK_HOPS):
        segments = path.split("/", MAX_SCOPE_DEPTH)
        starts = ("/".join(segments[: count + 1]) for count in range(len(segments)))
        link = next((start for start in starts if start in links), None)
        if link is None:
            break
        path = resolve(links[link], path.removeprefix(link).removeprefix("/"))
    return path


def _total_bytes(contents: Contents) -> int:
    """Return the size of all values. A dataset with several links counts once, as it is stored once."""
    sizes = {}
    for dataset in contents.datasets.values():
        sizes[dataset.offset or dataset.path] = math.prod(dataset.shape) * ITEMSIZES[dataset.dtype]
    return sum(sizes.values())


def _describe(path: bytes, dataset: h5d.DatasetID, file: File) -> Dataset:
    key, properties = decode(path), dataset.get_create_plist()
    layout = properties.get_layout()
    if layout == h5d.VIRTUAL:
        raise _refers_elsewhere(key, file, "is a virtual dataset")
    if properties.get_external_count():
        raise _refers_elsewhere(key, file, "keeps its values in another file")

    shape, dtype = dataset.shape, _dtype_name(dataset)
    if dtype is None or shape is None:
        found = "no shape" if shape is None else f"the dtype {dataset.dtype!s:.200}"
        why = f"it has {found}; expected numbers or strings"
        check_size(key, VARIANT, shape or (), file)
        return Dataset(file, path, VARIANT, shape or (), why_unreadable=why)
    check_size(key, dtype, shape, file)
    if 0 in shape:
        return Dataset(file, path, dtype, shape)
    _check_storage(key, dataset, properties.get_chunk() if layout == h5d.CHUNKED else None, file)
    if layout == h5d.CONTIGUOUS and dtype != STRING and _has_elements_as_in_memory(dataset):
        return Dataset(file, path, dtype, shape, dataset.get_offset())
    return Dataset(file, path, dtype, shape)


def _dtype_name(dataset: h5d.DatasetID) -> str | None:
    """Return weightsvc's name for a dataset's dtype, or None if it has none."""
    element = dataset.dtype
    if h5py.check_string_dtype(element):
        return STRING
    # Keras writes bfloat16 and smaller types as opaque bytes, with the dtype's name in an attribute.
    if element in (np.dtype("V1"), OPAQUE_BFLOAT16):
        name = str(h5py.Dataset(dataset).attrs.get("dtype", "bfloat16"))
        fits = name in DTYPES and name != STRING and ITEMSIZES[name] == element.itemsize
        return name if fits else None
    return element.name if element.kind in "biufc" and element.name in DTYPES else None


def _has_elements_as_in_memory(dataset: h5d.DatasetID) -> bool:
    """Tell whether the elements need no conversion, as another byte order or an unusual precision would."""
    element = dataset.dtype
    if not element.isnative:
        return False
    return bool(element.kind == "V" or dataset.get_type() == h5t.py_create(element, logical=True))


def _check_storage(key: str, dataset: h5d.DatasetID, chunk: Shape | None, file: File) -> None:
    """Raise if a dataset was never written, unless it was made to be read as its fill value."""
    stored, itemsize = dataset.get_storage_size(), dataset.get_type().get_size()
    if chunk is None:
        size = math.prod(dataset.shape) * itemsize
        is_complete = stored >= size or _has_own_fill_value(dataset)
    else:
        # Chunks may be compressed or left at the fill value, so their stored size proves nothing.
        chunks_per_axis = (
            (extent + step - 1) // step for extent, step in zip(dataset.shape, chunk, strict=True)
        )
        size = math.prod(chunks_per_axis) * math.prod(chunk) * itemsize
        is_complete = True
    if not is_complete or stored > file.size:
        raise CorruptionError(
            f"{file} does not hold all {size} bytes of {key!r}. Its save did not finish: save it again."
        )
    check_expansion(file, size)


def _has_own_fill_value(dataset: h5d.DatasetID) -> bool:
    return bool(dataset.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED)


def _refers_elsewhere(key: str, file: File, how: str) -> FormatError:
    return FormatError(
        f"{key!r} in {file} {how}, and weightsvc reads only the file that it was given. "
        "If you trust it, copy the values into one file."
    )
