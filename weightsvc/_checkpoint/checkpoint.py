"""Checkpoint and Variable: what every source of weights produces, and what every consumer takes.

Both are thin views. A Checkpoint is a Reader and perhaps a scope, and a Variable is one of that Reader's
entries.

Both classes are public, so a method could never be taken back. What the rest of weightsvc needs beyond their
methods is therefore in the functions below them, such as `dtype_of` and `label_of`. No other module touches
their private attributes.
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
from weightsvc._checkpoint.attachments import no_such_file, stored_name
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import DTYPES, VARIANT, Array
from weightsvc._checkpoint.quantised import may_be_quantised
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
        relative_to = naming.hidden_relative_to if self._entry.hidden else naming.relative_to
        return relative_to(self._entry.name, self._checkpoint._scope) or self._entry.name

    @property
    def key(self) -> str:
        """The name that the original file used. It also finds the variable in its checkpoint."""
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
        """Return whether both are the same stored variable, under whichever names. No values are compared."""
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
        # `scope` sets these two on the view that it returns.
        self._scope = ""
        self._parent: Checkpoint | None = None
        self._scoped_lookup: Lookup | None = None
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
        """A copy of what was stored with the weights as JSON, such as the loss or the step."""
        return copy.deepcopy(dict(self._reader.metadata))

    @property
    def files(self) -> Mapping[str, bytes]:
        """The model's other files, such as its config and tokenizer, by path. Each is read on access."""
        return _Files(self)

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
        if names is None:
            wanted = list(self)
        elif isinstance(names, str):
            wanted = [names]
        else:
            wanted = list(names)
        self._lookup.expect(len(wanted))
        return dict(zip(wanted, read_whole(self[name] for name in wanted), strict=True))

    def export(self, path: str | os.PathLike[str], *, partial: bool = False) -> None:
        """Write the checkpoint to a file, in the format that the file's suffix names.

        The suffixes are .safetensors, .npz, .h5, PyTorch's .pt, .pth and .bin, and .ckpt. That is PyTorch's
        file for what came from PyTorch, and else a TensorFlow checkpoint's prefix. Weights that came from
        Keras 3 can also go to .weights.h5, .weights.json and .keras. A string that ends in a slash names a
        new folder, which gets the weights and the model's other files. Of a training state with a model's
        config, it gets only that model.

        The file is written whole or not at all. It is an error if a variable cannot be read, or if the format
        cannot hold a variable, a table, a vocabulary or plain values. With `partial`, those are left out. A
        file that the checkpoint is read from is never replaced.
        """
        # The formats are built on this module, so they can be imported only once it is loaded.
        from weightsvc._formats.export import export

        export(self, path, partial=partial)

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

    @property
    def _lookup(self) -> Lookup:
        """The index of the names under this view's scope, which is built on first use."""
        if not self._scope:
            return self._reader.lookup
        # This may take a download. Python 3.11's cached_property would make all other instances wait for it.
        if self._scoped_lookup is None:
            self._scoped_lookup = Lookup(self._reader.entries, self._scope)
        return self._scoped_lookup

    def _is_closed(self) -> bool:
        return self._closed or (self._parent is not None and self._parent._is_closed())


class _Files(Mapping[str, bytes]):
    """What `Checkpoint.files` returns: a mapping that reads a file only when it is looked up."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def __getitem__(self, path: str) -> bytes:
        variable = self._find(path)
        if variable is None:
            raise no_such_file(path, self, label_of(self._checkpoint))
        return variable[...].tobytes()

    def __contains__(self, path: object) -> bool:
        return self._find(path) is not None

    # Mapping's own `get` would search for near matches on every miss.
    def get(self, path: str, default: Any = None) -> Any:
        return self.__getitem__(path) if path in self else default

    def __iter__(self) -> Iterator[str]:
        return iter(files_of(self._checkpoint))

    def __len__(self) -> int:
        return len(files_of(self._checkpoint))

    def __repr__(self) -> str:
        return f"<files of {label_of(self._checkpoint)}: {list(self)}>"

    def _find(self, path: object) -> Variable | None:
        """Return the variable that holds a file, without listing the others."""
        if not isinstance(path, str):
            return None
        name = stored_name(path)
        variable: Variable | None = self._checkpoint.get(name)
        # A key or an alias finds a variable too, but is no path.
        if variable is None or variable.name != name or not _can_be_file(variable._entry):
            return None
        return variable


# Reading.


def read_selections(wanted: Sequence[tuple[Variable, Selection]]) -> list[Array]:
    """Return the values of each selection, in order.

    The variables may belong to different checkpoints. Each Reader gets its requests in one call, so that it
    can merge them and run them in parallel.
    """
    # The requests to each reader, by their position in `wanted`.
    batches: dict[Reader, dict[int, Request]] = {}
    for position, (variable, selection) in enumerate(wanted):
        _check_readable(variable)
        batches.setdefault(variable._checkpoint._reader, {})[position] = Request(variable._entry, selection)
    results: dict[int, Array] = {}
    for reader, batch in batches.items():
        arrays = reader.read(list(batch.values()))
        results.update(zip(batch, arrays, strict=True))
    return [results[position] for position in range(len(wanted))]


def read_into(wanted: Sequence[tuple[Variable, Selection, Array]]) -> None:
    """Put the values of each selection into an array of its shape and dtype, as `read_selections` reads them.

    If this raises, the arrays may hold anything.
    """
    batches: dict[Reader, list[tuple[Request, Array]]] = {}
    for variable, selection, out in wanted:
        _check_readable(variable)
        batch = batches.setdefault(variable._checkpoint._reader, [])
        batch.append((Request(variable._entry, selection), out))
    for reader, batch in batches.items():
        reader.fill(batch)


def read_whole(variables: Iterable[Variable]) -> list[Array]:
    """Return all values of each variable, read in one batch."""
    return read_selections([(variable, select_all(variable.shape)) for variable in variables])


def _check_readable(variable: Variable) -> None:
    checkpoint, entry = variable._checkpoint, variable._entry
    if checkpoint._is_closed():
        raise UnavailableError(f"Cannot read {entry.name!r}: {label_of(checkpoint)} has been closed.")
    if why := why_unreadable(variable):
        raise FormatError(f"Cannot read {entry.name!r} in {label_of(checkpoint)}: {why}.")


# What the rest of weightsvc may know about a Variable.


def checkpoint_of(variable: Variable) -> Checkpoint:
    """Return the checkpoint or scope that the variable was taken from."""
    return variable._checkpoint


def full_name_of(variable: Variable) -> str:
    """Return the variable's name in the whole checkpoint, even if it was taken from a scope."""
    return variable._entry.name


def aliases_of(variable: Variable) -> tuple[str, ...]:
    """Return the further names that find the variable, beside its name and its key."""
    return variable._entry.aliases


def dtype_of(variable: Variable) -> str:
    """Return the name of the variable's dtype. Unlike `variable.dtype`, this never imports ml_dtypes."""
    return variable._entry.dtype


def why_unreadable(variable: Variable) -> str | None:
    """Return a clause that says why a variant has no values to read, or None for any other variable."""
    entry = variable._entry
    if entry.dtype != VARIANT:
        return None
    return entry.why_unreadable or "it is a variant tensor, a TensorFlow object with no array form"


def itemsize_of(variable: Variable) -> int:
    """Return the bytes of one element. For a string, this is an estimate by which reads are batched."""
    return variable._entry.itemsize


def nbytes_of(variable: Variable) -> int:
    """Return the bytes of all values, or 0 for strings, whose size is unknown until they are read."""
    return variable._entry.nbytes or 0


def boxes_of(variable: Variable) -> tuple[Box, ...]:
    """Return the parts in which the variable was saved, as boxes."""
    return variable._entry.parts


def chunks_of(variable: Variable) -> Iterable[tuple[Box, bytes]] | None:
    """Return the box and digest of each of the variable's chunks, or None if it is not in a registry."""
    return variable._checkpoint._reader.chunks_of(variable._entry)


def digests_of(variable: Variable) -> Sequence[Sequence[bytes]] | None:
    """Return the digests of each part's chunks, or None if the variable is not in a registry."""
    return variable._checkpoint._reader.digests_of(variable._entry)


def is_quantised(variable: Variable) -> bool:
    """Return whether the variable's values have a meaning only together with scales.

    Some formats mark such variables. For the others, quantised.py goes by what lies beside them.
    """
    entry = variable._entry
    if naming.QUANTISED in entry.aliases:
        return True
    return may_be_quantised(entry) and entry.name in variable._checkpoint._reader.quantised_names


def marks_of(variable: Variable) -> tuple[str, ...]:
    """Return the aliases that describe the variable's values, and so must stay when it is renamed.

    There is one such alias, which marks quantised values. A manifest has no other place for that fact.
    """
    return (naming.QUANTISED,) if naming.QUANTISED in variable._entry.aliases else ()


def standalone_entry(variable: Variable) -> Entry:
    """Return the Entry under which the variable is saved when its checkpoint or scope is saved.

    A variable of a scope loses the scope's prefix, and the other names that it had in its file.
    """
    entry = variable._entry
    if variable.name == entry.name:
        return entry
    return dataclasses.replace(entry, name=variable.name, key=variable.name, aliases=marks_of(variable))


@dataclass(frozen=True)
class Listing:
    """A variable as `weightsvc ls --json` and the REST API list it."""

    name: str
    key: str
    dtype: str
    shape: Shape
    parts: list[dict[str, Shape]]
    # In bytes, or None for strings.
    size: int | None


def listing_of(variable: Variable) -> Listing:
    entry = variable._entry
    parts = [{"offset": part.offset, "shape": part.shape} for part in entry.parts]
    return Listing(entry.name, entry.key, entry.dtype, entry.shape, parts, entry.nbytes)


# What the rest of weightsvc may know about a Checkpoint.


def reader_of(checkpoint: Checkpoint) -> Reader:
    return checkpoint._reader


def label_of(checkpoint: Checkpoint) -> str:
    """Return what messages call the checkpoint: its path or ref, and its scope if it has one."""
    label = checkpoint._reader.label
    return f"scope {checkpoint._scope!r} of {label}" if checkpoint._scope else label


def scope_of(checkpoint: Checkpoint) -> str:
    """Return the prefix that `Checkpoint.scope` has removed, or "" for a whole checkpoint."""
    return checkpoint._scope


def whole_of(checkpoint: Checkpoint) -> Checkpoint:
    """Return the whole checkpoint that a scope was taken from. For a whole one, that is itself."""
    while checkpoint._parent is not None:
        checkpoint = checkpoint._parent
    return checkpoint


def origin_of(checkpoint: Checkpoint) -> str | None:
    """Return the file format whose conventions the variables' keys follow, such as "safetensors".

    A scope has None, because its variables no longer make up such a file.
    """
    return None if checkpoint._scope else checkpoint._reader.origin


def sources_of(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Return where the checkpoint's values come from: paths, and versions as REGISTRY/MODEL:NUMBER."""
    return checkpoint._reader.sources


def with_sources(checkpoint: Checkpoint, sources: Iterable[str]) -> Checkpoint:
    """Set what `sources_of` returns for a newly opened checkpoint, and return that checkpoint."""
    checkpoint._reader.sources = tuple(dict.fromkeys(sources))
    return checkpoint


def variables_by_key(checkpoint: Checkpoint, *, hidden: bool = True) -> dict[str, Variable]:
    """Return the variables by the names that their file used. For a scope, those outside it are included."""
    entries = checkpoint._reader.entries
    return {entry.key: Variable(checkpoint, entry) for entry in entries if hidden or not entry.hidden}


def hidden_variables(checkpoint: Checkpoint) -> list[Variable]:
    """Return the variables that iteration leaves out: they hold a model's config, files and the like."""
    return [Variable(checkpoint, entry) for entry in checkpoint._lookup.hidden.values()]


def assets_of(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return by name the hidden variables that hold a Keras model's assets, such as its vocabularies."""
    return hidden_under(checkpoint, naming.ASSETS_SCOPE)


def attributes_of(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return by name the hidden variables that hold the attributes of an HDF5 file."""
    return hidden_under(checkpoint, naming.ATTRIBUTES_SCOPE)


def hidden_under(checkpoint: Checkpoint, scope: str) -> dict[str, Variable]:
    """Return the hidden variables that lie under a scope, by their whole names."""
    hidden = checkpoint._lookup.hidden
    return {name: Variable(checkpoint, hidden[name]) for name in hidden if naming.relative_to(name, scope)}


def files_of(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return by path the hidden variables that hold `Checkpoint.files`. A scope has none.

    The paths may come from an untrusted source, so pass them to `check_paths` before writing to them.
    """
    files = {}
    for name, entry in checkpoint._lookup.hidden.items():
        path = naming.relative_to(name, naming.VERSION_FILES_SCOPE)
        if path and _can_be_file(entry):
            files[path] = Variable(checkpoint, entry)
    return files


def _can_be_file(entry: Entry) -> bool:
    return entry.hidden and entry.dtype == "uint8" and len(entry.shape) == 1


def files_left_by(checkpoint: Checkpoint) -> Sequence[str]:
    """Return the paths in the checkpoint's folder that were not taken into `Checkpoint.files`."""
    return checkpoint._reader.files_left
