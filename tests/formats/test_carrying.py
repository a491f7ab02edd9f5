"""A push or a pull carries all that the model needs, or is refused unless it is partial."""

import json

import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx.helper import make_node
from onnx.numpy_helper import from_array

import weightsvc
from tests.cli.commands import run_cli
from tests.formats import foreign, native
from tests.values import assert_same, counting
from weightsvc import FormatError
from weightsvc._checkpoint.checkpoint import is_quantised


def as_lists(checkpoint):
    return {name: value.tolist() for name, value in checkpoint.read().items()}


# What cannot be carried.


def test_the_command_line_refuses_or_says_what_it_left_out(folder, tmp_path):
    np.savez(source := tmp_path / "in.npz", w=counting(2), words=[b"a"], odd=np.zeros(2, "i4,f4"))
    assert "'odd' (it has the dtype" in run_cli("push", source, "net:prod", status=1).stderr
    assert weightsvc.connect().models() == []
    assert "Left out 'odd'" in run_cli("push", source, "net:prod", "--partial").stderr

    assert "--partial" in run_cli("pull", "net:prod", folder / "out.safetensors", status=1).stderr
    assert not list(folder.iterdir())
    pulled = run_cli("pull", "net:prod", folder / "out.safetensors", "--partial")
    assert "Left out 'words' (safetensors has no dtype string)." in pulled.stderr
    assert "Wrote 1 variable" in pulled.stdout
    assert list(safetensors.numpy.load_file(folder / "out.safetensors")) == ["w"]


def test_partial_applies_to_a_scope_and_needs_something_to_be_left(tmp_path):
    version = weightsvc.save({"a": {"w": 1, "words": "x"}, "b": {"words": "y"}}, "net")
    version.scope("a").export(tmp_path / "a.safetensors", partial=True)
    assert list(weightsvc.open(tmp_path / "a.safetensors")) == ["w"]
    with pytest.raises(FormatError, match="Cannot export any variable"):
        version.scope("b").export(tmp_path / "b.safetensors", partial=True)


def test_the_server_exports_a_part_only_on_request(server):
    weightsvc.save({"w": counting(2), "words": "x"}, f"{server.url}/with-words")
    route = "/v1/models/with-words/versions/1/export"
    assert server.get(route).status == 400
    assert list(safetensors.numpy.load(server.get(f"{route}?partial=true").data)) == ["w"]


# What is carried.

ATTRIBUTES = {
    "scale": np.float32(0.25),
    "a/b ;bytes": np.int16([[1, 2]]),
    "unit": "µm",
    "fixed": np.bytes_(b"abc"),
    "labels": np.array(["cat", ""], h5py.string_dtype()),
    "dtype": np.True_,
    "large": counting(30_000),
}


def assert_attributes(found):
    assert set(found) == set(ATTRIBUTES)
    for name, value in ATTRIBUTES.items():
        assert type(found[name]) is type(value)
        assert np.asarray(found[name]).dtype == np.asarray(value).dtype
        assert np.array_equal(found[name], value)


def test_hdf5_attributes_come_back_also_in_a_scope(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", libver="latest") as file:
        file["net/kernel"] = np.int8([1, 2])
        for owner in (file, file["net"], file["net/kernel"], file.create_group("empty")):
            owner.attrs.update(ATTRIBUTES)
    version = weightsvc.save(weightsvc.open(tmp_path / "in.h5"), "net")
    assert list(version) == ["net/kernel"]
    for checkpoint, paths in (
        (version, ["/", "net", "net/kernel", "empty"]),
        (weightsvc.save(version.scope("net"), "part"), ["/", "kernel"]),
    ):
        checkpoint.export(tmp_path / "out.h5")
        with h5py.File(tmp_path / "out.h5") as file:
            for path in paths:
                assert_attributes(file[path].attrs)
    with pytest.raises(FormatError, match="only HDF5 holds attributes"):
        version.export(tmp_path / "out.npz")


def test_a_keras_file_keeps_the_attributes_that_a_user_added(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["dense/dense/kernel:0"] = counting(2)
        file.attrs.update(layer_names=[b"dense"], classes=["cat", "dog"])
        file["dense"].attrs["weight_names"] = [b"dense/kernel:0"]
        file["dense/dense/kernel:0"].attrs.update(scale=2, other=file["dense"].ref)
    with pytest.raises(FormatError, match=r"dense/kernel/@other' \(it is an attribute"):
        weightsvc.save(weightsvc.open(tmp_path / "in.h5"), "net")
    weightsvc.save(weightsvc.open(tmp_path / "in.h5"), "net", partial=True).export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert (list(file.attrs["classes"]), dict(file["dense/dense/kernel:0"].attrs)) == (
            ["cat", "dog"],
            {"scale": 2},
        )


def test_gguf_keeps_its_vocabulary_and_the_types_of_its_blocks(tmp_path):
    blocks = counting(2, 18, dtype="int8")
    source = foreign.write_gguf(
        tmp_path, {"blk.w": blocks}, {"blk.w": (42, (2, 64))}, "tokenizer.ggml.tokens"
    )
    version = weightsvc.save(weightsvc.open(source), "net")
    assert list(version) == ["blk/w"]
    version.export(tmp_path / "out.npz")
    assert as_lists(weightsvc.open(tmp_path / "out.npz")) == {
        "blk/w": blocks.tolist(),
        "blk/w_ggml_type": 42,
        "tokenizer.ggml.tokens": [b"a", b"bc"],
    }
    with pytest.raises(FormatError, match=r"'tokenizer\.ggml\.tokens'.*partial"):
        version.export(tmp_path / "out.safetensors")
    version.export(tmp_path / "out.safetensors", partial=True)
    assert is_quantised(weightsvc.open(tmp_path / "out.safetensors")["blk/w"])


def test_tflite_scales_are_exported_beside_their_tensor(tmp_path):
    source = foreign.write_tflite(tmp_path, {"net/w": np.int8([[1, 2]])}, ["net/w"], padding=bytes(2))
    weightsvc.save(weightsvc.open(source).scope("net"), "net").export(tmp_path / "out.npz")
    assert as_lists(weightsvc.open(tmp_path / "out.npz")) == {
        "w": [[1, 2]],
        "w_scale": [0.5, 0.5],
        "w_axis": 1,
    }

    source = foreign.write_tflite(tmp_path, {"w": np.int8([1]), "w_scale": counting(1)}, ["w"])
    with pytest.raises(FormatError, match="'w_scale', which is taken"):
        weightsvc.open(source).export(tmp_path / "out.npz")


def test_scales_follow_a_variable_that_a_recipe_renames(tmp_path):
    source = foreign.write_tflite(tmp_path, {"w": np.int8([[1, 2]])}, ["w"])
    renamed = weightsvc.Recipe([{"to": "net/v", "from": "w"}]).apply(source)
    weightsvc.save(renamed, "net").export(tmp_path / "out.npz")
    assert as_lists(weightsvc.open(tmp_path / "out.npz"))["net/v_scale"] == [0.5, 0.5]

    turned = weightsvc.Recipe([{"to": "v", "from": "w", "steps": [{"rearrange": "a b -> b a"}]}]).apply(
        source
    )
    with pytest.raises(FormatError, match=r"v/scale.*the recipe changes.*partial=True"):
        weightsvc.save(turned, "net")
    with pytest.raises(FormatError, match=r"v_scale.*the recipe changes.*partial=True"):
        turned.export(tmp_path / "out.npz")
    turned.export(tmp_path / "out.npz", partial=True)
    assert as_lists(weightsvc.open(tmp_path / "out.npz")) == {"v": [[1], [2]]}


def test_a_recipe_keeps_the_attributes_of_what_it_takes(tmp_path):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file["net/w"] = file["other/w"] = counting(2)
        for path in ("/", "net", "net/w", "other", "other/w"):
            file[path].attrs["of"] = path
    weightsvc.Recipe([{"to": "net/v", "from": "net/w"}]).apply(source).export(tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert list(file) == ["net"]
        assert [file[path].attrs["of"] for path in ("/", "net", "net/v")] == ["/", "net", "net/w"]
    with pytest.raises(FormatError, match=r"net/@of.*lacks its group.*partial=True"):
        weightsvc.Recipe([{"to": "v", "from": "net/w"}]).apply(source).export(tmp_path / "out.h5")


def test_onnx_values_outside_the_initializers(tmp_path):
    sparse = onnx.helper.make_sparse_tensor(
        from_array(np.float32([7]), "edges"), from_array(np.int64([3])), [9]
    )
    nodes = [
        make_node("Constant", [], ["bias"], value_floats=[1.0, 2.0]),
        make_node("Constant", [], ["axes"], value=from_array(np.int64([0, 1]))),
        make_node("Constant", [], ["step"], value=from_array(np.array(0.5, "f4"))),
        make_node("DequantizeLinear", ["w", "step"], ["y"]),
        make_node("Transpose", ["y"], ["z"], perm=[1, 0]),
        make_node("LabelEncoder", ["x"], ["ids"], domain="ai.onnx.ml", keys_strings=["cat"]),
    ]
    model = foreign.onnx_model([from_array(np.int8([1]), "w")], nodes)
    model.graph.sparse_initializer.append(sparse)
    inner = [make_node("Constant", [], ["kernel"], value=from_array(counting(2)))]
    model.functions.append(onnx.helper.make_function("own", "Block", [], ["kernel"], inner, []))
    onnx.save(model, tmp_path / "model.onnx")
    version = weightsvc.save(weightsvc.open(tmp_path / "model.onnx"), "net")
    assert as_lists(version) == {
        "w": [1],
        "edges/indices": [3],
        "edges/values": [7],
        "edges/size": [9],
        "bias": [1, 2],
        "step": 0.5,
        "Block/kernel": [0, 1],
        "ids/keys_strings": [b"cat"],
    }
    assert version[".weightsvc/constants/axes"][...].tolist() == [0, 1]


def test_python_values_in_flax_are_variables(tmp_path):
    tree = {"w": counting(1), "step": 3, "rate": 0.1, "name": "é", "raw": b"\xff\0"}
    read = weightsvc.open(foreign.write_flax(tmp_path, tree)).read()
    assert (read["name"].item(), read["raw"].item()) == ("é".encode(), b"\xff\0")
    assert_same(read["step"], np.array(3))
    assert_same(read["rate"], np.array(0.1))


def test_floats_of_four_bits_go_through_safetensors(tmp_path):
    values = np.float32([[0.5, 1, 2, -6], [0, 3, -1, 4]]).astype(ml_dtypes.float4_e2m1fn)
    weightsvc.save({"w": values}, "net").export(path := tmp_path / "out.safetensors")
    assert path.read_bytes().endswith(b"\x21\xf4\x50\x6a")
    assert_same(weightsvc.open(path)["w"][:, 1:], values[:, 1:])


# The source stays.


def assert_stays(directory, source, target):
    """Check that an export of the scope "a" is refused, and that no file changes."""
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    with pytest.raises(FormatError, match="a file of the source"):
        source.scope("a").export(directory / target)
    assert {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("name", ["net.npz", "net.h5", "net.safetensors", "net.ckpt"])
def test_an_export_never_replaces_its_source(name, tmp_path):
    weightsvc.open({"a/w": counting(2), "b/w": counting(3)}).export(tmp_path / name)
    source = weightsvc.open(tmp_path / name)
    (tmp_path / "link.npz").symlink_to(min(tmp_path.iterdir()))
    recipe = weightsvc.Recipe([{"to": "a/v", "from": "a/w"}])
    for checkpoint in (source, recipe.apply(source), weightsvc.open({"a/v": source["a/w"]})):
        assert_stays(tmp_path, checkpoint, name)
    assert_stays(tmp_path, source, "link.npz")
    for _ in range(2):
        source.export(tmp_path / f"other-{name}")


def test_an_export_replaces_no_shard_and_no_archive(folder, tmp_path):
    shards = {"a.w": "first.safetensors", "b.w": "second.safetensors"}
    for key, name in shards.items():
        native.write_safetensors(folder / name, {key: counting(2)})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_stays(folder, weightsvc.open(folder), "second.safetensors")
    assert_stays(tmp_path, weightsvc.open(foreign.tarred(folder, tmp_path / "packed.npz")), "packed.npz")
