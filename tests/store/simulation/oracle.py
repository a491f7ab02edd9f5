"""What a registry and its backup must show. Each method asserts one promise of the manual.

The oracle sees what a user sees: how operations end, the listings, the values, and the report of `check`.
"""

import itertools
from typing import NamedTuple

import weightsvc
from tests.store.simulation.faults import clock
from tests.store.simulation.model import Circumstances, ImpossibleError, State
from tests.store.simulation.operations import (
    BackUp,
    Check,
    Collect,
    Read,
    Recover,
    RollBack,
    Save,
    assert_right_bytes,
    command,
)

_DEFAULT_GRACE_DAYS = 7


class Listed(NamedTuple):
    tags: list[str]
    metadata: dict


def listing_of(path):
    """Return the tags and the metadata of each version in a registry, by ref."""
    registry = weightsvc.connect(path)
    versions = [version for model in registry.models() for version in registry.versions(model)]
    return {f"{v.model}:{v.number}": Listed(sorted(v.tags), v.metadata) for v in versions}


def read_versions(path, versions):
    """Read every variable of these versions, and assert that no byte is wrong.

    It returns the names of the variables that raise an error, by ref. None stands for a version that cannot
    even be opened.
    """
    registry = weightsvc.connect(path)
    failed = {}
    for ref, weights in versions.items():
        expected = weights.values()
        try:
            checkpoint = registry.open(ref)
            assert set(checkpoint) == set(expected), f"{ref} has the variables {list(checkpoint)}."
        except weightsvc.WeightsvcError:
            failed[ref] = None
            continue
        for name, value in expected.items():
            try:
                assert_right_bytes(checkpoint[name][...], value, f"{name} of {ref} in {path.name}")
            except weightsvc.WeightsvcError:
                failed.setdefault(ref, []).append(name)
    return failed


class Oracle:
    def __init__(self, directory, grace):
        self._registry, self._backup = directory / "registry", directory / "backup"
        self._grace_hours = 24 * (_DEFAULT_GRACE_DAYS if grace is None else grace)
        # The damage that the registry has now, if any.
        self.flip = None
        self.freed_until = -1
        # The states that explain all that was seen. They list the same, but a tag's trail may differ.
        self._states = [State()]
        # The states that the registry has been in since the last finished backup began.
        self._states_since_backup = []
        self.has_backup = False
        # The refs that were damaged in the registry since then, and those that the backup has had whole.
        self._damaged_since_backup = set()
        self._whole_in_backup = set()

    @property
    def state(self):
        return self._states[0]

    def judge(self, outcomes):
        """Assert all that must hold after some operations have run side by side."""
        for outcome in outcomes:
            assert outcome.end != "crashed", outcome.result
            if isinstance(outcome.operation, Collect):
                self.freed_until = clock.hours - self._grace_hours
        passed_states = self._assert_some_order_explains(outcomes)

        backups = [outcome.end for outcome in outcomes if isinstance(outcome.operation, BackUp)]
        if "done" in backups:
            self.has_backup, self._states_since_backup = True, []
            self._damaged_since_backup = set()
        self.assert_versions_are_readable()
        self._states_since_backup += passed_states
        if backups and self.has_backup:
            self.assert_backup_is_whole()

    def assert_versions_are_readable(self):
        """Assert that each version gives its bytes, or an error that the flip explains and `check` names."""
        failed = read_versions(self._registry, self.state.live)
        self._damaged_since_backup.update(failed)
        if not failed:
            return
        assert self._flip_explains(failed), f"Nothing explains that these cannot be read: {failed}"
        checked = command("check", registry=self._registry)
        assert checked.status == 1, f"check finds nothing, but these cannot be read: {failed}"
        if self.flip.place == "catalog":
            return
        assert checked.report, checked.errors
        named = dict.fromkeys(checked.report["unreadable"]) | checked.report["damaged"]
        for ref, names in failed.items():
            is_named = ref in named and (named[ref] is None or set(names or ()) <= set(named[ref]))
            assert is_named, f"check names {named}, but these cannot be read: {failed}"

    def assert_backup_is_whole(self):
        """Assert that the backup is the registry at one moment, no older than the last finished backup.

        A version may be damaged there only if it was so in the registry before the backup had it.
        """
        listing = listing_of(self._backup)
        excused = self._damaged_since_backup - self._whole_in_backup
        states = [state for state in self._states_since_backup if _agrees(state, listing, bool(excused))]
        assert states, f"The backup lists {listing}, which the registry has not since it was backed up."
        failed = read_versions(self._backup, states[0].live)
        assert failed.keys() <= excused, f"These cannot be read in the backup: {failed}"
        self._whole_in_backup = states[0].live.keys() - failed.keys()

    def assert_is_intact(self, path):
        checked = command("check", registry=path)
        assert checked.status == 0, f"check finds damage in {path.name}: {checked}"

    def assert_nothing_is_destroyed(self, path, wanted):
        """Assert that a registry holds these weights, under whatever refs."""
        listing = listing_of(path)
        for weights in wanted:
            refs = [ref for ref, listed in listing.items() if listed.metadata == weights._asdict()]
            assert refs, f"No version in {path.name} holds {weights}."
            failed = read_versions(path, dict.fromkeys(refs, weights))
            assert not failed, f"These cannot be read in {path.name}: {failed}"

    def _assert_some_order_explains(self, outcomes):
        """Assert that the registry is as if the operations had run one by one, each whole or not at all.

        It returns the states through which the registry may have passed.
        """
        listing = listing_of(self._registry)
        circumstances = Circumstances(clock.hours, self.freed_until, set(listing))
        # A catalog that is rebuilt without a version's manifest cannot know its metadata.
        may_lack_metadata = self.flip is not None and self.flip.place == "manifest"
        final_states, passed_states = [], []
        for start, order in itertools.product(self._states, itertools.permutations(outcomes)):
            paths = [[start]]
            for outcome in order:
                paths = [
                    [*path, state]
                    for path in paths
                    for state in self._states_after(path[-1], outcome, outcomes, circumstances)
                ]
            for path in paths:
                if _agrees(path[-1], listing, may_lack_metadata):
                    passed_states += path
                    if path[-1] not in final_states:
                        final_states.append(path[-1])
        assert final_states, f"No order of the last operations leads from {self.state} to {listing}."
        self._states = final_states
        return passed_states

    def _states_after(self, state, outcome, company, circumstances):
        """Return the states that an operation can have left, given how it ended."""
        operation, end, result = outcome
        states = []
        if end == "killed":
            states.append(state)
        elif end == "refused":
            if not (state.may_refuse(operation, circumstances) or self._is_excused(outcome, company)):
                return []
            states.append(state)
            # Only gc works in stages, and may have deleted versions before it stops.
            if not isinstance(operation, Collect):
                return states
        try:
            return [*states, state.after(operation, result if end == "done" else None, circumstances)]
        except ImpossibleError:
            return states

    def _is_excused(self, refusal, company):
        """Return whether the flip, or an operation that ran beside it, explains a refusal."""
        operation, _, error = refusal
        others = [outcome.operation for outcome in company if outcome is not refusal]
        if isinstance(operation, RollBack) and isinstance(error, weightsvc.ConflictError) and others:
            return True
        expires_pushes = any(isinstance(other, Collect) and other.expire_hours == 0 for other in others)
        if isinstance(operation, Save) and isinstance(error, weightsvc.NotFoundError) and expires_pushes:
            return True
        if self.flip is None:
            return False
        if self.flip.place in ("journal", "catalog"):
            return True
        return isinstance(operation, Read | Collect | BackUp | Check | Recover)

    def _flip_explains(self, failed):
        """Return whether these failures, as `read_versions` returns them, lie in what the flip has hit."""
        match self.flip and self.flip.place:
            case "pack data":
                # Only variables of one name share a chunk, or are patches of one another.
                if None in failed.values():
                    return False
                return len({name for names in failed.values() for name in names}) == 1
            case "manifest":
                return len({self.state.live[ref] for ref in failed}) == 1
            case "pack index":
                return self.flip.has_lost_catalog
            case "catalog":
                return True
        return False


def _agrees(state, listing, may_lack_metadata=False):
    """Return whether a listing shows exactly the versions and tags of a state."""
    if listing.keys() != state.live.keys():
        return False
    for ref, (tags, metadata) in listing.items():
        if tags != state.tags_of(ref):
            return False
        if metadata != state.live[ref]._asdict() and (metadata or not may_lack_metadata):
            return False
    return True
