"""Models that the first release wrote. They name modules of ours that may since have moved."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
import weightsvc.layers
from tests.frozen import models_1 as frozen
from tests.frozen.stores import unpack


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    unpack(frozen, directory)
    return directory


def assert_as_saved(model, files):
    np.testing.assert_allclose(model(frozen.HITS), np.load(files / "out.npy"), atol=1e-5)


def test_the_files_do_hold_private_paths(files):
    with zipfile.ZipFile(files / "model.keras") as archive:
        config = archive.read("config.json").decode()
    assert "weightsvc._layers.gravnet" in config
    assert "weightsvc._tf.initializer.initializer" in config


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
@pytest.mark.parametrize("load", [keras.saving.load_model, weightsvc.load_model], ids=["keras", "ours"])
def test_keras_files_load_with_their_source_gone(files, name, load):
    assert_as_saved(load(files / name), files)


def test_a_saved_model_runs(files):
    loaded = tf.saved_model.load(files / "saved_model")
    assert_as_saved(loaded.serve, files)


def test_a_stored_version_loads_and_verifies(files):
    version = weightsvc.connect(files / "registry").open("net:1")
    assert_as_saved(model := weightsvc.load_model(version), files)
    assert weightsvc.verify(model, version).ok


def test_tf_keras_models_load(files):
    for model in (
        tf_keras.models.load_model(files / "tf_keras.h5"),
        weightsvc.load_model(files / "tf_keras.h5"),
        weightsvc.load_model(weightsvc.connect(files / "registry").open("tf-keras:1")),
    ):
        np.testing.assert_allclose(model(frozen.HITS), frozen.HITS @ frozen.KERNEL, atol=1e-6)
