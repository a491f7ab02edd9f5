"""Recording one run of the PyTorch model.

The recorder sees every operator that PyTorch dispatches, and not only the calls of modules. So it also sees
what happens within a module, and weights that are used through plain functions.
"""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.capture import capture
from weightsvc._frameworks.table import framework_of
from weightsvc._frameworks.torch.private import DispatchMode
from weightsvc._frameworks.torch.tensors import dtype_of
from weightsvc._recipes.search.comparing import (
    FUSED_COUNTS,
    Fingerprints,
    Outputs,
    fingerprint,
    flatten_outputs,
    split_fused,
)

# An operator may return a mere view of a weight, as a transpose does. No layer's output is such a view with
# more elements than this, so a larger one is not worth sorting.
_MAX_WEIGHT_VIEW = 1 << 20


class Recording(NamedTuple):
    """All that the search knows about the reference."""

    # Its tensors, as `weightsvc.save` would store them.
    weights: Checkpoint
    # For each tensor that the run used, in the order of first use: the inputs that it was applied to.
    inputs: dict[Variable, Fingerprints]
    # The result of every operator, and the halves and thirds of that.
    activations: Fingerprints
    # The shapes of those results. They tell how many channels an image had before it was flattened.
    shapes: set[Shape]
    outputs: Outputs
    # The dtypes of half precision among its weights, inputs and activations.
    half_dtypes: set[str]


def record(reference: Any, inputs: Sequence[Any]) -> Recording:
    """Run a torch.nn.Module on the inputs, and leave it as it was."""
    framework = framework_of(reference)
    assert framework is not None
    weights = capture(reference)
    tensors = {weights[live.name]: live.first_shard for live in framework.walk(reference).variables}
    half_dtypes = {dtype_of(tensor) for tensor in _tensors_in([tensors, inputs]) if _is_half(tensor)}
    # The recorder notes where the tensors lie, so it is made after half precision has been widened.
    with _prepared_for_recording(reference), _Recorder(tensors) as recorder:
        try:
            returned = reference(*map(_widened, inputs))
        except RuntimeError as error:
            if not half_dtypes:
                raise
            raise MismatchError(
                f"The reference is in {' and '.join(sorted(half_dtypes))}, and fails in float32, in which "
                f"`find_recipe` must run it: {error}. Remove its casts to half precision. "
                "Nothing was changed."
            ) from error
    return Recording(
        weights=weights,
        inputs={weight: Fingerprints(seen) for weight, seen in recorder.inputs.items()},
        activations=Fingerprints(recorder.activations),
        shapes=recorder.shapes,
        outputs=flatten_outputs(returned, lambda leaf: [_as_array(tensor) for tensor in _tensors_in(leaf)]),
        half_dtypes=half_dtypes | recorder.half_dtypes,
    )


@contextlib.contextmanager
def _prepared_for_recording(reference: Any) -> Iterator[None]:
    """Put the model in eval mode and at least float32, without fused attention, which hides its steps."""
    modes = {module: module.training for module in reference.modules()}
    tensors = (*reference.parameters(), *reference.buffers())
    halves = [(tensor, tensor.data) for tensor in tensors if _is_half(tensor)]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        reference.eval()
        for tensor, data in halves:
            tensor.data = data.float()
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for module, mode in modes.items():
            module.training = mode
        for tensor, data in halves:
            tensor.data = data


class _Storage(NamedTuple):
    """Where a weight lies in memory."""

    address: int
    size: int
    weight: Variable


class _Recorder(DispatchMode):  # type: ignore[misc]
    """While this is entered, PyTorch runs every operator through it."""

    def __init__(self, tensors: Mapping[Variable, Any]) -> None:
        super().__init__()
        storages = [_Storage(tensor.data_ptr(), tensor.nbytes, weight) for weight, tensor in tensors.items()]
        self._storages = sorted(storages, key=lambda storage: (storage.address, storage.size))
        self.inputs: dict[Variable, list[Array]] = defaultdict(list)
        self.activations: list[Array] = []
        self.shapes: set[Shape] = set()
        self.half_dtypes: set[str] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self._record_arguments([arguments, keywords])
        results = operator(*arguments, **(keywords or {}))
        for tensor in _tensors_in(results):
            self._record_result(tensor)
        return results

    def _record_arguments(self, arguments: Any) -> None:
        """Note that the weights among an operator's arguments were applied to its other arguments."""
        weights, others = [], []
        for tensor in _tensors_in(arguments):
            weight = self._weight_behind(tensor)
            if weight is None:
                others.append(tensor)
            else:
                weights.append(weight)
        if weights:
            fingerprints = [fingerprint(_as_array(tensor)) for tensor in others]
            for weight in weights:
                self.inputs[weight] += fingerprints

    def _record_result(self, tensor: Any) -> None:
        is_large_view = tensor.numel() > _MAX_WEIGHT_VIEW and self._weight_behind(tensor) is not None
        if is_large_view or not tensor.is_floating_point():
            return
        if _is_half(tensor):
            self.half_dtypes.add(dtype_of(tensor))
        array = _as_array(tensor)
        self.shapes.add(array.shape)
        self.activations.append(fingerprint(array))
        # Keras may have separate layers where PyTorch has a fused one.
        for count in FUSED_COUNTS:
            self.activations += map(fingerprint, split_fused(array, count))

    def _weight_behind(self, tensor: Any) -> Variable | None:
        """Return the weight in whose memory the tensor starts, so that a view of a weight counts as that."""
        address = tensor.data_ptr()
        position = bisect.bisect(self._storages, address, key=lambda storage: storage.address)
        if position == 0:
            return None
        storage = self._storages[position - 1]
        return storage.weight if address < storage.address + storage.size else None


def _tensors_in(nest: Any) -> Iterator[Any]:
    """Yield the dense, real and non-empty tensors in nested mappings, lists and tuples."""
    if isinstance(nest, torch.Tensor):
        if nest.layout == torch.strided and not nest.is_nested and not nest.is_complex() and nest.numel():
            yield nest
    elif isinstance(nest, Mapping):
        yield from _tensors_in(list(nest.values()))
    elif isinstance(nest, list | tuple):
        for member in nest:
            yield from _tensors_in(member)


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _widened(value: Any) -> Any:
    return value.float() if _is_half(value) else value


def _as_array(tensor: Any) -> Array:
    array: Array = _widened(tensor).numpy(force=True)
    return array
