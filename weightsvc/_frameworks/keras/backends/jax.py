"""Keras 3 on JAX."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import keras

from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras.backends.base import Backend, Run


class OnJax(Backend):
    def to_tensor(self, array: Array) -> Any:
        return array if array.dtype == object else jax.device_put(array)

    def is_eager(self, values: Any) -> bool:
        return not any(isinstance(item, jax.core.Tracer) for item in self.flatten(values))

    def full_precision(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = jax.default_matmul_precision("highest")
        return scope

    def traced(self, run: Run) -> Run:
        def run_traced(inputs: Any) -> Any:
            items = self.flatten(inputs)
            arrays = {place: item for place, item in enumerate(items) if isinstance(item, jax.Array)}

            def of_arrays(traced: dict[int, Any]) -> Any:
                # Or a layer that updates its state would leave a tracer in the variable.
                with keras.StatelessScope():
                    return run(self.pack(inputs, [traced.get(at, item) for at, item in enumerate(items)]))

            return jax.jit(of_arrays)(arrays)

        return run_traced


BACKEND = OnJax()
