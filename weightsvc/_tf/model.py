"""A model as `restore` and `save` see it, whichever library built it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weightsvc._core.boxes import Shape
from weightsvc._core.dtypes import Array


class ModelVariable(ABC):
    def __init__(self, names: Sequence[str], shape: Shape, dtype: str) -> None:
        # One for each path that reaches the variable: layers can be shared, and weights tied.
        self.names = names
        self.shape = shape
        self.dtype = dtype

    @property
    def name(self) -> str:
        return self.names[0]

    def position(self, name: str) -> tuple[str, frozenset[str]] | None:
        """Return the leaf that stands for `name` in files that number a layer's weights, and its peers."""
        return None

    @abstractmethod
    def read(self) -> Array:
        """Return the present value. Later updates of the variable do not change it."""

    @abstractmethod
    def assign(self, tensor: Any) -> None:
        """Take a tensor of the variable's own shape and dtype."""


@dataclass(frozen=True)
class Model:
    # How error messages call it.
    label: str
    variables: Sequence[ModelVariable]
    # The scopes of layers that would make variables if they were ever called.
    unbuilt: Sequence[str] = ()
