"""Which checkpoint a path means: any of its files, or a directory that may hold others too."""

import json
import os
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import weightsvc
from tests.formats import foreign, native, torch_files
from tests.io.sites import act_as_object_stores, serve_site
from tests.values import counting
from weightsvc import CorruptionError, FormatError, NotFoundError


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


def write_torch(path, *keys):
    path.write_bytes(torch_files.archive({key: torch_files.tensor(counting(2)) for key in keys}))
    return path


@pytest.mark.parametrize(
    "name", ["pytorch_model-0000{}-of-00002.bin", "net_{}-of-2.pt", "my-run-0000{}-of-00002.fp16.bin"]
)
def test_pytorchs_shards_are_joined_without_their_index(name, tmp_path):
    first, second = (write_torch(tmp_path / name.format(number), f"w{number}") for number in (1, 2))
    for source in (tmp_path, first, second):
        assert list(weightsvc.open(source)) == ["w1", "w2"]
    first.unlink()
    for source in (tmp_path, second):
        with pytest.raises(NotFoundError, match=f"{first.name} is missing.*rename this one"):
            weightsvc.open(source)


def test_a_numbered_fold_is_no_shard(tmp_path):
    assert list(weightsvc.open(write_torch(tmp_path / "fold-1-of-5.pt", "w"))) == ["w"]


@pytest.mark.parametrize("name", ["flax_model-00001-of-00002.msgpack", "tf_model-00002-of-00002.h5"])
def test_a_shard_that_cannot_be_joined_is_refused(name, tmp_path):
    for source in (fill(tmp_path, [name]), tmp_path / name):
        with pytest.raises(FormatError, match=r"one shard of several.*rename this one"):
            weightsvc.open(source)


def test_a_shard_of_any_name_stands_for_all_that_the_usual_index_lists(tmp_path):
    for key in "abc":
        save_file({key: counting(2)}, tmp_path / f"{key}.safetensors")
    index = {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert list(weightsvc.open(tmp_path / "b.safetensors")) == ["a", "b"]
    assert list(weightsvc.open(tmp_path / "c.safetensors")) == ["c"]


@pytest.mark.parametrize(
    ("omitted", "config", "is_sound"),
    [
        ("lm_head.weight", {"tie_word_embeddings": True}, True),
        ("lm_head.weight", {}, True),
        ("lm_head.weight", {"tie_word_embeddings": False}, False),
        ("norm.weight", {"tie_word_embeddings": True}, False),
    ],
)
def test_an_index_may_list_a_tied_key_that_no_shard_holds(omitted, config, is_sound, tmp_path):
    shard = write_torch(tmp_path / "pytorch_model-00001-of-00001.bin", "wte.weight")
    index = {"weight_map": dict.fromkeys(["wte.weight", omitted], shard.name)}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps(config))
    if is_sound:
        assert list(weightsvc.open(tmp_path)) == ["wte/weight"]
    else:
        with pytest.raises(CorruptionError, match="different saves"):
            weightsvc.open(tmp_path)


def test_a_link_that_moves_to_a_file_of_equal_size_and_age_is_noticed(tmp_path):
    for step in (1, 2):
        save_file({"step": counting(1, start=step)}, tmp_path / str(step))
        os.utime(tmp_path / str(step), (0, 0))
    (latest := tmp_path / "latest").symlink_to("1")
    checkpoint = weightsvc.open(latest)
    latest.unlink()
    latest.symlink_to("2")
    with pytest.raises(CorruptionError, match="has changed since it was opened"):
        checkpoint.read()


# Directories that hold several checkpoints.


def fill(directory, paths):
    """Write a file at each path, in the format that its name suggests. Each checkpoint holds its own path."""
    for path in paths:
        file = directory / path
        file.parent.mkdir(parents=True, exist_ok=True)
        values = {"path": np.array(list(path.encode()), "float32")}
        if path.endswith(".index.json"):
            shard = file.name.removesuffix(".index.json").replace(".", "-00001-of-00001.")
            write_weights(file.parent / shard, values)
            file.write_text(json.dumps({"weight_map": {"path": shard}}))
        elif file.name == "config.json":
            file.write_text('{"model_type": "bert"}')
        elif path.endswith(".json"):
            file.write_text("{}")
        elif path.endswith(".png"):
            file.write_bytes(b"a picture")
        else:
            write_weights(file, values)
    return directory


def write_weights(file, values):
    if file.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        file.write_bytes(torch_files.archive({"path": torch_files.tensor(values["path"])}))
    elif file.suffix == ".h5":
        native.write_hdf5(file, values)
    elif file.suffix in (".safetensors", ".npz", ".index"):
        weightsvc.open(values).export(file)
    elif file.name == "_METADATA":
        file.parent.rmdir()
        foreign.write_orbax(file.parent.parent, values).rename(file.parent)
    else:
        foreign.write_flax(file.parent, values).rename(file)


def path_in(source):
    """Return the path under which `fill` wrote the checkpoint that a source means."""
    return bytes(weightsvc.open(source)["path"][...].astype("uint8")).decode()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_site(tmp_path_factory.mktemp("site")) as running:
        yield running


@pytest.fixture(params=["directory", "archive", "bucket"])
def reach(request, tmp_path, site, monkeypatch):
    """A function that makes a directory of files, and returns it as one kind of source that has a listing."""

    def make(paths):
        directory = fill(site.root / "weights" / f"{tmp_path.name}-{request.param}", paths.split())
        if request.param == "archive":
            return foreign.tarred(directory, tmp_path / "run.tar.gz")
        if request.param == "bucket":
            act_as_object_stores(site, monkeypatch)
            return f"s3://weights/{directory.name}"
        return directory

    return make


# The first path in each directory is the one that must be taken.
CHOSEN = [
    "model.pt notes.json epoch_1/sample.png 7/model.pt old/model.pt",
    # What a library's loader takes.
    "pytorch_model.bin config.json tf_model.h5 training_args.bin optimizer.pt model.fp16.safetensors",
    "model.safetensors config.json predictions.npz checkpoint-500/model.safetensors",
    "adapter_model.safetensors adapter_config.json adapter_model.bin training_args.bin",
    "adapter_model.bin adapter_config.json config.json predictions.npz",
    # The only weights, since the Trainer's state is none.
    "model.fp16.safetensors config.json training_args.bin optimizer.pt scheduler.pt rng_state_0.pth",
    # The newest step.
    "step_10.pt step_9.pt",
    "checkpoint_10 checkpoint_2",
    "model.ckpt-1000.index model.ckpt-999.index",
    "epoch=2-step=30.ckpt epoch=1-step=20.ckpt",
    "step100_epoch2.pt step900_epoch1.pt logs/curve.png",
    "checkpoint-10/model.safetensors checkpoint-10/config.json checkpoint-10/optimizer.pt "
    "checkpoint-9/model.safetensors checkpoint-11/sample.png",
]
# Every path in these is a candidate.
REFUSED = [
    "best.pt predictions.npz",
    "model.safetensors pytorch_model.bin",
    "optimizer.pt pytorch_model.bin",
    "best.pt step_1.pt step_2.pt",
    "model.ckpt-1.index model.ckpt-2.index other.npz",
    "model_step_2.pt optimizer_step_1.pt",
    "step_01.pt step_1.pt",
    "predictions.npz checkpoint-5/model.pt",
    "step_10/model.pt step_010/model.pt",
    # Another folder has weights too.
    "checkpoint-5/model.safetensors final/model.safetensors",
    "step_1.pt step_2.pt best/unet/model.safetensors",
    "eval_step_20/predictions.npz weights/best.pt",
    "predictions.npz weights/best.pt",
    "predictions.npz lightning_logs/version_0/checkpoints/last.ckpt",
    "step_1.pt final/model.pt",
    # These numbers are no steps.
    "lr_epochs10.pt lr_epochs50.pt",
    "fold_1.pt fold_2.pt",
    "resnet18.pt resnet50.pt",
    "epoch=1-loss=0.5.ckpt epoch=2-loss=0.7.ckpt",
    "checkpoint-0.91.pt checkpoint-1.91.pt",
    "checkpoint-00001-of-00002.bin checkpoint-00002-of-00002.bin",
    "ckpt_00000.weights.h5 ckpt_00001.weights.h5",
]


def assert_lists(source, paths):
    names = ", ".join(repr(path.partition("/")[0]) for path in paths.split())
    with pytest.raises(FormatError, match=re.escape(f"several checkpoints: {names}.")):
        weightsvc.open(source)


@pytest.mark.parametrize("paths", CHOSEN)
def test_the_checkpoint_that_a_directory_means(paths, reach):
    assert path_in(reach(paths)) == paths.split()[0]


@pytest.mark.parametrize("paths", REFUSED)
def test_several_candidates_are_listed(paths, reach):
    assert_lists(reach(paths), paths)


@pytest.mark.parametrize(
    ("config", "order"),
    [
        (
            {"model_type": "bert"},
            "model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json",
        ),
        (
            {"_diffusers_version": "0.30.0"},
            "diffusion_pytorch_model.safetensors.index.json diffusion_pytorch_model.safetensors "
            "diffusion_pytorch_model.bin",
        ),
    ],
    ids=["transformers", "diffusers"],
)
def test_the_order_of_a_librarys_loader(config, order, tmp_path):
    fill(tmp_path, [*order.split(), "diffusion_pytorch_model.fp16.safetensors", "model.fp16.safetensors"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in order.split():
        assert path_in(tmp_path) == name
        (tmp_path / name).unlink()
    with pytest.raises(FormatError, match=r"several checkpoints: .*'model\.fp16\.safetensors'"):
        path_in(tmp_path)


def test_a_config_may_name_the_weights(folder):
    fill(folder, ["model.safetensors", "tuned.safetensors", "../outside.safetensors"])
    (folder / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    assert path_in(folder) == "tuned.safetensors"
    (folder / "config.json").write_text('{"transformers_weights": "../outside.safetensors"}')
    with pytest.raises(FormatError, match="outside its own directory"):
        path_in(folder)


@pytest.mark.parametrize("config", ['{"lr": 0.1}', "not JSON"])
def test_another_programs_config_chooses_nothing(config, folder):
    (fill(folder, ["pytorch_model.bin"]) / "config.json").write_text(config)
    assert path_in(folder) == "pytorch_model.bin"
    assert_lists(fill(folder, ["best.safetensors"]), "best.safetensors pytorch_model.bin")


def test_a_model_and_an_adapter_are_two_checkpoints(tmp_path):
    weights = "model.safetensors adapter_model.safetensors"
    assert_lists(fill(tmp_path, [*weights.split(), "config.json", "adapter_config.json"]), weights)


def test_the_trainers_state_is_never_the_model(tmp_path):
    with pytest.raises(NotFoundError, match="No weights in the directory"):
        weightsvc.open(fill(tmp_path, ["config.json", "optimizer.pt"]))


@pytest.mark.parametrize("newest", ["optimizer.pt", "optimizer.bin", "unet/model.safetensors"])
def test_a_newest_step_without_a_model_is_neither_opened_nor_skipped(newest, tmp_path):
    fill(tmp_path, ["step_1/model.pt", f"step_2/{newest}"])
    with pytest.raises((FormatError, NotFoundError), match="step_2"):
        weightsvc.open(tmp_path)


def test_a_damaged_newest_step_is_not_skipped(tmp_path):
    fill(tmp_path, ["step_1/pytorch_model.bin", "step_2/notes.json"])
    (tmp_path / "step_2/pytorch_model.bin").touch()
    with pytest.raises(FormatError, match=r"step_2/pytorch_model\.bin is empty"):
        weightsvc.open(tmp_path)


def test_a_librarys_weights_win_over_tensorflows_state_file(tmp_path):
    fill(tmp_path, ["model.ckpt-1.index", "config.json"])
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-1"')
    assert path_in(tmp_path) == "model.ckpt-1.index"
    assert path_in(fill(tmp_path, ["model.safetensors"])) == "model.safetensors"


def test_a_step_brings_the_files_in_its_own_folder(tmp_path):
    fill(tmp_path, ["checkpoint-5/model.safetensors", "checkpoint-5/config.json", "tokenizer.json"])
    assert list(weightsvc.open(tmp_path).files) == ["config.json"]


def test_a_state_file_wins_over_a_higher_step_and_other_weights(tmp_path):
    fill(tmp_path, ["model.ckpt-1.index", "model.ckpt-2.index", "best.pt"])
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-1"')
    assert path_in(tmp_path) == "model.ckpt-1.index"


def test_a_saved_model_wins_over_weights_in_its_folder(tmp_path):
    fill(tmp_path, ["variables/variables.index", "io.npz", "other.pt"])
    graph = foreign.write_frozen(tmp_path, {"frozen": counting(2)})
    saved_model = SavedModel(
        meta_graphs=[{"graph_def": tf.compat.v1.GraphDef.FromString(graph.read_bytes())}]
    )
    (tmp_path / "saved_model.pb").write_bytes(saved_model.SerializeToString())
    assert path_in(tmp_path) == "variables/variables.index"
    shutil.rmtree(tmp_path / "variables")
    assert list(weightsvc.open(tmp_path)) == ["frozen"]


def test_damaged_weights_are_not_passed_over(tmp_path):
    fill(tmp_path, ["step_1.pt"])
    (tmp_path / "train.bin").write_bytes(b"tokens")
    assert path_in(tmp_path) == "step_1.pt"
    (tmp_path / "step_2.pt").touch()
    with pytest.raises(FormatError, match=r"step_2\.pt is empty"):
        path_in(tmp_path)
    (tmp_path / "best.pt").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert_lists(tmp_path, "best.pt step_1.pt step_2.pt")


def test_a_long_run_is_listed_by_its_newest_step(tmp_path):
    assert_lists(fill(tmp_path, ["z.pt", *(f"step_{step}.pt" for step in range(30))]), "step_29.pt z.pt")


def write_manager_steps(directory, *names):
    for name in names:
        fill(directory, [f"{name}/default/_METADATA"])
        (directory / name / "_CHECKPOINT_METADATA").write_text("{}")
    return directory


def test_the_folders_of_orbax_are_steps_only_if_they_share_a_prefix(tmp_path):
    write_manager_steps(tmp_path, "run_9", "run_10", "checkpoint_11.orbax-checkpoint-tmp-5")
    assert path_in(tmp_path) == "run_10/default/_METADATA"
    assert_lists(fill(tmp_path, ["best/_METADATA"]), "run_10 best")
    assert_lists(fill(tmp_path, ["teacher_7/_METADATA"]), "run_10 teacher_7 best")


def test_a_number_that_a_user_gave_an_orbax_tree_is_no_step(tmp_path):
    assert path_in(fill(tmp_path / "a", ["depth_1/_METADATA"])) == "depth_1/_METADATA"
    assert_lists(fill(tmp_path / "a", ["depth_2/_METADATA"]), "depth_1 depth_2")
    assert_lists(write_manager_steps(tmp_path / "b", "seed_1", "seed_2"), "seed_1 seed_2")
    assert path_in(fill(tmp_path / "c", ["step_1/_METADATA", "step_2/_METADATA"])) == "step_2/_METADATA"


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_path_may_lead_into_an_archive(kind, folder, tmp_path):
    fill(folder, ["policy.pth", "optimizer.pth", "old/model.safetensors", "old/config.json"])
    archive = shutil.make_archive(tmp_path / "agent", kind, folder)
    with pytest.raises(FormatError, match=f"Give the path of one, as in {re.escape(archive)}/"):
        weightsvc.open(archive)
    with serve_site(tmp_path) as site:
        for source in (archive, archive.replace(str(tmp_path), site.url)):
            assert path_in(f"{source}/policy.pth") == "policy.pth"
            assert list(weightsvc.open(f"{source}/old/").files) == ["config.json"]
            with pytest.raises(NotFoundError, match=r"has no 'new/policy\.pth'.*'policy\.pth'"):
                weightsvc.open(f"{source}/new/policy.pth")
    weightsvc.save(weightsvc.open(f"{archive}/policy.pth"), "net")
    assert weightsvc.connect().versions("net")[0].parents == [f"{archive}/policy.pth"]


def test_a_pickle_in_an_archived_folder_does_not_make_it_a_pytorch_file(folder, tmp_path):
    fill(folder, ["model.safetensors", "cache/data.pkl"])
    assert path_in(foreign.tarred(folder, tmp_path / "a.tar", "w", ".")) == "model.safetensors"


def test_a_web_server_has_no_listing_so_only_the_usual_names_are_found(tmp_path):
    fill(tmp_path, ["model/pytorch_model.bin", "model/best.pt", "run/step_1.pt"])
    with serve_site(tmp_path) as site:
        assert path_in(f"{site.url}/model/") == "model/pytorch_model.bin"
        with pytest.raises(NotFoundError, match="Give the URL of a file"):
            path_in(f"{site.url}/run/")
