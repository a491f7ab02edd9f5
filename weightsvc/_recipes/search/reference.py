"""One run of the PyTorch model: what each operator gave, and to what each tensor was applied."""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.capture import capture
from weightsvc._frameworks.table import framework_of
from weightsvc._frameworks.torch.private import DispatchMode
from weightsvc._recipes.search.fingerprints import Fingerprints, fingerprint, sections_of
from weightsvc._recipes.search.outputs import Outputs, outputs_in

# Larger views of weights are not worth sorting: no layer returns one.
_MAX_WEIGHT_VIEW = 1 << 20


class Recording(NamedTuple):
    # As `save` would store them.
    weights: Checkpoint
    # For each weight that the run used, in the order of first use: what it was applied to.
    inputs: dict[Variable, Fingerprints]
    activations: Fingerprints
    # Those of activations, from which a flattened one's channels are guessed.
    shapes: set[Shape]
    outputs: Outputs


def record(reference: Any, inputs: Sequence[Any]) -> Recording:
    framework = framework_of(reference)
    if framework is None or not isinstance(reference, torch.nn.Module):
        raise FormatError(f"The reference must be a torch.nn.Module, not a {type(reference).__name__}.")
    weights = capture(reference)
    tensors = {weights[live.name]: live.first_shard for live in framework.walk(reference).variables}
    with _as_for_inference(reference), _Recorder(tensors) as recorder:
        outputs = reference(*(each.float() if _is_half(each) else each for each in inputs))
    return Recording(
        weights,
        {variable: Fingerprints(prints) for variable, prints in recorder.inputs.items()},
        Fingerprints(recorder.activations),
        recorder.shapes,
        outputs_in(outputs, lambda leaf: list(map(_as_array, _tensors_in(leaf)))),
    )


@contextlib.contextmanager
def _as_for_inference(reference: Any) -> Iterator[None]:
    """In eval mode, in at least float32, and without the fused attention that hides its steps."""
    modes = {module: module.training for module in reference.modules()}
    halves = [(t, t.data) for t in (*reference.parameters(), *reference.buffers()) if _is_half(t)]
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


class _Recorder(DispatchMode):  # type: ignore[misc]
    def __init__(self, tensors: Mapping[Variable, Any]) -> None:
        super().__init__()
        self._weights = sorted(((t.data_ptr(), t.nbytes, v) for v, t in tensors.items()), key=lambda w: w[:2])
        self.inputs: dict[Variable, list[Array]] = defaultdict(list)
        self.activations: list[Array] = []
        self.shapes: set[Shape] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        given = [(tensor, self._weight_behind(tensor)) for tensor in _tensors_in([arguments, keywords])]
        if weights := [weight for _, weight in given if weight is not None]:
            prints = [fingerprint(_as_array(tensor)) for tensor, weight in given if weight is None]
            for weight in weights:
                self.inputs[weight] += prints
        results = operator(*arguments, **(keywords or {}))
        for tensor in _tensors_in(results):
            is_large_view = tensor.numel() > _MAX_WEIGHT_VIEW and self._weight_behind(tensor) is not None
            if tensor.is_floating_point() and not is_large_view:
                array = _as_array(tensor)
                self.activations += map(fingerprint, [array, *sections_of(array, 2), *sections_of(array, 3)])
                self.shapes.add(array.shape)
        return results

    def _weight_behind(self, tensor: Any) -> Variable | None:
        """By its address, which finds views too."""
        address = tensor.data_ptr()
        start, size, variable = self._weights[bisect.bisect(self._weights, address, key=lambda w: w[0]) - 1]
        return variable if start <= address < start + size else None


def _tensors_in(nest: Any) -> Iterator[Any]:
    if isinstance(nest, torch.Tensor):
        if nest.layout == torch.strided and not nest.is_nested and not nest.is_complex() and nest.numel():
            yield nest
    elif isinstance(nest, Mapping | list | tuple):
        for member in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _tensors_in(member)


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _as_array(tensor: Any) -> Array:
    array: Array = (tensor.float() if _is_half(tensor) else tensor).numpy(force=True)
    return array
