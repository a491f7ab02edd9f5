"""The processes of `jax.distributed` that hold a tree's arrays, and how they exchange messages."""

import math
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from weightsvc._base.errors import MismatchError, UnavailableError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.jax.leaves import JAX_LEAVES, identity, sharding_of
from weightsvc._restore.framework import ProcessGroup

# Most messages fit into this many bytes, and so take a single exchange.
_SHORT = 4096
# A message starts with its length, in this many bytes.
_HEADER = 8

# The shardings and shapes of the arrays that are bound to their devices.
_Placed = set[tuple[Any, tuple[int, ...]]]


class Processes(ProcessGroup):
    """Some of the processes of a job. Messages travel as arrays, through one device of each process."""

    def __init__(self, indices: Sequence[int], platform: str) -> None:
        self.rank = indices.index(jax.process_index())
        devices = [jax.local_devices(index, platform)[0] for index in indices]
        self._mesh = Mesh(np.array(devices), ("processes",))

    def all_gather(self, message: Any) -> list[Any]:
        pickled = pickle.dumps(message)
        data = len(pickled).to_bytes(_HEADER) + pickled
        rows = self._exchange(data[:_SHORT], _SHORT)
        ends = [_HEADER + int.from_bytes(row[:_HEADER].tobytes()) for row in rows]
        if max(ends) > _SHORT:
            # Each width is compiled once, so only powers of two are used.
            rows = self._exchange(data, 2 ** math.ceil(math.log2(max(ends))))
        return [pickle.loads(row[_HEADER:end].tobytes()) for row, end in zip(rows, ends, strict=True)]

    def _exchange(self, data: bytes, width: int) -> Array:
        """Return a matrix with a row for each process, which holds its bytes and then zeros."""
        own_row = np.frombuffer(data.ljust(width, b"\0"), np.uint8).reshape(1, width)
        by_process = NamedSharding(self._mesh, PartitionSpec("processes"))
        gather = jax.jit(identity, out_shardings=NamedSharding(self._mesh, PartitionSpec()))
        try:
            # The caller may have set another mesh, or be debugging its own code.
            with jax.set_mesh(self._mesh), jax.disable_jit(False), jax.transfer_guard("allow"):
                rows = jax.make_array_from_callback((self._mesh.size, width), by_process, lambda _: own_row)
                return np.asarray(gather(rows))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise UnavailableError(
                "Cannot reach the other processes that hold these arrays. One of them has ended, or has not "
                f"made the same call. JAX said: {error}"
            ) from error


def saving_group(tree: Any) -> ProcessGroup | None:
    """Return the processes that must save a tree together, or None if each that holds it has all of it.

    Every process comes to the same answer, since each knows where all shards lie.
    """
    placed = _placed_in(tree)
    holders = _holders_of(placed)
    if holders and jax.process_index() not in holders:
        raise MismatchError(
            f"Cannot save from process {jax.process_index()}, which holds no shard of these arrays. Call "
            f"`save` only on the processes that do, which are {holders}."
        )
    if all(_is_whole_on(holders, sharding, shape) for sharding, shape in placed if _is_global(sharding)):
        return None
    return Processes(holders, _platform_of(placed))


def restoring_group(tree: Any) -> ProcessGroup | None:
    """Return the processes that restore a tree together, or None if this one shares no array with another."""
    placed = _placed_in(tree)
    holders = _holders_of(placed)
    if jax.process_index() not in holders:
        return None
    return Processes(holders, _platform_of(placed))


def _placed_in(tree: Any) -> _Placed:
    """Return each distinct placement of a tree's arrays, or nothing if no other process has a share."""
    placed = set()
    for path, value in jax.tree.leaves_with_path(tree):
        if isinstance(value, JAX_LEAVES):
            sharding = sharding_of(value, jax.tree_util.keystr(path, simple=True, separator="/"))
            if sharding is not None:
                placed.add((sharding, value.shape))
    return placed if any(_is_global(sharding) for sharding, _ in placed) else set()


def _is_global(sharding: Any) -> bool:
    return not sharding.is_fully_addressable


def _holders_of(placed: _Placed) -> list[int]:
    return sorted({device.process_index for sharding, _ in placed for device in sharding.device_set})


def _platform_of(placed: _Placed) -> str:
    """Return the kind of device on which the global arrays lie, since that can reach other processes."""
    return str(
        min(next(iter(sharding.device_set)).platform for sharding, _ in placed if _is_global(sharding))
    )


def _is_whole_on(processes: Iterable[int], sharding: Any, shape: tuple[int, ...]) -> bool:
    """Tell whether each of the processes holds every shard of an array."""
    held: dict[int, set[str]] = {process: set() for process in processes}
    for device, index in sharding.devices_indices_map(shape).items():
        # Slices cannot be hashed before Python 3.12.
        held[device.process_index].add(repr(index))
    everything = set().union(*held.values())
    return all(shards == everything for shards in held.values())
