"""Sample checkpoints to write to a directory, and checks that a source holds them."""

import json
import multiprocessing
import warnings

import numpy as np

import weightsvc
from tests.values import counting

VALUES = {"encoder/table": counting(300, 200), "head/bias": counting(7, start=5)}


def write(path, values=VALUES):
    path.parent.mkdir(parents=True, exist_ok=True)
    weightsvc.open(values).export(path)


def overwrite(path):
    """Write other values, which leave the file's size as it is."""
    write(path, {name: value + 1 for name, value in VALUES.items()})


def write_layouts(root):
    """Write every kind of checkpoint that is more than one file."""
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(VALUES, 1)}
    for name, shard in shards.items():
        write(root / "sharded" / shard, {name: VALUES[name]})
    stored = weightsvc.open(root / "sharded/model-00001-of-00002.safetensors")
    index = {stored[name].key: shard for name, shard in shards.items()}
    (root / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    write(root / "run/model.ckpt")
    (root / "run/checkpoint").write_text('model_checkpoint_path: "/elsewhere/run/model.ckpt"\n')
    write(root / "saved/variables/variables.index")
    (root / "saved/saved_model.pb").write_bytes(b"\x08\x01")


LAYOUTS = [
    *("sharded", "sharded/model.safetensors.index.json", "sharded/model-00002-of-00002.safetensors"),
    *("run/", "run/model.ckpt", "run/model.ckpt.index", "saved", "saved/saved_model.pb"),
]


def assert_holds(source, values=VALUES):
    with weightsvc.open(source) as checkpoint:
        read = checkpoint.read()
    assert sorted(read) == sorted(values)
    for name, value in values.items():
        np.testing.assert_array_equal(read[name], value, strict=True)


def assert_a_fork_reads(source):
    child = multiprocessing.get_context("fork").Process(target=assert_holds, args=(source,))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
