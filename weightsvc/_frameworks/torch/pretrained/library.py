"""What a library tells of one of its models. A key is dotted, as in a state_dict or in the library's files.

A library is asked with stand-ins, which are tensors on the meta device. So its own code shows what it would
do, and nothing is read or changed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

# Tensors, or their stand-ins, by their keys.
Tensors = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Conversion:
    """A function of a library that makes some of a model's tensors of stored ones, as by fusing experts."""

    function: Callable[[Tensors], Tensors]
    # The keys of the stored tensors that it takes.
    inputs: Sequence[str]
    # A stand-in for each tensor that it returns.
    outputs: Tensors


class Made(NamedTuple):
    """One of the tensors that a conversion returns."""

    conversion: Conversion
    key: str


# For each key of the model, the stored key that has its values, or how they are made.
Translation = dict[str, str | Made]


class Library(ABC):
    # Whether the model computes something else if it has no place for a stored tensor.
    takes_whole_source = False

    def __init__(self, module: Any, own: Tensors) -> None:
        self.module = module
        # A stand-in for each tensor of the module. Tied keys share one.
        self.own = own

    @abstractmethod
    def translate(self, stored: Tensors) -> Translation:
        """Return where `from_pretrained` would find the model's tensors among the stored ones."""

    @abstractmethod
    def to_save(self, tensors: Tensors) -> Tensors | None:
        """Return what `save_pretrained` would write of the model's tensors, or None if that will not do.

        A tensor that is only renamed stays the same object.
        """

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """Return the configs that `save_pretrained` would write, by their paths."""

    def loads_again(self, saved: Tensors) -> bool:
        """Tell whether `from_pretrained` would find each of the model's tensors in what `to_save` gave."""
        translation = self.translate(saved)
        found = {id(self.own[key]) for key in (*translation, *self.may_lack(translation)) if key in self.own}
        return all(id(tensor) in found for tensor in self.own.values())

    def may_lack(self, translation: Translation) -> Collection[str]:
        """Return the keys of the model that a source of the library is not meant to hold."""
        return ()

    def obsolete(self, stored_keys: Collection[str]) -> Collection[str]:
        """Return the stored keys that the library knows to be of no use to the model."""
        return ()

    def converts_under_own_keys(self) -> bool:
        """Tell whether the library's files have the model's own keys, but other values under them."""
        return False

    def doubt(self, translation: Translation, file_beside: Callable[[str], bytes]) -> str | None:
        """Return why stored weights would act otherwise in this model. A file that is absent is empty."""
        return None


def stand_in(shape: Sequence[int], dtype: str) -> Any:
    return torch.empty(tuple(shape), dtype=getattr(torch, dtype), device="meta")


def trace(function: Callable[[Tensors], Tensors], stored: Tensors) -> Translation:
    """Call a function on stand-ins, to see which it only renames. It is taken to convert all the others."""
    keys_by_id = {id(tensor): key for key, tensor in stored.items()}
    try:
        results = function(stored)
    except (RuntimeError, ValueError, LookupError):
        # The stored shapes do not fit each other, so the model's tensors are reported as missing.
        return {}
    renamed = {key: keys_by_id[id(tensor)] for key, tensor in results.items() if id(tensor) in keys_by_id}
    made = {key: tensor for key, tensor in results.items() if key not in renamed}
    only_renamed = set(renamed.values())
    conversion = Conversion(function, [key for key in stored if key not in only_renamed], made)
    return {**renamed, **{key: Made(conversion, key) for key in made}}
