"""What `torch.save` writes."""

import io
import json
import pickle
import pickletools
import random
import sys
import warnings

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import weightsvc
from tests.formats.damage import mutate, zipped
from tests.formats.torch_files import Call, Stored, archive, legacy, tensor
from tests.values import assert_same, counting
from weightsvc import CorruptionError, FormatError, LimitError, WeightsvcError
from weightsvc._checkpoint.checkpoint import is_quantised
from weightsvc._formats import runs
from weightsvc._formats.pytorch import contents, pickles

KERNEL = counting(3, 4)
PAIRS = ([[number, 0] for number in range(99)],)


@pytest.fixture(params=[archive, legacy])
def opened(request, tmp_path):
    def write_and_open(root):
        (tmp_path / "model.pt").write_bytes(request.param(root))
        return weightsvc.open(tmp_path / "model.pt")

    return write_and_open


def test_dots_and_nesting_become_scopes(opened):
    weight = Call(
        "torch._utils._rebuild_parameter", (tensor(KERNEL), True, Call("collections.OrderedDict", ()))
    )
    checkpoint = opened(
        {"state": {"fc.weight": weight, "tied": weight}, "epoch": 3, "moments": [{0: tensor(-KERNEL)}]}
    )
    assert list(checkpoint) == ["state/fc/weight", "state/tied", "moments/0/0"]
    for name in ("state/fc.weight", "state/tied"):
        assert_same(checkpoint[name][1:, ::2], KERNEL[1:, ::2])
    assert_same(checkpoint["moments/0/0"][...], -KERNEL)
    assert list(opened(tensor(KERNEL))) == ["tensor"]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 13), st.integers(1, 3)), max_size=3),
    st.integers(0, 5),
)
def test_a_view_with_any_strides(tmp_path_factory, axes, offset):
    storage, path = counting(130), tmp_path_factory.mktemp("view") / "model.pt"
    shape, strides, steps = (tuple(axis[field] for axis in axes) for field in range(3))
    view = Call("torch._utils._rebuild_tensor", (Stored(storage), offset, shape, strides))
    path.write_bytes(archive({"view": view}))
    expected = np.lib.stride_tricks.as_strided(storage[offset:], shape, [4 * stride for stride in strides])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "RUN_BYTES", 24)
        for index in (
            ...,
            tuple(slice(None, None, step) for step in steps),
            [0, -1] if expected.size and shape else ...,
        ):
            assert_same(weightsvc.open(path)["view"][index], np.asarray(expected[index]))


def test_the_conjugate_and_negative_bits(opened):
    values = Stored(np.complex64([1 + 2j, 3 - 4j]), "ComplexFloatStorage")
    read = opened({flag: tensor(values, None, None, 0, {flag: True}) for flag in ("conj", "neg")}).read()
    assert [read["conj"].tolist(), read["neg"].tolist()] == [[1 - 2j, 3 + 4j], [-1 - 2j, -3 + 4j]]


def test_objects_are_named_and_never_made(opened, tmp_path):
    objects = [Call("os.mkdir", (str(tmp_path / "ran"),)), Call("this.Settings", (), {"rate": 1})]
    with pytest.warns(UserWarning, match=r"left out: 'os\.mkdir', 'this\.Settings'"):
        assert list(opened({"w": tensor(KERNEL), "others": objects})) == ["w"]
    assert not (tmp_path / "ran").exists()
    assert "this" not in sys.modules


def test_a_tensor_without_an_array_form_spoils_no_other(opened):
    sparse = Call("torch._utils._rebuild_sparse_tensor", (0, (tensor(KERNEL),)))
    checkpoint = opened({"sparse": sparse, "w": tensor(KERNEL)})
    with pytest.raises(FormatError, match=r"'sparse'.*it is a sparse tensor"):
        checkpoint["sparse"][...]
    with pytest.raises(FormatError, match=r"'sparse'.*partial=True"):
        weightsvc.save(checkpoint, "net")
    assert list(weightsvc.save(checkpoint, "net", partial=True)) == ["w"]


def with_components():
    """Return a tensor that is quantised per channel, and a sparse one."""
    integers = Stored(np.int8([[1, 2, 3]]), "QInt8Storage")
    per_channel = (Call("torch.per_channel_affine"), [0.5, 1.0, 2.0], [0, 1, 2], 1)
    layout = Call("torch.serialization._get_layout", ("torch.sparse_coo",))
    indices = tensor(Stored(np.int64([[0, 4]]), "LongStorage"))
    return {
        "fc.weight": Call("torch._utils._rebuild_qtensor", (integers, 0, (1, 3), (3, 1), per_channel)),
        "edges": Call("torch._utils._rebuild_sparse_tensor", (layout, (indices, tensor(counting(2)), (9,)))),
    }


def test_quantised_and_sparse_tensors_become_their_components(opened):
    version = weightsvc.save(opened(with_components()), "net")
    assert {name: value.tolist() for name, value in version.read().items()} == {
        "fc/weight/int_repr": [[1, 2, 3]],
        "fc/weight/scale": [0.5, 1, 2],
        "fc/weight/zero_point": [0, 1, 2],
        "fc/weight/axis": 1,
        "edges/indices": [[0, 4]],
        "edges/values": [0, 1],
        "edges/size": [9],
    }
    assert is_quantised(version["fc/weight/int_repr"])


def test_components_are_not_written_where_transformers_would_miss_them(opened, tmp_path):
    for key, saved in with_components().items():
        version = weightsvc.save(
            opened({key: saved}), "net", files={"config.json": b'{"model_type": "bert"}'}
        )
        with pytest.raises(FormatError, match="as their components"):
            version.export(f"{tmp_path}/out/")


def test_values_that_are_not_read_stop_a_push(opened):
    array = Call("numpy._core.multiarray._reconstruct", (), (1, (2,)))
    marked = Call(
        "torch._utils._rebuild_parameter_with_state", (tensor(KERNEL), True, {}, {"s": tensor(KERNEL)})
    )
    checkpoint = opened({"w": marked, "statistics": {"mean": array}})
    with pytest.raises(FormatError, match=r"'statistics/mean' \(.*NumPy.*'w/attributes'"):
        weightsvc.save(checkpoint, "net")
    assert_same(weightsvc.save(checkpoint, "net", partial=True)["w"][...], KERNEL)


def doubled(node, times):
    """Return nested lists that share their halves, and so hold the node 2**times times."""
    for _ in range(times):
        node = [node, node]
    return node


def nested(node, levels):
    for _ in range(levels):
        node = [node]
    return node


@pytest.mark.parametrize(
    ("root", "error", "message"),
    [
        (
            {"model": Call("net.Net", (), {"w": tensor(KERNEL)})},
            FormatError,
            r"no tensors outside objects.*'net\.Net'.*state_dict",
        ),
        ({"epoch": None}, FormatError, "holds no tensors and no plain values"),
        ({1: tensor(KERNEL), "1": tensor(KERNEL)}, FormatError, "Two tensors"),
        (tensor(KERNEL, (3, 5)), CorruptionError, "beyond its storage"),
        (tensor(KERNEL, (3, 4), (-4, 1), 8), CorruptionError, "not natural numbers"),
        (tensor(KERNEL, (10**6, 10**6), (0, 0)), LimitError, "expand from 48 to"),
        (doubled(tensor(KERNEL), 60), LimitError, "expands beyond"),
        ([Call("collections.OrderedDict", PAIRS) for _ in range(99)], LimitError, "expands beyond"),
        (nested(tensor(KERNEL), 257), LimitError, "256 levels"),
        ([tensor(KERNEL), *range(9999)], LimitError, "opcodes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(opened, root, error, message, monkeypatch):
    for module in (contents, pickles):
        monkeypatch.setattr(module, "MAX_PICKLE_OPCODES", 5000)
    with pytest.raises(error, match=message):
        opened(root)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_is_held_to_the_limits_before_anything_is_built(protocol, monkeypatch):
    data = pickle.dumps([range, "a.\n" * 100, b".", 2**70, 2**3000, 0.5, {1: ()}, bytearray(b".")], protocol)
    opcodes = len(list(pickletools.genops(data))) - 1
    monkeypatch.setattr(pickles, "MAX_PICKLE_OPCODES", opcodes)
    stream = io.BytesIO(data + b"what follows")
    assert len(pickles.read_pickle(stream, "it").items) == 8
    assert stream.read() == b"what follows"

    monkeypatch.delattr(pickles, "Machine")
    monkeypatch.setattr(pickles, "MAX_PICKLE_OPCODES", opcodes - 1)
    with pytest.raises(LimitError, match=f"{opcodes - 1} opcodes"):
        pickles.read_pickle(io.BytesIO(data), "it")
    monkeypatch.setattr(pickles, "MAX_HEADER_BYTES", 100)
    with pytest.raises(LimitError, match="100 bytes"):
        pickles.read_pickle(stream := io.BytesIO(data), "it")
    assert stream.tell() < 110


def test_what_is_shared_but_holds_no_tensor_costs_nothing(opened):
    for notes in (doubled([1], 60), nested(1, 260)):
        checkpoint = opened({"w": tensor(KERNEL), "notes": notes})
        assert list(checkpoint) == ["w"]
        with pytest.raises(FormatError, match=r"plain values are too many.*partial=True"):
            weightsvc.save(checkpoint, "net")
        assert list(weightsvc.save(checkpoint, "net", partial=True)) == ["w"]


def test_another_byte_order_is_refused(tmp_path):
    (tmp_path / "model.pt").write_bytes(archive(tensor(KERNEL), byteorder=b"big"))
    with pytest.raises(FormatError, match="big-endian"):
        weightsvc.open(tmp_path / "model.pt")


def test_shards_with_an_index_are_one_checkpoint(tmp_path):
    shards = {f"net.w{n}": f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)}
    for number, (key, name) in enumerate(shards.items()):
        (tmp_path / name).write_bytes(archive({key: tensor(KERNEL + number)}))
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    for source in (tmp_path, tmp_path / shards["net.w1"]):
        assert_same(weightsvc.open(source)["net/w2"][...], KERNEL + 1)
    weightsvc.open(tmp_path).export(converted := tmp_path / "model.safetensors")
    assert list(safetensors.numpy.load_file(converted)) == list(shards)


def test_a_zip_archive_around_a_checkpoint(tmp_path):
    members = {
        "download/run/model.pt": archive({"w": tensor(KERNEL)}),
        "__MACOSX/download/._run": b"",
        "README": b"",
    }
    (tmp_path / "all.zip").write_bytes(zipped(members))
    assert_same(weightsvc.open(tmp_path / "all.zip")["w"][...], KERNEL)


def test_fuzzing_gives_our_errors_or_values(tmp_path, fuzz_rounds):
    view = tensor(Stored(KERNEL), (2, 2), (5, 2), 1, {"neg": True})
    mapping = Call("collections.OrderedDict", ([["c", tensor(KERNEL)]],), {"_metadata": {}})
    intact = legacy({"a": [view, view], "b": mapping, **with_components()})
    chance, rounds, refused = random.Random(0), 5 * fuzz_rounds, 0
    for _ in range(rounds):
        damaged = mutate(intact, chance)
        if damaged and chance.random() < 0.3:
            damaged = mutate(damaged, chance)
        (tmp_path / "model.pt").write_bytes(damaged)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Objects in")
            try:
                weightsvc.open(tmp_path / "model.pt").read()
            except WeightsvcError:
                refused += 1
    assert rounds / 4 < refused < rounds
