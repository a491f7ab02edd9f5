"""One leaf of a pytree: describing it, reading its shards, and making a new leaf like it."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.dtypes import Array, dtype_name
from weightsvc._checkpoint.memory import as_array
from weightsvc._frameworks.nests.leaves import HostLeaf
from weightsvc._restore.framework import NoValuesError

JAX_LEAVES = (jax.Array, jax.ShapeDtypeStruct)
NUMPY_LEAVES = (np.ndarray, np.generic)
PYTHON_LEAVES = (bool, int, float, complex, str, bytes)


class Leaf(HostLeaf):
    """An array of JAX or NumPy, a ShapeDtypeStruct, a PRNG key or a Python scalar, seen as an array."""

    def __init__(self, value: Any, name: str) -> None:
        if isinstance(value, jax.core.Tracer):
            raise FormatError(
                f"Cannot save or restore {name!r} while JAX traces a function: it would happen once, not "
                "when the function runs. Do it outside jax.jit."
            )
        self.value, self.name = value, name
        self.shape: Shape
        if isinstance(value, JAX_LEAVES):
            # A PRNG key is stored as its numbers, which lie on further axes.
            plain = jax.eval_shape(jax.random.key_data, _abstract(value)) if self.is_key else value
            self.shape, self.dtype = tuple(plain.shape), str(plain.dtype.name)
        else:
            array = _on_host(value, name)
            self.shape, self.dtype = array.shape, dtype_name(array.dtype)

    @property
    def is_key(self) -> bool:
        if not isinstance(self.value, JAX_LEAVES):
            return False
        return bool(jax.dtypes.issubdtype(self.value.dtype, jax.dtypes.prng_key))

    @property
    def is_abstract(self) -> bool:
        return isinstance(self.value, jax.ShapeDtypeStruct)

    @property
    def would_be_narrowed(self) -> bool:
        """Whether JAX would silently keep 32 of its 64 bits, as it does unless x64 is enabled."""
        is_array = isinstance(self.value, JAX_LEAVES) and not self.is_key
        return is_array and jax.dtypes.canonicalize_dtype(self.value.dtype) != self.value.dtype

    def boxes(self) -> list[Box]:
        """Return the boxes of the shards on this process's devices. Replicas count once."""
        if (sharding := sharding_of(self.value, self.name)) is None:
            return [whole(self.shape)]
        indices = sharding.addressable_devices_indices_map(self.value.shape).values()
        return list(dict.fromkeys(map(self._box_at, indices)))

    def read(self, box: Box) -> Array:
        """Return a copy of one shard, since a training step may take the buffer over."""
        return self.view(box).copy()

    def view(self, box: Box) -> Array:
        """Return one shard, which on a CPU shares the leaf's memory."""
        if self.is_abstract:
            raise NoValuesError("it is a ShapeDtypeStruct, and has no values")
        if not isinstance(self.value, jax.Array):
            return _on_host(self.value, self.name)
        if self.value.is_deleted():
            raise NoValuesError("its buffer was deleted, or donated to a function")
        plain = jax.random.key_data(self.value) if self.is_key else self.value
        return next(np.asarray(at.data) for at in plain.addressable_shards if self._box_at(at.index) == box)

    def made_of(self, arrays: Mapping[Box, Array]) -> Any:
        """Return a leaf of the same kind and on the same devices, given an array for each of its boxes."""
        if not isinstance(self.value, JAX_LEAVES):
            return super().made_of(arrays)
        if (sharding := sharding_of(self.value, self.name)) is None:
            made = jax.device_put(arrays[whole(self.shape)])
        else:
            made = self._put(arrays, sharding)
        if self.is_key:
            return jax.random.wrap_key_data(made, impl=_implementation_of(self.value))
        if self.value.weak_type and not self.shape and arrays:
            # A scalar that is no longer weak would widen what it is multiplied with.
            weak = _weak_scalar(arrays[whole(())].item(), sharding)
            return weak if weak.dtype == made.dtype else made
        return made

    def _put(self, arrays: Mapping[Box, Array], sharding: Any) -> Any:
        """Return an array of which this process has the given shards. It involves no other process."""
        if not arrays:
            return jax.make_array_from_single_device_arrays(self.shape, sharding, [], dtype=self.dtype)
        return jax.make_array_from_callback(self.shape, sharding, lambda at: arrays[self._box_at(at)])

    def _box_at(self, index: tuple[slice, ...]) -> Box:
        slices = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        spans = [range(size)[along] for size, along in zip(self.shape, slices, strict=True)]
        return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def sharding_of(value: Any, name: str) -> Any:
    """Return a leaf's sharding, or None if the leaf is free to go to any device and must stay so."""
    sharding = getattr(value, "sharding", None)
    if sharding is None:
        return None
    if isinstance(value, jax.Array) and not value.committed and sharding.num_devices == 1:
        return None
    mesh = getattr(sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return sharding
    if mesh.empty:
        return None
    if (concrete := jax.sharding.get_mesh()).shape_tuple != mesh.shape_tuple:
        raise FormatError(
            f"{name!r} is sharded over {mesh}, which has no devices. Restore it within jax.set_mesh."
        )
    return sharding.update(mesh=concrete)


def _weak_scalar(number: Any, sharding: Any) -> Any:
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(number, sharding)
    # `device_put` would compare the number with all other processes, and wait for those outside the mesh too.
    with jax.set_mesh(getattr(sharding, "mesh", None)):
        return jax.jit(identity, out_shardings=sharding)(number)


def identity(value: Any) -> Any:
    """Return the value. Under `jax.jit`, that moves it to the sharding that is asked for."""
    return value


def _abstract(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _implementation_of(key: Any) -> Any:
    """Return the algorithm of a PRNG key. Only an array can be asked, so an abstract key is traced."""
    found: list[Any] = []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), _abstract(key))
    return found[0]


def _on_host(value: Any, name: str) -> Array:
    array = as_array(name, value)
    # An int gets the width that JAX would give it, so that a step counter keeps its dtype in training.
    if type(value) is int and not jax.config.jax_enable_x64 and -(2**31) <= value < 2**31:
        return array.astype(np.int32)
    return array
