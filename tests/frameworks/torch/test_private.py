"""The private names that we use of PyTorch. When a release moves one, its test fails by name."""

from tests.frameworks.apart import only_with

only_with("torch")

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from weightsvc._frameworks.torch import private


def test_the_uses_of_a_storage_are_counted():
    tensor = torch.nn.Parameter(torch.ones(4))
    assert private.has_own_storage(tensor)
    for view_of in (lambda: tensor.detach()[1:], tensor.detach().numpy):
        view = view_of()
        assert not private.has_own_storage(tensor)
        del view


def test_wrappers_keep_their_module_under_these_names():
    module = torch.nn.Linear(1, 1)
    wrappers = torch.compile(module, backend="eager"), checkpoint_wrapper(module)
    assert [getattr(w, name) for w, name in zip(wrappers, private.WRAPPED_AS, strict=True)] == [module] * 2
    assert [private.is_compiled_wrapper(each) for each in (*wrappers, module)] == [True, False, False]


def test_extra_state_has_this_key():
    assert torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX == private.EXTRA_STATE


def test_a_modules_own_loading_is_seen():
    plain = nn.Linear(1, 1), nn.BatchNorm1d(1), nn.InstanceNorm1d(1), checkpoint_wrapper(nn.Linear(1, 1))
    before, after = nn.Linear(1, 1), nn.Linear(1, 1)
    before.register_load_state_dict_pre_hook(lambda *_: None)
    after.register_load_state_dict_post_hook(lambda *_: None)
    assert not any(map(private.has_own_loading, plain))
    assert all(map(private.has_own_loading, (before, after, nn.LazyLinear(1))))
    assert [private.has_forward_pre_hooks(each) for each in (before, nn.LazyLinear(1))] == [False, True]


def test_a_state_dict_has_metadata_in_which_assigning_leaves_an_option():
    state = (module := nn.BatchNorm1d(1)).state_dict()
    module.load_state_dict(state, assign=True)
    facts = private.metadata_of(state)[""]
    assert facts != private.without_load_options(facts) == {"version": 2}


def test_the_writes_to_a_tensor_are_counted():
    assert private.count_writes(torch.ones(1).add_(1)) == 1


def test_a_dispatch_mode_sees_each_operator():
    seen = []

    class Watcher(private.DispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.append(str(operator))
            return operator(*arguments, **(keywords or {}))

    x = torch.ones(2)
    with Watcher():
        x.exp()
    assert seen == ["aten.exp.default"]
