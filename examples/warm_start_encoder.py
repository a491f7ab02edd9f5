"""Start a classifier with 25 classes from the encoder of one with 10."""

import os
import tempfile

import keras
import numpy as np

import weightsvc

scratch = tempfile.TemporaryDirectory()
os.environ["WEIGHTSVC_REGISTRY"] = scratch.name
x = np.random.default_rng(0).normal(size=(256, 20)).astype("float32")


def classifier(classes, encoder_name, **initializers):
    layers = [keras.layers.Dense(32, "relu", name=name, **initializers) for name in ("first", "second")]
    encoder = keras.Sequential(layers, name=encoder_name)
    return keras.Sequential([keras.Input((20,)), encoder, keras.layers.Dense(classes, name="head")])


base = classifier(10, "encoder")
base.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
base.fit(x, x[:, :10].argmax(axis=1), epochs=3, verbose=0)
weightsvc.save(base, "base:prod")

# Whatever fits is restored, and the report lists the head, which does not.
same_names = classifier(25, "encoder")
print(weightsvc.restore(same_names, "base:prod", strict=False))

# A mapping says where each scope comes from. The head is under no key, so it is left alone.
renamed = classifier(25, "backbone")
weightsvc.restore(renamed, "base:prod", {"backbone": "encoder"})

# Or the variables start with the stored values, and each finds its own name.
stored = weightsvc.restore_initializer("base:prod")
initialized = classifier(25, "encoder", kernel_initializer=stored, bias_initializer=stored)

for model in (same_names, renamed, initialized):
    np.testing.assert_array_equal(model.layers[0](x), base.layers[0](x))
print("All three encoders compute what the base model's does.")
scratch.cleanup()
