"""Two jobs under `jax.distributed`, one after the other: `python -m tests.frameworks.jax.jobs DIRECTORY`.

The first has 2 processes with 2 devices each, and the second has 3 with one each. Every process of a job runs
all of the job's checks in order, and writes how each went into the file CHECK.PROCESS.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src.lib import _jax as jaxlib
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import weightsvc
from tests.frameworks.watched import Watched
from tests.values import assert_same, counting
from weightsvc import Checkpoint, CorruptionError, MismatchError, UnavailableError, restore_tree
from weightsvc._calls import restoring
from weightsvc._checkpoint.checkpoint import hidden_variables
from weightsvc._frameworks import together
from weightsvc._frameworks.jax.processes import Processes

TIME_LIMIT = 150
PASSED = "passed"
VALUES = {
    "rows": counting(12, 3),
    "blocks": counting(6, 6),
    "columns": counting(6, 12),
    "halves": counting(6, 2),
    "copied": counting(5),
}
TWO, THREE = [], []


def on(job):
    def add(check):
        job.append(check)
        return check

    return add


def over(devices, *axes):
    return NamedSharding(Mesh(devices, ("x", "y")[: np.ndim(devices)]), PartitionSpec(*axes))


def line(*axes):
    return over(np.array(jax.devices()), *axes)


def square(*axes):
    """Each process has one row of this mesh."""
    return over(np.reshape(jax.devices(), (2, 2)), *axes)


def put(array, sharding):
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def like(array, sharding):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def assert_holds(array, expected):
    """Assert that each shard of this process is the same slice of `expected`."""
    assert array.shape == expected.shape
    for shard in array.addressable_shards:
        assert_same(np.asarray(shard.data), np.asarray(expected[shard.index]))


def everyone():
    return Processes(range(jax.process_count()), "cpu")


def versions_of(model):
    registry = weightsvc.connect()
    return [each.number for each in registry.versions(model)] if model in registry.models() else []


@contextlib.contextmanager
def shards_written():
    """Yield a list that gets the name and the box of each shard that this process sends to the registry."""
    with mock.patch.object(together, "send_share", wraps=together.send_share) as send:
        yield (written := [])
    for call in send.call_args_list:
        written += [(name, box) for name, each in call.args[2].items() for box in each._entry.parts]


def keys_of(seed):
    return jax.random.split(jax.random.key(seed), 12)


def put_keys(keys, sharding):
    return jax.random.wrap_key_data(put(np.asarray(jax.random.key_data(keys)), sharding))


def training_state(seed):
    """Return the state of an nnx layer and of Adam, with each matrix sharded by rows."""
    weights = nnx.state(nnx.Linear(12, 2, rngs=nnx.Rngs(seed)))
    adam = jax.tree.map(lambda leaf: leaf + seed, optax.adam(0.1).init(weights))
    return jax.tree.map(np.asarray, {"weights": weights, "adam": adam})


def spread(tree, place):
    return jax.tree.map(lambda leaf: place(leaf, line("x") if leaf.ndim == 2 else line()), tree)


@on(TWO)
def messages_of_any_length_arrive(process):
    for length in (0, 4000, 70_000):
        assert everyone().all_gather(b"x" * length * process) == [b"", b"x" * length]


@on(TWO)
def each_shard_is_written_once_by_a_holder(process):
    shardings = {
        "rows": line("x"),
        "blocks": square("x", "y"),
        "columns": square(None, "y"),
        "halves": square("x"),
        "copied": square(),
    }
    arrays = {name: put(VALUES[name], sharding) for name, sharding in shardings.items()}
    others = {"keys": put_keys(keys_of(1), line("x")), "local": jnp.arange(3), "step": 7, "note": "warm"}
    with shards_written() as written:
        saved = weightsvc.save(arrays | others, "net:prod", metadata={"process": process})
    assert (saved.ref, saved.metadata, versions_of("net")) == ("net:1", {"process": 0}, [1])
    assert [len(saved[name].parts) for name in arrays] == [4, 4, 2, 2, 1]
    by_all = [shard for own in everyone().all_gather(written) for shard in own]
    assert sorted(by_all) == sorted((name, box) for name in saved for box in saved[name].parts)
    assert [box.offset[0] for name, box in written if name == "rows"] == [6 * process, 6 * process + 3]
    for name, value in VALUES.items():
        assert_same(saved[name][...], value)


@on(TWO)
def a_training_state_is_saved_within_the_programs_own_mesh(process):
    state = spread(training_state(1), put)
    with jax.set_mesh(square().mesh), jax.disable_jit():
        assert len(weightsvc.save(state, "run")["adam/0/mu/kernel"].parts) == 4


@on(TWO)
def one_process_alone_saves_and_restores_what_it_has_whole(process):
    if process == 1:
        own = {"free": jnp.ones(2), "bound": put(counting(4), over(np.array(jax.local_devices()), "x"))}
        assert_holds(restore_tree(own, weightsvc.save(own, "own"))[0]["bound"], counting(4))
        copies = {"copied": put(counting(4), line()), "columns": put(counting(4), square("y"))}
        assert_same(weightsvc.save(copies, "own")["columns"][...], counting(4))
    everyone().all_gather(None)
    assert versions_of("own") == [1, 2]


@on(TWO)
def a_local_key_that_differs_is_refused(process):
    for tree in ({"rows": put(counting(4), line("x"))}, spread(training_state(1), put)):
        with pytest.raises(MismatchError, match=r"'rng'.*rank 1 has another value"):
            weightsvc.save(tree | {"rng": jax.random.key(process)}, "keys")
        saved = weightsvc.save(tree | {f"rng{process}": jax.random.key(process)}, "keys")
        assert [saved[name][...].tolist() for name in ("rng0", "rng1")] == [[0, 0], [0, 1]]


@on(TWO)
def an_error_on_one_process_is_raised_on_all(process):
    tree = {"rows": put(counting(4), line("x")), "donated": jnp.ones(2)}
    if process == 1:
        tree["donated"].delete()
    with pytest.raises(MismatchError, match="its buffer was deleted"):
        weightsvc.save(tree, "failed")
    with pytest.raises(weightsvc.FormatError, match="cannot name a model"):
        weightsvc.save({"rows": tree["rows"]}, "no name" if process == 1 else "failed")
    assert versions_of("failed") == []
    assert weightsvc.save({"rows": tree["rows"]}, "failed").ref == "failed:1"


def keras_model(seed, *, is_sharded):
    """Return a compiled model under a distribution that shards its first kernel, or that copies all."""
    devices = keras.distribution.list_devices()
    mesh = keras.distribution.DeviceMesh((len(devices), 1), ("all", "none"), devices)
    layouts = keras.distribution.LayoutMap(mesh)
    if is_sharded:
        layouts[".*wide/kernel"] = (None, "all")
    keras.distribution.set_distribution(
        keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="all", auto_shard_dataset=False)
    )
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(12, name="wide"), keras.layers.Dense(1, name="head")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile("adam", "mse")
    return model


def train(model, *callbacks, epochs=1):
    """Take one step in each epoch. Every process has its share of the same 12 rows."""
    rows = np.split(counting(12, 3) / 36, jax.process_count())[jax.process_index()]
    return model.fit(rows, rows[:, :1], 12, epochs, 0, list(callbacks), shuffle=False).history["loss"]


@on(TWO)
def keras_saves_a_copied_model_once(process):
    train(keras_model(1, is_sharded=False), weightsvc.callbacks.SaveVersion("copied"))
    everyone().all_gather(None)
    assert versions_of("copied") == [1]


@on(TWO)
def keras_saves_a_sharded_model_with_its_optimizer(process):
    model = keras_model(1, is_sharded=True)
    train(model, weightsvc.callbacks.SaveVersion("keras"), epochs=2)
    saved = weightsvc.save(model, "keras")
    assert versions_of("keras") == [1, 2, 3]
    assert not weightsvc.diff("keras:2", saved).changed
    assert sorted(len(each.parts) for each in (*saved.values(), *hidden_variables(saved)))[-4:] == [
        1,
        4,
        4,
        4,
    ]
    losses = train(model, epochs=2)
    if process == 0:
        weightsvc.save({"losses": losses}, "next")


@on(THREE)
def keras_resumes_with_other_shards(process):
    model = keras_model(2, is_sharded=True)
    weightsvc.restore(model, "keras:latest", optimizer=True)
    assert model.weights[0].value.addressable_shards[0].data.shape == (3, 4)
    np.testing.assert_allclose(train(model, epochs=2), weightsvc.open("next:1")["losses"][...], rtol=1e-5)
    weightsvc.restore(model, Checkpoint(reader := Watched(weightsvc.open("keras:1"))))
    assert (range(3), range(4 * process, 4 * process + 4)) in reader.selections
    assert (range(3), range(12)) not in reader.selections


@on(THREE)
def the_save_after_a_kill_works(process):
    assert versions_of("killed") == []
    assert_same(weightsvc.save({"rows": put(counting(6), line("x"))}, "killed")["rows"][...], counting(6))


@on(THREE)
def each_process_reads_only_its_slices(process):
    for place in (like, lambda array, sharding: put(0 * array, sharding)):
        tree = {
            name: place(value, line() if name == "copied" else line("x")) for name, value in VALUES.items()
        }
        tree |= {"keys": place_keys(place), "local": jnp.zeros(3, int), "step": 0, "note": ""}
        new, _ = restore_tree(tree, "net:prod")
        for name, value in VALUES.items():
            assert new[name].sharding == tree[name].sharding
            assert_holds(new[name], value)
        assert_holds(jax.random.key_data(new["keys"]), np.asarray(jax.random.key_data(keys_of(1))))
        assert (new["local"].tolist(), new["step"], new["note"]) == ([0, 1, 2], 7, "warm")
    restore_tree({"rows": tree["rows"]}, Checkpoint(reader := Watched(VALUES)))
    assert reader.selections == [(range(4 * process, 4 * process + 4), range(3))]


def place_keys(place):
    return like(keys_of(0), line("x")) if place is like else put_keys(keys_of(0), line("x"))


@on(THREE)
def a_training_state_is_restored(process):
    new, _ = restore_tree(spread(training_state(0), like), "run:latest")
    jax.tree.map(assert_holds, new, training_state(1))


@on(THREE)
def all_read_one_version_though_the_tag_moves(process):
    first, second = (weightsvc.save({"rows": put(counting(6) + n, line("x"))}, "moving:prod") for n in (0, 1))
    if process == 0:
        weightsvc.connect().tag(first.ref, "prod")
    open_source = restoring.open_source

    def open_in_turn(source):
        """Let the first process open the tag and move it, before the others open it."""
        if source != "moving:prod":
            return open_source(source)
        if process == 0:
            opened = open_source(source)
            weightsvc.connect().tag(second.ref, "prod")
        everyone().all_gather(None)
        return opened if process == 0 else open_source(source)

    tree = {"rows": like(counting(6), line())}
    with mock.patch.object(restoring, "open_source", open_in_turn):
        assert_holds(restore_tree(tree, "moving:prod")[0]["rows"], counting(6))
    for own in (second if process else first, f"moving:{2 if process else 1}"):
        with pytest.raises(MismatchError, match="moving:2 on rank 1"):
            restore_tree(tree, own)


@on(THREE)
def a_read_that_fails_on_one_process_fails_on_all(process):
    tree = {"rows": like(VALUES["rows"], line("x"))}
    with pytest.raises(CorruptionError, match="rows is damaged"):
        restore_tree(tree, Checkpoint(Watched(VALUES, damaged="rows" if process == 2 else None)))
    with pytest.raises(weightsvc.NotFoundError):
        restore_tree(tree, "absent:1" if process == 1 else "net:1")


@on(THREE)
def a_process_outside_the_mesh_is_not_waited_for(process):
    pair = np.array(jax.devices()[1:])
    tree = {"rows": put(counting(4), over(pair, "x")), "rate": put(np.float32(0.5), over(pair))}
    if process == 0:
        with pytest.raises(MismatchError, match=r"only on the processes that do, which are \[1, 2\]"):
            weightsvc.save(tree, "pair")
    else:
        assert_same(weightsvc.save(tree, "pair")["rows"][...], counting(4))
    everyone().all_gather(None)
    rate = jax.ShapeDtypeStruct((), "float32", sharding=over(pair), weak_type=True)
    new, _ = restore_tree({"rows": like(counting(4), over(pair, "x")), "rate": rate}, "pair:1")
    assert len(new["rows"].addressable_shards) == (process != 0)
    assert_holds(new["rows"], counting(4))
    assert_holds(new["rate"], np.float32(0.5))
    assert process == 0 or new["rate"].weak_type


@on(THREE)
def the_stages_of_a_pipeline_make_one_version(process):
    devices = np.array(jax.devices())
    stages = {"first": (counting(4), over(devices[:1])), "rest": (counting(6), over(devices[1:], "x"))}
    saved = weightsvc.save({"stages": {name: put(*stage) for name, stage in stages.items()}}, "stages")
    new, report = restore_tree({"stages": {name: like(*stage) for name, stage in stages.items()}}, saved)
    assert list(report.restored) == ["stages/first", "stages/rest"]
    for name, (value, _) in stages.items():
        assert_same(saved[f"stages/{name}"][...], value)
        assert_holds(new["stages"][name], value)


# This comes last, since it ends a process.
@on(TWO)
def a_killed_process_leaves_no_version(process):
    send_share = together.send_share

    def send_and_die(*arguments):
        share = send_share(*arguments)
        if process == 1:
            report(a_killed_process_leaves_no_version, process, PASSED)
            os.kill(os.getpid(), signal.SIGKILL)
        return share

    is_told = pytest.raises(UnavailableError, match="One of them has ended")
    with mock.patch.object(together, "send_share", send_and_die), is_told:
        weightsvc.save({"rows": put(counting(4), line("x"))}, "killed")
    assert versions_of("killed") == []


def report(check, process, outcome):
    Path(sys.argv[1], f"{check.__name__}.{process}").write_text(outcome)


def run_process(checks, address, count, devices, process):
    jax.config.update("jax_num_cpu_devices", devices)
    # JAX has no setting for the address on which gloo listens.
    jaxlib.make_gloo_tcp_collectives = functools.partial(
        jaxlib.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address, count, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    for check in checks:
        try:
            check(process)
        except BaseException:
            report(check, process, traceback.format_exc())
            # The others may be waiting for this process, and its end tells them.
            return
        report(check, process, PASSED)
    if checks is THREE:
        jax.distributed.shutdown()


def run_job(checks, count, devices, deadline):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # They are forked, so that the libraries are imported once.
    start = functools.partial(multiprocessing.get_context("fork").Process, target=run_process)
    processes = [start(args=(checks, address, count, devices, index)) for index in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()


if __name__ == "__main__":
    end = time.monotonic() + TIME_LIMIT
    run_job(TWO, 2, 2, end)
    run_job(THREE, 3, 1, end)
