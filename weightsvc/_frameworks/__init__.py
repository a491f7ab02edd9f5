"""What is particular to Keras, TensorFlow, PyTorch and JAX.

Each of them implements `weightsvc._restore.framework.Framework`, and is a row of table.py, which finds the
framework of a user's object. capture.py turns any such object into a Checkpoint, for `save`. Start with
those two, and then read torch/, the shortest framework. initializer/ is `restore_initializer`, probes.py
stores a probe, and values.py reads any library's tensor. run_saver.py serves each `SaveVersion`, and
trainers/ has those of transformers and Lightning. dcp/ is the storage of torch.distributed.checkpoint.

Keras runs on the other three, so keras/ imports tensorflow/ and torch/, and never the other way. A tf.Module
may hold Keras layers, so its framework, tf_modules.py, lies above both. saved_models.py adapts that to what
`tf.saved_model.load` returns.
"""
