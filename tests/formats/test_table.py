"""One suite for every row of the table of formats."""

import functools
import json
import os
import pickle
import tempfile
import zipfile
from pathlib import Path

import keras
import pytest

import weightsvc
from tests.formats import foreign, torch_files
from tests.values import assert_same, counting
from weightsvc import WeightsvcError
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._formats.table import FORMATS, what_is_read, what_is_written
from weightsvc._io.archives import open_zip
from weightsvc._io.local import LocalFolder

KERNEL = counting(3, 4)
ROWS = {row.module: row for row in FORMATS}


@functools.cache
def keras_archive():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, use_bias=False, name="dense")])
    model.set_weights([KERNEL])
    with tempfile.TemporaryDirectory() as directory:
        model.save(f"{directory}/model.keras")
        return Path(directory, "model.keras").read_bytes()


def write_model(directory):
    (directory / "model.keras").write_bytes(keras_archive())
    return directory / "model.keras"


def exported(suffix, file=None):
    def make(directory):
        weightsvc.open(write_model(directory)).export(directory / f"sample{suffix}")
        return file or f"sample{suffix}"

    return make


def sharded(directory):
    index = {"weight_map": {"dense/kernel": exported(".safetensors")(directory)}}
    (directory / "sample.safetensors.index.json").write_text(json.dumps(index))
    return "sample.safetensors.index.json"


def of_pytorch(directory):
    (directory / "sample.pt").write_bytes(torch_files.archive({"dense.kernel": torch_files.tensor(KERNEL)}))
    return "sample.pt"


def unpacked(make):
    def unpack(directory):
        with zipfile.ZipFile(directory / make(directory)) as archive:
            archive.extractall(directory / "unpacked")
        return "unpacked"

    return unpack


# Each writes a checkpoint with one "dense/kernel", and returns the name of what the format opens.
SAMPLES = {
    "pytorch": of_pytorch,
    "safetensors": exported(".safetensors"),
    "archives": exported(".npz"),
    "npz": exported(".npz"),
    "keras.archive": unpacked(exported(".keras")),
    "tensorflow": exported(".ckpt", "sample.ckpt.index"),
    "keras": exported(".h5"),
    "shards": sharded,
    **{
        module: lambda directory, write=write: write(directory, {"dense/kernel": KERNEL}).name
        for module, write in foreign.WRITERS.items()
    },
}


@pytest.fixture(params=ROWS)
def row(request):
    return ROWS[request.param]


def opened(format_, folder, name):
    """Open a sample through the format's own methods, and not through `locate`."""
    file = folder.file(name)
    if file and format_.recognises(file):
        return Checkpoint(format_.open(format_.main_file(file)))
    whole = open_zip(file) if file else folder.folder(name)
    assert format_.recognises_folder(whole)
    return Checkpoint(format_.open_folder(whole))


def test_it_opens_its_sample(row, tmp_path):
    checkpoint = opened(row.load(), LocalFolder(tmp_path), SAMPLES[row.module](tmp_path))
    assert list(checkpoint) == ["dense/kernel"]
    assert_same(checkpoint["dense/kernel"][1:, ::2], KERNEL[1:, ::2])


def test_a_pickle_reads_the_same_files_from_anywhere(row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = weightsvc.open(SAMPLES[row.module](tmp_path))
    before_reading = pickle.dumps(checkpoint)
    checkpoint.read()
    after_reading = pickle.dumps(checkpoint)
    monkeypatch.chdir("/")
    for pickled in (before_reading, after_reading):
        assert_same(pickle.loads(pickled)["dense/kernel"][1:], KERNEL[1:])


def test_it_needs_no_more_than_a_folder(row, tmp_path):
    """An archive has no paths, so a format that reaches for one fails here."""
    name = SAMPLES[row.module](tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in files:
            archive.write(path, path.relative_to(tmp_path))
            path.unlink()
    checkpoint = opened(row.load(), open_zip(LocalFolder(tmp_path).file("all.zip")), name)
    assert_same(checkpoint["dense/kernel"][...], KERNEL)


@pytest.mark.parametrize("data", [b"", b"x", bytes(4096), b"\xff" * 4096, b"Some notes.\n" * 100])
def test_it_claims_nothing_else(row, tmp_path, data):
    (tmp_path / "other").write_bytes(data)
    assert not row.load().recognises(LocalFolder(tmp_path).file("other"))
    assert not row.load().recognises_folder(LocalFolder(tmp_path))


def test_a_truncated_sample_is_refused_by_name(row, tmp_path):
    path = tmp_path / SAMPLES[row.module](tmp_path)
    largest = max(filter(Path.is_file, path.iterdir()), key=os.path.getsize) if path.is_dir() else path
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    with pytest.raises(WeightsvcError, match=path.name.partition(".")[0]):
        weightsvc.open(path).read()


@pytest.mark.parametrize("suffix", [suffix for row in FORMATS for suffix in row.written])
def test_what_it_writes_it_reads(suffix, tmp_path):
    weightsvc.open(write_model(tmp_path)).export(tmp_path / f"out{suffix}")
    assert_same(weightsvc.open(tmp_path / f"out{suffix}")["dense/kernel"][...], KERNEL)
    assert suffix in what_is_written()


def test_messages_name_every_format():
    assert all(row.title in what_is_read() for row in FORMATS if row.title)
