"""Keras 3 on JAX."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental
import keras

from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.jax.processes import restoring_group, saving_group
from weightsvc._frameworks.keras.backends.base import Backend, Run
from weightsvc._frameworks.keras.global_arrays import GlobalLeaf, global_arrays_in, is_global
from weightsvc._frameworks.nests.leaves import Shard
from weightsvc._restore.framework import Assignments, Framework, ProcessGroup

# In older releases of JAX it is experimental.
_enable_x64: Any = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


class OnJax(Backend):
    # Messages take the way of the training's own collectives, which all processes must start in one order.
    has_own_channel = False

    def to_tensor(self, array: Array) -> Any:
        # JAX has no tensors of strings, so Keras keeps those as arrays.
        return array if array.dtype == object else jax.device_put(array)

    def to_value(self, array: Array) -> Any:
        if is_global(array):
            return array
        # A variable may have been made with 64 bits in a block that has ended since.
        with _enable_x64(True):
            return self.to_tensor(array)

    def stager_for(self, variable: Any) -> Callable[[Variable], Any] | None:
        return GlobalLeaf(variable).read_from if is_global(variable) else None

    def process_group(self, framework: Framework, model: Any, verb: str) -> ProcessGroup | None:
        arrays = global_arrays_in(model)
        return restoring_group(arrays) if verb == "restore" else saving_group(arrays)

    def is_spare_copy(self, model: Any) -> bool:
        arrays = global_arrays_in(model)
        holders = restoring_group(arrays)
        return holders is not None and holders.rank > 0 and saving_group(arrays) is None

    def joined(self, values: Assignments) -> Assignments:
        whole_values = []
        by_leaf: dict[Any, dict[Box, Array]] = defaultdict(dict)
        for shard, array in values:
            if isinstance(shard, Shard):
                by_leaf[shard.leaf][shard.box] = array
            else:
                whole_values.append((shard, array))
        return [*whole_values, *((leaf.variable, leaf.made_of(arrays)) for leaf, arrays in by_leaf.items())]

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
