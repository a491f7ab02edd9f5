"""Runs a SavedModel as TF Serving would: by its signature, in a process that has only TensorFlow's ops."""

import subprocess
import sys

import numpy as np

_SERVER = """
import sys
sys.modules["weightsvc"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
inputs = {name: tf.constant(array) for name, array in np.load(sys.argv[2]).items()}
np.savez(sys.argv[3], **model.signatures["serving_default"](**inputs))
"""


def serve_without_weightsvc(directory, inputs):
    assert b"Weightsvc" not in (directory / "saved_model.pb").read_bytes()
    request, answer = directory.with_name("request.npz"), directory.with_name("answer.npz")
    np.savez(request, **inputs)
    subprocess.run([sys.executable, "-c", _SERVER, directory, request, answer], check=True)
    with np.load(answer) as outputs:
        return dict(outputs)
