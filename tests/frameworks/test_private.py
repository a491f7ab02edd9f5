"""The private names that we use of Keras and TensorFlow. When a release moves one, its test fails by name."""

import ast
import pkgutil
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.tensorflow import private as tf_private

PACKAGE = Path(weightsvc.__file__).parent
MODULES = {module: ast.parse(Path(module.__file__).read_text()) for module in (keras_private, tf_private)}


def model_of(library):
    inputs = library.Input((3,))
    return library.Model(inputs, library.layers.Dropout(0.5)(inputs))


def masked(library):
    return library.layers.Masking()(tf.ones((1, 2, 3)))


def v1_shard():
    with tf.Graph().as_default():
        return next(
            iter(tf.compat.v1.get_variable("v", [4], partitioner=tf.compat.v1.fixed_size_partitioner(2)))
        )


def built(layer):
    layer.build((1, 2))
    return layer


def excluding(library):
    optimizer = library.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def with_state(library):
    optimizer = library.optimizers.Adam()
    optimizer.build(built(library.layers.Dense(2)).weights)
    return optimizer


def random_generator():
    return built(tf_keras.layers.Dropout(0.5, force_generator=True))._random_generator


def sharded():
    return pkgutil.resolve_name("tensorflow.python.distribute.sharded_variable:ShardedVariable")(
        [tf.Variable([0])]
    )


# The objects that must have each private attribute. One that is not listed here is a module's.
OBJECTS_WITH = {
    "_flatten_layers": lambda: [model_of(keras), model_of(tf_keras)],
    "_inbound_nodes": lambda: [model_of(keras), model_of(tf_keras)],
    "_outbound_nodes": lambda: [model_of(keras), model_of(tf_keras)],
    "_keras_history": lambda: [keras.Input((1,)), tf_keras.Input((1,))],
    "_value": lambda: [keras.Variable(0.0)],
    "_trainable_variables": lambda: [model_of(keras)],
    "_non_trainable_variables": lambda: [model_of(keras)],
    "_seed_generators": lambda: [model_of(keras)],
    "_inputs_struct": lambda: [model_of(keras)],
    "_outputs_struct": lambda: [model_of(keras)],
    "_shape": lambda: [keras.Variable(0.0)],
    "_embeddings": lambda: [built(keras.layers.Embedding(2, 2))],
    "_kernel": lambda: [built(keras.layers.Dense(2))],
    "_create_all_weights": lambda: [tf_keras.optimizers.legacy.Adam()],
    "_compiled_trainable_state": lambda: [model_of(tf_keras)],
    "_hypers_created": lambda: [tf_keras.optimizers.legacy.Adam()],
    "_built": lambda: [with_state(tf_keras)],
    "_index_dict": lambda: [with_state(tf_keras)],
    "_trainable_variables_indices": lambda: [with_state(keras)],
    "_var_key": lambda: [with_state(keras), with_state(tf_keras)],
    "_loss_scale": lambda: [tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam())],
    "_random_generator": lambda: [tf_keras.layers.Dropout(0.5)],
    "_generator": lambda: [random_generator()],
    "_maybe_init": lambda: [random_generator()],
    "_rng_type": lambda: [random_generator()],
    "_seed": lambda: [random_generator()],
    "_exclude_from_weight_decay": lambda: [excluding(keras), excluding(tf_keras)],
    "_exclude_from_weight_decay_pattern": lambda: [excluding(keras)],
    "_exclude_from_weight_decay_names": lambda: [excluding(tf_keras)],
    "_deferred_dependencies": lambda: [tf.train.Checkpoint(v=tf.Variable(0))],
    "_update_uid": lambda: [tf.train.Checkpoint(v=tf.Variable(0))],
    "_initialize": lambda: [tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)],
    "_zeros_slot": lambda: [tf.compat.v1.train.AdamOptimizer()],
    "_trainable_weights": lambda: [model_of(tf_keras)],
    "_non_trainable_weights": lambda: [model_of(tf_keras)],
    "_flatten_modules": lambda: [model_of(tf_keras)],
    "_nested_inputs": lambda: [model_of(tf_keras)],
    "_trackable_children": lambda: [tf.Module(), tf_keras.optimizers.legacy.Adam()],
    "_checkpoint_dependencies": lambda: [tf.train.Checkpoint(v=tf.Variable(0))],
    "_attr_scope": lambda: [tf.Graph()],
    "_slots": lambda: [tf_keras.optimizers.legacy.Adam()],
    "_cluster_coordinator": lambda: [model_of(tf_keras)],
    "_distribute_strategy": lambda: [tf.Variable(0)],
    "_name": lambda: [tf.Module()],
    "_save_slice_info": lambda: [v1_shard()],
    "_sharded_container": lambda: sharded().variables,
    "_var_offsets": lambda: [sharded()],
}


def private_attributes(tree):
    """Yield (owner, name) for each private name that the code looks up on anything but `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = ast.unparse(node.args[0]), getattr(node.args[1], "value", None)
        else:
            continue
        if owner != "self" and isinstance(name, str) and re.match(r"_(?!_)|__internal__", name):
            yield owner, name


USED = {name: (module, owner) for module, tree in MODULES.items() for owner, name in private_attributes(tree)}


@pytest.mark.parametrize("name", USED)
def test_a_private_attribute_is_still_there(name):
    module, owner = USED[name]
    objects = OBJECTS_WITH[name]() if name in OBJECTS_WITH else [getattr(module, owner)]
    assert all(hasattr(each, name) for each in objects)


@pytest.mark.parametrize(
    "name",
    [
        "keras.src.backend.common.global_state:get_global_attribute",
        "keras.src.backend.common.variables:initialize_all_variables",
        "keras.src.legacy.saving.legacy_h5_format:load_model_from_hdf5",
        "keras.src.saving.saving_lib:_load_model_from_fileobj",
        "tf_keras.src.saving.legacy.hdf5_format:load_model_from_hdf5",
        "tf_keras.src.saving.legacy.saved_model.load:load",
        "tf_keras.src.saving.saving_lib:load_model",
        "tensorflow.python.distribute.mirrored_run:_MirroredReplicaThread",
        "tensorflow.python.eager.polymorphic_function.function_context:make_function_context",
        "tensorflow.python.framework.importer:_ProcessGraphDefParam",
        "tensorflow.python.grappler.tf_optimizer:OptimizeGraph",
        "tensorflow.python.saved_model.function_deserialization:load_function_def_library",
        f"tensorflow.python.ops.variable_scope:{tf_private.GET_VARIABLE}",
        f"tensorflow.python.ops.variables:{tf_private.NEW_VARIABLE}",
    ],
)
def test_a_private_function_is_still_there(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_mask_is_found_and_set(library):
    mask, other = keras_private.mask_of(masked(library)), tf.ones((1, 2, 3))
    keras_private.set_mask(other, mask)
    assert other._keras_mask.numpy().tolist() == [[True, True]]


def test_no_other_module_uses_them():
    # Parsing is slow, so it is done only for the files in which one of the names occurs as a word.
    any_name = re.compile(rf"\b({'|'.join(USED)})\b")
    found = []
    for path in PACKAGE.rglob("*.py"):
        if path.name == "private.py":
            continue
        text = path.read_text()
        names = re.findall(r"(?:import|from) (\w*keras\.src|tensorflow\.python)", text)
        if any_name.search(text):
            names += [name for _, name in private_attributes(ast.parse(text)) if name in USED]
        found += [(path.name, name) for name in names]
    assert found == []
