"""Verified restores and pushes against unverified ones: `python -m benchmarks.restore`."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf

import weightsvc
from benchmarks.race import peak_memory_of, print_header, print_row, print_table_head, race, run_parts
from benchmarks.weights import bert_base, many_small, noise
from tests.servers import serve_in_process
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.initializer import opened_sources
from weightsvc._frameworks.tensorflow.tensors import to_tensor
from weightsvc._registry.client import manifests

SCRATCH = tempfile.TemporaryDirectory(prefix="weightsvc-benchmark-")
ROOT = Path(SCRATCH.name)
os.environ.update(
    WEIGHTSVC_REGISTRY=str(ROOT / "registry"), WEIGHTSVC_CACHE="off", WEIGHTSVC_ACCESS_LOG="off"
)

LESS_BASELINE = "the same, less making and using the variables"

Values = dict[str, Array]


def live(tensors: Any) -> list[Any]:
    """Make variables and use each once, so that no contender can put a copy off."""
    variables = [tf.Variable(tensor) for tensor in tensors]
    for variable in variables:
        tf.reduce_sum(variable)
    return variables


def through_initializer(source: str, values: Values) -> Callable[[], list[Any]]:
    """Return a contender that restores each variable through its own initializer."""

    def restore() -> list[Any]:
        # A new process would have no parsed manifest.
        manifests._parsed.clear()
        return live(
            weightsvc.restore_initializer(source, name, "")(v.shape, tf.float32) for name, v in values.items()
        )

    return restore


def restore_v2(prefix: str, names: list[str], spec: str = "") -> list[Any]:
    dtypes, specs = [tf.float32] * len(names), [spec] * len(names)
    return list(
        tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=names, shape_and_slices=specs, dtypes=dtypes)
    )


def op_per_variable(model: str, values: Values) -> Callable[[], list[Any]]:
    """Save `values` as a version and as a checkpoint. Return a contender with a RestoreV2 for each."""
    prefix = str(ROOT / f"{model}.ckpt")
    weightsvc.save(values, model)
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(values.values()),
    )
    return lambda: live(restore_v2(prefix, [name])[0] for name in values)


def equal_to(expected: list[Array]) -> Callable[[dict[str, Any]], None]:
    def check(results: dict[str, Any]) -> None:
        for name, result in results.items():
            assert all(np.array_equal(a, b) for a, b in zip(result, expected, strict=True)), name

    return check


def bert(rounds: int) -> None:
    values = bert_base()
    per_variable = op_per_variable("bert", values)
    safetensors.numpy.save_file(values, ROOT / "bert.safetensors")

    def from_safetensors() -> list[Any]:
        with safetensors.safe_open(ROOT / "bert.safetensors", "numpy") as file:
            return live(file.get_tensor(name) for name in values)

    def through_cache(source: str) -> list[Any]:
        with mock.patch.dict(os.environ, WEIGHTSVC_CACHE=str(ROOT / "cache")):
            return through_initializer(source, values)()

    tensors = list(map(tf.constant, values.values()))
    with serve_in_process(ROOT / "registry") as server:
        contenders = {
            "embedded": through_initializer("bert:1", values),
            "a RestoreV2 each": per_variable,
            "HTTP": through_initializer(f"{server.url}/bert:1", values),
            "HTTP at once": lambda: live(
                map(to_tensor, weightsvc.open(f"{server.url}/bert:1").read().values())
            ),
            "one RestoreV2": lambda: live(restore_v2(str(ROOT / "bert.ckpt"), list(values))),
            "safetensors": from_safetensors,
            "cached": lambda: through_cache(f"{server.url}/bert:1"),
            "baseline": lambda: live(tensors),
        }
        seconds = race(contenders, equal_to(list(values.values())), rounds)
    for peer in ("a RestoreV2 each", "one RestoreV2", "safetensors"):
        print_row("BERT-base, embedded", seconds["embedded"], peer, seconds[peer])
    baseline = seconds["baseline"]
    for peer in ("a RestoreV2 each", "one RestoreV2"):
        print_row(LESS_BASELINE, seconds["embedded"] - baseline, peer, seconds[peer] - baseline)
    for work, ours in {
        "BERT-base, over HTTP": "HTTP",
        "the same, read at once as by `restore`": "HTTP at once",
        "the same, from the download cache": "cached",
    }.items():
        print_row(work, seconds[ours], "a RestoreV2 each", seconds["a RestoreV2 each"])


def small(rounds: int) -> None:
    values = many_small(10_000)
    tensors = list(map(tf.constant, values.values()))
    contenders = {
        "peer": op_per_variable("small", values),
        "ours": through_initializer("small:1", values),
        "baseline": lambda: live(tensors),
    }
    seconds = race(contenders, equal_to(list(values.values())), rounds)
    print_row("10,000 variables of 4 KB", seconds["ours"], "a RestoreV2 each", seconds["peer"])
    ours, theirs = (seconds[name] - seconds["baseline"] for name in ("ours", "peer"))
    print_row(LESS_BASELINE, ours, "a RestoreV2 each", theirs)
    small_into_modules(values, rounds)


def as_modules(values: Values) -> tuple[Any, list[Any]]:
    """Return modules that hold a variable of zeros under each name, and those variables."""
    root, variables = tf.Module(), []
    for name, value in values.items():
        module = root
        *scopes, leaf = name.split("/")
        for scope in scopes:
            if not hasattr(module, scope):
                setattr(module, scope, tf.Module())
            module = getattr(module, scope)
        variables.append(tf.Variable(np.zeros_like(value)))
        setattr(module, leaf, variables[-1])
    return root, variables


def small_into_modules(values: Values, rounds: int) -> None:
    (ours, our_variables), (theirs, their_variables) = as_modules(values), as_modules(values)
    for variable, value in zip(their_variables, values.values(), strict=True):
        variable.assign(value)
    prefix = tf.train.Checkpoint(theirs).write(str(ROOT / "modules.ckpt"))
    for variable in their_variables:
        variable.assign(tf.zeros_like(variable))

    def restore() -> list[Any]:
        # A new process would have no parsed manifest.
        manifests._parsed.clear()
        weightsvc.restore(ours, "small:1")
        return our_variables

    def read() -> list[Any]:
        tf.train.Checkpoint(theirs).read(prefix)
        return their_variables

    seconds = race({"ours": restore, "peer": read}, equal_to(list(values.values())), rounds)
    print_row("`restore` of them into modules", seconds["ours"], "`Checkpoint.read`", seconds["peer"])


def embedding(rounds: int) -> None:
    table, part, prefix = noise(2_000_000, 128), 250_000, str(ROOT / "table.ckpt")
    draft, starts = weightsvc.connect().draft("table", "only"), range(0, len(table), part)
    for start in starts:
        draft.write("table", table[start : start + part], (start, 0), table.shape)
    stored = draft.commit()["table"]
    specs = [f"2000000 128 {start},{part}:-" for start in starts]
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=["table"] * 8, shape_and_slices=specs, tensors=np.split(table, 8)
    )
    first, shard = 612_345, {"partition_shape": (part, 128), "partition_offset": (612_345, 0)}
    initializer = weightsvc.restore_initializer("table:1", "table", "")

    def ours() -> list[Any]:
        opened_sources.forget("table:1")
        return live([initializer(table.shape, tf.float32, **shard)])

    contenders = {
        "ours": ours,
        "peer": lambda: live(restore_v2(prefix, ["table"], f"2000000 128 {first},{part}:-")),
    }
    seconds = race(contenders, equal_to([table[first : first + part]]), rounds)
    print_row("an unaligned eighth of 1 GB", seconds["ours"], "RestoreV2 with a slice", seconds["peer"])

    rows = np.sort(np.random.default_rng(0).choice(len(table), 1000, replace=False))
    with h5py.File(ROOT / "table.h5", "w") as file:
        dataset = file.create_dataset("table", data=table)
        file.flush()
        contenders = {"ours": lambda: [stored[rows]], "peer": lambda: [dataset[rows]]}
        seconds = race(contenders, equal_to([table[rows]]), 4 * rounds)
    print_row("1,000 random rows of it", seconds["ours"], "h5py", seconds["peer"])


def push(rounds: int) -> None:
    safetensors.numpy.save_file(bert_base(), source := ROOT / "push.safetensors")

    def ours() -> Any:
        return weightsvc.connect(tempfile.mkdtemp(dir=ROOT)).save(weightsvc.open(source), "bert")

    def copy() -> Any:
        with Path(shutil.copy(source, tempfile.mkdtemp(dir=ROOT))).open("rb") as file:
            os.fsync(file.fileno())
        return file.name

    def check(results: dict[str, Any]) -> None:
        assert len(weightsvc.diff(*results.values()).unchanged) == 199

    os.sync()
    seconds = race({"ours": ours, "peer": copy}, check, rounds)
    print_row("durable push of BERT-base", seconds["ours"], "copy and fsync", seconds["peer"])


def memory(rounds: int) -> None:
    values = bert_base()
    weightsvc.save(values, "measured")
    size = sum(value.nbytes for value in values.values())
    variables = {name: tf.Variable(np.ones_like(value)) for name, value in values.items()}
    print_table_head(f"restoring {size / 1e6:.0f} MB", "peak memory beyond that")
    with serve_in_process(ROOT / "registry") as server:
        for how, work in {
            "`restore_initializer`, embedded": through_initializer("measured:1", values),
            "`restore_initializer`, over HTTP": through_initializer(f"{server.url}/measured:1", values),
            "`restore`, over values that it replaces": lambda: weightsvc.restore(variables, "measured:1"),
        }.items():
            print(f"| {how} | {(peak_memory_of(work) - size) / 1e6:.0f} MB |")


if __name__ == "__main__":
    with SCRATCH:
        print_header(f"TensorFlow {tf.__version__}")
        run_parts(__doc__, bert, small, embedding, push, memory)
