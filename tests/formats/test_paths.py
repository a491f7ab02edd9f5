"""Paths as people give them."""

import json
import os
import shutil

import h5py
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

import weightsvc
from tests.formats import native
from tests.values import counting
from weightsvc import FormatError, NotFoundError


def step_in(source):
    return int(weightsvc.open(source)["step"][0])


def write_run(directory, *steps):
    directory.mkdir(parents=True)
    for step in steps:
        native.write_tensorflow(directory.parent / "plain", {"step": counting(1, start=step)})
        for file in directory.parent.glob("plain.*"):
            file.rename(directory / f"model.ckpt-{step}{file.suffix}")
        (directory / f"model.ckpt-{step}.meta").write_bytes(b"graph")
    return directory


@pytest.mark.parametrize(
    "ending",
    ["", "/", "/checkpoint", *(f"/model.ckpt-2{s}" for s in ("", ".index", ".meta", ".data-00000-of-00001"))],
)
def test_any_file_of_a_run(ending, tmp_path, monkeypatch):
    run = write_run(tmp_path / "my rün [1]", 1, 2)
    (run / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-2"\n')
    (tmp_path / "link").symlink_to(f"{run}{ending}")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert step_in(f"{run}{ending}") == step_in(f"~/{run.name}{ending}") == step_in(tmp_path / "link") == 2


@pytest.mark.parametrize("ending", ["", "saved_model.pb", "variables/", "variables/variables"])
def test_a_saved_model(ending, tmp_path):
    tf.saved_model.save(tf.train.Checkpoint(step=tf.Variable([4])), tmp_path)
    assert step_in(f"{tmp_path}/{ending}") == 4


@pytest.mark.parametrize(
    "state",
    [
        'model_checkpoint_path: "model.ckpt-1"\r\nall_model_checkpoint_paths: "model.ckpt-2"\r\n',
        '\ufeffmodel_checkpoint_path: "model.ckpt-1"',
        'model_checkpoint_path: "C:\\\\runs\\\\a\\\\model.ckpt-1"\r\n',
        'model_checkpoint_path: "../original/model.ckpt-1"\n',
        'model_checkpoint_path: "{original}/model.ckpt-1"\n',
    ],
)
def test_a_copied_run_never_reads_the_original(state, tmp_path):
    copy = write_run(tmp_path / "copy", 1, 2)
    (original := tmp_path / "original").mkdir()
    native.write_tensorflow(original / "model.ckpt-1", {"step": counting(1, start=99)})
    (copy / "checkpoint").write_bytes(state.format(original=original).encode())
    assert step_in(copy) == 1
    (copy / "model.ckpt-1.index").unlink()
    with pytest.raises(NotFoundError, match=r"which is not in .*'model.ckpt-2'"):
        step_in(copy)


def test_several_candidates_are_listed(tmp_path):
    run = write_run(tmp_path / "run", 1, 2)
    native.write_npz(run / "other.npz", {"step": counting(1)})
    with pytest.raises(FormatError, match=r"'model.ckpt-1.index', 'model.ckpt-2.index', 'other.npz'"):
        step_in(run)


def test_content_decides_and_not_the_suffix(tmp_path):
    values = {"step": counting(1, start=5)}
    assert step_in(native.write_safetensors(tmp_path / "A.H5", values)) == 5
    assert step_in(native.write_hdf5(tmp_path / "b.npz", values)) == 5
    assert step_in(native.write_npz(tmp_path / "c.safetensors", values)) == 5
    for file in write_run(tmp_path / "run", 5).iterdir():
        file.rename(file.with_suffix(file.suffix.upper()))
    assert step_in(tmp_path / "run") == 5


def test_a_model_hubs_cache_of_links_to_nameless_blobs(tmp_path):
    index = native.write_safetensors_shards(
        tmp_path / "snapshot", {"step": counting(1, start=6), "w": counting(2)}
    )
    (index.parent / "config.json").write_text("{}")
    for number, file in enumerate(index.parent.iterdir()):
        file.symlink_to(shutil.move(file, tmp_path / f"blob{number}"))
    assert step_in(index) == step_in(index.parent) == 6


@pytest.mark.parametrize("numbers", [(1, 2), (0, 1), (0, 1, 2)])
@pytest.mark.parametrize("has_index", [False, True])
def test_a_shard_stands_for_all_and_never_passes_for_the_whole(numbers, has_index, tmp_path):
    shards = {f"w{n}": tmp_path / f"model-{n:05}-of-00002.safetensors" for n in numbers}
    for key, shard in shards.items():
        save_file({key: counting(2)}, shard)
    if has_index:
        index = {"weight_map": {key: shard.name for key, shard in shards.items()}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for source in (tmp_path, *shards.values()):
        assert list(weightsvc.open(source)) == list(shards)
    shards.pop("w1").unlink()
    for source in (tmp_path, *shards.values()):
        with pytest.raises(NotFoundError, match=r"model-00001-of-00002.safetensors.* is missing"):
            weightsvc.open(source)


def test_a_link_that_moves_to_a_file_of_equal_size_and_age_is_noticed(tmp_path):
    for step in (1, 2):
        save_file({"step": counting(1, start=step)}, tmp_path / str(step))
        os.utime(tmp_path / str(step), (0, 0))
    (latest := tmp_path / "latest").symlink_to("1")
    checkpoint = weightsvc.open(latest)
    latest.unlink()
    latest.symlink_to("2")
    with pytest.raises(weightsvc.CorruptionError, match="has changed since it was opened"):
        checkpoint.read()


def test_weights_tied_by_soft_links_are_listed_under_each_name(tmp_path):
    with h5py.File(tmp_path / "tied.h5", "w") as file:
        file["embed/w"] = counting(3)
        links = {"head/w": "/embed/w", "head/again": "w", "alias": "/embed", "loop": "/loop"}
        for name, target in links.items():
            file[name] = h5py.SoftLink(target)
    with pytest.warns(UserWarning, match="left out: 'alias', 'loop'"):
        values = weightsvc.open(tmp_path / "tied.h5").read()
    assert {name: value.tolist() for name, value in values.items()} == {
        name: [0, 1, 2] for name in ("embed/w", "head/w", "head/again")
    }
