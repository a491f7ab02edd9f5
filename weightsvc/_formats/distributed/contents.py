"""Joining what the metadata lists into tensors, and into the nest that was flattened to save them.

Ranks that write their own metadata do not agree on who saves what. So each also saves all that is not
sharded, and PyTorch gives each rank its own copy back. Equal copies are one value here. Copies that differ,
such as the states of random generators, are kept under `rank_0`, `rank_1` and so on, so that none is taken
for that of all ranks.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from weightsvc._base.errors import CorruptionError
from weightsvc._base.limits import MAX_PICKLE_OPCODES
from weightsvc._base.names import FLATTENED
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault, whole
from weightsvc._checkpoint.flattened import Path, unflattened
from weightsvc._checkpoint.nests import ABSENT, Foreign, Leaf, replace_leaves
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.distributed.chunks import Chunk, Chunks, digest_of, read_chunk
from weightsvc._formats.distributed.metadata import KIND, Chunked, Item
from weightsvc._formats.headers import parsing
from weightsvc._formats.pytorch.reader import (
    ORIGIN,
    Saved,
    hidden_tensors,
    tensors_of,
    warn_of_objects,
)
from weightsvc._formats.tensors import Tensor, TensorReader, Values, is_numeric, variant
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch


def reader_of_ranks(label: str, ranks: Sequence[Mapping[str, Item]], beside: Sequence[Saved]) -> Reader:
    """Return the reader of what each file of metadata lists, and of the files `beside` the chunks."""
    by_key: dict[str, dict[int, Item]] = defaultdict(dict)
    for rank, items in enumerate(ranks):
        for key, item in items.items():
            by_key[key][rank] = item
    contents = _Contents(label)
    with parsing(label, KIND):
        for key, copies in by_key.items():
            contents.add(key, copies)
        nest = _nest_of(contents.values)
    storage: Iterable[File | Stretch] = _data_files(ranks)
    for saved in beside:
        contents.tensors += tensors_of(saved)
        contents.other_classes += saved.contents.other_classes
        storage = itertools.chain(storage, saved.storages.values())
    warn_of_objects(label, contents.other_classes)
    hidden = [*hidden_tensors(beside, nest), Tensor(FLATTENED, "uint8", (0,))]
    return TensorReader(label, ORIGIN, contents.tensors, storage, hidden=hidden)


def _data_files(ranks: Sequence[Mapping[str, Item]]) -> Iterator[File]:
    for items in ranks:
        for _, stored in items.values():
            stretches = stored.chunks.values() if isinstance(stored, Chunked) else [stored]
            yield from (stretch.file for stretch in stretches)


class _Contents:
    """Collects the tensors, and what stands for each value in the nest."""

    def __init__(self, label: str) -> None:
        self.tensors: list[Tensor] = []
        self.values: list[tuple[Path, Any]] = []
        self.other_classes: list[str] = []
        self._label = label
        self._chunks = Chunks()
        self._plain_size = 0
        # Most tensors are split like many others.
        self._tiling_fault = functools.cache(tiling_fault)

    def add(self, key: str, copies: Mapping[int, Item]) -> None:
        """Add a value, given what each rank lists under its key."""
        [first, *_] = copies.values()
        stored = [item.stored for item in copies.values()]
        if (joined := self._joined(key, stored)) is not None:
            self._add(key, Item(first.path, joined))
        elif all(map(_is_whole, stored)):
            for rank, item in copies.items():
                self._add(f"rank_{rank}.{key}", Item((f"rank_{rank}", *item.path), item.stored), key)
        else:
            self._add_unreadable(key, first.path, (), "the ranks saved different values for one part of it")

    def _joined(self, key: str, copies: Sequence[Chunked | Stretch]) -> Chunked | Stretch | None:
        """Return the one value that the ranks saved together, or None if they contradict each other."""
        first = copies[0]
        if len(copies) == 1:
            return first
        if isinstance(first, Stretch):
            digests = {digest_of(copy) if isinstance(copy, Stretch) else None for copy in copies}
            return first if len(digests) == 1 else None
        by_box: dict[Box, list[Stretch]] = defaultdict(list)
        for copy in copies:
            if not isinstance(copy, Chunked) or (copy.dtype, copy.shape) != (first.dtype, first.shape):
                return None
            for box, stretch in copy.chunks.items():
                by_box[box].append(stretch)
        for box, stretches in by_box.items():
            if len(stretches) == 1:
                continue
            if len({self._chunks.fingerprint(each, key, box.offset) for each in stretches}) > 1:
                return None
        return first._replace(chunks={box: stretches[0] for box, stretches in by_box.items()})

    def _add(self, key: str, item: Item, saved_key: str | None = None) -> None:
        if isinstance(item.stored, Stretch):
            self._add_plain_value(key, item.path, item.stored)
            return
        dtype, shape, chunks = item.stored
        if not is_numeric(dtype):
            self._add_unreadable(key, item.path, shape, f"its dtype {dtype:.40} has no array form")
            return
        values: dict[Box, Values] | None = None
        if 0 not in shape:
            parts = tuple(sorted(chunks))
            if fault := self._tiling_fault(shape, parts):
                raise CorruptionError(
                    f"The chunks of {key!r:.200} in {self._label} do not make up its shape {shape}: {fault}. "
                    "Copy the files of every rank, and those of no other save."
                )
            values = {
                box: Chunk(self._chunks, chunks[box], saved_key or key, dtype, box.offset) for box in parts
            }
        self.tensors.append(Tensor(key, dtype, shape, values, key.replace(".", "/")))
        self.values.append((item.path, Leaf(key)))

    def _add_unreadable(self, key: str, path: Path, shape: Shape, why: str) -> None:
        self.tensors.append(variant(key, shape, why, key.replace(".", "/")))
        self.values.append((path, Foreign("a tensor")))

    def _add_plain_value(self, key: str, path: Path, stretch: Stretch) -> None:
        saved = read_chunk(stretch)
        self.other_classes += saved.contents.other_classes
        nest = saved.contents.nest

        def full_key(inner_key: str) -> str:
            # One of NumPy's arrays is saved in no container, and needs no key of its own.
            return key if isinstance(nest, Leaf) else f"{key}.{inner_key}"

        def renamed(node: Any) -> Any:
            return dataclasses.replace(node, name=full_key(node.name)) if isinstance(node, Leaf) else node

        for tensor in tensors_of(saved):
            own_key = full_key(tensor.key)
            self.tensors.append(tensor._replace(key=own_key, name=own_key.replace(".", "/")))
        self._plain_size += saved.contents.size
        is_too_large = self._plain_size > MAX_PICKLE_OPCODES
        self.values.append((path, ABSENT if is_too_large else replace_leaves(nest, renamed)))


def _is_whole(stored: Chunked | Stretch) -> bool:
    return isinstance(stored, Stretch) or 0 in stored.shape or list(stored.chunks) == [whole(stored.shape)]


def _nest_of(values: Sequence[tuple[Path, Any]]) -> Any:
    """Return the nest that was saved, or ABSENT if one of its values is beyond the limits."""
    if any(value is ABSENT for _, value in values):
        return ABSENT
    return unflattened(
        values,
        is_tensor=lambda value: isinstance(value, Leaf),
        clash=lambda path: MalformedError(f"{path!r:.200} has the place of other values"),
    )
