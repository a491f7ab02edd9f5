"""Files that the real Orbax, flax, gguf, PyTorch and transformers write, each in a process of its own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

START = """
import itertools, os, pathlib, random, sys, numpy as np, weightsvc
from tests.values import assert_same, counting

dice, root = random.Random(0), pathlib.Path(sys.argv[1])


def assert_holds(source, expected):
    checkpoint = weightsvc.open(source)
    assert sorted(checkpoint) == sorted(expected), list(checkpoint)
    for name, value in expected.items():
        value = np.asarray(value)
        rows = tuple(slice(min(dice.randrange(2), size), None, dice.choice([1, 2])) for size in value.shape)
        assert_same(checkpoint[name][...], value)
        assert_same(checkpoint[name][rows], value[*rows, ...])
    return checkpoint
"""
JAX = """
import jax, flax.serialization, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
for number, (ocdbt, zarr3) in enumerate(itertools.product((True, False), repeat=2)):
    arrays = {
        dtype: jax.device_put(
            counting(4 * dice.randrange(1, 4), 4 * dice.randrange(1, 4), dtype=dtype),
            NamedSharding(mesh, dice.choice([P("x", "y"), P(("x", "y")), P(None, "y"), P()])),
        )
        for dtype in "float32 bfloat16 float16 int32 int8 bool complex64 float8_e4m3fn int4".split()
    }
    grid = jax.device_put(np.zeros((4, 6), "f4"), NamedSharding(mesh, P("x", "y")))
    tree = {"p": arrays, "list": [grid, counting(3)], "step": 7, "a.b": counting(), "none": None, "text": "x"}
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
    ocp.Checkpointer(handler).save(root / f"t{number}", tree)
    expected = {f"p/{key}": value for key, value in arrays.items()}
    expected |= {"list/0": grid, "list/1": counting(3), "step": 7, "a.b": counting()}
    expected["text"] = np.array(b"x", object)
    checkpoint = assert_holds(root / f"t{number}", expected)
    assert checkpoint["list/0"].parts == [((row, column), (2, 3)) for row in (0, 2) for column in (0, 3)]

for number, (ocdbt, zarr3) in enumerate(itertools.product((True, False), repeat=2)):
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3))
    checkpointer.save(path := root / f"again{number}", {"grid": grid, "step": 1, "later": ocp.PLACEHOLDER})
    checkpoint = assert_holds(path, {"grid": grid, "step": 1})
    checkpointer.save(path, {"grid": grid + 1, "step": 2}, force=True)
    for name in checkpoint:
        try:
            sys.exit(f"{name} was read after a new save: {checkpoint[name][...]}")
        except weightsvc.CorruptionError as error:
            assert "has changed" in str(error), error

with_texts = {"w": grid, "run": {"name": "caf\\xe9", "a/b": ""}}
ocp.PyTreeCheckpointer().save(root / "texts", with_texts)
template = {"w": jax.numpy.zeros_like(grid), "run": {"name": "?", "a/b": "?"}}
pushed = weightsvc.save(weightsvc.open(root / "texts"), "texts")
assert weightsvc.restore_tree(template, pushed)[0]["run"] == with_texts["run"]

next(path for path in (root / "t3/list.0").iterdir() if not path.name.startswith(".")).unlink()
try:
    sys.exit(weightsvc.open(root / "t3").read())
except weightsvc.CorruptionError as error:
    assert "list/0" in str(error), error

with ocp.CheckpointManager(root / "run") as manager:
    for step in (9, 10):
        manager.save(step, args=ocp.args.StandardSave({"w": counting(2, start=step)}))
assert_holds(root / "run", {"w": counting(2, start=10)})
assert_holds(root / "run/9", {"w": counting(2, start=9)})
with ocp.CheckpointManager(root / "items") as manager:
    items = {"state": ocp.args.StandardSave({"w": grid}), "config": ocp.args.JsonSave({"a": 1})}
    manager.save(1, args=ocp.args.Composite(**items))
assert_holds(root / "items", {"state/w": grid})

flax.serialization.MAX_CHUNK_SIZE = 100
(root / "flax").write_bytes(flax.serialization.to_bytes({"p": arrays, "list": [np.float32(2)], "step": 1}))
expected = {f"p/{key}": value for key, value in arrays.items()}
assert_holds(root / "flax", expected | {"list/0": np.float32(2), "step": 1})
"""
GGUF = """
import gguf

writer = gguf.GGUFWriter(root / "a.gguf", "llama", split_max_tensors=20)
writer.add_token_list(["a", "b"])
for kind, (block, size) in gguf.GGML_QUANT_SIZES.items():
    data = np.frombuffer(dice.randbytes(3 * 2 * size), np.uint8).reshape(3, -1)
    writer.add_tensor(f"blk.{kind.name}", data, raw_dtype=kind)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
files = sorted(root.glob("*.gguf"))
expected = {t.name.replace(".", "/"): t.data for file in files for t in gguf.GGUFReader(file).tensors}
expected["blk/BF16"] = expected["blk/BF16"].view(counting(dtype="bfloat16").dtype)
assert (len(files), assert_holds(files[1], expected).metadata) == (2, {"general.architecture": "llama"})
"""
TORCH_SAVE = """
import argparse, collections, warnings, torch

path = root / "model.pt"
DTYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128".split()
NEWER = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2".split()


def view(dtype):
    shape = [dice.randrange(1, 7) for _ in range(dice.randrange(4))]
    values = torch.rand(shape, dtype=torch.complex128 if "complex" in dtype else None) * 9
    values = values.to(getattr(torch, dtype))
    values = values.permute(dice.sample(range(len(shape)), len(shape)))
    values = values[tuple(slice(dice.randrange(2), None, dice.choice([1, 1, 2])) for _ in shape)]
    values = values.expand(2, *values.shape) if dice.random() < 0.2 else values
    return dice.choice([values, values.conj(), values.conj().imag]) if "complex" in dtype else values


def raw(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""


for is_zip, protocol, _ in itertools.product((True, False), (2, 4, 5), range(5)):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(4, 3)).sum().backward()
    optimizer.step()
    views = {dtype: view(dtype) for dtype in DTYPES + NEWER * is_zip}
    marked = torch.rand(2)
    marked.note = "an attribute"
    views |= {"parameter": model[0].weight, "row": model[0].weight.data[1], "marked": marked}
    saved = {
        "views": collections.defaultdict(list, views), "state_dict": model.state_dict(), "epoch": 3,
        "optimizer_states": [optimizer.state_dict()], "hparams": argparse.Namespace(rate=0.1),
    }
    torch.save(saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    expected = {f"views/{key}": value for key, value in views.items()}
    expected |= {f"state_dict/{key}": value for key, value in model.state_dict().items()}
    for number, state in optimizer.state_dict()["state"].items():
        expected |= {f"optimizer_states/0/state/{number}/{key}": value for key, value in state.items()}
    with warnings.catch_warnings(action="error"):
        checkpoint = weightsvc.open(path)
    assert [variable.key for variable in checkpoint.values()] == list(expected)
    for key, tensor in expected.items():
        ours = checkpoint[key][...]
        assert (f"torch.{ours.dtype}", ours.shape) == (str(tensor.dtype), tensor.shape), key
        assert ours.tobytes() == raw(tensor), key

torch.save({"array": np.ones(2), "meta": torch.empty(3, device="meta"), "w": torch.ones(1)}, path)
checkpoint = weightsvc.open(path)
assert (list(checkpoint), checkpoint["w"][0]) == (["array", "meta", "w"], 1)
for is_zip in (True, False):
    torch.save(model, path, _use_new_zipfile_serialization=is_zip)
    assert_holds(path, {key.replace(".", "/"): value for key, value in model.state_dict().items()})
"""
TORCH_COMPONENTS = """
import warnings, safetensors.torch, torch

torch.manual_seed(0)
warnings.simplefilter("ignore")
path, dense = root / "model.pt", torch.rand(4, 6) * (torch.rand(4, 6) > 0.5)


def components_of(tensor, **options):
    torch.save({"t": tensor}, path, **options)
    return weightsvc.save(weightsvc.open(path), "net").scope("t").read()


dtypes = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
quantised = [torch.quantize_per_tensor(dense, 0.2, 1, dtype) for dtype in dtypes]
quantised += [
    quantised[0][1:, ::2],
    torch.quantize_per_channel(dense, torch.rand(6) / 9, torch.arange(6), 1, torch.qint8),
    torch.quantize_per_channel(dense, torch.rand(4) + 0.1, torch.rand(4), 0, torch.quint4x2),
]
for tensor, is_zip in itertools.product(quantised, (True, False)):
    read = components_of(tensor, _use_new_zipfile_serialization=is_zip)
    shape = (-1, 1) if read.get("axis") == 0 else (1, -1)
    ours = (read["int_repr"].astype("f8") - read["zero_point"].reshape(shape)) * read["scale"].reshape(shape)
    if tensor.dtype not in (torch.quint4x2, torch.quint2x4):
        assert np.allclose(ours, tensor.dequantize(), atol=1e-6), tensor.dtype
    else:
        # PyTorch cannot dequantise every packed tensor, so these are compared with what was quantised.
        top = 15 if tensor.dtype == torch.quint4x2 else 3
        in_range = read["int_repr"].astype(int) < top
        is_close = abs(ours - dense.numpy()) <= read["scale"].reshape(shape) * 0.51
        assert is_close[in_range].all(), tensor.dtype

indices, values, size = components_of(dense.to_sparse()).values()
assert torch.equal(torch.sparse_coo_tensor(indices, values, tuple(size)).to_dense(), dense)
for sparse in (dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 3))):
    *arrays, size = components_of(sparse).values()
    again = torch.sparse_compressed_tensor(*map(torch.tensor, arrays), tuple(size), layout=sparse.layout)
    assert torch.equal(again.to_dense(), dense)
assert components_of(torch.nested.nested_tensor([dense[0], dense[1, :2]]))["sizes"].tolist() == [[6], [2]]

linear = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(6, 4)))
stored = components_of(linear.state_dict())["0/_packed_params/_packed_params/0/int_repr"]
assert np.array_equal(stored, linear[0].weight().int_repr())

# Each byte holds two elements of 4 bits, and 0x21 stands for 0.5 and then 1.
pairs = torch.tensor([[0x21, 0xF4]], dtype=torch.uint8)
safetensors.torch.save_file({"t": pairs.view(torch.float4_e2m1fn_x2)}, root / "in.safetensors")
version = weightsvc.save(weightsvc.open(root / "in.safetensors"), "net")
assert version["t"][...].astype("f4").tolist() == [[0.5, 1, 2, -6]]
version.export(root / "out.safetensors")
assert torch.equal(safetensors.torch.load_file(root / "out.safetensors")["t"].view(torch.uint8), pairs)
"""
FLAX_FOLDER = """
import jax.numpy as jnp
from flax import serialization

tree = {"pooler": {"kernel": counting(70, 300), "bias": jnp.ones(3, "bfloat16")}, "step": 7, "turn": 1j}
(root / "hub").mkdir()
(root / "hub/config.json").write_text('{"model_type": "bert"}')
(root / "hub/flax_model.msgpack").write_bytes(serialization.to_bytes(tree))
restored, _ = weightsvc.restore_tree({**tree, "step": 0, "turn": 0j}, root / "hub")
weightsvc.save(weightsvc.open(root / "hub"), "net").export(f"{root}/out/")
for again in (restored, serialization.from_bytes(tree, (root / "out/flax_model.msgpack").read_bytes())):
    assert (again["step"], again["turn"]) == (7, 1j)
    assert all(np.array_equal(again["pooler"][name], value) for name, value in tree["pooler"].items())
"""
DISTRIBUTED = """
import pytest, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

rank = 0 if os.fork() else 1
dist.init_process_group("gloo", init_method=f"file://{root}/group", rank=rank, world_size=2)
mesh, tensors, state = init_device_mesh("cpu", (2,)), {}, {}
for number in range(12):
    dtype = dice.choice(["float32", "int64", "float16"])
    values = counting(dice.randrange(1, 6), dice.randrange(1, 6), dtype=dtype)
    placement = Shard(0) if number == 0 else dice.choice([Shard(0), Shard(1), Replicate()])
    state[f"layer.{number}"] = distribute_tensor(torch.from_numpy(values), mesh, [placement])
    tensors[f"model/layer/{number}"] = values
extra = {"step": torch.tensor(3), "rate": 0.1, "pair": (torch.ones(1), 2), "empty": torch.zeros(0, 2)}
extra["seen"] = counting(3)
layouts = {"one file": {}, "threads": {"thread_count": 3}, "many files": {"single_file_per_rank": False}}
saves = list(itertools.product(layouts, SerializationFormat, (True, False)))
for layout, format, use_collectives in saves:
    path = root / f"{layout} {format.name} {use_collectives}"
    writer = dcp.FileSystemWriter(path, sync_files=False, serialization_format=format, **layouts[layout])
    dcp.save({"model": state, **extra}, storage_writer=writer, use_collectives=use_collectives)
for name in ("own", "own without CRCs"):
    torch.serialization.set_crc32_options(name == "own")
    own = {"same": torch.ones(9999), "rng": torch.zeros(9999)}
    own["rng"][0] = rank
    dcp.save(own, checkpoint_id=root / name, use_collectives=False)
torch.serialization.set_crc32_options(True)

floats = {key: value for key, value in state.items() if value.is_floating_point()}
numbers = {f"model.{key}": 1 + position % 2 for position, key in enumerate(state)}
for name, saved, options in (
    ("shards", {"model": state}, {"save_distributed": True}),
    ("numbered", {"model": state}, {"save_distributed": True, "fqn_to_index_mapping": numbers}),
    ("joined", {"model": floats}, {"save_distributed": True, "enable_consolidation": True}),
    ("with values", {"model": state, "a": 1, "b": 2}, {"save_distributed": True}),
):
    dcp.save(saved, storage_writer=dcp.HuggingFaceStorageWriter(str(root / name), **options))
torch.save(state, root / f"rank{rank}.pt")
dist.destroy_process_group()
if rank:
    os._exit(0)

expected = tensors | {"step": 3, "pair/0": np.ones(1, "f4"), "empty": counting(0, 2), "seen": counting(3)}
dcp_to_torch_save(root / "one file TORCH_SAVE True", root / "theirs.pt")
theirs = torch.load(root / "theirs.pt", weights_only=False)
for layout, format, use_collectives in saves:
    checkpoint = assert_holds(root / f"{layout} {format.name} {use_collectives}", expected)
    assert len(checkpoint["model.layer.0"].parts) == 2
    version = weightsvc.connect(root / "registry").save(checkpoint, "run")
    assert sorted(version) == sorted(expected)
    version.export(root / "ours.pt")
    torch.testing.assert_close(torch.load(root / "ours.pt", weights_only=False), theirs, rtol=0, atol=0)
for name in ("own", "own without CRCs"):
    first_elements = {key: each[0] for key, each in weightsvc.open(root / name).items()}
    assert first_elements == {"same": 1, "rank_0/rng": 0, "rank_1/rng": 1}

# This layer's own loading looks for other keys unless it is told that the state is of its present version.
saved, restored = (torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2)).eval() for _ in range(2))
dcp.save(saved.state_dict(), checkpoint_id=root / "versioned", no_dist=True)
weightsvc.restore(restored, root / "versioned")
assert torch.equal(restored(torch.ones(2)), saved(torch.ones(2)))

of_floats = {name: value for name, value in tensors.items() if value.dtype.kind == "f"}
assert_holds(root / "joined", of_floats)
for name, expected in (("shards", tensors), ("numbered", tensors), ("joined/sharded", of_floats)):
    with pytest.warns(UserWarning, match="how many ranks"):
        assert_holds(root / name, expected)
with pytest.raises(weightsvc.FormatError, match="given values that are no tensors"):
    weightsvc.open(root / "with values")
with pytest.raises(weightsvc.FormatError, match="DTensor, of which the file has only one rank's shard"):
    weightsvc.open(root / "rank0.pt")["layer.0"][...]
"""
TRANSFORMERS = """
import json, safetensors.torch, torch, transformers

config = transformers.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
model, tokens = transformers.BertModel(config).eval(), torch.tensor([[1, 5, 2]])
model.save_pretrained(root / "sharded", max_shard_size="2KB")
config.save_pretrained(root / "pickled")
torch.save(model.state_dict(), root / "pickled/pytorch_model.bin")
for name in ("sharded", "pickled"):
    weightsvc.save(weightsvc.open(root / name), name).export(f"{root}/{name}-again/")
    again = transformers.AutoModel.from_pretrained(root / f"{name}-again")
    assert torch.equal(again(tokens)[0], model(tokens)[0])

# Each file gets other values. As the files are removed, weightsvc must keep choosing as transformers does.
key, folder = "pooler.dense.bias", root / "several"
config.save_pretrained(folder)
torch.save({"rate": torch.ones(1)}, folder / "optimizer.pt")
names = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
for number, name in enumerate([*names, "model.fp16.safetensors"]):
    state = model.state_dict() | {key: torch.full((12,), float(number))}
    file = name.replace("model", "shard").removesuffix(".index.json") if "index" in name else name
    save = torch.save if ".bin" in name else safetensors.torch.save_file
    save(state, folder / file)
    if "index" in name:
        (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(state, file)}))
for number, name in enumerate(names):
    theirs = transformers.AutoModel.from_pretrained(folder).state_dict()[key][0]
    assert weightsvc.open(folder)[key][0] == theirs == number, name
    (folder / name).unlink()
"""


@pytest.mark.parametrize(
    "writer", ["JAX", "GGUF", "TORCH_SAVE", "TORCH_COMPONENTS", "FLAX_FOLDER", "DISTRIBUTED", "TRANSFORMERS"]
)
def test_seeded_checkpoints_read_as_they_were_saved(writer, tmp_path):
    settings = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", START + globals()[writer], tmp_path]
    subprocess.run(command, check=True, env=os.environ | settings, timeout=300)
