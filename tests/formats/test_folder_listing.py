"""The one description of a version's folder: shards, ETags, ranges, and the model of a training state."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.values import assert_same, counting
from weightsvc import FormatError
from weightsvc._checkpoint.memory import checkpoint_from_values
from weightsvc._formats import folder_listing
from weightsvc._formats.folder_listing import list_folder
from weightsvc._formats.virtual_files import VirtualFile
from weightsvc._store.version_reader import VersionReader

BERT = {"model_type": "bert"}
LAYERS = {f"layer/{number}/weight": counting(10) + number for number in range(11)}
STATE_DICT = {"encoder.weight": counting(2)}
OPTIMIZER = {"state": {"encoder.weight": {"exp_avg": counting(2)}}, "param_groups": [{"lr": 0.1}]}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(folder_listing, "SHARD_BYTES", 160)


def saved(what, files, **options):
    encoded = {path: json.dumps(content).encode() for path, content in files.items()}
    return weightsvc.save(what, "net", files=encoded, **options)


def content_of(file, first=0, end=None):
    return b"".join(b"".join(batch) for batch in file.read(first, file.size if end is None else end, 24))


def test_a_pull_writes_the_shards_that_are_listed(tmp_path):
    values = {**LAYERS, "head": counting(100), "packed": np.ones((2, 2), ml_dtypes.float4_e2m1fn)}
    version = saved(values, {"config.json": BERT})
    version.export(f"{tmp_path}/out/")
    files = list_folder(version).files
    written = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert {path: content_of(file) for path, file in files.items()} == written
    assert all(re.fullmatch("[0-9a-f]{32}", file.etag) for file in files.values())
    shards = json.loads(written["model.safetensors.index.json"])["weight_map"]
    assert shards.pop("head") == "model-00001-of-00004.safetensors"
    assert [int(shards[f"layer.{number}.weight"][6:11]) for number in range(11)] == [2] * 4 + [3] * 4 + [
        4
    ] * 3
    for name, value in weightsvc.open(tmp_path / "out").read(LAYERS).items():
        assert_same(value, LAYERS[name])


def test_only_the_shard_with_a_change_gets_another_etag_and_no_weight_is_read(monkeypatch):
    first = saved(LAYERS, {}, metadata={"step": 1})
    changed = dict(reversed(LAYERS.items())) | {"layer/10/weight": counting(10)}
    second = saved(changed, {}, metadata={"step": 2, "note": "later"})
    monkeypatch.delattr(VersionReader, "fill")
    old, new = (
        {path: file.etag for path, file in list_folder(each).files.items()} for each in (first, second)
    )
    assert [path for path in old if old[path] != new[path]] == ["model-00003-of-00003.safetensors"]


def test_every_range_of_a_file():
    values = {"a": counting(2, 2, 3).astype("int16"), "none": counting(0, 2), "one": counting(1)[0]}
    file = VirtualFile(b"head", list(checkpoint_from_values(values).values()))
    whole = b"head" + b"".join(value.tobytes() for value in values.values())
    for first in range(len(whole) + 1):
        for end in range(first, len(whole) + 1):
            assert content_of(file, first, end) == whole[first:end]


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"adapter_config.json": {}}, "adapter_model.safetensors"),
        ({"config.json": {**BERT, "transformers_weights": "a.safetensors"}}, "a.safetensors"),
        ({"config.json": {"architecture": "resnet18"}}, "model.safetensors"),
        ({"modules.json": [{"type": "sentence_transformers.models.StaticEmbedding"}]}, "model.safetensors"),
    ],
)
def test_a_loader_that_reads_no_shards_gets_one_file(files, path):
    assert set(list_folder(saved(LAYERS, files)).files) == {*files, path}


def test_a_config_may_name_the_index():
    files = {"config.json": {**BERT, "transformers_weights": "a.safetensors.index.json"}}
    listed = list_folder(saved(STATE_DICT, files)).files
    assert list(listed) == ["a-00001-of-00001.safetensors", "a.safetensors.index.json", "config.json"]


def test_a_pull_says_that_the_folder_of_a_training_state_has_only_the_model(tmp_path):
    files = {"model/config.json": BERT, "vocab.txt": ""}
    saved({"model": STATE_DICT, "ema": STATE_DICT, "optimizer": OPTIMIZER, "epoch": 2}, files)
    printed = run_cli("pull", "net:1", f"{tmp_path}/out/").stdout
    assert "1 variable and 2 files" in printed
    assert "To resume" in printed
    pulled = weightsvc.open(tmp_path / "out")
    assert [each.key for each in pulled.values()] == ["encoder.weight"]
    assert list(pulled.files) == ["config.json", "vocab.txt"]


@pytest.mark.parametrize(
    ("state", "files", "cause"),
    [
        ({"ema": STATE_DICT}, {"config.json": BERT}, "any of the scopes 'ema', 'model'"),
        ({"ema": STATE_DICT}, {"ema/config.json": BERT, "model/config.json": BERT}, "several models"),
        ({}, {"config.json": BERT, "model/config.json": {"model_type": "t5"}}, "differ in 'model_type'"),
        ({"model": {"encoder._flat_param": counting(2)}}, {"config.json": BERT}, "FSDP has flattened"),
        ({"names": np.array(["a"])}, {}, "lack 'names'.*pull --partial"),
        ({"optimizer": OPTIMIZER, "classes": {1, 2}}, {}, "model.pt.*weightsvc pull"),
    ],
)
def test_a_folder_that_cannot_be_served_is_refused_with_the_cause(state, files, cause):
    with pytest.raises(FormatError, match=cause):
        list_folder(saved({"model": STATE_DICT, **state}, files))


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ({"config.json": BERT, "vocab.txt": ""}, "from transformers import AutoModel, AutoTokenizer"),
        ({"config.json": {**BERT, "architectures": ["BertModel"]}}, "from transformers import BertModel"),
        ({"config.json": {**BERT, "architectures": ["BertModel; exit()"]}}, None),
        ({"config.json": {**BERT, "auto_map": {"AutoModel": "own.Model"}}}, None),
        (
            {"config.json": {"_diffusers_version": "1", "_class_name": "VQModel"}},
            "from diffusers import VQModel",
        ),
        ({"adapter_config.json": {}}, "from peft import PeftModel"),
        ({"config.json": BERT, "modules.json": []}, "from sentence_transformers import SentenceTransformer"),
        ({}, None),
    ],
)
def test_the_loader_is_told_by_the_configs(files, line):
    loader = list_folder(saved(STATE_DICT, files)).loader
    assert (loader and loader.code("weightsvc/net", "1").splitlines()[0]) == line
