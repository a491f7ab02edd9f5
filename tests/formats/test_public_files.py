"""Files from public projects give what their format's own reader gave."""

import hashlib
import json

import pytest

from tests.shared_data import shared_path
from weightsvc._core.checkpoint import entry_of, hidden_variables, origin_of
from weightsvc._core.names import RESERVED_SCOPE
from weightsvc._formats import open_path

ORIGINS = {
    "hgcalml-gravnet": "keras2-h5",
    "hls4ml-weights-only": "keras2-h5",
    "m3gnet-gnn": "tensorflow",
    "serving-tf2-savedmodel": "tensorflow",
    "sonnet1-restore-initializer": "tensorflow",
    "sonnet2-convnet": "tensorflow",
    "sonnet2-two-data-files": "tensorflow",
    "tensorlayer-hdf5": "keras2-h5",
    "tf1-partitioned-stale-state": "tensorflow",
    "tf2-dtypes": "tensorflow",
    "tf2-max-shard-size": "tensorflow",
    "tfx-estimator-run": "tensorflow",
    "xception-with-optimizer": "keras2-h5",
}


def open_case(case):
    directory = shared_path(f"checkpoints/{case}")
    expected = json.loads((directory / "expected.json").read_text())
    return open_path(directory / expected["open"]), expected


@pytest.mark.parametrize("case", ORIGINS)
def test_every_tensor_is_as_expected(case):
    checkpoint, expected = open_case(case)
    assert origin_of(checkpoint) == ORIGINS[case]
    keys = [variable.key for variable in [*checkpoint.values(), *hidden_variables(checkpoint)]]
    assert sorted(key for key in keys if not key.startswith(RESERVED_SCOPE)) == sorted(expected["tensors"])
    for key, tensor in expected["tensors"].items():
        variable = checkpoint[key]
        assert variable.key == key
        assert (entry_of(variable).dtype, list(variable.shape)) == (tensor["dtype"], tensor["shape"])
        if "sha256" in tensor:
            assert hashlib.sha256(variable[...].tobytes()).hexdigest() == tensor["sha256"], key
        elif tensor["dtype"] == "string":
            assert all(type(item) is bytes for item in variable[...].flat)


@pytest.mark.parametrize(
    ("case", "name", "key"),
    [
        ("hgcalml-gravnet", "dense_17/bias", "model_weights/dense_17/dense_17/bias:0"),
        ("hgcalml-gravnet", "FullOCLoss/FullOCLoss_time", "model_weights/FullOCLoss/FullOCLoss_time:0"),
        (
            "hgcalml-gravnet",
            "ragged_grav_net/3/kernel",
            "model_weights/ragged_grav_net/ragged_grav_net/3/kernel:0",
        ),
        ("hls4ml-weights-only", "bn1/beta", "bn1/bn1/beta:0"),
        ("xception-with-optimizer", "optimizer_weights/iterations", "optimizer_weights/iterations:0"),
        ("tf2-dtypes", "v/a/b.c", "v/a.Sb..c/.ATTRIBUTES/VARIABLE_VALUE"),
        ("tf2-dtypes", "table/.ATTRIBUTES/table-keys", "table/.ATTRIBUTES/table-keys"),
        ("tfx-estimator-run", "dnn/hiddenlayer_0/bias", "dnn/hiddenlayer_0/bias"),
    ],
)
def test_names(case, name, key):
    checkpoint, _ = open_case(case)
    assert checkpoint[key].name == name
