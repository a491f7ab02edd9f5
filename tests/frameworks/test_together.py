"""Ranks that save one version. Here they are threads, so that no framework is needed."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weightsvc
from tests.values import assert_same, counting
from weightsvc import FormatError, MismatchError
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.memory import checkpoint_from_entries
from weightsvc._checkpoint.nests import nest_of, read_nest
from weightsvc._checkpoint.reader import Entry
from weightsvc._frameworks.capture import walked
from weightsvc._frameworks.together import save_together
from weightsvc._registry.refs import parse_target
from weightsvc._restore.framework import ProcessGroup
from weightsvc._sources import backend_for

pytestmark = pytest.mark.slow

RANKS = 3


class Threads(ProcessGroup):
    def __init__(self, rank, messages, barrier):
        self.rank, self._messages, self._barrier = rank, messages, barrier

    def all_gather(self, message):
        self._messages[self.rank] = pickle.dumps(message)
        assert len(self._messages[self.rank]) < 10_000, "Values must not pass between the ranks."
        self._barrier.wait()
        messages = list(map(pickle.loads, self._messages))
        self._barrier.wait()
        return messages


def save_on_all(state_of, model_of=lambda rank: "net", registry_of=lambda rank: None, partial=False):
    """Return what each rank gets: the version's number, or its error."""
    messages, barrier = [None] * RANKS, threading.Barrier(RANKS, timeout=60)

    def save(rank):
        group, backend = Threads(rank, messages, barrier), backend_for(registry_of(rank))
        what, to = walked(state_of(rank)), parse_target(model_of(rank))
        return save_together(group, what, backend, to, lambda own: own, None, lambda: None, partial=partial)

    with ThreadPoolExecutor(RANKS) as pool:
        futures = [pool.submit(save, rank) for rank in range(RANKS)]
    return [future.exception() or future.result() for future in futures]


def assert_refused(results, kind, words):
    assert all(isinstance(result, kind) and words in str(result) for result in results), results
    assert weightsvc.connect().models() == []


def test_what_all_ranks_have_is_the_version_that_one_process_saves():
    state = {"large": [counting(600, 500) + n for n in range(2)], "empty": np.zeros((0, 3)), "note": "x"}
    assert save_on_all(lambda rank: state) == [1] * RANKS
    assert weightsvc.open("net:1").digest == weightsvc.save(state, "alone").digest


def test_large_copies_are_dealt_out_and_small_ones_come_from_the_first_rank():
    def state_of(rank):
        large = {f"large{n}": np.full(300_000, rank, np.float32) for n in range(2 * RANKS)}
        return large | {"mean": np.full(3, rank + 0.5), "variance": np.full(3, rank + 0.5)}

    save_on_all(state_of)
    writers = [float(variable[0]) for variable in weightsvc.open("net:1").values()]
    assert (sorted(writers[:-2]), writers[-2:]) == ([0, 0, 1, 1, 2, 2], [0.5, 0.5])


@pytest.mark.parametrize("hidden", [False, True])
def test_each_shard_is_read_on_one_of_its_holders(hidden):
    table, reads = counting(8, 2), []

    def state_of(rank):
        box = Box((min(rank, 1) * 4, 0), (4, 2))

        def fetch(selection):
            reads.append(rank)
            return table[box.offset[0] :][:4]

        sharded = Entry("table", "table", "float32", table.shape, (box,), hidden=hidden)
        step = Entry("step", "step", "float32", (1,), (whole((1,)),))
        return checkpoint_from_entries("a rank", {sharded: [fetch], step: [counting(1)]})

    assert save_on_all(state_of) == [1] * RANKS
    assert sorted(reads) == [0, 1]
    assert_same(weightsvc.open("net:1")["table"][...], table)


def test_the_nest_has_the_keys_of_every_rank():
    save_on_all(lambda rank: {"loaders": [{rank: {"file": f"{rank}.csv", "row": rank}}], "name": f"r{rank}"})
    version = weightsvc.open("net:1")
    loaders = {rank: {"file": f"{rank}.csv", "row": rank} for rank in range(RANKS)}
    assert read_nest(nest_of(version), version) == {"loaders": [loaders], "name": "r0"}


def test_a_plain_value_that_only_a_later_rank_has_is_kept():
    save_on_all(lambda rank: {"w": counting(2)} | ({"note": "last"} if rank == 2 else {}))
    version = weightsvc.open("net:1")
    assert read_nest(nest_of(version), version)["note"] == "last"


def test_what_one_rank_cannot_store_needs_partial():
    def state_of(rank):
        return {"w": counting(2)} | ({"lock": threading.Lock()} if rank == 1 else {})

    assert_refused(save_on_all(state_of), FormatError, "partial=True")
    assert save_on_all(state_of, partial=True) == [1] * RANKS


@pytest.mark.parametrize(
    ("state_of", "words"),
    [
        (lambda rank: {"seed": np.array([rank])}, "rank 1 has another value"),
        (lambda rank: {"w": counting(2 + rank)}, "on rank 1, but"),
        (lambda rank: {"w": np.zeros(2, "f8" if rank == 2 else "f4")}, "float64 (2,) on rank 2"),
    ],
)
def test_copies_that_disagree_are_refused_on_every_rank(state_of, words):
    assert_refused(save_on_all(state_of), MismatchError, words)


def test_ranks_must_name_one_model_in_one_registry(tmp_path):
    state = {"w": counting(2)}
    assert_refused(save_on_all(lambda rank: state, lambda rank: f"net{rank}"), MismatchError, "same model")
    results = save_on_all(lambda rank: state, registry_of=lambda rank: tmp_path if rank == 2 else None)
    assert_refused(results, MismatchError, "All ranks must use one registry")
