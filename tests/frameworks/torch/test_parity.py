"""Whatever load_state_dict makes of a source, `restore` makes of it too."""

import copy
import random

import pytest

import weightsvc
from tests.frameworks.apart import only_with
from weightsvc import MismatchError

only_with("torch")

import torch
from torch import nn

from tests.frameworks.torch.blocks import KINDS, WIDTH, Plain

BATCH = torch.linspace(-1, 2, 3 * WIDTH).reshape(3, WIDTH)
WRAPPERS = [lambda module: module, nn.DataParallel, lambda module: torch.compile(module, backend="eager")]


def trained(blocks):
    module = nn.Sequential(*blocks)
    module(BATCH).square().mean().backward()
    torch.optim.SGD(module.parameters(), 1e-6).step()
    module(BATCH)
    return module


def built(kinds, seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(*(KINDS[kind].restored() for kind in kinds))


def all_of(module):
    """Return what a module holds, in full precision."""
    state = module.state_dict(keep_vars=True)
    is_listed = {key for key, value in state.items() if type(value) in (torch.Tensor, nn.Parameter)}
    return {key: repr(value.tolist() if key in is_listed else value) for key, value in state.items()}


def assert_alike(module, other):
    assert all_of(module) == all_of(other)
    assert torch.equal(module.eval()(BATCH), other.eval()(BATCH))


def sources_of(module, folder):
    torch.save(module.state_dict(), path := folder / "saved.pt")
    torch.save({"epoch": 3, "net": module.state_dict()}, nested := folder / "nested.pt")
    yield weightsvc.save(module, "net"), None
    yield path, None
    yield weightsvc.save(weightsvc.open(path), "pushed"), None
    yield module.state_dict(), None
    yield nested, "net"
    yield weightsvc.save({"net": module, "epoch": 3}, "nest"), "net"


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_from_each_source(kind, tmp_path):
    original = trained([Plain(), KINDS[kind].saved()])
    for source, scope in sources_of(original, tmp_path):
        (theirs := built(["plain", kind])).load_state_dict(copy.deepcopy(original.state_dict()))
        report = weightsvc.restore(ours := built(["plain", kind], seed=2), source, scope)
        assert (report.missing, report.skipped, set(report.unused) - {"epoch"}) == ([], [], set())
        assert_alike(ours, theirs)


@pytest.mark.parametrize("seed", range(12))
def test_generated_modules_through_any_wrappers(seed, tmp_path):
    choices = random.Random(seed)
    kinds = ["plain", *choices.sample(list(KINDS), 4)]
    original = trained([KINDS[kind].saved() for kind in kinds])
    state = copy.deepcopy(original.state_dict())
    original[2] = choices.choice(WRAPPERS)(original[2])
    torch.save(choices.choice(WRAPPERS)(original).state_dict(), path := tmp_path / "saved.pt")
    for source in (path, weightsvc.save(original, "net")):
        (theirs := built(kinds)).load_state_dict(copy.deepcopy(state))
        weightsvc.restore(choices.choice(WRAPPERS)(ours := built(kinds, seed=2)), source)
        assert_alike(ours, theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_dry_run_a_refusal_and_a_failing_hook_change_nothing(kind):
    def fail(*_):
        raise ValueError("too old")

    kinds = ["plain", kind, "plain"]
    saved = weightsvc.save(trained([KINDS[each].saved() for each in kinds]), "net")
    ours, shorter = built(kinds), built(kinds[:2])
    tensors = [*ours.parameters(), *ours.buffers()]
    assert weightsvc.restore(ours, saved, dry_run=True).missing == []
    with pytest.raises(MismatchError, match=r"(?s)left over .*'2/weight', '2/bias'.*pass scope=\"\""):
        weightsvc.restore(shorter, saved)
    ours[2].register_load_state_dict_post_hook(fail)
    with pytest.raises(MismatchError, match="own load_state_dict refuses the source: ValueError: too old"):
        weightsvc.restore(ours, saved)
    assert list(map(id, tensors)) == list(map(id, [*ours.parameters(), *ours.buffers()]))
    for module, count in ((ours, 3), (shorter, 2)):
        untouched = built(kinds[:count])
        assert all_of(module) == all_of(untouched)
        outputs = [(torch.manual_seed(0), each.eval()(BATCH))[1] for each in (module, untouched)]
        assert torch.equal(*outputs)
    assert weightsvc.restore(shorter, saved, "").unused == ["2/weight", "2/bias"]
