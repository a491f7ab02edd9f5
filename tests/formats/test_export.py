"""What weightsvc writes, each format's own reader reads."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import weightsvc
from tests.cli.commands import run_cli
from tests.formats import native
from tests.frameworks.watched import Watched
from tests.values import assert_same, counting
from weightsvc import Checkpoint, CorruptionError, FormatError
from weightsvc._checkpoint.memory import checkpoint_from_values

DTYPES = {
    ".safetensors": [*set(native.PLAIN) - {"complex128"}, "bfloat16", "float8_e4m3fn", "float8_e5m2"],
    ".npz": native.PLAIN,
    ".h5": [*native.PLAIN, "bfloat16", "float8_e5m2"],
    ".ckpt": [*native.PLAIN, "bfloat16", "float8_e5m2", "string"],
}
PARTS = [((0, 0), (2, 6)), ((2, 0), (3, 1)), ((2, 1), (3, 5))]


@pytest.mark.parametrize("suffix", DTYPES)
def test_every_dtype(suffix, tmp_path):
    shapes = [(3, 5), (), (0, 2)]
    values = {
        f"é.{d}/{n}": np.asarray(counting(*s, start=1, dtype=d))
        for d in DTYPES[suffix]
        for n, s in enumerate(shapes)
    }
    values |= {f"many/{number}": counting(2, start=number) for number in range(1100)}
    if suffix != ".safetensors":
        values["words"] = np.array([[b"", "é".encode()], [b"x" * 300, b"y"]], object)
    checkpoint_from_values(values).export(path := tmp_path / f"out{suffix}")
    assert native.read(path) == {name: native.summary(value) for name, value in values.items()}
    again = weightsvc.open(path).read()
    assert set(again) == set(values)
    for name, value in values.items():
        assert_same(again[name], value)


def test_parts_are_kept_and_a_saver_restores_them(tmp_path):
    value = counting(5, 6)
    source = weightsvc.open(native.write_tensorflow(tmp_path / "in", {"net/w": value}, {"net/w": PARTS}))
    source.export(tmp_path / "between.safetensors")
    weightsvc.open(tmp_path / "between.safetensors").export(prefix := str(tmp_path / "out.ckpt"))
    assert weightsvc.open(prefix)["net/w"].parts == PARTS
    assert_same(tf.train.load_checkpoint(prefix).get_tensor("net/w"), value)
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        variable = v1.get_variable("net/w", (5, 6), partitioner=v1.fixed_size_partitioner(2, axis=1))
        v1.train.Saver().restore(session, prefix)
        assert_same(session.run(tf.convert_to_tensor(variable)), value)


def test_an_object_checkpoint_is_restored_by_tensorflow_after_a_push(tmp_path):
    path = tf.train.Checkpoint(net=tf.train.Checkpoint(w=tf.Variable([1.0, 2.0]))).write(tmp_path / "in")
    weightsvc.save(weightsvc.open(path), "net").export(tmp_path / "out.ckpt")
    variable = tf.Variable([0.0, 0.0])
    tf.train.Checkpoint(net=tf.train.Checkpoint(w=variable)).read(
        str(tmp_path / "out.ckpt")
    ).assert_consumed()
    assert variable.numpy().tolist() == [1, 2]


def test_safetensors_gets_its_keys_and_metadata_back(tmp_path):
    save_file({"a.b": counting(2)}, tmp_path / "in", {"format": "pt"})
    weightsvc.save(weightsvc.open(tmp_path / "in"), "net", metadata={"step": 3}).export(
        out := tmp_path / "out.safetensors"
    )
    with safe_open(out, "numpy") as file:
        assert (file.keys(), file.metadata()["format"]) == (["a.b"], "pt")
    assert (list(weightsvc.open(out)), weightsvc.open(out).metadata) == (["a/b"], {"format": "pt", "step": 3})


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("out.h5", {"a": 1, "a/b": 2}, r"'a' \(it is also a scope"),
        ("out.h5", {"a": [b"x\0y"]}, "cannot hold a zero byte"),
        ("out.npz", {"a": [b"x\0"]}, "cannot end in a zero byte"),
        ("out.npz", {"a": 1, "a.npy": 2}, "NumPy would take it for 'a'"),
        ("out.npz", {"a": counting(2, dtype="bfloat16")}, "no dtype bfloat16"),
        ("out.safetensors", {"a": ["x"]}, "no dtype string"),
        ("out.safetensors", {"__metadata__": 1}, "reserved"),
        ("out.ckpt", {"a": counting(2, dtype="float8_e8m0fnu")}, "no dtype float8_e8m0fnu"),
        ("out.onnx", {"a": 1}, "names no format"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(name, values, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        checkpoint_from_values(values).export(tmp_path / name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", DTYPES)
def test_a_failed_export_leaves_the_old_file(suffix, tmp_path):
    checkpoint_from_values({"w": 1}).export(tmp_path / f"out{suffix}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(CorruptionError):
        Checkpoint(Watched({"w": counting(3)}, damaged="w")).export(tmp_path / f"out{suffix}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    with pytest.raises(weightsvc.NotFoundError, match=r"Cannot write .*absent"):
        checkpoint_from_values({"w": 1}).export(tmp_path / "absent" / f"out{suffix}")


def test_pull_converts_a_scope(tmp_path):
    source = native.write_npz(tmp_path / "in.npz", {"encoder/w": counting(3), "encoder_2/w": counting(4)})
    assert "Wrote 1 variable" in run_cli("pull", source, tmp_path / "OUT.H5", "--scope", "encoder").stdout
    assert_same(weightsvc.open(tmp_path / "OUT.H5").read()["w"], counting(3))


@pytest.mark.parametrize(
    "way", ["1.ckpt", pytest.param("1.npz 2.h5 3.ckpt net:1 4.safetensors", marks=pytest.mark.slow)]
)
def test_one_large_variable_streams_through_the_formats_without_tensorflow(way, tmp_path):
    """It is larger than the memory that the process may use. benchmarks/scale.py does this with 4 GB."""
    with (tmp_path / "0.safetensors").open("wb") as file:
        header = b'{"w":{"dtype":"F32","shape":[100,1000000],"data_offsets":[0,400000000]}}'
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(400_000_000 - 4, 1)
        file.write(np.float32(7).tobytes())
    code = """
import re, sys, weightsvc
source = "0.safetensors"
for target in sys.argv[1:]:
    if target == "net:1":
        weightsvc.save(weightsvc.open(source), "net")
    else:
        weightsvc.open(source).export(target)
    source = target
assert weightsvc.open(source)["w"][-1, -1] == 7 and "tensorflow" not in sys.modules
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    peak = subprocess.run(
        [sys.executable, "-c", code, *way.split()], cwd=tmp_path, check=True, stdout=subprocess.PIPE
    ).stdout
    for path in tmp_path.iterdir():
        path.unlink()
    assert int(peak) < 300_000


def test_a_scope_of_safetensors_keeps_its_dots(tmp_path):
    save_file({"model.layers.0.w": counting(2), "head.w": counting(3)}, tmp_path / "in.safetensors")
    for source in (file := weightsvc.open(tmp_path / "in.safetensors"), weightsvc.save(file, "net")):
        source.scope("model").export(out := tmp_path / "out.safetensors")
        assert (list(load_file(out)), list(weightsvc.open(out))) == (["layers.0.w"], ["layers/0/w"])


def test_metadata_that_another_tool_edited_is_read_as_edited(tmp_path):
    weightsvc.save({"w": 1}, "net", metadata={"by": "us", "gone": "x", "step": 7}).export(
        path := tmp_path / "m.safetensors"
    )
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"by": "them", "new": "y"}
    del metadata["gone"]
    save_file(load_file(path), tmp_path / "edited.safetensors", metadata)
    assert weightsvc.open(tmp_path / "edited.safetensors").metadata == {"by": "them", "new": "y", "step": 7}


def test_a_file_that_is_replaced_keeps_its_permissions(tmp_path):
    for mode in (0o600, 0o664):
        (path := tmp_path / f"{mode}.npz").touch()
        path.chmod(mode)
        weightsvc.save({"w": 1}, "net").export(path)
        assert path.stat().st_mode & 0o777 == mode
