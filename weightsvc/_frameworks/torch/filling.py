"""Reading boxes of variables into tensors that exist, on any device and in bounded memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Variable, dtype_of, read_into
from weightsvc._checkpoint.dtypes import allocate, cast_array
from weightsvc._checkpoint.nests import to_tensor
from weightsvc._checkpoint.selection import Selection, select_box, shape_of
from weightsvc._checkpoint.streaming import plan_batches
from weightsvc._frameworks.torch import tensors

_BATCH_BYTES = 64 * MIB


class Target(NamedTuple):
    """A box of a variable, and the tensor of that box's shape that is to hold it."""

    variable: Variable
    box: Box
    tensor: Any


def fill_tensors(targets: Sequence[Target]) -> None:
    """Overwrite each tensor with its box, converted to the tensor's dtype.

    Values are read straight into a tensor where that can be done, so after an error it may hold anything.
    """
    for batch in plan_batches([(each.variable, select_box(each.box)) for each in targets], _BATCH_BYTES):
        wanted = []
        to_copy = []
        for number, variable, selection in batch:
            tensor = _piece_of(targets[number], selection)
            array = tensors.memory_of(tensor) if tensors.dtype_of(tensor) == dtype_of(variable) else None
            # Older releases of NumPy do not write to another library's memory.
            if array is None or not array.flags.writeable:
                array = allocate(shape_of(selection), dtype_of(variable))
                to_copy.append((variable, array, tensor))
            wanted.append((variable, selection, array))
        read_into(wanted)
        for variable, array, tensor in to_copy:
            if tensors.dtype_of(tensor) != dtype_of(variable):
                array = cast_array(array, tensors.dtype_of(tensor), variable.name)
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(to_tensor(array))
    torch.autograd.graph.increment_version(
        [each.tensor for each in targets if not each.tensor.is_inference()]
    )


def _piece_of(target: Target, selection: Selection) -> Any:
    """Return the view of a target's tensor that holds these consecutive positions of the variable."""
    tensor = target.tensor.detach()
    for axis, (positions, origin) in enumerate(zip(selection, target.box.offset, strict=True)):
        tensor = tensor.narrow(axis, int(positions[0]) - origin, len(positions))
    return tensor
