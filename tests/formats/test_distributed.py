"""Checkpoints of many ranks. test_real_writers.py has those that PyTorch itself writes."""

import json
import pickle
import random

import pytest

import weightsvc
from tests.formats import torch_files
from tests.formats.damage import mutate
from tests.formats.distributed_files import Size, instance, pickled, rows_of, write_rank_shard, write_ranks
from tests.formats.torch_files import Call
from tests.values import assert_same, counting
from weightsvc import CorruptionError, FormatError, LimitError, NotFoundError, WeightsvcError
from weightsvc._checkpoint.checkpoint import files_of
from weightsvc._checkpoint.nests import Leaf, nest_of
from weightsvc._formats.all_files import with_all_files
from weightsvc._formats.distributed import metadata, records

TABLE = counting(6, 2)
THIRDS = [rows_of(TABLE, start, start + 2) for start in (0, 2, 4)]


def write_thirds(directory, **options):
    write_ranks(directory, {rank: {"net.w": chunk} for rank, chunk in enumerate(THIRDS)}, **options)


def write_each_rank(directory, *ranks):
    for rank, values in enumerate(ranks):
        write_ranks(directory, {rank: values}, f"__{rank}.metadata")


# The metadata.


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol_gives_the_same_tensors(protocol, tmp_path):
    values = {"a.b": counting(3), "größe—": counting(3, 2), "k" * 300: counting(3, 1, 2, 1, 2)}
    ranks = {rank: {key: rows_of(each, rank, rank + 1) for key, each in values.items()} for rank in range(3)}
    write_ranks(tmp_path, ranks, protocol=protocol)
    checkpoint = weightsvc.open(tmp_path)
    for key, value in values.items():
        assert_same(checkpoint[key][...], value)


def test_records_take_few_opcodes_and_keep_what_is_shared(monkeypatch):
    numbers = [0, 255, 256, 2**16, 2**31, 2**40]
    made = [
        instance("Place", name=f"file {row % 3}", size=Size(numbers[: row % 7]), at=numbers[row % 6])
        for row in range(3000)
    ]
    # This text has the bytes of a record.
    decoy = b"h\0)\x81\x94}\x94(h\0K\1h\0K\2ub"
    data = pickled([*made, decoy, made[7], made[9].size, made[8].name])
    assert len(data) > 2**16, "the pickle has several frames"
    monkeypatch.setattr(records, "MAX_PICKLE_OPCODES", 500)
    *read, text, again, size, name = records.read_with_records(data, "it").items
    taken = [(each, vars(original)) for each, original in zip(read, made, strict=True)]
    taken = [(dict(each), original) for each, original in taken if isinstance(each, records.Record)]
    assert len(taken) > 2990
    assert all(each == original for each, original in taken)
    assert (text, again, size.arguments, name) == (decoy, read[7], ((0, 255),), "file 2")


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (metadata, "MAX_DISTRIBUTED_CHUNKS", "limit of 2 chunks"),
        (metadata, "MAX_MANIFEST_BYTES", "the limit is 2"),
        (records, "MAX_PICKLE_OPCODES", "limit of 2 opcodes"),
    ],
)
def test_limits(module, limit, message, tmp_path, monkeypatch):
    write_each_rank(tmp_path, *({"w": chunk} for chunk in THIRDS))
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(LimitError, match=message):
        weightsvc.open(tmp_path)


def test_far_too_many_chunks_are_refused_before_any_is_parsed(tmp_path, monkeypatch):
    write_thirds(tmp_path)
    monkeypatch.setattr(metadata, "MAX_DISTRIBUTED_CHUNKS", 1)
    monkeypatch.delattr(metadata, "read_with_records")
    with pytest.raises(LimitError, match="limit of 1 chunks"):
        weightsvc.open(tmp_path)


def test_a_pickle_cannot_claim_memory_by_a_number(tmp_path):
    code = b"\x80\x04\x8c\x25torch.distributed.checkpoint.metadata" + pickle.LONG_BINPUT + b"\xff" * 4 + b"."
    (tmp_path / ".metadata").write_bytes(code)
    with pytest.raises(CorruptionError, match="numbers more objects"):
        weightsvc.open(tmp_path / ".metadata")


def test_damaged_records_give_our_errors_or_the_values(tmp_path, fuzz_rounds):
    write_thirds(tmp_path)
    path, chance = tmp_path / ".metadata", random.Random(0)
    original = path.read_bytes()
    for _ in range(fuzz_rounds // 2):
        path.write_bytes(mutate(original, chance))
        try:
            read = weightsvc.open(path).read()
        except WeightsvcError:
            continue
        assert all(value.tobytes() in TABLE.tobytes() for value in read.values())


def test_compressed_chunks_are_refused_with_their_extension(tmp_path):
    write_thirds(tmp_path, transform_descriptors=["stream.zstd/1"])
    with pytest.raises(FormatError, match=r"'stream\.zstd/1'.*without `_extensions`"):
        weightsvc.open(tmp_path)


# Metadata from each rank.


def test_the_ranks_are_joined_and_copies_that_differ_are_kept_apart(tmp_path):
    ranks = [
        {
            "w": chunk,
            "bias": rows_of(counting(2), 0, 2),
            "rng": rows_of(counting(2, start=rank), 0, 2),
            "step": 7,
            "seen": rank,
        }
        for rank, chunk in enumerate(THIRDS)
    ]
    write_each_rank(tmp_path, *ranks)
    for name in ("", "__2.metadata", "__1_0.distcp"):
        checkpoint = weightsvc.open(tmp_path / name)
        assert list(checkpoint) == ["w", "bias", "rank_0/rng", "rank_1/rng", "rank_2/rng"]
    assert_same(checkpoint["w"][...], TABLE)
    assert_same(checkpoint["rank_2/rng"][...], counting(2, start=2))
    own = {f"rank_{rank}": {"rng": Leaf(f"rank_{rank}.rng"), "seen": rank} for rank in range(3)}
    assert nest_of(checkpoint) == {"w": Leaf("w"), "bias": Leaf("bias"), "step": 7, **own}


def test_replicas_of_a_shard_must_agree(tmp_path):
    write_each_rank(tmp_path, *({"w": chunk} for chunk in THIRDS * 2))
    assert_same(weightsvc.open(tmp_path)["w"][...], TABLE)
    write_each_rank(tmp_path, {"w": rows_of(TABLE + 1, 0, 2)})
    with pytest.raises(FormatError, match="different values"):
        weightsvc.open(tmp_path)["w"][...]


@pytest.mark.parametrize(
    ("removed", "error", "message"),
    [
        ("__0*", NotFoundError, r"\.metadata is missing"),
        ("__1*", NotFoundError, r"__1\.metadata is missing"),
        ("__2.metadata", NotFoundError, r"__2\.metadata is missing"),
        ("__2_0.distcp", NotFoundError, r"__2_0\.distcp, which holds chunks, is missing"),
        ("__2*", CorruptionError, r"no part covers \[4:6, 0:2\].*every rank"),
    ],
)
def test_a_rank_that_is_missing(removed, error, message, tmp_path):
    write_each_rank(tmp_path, *({"w": chunk} for chunk in THIRDS))
    for path in tmp_path.glob(removed):
        path.unlink()
    for source in (tmp_path, *tmp_path.glob("__*")):
        with pytest.raises(error, match=message):
            weightsvc.open(source)


def test_metadata_of_both_kinds_is_from_two_saves(tmp_path):
    write_thirds(tmp_path)
    write_each_rank(tmp_path, {"w": rows_of(TABLE, 0, 6)})
    with pytest.raises(FormatError, match="older save"):
        weightsvc.open(tmp_path)


# The folders of trainers.


def test_lightning_keeps_the_rest_of_its_state_beside_the_chunks(tmp_path):
    write_thirds(tmp_path)
    (tmp_path / "meta.pt").write_bytes(torch_files.archive({"epoch": 3, "best": torch_files.tensor(TABLE)}))
    checkpoint = weightsvc.open(tmp_path)
    assert nest_of(checkpoint) == {"net.w": Leaf("net.w"), "epoch": 3, "best": Leaf("best")}
    assert_same(checkpoint["best"][...], TABLE)
    assert not files_of(with_all_files(checkpoint))


def test_a_state_of_accelerate_means_its_model(tmp_path):
    step = tmp_path / "checkpoint-5"
    for name in ("pytorch_model_fsdp_0", "optimizer_0"):
        (step / name).mkdir(parents=True)
        write_ranks(step / name, {0: {name: rows_of(TABLE, 0, 6)}})
    (step / "config.json").write_text('{"model_type": "bert"}')
    (step / "scheduler.pt").write_bytes(torch_files.archive({"last_epoch": 5}))
    for source in (step, tmp_path):
        assert list(weightsvc.open(source)) == ["pytorch_model_fsdp_0"]
    assert list(files_of(weightsvc.open(step))) == ["config.json"]
    (step / "pytorch_model_fsdp_1").mkdir()
    with pytest.raises(FormatError, match="several checkpoints"):
        weightsvc.open(step)


# The safetensors files of each rank.


def write_rank_shards(directory):
    for rank, chunk in enumerate(THIRDS, 1):
        for number, key in enumerate("ab", 1):
            name = f"shard-{rank:05}-model-{number:05}-of-00002.safetensors"
            write_rank_shard(directory / name, {key: chunk})


def test_any_rank_shard_means_the_whole_tensors(tmp_path):
    write_rank_shards(tmp_path)
    for source in (tmp_path, *tmp_path.glob("shard-*")):
        with pytest.warns(UserWarning, match="do not record how many ranks"):
            checkpoint = weightsvc.open(source)
        assert_same(checkpoint["b"][1:5], TABLE[1:5])
        assert (list(checkpoint), len(checkpoint["a"].parts), checkpoint.metadata) == (["a", "b"], 3, {})


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("shard-0000[23]*", "files of other ranks are missing"),
        ("shard-0000[12]*", "shard-00001-.* is missing"),
        ("shard-00002*", "shard-00002-.* is missing"),
        ("*-00002-of*", "model-00002-of.* is missing"),
        ("shard-00003-model-00002*", "shard-00003-model-00002-.* is missing"),
        ("shard-00001-model-00001*", "shard-00001-model-00001-.* is missing"),
    ],
)
def test_rank_shards_that_are_missing(removed, message, tmp_path):
    write_rank_shards(tmp_path)
    for path in tmp_path.glob(removed):
        path.unlink()
    for source in (tmp_path, *tmp_path.glob("shard-*")):
        with pytest.raises(NotFoundError, match=message):
            weightsvc.open(source)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("sharded/.shard-00003-model-00001-of-00001.safetensors.x7Qz", "", "shard-00003-.* is missing"),
        ("sharded/config.json", '{"vocab_size": 6}', "vocabulary of 6 tokens"),
        ("model.safetensors.index.json", '{"metadata": {"total_size": 48}}', "counts more bytes"),
    ],
)
def test_a_file_beside_the_shards_tells_of_the_last_rank(name, text, message, tmp_path):
    folder = tmp_path / "sharded"
    folder.mkdir()
    (tmp_path / name).write_text(text)
    for rank, chunk in enumerate(THIRDS, 1):
        last = folder / f"shard-{rank:05}-model-00001-of-00001.safetensors"
        write_rank_shard(last, {"model.embed_tokens.weight": chunk})
    with pytest.warns(UserWarning, match="do not record how many ranks"):
        assert_same(weightsvc.open(folder)["model.embed_tokens.weight"][...], TABLE)
    last.unlink()
    with pytest.raises(NotFoundError, match=message):
        weightsvc.open(folder)


def test_a_replica_that_lacks_its_last_rank(tmp_path):
    top, bottom = rows_of(TABLE, 0, 3), rows_of(TABLE, 3, 6)
    for rank, shards in enumerate([{"a": top}, {"a": bottom}, {"b": top}], 1):
        write_rank_shard(tmp_path / f"shard-{rank:05}-model-00001-of-00001.safetensors", shards)
    with pytest.raises(NotFoundError, match=r"shard-00004-.* is missing"):
        weightsvc.open(tmp_path)


def test_ranks_that_overwrote_one_file_are_noticed_whichever_was_last(tmp_path):
    path = tmp_path / "model-00001-of-00001.safetensors"
    index = {"metadata": {"total_size": TABLE.nbytes}, "weight_map": {"w": path.name}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for chunk in THIRDS[:2]:
        write_rank_shard(path, {"w": chunk})
        with pytest.raises(WeightsvcError, match="overwrote each other"):
            weightsvc.open(tmp_path)
    write_rank_shard(path, {"w": rows_of(TABLE, 0, 6)})
    assert_same(weightsvc.open(tmp_path)["w"][...], TABLE)


# Other tools' files.


def write_pt(path, **settings):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(torch_files.archive({"w": torch_files.tensor(TABLE), **settings}))
    return path


@pytest.mark.parametrize(
    "pattern",
    [
        "mp_rank_0{}_model_states.pt",
        "layer_03-model_0{}-model_states.pt",
        "mp_rank_0{}/model_optim_rng.pt",
        "consolidated.0{}.pth",
        "pytorch_model_fsdp_rank{}.bin",
    ],
)
@pytest.mark.parametrize("other", [1, 3])
def test_the_file_of_a_first_rank_is_whole_only_if_it_is_alone(pattern, other, tmp_path):
    first = write_pt(tmp_path / pattern.format(0))
    assert list(weightsvc.open(first)) == ["w"]
    second = write_pt(tmp_path / pattern.format(other))
    for path in (first, second):
        with pytest.raises(FormatError, match=r"only one rank's share.*rename"):
            weightsvc.open(path)
        path.unlink()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", {}),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", {}),
        ("mp_rank_00_000/model_optim_rng.pt", {}),
        ("rank0-of-8-pytorch_model.bin", {}),
        ("mp_rank_00_model_states.pt", {"mp_world_size": 2}),
        (
            "mp_rank_00/model_optim_rng.pt",
            {"args": Call("argparse.Namespace", (), {"tensor_model_parallel_size": 2})},
        ),
    ],
)
def test_a_lone_file_that_tells_of_other_ranks(name, settings, tmp_path):
    path = write_pt(tmp_path / name, **settings)
    for source in (path, path.parent):
        with pytest.raises(FormatError, match="only one rank's share"):
            weightsvc.open(source)
    assert list(weightsvc.open(path.rename(path.with_name("alone.pt")))) == ["w"]
