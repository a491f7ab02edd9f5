"""restore_initializer under tf.compat.v1.get_variable, from every kind of source."""

import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.frameworks.graphs import initial_value, op_types, write_checkpoint
from tests.shared_data import shared_path
from tests.values import counting
from weightsvc import FormatError, MismatchError, NotFoundError, restore_initializer

v1 = tf.compat.v1

DTYPES = ["float16", "bfloat16", "float64", "int32", "uint32", "bool", "complex64", "string"]
VALUES = {
    "w": counting(6, 10),
    "net/w": counting(6, 10, start=100),
    "net/inner/w": counting(6, 10, start=200),
    "old/net/w": counting(6, 10, start=300),
    "table": counting(10, 7, start=400),
    "large": counting(500, 500),
    "step": np.int64(9000),
    "note": np.array(b"a\0", object),
    **{f"typed/{dtype}": counting(4, 3, dtype=dtype) for dtype in DTYPES},
}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("initializer") / "model.ckpt", VALUES, parts={"table": 4})


@pytest.fixture(scope="module")
def version_on_server(prefix, server):
    with weightsvc.open(prefix) as checkpoint:
        weightsvc.save(checkpoint, f"{server.url}/initializer:prod").close()
    return f"{server.url}/initializer:prod"


@pytest.fixture(scope="module")
def filled_registry(prefix, tmp_path_factory):
    directory = tmp_path_factory.mktemp("initializer") / "registry"
    with weightsvc.open(prefix) as checkpoint:
        weightsvc.connect(directory).save(checkpoint, "initializer:prod").close()
    return directory


@pytest.fixture(params=["file", "embedded", "server"])
def source(request, prefix, monkeypatch):
    """Each kind of source, with VALUES in it."""
    if request.param == "file":
        return prefix
    if request.param == "server":
        return request.getfixturevalue("version_on_server")
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", str(request.getfixturevalue("filled_registry")))
    return "initializer:prod"


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def test_every_kind_of_scope(source):
    def made_in_net(name, *arguments):
        with v1.variable_scope("net"):
            return v1.get_variable(name, (6, 10), initializer=restore_initializer(source, *arguments))

    for variable, stored in [
        (v1.get_variable("top", (6, 10), initializer=restore_initializer(source, "w")), "w"),
        (made_in_net("a", "w"), "net/w"),
        (made_in_net("b", "w", ""), "w"),
        (made_in_net("c", "w", "net/inner"), "net/inner/w"),
        (made_in_net("d", "w", lambda scope: f"old/{scope}"), "old/net/w"),
        (made_in_net("w"), "net/w"),
        (made_in_net("inner/w"), "net/inner/w"),
    ]:
        np.testing.assert_array_equal(initial_value(variable), VALUES[stored], err_msg=variable.name)


def test_one_initializer_serves_a_whole_scope_whatever_the_name_scopes(prefix):
    for _ in range(2):
        with v1.variable_scope("net", initializer=restore_initializer(prefix), reuse=v1.AUTO_REUSE) as net:
            tf.constant(0, name="w")
    with tf.name_scope("tower"), v1.variable_scope(net):
        outer = v1.get_variable("w", (6, 10))
        with v1.variable_scope("inner"):
            inner = v1.get_variable("w", (6, 10), use_resource=False)
    np.testing.assert_array_equal(initial_value(outer), VALUES["net/w"])
    np.testing.assert_array_equal(initial_value(inner), VALUES["net/inner/w"])


@pytest.mark.parametrize(("shards", "axis"), [(1, 0), (3, 0), (4, 0), (3, 1), (None, 0)])
def test_a_variable_saved_in_four_parts_restores_in_any_partitioning(source, shards, axis):
    partitioner = shards and v1.fixed_size_partitioner(shards, axis)
    table = v1.get_variable(
        "table", (10, 7), initializer=restore_initializer(source), partitioner=partitioner
    )
    np.testing.assert_array_equal(initial_value(table), VALUES["table"])


@pytest.mark.parametrize("shards", [None, 2])
def test_every_dtype(source, shards):
    partitioner = shards and v1.fixed_size_partitioner(shards)
    with v1.variable_scope("typed", initializer=restore_initializer(source), partitioner=partitioner):
        variables = [v1.get_variable(dtype, (4, 3), dtype) for dtype in DTYPES]
    for dtype, value in zip(DTYPES, initial_value(variables), strict=True):
        np.testing.assert_array_equal(value, VALUES[f"typed/{dtype}"], strict=True)


def test_scalars(source):
    step = v1.get_variable("step", (), tf.int64, restore_initializer(source))
    note = v1.get_variable("note", (), tf.string, restore_initializer(source))
    assert initial_value([step, note]) == [9000, b"a\0"]


def test_values_stay_out_of_a_graph_that_can_be_finalized(source, prefix, graph):
    large = v1.get_variable("large", (500, 500), initializer=restore_initializer(source))
    graph.finalize()
    assert graph.as_graph_def().ByteSize() < 10_000
    assert op_types(graph) & {"RestoreV2", "PyFunc"} == {"RestoreV2" if source == prefix else "PyFunc"}
    with v1.Session() as session:
        session.run(large.initializer)
        np.testing.assert_array_equal(session.run(large), VALUES["large"])


def test_what_does_not_fit_is_refused_while_the_graph_is_built(source):
    initializer = restore_initializer(source, "w", "net")
    with pytest.raises(NotFoundError, match=r"No variable 'nett/w' .* Did you mean .*'net/w'"):
        v1.get_variable("a", (6, 10), initializer=restore_initializer(source, "w", "nett"))
    with pytest.raises(MismatchError, match=r"'net/w' .* shape is \(6, 10\), but \(10, 6\) was asked for"):
        v1.get_variable("b", (10, 6), initializer=initializer)
    with pytest.raises(MismatchError, match=r"shape is \(6, 10\), but \(4, 10\) was asked for"):
        v1.get_variable("c", (4, 10), initializer=initializer, partitioner=v1.fixed_size_partitioner(2))
    with pytest.raises(MismatchError, match="dtype is float32, but float64 was asked for"):
        v1.get_variable("d", (6, 10), tf.float64, initializer)


def test_a_source_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(NotFoundError, match="nowhere"):
        v1.get_variable("w", (6, 10), initializer=restore_initializer(tmp_path / "nowhere"))


def test_a_scope_callable_must_return_a_string(prefix):
    with pytest.raises(FormatError, match="`scope` returned None for ''"):
        v1.get_variable("w", (6, 10), initializer=restore_initializer(prefix, scope=lambda scope: None))


@pytest.mark.parametrize("kind", ["tensor", "url"])
def test_a_checkpoint_that_only_tensorflow_can_find(prefix, kind):
    filename = tf.identity(prefix) if kind == "tensor" else f"file://{prefix}"
    initializer = restore_initializer(filename, "table")
    table = v1.get_variable("a", (10, 7), initializer=initializer, partitioner=v1.fixed_size_partitioner(3))
    np.testing.assert_array_equal(initial_value(table), VALUES["table"])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[10,7\]"):
        initial_value(v1.get_variable("b", (7, 10), initializer=initializer))


@pytest.mark.parametrize("remote", [False, True])
def test_sonnets_own_checkpoint_gives_its_figures(remote, server):
    source = shared_path("checkpoints/sonnet1-restore-initializer") / "restore_initializer_test_checkpoint"
    if remote:
        with weightsvc.open(source) as checkpoint:
            source = f"{server.url}/sonnet-initializer:prod"
            weightsvc.save(checkpoint, source).close()

    def convolve(inputs, name, shape, stride):
        with v1.variable_scope(f"agent/conv_net_2d/{name}"):
            w = v1.get_variable("w", shape, initializer=restore_initializer(source, "w"))
            b = v1.get_variable("b", shape[-1:], initializer=restore_initializer(source, "b"))
        return tf.nn.conv2d(inputs, w, stride, "VALID") + b, b

    first, bias = convolve(tf.fill([1, 86, 86, 3], 1 / 255), "conv_2d_0", [8, 8, 3, 16], 4)
    second, _ = convolve(tf.nn.relu(first), "conv_2d_1", [4, 4, 16, 32], 2)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        values = session.run([bias, first, second, tf.nn.relu(second)])
    norms = [np.linalg.norm(value) for value in values]
    assert norms == pytest.approx([3.9685926, 75.901642, 687.9700928, 61.4554138], abs=0.001)
