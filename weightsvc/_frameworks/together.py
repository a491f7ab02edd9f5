"""Saving a model or a nest that is sharded over several processes, all of which call `save`.

No values pass between the processes. They agree on one writer for each shard, and each sends its own to the
registry, as _registry/shares.py describes. Rank 0 commits. After each step the ranks compare how it went, so
that an error on one is raised on all.
"""

import dataclasses
import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import NEST
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.boxes import Box, tiling_fault, whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    hidden_variables,
    label_of,
    origin_of,
    read_selections,
    sources_of,
    standalone_entry,
)
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import Values, checkpoint_from_entries, checkpoint_from_values
from weightsvc._checkpoint.nests import Leaf, encode_nest, merge_nests, nest_entries, nest_of
from weightsvc._checkpoint.partial import leave_out, unreadable_in
from weightsvc._checkpoint.reader import Entry
from weightsvc._checkpoint.selection import select_all, split
from weightsvc._frameworks.capture import capture
from weightsvc._frameworks.nests.walking import NestWalk
from weightsvc._frameworks.table import framework_of
from weightsvc._registry.backend import Backend
from weightsvc._registry.chunking import CHUNK_BYTES, digest_of
from weightsvc._registry.refs import Ref, within_parent_limits
from weightsvc._registry.shares import Upload, begin_upload, commit_shares, send_share
from weightsvc._restore.framework import ProcessGroup
from weightsvc._restore.ranks import fail_together

_Result = TypeVar("_Result")


class _Shard(NamedTuple):
    """A part of a variable that this rank holds."""

    entry: Entry
    box: Box

    @property
    def nbytes(self) -> int:
        return math.prod(self.box.shape) * self.entry.itemsize

    @property
    def fingerprint(self) -> int:
        """64 bits that are the same on every rank that holds this shard."""
        identity = (self.entry.name, None if _is_attachment(self.entry) else self.box)
        return int.from_bytes(digest_of(ascii(identity).encode())[:8])


class _Holdings(NamedTuple):
    """What a rank tells the others before anything is written."""

    # The model to which it was told to save.
    model: str
    # The fingerprints of its shards. They are an array, since every rank goes through those of all ranks.
    fingerprints: Array
    # The digests of the integers that it has whole, by name.
    integers: dict[str, bytes]
    # The digest of its nest, or None if it stores none.
    nest: bytes | None


def save_together(
    group: ProcessGroup,
    what: object,
    backend: Backend,
    to: Ref,
    complete: Callable[[Checkpoint], Checkpoint],
    metadata: Mapping[str, Any] | None,
    parents: Callable[[], Sequence[str] | None],
    *,
    partial: bool,
) -> int:
    """Store the shards of all ranks as one version, and return its number on every rank.

    Args:
        complete: Adds the probe and the files. Every rank calls it, since a probe runs the sharded model.
        metadata: That of the version. Only rank 0's counts.
        parents: Returns those that the user has named, if any. Only rank 0 calls it.
    """
    captured = fail_together(group, "save", lambda: capture(what, may_lack_shards=True, may_view=True))

    def prepare() -> tuple[Checkpoint, list[_Shard], _Holdings]:
        own = complete(captured)
        own = leave_out(own, unreadable_in(own), "save", partial=partial)
        shards = _shards_of(own)
        fingerprints = np.array([shard.fingerprint for shard in shards], np.uint64)
        nest = _digest_of_values(own[NEST]) if NEST in own else None
        return own, shards, _Holdings(to.model, fingerprints, _integers_in(what, own), nest)

    own, shards, holdings = fail_together(group, "save", prepare)
    of_all_ranks = group.all_gather(holdings)
    _require_agreement(of_all_ranks)
    # Ranks may have keys of their own, such as "rng3". Rank 0 then stores a nest that has those of all.
    same_nests = len({each.nest for each in of_all_ranks}) == 1
    nests = [] if same_nests else group.gather(_encoded_nest(own))

    def begin() -> Upload:
        check_metadata({} if metadata is None else metadata)
        named = parents()
        if named is None:
            named = within_parent_limits(sources_of(own))
        return begin_upload(backend, to.model, named)

    upload = _on_rank_0(group, begin)

    def send() -> bytes:
        holders = _holders_of(holdings.fingerprints, [each.fingerprints for each in of_all_ranks])
        values = _values_of(own, _written_by(group.rank, shards, holders))
        if not same_nests:
            values = {entry: each for entry, each in values.items() if entry.name != NEST}
        if nests:
            values |= nest_entries(functools.reduce(merge_nests, map(_decoded_nest, nests)))
        return send_share(backend, upload, checkpoint_from_entries(label_of(own), values))

    shares = group.gather(fail_together(group, "save", send))

    def commit() -> int:
        return commit_shares(backend, upload, shares, to.selector, metadata, origin_of(own)).number

    return _on_rank_0(group, commit)


# Choosing a writer for each shard.


def _variables_of(checkpoint: Checkpoint) -> list[Variable]:
    return [*checkpoint.values(), *hidden_variables(checkpoint)]


def _shards_of(own: Checkpoint) -> list[_Shard]:
    entries = map(standalone_entry, _variables_of(own))
    return [_Shard(entry, box) for entry in entries for box in entry.parts]


def _holders_of(own: Array, by_rank: Sequence[Array]) -> list[tuple[int, ...]]:
    """Return for each of this rank's fingerprints the ranks that have it, in ascending order."""
    fingerprints = np.concatenate(by_rank)
    ranks = np.repeat(np.arange(len(by_rank)), [len(each) for each in by_rank])
    order = np.argsort(fingerprints, kind="stable")
    fingerprints, ranks = fingerprints[order], ranks[order]
    starts, ends = np.searchsorted(fingerprints, own, "left"), np.searchsorted(fingerprints, own, "right")
    return [tuple(ranks[start:end].tolist()) for start, end in zip(starts, ends, strict=True)]


def _written_by(rank: int, shards: Sequence[_Shard], holders: Sequence[tuple[int, ...]]) -> list[_Shard]:
    """Return the shards that this rank writes. Ranks that hold the same ones come to the same choice.

    The large shards are dealt out evenly among their holders. A small one is written by its first holder,
    so that what may differ between ranks, such as a loss or a normalization's statistics, all comes from one.
    """
    written = []
    to_deal: dict[tuple[int, ...], list[_Shard]] = defaultdict(list)
    for shard, ranks in zip(shards, holders, strict=True):
        if shard.nbytes >= CHUNK_BYTES and not _is_attachment(shard.entry):
            to_deal[ranks].append(shard)
        elif ranks[0] == rank:
            written.append(shard)
    for ranks, dealt in to_deal.items():
        loads = [(0, holder) for holder in ranks]
        for shard in sorted(dealt, key=lambda shard: (-shard.nbytes, shard.entry.name, shard.box)):
            load, writer = loads[0]
            heapq.heapreplace(loads, (load + shard.nbytes, writer))
            if writer == rank:
                written.append(shard)
    return written


def _values_of(own: Checkpoint, shards: Sequence[_Shard]) -> dict[Entry, Values]:
    """Return the entries with only these shards. One that has none stays, so that its shape is compared."""
    boxes: dict[str, list[Box]] = defaultdict(list)
    for shard in shards:
        boxes[shard.entry.name].append(shard.box)
    values: dict[Entry, Values] = {}
    for variable in _variables_of(own):
        entry = standalone_entry(variable)
        if entry.name in boxes or not _is_attachment(entry):
            values[dataclasses.replace(entry, parts=tuple(boxes[entry.name]))] = variable
    return values


def _is_attachment(entry: Entry) -> bool:
    """Tell whether a variable is hidden and not sharded, like a config. Its size may differ between ranks."""
    return entry.hidden and entry.parts == (whole(entry.shape),)


def _encoded_nest(own: Checkpoint) -> Array:
    """Return this rank's nest as it is stored. Where the names say it all, return a nest of those."""
    if NEST in own:
        return own[NEST][...]
    return encode_nest({name: Leaf(name, "array") for name in own})


def _decoded_nest(encoded: Array) -> Any:
    return nest_of(checkpoint_from_values({}, hidden={NEST: encoded}))


# Checking that the ranks agree.


def _integers_in(what: object, own: Checkpoint) -> dict[str, bytes]:
    """Return the digests of the integers in a nest or a pytree that are not sharded, such as a PRNG key."""
    names: list[str] = []
    if isinstance(what, NestWalk):
        names = [name for name, member in what.members.items() if name in own and not member.framework]
    elif (framework := framework_of(what)) and not framework.is_in_place:
        names = list(own)
    digests = {}
    for name in names:
        entry = standalone_entry(own[name])
        if entry.dtype.startswith(("int", "uint")) and not tiling_fault(entry.shape, entry.parts):
            digests[name] = _digest_of_values(own[name])
    return digests


def _digest_of_values(variable: Variable) -> bytes:
    """Return a digest of all values, of which only a few are in memory at a time."""
    pieces = split(select_all(variable.shape), CHUNK_BYTES)
    return digest_of(b"".join(digest_of(read_selections([(variable, each)])[0].tobytes()) for each in pieces))


def _require_agreement(by_rank: Sequence[_Holdings]) -> None:
    """Raise if the ranks differ in their target, or in integers of which only one copy is stored."""
    first: dict[str, bytes] = {}
    for rank, holdings in enumerate(by_rank):
        if holdings.model != by_rank[0].model:
            raise MismatchError(
                f"Cannot save to {holdings.model!r} on rank {rank} and to {by_rank[0].model!r} on "
                "rank 0: the shards of all ranks make one version. Name the same model on every rank."
            )
        for name, digest in holdings.integers.items():
            if first.setdefault(name, digest) != digest:
                raise MismatchError(
                    f"Cannot save {name!r}: it is not sharded, yet rank {rank} has another value than an "
                    f"earlier one. Make them equal, or put the rank into the key, as in 'rng{rank}'."
                )


# Failing together.


def _on_rank_0(group: ProcessGroup, work: Callable[[], _Result]) -> _Result:
    """Do `work` on rank 0, and return its result or raise its error on every rank."""
    own = fail_together(group, "save", lambda: work() if group.rank == 0 else None)
    result: _Result = group.all_gather(own)[0]
    return result
