"""Kills a backup at one step after another. test_backup.py runs it as a program, as crashing.py is run."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import weightsvc
from tests.store.crashing import fail_at, state_of, weights
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for
from weightsvc._store.blobs import DirectoryBlobs
from weightsvc._store.upkeep.backup import back_up


def main(directory):
    source, last, copy = (Path(directory, name) for name in ("source", "last", "copy"))
    registry, store = weightsvc.connect(source), backend_for(source)
    registry.save(weights(1, 2, 3), "net:prod")
    back_up(store.persistence, str(last), 0)
    before = state_of(registry)
    # No backup ever gets version 2, so none may stop at a record at which that is live.
    registry.save(weights(4), "net:prod")
    registry.save(weights(1), "net:prod")
    for number in (1, 2):
        registry.delete(f"net:{number}")
    store.upkeep.collect(Retention(grace=0), dry_run=False)
    after = state_of(registry)
    # At least three steps in a row leave the same files.
    for step in itertools.count(step=3):
        shutil.copytree(last, copy)
        child = os.fork()
        if child == 0:
            fail_at(step, "killed")
            back_up(store.persistence, str(copy), 0)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), status
        assert state_of(weightsvc.connect(copy)) in (before, after), step
        found = backend_for(copy).upkeep.check()
        assert (found.damaged, found.unreadable) == ({}, []), step
        back_up(store.persistence, str(copy), 0)
        assert state_of(weightsvc.connect(copy)) == after, step
        assert backend_for(copy).upkeep.check().records == [], step
        assert DirectoryBlobs(copy).sizes("packs") == DirectoryBlobs(source).sizes("packs"), step
        assert not list(copy.rglob("*.partial")), step
        shutil.rmtree(copy)
        if status == 0:
            print(step)
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
