"""Checkpoint and Variable: what every source produces and every consumer takes.

The functions at the end tell the rest of the package what the public surface leaves out. Only those that
produce a Checkpoint see an Entry.
"""

import copy
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from weightsvc._base import names as naming
from weightsvc._base.errors import FormatError, NotFoundError, UnavailableError
from weightsvc._checkpoint.attachments import Files
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import DTYPES, STRING, VARIANT, Array
from weightsvc._checkpoint.reader import Entry, Lookup, Reader, Request
from weightsvc._checkpoint.selection import Selection, apply_finish, resolve_index, select_all


class Variable:
    """A named array in a checkpoint. Index it as in NumPy; only then is anything read."""

    __slots__ = ("_checkpoint", "_entry")

    def __init__(self, checkpoint: "Checkpoint", entry: Entry) -> None:
        self._checkpoint = checkpoint
        self._entry = entry

    @property
    def name(self) -> str:
        """The scope path, relative to the checkpoint or scope that this variable was taken from."""
        return naming.relative_to(self._entry.name, self._checkpoint._scope) or self._entry.name

    @property
    def key(self) -> str:
        """The name that the original file used."""
        return self._entry.key

    @property
    def shape(self) -> Shape:
        return self._entry.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype. Strings are `object` arrays of `bytes`."""
        return DTYPES[self._entry.dtype]

    @property
    def parts(self) -> list[tuple[Shape, Shape]]:
        """The (offset, shape) of each box in which the variable was saved."""
        return [(part.offset, part.shape) for part in self._entry.parts]

    def __getitem__(self, index: Any) -> Array:
        selection, finish = resolve_index(index, self.shape, self.name)
        return apply_finish(read_selections([(self, selection)])[0], finish)

    def __eq__(self, other: object) -> bool:
        """Whether the two are one stored variable, under whichever names. It compares no values."""
        return isinstance(other, Variable) and self._entry is other._entry

    def __hash__(self) -> int:
        return id(self._entry)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<weightsvc.Variable {self.name!r} {self._entry.dtype} {self.shape}>"


class Checkpoint(Mapping[str, Variable]):
    """A read-only mapping of names to variables: a file, or a version in a registry.

    Get one from `weightsvc.open`. It is safe to share between threads.
    """

    def __init__(self, reader: Reader, ref: str | None = None, digest: str | None = None) -> None:
        self._reader = reader
        self._ref = ref
        self._digest = digest
        self._scope = ""
        self._parent: Checkpoint | None = None
        self._scoped: Lookup | None = None
        self._closed = False

    @property
    def ref(self) -> str | None:
        """The version by its number, such as "gravnet:7", whichever ref opened it. None for a file."""
        return self._ref

    @property
    def digest(self) -> str | None:
        """The version's identity, in hexadecimal. None for a file."""
        return self._digest

    @property
    def metadata(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self._reader.metadata))

    @property
    def files(self) -> Mapping[str, bytes]:
        """What belongs to the model beside its weights, such as its config and tokenizer, by path."""
        return Files(files_of(self), label_of(self))

    def scope(self, scope: str) -> "Checkpoint":
        """Return the variables under `scope`, with that prefix removed from their names."""
        if not isinstance(scope, str):
            raise FormatError(f"A scope must be a string, not {type(scope).__name__}.")
        scope = scope.strip("/")
        view = Checkpoint(self._reader, self._ref, self._digest)
        view._scope, view._parent = naming.join(self._scope, scope), self
        if scope and not view:
            if scope in self:
                raise NotFoundError(f"{scope!r} in {label_of(self)} is a variable, not a scope.")
            hint = naming.suggest(scope, sorted(naming.scopes_of(self)))
            raise NotFoundError(f"No scope {scope!r} in {label_of(self)}.{hint}")
        return view

    def read(self, names: Iterable[str] | None = None) -> dict[str, Array]:
        """Read the named variables, or all of them, in one batch."""
        wanted = [names] if isinstance(names, str) else list(self if names is None else names)
        self._lookup.expect(len(wanted))
        return dict(zip(wanted, read_whole(self[name] for name in wanted), strict=True))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a file, whole or not at all, in the format that its suffix names.

        That is .safetensors, .npz, .h5 or .ckpt (a TensorFlow checkpoint's prefix); for what came from
        Keras 3, also .weights.h5, .weights.json or .keras. What the format cannot hold is an error.
        Text that ends in a slash names a new folder, for the weights and the files.
        """
        from weightsvc._formats.export import export

        export(self, path)

    def close(self) -> None:
        """Release files and connections. Closing a scope leaves the checkpoint it came from open."""
        self._closed = True
        if self._parent is None:
            self._reader.close()

    def __getitem__(self, name: str) -> Variable:
        if not isinstance(name, str):
            raise NotFoundError(f"A variable name is a string, not {type(name).__name__} {name!r:.80}.")
        if entry := self._lookup.find(name):
            return Variable(self, entry)
        inside = [other for other in self if other.startswith(name + "/")]
        hint = f" It is a scope, holding {naming.abridge(inside)}." if inside else naming.suggest(name, self)
        raise NotFoundError(f"No variable {name!r:.1100} in {label_of(self)}.{hint}")

    # Mapping's own `in` and `get` would search for near matches on every miss.
    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._lookup.find(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self.__getitem__(name) if name in self else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._lookup.listed)

    def __len__(self) -> int:
        return len(self._lookup.listed)

    # Mapping's own `==` would compare Variable objects, which says nothing about their values.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<weightsvc.Checkpoint {label_of(self)}: {len(self)} variables>"

    # Python 3.11's cached_property has one lock for all instances, and the entries may take a download.
    @property
    def _lookup(self) -> Lookup:
        if not self._scope:
            return self._reader.lookup
        if self._scoped is None:
            self._scoped = Lookup(self._reader.entries, self._scope)
        return self._scoped

    def _is_closed(self) -> bool:
        return self._closed or (self._parent is not None and self._parent._is_closed())


def read_whole(variables: Iterable[Variable]) -> list[Array]:
    return read_selections([(variable, select_all(variable.shape)) for variable in variables])


def read_selections(wanted: Sequence[tuple[Variable, Selection]]) -> list[Array]:
    """Read from variables of any checkpoints, with one batch for each source."""
    batches: dict[Reader, dict[int, Request]] = {}
    for position, (variable, selection) in enumerate(wanted):
        checkpoint, entry = variable._checkpoint, variable._entry
        if checkpoint._is_closed():
            raise UnavailableError(f"Cannot read {entry.name!r}: {label_of(checkpoint)} has been closed.")
        if entry.dtype == VARIANT:
            why = entry.why_unreadable or "it is a variant tensor, a TensorFlow object with no array form"
            raise FormatError(f"Cannot read {entry.name!r} in {label_of(checkpoint)}: {why}.")
        batches.setdefault(checkpoint._reader, {})[position] = Request(entry, selection)
    results: dict[int, Array] = {}
    for reader, batch in batches.items():
        results.update(zip(batch, reader.read(list(batch.values())), strict=True))
    return [results[position] for position in range(len(wanted))]


def checkpoint_of(variable: Variable) -> Checkpoint:
    return variable._checkpoint


def reader_of(checkpoint: Checkpoint) -> Reader:
    return checkpoint._reader


def dtype_of(variable: Variable) -> str:
    """Return the dtype by the name that manifests and the REST API use."""
    return variable._entry.dtype


def boxes_of(variable: Variable) -> tuple[Box, ...]:
    """Return its parts."""
    return variable._entry.parts


def itemsize_of(variable: Variable) -> int:
    """Return the bytes of one element. For a string that is an estimate, by which work is cut."""
    return variable._entry.itemsize


def nbytes_of(variable: Variable) -> int:
    """Return the size of its values, or 0 for strings, whose size only a read reveals."""
    return variable._entry.nbytes or 0


def full_name_of(variable: Variable) -> str:
    """Return its name in the whole checkpoint, even if it was taken from a scope."""
    return variable._entry.name


def aliases_of(variable: Variable) -> tuple[str, ...]:
    return variable._entry.aliases


def standalone_entry(variable: Variable) -> Entry:
    """Return the entry that it has once its scope is a checkpoint of its own."""
    entry = variable._entry
    if variable.name == entry.name:
        return entry
    return dataclasses.replace(entry, name=variable.name, key=variable.name, aliases=marks_of(variable))


def chunks_of(variable: Variable) -> Iterable[tuple[Box, bytes]] | None:
    """Return the box and the digest of each of its chunks, if it is stored in a registry."""
    return variable._checkpoint._reader.chunks_of(variable._entry)


def hidden_variables(checkpoint: Checkpoint) -> list[Variable]:
    return [Variable(checkpoint, entry) for entry in checkpoint._lookup.hidden.values()]


def assets_of(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return the files, such as vocabularies, that a Keras model keeps beside its weights."""
    return {
        v.name: v for v in hidden_variables(checkpoint) if naming.relative_to(v.name, naming.ASSETS_SCOPE)
    }


def files_of(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return its files by their paths, which may come from a stranger. A scope has none."""
    return {
        path: Variable(checkpoint, entry)
        for name, entry in checkpoint._lookup.hidden.items()
        if (path := naming.relative_to(name, naming.VERSION_FILES_SCOPE))
        and (entry.dtype, len(entry.shape)) == ("uint8", 1)
    }


def files_left_by(checkpoint: Checkpoint) -> Sequence[str]:
    """Return what else lies in the folder that its files came from."""
    return checkpoint._reader.files_left


def is_quantised(variable: Variable) -> bool:
    """Whether its values mean nothing without scales, as its format or the names beside it say."""
    entry, lookup = variable._entry, variable._checkpoint._reader.lookup
    beside = (f"{entry.name}_scale", f"{entry.name}_scale_inv", f"{entry.name}/absmax")
    is_narrow = entry.itemsize == 1 and entry.dtype != "bool"
    return naming.QUANTISED in entry.aliases or (is_narrow and any(name in lookup.listed for name in beside))


def marks_of(variable: Variable) -> tuple[str, ...]:
    """Return the aliases that it keeps under any other name."""
    return (naming.QUANTISED,) if naming.QUANTISED in variable._entry.aliases else ()


def variables_by_key(checkpoint: Checkpoint, *, hidden: bool = True) -> dict[str, Variable]:
    """Return them in the order of listing. For a scope, that includes those outside it."""
    return {e.key: Variable(checkpoint, e) for e in checkpoint._reader.entries if hidden or not e.hidden}


def whole_of(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint that a scope was taken from."""
    return checkpoint if checkpoint._parent is None else whole_of(checkpoint._parent)


def scope_of(checkpoint: Checkpoint) -> str:
    """Return the prefix that `Checkpoint.scope` has removed, or "" for a whole checkpoint."""
    return checkpoint._scope


def origin_of(checkpoint: Checkpoint) -> str | None:
    """Return the format that the keys belong to. A scope is no longer the file that it came from."""
    return None if checkpoint._scope else checkpoint._reader.origin


def label_of(checkpoint: Checkpoint) -> str:
    label = checkpoint._reader.label
    return f"scope {checkpoint._scope!r} of {label}" if checkpoint._scope else label


def sources_of(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Return where its values come from: paths, and versions as REGISTRY/MODEL:NUMBER."""
    return checkpoint._reader.sources


def with_sources(checkpoint: Checkpoint, sources: Iterable[str]) -> Checkpoint:
    checkpoint._reader.sources = tuple(dict.fromkeys(sources))
    return checkpoint


# A variable as `weightsvc ls` shows it.


@dataclass(frozen=True)
class Listing:
    name: str
    key: str
    dtype: str
    shape: Shape
    parts: list[dict[str, Shape]]
    # In bytes, or None for strings.
    size: int | None


def listing_of(variable: Variable) -> Listing:
    dtype, parts = (
        dtype_of(variable),
        [{"offset": offset, "shape": shape} for offset, shape in variable.parts],
    )
    size = None if dtype == STRING else nbytes_of(variable)
    return Listing(full_name_of(variable), variable.key, dtype, variable.shape, parts, size)
