"""Where saving and restoring use a tensor's memory without a copy."""

import numpy as np
import pytest

import weightsvc
from tests.frameworks.apart import only_with

only_with("torch")

import torch

from weightsvc._frameworks.capture import capture
from weightsvc._frameworks.torch.tensors import value_of, view_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.bool])
def test_a_view_has_the_values_and_leaves_the_tensor_resizable(dtype):
    tensor = torch.arange(300 * 400).reshape(300, 400).remainder(7).to(dtype)
    for each in (tensor, tensor[3:], tensor.t(), tensor.conj(), tensor[0, 0]):
        np.testing.assert_array_equal(view_of(each), value_of(each), strict=True)
    assert view_of(tensor).ctypes.data == tensor.data_ptr()
    assert tensor.untyped_storage().resizable()


def test_only_a_capture_that_may_view_sees_later_training():
    module = torch.nn.Linear(600, 600)
    copied, viewed = capture({"model": module}), capture({"model": module}, may_view=True)
    torch.nn.init.zeros_(module.weight)
    assert copied["model/weight"][...].any()
    assert not viewed["model/weight"][...].any()


def test_a_second_restore_replaces_adopted_memory_unless_something_looks_at_it():
    first, second, module = (torch.nn.Linear(600, 600) for _ in range(3))
    weightsvc.restore(module, first.state_dict())
    address = module.weight.data_ptr()
    weightsvc.restore(module, second.state_dict())
    assert module.weight.data_ptr() != address
    assert torch.equal(module.weight, second.weight)
    view = module.weight.detach()
    weightsvc.restore(module, first.state_dict())
    assert torch.equal(view, first.weight)
