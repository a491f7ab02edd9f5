"""Reading the tensors of one or more PyTorch files."""

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from weightsvc._base.errors import CorruptionError, FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats import placed
from weightsvc._formats.pytorch.containers import Saved
from weightsvc._formats.pytorch.tensors import Tensor
from weightsvc._formats.strided import read_strided
from weightsvc._io.files import File

ORIGIN = "pytorch"


class View(NamedTuple):
    file: File
    # Of its storage.
    offset: int
    tensor: Tensor

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        offset = self.offset + self.tensor.offset * out.itemsize
        with self.file.reading(name) as file:
            read_strided(file, offset, shape, self.tensor.strides, selection, out)
        if self.tensor.is_conjugate and out.dtype.kind == "c":
            np.conjugate(out, out=out)
        if self.tensor.is_negative:
            np.negative(out, out=out)


def open_saved(label: str, files: Mapping[str, Saved]) -> Reader:
    tensors = [tensor for file, saved in files.items() for tensor in placed_tensors(file, saved)]
    if not tensors:
        raise FormatError(f"{label} is a PyTorch file that holds no tensors.")
    warn_of_objects(label, [kind for saved in files.values() for kind in saved.left_out])
    stored = (place for saved in files.values() for place in saved.places.values())
    return placed.PlacedReader(label, ORIGIN, tensors, stored)


def warn_of_objects(label: str, kinds: list[str]) -> None:
    if kinds:
        listed = abridge(list(dict.fromkeys(kinds)))
        warnings.warn(f"Objects in {label} that are no tensors are left out: {listed}.", stacklevel=2)


def placed_tensors(label: str, saved: Saved) -> Iterator[placed.Tensor]:
    for key, tensor in saved.tensors.items():
        view = None
        if storage := tensor.storage:
            place = saved.places.get(storage.key)
            if place is None or place.size < storage.size:
                raise CorruptionError(f"{label} lacks values of {key!r:.200}. Copy it again.")
            view = View(place.file, place.offset + storage.start, tensor)
        name = key.replace(".", "/")
        yield placed.Tensor(key, tensor.dtype, tensor.shape, view, name, why_unreadable=tensor.why_unreadable)
