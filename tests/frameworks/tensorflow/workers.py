"""The two workers of a MultiWorkerMirroredStrategy that test_distributed.py runs. Both make every check."""

import json
import os
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.tensorflow.cluster import fork, report
from weightsvc._frameworks import together
from weightsvc._frameworks.tensorflow import workers

CLUSTER = {"chief": ["127.0.0.1:2001"], "worker": ["127.0.0.1:2002"]}


class Worker:
    def __init__(self, rank):
        self.rank = rank
        task = {"type": list(CLUSTER)[rank], "index": 0}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": CLUSTER, "task": task})
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def model(self, *, normalized=True, initializer="glorot_uniform"):
        layers = [tf_keras.layers.BatchNormalization(momentum=0.5, name="norm")] if normalized else []
        with self.strategy.scope():
            head = tf_keras.layers.Dense(1, kernel_initializer=initializer, name="head")
            model = tf_keras.Sequential([tf_keras.Input((2,)), *layers, head])
            model.compile(tf_keras.optimizers.Adam(0.1), "mse")
        return model

    def fit(self, model, *callbacks, epochs=1):
        """Train on inputs whose mean is 2 on the chief and 6 on the other worker."""
        batch = np.array([[1, 3], [3, 1]], "float32") + 4 * self.rank, np.array([[1], [2]], "float32")
        data = tf_keras.utils.experimental.DatasetCreator(
            lambda _: tf.data.Dataset.from_tensors(batch).repeat()
        )
        model.fit(data, epochs=epochs, steps_per_epoch=1, verbose=0, callbacks=list(callbacks))

    def meet(self):
        self.strategy.reduce("SUM", self.strategy.run(lambda: tf.constant(1.0)), None)


def numbers_of(model):
    return [version.number for version in weightsvc.connect().versions(model)]


def all_save_one_version_and_go_on_from_it(worker):
    old, new = worker.model(), worker.model()
    worker.fit(old, weightsvc.callbacks.SaveVersion("run"), epochs=2)
    assert numbers_of("run") == [1, 2]
    version = weightsvc.save(old, "run")
    assert (version.ref, numbers_of("run")) == (weightsvc.open("run:3").ref, [1, 2, 3])
    assert not weightsvc.diff("run:2", version).changed
    assert version["norm/moving_mean"][...].tolist() == [3, 3]

    weightsvc.restore(new, "run:latest", optimizer=True)
    for model in (old, new):
        worker.fit(model)
    for ours, theirs in zip(new.get_weights(), old.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def a_sum_over_the_workers_comes_back_as_that_sum(worker):
    with worker.strategy.scope():
        synchronization, aggregation = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
        seen = tf.Variable(0.0, trainable=False, synchronization=synchronization, aggregation=aggregation)
        state = {"net": tf.train.Checkpoint(seen=seen, weight=keras.Variable(1.0)), "step": 7}
    worker.strategy.run(lambda: seen.assign_add(3.0 + worker.rank))
    assert weightsvc.save(state, "sum")["net/seen"][...] == 7
    seen.assign(0.0)
    weightsvc.restore_tree(state, "sum:1")
    assert (seen.numpy(), numbers_of("sum")) == (7, [1])


def all_restore_the_version_that_the_chief_found(worker):
    registry = weightsvc.connect()
    if worker.rank == 0:
        for value in (1, 2):
            registry.save(
                {"head/kernel": np.full((2, 1), value, "float32"), "head/bias": np.zeros(1, "float32")},
                "tags",
            )
    worker.meet()
    # The tag seems to have moved between the two workers' looks at it.
    opened = weightsvc._sources.open
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            weightsvc._sources, "open", lambda ref: opened(ref.replace("moving", f"{1 + worker.rank}"))
        )
        alone, nested = (worker.model(normalized=False) for _ in range(2))
        weightsvc.restore(alone, "tags:moving")
        weightsvc.restore_tree({"net": nested}, "tags:moving", {"net": ""})
    initializer = weightsvc.restore_initializer(f"tags:{1 + worker.rank}")
    for model in (alone, nested, worker.model(normalized=False, initializer=initializer)):
        assert model.get_weights()[0].tolist() == [[1], [1]]


def a_failure_on_one_is_raised_on_all(worker):
    model = worker.model(normalized=False)
    with pytest.raises(weightsvc.WeightsvcError, match="notes"):
        weightsvc.save({"net": model, "notes": object() if worker.rank else None}, "failing")
    assert "failing" not in weightsvc.connect().models()

    before = model.get_weights()[0]
    kernel = np.ones((2 + worker.rank, 1), "float32")
    source = {"head/kernel": kernel, "head/bias": np.zeros(1, "float32")}
    with pytest.raises(weightsvc.MismatchError):
        weightsvc.restore(model, source)
    with pytest.raises(weightsvc.MismatchError):
        weightsvc.restore_tree([model], source, {"0": ""})
    np.testing.assert_array_equal(model.get_weights()[0], before)

    with pytest.raises(weightsvc.MismatchError, match="same model"):
        worker.fit(model, weightsvc.callbacks.SaveVersion(f"own{worker.rank}"), epochs=3)
    assert model.optimizer.iterations == 2


def the_chief_alone_saves_what_it_has(worker):
    plain, normalized = worker.model(normalized=False), worker.model()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "_SECONDS_BEFORE_SAVING_ALONE", 0.05)
        patch.setattr(workers, "_POLL_SECONDS", 0.05)
        if worker.rank == 0:
            weightsvc.save(plain, "alone")
            with pytest.raises(weightsvc.MismatchError, match="on every worker"):
                weightsvc.save({"plain": plain, "normalized": normalized}, "alone")
        worker.fit(plain, *([weightsvc.callbacks.SaveVersion("alone")] if worker.rank == 0 else []))
    assert weightsvc.save(normalized, "alone").ref.endswith("alone:3")


def a_worker_that_starts_to_train_late_is_waited_for(worker):
    model = worker.model()
    with pytest.MonkeyPatch.context() as patch:

        def be_late(_logs):
            patch.setattr(workers, "_SECONDS_BEFORE_SAVING_ALONE", 0)
            patch.setattr(workers, "_SECONDS_BEFORE_GIVING_UP", 5)
            time.sleep(0.2 * worker.rank)

        late = tf_keras.callbacks.LambdaCallback(
            on_train_begin=be_late, on_train_batch_end=lambda *_: patch.undo()
        )
        worker.fit(model, late, weightsvc.callbacks.SaveVersion("slow"))
    assert numbers_of("slow") == [1]


def a_worker_that_misses_a_save_gets_its_outcome(worker):
    plain, normalized = worker.model(normalized=False), worker.model()

    def save_in_turn(*expected):
        """Let the other worker start only when the chief is done with all its saves."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(workers, "_SECONDS_BEFORE_SAVING_ALONE", 0)
            patch.setattr(workers, "_SECONDS_BEFORE_GIVING_UP", 5)
            if worker.rank == 1:
                worker.meet()
            for number in expected:
                assert weightsvc.save(plain, "missed").ref.endswith(f"missed:{number}")
            with pytest.raises(weightsvc.MismatchError, match="on every worker"):
                weightsvc.save(normalized, "missed")
        if worker.rank == 0:
            worker.meet()

    save_in_turn(1, 2)
    assert weightsvc.save(normalized, "missed").ref.endswith("missed:3")
    assert weightsvc.save(plain, "missed").ref.endswith("missed:4")
    save_in_turn(5)


def a_save_that_a_worker_skipped_is_not_taken_for_a_later_one(worker):
    state = {"frozen": worker.model(normalized=False), "net": worker.model(normalized=False)}
    if worker.rank == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(workers, "_SECONDS_BEFORE_SAVING_ALONE", 0)
            weightsvc.save(state, "skipped")
    worker.meet()
    assert weightsvc.save(state, "skipped:best").ref.endswith("skipped:2")
    worker.fit(state["net"])
    assert weightsvc.save(state, "skipped").ref.endswith("skipped:3")


def a_worker_that_comes_alone_is_told_so(worker):
    model = worker.model(normalized=False)
    if worker.rank == 1:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(workers, "_SECONDS_BEFORE_GIVING_UP", 0.05)
            patch.setattr(workers, "_POLL_SECONDS", 0.05)
            with pytest.raises(weightsvc.UnavailableError, match="every worker must save"):
                weightsvc.save(model, "late")
    worker.meet()
    assert weightsvc.save(model, "late").ref.endswith("late:1")


def a_worker_that_dies_in_a_save_is_noticed(worker):
    model = worker.model(normalized=False)
    if worker.rank == 1:
        together.send_share = lambda *_: os._exit(0)
    with pytest.raises(weightsvc.UnavailableError, match="has stopped"):
        weightsvc.save(model, "killed")
    assert "killed" not in weightsvc.connect().models()
    assert weightsvc.save(model, "killed").ref.endswith("killed:1")


CHECKS = [
    (all_save_one_version_and_go_on_from_it,),
    (a_sum_over_the_workers_comes_back_as_that_sum,),
    (all_restore_the_version_that_the_chief_found,),
    (a_failure_on_one_is_raised_on_all,),
    (the_chief_alone_saves_what_it_has,),
    (a_worker_that_starts_to_train_late_is_waited_for,),
    (a_worker_that_misses_a_save_gets_its_outcome,),
    (a_save_that_a_worker_skipped_is_not_taken_for_a_later_one,),
    (a_worker_that_comes_alone_is_told_so,),
    (a_worker_that_dies_in_a_save_is_noticed,),
]


def work(rank):
    report(CHECKS, Worker(rank))
    os._exit(0)


if __name__ == "__main__":
    for process in [fork(work, rank) for rank in range(2)]:
        process.join()
