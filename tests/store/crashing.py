"""Runs an operation again and again, each time in a process that fails one step later.

After each failure, the registry must be as it was before the operation or as it is after it, and must be
fully usable. test_crashes.py runs this file as a program, so that it forks from a process without threads.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

import weightsvc
from tests import catalogs
from tests.frozen import upgrades_1
from tests.frozen.stores import unpack
from tests.registry.tables import versions_of_rows
from tests.store.operations import run_recover
from tests.values import assert_same, counting
from weightsvc._registry import push
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for

TABLES = versions_of_rows(6, rows=195, share=0.08)


def weights(*numbers):
    """Return a variable for each number. The numbers from 100 on stand for versions of one table."""
    values = {}
    for number in numbers:
        if number < 100:
            values[f"w{number}"] = counting(25_000, start=number)
        else:
            values["table"] = TABLES[number - 100]
    return values


def prepare(registry):
    """Fill a registry. The frozen store for "upgrade" holds the same, in format 1."""
    registry.save(weights(1, 2, 3, 4), "net")
    registry.save(weights(1), "net:prod")
    registry.save(weights(5), "net")
    registry.delete("net:1")
    for name, value in weights(6, 7).items():
        registry.draft("net", "d").write(name, value)


def prepare_chain(registry):
    for number in range(100, 105):
        registry.save(weights(number), "net")
    for number in (1, 2, 4):
        registry.delete(f"net:{number}")


# What `state_of` gives after `prepare`, and after `prepare_chain`.
BEFORE = {2: ([1], ["prod"]), 3: ([5], [])}
CHAIN = {3: ([102], []), 5: ([104], [])}
# Each operation, with the state of the registry before and after it.
OPERATIONS = {
    "push to a chain": (lambda registry: registry.save(weights(105), "net"), CHAIN, CHAIN | {6: ([105], [])}),
    "gc of a chain": (
        lambda _: backend_for().upkeep.collect(Retention(expire_hours=0, grace=0)),
        CHAIN,
        CHAIN,
    ),
    "first push": (lambda registry: registry.save(weights(1), "net"), {}, {1: ([1], [])}),
    "push": (
        lambda registry: registry.save(weights(2, 8, 9), "net:new"),
        BEFORE,
        BEFORE | {4: ([2, 8, 9], ["new"])},
    ),
    "commit": (
        lambda registry: registry.draft("net", "d").commit("new", expect=["w6", "w7"]),
        BEFORE,
        BEFORE | {4: ([6, 7], ["new"])},
    ),
    "delete": (lambda registry: registry.delete("net:2", force=True), BEFORE, {3: BEFORE[3]}),
    "undelete": (lambda registry: registry.undelete("net"), BEFORE, {1: ([1, 2, 3, 4], [])} | BEFORE),
    "tag": (lambda registry: registry.tag("net:3", "prod"), BEFORE, {2: ([1], []), 3: ([5], ["prod"])}),
    "upgrade": (lambda registry: registry.tag("net:3", "prod"), BEFORE, {2: ([1], []), 3: ([5], ["prod"])}),
    "recover": (lambda _: run_recover(), BEFORE, BEFORE),
    "gc": (lambda _: backend_for().upkeep.collect(Retention(expire_hours=0, grace=0)), BEFORE, BEFORE),
}


def state_of(registry):
    """Return the numbers of each version's weights and its tags, after checking every value."""
    state = {}
    if not registry.models():
        return state
    for version in registry.versions("net"):
        values = registry.open(f"net:{version.number}").read()
        numbers = [99 + version.number if name == "table" else int(name[1:]) for name in values]
        for value, expected in zip(values.values(), weights(*numbers).values(), strict=True):
            assert_same(value, expected)
        state[version.number] = numbers, version.tags
    return state


def fail_at(step, fate):
    """Make this process die at a step, or find the disk full from that step on.

    The steps are both sides of each call that changes a file, and each commit and first change of a
    transaction.
    """
    steps = itertools.count()

    def tick(*_):
        if next(steps) >= step:
            if fate == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def first_change(connection, cursor, *_):
        # What a kill leaves is the same after each further change of a transaction.
        if cursor.rowcount > 0 and not connection.info.get("has changed"):
            connection.info["has changed"] = True
            tick()

    def ticking(function):
        def call(*arguments, **options):
            tick()
            result = function(*arguments, **options)
            tick()
            return result

        return call

    for name in ("fsync", "replace", "link"):
        setattr(os, name, ticking(getattr(os, name)))
    if fate == "killed":
        os.unlink = ticking(os.unlink)
        sa.event.listen(sa.Engine, "commit", tick)
        sa.event.listen(sa.Engine, "after_cursor_execute", first_change)


def main(name, fate, directory):
    """Fail at each step of an operation until it succeeds, and print how many steps it had."""
    operation, before, after = OPERATIONS[name]
    # With small batches, each push writes several packs.
    push._BATCH_BYTES = 100_000
    catalogs.share_compiled_queries(pytest.MonkeyPatch())
    template = Path(directory, "template")
    if name == "upgrade":
        unpack(upgrades_1, Path(directory, "frozen"))
        Path(directory, "frozen", "crashes").rename(template)
    elif before is CHAIN:
        prepare_chain(weightsvc.connect(template))
    else:
        prepare(weightsvc.connect(template))
    if name == "recover":
        (template / "catalog.sqlite").write_bytes(b"damaged" * 100)
        # With a whole journal and a good marker, `recover` would write no blob for a full disk to stop.
        (template / "weightsvc.json").unlink()
    for step in itertools.count():
        os.environ["WEIGHTSVC_REGISTRY"] = f"{directory}/{step}"
        if before:
            shutil.copytree(template, os.environ["WEIGHTSVC_REGISTRY"])
        child = os.fork()
        if child == 0:
            fail_at(step, fate)
            try:
                operation(weightsvc.connect())
            except weightsvc.UnavailableError as error:
                os._exit(2 if "No space left" in str(error) else 1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL if fate == "killed" else 2), status
        registry = weightsvc.connect()
        if name == "recover" and status:
            operation(registry)
        assert state_of(registry) in ([after] if status == 0 else [before, after]), step
        if state_of(registry) != after or name.startswith("gc"):
            operation(registry)
        upkeep = backend_for().upkeep
        if name == "upgrade":
            run_recover(discard=True)
        upkeep.collect(Retention(expire_hours=0, grace=0))
        found = upkeep.check()
        assert state_of(registry) == after, step
        assert (found.damaged, found.unreadable, found.records) == ({}, [], []), step
        # gc has freed what the failure left behind.
        left = sum(path.stat().st_size for path in Path(directory, str(step)).glob("*/*"))
        assert left < 2 * 101_000 * sum(len(numbers) for numbers, _ in after.values()), step
        assert before is not CHAIN or left < 1.4 * TABLES[0].nbytes, step
        shutil.rmtree(Path(directory, str(step)))
        if status == 0:
            print(step)
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
