"""What our layers search in is never rounded to TF32, whichever layer computes it."""

import keras
import pytest
import tensorflow as tf

import weightsvc
from tests.gnn.hgcalml_files import HgcalmlFile
from weightsvc.layers import EdgeConv, GravNet

is_tf32_on = tf.config.experimental.tensor_float_32_execution_enabled


@pytest.fixture(autouse=True)
def tf32_as_by_default():
    tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.mark.parametrize("make", [lambda: GravNet(3, 2, 4, 4), lambda: EdgeConv(3, 4)])
def test_making_or_loading_a_layer_that_searches_turns_tf32_off(make):
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(3), make()])
    assert not is_tf32_on()
    version = weightsvc.save(model, "net")
    tf.config.experimental.enable_tensor_float_32_execution(True)
    weightsvc.load_model(version)
    assert not is_tf32_on()


def test_loading_a_model_of_hgcalml_turns_it_off(tmp_path):
    file = HgcalmlFile()
    x = file.layer("Dense", "coords", file.input("x", [1]), {"kernel": [[1]], "bias": [0]}, units=1)
    found = file.layer("KNN", "knn", [x, file.input("rs", [], "int32")], K=2)
    weightsvc.load_model(file.write(tmp_path / "net.h5", {"indices": found}))
    assert not is_tf32_on()


def test_the_user_may_turn_it_on_again():
    layer = EdgeConv(3, 4)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    layer(tf.ones((1, 5, 3)))
    assert is_tf32_on()
