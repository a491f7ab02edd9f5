"""The random generators that training draws from: Python's, NumPy's, PyTorch's, and those of data loaders."""

import contextlib
import operator
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

# Where a DataLoader may keep a generator of its own.
_IN_LOADER = ("generator", "sampler.generator", "batch_sampler.sampler.generator")


def generator_states(devices: Sequence[Any], loaders: Sequence[Any] = ()) -> dict[str, Any]:
    """Return a copy of the state of this process's generators.

    It holds tensors and no arrays of NumPy, which `torch.load` would refuse in an exported version.
    """
    version, words, gaussian = random.getstate()
    algorithm, key, *rest = np.random.get_state()
    states = {
        "python": (version, torch.tensor(words, device="cpu"), gaussian),
        "numpy": (algorithm, torch.from_numpy(np.asarray(key, np.int64)), *rest),
        "cpu": torch.get_rng_state(),
    }
    for name, device in _accelerators(devices).items():
        states[name] = torch.get_device_module(device).get_rng_state(device)
    for name, generator in _generators_in(loaders).items():
        states[name] = generator.get_state()
    return states


def set_generators(
    states: Mapping[str, Any] | None, devices: Sequence[Any], loaders: Sequence[Any] = ()
) -> None:
    """Set the generators to what `generator_states` returned. One that it did not see is left alone."""
    if states is None:
        return
    version, words, gaussian = states["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    algorithm, key, *rest = states["numpy"]
    np.random.set_state((algorithm, key.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(states["cpu"])
    for name, device in _accelerators(devices).items():
        if name in states:
            torch.get_device_module(device).set_rng_state(states[name], device)
    for name, generator in _generators_in(loaders).items():
        if name in states:
            generator.set_state(states[name])


def _accelerators(devices: Sequence[Any]) -> dict[str, Any]:
    """Name the devices by their position, since a rank may get another GPU in the next run."""
    return {f"{device.type}{n}": device for n, device in enumerate(devices) if device.type != "cpu"}


def _generators_in(loaders: Sequence[Any]) -> dict[str, Any]:
    found = {}
    for position, loader in enumerate(loaders):
        for path in _IN_LOADER:
            with contextlib.suppress(AttributeError):
                generator = operator.attrgetter(path)(loader)
                if isinstance(generator, torch.Generator):
                    found[f"loader{position}_{path.replace('.', '_')}"] = generator
    return found
