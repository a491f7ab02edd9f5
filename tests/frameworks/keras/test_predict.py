"""`weightsvc run`: how the arrays of a file are matched with a model's inputs."""

import keras
import numpy as np
import pytest

import weightsvc
from tests import servers
from tests.cli.commands import run_cli
from tests.frameworks.keras.training import X, Y
from weightsvc._frameworks.keras.predict import predict
from weightsvc.layers import GravNet

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def gravnet():
    inputs = [keras.Input((3,), name="x"), keras.Input((), dtype="int32", name="row_splits")]
    return keras.Model(inputs, GravNet(3, 2, 4, 4)(inputs))


# Only a new process shows that the command itself registers our layers with Keras.
@pytest.mark.parametrize(
    "run",
    [run_cli, pytest.param(servers.run_cli, marks=pytest.mark.slow)],
    ids=["in this process", "in a new one"],
)
def test_the_command_matches_names_and_converts_dtypes(run, tmp_path):
    model = gravnet()
    weightsvc.save(model, "net:prod")
    np.savez(tmp_path / "in.npz", row_splits=[0, 5, 16], x=X.astype(float))
    run("run", "net:prod", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as written:
        np.testing.assert_array_equal(written["output"], model([X, np.int32([0, 5, 16])]))


def test_inputs_that_do_not_suit_the_model_are_named():
    model = gravnet()
    with pytest.raises(weightsvc.MismatchError, match="takes 'x', 'row_splits'"):
        predict(model, {"x": X, "splits": X}, None)
    with pytest.raises(weightsvc.MismatchError, match="does not run"):
        predict(model, {"x": X.T, "row_splits": np.array([0])}, None)


def test_named_inputs_and_outputs_in_batches():
    inputs = {"b": keras.Input((3,), name="b"), "a": keras.Input((3,), name="a")}
    model = keras.Model(inputs, {"gap": inputs["a"] - inputs["b"], "first": inputs["a"] + 0})
    for batch_size in (None, 5):
        np.testing.assert_equal(predict(model, {"b": Y, "a": X}, batch_size), {"gap": X - Y, "first": X})


def test_inputs_that_the_user_named_are_never_matched_by_position():
    inputs = [keras.Input((3,), name=name) for name in ("input_ids", "input_mask")]
    with pytest.raises(weightsvc.MismatchError, match="takes 'input_ids', 'input_mask'"):
        predict(keras.Model(inputs, inputs[0] - inputs[1]), {"attention_mask": X, "input_ids": Y}, None)


def test_strings_run_in_batches():
    model = keras.Sequential([keras.Input((), dtype="string"), keras.layers.StringLookup(vocabulary=["a"])])
    assert predict(model, {"words": np.array([b"a", b"?", b"a"], object)}, 2)["output"].tolist() == [1, 0, 1]
