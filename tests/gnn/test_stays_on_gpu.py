"""Nothing with an entry for each edge passes through the host, by TensorFlow's registry of GPU kernels."""

import functools
import math

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

import weightsvc
from tests.gnn.hgcalml_files import HgcalmlFile, output
from tests.gnn.networks import DATA, FORMS_MOSTLY_SLOW, edge_conv_network, gravnet_network
from tests.gnn.test_hgcalml_layers import CASES, COORDS, DISTSQ, INDICES, SPLITS, X
from weightsvc import hgcalml, ops
from weightsvc._gnn.hgcalml import catalog

# Sequential, so they run on the host by design.
ON_HOST = ("WeightsvcLocalGroup", "WeightsvcCondense")
# These pass int32 through host memory, and have no registered kernel that would say so.
CONTROL_FLOW = (
    "While",
    "StatelessWhile",
    "If",
    "StatelessIf",
    "PartitionedCall",
    "StatefulPartitionedCall",
    "IdentityN",
)

pytestmark = pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels")


@functools.cache
def gpu_kernels(op_type):
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    # So that a build without nvcc is tested too.
    kinds = ("CPU",) if op_type.startswith("Weightsvc") else ("GPU", "DEFAULT")
    return sorted(
        (k for k in found if k.device_type in kinds), key=lambda k: (k.device_type != "GPU", -k.priority)
    )


def fits(kernel, op):
    """Whether a kernel's constraints allow an op's attributes."""

    def is_allowed(given, allowed):
        if allowed.s:
            return given.s in allowed.s
        return set(given.list.type or [given.type]) <= set(allowed.type)

    return all(
        is_allowed(op.node_def.attr[each.name], each.allowed_values.list) for each in kernel.constraint
    )


def by_argument(arguments, tensors, op):
    """Yield each of an op's input or output tensors, after the name of the argument that it belongs to."""
    tensors = iter(tensors)
    for argument in arguments:
        if argument.number_attr:
            count = op.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            count = len(op.get_attr(argument.type_list_attr))
        else:
            count = 1
        for _ in range(count):
            yield argument.name, next(tensors)


def on_host(op):
    """Return the inputs and outputs of an op that would lie in host memory if it ran on a GPU."""
    if op.type in CONTROL_FLOW:
        return [tensor for tensor in (*op.inputs, *op.outputs) if tensor.dtype == tf.int32]
    kernel = next((kernel for kernel in gpu_kernels(op.type) if fits(kernel, op)), None)
    definition = op_def_registry.get(op.type)
    named = [
        *by_argument(definition.input_arg, op.inputs, op),
        *by_argument(definition.output_arg, op.outputs, op),
    ]
    return [tensor for name, tensor in named if kernel is None or name in kernel.host_memory_arg]


def is_large(tensor):
    """Whether a tensor may have an entry for each edge. Each unknown extent may be the number of points."""
    if tensor.dtype in (tf.resource, tf.variant, tf.string):
        return False
    extents = [None, None] if tensor.shape.rank is None else tensor.shape.as_list()
    return math.prod(extent or 24 for extent in extents) >= 24 * 2


def operations_in(graph):
    """Yield the ops that a graph's outputs need, also inside its functions. TensorFlow runs no others."""
    waiting, seen = [tensor.op for tensor in graph.outputs], set()
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
            yield op
            for name in filter(None, (attribute.func.name for attribute in op.node_def.attr.values())):
                yield from operations_in(graph._get_function(name).graph)


def large_tensors_on_host(function, *arrays, weights=()):
    """Name the large tensors that the function or its gradient has on the host."""

    def with_gradient(*inputs):
        floats = [t for t in tf.nest.flatten(inputs, expand_composites=True) if t.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = [
                tf.cast(t, tf.float32) for t in tf.nest.flatten(function(*inputs), expand_composites=True)
            ]
        return results, tape.gradient(results, [*floats, *(weight.value for weight in weights)])

    def spec_of(array):
        shape = [None, *array.shape[1:]]
        return (
            tf.RaggedTensorSpec(shape, ragged_rank=1)
            if isinstance(array, tf.RaggedTensor)
            else tf.TensorSpec(shape, array.dtype)
        )

    graph = (
        tf.function(with_gradient, autograph=False)
        .get_concrete_function(*tf.nest.map_structure(spec_of, arrays))
        .graph
    )
    walked = [op for op in operations_in(graph) if op.type not in ("Placeholder", *ON_HOST)]
    return sorted(
        {f"{op.type}: {t.name} {t.dtype.name} {t.shape}" for op in walked for t in on_host(op) if is_large(t)}
    )


def test_the_walk_finds_a_tensor_on_the_host():
    assert large_tensors_on_host(lambda indices: indices[:, 1:], INDICES)
    assert large_tensors_on_host(
        lambda indices: tf.while_loop(lambda i: tf.size(i) < 0, lambda i: [i], [indices]), INDICES
    )
    assert not large_tensors_on_host(lambda indices: tf.cast(indices, tf.int64)[:, 1:], INDICES)


@pytest.mark.parametrize("choice", [None, pytest.param("tensorflow", marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORMS_MOSTLY_SLOW)
@pytest.mark.parametrize("network", [gravnet_network, edge_conv_network])
def test_our_layers(network, form, choice):
    model = network(form, backend=choice)
    assert (
        large_tensors_on_host(lambda x: model(x, training=True), DATA[form], weights=model.trainable_weights)
        == []
    )


def test_dense_batches():
    def run(coords, features):
        indices, distsq = ops.select_knn(coords, 5, queries=coords)
        return ops.gather_knn(features, indices), ops.accumulate_knn(distsq, features, indices)

    assert large_tensors_on_host(run, COORDS[None], X[None]) == []


def test_every_layer_of_hgcalml_has_a_case():
    assert {*catalog._PORTS, *catalog._GRAPH_LAYERS} <= {case[0] for case in CASES} | {
        "MultiBackScatterOrGather"
    }


INTEGER_CASES = [
    (name, options, INDICES, INDICES)
    for name, options, _, _ in CASES
    if name in ("StopGradient", "AverageDistanceRegularizer", "SelectFeatures", "SlicingOpLambda")
]


@pytest.mark.parametrize("case", CASES + INTEGER_CASES, ids=lambda case: case[0])
@pytest.mark.slow
def test_the_layers_of_hgcalml(case, tmp_path):
    class_name, options, inputs, expected = case
    file = HgcalmlFile()
    made, _ = file.layer_on_new_inputs(class_name, "it", inputs, **options)
    outputs = {f"out{n}": output(made, n) for n in range(len(tf.nest.flatten(expected)))}
    outputs["scaled"] = file.layer("ElementScaling", "scaled", file.input("x", [1]), {"scales": [[2]]})
    layer = weightsvc.load_model(file.write(tmp_path / "net.h5", outputs)).get_layer("it")
    assert large_tensors_on_host(layer, inputs, weights=layer.trainable_weights) == []


def test_scattering_back():
    layer = catalog.make_layer("MultiBackScatterOrGather", {}, {})
    assert (
        large_tensors_on_host(
            lambda x, picked: layer([x, [picked, [tf.constant(24), picked]]]), X, INDICES[:, :1]
        )
        == []
    )


@pytest.mark.parametrize("choice", [None, pytest.param("tensorflow", marks=pytest.mark.slow)])
def test_the_ops(choice):
    def run(coords, weights, features, indices, splits):
        return (
            ops.select_knn(coords, 5, splits, queries=coords, query_splits=splits, backend=choice),
            ops.gather_knn(features, indices),
            ops.gather_knn(indices, indices),
            ops.push_knn(weights, features, indices, backend=choice),
            hgcalml.SelectKnn(5, coords, splits, tf_compatible=True),
            hgcalml.AccumulateKnn(weights, features, indices),
        )

    assert large_tensors_on_host(run, COORDS, DISTSQ, X, INDICES, np.int64(SPLITS)) == []
