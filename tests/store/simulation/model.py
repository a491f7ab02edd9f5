"""What each operation means, as changes to plain dicts. This is the manual's word, and knows no store."""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.store.simulation.operations import Collect, Delete, Read, RollBack, Save, Tag, Undelete, Weights


class Deleted(NamedTuple):
    weights: Weights
    tags: list[str]
    hour: int


class Circumstances(NamedTuple):
    """What the meaning of an operation depends on, besides the state."""

    hour: int
    # gc may have freed the versions that were deleted up to this hour.
    freed_until: int
    # The refs that the registry lists afterwards, which shows how much a gc has deleted.
    listed: set[str]


class ImpossibleError(Exception):
    """An operation cannot have ended as it did in this state."""


def _require(condition):
    if not condition:
        raise ImpossibleError


def model_of(ref):
    return ref.partition(":")[0]


@dataclass
class State:
    """A registry. Versions are named by refs such as "net:3", and tags by pairs of a model and a name."""

    live: dict[str, Weights] = field(default_factory=dict)
    deleted: dict[str, Deleted] = field(default_factory=dict)
    last_numbers: dict[str, int] = field(default_factory=dict)
    # The versions at which each tag has been, with the present one last. None stands for no version.
    trails: dict[tuple[str, str], list[str | None]] = field(default_factory=dict)

    def tags_of(self, ref):
        return sorted(tag for (_, tag), trail in self.trails.items() if trail[-1] == ref)

    def after(self, operation, result, circumstances):
        """Return the state once an operation has taken effect. `result` is None where it is not known."""
        state = copy.deepcopy(self)
        match operation:
            case Save(model, weights, tag):
                state.last_numbers[model] = state.last_numbers.get(model, 0) + 1
                ref = f"{model}:{state.last_numbers[model]}"
                _require(result in (None, ref))
                state.live[ref] = weights
                if tag:
                    state._move(model, tag, ref)
            case Tag(ref, tag):
                _require(ref in state.live)
                state._move(model_of(ref), tag, ref)
            case RollBack(model, tag):
                ref = next((ref for ref in state._earlier(model, tag) if ref in state.live), None)
                _require(ref is not None and result in (None, ref))
                while state.trails[model, tag][-1] != ref:
                    state.trails[model, tag].pop()
            case Delete(ref):
                _require(ref in state.live)
                state._delete(ref, circumstances.hour)
            case Undelete(ref):
                _require(ref in state.deleted)
                state.live[ref], tags, _ = state.deleted.pop(ref)
                for tag in tags:
                    if state.trails[model_of(ref), tag][-1] is None:
                        state._move(model_of(ref), tag, ref)
            case Collect(keep_last=int(keep_last)):
                for ref in state._old_versions(keep_last):
                    if ref not in circumstances.listed:
                        state._delete(ref, circumstances.hour)
        return state

    def may_refuse(self, operation, circumstances):
        """Return whether an intact registry in this state has a reason to refuse an operation."""
        match operation:
            case Read(ref) | Tag(ref) | Delete(ref):
                return ref not in self.live
            case RollBack(model, tag):
                earlier = self._earlier(model, tag)
                return not earlier or earlier[0] not in self.live
            case Undelete(ref):
                return ref not in self.deleted or self.deleted[ref].hour <= circumstances.freed_until
        return False

    def _move(self, model, tag, ref):
        trail = self.trails.setdefault((model, tag), [None])
        if trail[-1] != ref:
            trail.append(ref)

    def _earlier(self, model, tag):
        """Return the other versions at which a tag has been, the most recent first."""
        trail = self.trails.get((model, tag), [None])
        return [ref for ref in reversed(trail) if ref not in (None, trail[-1])]

    def _delete(self, ref, hour):
        tags = self.tags_of(ref)
        for tag in tags:
            self._move(model_of(ref), tag, None)
        self.deleted[ref] = Deleted(self.live.pop(ref), tags, hour)

    def _old_versions(self, keep_last):
        """Return the versions that `gc --keep-last` may delete."""
        spared = set()
        for (model, tag), trail in self.trails.items():
            if trail[-1] is not None:
                spared.update([trail[-1], *self._earlier(model, tag)[:1]])
        for model, last_number in self.last_numbers.items():
            refs = [f"{model}:{number}" for number in range(1, last_number + 1)]
            spared.update([ref for ref in refs if ref in self.live][-keep_last:])
        return [ref for ref in self.live if ref not in spared]
