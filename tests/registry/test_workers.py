"""Data loaders' workers: forked at any moment, or handed pickles."""

import pickle
import subprocess
import sys

import pytest

import weightsvc
from tests.values import assert_same, counting

TABLE = counting(10, 3)


def copied(what):
    return pickle.loads(pickle.dumps(what))


def test_pickles_stay_on_their_version(registry):
    checkpoint, draft = registry.save({"net/table": TABLE}, "net:prod"), registry.draft("net", "d")
    checkpoint.read()
    pickles = pickle.dumps((checkpoint, checkpoint.scope("net"), checkpoint["net/table"]))
    copied(draft).write("net/table", -TABLE)
    draft.commit("prod")
    whole, scope, variable = pickle.loads(pickles)
    assert (whole.ref, whole.digest) == (checkpoint.ref, checkpoint.digest)
    for table in (whole["net/table"], scope["table"], variable):
        assert_same(table[2:4], TABLE[2:4])
    assert_same(copied(registry).open("net:prod")["net/table"][...], -TABLE)


FORKING = """
import faulthandler, os, threading, numpy, weightsvc
registry = weightsvc.connect()
table, stop = registry.save({"table": numpy.arange(10**6)}, "net")["table"], threading.Event()
table[3]

def keep_saving():
    while not stop.is_set():
        registry.save({"w": 1}, "busy")

saver = threading.Thread(target=keep_saving)
saver.start()
try:
    for number in range(8):
        if (child := os.fork()) == 0:
            faulthandler.dump_traceback_later(20, exit=True)
            assert table[...][number] == registry.save({"w": number}, "child")["w"][...]
            os._exit(0)
        assert table[500_000 + number] == 500_000 + number
        assert os.waitpid(child, 0)[1] == 0
finally:
    stop.set()
    saver.join()
assert len(registry.versions("child")) == 8
"""


@pytest.mark.parametrize("is_shared", [False, True], ids=["directory", "postgres and s3"])
@pytest.mark.slow
def test_a_child_that_is_forked_while_its_parent_saves(is_shared, request, monkeypatch):
    if is_shared:
        for name, value in request.getfixturevalue("shared_persistence").items():
            monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)
    assert weightsvc.open("child:8")["w"][...] == 7


FORKING_BESIDE_A_POOL = """
import faulthandler, os, threading, time
from weightsvc._base.threads import no_fork
import logging
from concurrent.futures import ThreadPoolExecutor
faulthandler.dump_traceback_later(10, exit=True)

def transaction():
    with no_fork(), ThreadPoolExecutor() as pool:
        begun.set()
        time.sleep(0.2)
        pool.submit(logging.getLogger, "new").result()

begun = threading.Event()
threading.Thread(target=transaction).start()
begun.wait()
if os.fork() == 0:
    os._exit(0)
"""


def test_a_fork_waits_without_holding_the_locks_of_pools_and_logging():
    subprocess.run([sys.executable, "-c", FORKING_BESIDE_A_POOL], check=True, timeout=60)
