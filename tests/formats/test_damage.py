"""Damaged and hostile files get an error that names the damage."""

import io
import json
import pickle
import random
import shutil
import struct
import zipfile
from unittest import mock

import h5py
import numpy as np
import pytest

import weightsvc
from tests.formats import native
from tests.formats.damage import files_in, mutate, replaced, zipped
from tests.formats.native import WRITERS
from tests.values import assert_same, counting, flip_bit
from weightsvc import CorruptionError, FormatError, LimitError, NotFoundError, WeightsvcError

VALUES = {"net/bias": counting(50), "net/kernel": counting(300, 200, start=7)}
CHECKSUMMED = ["tensorflow", "tensorflow v1", "npz", "npz, compressed", "hdf5, compressed"]


def written(kind, directory, values=VALUES):
    """Write a checkpoint. Return the path to open, and its largest file."""
    if "sharded" in kind:
        values = {name.replace("/", "."): value for name, value in values.items()}
    write, _ = WRITERS[kind]
    source = write(directory / "file", values)
    return source, max(files_in(directory), key=lambda path: path.stat().st_size)


def safetensors_with(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def npy(shape, descr="<f4"):
    """Return the header of a .npy file."""
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": descr, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def tensor(shape, begin, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_download(kind, tmp_path):
    source, file = written(kind, tmp_path)
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(CorruptionError, match="cut short") as raised:
        weightsvc.open(source)
    assert file.name in str(raised.value)


@pytest.mark.parametrize("kind", CHECKSUMMED)
def test_a_flipped_bit(kind, tmp_path):
    # In V1 the first tensors share a checksum with the listing, so their damage fails `open`.
    source, file = written(kind, tmp_path, {"a": counting(70_000), "net/kernel": counting(600, 500)})
    flip_bit(file, file.stat().st_size // 2)
    for index in (..., (slice(None), slice(None, None, 2))):
        with pytest.raises(CorruptionError, match=r"'net/kernel' from .*file"):
            weightsvc.open(source)["net/kernel"][index]


@pytest.mark.parametrize("kind", ["tensorflow", "safetensors, sharded"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "HTML"),
    ],
)
def test_a_shard_that_did_not_arrive(kind, content, message, tmp_path):
    source, file = written(kind, tmp_path)
    if content is None:
        file.unlink()
    else:
        file.write_bytes(content)
    with pytest.raises((NotFoundError, FormatError), match=f"{file.name}.*{message}"):
        weightsvc.open(source)


def test_an_index_from_another_step(tmp_path):
    native.write_tensorflow(tmp_path / "a", VALUES)
    native.write_tensorflow(tmp_path / "b", {name: value + 1 for name, value in VALUES.items()})
    shutil.copy(tmp_path / "b.index", tmp_path / "a.index")
    with pytest.raises(CorruptionError, match=r"'net/bias'.*from another step"):
        weightsvc.open(tmp_path / "a").read()


def test_a_file_that_is_rewritten_while_it_is_open(tmp_path):
    checkpoint = weightsvc.open(native.write_safetensors(tmp_path / "a", VALUES))
    native.write_safetensors(tmp_path / "a", {"other": counting(70_000)})
    with pytest.raises(CorruptionError, match="has changed since it was opened"):
        checkpoint.read()


REFUSALS = {
    "is empty": (FormatError, b""),
    "Git LFS pointer": (FormatError, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "HTML or XML page": (FormatError, b"\n<html><body>Sign in</body></html>"),
    "Python pickle.*runs its code": (FormatError, pickle.dumps({"w": 1})),
    "PyTorch file: its pickle is cut short": (CorruptionError, zipped({"archive/data.pkl": b""})),
    "damaged PyTorch file": (CorruptionError, zipped({"archive/version": b"", "archive/data.pkl": b""})),
    "zip archive of 'run/notes.txt'": (FormatError, zipped({"run/notes.txt": b""})),
    "no known format": (FormatError, b"just some text"),
    "claims 1099511627784 bytes": (CorruptionError, (1 << 40).to_bytes(8, "little") + b"{}"),
    "cannot take 4 bytes": (CorruptionError, safetensors_with({"w": tensor([10**6], 0, 4)}, bytes(4))),
    "'v' .* starts at byte": (
        CorruptionError,
        safetensors_with({"w": tensor([4], 0, 4), "v": tensor([2], 2, 4)}, bytes(4)),
    ),
    "after its last tensor": (CorruptionError, safetensors_with({"w": tensor([4], 0, 4)}, bytes(5))),
    "malformed at 'w'": (CorruptionError, safetensors_with({"w": tensor([-1], 0, 0)})),
    "has 'w' twice": (CorruptionError, safetensors_with(b'{"w":1,"w":2}')),
    "GGML file": (FormatError, b"tjgg" + bytes(60)),
    "OpenVINO model": (FormatError, b'<?xml version="1.0"?>\n<net name="a">'),
    "graph in text form": (FormatError, b'node {\n  name: "a"'),
    "beyond the limit": (LimitError, safetensors_with({"w": tensor([0, 2**62], 0, 0)})),
    "nested too deeply": (LimitError, safetensors_with(b'{"w":' + b"[" * 100_000)),
    "limit of 1000000 variables": (LimitError, safetensors_with(b'{"w":[' + b'"data_offsets",' * 1_000_001)),
    "needs 4000000000000 bytes": (CorruptionError, zipped({"w.npy": npy((10**12,))})),
    "pickle of Python objects": (FormatError, zipped({"w.npy": npy((1,), "|O")})),
    "lists 2000000 members": (
        LimitError,
        b"PK\3\4" + struct.pack("<4s28xQQ28x4s18x", b"PK\6\6", 2 * 10**6, 9, b"PK\5\6"),
    ),
    "outside its own directory": (FormatError, b'{"weight_map": {"w": "a/../../other.safetensors"}}'),
    "places 'w' in '/": (FormatError, b'{"weight_map": {"w": ["/other.weights.h5"]}}'),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message, tmp_path):
    error, content = REFUSALS[message]
    (tmp_path / "model.safetensors").write_bytes(content)
    for source in (tmp_path / "model.safetensors", tmp_path):
        with pytest.raises(error, match=message) as raised:
            weightsvc.open(source)
        assert "model.safetensors" in str(raised.value)


def test_a_header_beyond_the_limit_is_not_read(tmp_path):
    with (tmp_path / "file").open("wb") as file:
        file.write((200 << 20).to_bytes(8, "little") + b'{"')
        file.truncate(201 << 20)
    with pytest.raises(LimitError, match="header"):
        weightsvc.open(tmp_path / "file")


def test_a_zip_bomb(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("w.npy", "w") as member,
    ):
        member.writelines([npy((70 << 20,)), *[bytes(4 << 20)] * 70])
    with pytest.raises(LimitError, match="zip bomb"):
        weightsvc.open(tmp_path / "bomb.npz")


def virtual(file, other):
    layout = h5py.VirtualLayout((50,), "f4")
    layout[:] = h5py.VirtualSource(other, "net/bias", (50,))
    file.create_virtual_dataset("w", layout)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda f, other: f.update(w=h5py.ExternalLink(other, "net/bias")),
            FormatError,
            "'w' .* link to another file",
        ),
        (
            lambda f, other: f.create_dataset("w", (8,), "u1", external=[(other, 0, 8)]),
            FormatError,
            "in another file",
        ),
        (virtual, FormatError, "virtual dataset"),
        (lambda f, _: f.update(loop=f["/"]), FormatError, "more than once"),
        (lambda f, _: f.create_group("a/" * 300), LimitError, "nests groups deeper"),
        (lambda f, _: f.create_dataset("w", (10**6, 10**6), "f4", chunks=True), LimitError, "unpacks from"),
        (lambda f, _: f.create_dataset("w", (4,), "f4"), CorruptionError, "does not hold all"),
    ],
)
def test_hdf5_cannot_lead_elsewhere_or_invent_values(build, error, message, tmp_path):
    with h5py.File(tmp_path / "file", "w") as file:
        build(file, str(native.write_hdf5(tmp_path / "other", VALUES)))
    with pytest.raises(error, match=message):
        weightsvc.open(tmp_path / "file")


def test_hdf5_chunks_left_at_their_fill_value(tmp_path):
    with h5py.File(tmp_path / "file", "w") as file:
        file.create_dataset("w", (6,), "f4", chunks=(2,), fillvalue=7)[2:4] = [1, 2]
    assert weightsvc.open(tmp_path / "file")["w"][1:].tolist() == [7, 1, 2, 7, 7]


def test_a_missing_hdf5_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "file", "w") as file:
        options = {"chunks": (4,), "compression": 499, "allow_unknown_filter": True}
        file.create_dataset("w", (4,), "f4", **options).id.write_direct_chunk((0,), bytes(9))
    with pytest.raises(FormatError, match=r"'w'.*filter 499.*hdf5plugin"):
        weightsvc.open(tmp_path / "file").read()


@pytest.mark.parametrize("kind", ["safetensors", "npz", "hdf5"])
def test_one_tensor_that_cannot_be_held_spoils_no_other(kind, tmp_path):
    path, values = tmp_path / f"a.{kind}", {"odd": np.zeros(4, "u1,f4"), "w": np.array([5], "u1")}
    if kind == "safetensors":
        path.write_bytes(
            safetensors_with({"odd": tensor([4], 0, 3, "F6_E2M3"), "w": tensor([1], 3, 4)}, b"...\5")
        )
    elif kind == "npz":
        np.savez(path, **values)
    else:
        with h5py.File(path, "w") as file:
            file.update(values)
    checkpoint = weightsvc.open(path)
    assert (list(checkpoint), checkpoint["odd"].shape, checkpoint["w"][0]) == (["odd", "w"], (4,), 5)
    with pytest.raises(FormatError, match=r"'odd'.*dtype"):
        checkpoint["odd"][0]
    with pytest.raises(FormatError, match=r"'odd'.*partial=True"):
        weightsvc.save(checkpoint, "a")
    assert list(weightsvc.save(checkpoint, "a", partial=True)) == ["w"]


def fuzz(kind, directory, rounds):
    """Yield the values of a checkpoint, and what was read after each mutation that was not refused."""
    write, _ = WRITERS[kind]
    if "tensorflow" in kind:
        values = {"a": counting(2, 3), "b": counting(4, dtype="string")}
        source = write(directory / "file", values, {"a": [((0, 0), (1, 3)), ((1, 0), (1, 3))]})
    else:
        values = {"a": counting(2, 3), "b": counting(4, dtype="uint8")}
        source = write(directory / "file", values)
    files, chance, refused = files_in(directory), random.Random(0), 0
    for _ in range(rounds):
        file = chance.choice(files)
        with replaced(file, mutate(file.read_bytes(), chance)):
            try:
                yield values, weightsvc.open(source).read()
            except WeightsvcError:
                refused += 1
    assert refused > rounds / 4


# HDF5 is left out, since its parser is h5py's.
@pytest.mark.parametrize("kind", [kind for kind in WRITERS if "hdf5" not in kind])
def test_fuzzing_gives_our_errors_or_values(kind, tmp_path, fuzz_rounds):
    for values, read in fuzz(kind, tmp_path, fuzz_rounds):
        if kind in CHECKSUMMED:
            assert set(read) == set(values)
            for name, value in values.items():
                assert_same(read[name], value)


@pytest.mark.parametrize("kind", ["tensorflow", "tensorflow v1"])
def test_fuzzing_a_table_whose_checksums_all_pass(kind, tmp_path, fuzz_rounds, monkeypatch):
    """A crafted file has valid checksums, so they must not be all that protects the parser."""
    monkeypatch.setattr("weightsvc._formats.tensorflow.table.unmask", lambda _: mock.ANY)
    assert len(list(fuzz(kind, tmp_path, fuzz_rounds))) < fuzz_rounds * 3 / 4
