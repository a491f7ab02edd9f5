"""Seeded Keras models, and every way of writing one to a file. All blocks keep the shape [batch, 3, 4]."""

import random
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import weightsvc

IDS = np.arange(6, dtype="int64").reshape(2, 3)


def _lora(layers, name):
    """Return a Dense with a LoRA adapter, or a plain one in tf-keras, which has none."""
    if layers is keras.layers:
        return layers.Dense(4, name=name, lora_rank=2)
    return layers.Dense(4, name=name)


LAYERS = {
    "dense": lambda layers, name: layers.Dense(4, name=name),
    "attention": lambda layers, name: layers.MultiHeadAttention(2, 2, name=name),
    "lstm": lambda layers, name: layers.LSTM(4, return_sequences=True, unroll=True, name=name),
    "bidirectional": lambda layers, name: layers.Bidirectional(
        layers.GRU(2, return_sequences=True, unroll=True), name=name
    ),
    "distributed": lambda layers, name: layers.TimeDistributed(layers.Dense(4), name=name),
    "depthwise": lambda layers, name: layers.DepthwiseConv1D(3, padding="same", name=name),
    "batch": lambda layers, name: layers.BatchNormalization(name=name),
    "scale": lambda layers, name: layers.Normalization(name=name),
    "lora": _lora,
}
SHAPES = ("chain", "towers", "subclassed", "nested")


def _through(layers, x):
    for layer in layers:
        x = layer(x, x) if type(layer).__name__ == "MultiHeadAttention" else layer(x)
    return x


def _subclass_of(library):
    class Block(library.Model):
        def __init__(self, parts, **options):
            super().__init__(**options)
            self.last, self.others = parts[-1], parts[:-1]
            if library is keras:
                # A tf.train.Checkpoint leaves out what a Keras 3 model holds only in a list.
                for number, part in enumerate(self.others):
                    setattr(self, f"part_{number}", part)

        def call(self, x):
            return self.last(_through(self.others, x))

        def get_config(self):
            return {}

    return Block


BLOCKS = {library: _subclass_of(library) for library in (keras, tf_keras)}


def restart_automatic_names(library):
    if library is keras:
        # Freeing memory means a garbage collection, which takes longer than building a small model.
        keras.backend.clear_session(free_memory=False)
    else:
        library.backend.clear_session()


def generated(library, seed, keeps_counting=False):
    """Return a model that depends only on the seed. With an odd seed, Keras names the layers."""
    if not keeps_counting:
        restart_automatic_names(library)
    rng = random.Random(seed)
    # Two seeds in a row have every kind of layer and of block.
    kinds, shapes = list(LAYERS), list(SHAPES)
    for choices in (kinds, shapes):
        random.Random(seed // 2).shuffle(choices)
    kinds, shapes = kinds[seed % 2 :: 2], shapes[seed % 2 :: 2]
    # Names that look like Keras's own, but do not go by the order of use.
    names = [f"dense_{number}" for number in rng.sample(range(1, 30), 29)]

    def name():
        return None if seed % 2 else names.pop()

    def parts():
        """Return a block's layers in another order than they were made. Two are Dense, of equal shapes."""
        made = [LAYERS[kind](library.layers, name()) for kind in (*kinds[:3], "dense")]
        del kinds[:3]
        rng.shuffle(made)
        return [*made, library.layers.Dense(4, name=name())]

    def block(shape, label):
        if shape == "subclassed":
            return BLOCKS[library](parts(), name=label)
        x = library.Input((3, 4))
        if shape == "nested":
            inner = library.Sequential([library.Input((3, 4)), library.layers.Dense(4, name=name())])
            return library.Model(x, inner(block("chain", f"{label}_inner")(x)), name=label)
        *own, last = parts()
        if shape == "chain":
            return library.Model(x, last(_through(own, x)), name=label)
        towers = []
        for side, layers in (("left", own[:1]), ("right", own[1:])):
            inputs = library.Input((3, 4))
            towers.append(library.Model(inputs, last(_through(layers, inputs)), name=side)(x))
        return library.Model(x, library.layers.Add()(towers), name=label)

    ids = library.Input((3,), dtype="int64")
    x = library.layers.IntegerLookup(vocabulary=[4, 2, 3, 1], name="lookup")(ids)
    x = library.layers.Embedding(5, 4, name=name())(x)
    for shape, label in zip(shapes, ("encoder", "decoder"), strict=True):
        x = block(shape, label)(x)
    return library.Model(ids, library.layers.Dense(4, name=name())(x), name="net")


class Written(NamedTuple):
    path: str
    # It loads the file into another model, with the framework's own loader.
    load: object
    # Where the model lies in the file.
    scope: str | None = None


def _keras_file(suffix, is_whole):
    def write(model, folder):
        path = str(folder / f"model{suffix}")
        save = model.save if is_whole else model.save_weights
        save(path)
        return Written(path, lambda other: other.load_weights(path))

    return write


def _object_checkpoint(model, folder):
    path = tf.train.Checkpoint(model).write(str(folder / "model"))
    return Written(path, lambda other: tf.train.Checkpoint(other).read(path).expect_partial())


def _managed(model, folder):
    state = tf.train.Checkpoint(model=model, step=tf.Variable(7))
    path = tf.train.CheckpointManager(state, str(folder), 1).save()
    return Written(
        str(folder), lambda other: tf.train.Checkpoint(model=other).restore(path).expect_partial(), "model"
    )


def _saved_model(model, folder):
    if isinstance(model, keras.Model):
        tf.saved_model.save(model, str(folder), signatures={})
    else:
        model.save(str(folder), save_traces=False)
    prefix = str(folder / "variables/variables")
    return Written(str(folder), lambda other: tf.train.Checkpoint(other).read(prefix).expect_partial())


WRITERS = {
    ".keras": _keras_file(".keras", True),
    ".weights.h5": _keras_file(".weights.h5", False),
    ".h5": _keras_file(".h5", True),
    "checkpoint": _object_checkpoint,
    "manager": _managed,
    "saved model": _saved_model,
}
SOURCES = {**WRITERS, "version": lambda model, _: Written(weightsvc.save(model, "net"), load=None)}
