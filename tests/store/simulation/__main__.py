"""Plays the story that a seed stands for: rounds of operations, between which faults strike.

    PYTHONHASHSEED=0 python -m tests.store.simulation --rounds 40 7:default 7:0

Each argument is a seed with a grace. test_simulation.py runs this as a program, so that it forks from a
process without threads.
"""

import argparse
import gc
import shutil
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random

from tests.store.simulation.faults import PLACES, clock, flip_a_bit, lose_catalog
from tests.store.simulation.operations import BackUp, Chooser, Collect, Recover, Undelete, User, command
from tests.store.simulation.oracle import Oracle, read_versions
from tests.store.simulation.workers import Outcome, Workers, seed_blob_names


class Story:
    def __init__(self, seed, grace, directory):
        self.log = []
        # Each part draws from its own generator, so a store that takes other steps meets much the same story.
        self._random = Random(f"faults {seed} {grace}")
        self._grace, self._directory = grace, directory
        self._registry, self._backup = directory / "registry", directory / "backup"
        self._chooser = Chooser(Random(f"operations {seed} {grace}"), grace)
        self._workers = Workers(directory, Random(f"steps {seed} {grace}"))
        self._oracle = Oracle(directory, grace)
        clock.hours = 0
        seed_blob_names(seed)

    def play(self, rounds):
        try:
            self._begin()
            for _ in range(rounds):
                self._strike()
                self._round(self._chooser.operations(self._oracle.state))
            self._end()
        finally:
            self._workers.close()

    def _begin(self):
        """Save the first versions in this process, so that the workers inherit the modules that it loads."""
        user = User(self._directory)
        saves = [self._chooser.save() for _ in range(3)]
        outcomes = [Outcome(save, "done", save.perform(user)) for save in saves]
        self.log += map(str, outcomes)
        self._oracle.judge(outcomes)
        self._oracle.assert_is_intact(self._registry)

    def _end(self):
        """Undelete what must still be there, and see that the registry and a last backup are whole."""
        if self._oracle.flip:
            self._repair()
        self._round([Collect(self._grace)], may_kill=False)
        for ref, deleted in self._oracle.state.deleted.items():
            if deleted.hour > self._oracle.freed_until:
                self._round([Undelete(ref)], may_kill=False)
        self._round([BackUp(self._grace)], may_kill=False)
        self._oracle.assert_is_intact(self._registry)
        self._oracle.assert_is_intact(self._backup)

    def _round(self, operations, *, may_kill=True):
        self._oracle.judge(self._run(operations, may_kill=may_kill))

    def _run(self, operations, *, may_kill):
        clock.hours += 1
        self.log.append(f"hour {clock.hours}")
        outcomes = self._workers.run(operations, may_kill=may_kill)
        self.log += [f"    {outcome}" for outcome in outcomes]
        return outcomes

    def _strike(self):
        """Perhaps let days pass, and perhaps do or undo damage. One bit at most is flipped at a time."""
        random, flip = self._random, self._oracle.flip
        if random.random() < 0.25:
            clock.hours += 24 * random.choice([1, 3, 6, 8])
        if flip is None and random.random() < 0.2:
            self._flip(random.choice(list(PLACES)))
        elif flip and random.random() < 0.25:
            self._repair()
        # With a damaged record, the catalog has the only copy of a change. `_drill` loses that too.
        elif random.random() < (0.3 if flip else 0.05) and not (flip and flip.place == "journal"):
            self._lose_catalog()
        elif flip is None and self._oracle.has_backup and random.random() < 0.1:
            self._flip_in_backup(random.choice(list(PLACES)))

    def _flip(self, place):
        flip = self._oracle.flip = flip_a_bit(self._registry, place, Random(self._random.random()))
        if flip is None:
            return
        self.log.append(f"a bit flips: {flip}")
        self._oracle.assert_versions_are_readable()
        if place != "catalog":
            self._drill(flip)
            return
        # Listings have no checksums, so the operations are judged only after the catalog has been rebuilt.
        outcomes = self._run([Collect(self._grace), BackUp(self._grace), self._chooser.save()], may_kill=True)
        self._recover()
        self._oracle.judge(outcomes)
        self._oracle.flip = None
        self._oracle.assert_versions_are_readable()

    def _flip_in_backup(self, place):
        """Damage the backup, which the next run of `backup` must mend."""
        flip = flip_a_bit(self._backup, place, Random(self._random.random()))
        self.log.append(f"a bit flips in the backup: {flip}")
        self._round([BackUp(self._grace)], may_kill=False)
        self._oracle.assert_is_intact(self._backup)

    def _drill(self, flip):
        """Play the worst case on a copy: the catalog is lost too, and gc runs before the bit flips back."""
        self.log.append("a copy loses its catalog, is recovered and collected, and gets the bit back")
        state, copy = self._oracle.state, self._directory / "copy"
        shutil.copytree(self._registry, copy)
        is_said_intact = command("check", registry=copy).status == 0
        lose_catalog(copy)
        command("recover", registry=copy)
        if is_said_intact:
            failed = read_versions(copy, state.live)
            assert not failed, f"check found nothing, but the blobs alone do not restore {failed}."
        command(*Collect(self._grace).arguments(), registry=copy)
        flip.toggle(copy)
        # A version whose record was lost may have to be adopted.
        command("recover", "--adopt", "found", registry=copy)
        self._oracle.assert_nothing_is_destroyed(copy, state.live.values())
        shutil.rmtree(copy)

    def _lose_catalog(self):
        self.log.append("the catalog is lost")
        lose_catalog(self._registry)
        if self._oracle.flip:
            self._oracle.flip.has_lost_catalog = True
        (outcome,) = self._run([Recover()], may_kill=True)
        if outcome.end == "killed":
            (outcome,) = self._run([Recover()], may_kill=False)
        self._oracle.judge([outcome])

    def _repair(self):
        self.log.append("the bit flips back")
        self._oracle.flip.toggle(self._registry)
        self._oracle.flip = None
        self._round([Recover()], may_kill=False)
        self._oracle.assert_is_intact(self._registry)

    def _recover(self):
        (outcome,) = self._run([Recover()], may_kill=False)
        assert outcome.end == "done", outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", nargs="+", metavar="SEED:GRACE")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--verbose", action="store_true", help="Print the stories that end well too.")
    options = parser.parse_args()
    clock.install()
    # A search for reference cycles makes a forked process copy all of its memory.
    gc.set_threshold(100_000)
    has_failed = False
    for name in options.stories:
        seed, grace = name.split(":")
        with tempfile.TemporaryDirectory() as directory:
            story = Story(int(seed), None if grace == "default" else int(grace), Path(directory))
            try:
                story.play(options.rounds)
            except Exception:
                has_failed = True
                print(*story.log, traceback.format_exc(), sep="\n")
                print(f"Failed: PYTHONHASHSEED=0 python -m {__package__} --rounds {options.rounds} {name}\n")
            else:
                if options.verbose:
                    print(*story.log, sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
