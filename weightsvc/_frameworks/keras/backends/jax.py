"""Keras 3 on JAX."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental
import keras

from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras.backends.base import Backend, Run

# In older releases of JAX it is experimental.
_enable_x64: Any = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


class OnJax(Backend):
    def to_tensor(self, array: Array) -> Any:
        # JAX has no tensors of strings, so Keras keeps those as arrays.
        return array if array.dtype == object else jax.device_put(array)

    def to_value(self, array: Array) -> Any:
        # A variable may have been made with 64 bits in a block that has ended since.
        with _enable_x64(True):
            return self.to_tensor(array)

    def is_eager(self, values: Any) -> bool:
        return not any(isinstance(item, jax.core.Tracer) for item in self.flatten(values))

    def full_precision(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = jax.default_matmul_precision("highest")
        return scope

    def traced(self, run: Run) -> Run:
        def run_traced(inputs: Any) -> Any:
            # Only the arrays are traced. Plain values, such as `training`, stay constants.
            items = self.flatten(inputs)
            arrays = {position: item for position, item in enumerate(items) if isinstance(item, jax.Array)}

            def run_on(tracers: dict[int, Any]) -> Any:
                traced_items = [tracers.get(position, item) for position, item in enumerate(items)]
                # Outside this scope, a layer that updates its state would leave a tracer in the variable.
                with keras.StatelessScope():
                    return run(self.pack(inputs, traced_items))

            return jax.jit(run_on)(arrays)

        return run_traced


BACKEND = OnJax()
