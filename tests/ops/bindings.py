"""One interface to the ops of TensorFlow and of PyTorch, with NumPy arrays in and out."""

import inspect

import ml_dtypes
import numpy as np
import tensorflow as tf

import weightsvc.ops


class Binding:
    """`binding.select_knn(...)` calls the op on the binding's back end and device."""

    def __init__(self, backend, device):
        self._backend, self.device = backend, device

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **options: self._run(name, arguments, options, {})

    def with_gradients(self, name, sources, grad, *arguments, **options):
        """Return the op's outputs, and then the gradients of `sources`, which are names of its arguments.

        `grad` is the gradient of the last output, or a tuple with one for each output.
        """
        return self._run(name, arguments, options, sources, grad if isinstance(grad, tuple) else (grad,))

    def _run(self, name, arguments, options, sources, grads=()):
        op = getattr(self.ops, name)
        signature = inspect.signature(op)
        given = signature.bind(*arguments, **options).arguments
        given = {
            key: self._tensor(each) if isinstance(each, np.ndarray) else each for key, each in given.items()
        }
        if "backend" in signature.parameters:
            given["backend"] = self._backend
        results = [
            self._array(each) for each in self._call(op, given, [given[key] for key in sources], grads)
        ]
        return results if len(results) > 1 else results[0]


def listed(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


class TensorFlow(Binding):
    ops, error, index_type = weightsvc.ops, tf.errors.InvalidArgumentError, np.int32
    _tensor = staticmethod(tf.constant)

    def _array(self, tensor):
        return tf.convert_to_tensor(tensor).numpy()

    def _call(self, op, arguments, sources, grads):
        with tf.device(self.device), tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = listed(op(**arguments))
        if not sources:
            return outputs
        targets = outputs[-len(grads) :]
        grads = [tf.cast(grad, target.dtype) for grad, target in zip(grads, targets, strict=True)]
        return outputs + tape.gradient(targets, sources, grads, unconnected_gradients="zero")


class PyTorch(Binding):
    error, index_type = RuntimeError, np.int64

    def __init__(self, backend, device):
        import torch

        from weightsvc.torch import ops

        super().__init__(backend, device)
        self.torch, self.ops = torch, ops

    def _tensor(self, array):
        if array.dtype == ml_dtypes.bfloat16:
            return self._tensor(np.float32(array)).bfloat16()
        return self.torch.tensor(array, device=self.device)

    def _array(self, tensor):
        if tensor.dtype == self.torch.bfloat16:
            return self._array(tensor.float()).astype(ml_dtypes.bfloat16)
        return tensor.numpy(force=True)

    def _call(self, op, arguments, sources, grads):
        for source in sources:
            source.requires_grad_()
        outputs = listed(op(**arguments))
        if not sources:
            return outputs
        targets = outputs[-len(grads) :]
        grads = [self._tensor(grad).to(target.dtype) for grad, target in zip(grads, targets, strict=True)]
        return outputs + list(self.torch.autograd.grad(targets, sources, grads))
