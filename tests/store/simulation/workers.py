"""Processes that perform operations side by side, in an order that a seed decides.

A step is each use of a file or a folder, each connection to the catalog, and each commit. A worker runs for a
turn of some steps, and then waits while another runs. It waits only outside transactions, since the others
could do nothing but wait for its lock. It can be killed at any step.
"""

import multiprocessing
import os
import secrets
import signal
import sys
import threading
import traceback
from multiprocessing.connection import wait
from random import Random
from typing import Any, NamedTuple

import sqlalchemy as sa

import weightsvc
from tests.store.simulation.faults import clock
from tests.store.simulation.operations import User

_STEP_EVENTS = {"open", "os.listdir", "os.scandir", "os.link", "os.rename", "os.remove", "sqlite3.connect"}
_KILLED_SHARE = 0.2
# A worker that is silent for this long may need a lock that a waiting worker holds, so another gets a turn.
_PATIENCE_SECONDS = 5


class Outcome(NamedTuple):
    """How an operation ended: "done" with its result, "refused" with its error, "killed" or "crashed"."""

    operation: Any
    end: str
    result: Any = None

    def __str__(self):
        return f"{self.operation}: {self.end}" + ("" if self.result is None else f", {self.result!r}")


def seed_blob_names(seed):
    """Make this process's random names repeatable, since the store handles blobs in the order of those."""
    secrets.token_bytes = Random(seed).randbytes


class Workers:
    """Long-lived workers, each of which is replaced when it has been killed."""

    def __init__(self, directory, random):
        self._directory, self._random = directory, random
        self._idle = []
        self._processes = []
        # How many steps each kind of operation took the last time, so that a kill can fall anywhere in it.
        self._lengths = {}

    def run(self, operations, *, may_kill=True):
        """Perform operations side by side, and return their outcomes in the order in which they ended."""
        busy = {self._assign(operation, may_kill): operation for operation in operations}
        running, outcomes = [], []
        while busy:
            if waiting := [pipe for pipe in busy if pipe not in running]:
                running.append(self._random.choice(waiting))
                # Short turns interleave finely, and in a long one a whole operation overtakes the others.
                running[-1].send(round(2 ** self._random.uniform(0, 7)))
            answered = wait(running, _PATIENCE_SECONDS if waiting else 100)
            assert answered or waiting, f"These operations hang: {list(busy.values())}"
            for pipe in answered:
                running.remove(pipe)
                if outcome := self._receive(pipe, busy[pipe]):
                    outcomes.append(outcome)
                    del busy[pipe]
        return outcomes

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()

    def _assign(self, operation, may_kill):
        """Give an operation to a worker, and return the pipe to that worker."""
        pipe = self._idle.pop(0) if self._idle else self._start()
        fatal_step = None
        if may_kill and self._random.random() < _KILLED_SHARE:
            fatal_step = self._random.randrange(self._lengths.get(type(operation), 20))
        pipe.send((operation, fatal_step, clock.hours, self._random.getrandbits(64)))
        return pipe

    def _start(self):
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=_work, args=(theirs, self._directory))
        process.start()
        theirs.close()
        self._processes.append(process)
        return ours

    def _receive(self, pipe, operation):
        """Return the operation's outcome, or None if only a turn has ended."""
        try:
            message = pipe.recv()
        except EOFError:
            return Outcome(operation, "crashed", "The worker has died.")
        if message is None:
            return None
        end, result, steps = message
        if end == "killed":
            # The worker's locks are free only once it is gone, and its end of the pipe closes then.
            wait([pipe])
            return Outcome(operation, end, f"at step {steps}")
        self._lengths[type(operation)] = max(steps, 1)
        self._idle.append(pipe)
        return Outcome(operation, end, result)


class _Steps:
    """Counts a worker's steps, to end its turns and to kill it."""

    def __init__(self, pipe, directory):
        self._pipe, self._directory = pipe, str(directory)
        self._connections = self._end_of_turn = self.count = 0
        self._fatal_step = None
        sys.addaudithook(self._on_audit_event)
        sa.event.listen(sa.Engine, "commit", lambda _: self._step())
        sa.event.listen(sa.Pool, "checkout", lambda *_: self._count_connections(+1))
        sa.event.listen(sa.Pool, "checkin", lambda *_: self._count_connections(-1))

    def begin(self, fatal_step):
        self.count, self._fatal_step = 0, fatal_step
        self._end_of_turn = self._pipe.recv()

    def _count_connections(self, change):
        self._connections += change

    def _on_audit_event(self, event, arguments):
        if event in _STEP_EVENTS and self._directory in str(arguments[0]):
            self._step()

    def _step(self):
        if threading.current_thread() is not threading.main_thread():
            return
        if self.count == self._fatal_step:
            self._pipe.send(("killed", None, self.count))
            os.kill(os.getpid(), signal.SIGKILL)
        self.count += 1
        if self.count > self._end_of_turn and not self._connections:
            self._pipe.send(None)
            self._end_of_turn = self.count + self._pipe.recv()


def _work(pipe, directory):
    user = User(directory)
    steps = _Steps(pipe, directory)
    while True:
        operation, fatal_step, clock.hours, seed = pipe.recv()
        seed_blob_names(seed)
        steps.begin(fatal_step)
        try:
            end, result = "done", operation.perform(user)
        except weightsvc.WeightsvcError as error:
            end, result = "refused", error
        except Exception:
            end, result = "crashed", traceback.format_exc()
        pipe.send((end, result, steps.count))
