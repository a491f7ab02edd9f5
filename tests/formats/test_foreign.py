"""ONNX, frozen graphs, TFLite, GGUF, flax, TensorFlow.js, sharded checkpoints, and archives of them."""

import gzip
import io
import itertools
import json
import math
import pickle
import random
import shutil
import sys
import tarfile
import warnings
from unittest import mock

import msgspec
import numpy as np
import onnx
import pytest
import tensorflow as tf

import weightsvc
from tests.formats import foreign, native, torch_files
from tests.formats.damage import files_in, mutate, replaced
from tests.formats.foreign import WRITERS, written
from tests.io.sites import act_as_object_stores, serve_site
from tests.values import assert_same, counting, flip_bit
from weightsvc import CorruptionError, FormatError, LimitError, MismatchError, NotFoundError, WeightsvcError
from weightsvc._io import archives as our_gzip

VALUES = {"net/bias": counting(3, start=1), "net/kernel": counting(4, 5, 3, start=7)}


def assert_holds(checkpoint, values):
    assert list(checkpoint) == list(values)
    for name, value in values.items():
        assert_same(checkpoint[name][...], value)
        if value.ndim and value.size:
            assert_same(checkpoint[name][..., [-1, 0]], value[..., [-1, 0]])
            assert_same(checkpoint[name][1::2], value[1::2])


@pytest.mark.parametrize("kind", WRITERS)
def test_by_its_file_its_directory_and_in_archives(kind, folder, tmp_path):
    source = WRITERS[kind](folder, VALUES)
    archives = (
        shutil.make_archive(tmp_path / "a", "zip", tmp_path, "folder"),
        foreign.tarred(folder, tmp_path / "a.tar.gz"),
        foreign.tarred(folder, tmp_path / "a.tar", "w", "."),
    )
    for each in (source, source if source.is_dir() else folder, *archives):
        checkpoint = weightsvc.open(each)
        assert_holds(checkpoint, VALUES)
        assert_holds(pickle.loads(pickle.dumps(checkpoint)), VALUES)
    if kind in ("orbax", "distributed"):
        assert checkpoint["net/bias"].parts == [((row,), (1,)) for row in range(3)]


@pytest.mark.parametrize("kind", WRITERS)
def test_weights_of_another_format_beside_it_are_not_taken_instead(kind, folder):
    source = WRITERS[kind](folder, VALUES)
    directory = source if source.is_dir() else folder
    np.savez(directory / "predictions.npz", scores=1)
    with pytest.raises(FormatError, match=r"several checkpoints: .*'predictions\.npz'"):
        weightsvc.open(directory)


SMALL = {"a/b": counting(2, 2, start=1), "c": counting(1, start=7)}
TAR_MODES = {"tar": "w", "tar.gz": "w:gz"}


def sample_to_damage(kind, folder):
    """Write SMALL. Return the path to open, and the files that it consists of."""
    if kind in TAR_MODES:
        foreign.write_gguf(folder, SMALL)
        source = foreign.tarred(folder, folder.parent / "sample", TAR_MODES[kind])
        files = [source]
    else:
        source = WRITERS[kind](folder, SMALL)
        files = files_in(folder)
    assert_holds(weightsvc.open(source), SMALL)
    return source, files


def read_or_refusal(source):
    """Return a checkpoint's values, or None if weightsvc refuses it with an error that says where it is."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return weightsvc.open(source).read()
    except WeightsvcError as error:
        refusal = str(error)
    assert str(source.parent) in refusal
    return None


@pytest.mark.parametrize("kind", [*WRITERS, *TAR_MODES])
def test_fuzzing_gives_our_errors_or_the_values_in_the_file(kind, folder, fuzz_rounds):
    source, files = sample_to_damage(kind, folder)
    originals = [value.tobytes() for value in SMALL.values()]
    chance, rounds, refused = random.Random(0), fuzz_rounds // 2, 0
    for _ in range(rounds):
        file = chance.choice(files)
        with replaced(file, mutate(file.read_bytes(), chance)):
            read = read_or_refusal(source)
            stored = b"".join(path.read_bytes() for path in files)
        if read is None:
            refused += 1
            continue
        # A mutation may hit a name, a shape or a value unnoticed. But no value may be made up.
        for value in read.values():
            if kind in ("orbax", "distributed", "tar.gz"):
                assert value.tobytes() in originals, "these kinds have checksums"
            elif kind == "flax" and value.dtype == object:
                assert value.item() in stored
            elif kind == "flax" and value.shape == ():
                assert msgspec.msgpack.encode(value.item()) in stored, "msgpack writes numbers in its own way"
            else:
                assert value.tobytes() in stored
    assert refused >= rounds / 10


@pytest.mark.parametrize("kind", [*WRITERS, *TAR_MODES])
def test_a_file_that_is_cut_anywhere_is_refused_or_has_lost_nothing(kind, folder, fuzz_rounds):
    source, files = sample_to_damage(kind, folder)
    cuts = [(file, size) for file in files for size in range(file.stat().st_size)]
    step = math.ceil(len(cuts) / fuzz_rounds)
    for file, size in cuts[::step]:
        with replaced(file, file.read_bytes()[:size]):
            read = read_or_refusal(source)
        if read is None:
            continue
        # A graph that is cut between two nodes is a valid graph, which nothing can tell from a whole one.
        names = list(SMALL)[: len(read)] if kind == "tensorflow.frozen" else list(SMALL)
        assert_holds(read, {name: SMALL[name] for name in names})


def test_every_dtype_of_onnx_in_both_encodings(folder):
    tensors = []
    for number, shape in itertools.product(range(1, 27), [(), (0, 2), (3, 3)]):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(number)
        if dtype == "O":
            values = np.array([b"a%d" % n for n in range(math.prod(shape))], object).reshape(shape)
        else:
            values = counting(*shape, start=-4, dtype="int64").astype(dtype)
        tensors.append(onnx.numpy_helper.from_array(values, f"raw{len(tensors)}"))
        with warnings.catch_warnings(action="ignore"):
            tensors.append(
                onnx.helper.make_tensor(f"listed{len(tensors)}", number, shape, values.reshape(-1))
            )
    onnx.save(foreign.onnx_model(tensors), folder / "a")
    expected = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
    for name, value in expected.items():
        if value.dtype == object:
            expected[name] = np.array([text.encode() for text in value.flat], object).reshape(value.shape)
    assert_holds(weightsvc.open(folder / "a"), expected)


def test_onnx_weights_in_constants_and_branches(folder):
    def constant(name):
        return onnx.helper.make_node(
            "Constant", [], [name], value=onnx.numpy_helper.from_array(counting(2000))
        )

    branch = onnx.helper.make_graph([constant("/a.b")], "branch", [], [])
    nodes = [onnx.helper.make_node("If", ["x"], [], then_branch=branch)]
    onnx.save(foreign.onnx_model([], nodes), folder / "a")
    assert_holds(weightsvc.open(folder / "a"), {"a/b": counting(2000)})
    onnx.save(foreign.onnx_model([onnx.numpy_helper.from_array(counting(1), "w")], nodes), folder / "a")
    assert_holds(weightsvc.open(folder / "a"), {"w": counting(1), "a/b": counting(2000)})


def test_external_data_stays_within_the_folder(folder, tmp_path):
    source = foreign.write_external_onnx(folder, VALUES)
    (folder / "sample.data").rename(tmp_path / "ple.data")
    with pytest.raises(NotFoundError, match=r"sample\.data, which holds 'net/bias', is missing"):
        weightsvc.open(source)
    (folder / "sample.data").symlink_to(tmp_path / "ple.data")
    with pytest.raises(FormatError, match="links out"):
        weightsvc.open(source)
    written(source, source.read_bytes().replace(b"sample.data", b"../ple.data"))
    with pytest.raises(FormatError, match="outside its own directory"):
        weightsvc.open(source)


def test_every_kind_of_constant_in_a_frozen_graph(folder):
    dtypes = "float16 bfloat16 float32 float64 int8 uint16 int32 int64 uint32 uint64 bool"
    with tf.Graph().as_default() as graph:
        for dtype in (*dtypes.split(), "complex64", "complex128", "string"):
            values = counting(2, 3, start=-3, dtype=dtype)
            tf.constant(values, dtype)
            tf.constant(values[0, 1:2].reshape(()), dtype)
            tf.compat.v1.constant(values[0, :2], dtype, shape=(2, 3))
            tf.constant(values[0, 1:2].reshape(()), dtype, shape=(2, 3))
    expected = {node.name: tf.make_ndarray(node.attr["value"].tensor) for node in graph.as_graph_def().node}
    assert_holds(weightsvc.open(written(folder / "a", graph.as_graph_def().SerializeToString())), expected)


def test_constants_inside_functions_are_read_and_pushed(folder):
    functions = [
        tf.function(lambda start=start: tf.constant(counting(20, start=start), name="w"), autograph=False)
        for start in (0, 5)
    ]
    with tf.Graph().as_default() as graph:
        for function in functions:
            function()
    expected = {
        f"{function.signature.name}/w": tf.make_ndarray(function.node_def[0].attr["value"].tensor)
        for function in graph.as_graph_def().library.function
    }
    assert len(expected) == 2
    checkpoint = weightsvc.open(written(folder / "a", graph.as_graph_def().SerializeToString()))
    assert_holds(weightsvc.save(checkpoint, "net"), expected)


def test_a_graph_that_is_frozen_only_in_part_is_pushed_only_in_part(folder):
    with tf.Graph().as_default() as graph:
        tf.constant(counting(4), name="kernel")
        tf.Variable(tf.random.normal([3, 2]), name="head")
    checkpoint = weightsvc.open(written(folder / "a", graph.as_graph_def().SerializeToString()))
    assert checkpoint["head"].shape == (3, 2)
    with pytest.raises(FormatError, match=r"'head' \(it is a variable.*partial=True"):
        weightsvc.save(checkpoint, "net")
    version = weightsvc.save(checkpoint, "net", partial=True)
    assert ("kernel" in version, "head" in version) == (True, False)


def test_graphs_that_are_not_frozen_or_that_explode(folder):
    for value, shape in ((1.0, (10**5, 10**5)), ("x" * 7000, (10**5,))):
        with tf.Graph().as_default() as graph:
            tf.constant(value, shape=shape)
        with pytest.raises(LimitError, match="expand from"):
            weightsvc.open(written(folder / "a", graph.as_graph_def().SerializeToString()))
    with tf.Graph().as_default() as graph:
        tf.Variable(tf.random.normal([3, 3]), name="w")
    with pytest.raises(FormatError, match="not frozen: the values of 'w'"):
        weightsvc.open(written(folder / "a", graph.as_graph_def().SerializeToString()))


def test_tensorflow_js_dequantises_and_reads_strings(folder):
    stored = {"a": np.array([0, 255], "u1"), "b": np.array([1, 3], "u2"), "c": np.array([1.5], "f2")}
    stored["d"] = np.frombuffer(b"\1\0\0\0a\0\0\0\0", "u1")
    fields = {
        "a": {"dtype": "float32", "quantization": {"dtype": "uint8", "scale": 0.5, "min": -1}},
        "b": {"dtype": "int32", "quantization": {"dtype": "uint16", "scale": 0.5, "min": -1}},
        "c": {"dtype": "float32", "quantization": {"dtype": "float16"}},
        "d": {"dtype": "string", "shape": [2]},
    }
    source = foreign.write_tfjs(folder, stored, fields, signature=200)
    written(source, b"\xef\xbb\xbf" + source.read_bytes())
    expected = {"a": np.array([-1, 126.5], "f4"), "b": np.array([0, 1], "i4"), "c": np.array([1.5], "f4")}
    assert_holds(weightsvc.open(source), expected | {"d": np.array([b"a", b""], object)})
    written(folder / "sample1.bin", b"version https://git-lfs.github.com/")
    with pytest.raises(FormatError, match=r"sample1\.bin is a Git LFS"):
        weightsvc.open(source)


def test_tflite_values_after_the_tables(folder):
    assert_holds(weightsvc.open(foreign.write_tflite(folder, VALUES, tables_end=1024)), VALUES)


def quantised_onnx(folder, value):
    nodes = [onnx.helper.make_node("DequantizeLinear", ["net.w", "scale"], ["y"])]
    onnx.save(foreign.onnx_model([onnx.numpy_helper.from_array(value, "net.w")], nodes), folder / "a")
    return folder / "a"


@pytest.mark.parametrize(
    "write",
    [
        quantised_onnx,
        lambda folder, value: foreign.write_tflite(folder, {"net/w": value}, ["net/w"]),
        lambda folder, value: foreign.write_gguf(folder, {"net.w": value}, {"net.w": (8, (32,))}),
        lambda folder, value: foreign.write_frozen(folder, {"net/w": value.view(tf.qint8.as_numpy_dtype)}),
        lambda folder, value: native.write_safetensors(folder / "a", {"net.w": value, "net.w_scale": value}),
    ],
)
def test_a_cast_refuses_quantised_values(write, folder):
    source = weightsvc.open(write(folder, counting(34, dtype="int8")))
    variable = tf.Variable(tf.zeros(34), name="w")
    for scoped in (
        source.scope("net"),
        weightsvc.save(source, "a").scope("net"),
        weightsvc.save(source.scope("net"), "b"),
    ):
        assert scoped["w"][...].tolist() == list(range(34))
        with pytest.raises(MismatchError, match="quantised"):
            weightsvc.restore([variable], scoped, cast=True, strict=False)


def test_integers_that_are_not_quantised_are_still_cast(folder):
    variable = tf.Variable(tf.zeros(3), name="w")
    weightsvc.restore([variable], foreign.write_tflite(folder, {"w": counting(3, dtype="int8")}), cast=True)
    assert_same(variable.numpy(), counting(3))


@pytest.mark.parametrize(
    ("shape", "chunk", "message"),
    [(10**12, 10**10, "expand from"), (4, 10**10, "larger than it is"), (10**7, 1, "shards or chunks")],
)
def test_orbax_cannot_explode(shape, chunk, message, folder):
    array = {"zarr_format": 2, "shape": [shape], "chunks": [chunk], "dtype": "<f4", "order": "C"}
    array |= {"compressor": None, "filters": None, "fill_value": 1}
    value = {"value_type": "jax.Array", "write_shape": [shape]}
    tree = {"tree_metadata": {"w": {"key_metadata": [{"key": "w"}], "value_metadata": value}}}
    (folder / "w").mkdir()
    (folder / "w/.zarray").write_text(json.dumps(array))
    (folder / "_METADATA").write_text(json.dumps(tree))
    with pytest.raises((LimitError, CorruptionError), match=message):
        weightsvc.open(folder)


def test_json_cannot_explode(folder):
    with pytest.raises(LimitError, match="lists and objects"):
        weightsvc.open(written(folder / "a", b'{"modelTopology": [' + b"[]," * 5_000_000 + b"[]]}"))


def test_distributed_chunks_cannot_overlap(folder):
    size = foreign.write_distributed(folder, {"w": counting(2, 1)}).stat().st_size // 2
    described = (folder / ".metadata").read_bytes()
    # The first chunk's length, which now covers the second too.
    old, new = (torch_files.pickled(length)[0][2:-1] for length in (size, 2 * size))
    with pytest.raises(CorruptionError, match="chunks overlap"):
        weightsvc.open(written(folder / ".metadata", described.replace(old, new, 1)))


def test_orbax_passes_over_no_damaged_step_or_item(folder):
    tree = foreign.write_orbax(folder, {"w": counting(1)})
    for step, time in ((1, 5), (2, 6), (3, None)):
        for item in "ab":
            shutil.copytree(tree, folder / f"run/{step}/{item}")
        (folder / f"run/{step}/_CHECKPOINT_METADATA").write_text(json.dumps({"commit_timestamp_nsecs": time}))
    assert list(weightsvc.open(folder / "run")) == ["a/w", "b/w"]
    written(folder / "run/2/a/_METADATA", b"")
    with pytest.raises(CorruptionError, match="2/a/_METADATA"):
        weightsvc.open(folder / "run")
    for item, blamed in (("a", "2/a"), ("b", "2")):
        (folder / f"run/2/{item}/_METADATA").unlink()
        with pytest.raises(FormatError, match=f"run/{blamed} is from Orbax, but has no _METADATA"):
            weightsvc.open(folder / "run")


@pytest.mark.parametrize("is_ocdbt", [True, False])
@pytest.mark.parametrize("in_bucket", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_orbax_mixes_no_two_saves(is_ocdbt, in_bucket, tmp_path, monkeypatch):
    values = {"a": counting(2, 3), "b": counting(2, 3)}
    tree = foreign.write_orbax(tmp_path / "weights", values, is_ocdbt=is_ocdbt)
    newer = foreign.write_orbax(tmp_path, {"a": values["a"], "b": values["b"] + 1}, is_ocdbt=is_ocdbt)
    with serve_site(tmp_path) as site:
        act_as_object_stores(site, monkeypatch)
        checkpoint = weightsvc.open("s3://weights/sample" if in_bucket else tree)
        assert_same(checkpoint["a"][...], values["a"])
        # The new save has the same metadata, so only the values' own files tell.
        shutil.copytree(newer, tree, dirs_exist_ok=True, ignore=shutil.ignore_patterns("_METADATA"))
        with pytest.raises(CorruptionError, match="has changed since it was opened"):
            checkpoint["b"][1]


def test_orbax_by_a_path_that_goes_up(folder):
    foreign.write_orbax(folder, VALUES)
    assert_holds(weightsvc.open(f"{folder}/../folder/sample"), VALUES)


def test_orbax_names_its_extra(folder, monkeypatch):
    source = foreign.write_orbax(folder, VALUES)
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(weightsvc.UnavailableError, match=r"\[orbax\]"):
        weightsvc.open(source)


def test_objects_in_a_distributed_checkpoint_get_a_warning(folder):
    source = foreign.write_distributed(
        folder, VALUES, {"rate": 0.1, "seeds": torch_files.Call("a.Seeds", ())}
    )
    with pytest.warns(UserWarning, match=r"left out: 'a\.Seeds'\.$"):
        assert list(weightsvc.open(source)) == list(VALUES)


def test_a_distributed_checkpoint_without_its_hidden_file(folder):
    foreign.write_distributed(folder, VALUES)
    (folder / ".metadata").unlink()
    with pytest.raises(NotFoundError, match=r"\.metadata is missing"):
        weightsvc.open(folder)


def test_gzip_is_read_across_segments_members_and_padding(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("weightsvc._io.archives._SEGMENT_BYTES", 1000)
    values = {"w": counting(100, 70)}
    data = foreign.write_gguf(folder, values).read_bytes()
    packed = gzip.compress(data[:2500]) + gzip.compress(data[2500:])
    assert_holds(weightsvc.open(written(tmp_path / "a.gguf.gz", packed + bytes(9))), values)
    with pytest.raises(CorruptionError, match="cut short"):
        weightsvc.open(written(tmp_path / "a.gguf.gz", packed[:-3]))
    flip_bit(written(tmp_path / "a.gguf.gz", packed), len(packed) - 6)
    with pytest.raises(CorruptionError, match="damaged"):
        weightsvc.open(tmp_path / "a.gguf.gz")


def test_a_gzip_bomb(tmp_path):
    with pytest.raises(LimitError, match="zip bomb"):
        weightsvc.open(written(tmp_path / "a.tar.gz", gzip.compress(bytes(1 << 20)) * 300))


def test_a_tar_archive_that_ends_between_members(folder, tmp_path):
    foreign.write_tfjs(folder, VALUES)
    whole = foreign.tarred(folder, tmp_path / "a.tar", "w").read_bytes()
    with pytest.raises(CorruptionError, match="cut short"):
        weightsvc.open(written(tmp_path / "a.tar", whole[: whole.rindex(b"ustar") - 257]))


def tar_of(path, members, links=()):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
        for name in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.LNKTYPE, next(iter(members))
            archive.addfile(info)
    return path


def test_links_in_a_tar_archive_count_as_copies(tmp_path):
    with pytest.raises(LimitError, match="unpacks from"):
        weightsvc.open(tar_of(tmp_path / "a", {"a": bytes(1 << 20)}, map(str, range(300))))


def test_a_gzip_file_is_searched_in_its_own_order(tmp_path, monkeypatch):
    monkeypatch.setattr(our_gzip, "_SEGMENT_BYTES", 8192)
    monkeypatch.setattr(our_gzip, "_inflate", inflate := mock.Mock(wraps=our_gzip._inflate))
    names = random.Random(0).sample(range(160), 160)
    with pytest.raises(FormatError, match="is a tar archive of"):
        weightsvc.open(tar_of(tmp_path / "a", {f"data/{name}": b"x" for name in names}))
    assert inflate.call_count < len(names)
