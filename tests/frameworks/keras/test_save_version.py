"""The callback `SaveVersion`."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.keras.training import X, Y, compiled, fit
from tests.frameworks.models import assert_weights
from weightsvc import FormatError, MismatchError, UnavailableError
from weightsvc._frameworks import run_saver
from weightsvc.callbacks import SaveVersion

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


@pytest.fixture(scope="module")
def shared_model():
    return compiled()


@pytest.fixture
def model(shared_model):
    """A model at step 0. The tests share it, so that its training step is traced only once."""
    shared_model.optimizer.iterations.assign(0)
    return shared_model


def reporting(metric, *scores):
    """Return a callback that gives each epoch its score."""
    return keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update({metric: scores[epoch]})
    )


def history_of(name):
    return [(v.metadata["epoch"], v.metadata["step"], v.tags) for v in weightsvc.connect().versions(name)]


def test_the_callback_saves_by_epochs_and_by_steps(model):
    callbacks = [
        SaveVersion("epochs:last", every_epochs=2, metadata={"run": "a"}),
        SaveVersion("steps", every_steps=3, best_tag=None),
    ]
    history = fit(model, 5, callbacks=callbacks, validation_data=(X, Y)).history
    assert [row[:2] for row in history_of("epochs")] == [(2, 4), (4, 8)]
    assert history_of("steps") == [(2, 3, []), (3, 6, []), (5, 9, [])]
    metrics = {name: values[3] for name, values in history.items()}
    assert weightsvc.open("epochs:last").metadata == {**metrics, "epoch": 4, "step": 8, "run": "a"}


class OwnOptimizer(keras.Sequential):
    """Like a GAN, it never uses the optimizer that `compile` gave it."""

    def train_step(self, data):
        return {"loss": tf.reduce_mean(self(data[0]))}


def own_optimizer():
    model = OwnOptimizer([keras.Input((3,)), keras.layers.Dense(3)])
    model.compile()
    return model


@pytest.mark.parametrize("build", [compiled, own_optimizer, lambda: compiled(tf_keras)])
def test_the_callback_saves_each_step_once_whatever_trains(build):
    fit(build(), 3, callbacks=[SaveVersion("net", every_steps=3, every_epochs=3, best_tag=None)])
    assert history_of("net") == [(2, 3, []), (3, 6, [])]


def test_the_best_keeps_its_tag_across_runs_and_through_nan(model):
    def run(*scores):
        report = reporting("accuracy", *scores)
        fit(model, len(scores), callbacks=[report, SaveVersion("net", monitor="accuracy")])
        return weightsvc.open("net:best").ref

    assert (run(0.5, 0.7, np.nan, 0.6), run(0.65), run(0.8)) == ("net:2", "net:2", "net:6")
    with pytest.raises(FormatError, match="monitor is 'val_auc', but the metrics are"):
        fit(model, callbacks=[SaveVersion("typo", monitor="val_auc")], validation_data=(X, Y))
    assert len(history_of("typo")) == 1
    with pytest.raises(FormatError, match="Pass mode="):
        SaveVersion("net", monitor="quality")


def test_a_run_without_the_metric_of_the_best_is_refused_at_its_start(model):
    weightsvc.save({"w": 1}, "net:best", metadata={"loss": 9e9, "val_loss": 9e9})
    weightsvc.save({"w": 1}, "net:chosen")
    for trained, options, validation, message in (
        (model, {}, None, "could never take the tag 'best' of 'net', which goes by 'val_loss'.*best_tag"),
        (compiled(tf_keras), {}, None, "goes by 'val_loss'"),
        (model, {"every_steps": 2}, (X, Y), "goes by 'val_loss'"),
        (model, {"best_tag": "new", "monitor": "val_loss"}, None, "goes by 'val_loss'"),
        (model, {"monitor": "val_auc"}, (X, Y), "number 1, has no 'val_auc'"),
        (model, {"best_tag": "chosen"}, (X, Y), "number 2, has no 'val_loss' and no 'loss'"),
    ):
        callbacks = [keras.callbacks.TerminateOnNaN()] if trained is model else []
        with pytest.raises(MismatchError, match=message):
            fit(trained, callbacks=[*callbacks, SaveVersion("net", **options)], validation_data=validation)
        assert int(trained.optimizer.iterations) == 0
    fit(model, 1, callbacks=[SaveVersion("net", monitor="loss")])
    assert weightsvc.open("net:best").ref == "net:3"


def test_a_run_that_validates_must_beat_a_best_that_did_not(model):
    def run(losses, validation_losses):
        reports = [reporting("loss", *losses), reporting("val_loss", *validation_losses)]
        fit(model, len(losses), callbacks=[*reports, SaveVersion("net")])
        return weightsvc.open("net:best").ref

    weightsvc.save({"w": 1}, "net:best", metadata={"loss": "0.50"})
    assert run([0.6], [0.1]) == "net:1"
    assert run([0.4, 0.3], [0.7, 0.8]) == "net:3"


def test_a_first_validation_replaces_what_the_run_tagged_by_its_loss(model):
    callbacks = [reporting("loss", 0.1, 0.2, 0.05), SaveVersion("net")]
    fit(model, 3, callbacks=callbacks, validation_data=(X, Y), validation_freq=2)
    assert weightsvc.open("net:best").ref == "net:2"


def test_a_metric_that_never_came_is_raised_when_all_is_saved(model):
    with pytest.raises(MismatchError, match=r"versions are saved, but none could take .* 'val_loss'"):
        fit(
            model,
            callbacks=[SaveVersion("net", monitor="val_loss")],
            validation_data=(X, Y),
            validation_freq=3,
        )
    assert history_of("net") == [(1, 2, []), (2, 4, [])]


def test_training_goes_on_while_a_snapshot_is_uploaded(model, monkeypatch):
    seen, moved_on, push = [], threading.Event(), run_saver.push

    def late_push(*arguments):
        assert moved_on.wait(60)
        return push(*arguments)

    def watch(epoch, _):
        seen.append(model.get_weights())
        if epoch == 1:
            moved_on.set()

    monkeypatch.setattr(run_saver, "push", late_push)
    fit(model, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=watch), SaveVersion("net")])
    for number, weights in enumerate(seen, 1):
        assert_weights(weightsvc.load_model(f"net:{number}"), weights)


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_failed_upload_is_raised(epochs, model, monkeypatch):
    def fail(*_):
        raise UnavailableError("the disk is full")

    monkeypatch.setattr(run_saver, "push", fail)
    with pytest.raises(UnavailableError, match="the disk is full"):
        fit(model, epochs, callbacks=[SaveVersion("net")])
