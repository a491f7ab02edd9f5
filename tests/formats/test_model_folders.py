"""The files in a version: what a push takes, and the folder that a pull writes."""

import json

import msgspec
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import weightsvc
from tests.cli.commands import run_cli
from tests.formats import foreign, native, torch_files
from tests.io.sites import serve_site
from tests.values import assert_same, counting
from weightsvc import FormatError, NotFoundError
from weightsvc._checkpoint.memory import checkpoint_from_values

VALUES = {"encoder.w": counting(2, 3)}
TAKEN = {
    "1_Pooling/config.json": b"{}",
    "config.json": b'{"model_type": "bert"}',
    "merges.txt": b"",
    "modules.json": b"[]",
    "vocab.txt": b"a\r\nb",
}
LEFT = [".env", "modeling.py", "runs/events.out", "trainer_state.json", "1_Pooling/.token"]


def contents(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def hub_folder(tmp_path):
    folder = tmp_path / "hub"
    for path, content in (TAKEN | dict.fromkeys(LEFT, b"secret")).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    native.write_safetensors(folder / "model.safetensors", VALUES)
    native.write_hdf5(folder / "tf_model.h5", {"other": counting(1)})
    (folder / "pytorch_model.bin").write_bytes(
        torch_files.archive({"other": torch_files.tensor(counting(1))})
    )
    (folder / "tokenizer.json").symlink_to(foreign.written(tmp_path / "private", b"secret"))
    return folder


def test_a_hub_folder_there_and_back(hub_folder, tmp_path):
    _, took, left = run_cli("push", hub_folder, "net").stdout.splitlines()
    assert took == f"Took 5 files: {str(list(TAKEN))[1:-1]}."
    assert left.startswith(
        "Left 8 files: '.env', '1_Pooling/.token', 'modeling.py', 'pytorch_model.bin', 'runs/'"
    )
    assert "vocab.txt" in run_cli("ls", "net:1").stdout
    assert "1 variable and 5 files" in run_cli("pull", "net:1", f"{tmp_path}/a/out/").stdout
    pulled = contents(tmp_path / "a/out")
    assert b'"format":"pt"' in pulled.pop("model.safetensors")
    assert pulled == TAKEN == dict(weightsvc.open("net:1").files)
    again = weightsvc.open(tmp_path / "a/out")
    assert (again["encoder/w"].key, again.metadata) == ("encoder.w", {"format": "pt"})
    assert "Left 13 files" in run_cli("push", hub_folder, "net", "--scope", "encoder").stdout
    assert (list(weightsvc.open("net:2")), len(weightsvc.open("net:2").files)) == (["w"], 0)


@pytest.mark.parametrize("index", ["model", "other"])
def test_an_index_beside_model_safetensors_counts_only_if_it_lists_it(index, hub_folder):
    def names_with(weight_map):
        (hub_folder / f"{index}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return sorted(weightsvc.open(hub_folder))

    native.write_safetensors(hub_folder / "head.safetensors", {"h": counting(1)})
    assert names_with({"h": "head.safetensors", "encoder.w": "model.safetensors"}) == ["encoder/w", "h"]
    assert names_with({"h": "head.safetensors"}) == names_with({"h": "gone.safetensors"}) == ["encoder/w"]


def test_numbered_folders_count_only_as_a_sentence_transformers_modules(hub_folder):
    (hub_folder / "modules.json").unlink()
    assert list(weightsvc.open(hub_folder).files) == ["config.json", "merges.txt", "vocab.txt"]


def test_a_modules_weights_in_a_pickle_are_not_dropped_unnoticed(hub_folder):
    pickle = hub_folder / "1_Pooling/pytorch_model.bin"
    pickle.write_bytes(torch_files.archive({"linear.weight": torch_files.tensor(counting(2))}))
    with pytest.raises(FormatError, match=r"1_Pooling/pytorch_model\.bin.*model\.safetensors.*partial"):
        weightsvc.save(weightsvc.open(hub_folder), "net")
    given = {"1_Pooling/pytorch_model.bin": pickle}
    assert set(weightsvc.save(weightsvc.open(hub_folder), "net", files=given).files) == {*TAKEN, *given}
    weightsvc.open(pickle).export(pickle.with_name("model.safetensors"))
    assert "1_Pooling/model.safetensors" in weightsvc.save(weightsvc.open(hub_folder), "net").files


def test_a_tokenizers_rarer_files_are_taken(hub_folder):
    names = {"emoji.json", "spm_char.model", "prophetnet.tokenizer", "word_shape.json"}
    for name in names:
        (hub_folder / name).touch()
    assert set(weightsvc.open(hub_folder).files) == {*TAKEN, *names}


def test_a_training_checkpoint_makes_a_folder_of_its_model(folder, tmp_path):
    source = tmp_path / "last.ckpt"
    source.write_bytes(torch_files.archive({"state_dict": {"encoder.w": torch_files.tensor(counting(2))}}))
    weightsvc.save(weightsvc.open(source), "net", files=TAKEN).export(f"{folder}/")
    assert weightsvc.open(folder)["encoder/w"].key == "encoder.w"


def test_files_that_differ_only_in_case_do_not_stop_a_push(hub_folder):
    for name in ("A.spm", "a.spm"):
        (hub_folder / name).touch()
    assert set(weightsvc.save(weightsvc.open(hub_folder), "net").files) == {*TAKEN, "A.spm"}


@pytest.mark.parametrize(
    ("files", "name", "path"),
    [
        ({"config.json": {"model_type": "bert"}}, "encoder/w", "model.safetensors"),
        ({"config.json": {"_diffusers_version": "1"}}, "encoder/w", "diffusion_pytorch_model.safetensors"),
        (
            {"config.json": {"model_type": "x", "transformers_weights": "a.safetensors"}},
            "a/w",
            "a.safetensors",
        ),
        ({"config.json": {}, "adapter_config.json": {}}, "base_model/lora_A", "adapter_model.safetensors"),
    ],
)
def test_the_weights_go_where_their_loader_looks(files, name, path, tmp_path):
    encoded = {file: json.dumps(config).encode() for file, config in files.items()}
    weightsvc.save({name: counting(2)}, "net", files=encoded).export(f"{tmp_path}/out/")
    assert set(contents(tmp_path / "out")) == {*files, path}
    assert weightsvc.open(tmp_path / "out" / path)[name].key == name.replace("/", ".")


@pytest.mark.parametrize(
    "stem", ["diffusion_pytorch_model.fp16", "diffusion_pytorch_model.fp16-00001-of-00001"]
)
def test_a_variant_is_pulled_under_its_own_name_too(stem, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/config.json").write_text('{"_diffusers_version": "1"}')
    weightsvc.save({"w": counting(2)}, "net").export(tmp_path / f"in/{stem}.safetensors")
    weightsvc.save(weightsvc.open(tmp_path / "in"), "net").export(f"{tmp_path}/out/")
    plain, variant = (tmp_path / f"out/diffusion_pytorch_model{each}.safetensors" for each in ("", ".fp16"))
    assert plain.samefile(variant)
    assert list(weightsvc.open(tmp_path / "out")) == ["w"]


def test_flax_weights_go_back_into_msgpack(tmp_path):
    values = {f"layer/{number}/kernel": counting(number * 20, 3) for number in range(20)}
    version = weightsvc.save(weightsvc.open(foreign.write_flax(tmp_path, values)), "net", files=TAKEN)
    version.export(f"{tmp_path}/out/")
    assert set(contents(tmp_path / "out")) == {*TAKEN, "flax_model.msgpack"}
    layers = msgspec.msgpack.decode((tmp_path / "out/flax_model.msgpack").read_bytes())["layer"]
    assert msgspec.msgpack.decode(layers["19"]["kernel"].data) == [
        [380, 3],
        "float32",
        counting(380, 3).tobytes(),
    ]
    again = weightsvc.open(tmp_path / "out").read()
    for name, value in values.items():
        assert_same(again[name], value)


def test_a_folder_that_its_loader_cannot_use_is_refused(folder, tmp_path):
    for what in (weightsvc.open(foreign.write_onnx(tmp_path, VALUES)), {"dense/kernel": counting(2)}):
        with pytest.raises(FormatError, match=r"loader of PyTorch's weights.*Write them to a file"):
            weightsvc.save(what, "net", files=TAKEN).export(f"{folder}/", partial=True)
        assert not contents(folder)


@pytest.mark.parametrize(
    "absent", [(404, {}, b""), (403, {}, b""), (200, {}, b"<html>")], ids=lambda a: str(a[0])
)
def test_a_web_servers_directory_has_its_files(hub_folder, absent):
    (hub_folder / "tokenizer.json").unlink()
    (hub_folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": "../runs"}]')
    with serve_site(hub_folder.parent) as site:
        site.rule = lambda request: None if (site.root / request.path[1:]).is_file() else absent
        version = weightsvc.save(weightsvc.open(f"{site.url}/hub"), "net")
    assert dict(version.files) == dict(weightsvc.open(hub_folder).files)
    assert list(version.files) == list(TAKEN)


def test_a_vocabulary_that_cannot_be_found_by_name_is_a_loss(hub_folder):
    for name in ("tokenizer.json", "vocab.txt"):
        (hub_folder / name).unlink()
    (hub_folder / "tokenizer_config.json").write_text("{}")
    with serve_site(hub_folder) as site, pytest.raises(FormatError, match=r"no vocabulary.*partial=True"):
        weightsvc.save(weightsvc.open(f"{site.url}/"), "net")


@pytest.mark.parametrize("in_collection", [False, True])
def test_a_saved_model_on_a_web_server_has_the_assets_that_its_graph_names(in_collection, tmp_path):
    saved_model, asset = SavedModel(), AssetFileDef(filename="words")
    graph = saved_model.meta_graphs.add()
    if in_collection:
        graph.collection_def["saved_model_assets"].any_list.value.add().Pack(asset)
    else:
        graph.asset_file_def.append(asset)
    for name in ("assets", "variables"):
        (tmp_path / name).mkdir()
    (tmp_path / "saved_model.pb").write_bytes(saved_model.SerializeToString())
    weightsvc.open(VALUES).export(tmp_path / "variables/variables.index")
    with serve_site(tmp_path) as site:
        with pytest.raises(FormatError, match=r"assets/words' .the graph names it.*partial=True"):
            weightsvc.save(weightsvc.open(f"{site.url}/"), "net")
        (tmp_path / "assets/words").write_text("abc")
        assert list(weightsvc.open(f"{site.url}/").files) == ["assets/words", "saved_model.pb"]


def test_one_file_has_none(hub_folder):
    assert not weightsvc.open(hub_folder / "model.safetensors").files


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_saved_model_runs_after_a_pull(is_packed, tmp_path):
    module = tf.Module()
    module.w, module.words = (
        tf.Variable([1.0, 2.0]),
        tf.saved_model.Asset(foreign.written(tmp_path / "words", b"abc")),
    )
    module.run = tf.function(lambda: (module.w * 2, tf.io.read_file(module.words)), input_signature=[])
    tf.saved_model.save(module, source := tmp_path / "saved")
    (tmp_path / "words").unlink()
    source = foreign.tarred(source, tmp_path / "a.tar.gz", inside=".") if is_packed else source
    (tmp_path / "out").mkdir()
    weightsvc.save(weightsvc.open(source), "net").export(f"{tmp_path}/out/")
    loaded = tf.saved_model.load(tmp_path / "out")
    doubled, words = loaded.run()
    assert (doubled.numpy().tolist(), words.numpy()) == ([2, 4], b"abc")

    # An asset that the folder itself lacks is no loss, but a graph that is given other weights needs it.
    (tmp_path / "out/assets/words").unlink()
    without = weightsvc.save(weightsvc.open(tmp_path / "out"), "net")
    without.export(f"{tmp_path}/copy/")
    assert tf.saved_model.load(tmp_path / "copy").w.numpy().tolist() == [1, 2]
    with pytest.raises(FormatError, match="reads 'assets/words', which `files` lacks"):
        weightsvc.save(module, "net", files=dict(without.files)).export(f"{tmp_path}/newer/")


def test_files_are_laid_over_deduplicated_and_compared(tmp_path):
    large = np.random.default_rng(0).bytes(3 << 20)
    first = weightsvc.save(
        VALUES, "net", files={"a": b"1", "b": b"2", "c/d": foreign.written(tmp_path / "d", large)}
    )
    second = weightsvc.save(first, "net", files={"a": b"3", "e": b""})
    assert dict(second.files) == {"a": b"3", "b": b"2", "c/d": large, "e": b""}
    assert (list(second), weightsvc.connect().versions("net")[1].new_size) == (["encoder.w"], 1)
    assert weightsvc.diff(first, second).files == {"a": "changed", "e": "added"}
    assert "removed  c/d" in str(weightsvc.diff(first, VALUES))
    with pytest.raises(NotFoundError, match="Did you mean 'c/d'"):
        second.files["d"]
    with pytest.raises(NotFoundError, match="Give content as bytes"):
        weightsvc.save(VALUES, "net", files={"a": "some text"})


@pytest.mark.parametrize(
    "paths",
    [
        "../a",
        "/a",
        "a/.git/config",
        "a\\b",
        "C:a",
        "a//b",
        "a A",
        "a a/b",
        "Model.safetensors",
        "variables/x",
        "n" * 256,
    ],
)
def test_a_stored_path_is_not_trusted(paths, tmp_path):
    with pytest.raises(FormatError, match=r"cannot name|collide"):
        weightsvc.save(VALUES, "net", files=dict.fromkeys(paths.split(), b""))
    # As a server could send it. What is no valid name is no manifest.
    hidden = {f".weightsvc/files/{path}": np.zeros(1, np.uint8) for path in paths.split()}
    with pytest.raises(FormatError, match=r"cannot name|collide"):
        checkpoint_from_values(VALUES, hidden=hidden).export(f"{tmp_path}/out/")
    assert not list(tmp_path.iterdir())


def test_a_folder_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    with pytest.raises(FormatError, match="no dtype string"):
        weightsvc.save({"s": "text"}, "net", files={"a": b""}).export(f"{tmp_path}/new/out/")
    assert not list(tmp_path.iterdir())
    monkeypatch.chdir(tmp_path)
    (version := weightsvc.save(VALUES, "net")).export("./")
    assert_same(weightsvc.open(".")["encoder.w"][...], VALUES["encoder.w"])
    with pytest.raises(FormatError, match="not an empty directory"):
        version.export("./")


def test_a_file_is_served_as_an_attachment(server):
    weightsvc.save(VALUES, f"{server.url}/with-files", files={'a/é "x".html': b"<script>", "empty": b""})
    files = "/v1/models/with-files/versions/1/files"
    assert server.get(f"{files}?limit=1").json() == {
        "items": [{"path": 'a/é "x".html', "size": 8}],
        "next": "1",
    }
    assert server.get(f"{files}?cursor=1").json()["items"] == [{"path": "empty", "size": 0}]
    answer = server.get(page := f"{files}/a/%C3%A9%20%22x%22.html")
    assert (answer.data, answer.headers["Content-Type"]) == (b"<script>", "application/octet-stream")
    assert answer.headers["Content-Disposition"] == "attachment; filename*=UTF-8''%C3%A9%20%22x%22.html"
    assert (server.get(page, Range="bytes=1-3").data, server.get(f"{files}/empty").data) == (b"scr", b"")
    assert server.get(f"{files}/absent").status == 404
