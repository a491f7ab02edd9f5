"""Files from public projects give what their format's own reader gave."""

import hashlib
import json
import warnings
from pathlib import Path

import pytest

import weightsvc
from tests.shared_data import shared_path
from weightsvc._base.names import RESERVED_SCOPE
from weightsvc._checkpoint.checkpoint import dtype_of, hidden_variables, origin_of

ORIGINS = {
    "burn-safetensors": "safetensors",
    "digits-keras3-weights": "keras3",
    "keras3-sharded": "keras3",
    "keras3-zip": "keras3",
    "mlx-npz": "npz",
    "safetensors-sharded-bf16": "safetensors",
    "serving-v1-format": "tensorflow",
    "tf-v1-sliced": "tensorflow",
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
# The default suite pushes and exports only these cases.
ONE_OF_EACH_KIND = (
    "hls4ml-weights-only",
    "keras3-sharded",
    "keras3-zip",
    "mlx-npz",
    "safetensors-sharded-bf16",
    "tf-v1-sliced",
    "tf2-dtypes",
)
SUFFIXES = {
    "safetensors": ".safetensors",
    "keras3": ".weights.h5",
    "keras2-h5": ".h5",
    "npz": ".npz",
    "tensorflow": ".ckpt",
}


def open_case(case):
    directory = shared_path(f"checkpoints/{case}")
    expected = json.loads((directory / "expected.json").read_text())
    return weightsvc.open(directory / expected["open"]), expected


def test_no_case_is_left_out():
    assert {path.parent.name for path in shared_path("checkpoints").glob("*/expected.json")} == set(ORIGINS)


def assert_tensors(checkpoint, tensors):
    """Check a checkpoint against the "tensors" of an expected.json, which lists hidden ones too."""
    keys = [variable.key for variable in [*checkpoint.values(), *hidden_variables(checkpoint)]]
    assert sorted(key for key in keys if not key.startswith(RESERVED_SCOPE)) == sorted(tensors)
    for key, tensor in tensors.items():
        variable = checkpoint[key]
        assert variable.key == key
        assert (dtype_of(variable), list(variable.shape)) == (tensor["dtype"], tensor["shape"])
        if "sha256" in tensor:
            assert hashlib.sha256(variable[...].tobytes()).hexdigest() == tensor["sha256"], key
        elif tensor["dtype"] == "string":
            assert all(type(item) is bytes for item in variable[...].flat)


def assert_is_case(checkpoint, case, expected):
    original, _ = open_case(case)
    assert all(variable.parts == original[name].parts for name, variable in checkpoint.items())
    for key, name in expected.get("names", {}).items():
        # Without a config, nothing in a file tells a lone gamma from a lone beta.
        is_uncertain = case == "keras3-sharded" and name == "encoder/bn/gamma"
        assert checkpoint[key].name == ("encoder/bn/0" if is_uncertain else name)
    assert origin_of(checkpoint) == ORIGINS[case]
    assert_tensors(checkpoint, expected["tensors"])


@pytest.mark.parametrize("case", ORIGINS)
def test_a_case_by_its_path_and_by_its_directory(case):
    checkpoint, expected = open_case(case)
    assert_is_case(checkpoint, case, expected)
    directory = shared_path(f"checkpoints/{case}") / Path(expected["open"]).parent
    assert_is_case(weightsvc.open(directory), case, expected)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in ONE_OF_EACH_KIND else pytest.mark.slow) for case in ORIGINS],
)
def test_a_case_after_a_push_over_http_and_after_an_export(case, server, tmp_path):
    checkpoint, expected = open_case(case)
    version = weightsvc.save(checkpoint, f"{server.url}/{case}")
    # A version keeps a variant unlisted, and an export lists it again.
    listed = {key: tensor for key, tensor in expected["tensors"].items() if tensor["dtype"] != "variant"}
    assert_is_case(version, case, expected | {"tensors": listed})

    suffix = ".keras" if case == "keras3-zip" else SUFFIXES[ORIGINS[case]]
    version.export(tmp_path / f"again{suffix}")
    assert_is_case(weightsvc.open(tmp_path / f"again{suffix}"), case, expected)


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
        ("burn-safetensors", "norm1/running_mean", "norm1.running_mean"),
        ("digits-keras3-weights", "dense_1/bias", "layers/dense_1/vars/1"),
        ("digits-keras3-weights", "optimizer/10", "optimizer/vars/10"),
        ("safetensors-sharded-bf16", "encoder/layers/1/bias", "encoder.layers.1.bias"),
        ("tf-v1-sliced", "encoder/embedding", "encoder/embedding"),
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


@pytest.mark.parametrize("way", ["directly", pytest.param("after a push", marks=pytest.mark.slow)])
def test_every_further_file_is_as_expected(way):
    cases = sorted(shared_path("files").glob("*/expected.json"))
    assert len(cases) > 30
    for case in cases:
        expected = json.loads(case.read_text())
        checkpoint = weightsvc.open(case.parent / expected["open"])
        if way == "after a push":
            checkpoint = weightsvc.save(checkpoint, case.parent.name)
        assert_tensors(checkpoint, expected["tensors"])


@pytest.mark.parametrize(
    "case", ["chemprop-v2-pt", "sb3-zip", "schnetpack-whole-model", "unitree-torchscript"]
)
def test_a_file_of_pytorch_directly_and_after_a_push(case):
    directory = shared_path(f"pytorch-files/{case}")
    expected = json.loads((directory / "expected.json").read_text())
    with warnings.catch_warnings():
        if case == "chemprop-v2-pt":
            warnings.filterwarnings("ignore", "Objects in")
        checkpoint = weightsvc.open(directory / expected["open"])
    for each in (checkpoint, weightsvc.save(checkpoint, case)):
        assert [variable.key for variable in each.values()] == list(expected["tensors"])
        assert_tensors(each, expected["tensors"])
