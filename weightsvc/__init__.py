"""A registry for model weights that addresses variables and slices.

    open, diff                                   read and compare files and versions, as Checkpoints
    save, connect                                store versions in a registry, and manage them
    restore, restore_tree, restore_initializer   put weights into a model
    load_model, verify                           rebuild a stored Keras model, and check what it computes
    Recipe, find_recipe                          change names and layouts, as from PyTorch to Keras
    ops, layers, torch, hgcalml                  ops and layers for graph networks

Every name but the errors is imported on first use, so `import weightsvc` is quick and loads no framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

from weightsvc._base.errors import (
    AccessError,
    ConflictError,
    CorruptionError,
    FormatError,
    LimitError,
    MismatchError,
    NotFoundError,
    UnavailableError,
    WeightsvcError,
)

# Type checkers and editors read these imports. At run time, `_load` does the same from `_DEFINED_IN`.
if TYPE_CHECKING:
    from weightsvc import callbacks, hgcalml, layers, ops, testing
    from weightsvc import torch as torch
    from weightsvc._calls.load_model import load_model
    from weightsvc._calls.opening import diff, open
    from weightsvc._calls.registries import Registry, connect, save
    from weightsvc._calls.restoring import restore, restore_tree, verify
    from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
    from weightsvc._checkpoint.diff import Diff
    from weightsvc._frameworks.initializer.initializer import restore_initializer
    from weightsvc._recipes.recipe import Recipe
    from weightsvc._recipes.search.finding import find_recipe
    from weightsvc._registry.draft import Draft
    from weightsvc._restore.report import Report
    from weightsvc._restore.resize import Vocabulary
    from weightsvc._restore.verify import Verification

__all__ = [
    "AccessError",
    "Checkpoint",
    "ConflictError",
    "CorruptionError",
    "Diff",
    "Draft",
    "FormatError",
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "Recipe",
    "Registry",
    "Report",
    "UnavailableError",
    "Variable",
    "Verification",
    "Vocabulary",
    "WeightsvcError",
    "callbacks",
    "connect",
    "diff",
    "find_recipe",
    "hgcalml",
    "layers",
    "load_model",
    "open",
    "ops",
    "restore",
    "restore_initializer",
    "restore_tree",
    "save",
    "testing",
    "verify",
]

# `torch` is not in __all__, where `from weightsvc import *` would let it hide PyTorch.
_SUBMODULES = {"callbacks", "hgcalml", "layers", "ops", "testing", "torch"}
_DEFINED_IN = {
    "Checkpoint": "_checkpoint.checkpoint",
    "Diff": "_checkpoint.diff",
    "Draft": "_registry.draft",
    "Recipe": "_recipes.recipe",
    "Registry": "_calls.registries",
    "Report": "_restore.report",
    "Variable": "_checkpoint.checkpoint",
    "Verification": "_restore.verify",
    "Vocabulary": "_restore.resize",
    "connect": "_calls.registries",
    "diff": "_calls.opening",
    "find_recipe": "_recipes.search.finding",
    "load_model": "_calls.load_model",
    "open": "_calls.opening",
    "restore": "_calls.restoring",
    "restore_initializer": "_frameworks.initializer.initializer",
    "restore_tree": "_calls.restoring",
    "save": "_calls.registries",
    "verify": "_calls.restoring",
}


def _load(name: str) -> Any:
    """Import and return a public name. Python calls this only until the name is in the module's globals."""
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}")
    value = getattr(module, name)
    globals()[name] = value
    return value


# This is hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return list(__all__)
