"""One `save` by several processes, which each hold only some shards. The first pools and stores them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from weightsvc._base.errors import MismatchError, UnavailableError, WeightsvcError
from weightsvc._checkpoint.boxes import Box, tiling_fault
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    label_of,
    origin_of,
    read_selections,
    sources_of,
    standalone_entry,
    with_sources,
)
from weightsvc._checkpoint.memory import Values, checkpoint_from_entries
from weightsvc._checkpoint.reader import Entry
from weightsvc._checkpoint.selection import select_box
from weightsvc._restore.framework import Team

_Result = TypeVar("_Result")


def save_as_team(team: Team, capture: Callable[[], Checkpoint], publish: Callable[[Checkpoint], int]) -> int:
    """Return the version's number to every member."""
    own = _together(team, capture)
    entries, senders = _merged(team.exchange([standalone_entry(variable) for variable in own.values()]))
    pooled: dict[Entry, Values] = {}
    for name, entry in entries.items():
        boxes = [box for box in entry.parts if senders[name][box] == team.rank]
        arrays = read_selections([(own[name], select_box(box)) for box in boxes])
        if received := team.collect(dict(zip(boxes, arrays, strict=True))):
            pooled[entry] = [received[senders[name][box]][box] for box in entry.parts]

    def published() -> int | None:
        if team.rank:
            return None
        whole = checkpoint_from_entries(label_of(own), pooled, origin_of(own))
        return publish(with_sources(whole, sources_of(own)))

    return int(team.exchange(_together(team, published))[0])


def _together(team: Team, work: Callable[[], _Result]) -> _Result:
    """If one member fails, all do. The others would otherwise wait for it."""
    try:
        result = work()
    except Exception as error:
        team.exchange((type(error) if isinstance(error, WeightsvcError) else UnavailableError, str(error)))
        raise
    for rank, failure in enumerate(team.exchange(None)):
        if failure:
            raise failure[0](f"Rank {rank} could not save: {failure[1]}")
    return result


def _merged(listings: Sequence[list[Entry]]) -> tuple[dict[str, Entry], dict[str, dict[Box, int]]]:
    """Return the whole variables, and for each of their parts the first rank that has it."""
    entries: dict[str, Entry] = {}
    senders: dict[str, dict[Box, int]] = {}
    for rank, listing in enumerate(listings):
        for entry in listing:
            first = entries.setdefault(entry.name, entry)
            if (first.shape, first.dtype) != (entry.shape, entry.dtype):
                raise MismatchError(
                    f"Cannot save {entry.name!r}: it is {entry.dtype} {entry.shape} on rank {rank}, but "
                    f"{first.dtype} {first.shape} on an earlier one."
                )
            for box in entry.parts:
                if 0 not in box.shape or box.shape == entry.shape:
                    senders.setdefault(entry.name, {}).setdefault(box, rank)
    for name, entry in entries.items():
        entries[name] = dataclasses.replace(entry, parts=tuple(sorted(senders.get(name, ()))))
        if fault := tiling_fault(entry.shape, entries[name].parts):
            raise MismatchError(f"Cannot save {name!r} from the shards of all ranks: {fault}.")
    return entries, senders
