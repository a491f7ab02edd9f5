"""Modules of 4 inputs and 4 outputs, most of which have a loading of their own."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

WIDTH = 4


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class Folding(Plain):
    """It computes with a product of its weights, which it makes again after each load."""

    def __init__(self):
        super().__init__()
        self.fold()
        self.register_load_state_dict_post_hook(Folding.fold)

    def fold(self, keys=None):
        self.folded = (self.weight * self.bias).detach()

    def forward(self, x):
        return super().forward(x) @ self.folded


class Gamma(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(WIDTH) + 1)

    def forward(self, x):
        return x * self.gamma


class Renamed(nn.Module):
    """What Gamma has become. A hook takes the old key."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(WIDTH))
        self.register_load_state_dict_pre_hook(Renamed.rename)

    def rename(self, state, prefix, *_):
        if f"{prefix}gamma" in state:
            state[f"{prefix}scale"] = state.pop(f"{prefix}gamma")

    def forward(self, x):
        return x * self.scale


class Halved(Gamma):
    """Since its third version, the same key holds half the value."""

    _version = 3

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 0) < 3 and f"{prefix}gamma" in state:
            state[f"{prefix}gamma"] /= 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def forward(self, x):
        return x * self.gamma * 2


class Remembering(Plain):
    """Its extra state is whatever `memory` is, which training changes."""

    def __init__(self, memory=None, learnt=None):
        super().__init__()
        self.memory, self.learnt = memory, learnt

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state

    def forward(self, x):
        if self.training:
            self.memory = self.learnt
        return super().forward(x) * len(repr(self.memory))


def quantisation_aware():
    module = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    with warnings.catch_warnings(action="ignore"):
        module.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(module)


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(Plain())


def first_spectral_norm():
    """Return a module whose state_dict has the weight itself and no `weight_v`, as in PyTorch 0.4."""

    def as_it_was(module, state, prefix, metadata):
        del state[f"{prefix}weight_v"], metadata["spectral_norm"]
        state[f"{prefix}weight"] = module.weight.detach()

    module = nn.utils.spectral_norm(Plain())
    module.register_state_dict_post_hook(as_it_was)
    return module


def tied():
    module = nn.Sequential(Plain(), Folding())
    module[0].weight = module[1].weight
    return module


class Kind(NamedTuple):
    """How to build the module that is saved, and the one that is restored."""

    saved: object
    restored: object


def same(build):
    return Kind(build, build)


MEMORY = {"text": "é", 3: (None, 1.5, [b"x", {2}]), "seen": torch.arange(3), "array": np.eye(2), "on": True}
KINDS = {
    "plain": same(Plain),
    "normalization": same(lambda: nn.BatchNorm1d(WIDTH)),
    "hook after": same(Folding),
    "tied": same(tied),
    "hook before": Kind(Gamma, Renamed),
    "old version": Kind(Gamma, Halved),
    "new version": same(Halved),
    "extra nest": same(lambda: Remembering({}, MEMORY)),
    "extra text for a tensor": same(lambda: Remembering(torch.ones(2), "text")),
    "extra tensor for None": same(lambda: Remembering(None, torch.arange(3.0))),
    "extra tensor that grows": same(lambda: Remembering(torch.ones(1), torch.arange(3.0))),
    "lazy": same(lambda: nn.LazyLinear(WIDTH)),
    "lazy normalization": same(nn.LazyBatchNorm1d),
    "quantisation-aware": same(quantisation_aware),
    "old weight_norm": same(old_weight_norm),
    "weight_norm's old keys": Kind(old_weight_norm, lambda: parametrizations.weight_norm(Plain())),
    "spectral_norm": same(lambda: parametrizations.spectral_norm(Plain())),
    "old spectral_norm": same(lambda: nn.utils.spectral_norm(Plain())),
    "spectral_norm's old keys": Kind(first_spectral_norm, lambda: nn.utils.spectral_norm(Plain())),
    "pruned": same(lambda: prune.random_unstructured(Plain(), "weight", 0.5)),
}
