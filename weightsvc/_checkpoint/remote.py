"""The values of a live variable that lies in another process, such as a parameter server.

They may be larger than this process's memory, so they are fetched and sent a slice at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import Selection


class RemoteArray(ABC):
    """Stands in for the array of a variable or a shard, and holds none of its values."""

    shape: Shape
    dtype: str

    @abstractmethod
    def read(self, selection: Selection) -> Array:
        """Fetch a selection of the values."""

    @abstractmethod
    def pinned(self) -> "RemoteArray":
        """Return the present values, which the other process keeps as they are while training goes on."""

    @abstractmethod
    def stage(self, read: Callable[[Box], Array]) -> Any:
        """Send new values to the other process, without assigning them yet. `read` gives them box by box.

        The framework's `assign` takes the result in place of an array.
        """
