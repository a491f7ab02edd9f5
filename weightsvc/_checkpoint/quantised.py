"""Recognising quantised variables in formats that do not mark them, by the scales that lie beside them.

Every library names its scales otherwise, so a variable counts as quantised in any of these cases:

    its values                          what else the checkpoint has
    one byte each                       scales whose name is its own and more, as in `weight/absmax`
    one byte each, in a matrix          scales of its layer, or small floats there that are no weight or bias
    wider integers, named as weights    scales of its layer. The integers are several values packed into one.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol

from weightsvc._checkpoint.boxes import Shape

# What the names of scales, and of the offsets that go with them, have in them.
_SCALES = re.compile(r"scal(e|ing)|a(bs)?max|quant|zeros?(_?points?)?\Z|zp\Z", re.IGNORECASE)
_WEIGHTS = re.compile(r"weight|kernel|embedding|packed|codes|\Aw(_|\Z)", re.IGNORECASE)
# A float variable with one of these names is a layer's weight or bias, and is never taken for a scale.
_PARAMETERS = re.compile(r"(weight|kernel|embeddings|bias|\A[wb])\Z", re.IGNORECASE)
_PACKING_DTYPES = ("int16", "uint16", "int32", "uint32")


class _Described(Protocol):
    """What is needed here of a Reader's Entry."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def itemsize(self) -> int: ...


def may_be_quantised(entry: _Described) -> bool:
    """Tell whether a variable's dtype and shape are such that quantised values could be stored in it."""
    if entry.dtype in _PACKING_DTYPES:
        return len(entry.shape) > 1
    return entry.itemsize == 1 and ("int" in entry.dtype or "float" in entry.dtype)


def quantised_among(entries: Sequence[_Described]) -> set[str]:
    """Return the names of the variables that have a meaning only together with others."""
    scaled = {owner for entry in entries for owner in _owners_of_scales(_path_of(entry))}
    floats_by_layer: dict[str, list[_Described]] = defaultdict(list)
    for entry in entries:
        layer, _, leaf = _path_of(entry).rpartition("/")
        if "float" in entry.dtype and not _PARAMETERS.search(leaf):
            floats_by_layer[layer].append(entry)

    found = set()
    for entry in filter(may_be_quantised, entries):
        path = _path_of(entry)
        layer, _, leaf = path.rpartition("/")
        is_weight = bool(_WEIGHTS.search(leaf))
        if entry.dtype in _PACKING_DTYPES:
            has_scales = path in scaled or (is_weight and layer in scaled)
        elif len(entry.shape) > 1 and (layer or is_weight):
            # Other variables at the top of a source need not belong together.
            has_scales = path in scaled or layer in scaled or _any_could_scale(floats_by_layer[layer], entry)
        else:
            has_scales = path in scaled
        if has_scales:
            found.add(entry.name)
    return found


def _path_of(entry: _Described) -> str:
    return entry.name.replace(".", "/")


def _owners_of_scales(path: str) -> Iterable[str]:
    """Yield the variables and the layer whose scales a variable may be, if its name suggests any."""
    segments = path.split("/")
    marked = [place for place, segment in enumerate(segments) if _SCALES.search(segment)]
    if not marked:
        return
    # The scales may lie in a tree of their own, or below their layer.
    yield "/".join(segment for place, segment in enumerate(segments) if place not in marked)
    last = marked[-1]
    if last == len(segments) - 1 or segments[-1].isdigit():
        yield "/".join(segments[:last])
    words = segments[last].split("_")
    for count in range(1, len(words)):
        yield "/".join([*segments[:last], "_".join(words[:count])])
        yield "/".join([*segments[:last], "_".join(words[count:])])


def _any_could_scale(floats: Iterable[_Described], matrix: _Described) -> bool:
    """Tell whether any of the floats has one value for each of some equal groups of the matrix's."""
    size = math.prod(matrix.shape)
    sizes = (math.prod(other.shape) for other in floats)
    return any(0 < other < size and size % other == 0 for other in sizes)
