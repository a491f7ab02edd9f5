"""The `resize` argument, which says which stored elements go where in a variable of another shape.

A user gives "overlap" or a Vocabulary. Once both shapes are known, either becomes a Move.
"""

import fnmatch
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import Array, allocate, dtype_name
from weightsvc._checkpoint.selection import Positions, Selection
from weightsvc._restore.model import LiveModel, require_match
from weightsvc._restore.tokens import Tokens, old_places_of, read_tokens


class Vocabulary:
    """For `resize`: moves each position on an axis from its token's old place to its new one.

    Args:
        old: The tokens of the stored variable, in order, or a UTF-8 text file with one a line. A tab and
            a score or a count may follow each.
        new: The same for the model's variable.
        axis: The axis that has a position for each token.
    """

    def __init__(self, old: Tokens, new: Tokens, *, axis: int = 0) -> None:
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            raise FormatError(f"A Vocabulary's `axis` must be an integer, not {axis!r:.80}.")
        old_tokens, new_tokens = read_tokens(old, "old"), read_tokens(new, "new")
        self._new = new_tokens.places
        self._axis = int(axis)
        self._old_length = len(old_tokens.places)
        # For each new position, the old position of its token, or -1.
        self._origins = np.array(old_places_of(new_tokens, old_tokens), np.int64)

    def __repr__(self) -> str:
        return f"<weightsvc.Vocabulary of {self._old_length} old and {len(self._new)} new tokens>"


OVERLAP = "overlap"
Resize = str | Vocabulary


class Move(NamedTuple):
    """Which elements of a variable of the old shape go where in one of the new shape."""

    old: Shape
    new: Shape
    # For a Vocabulary: its axis, and for each new position on that axis the old position, or -1.
    axis: int | None = None
    origins: NDArray[np.int64] = np.empty(0, np.int64)

    def counts(self) -> tuple[int, int, int]:
        """Return the numbers of elements that are kept, new and dropped."""
        sizes = list(map(min, self.old, self.new))
        if self.axis is not None:
            sizes[self.axis] = int(np.count_nonzero(self.origins >= 0))
        kept = math.prod(sizes)
        return kept, math.prod(self.new) - kept, math.prod(self.old) - kept

    def filled(self, box: Box, base: Array, read: Callable[[Selection], Array]) -> Array:
        """Return the values of one box of the new variable.

        `read` reads a selection of the old variable. `base` gives the elements that have no source there.
        """
        result = allocate(box.shape, dtype_name(base.dtype))
        result[...] = base
        wanted: list[Positions] = [
            range(start, min(start + size, end)) for start, size, end in zip(*box, self.old, strict=True)
        ]
        places: list[slice | Array] = [slice(len(positions)) for positions in wanted]
        if self.axis is not None:
            origins = self.origins[box.offset[self.axis] :][: box.shape[self.axis]]
            # Readers take positions in rising order.
            known = np.argsort(origins)[np.count_nonzero(origins < 0) :]
            wanted[self.axis], places[self.axis] = origins[known], known
        if all(map(len, wanted)):
            result[(*places, ...)] = read(tuple(wanted))
        return result


def check_resize(resize: object) -> None:
    """Raise a FormatError unless this is a way to resize."""
    if not (isinstance(resize, Vocabulary) or (isinstance(resize, str) and resize == OVERLAP)):
        raise FormatError(f"A way to resize is 'overlap' or a weightsvc.Vocabulary, not {resize!r:.80}.")


def move_for(resize: Resize, old: Shape, new: Shape) -> Move | str:
    """Return the move from the old shape to the new one, or else a clause that says why there is none."""
    if len(old) != len(new):
        return "resizing cannot change the number of axes"
    if not isinstance(resize, Vocabulary):
        return Move(old, new)
    if not -len(old) <= resize._axis < len(old):
        return f"it has no axis {resize._axis} for the Vocabulary"
    axis = resize._axis % len(old)
    for which, length, shape in (("old", resize._old_length, old), ("new", len(resize._origins), new)):
        fault = f"the {which} vocabulary has {length} tokens, but the length of axis {axis} is {shape[axis]}"
        if length < shape[axis]:
            return f"{fault} (list the special tokens too, and a placeholder for each spare position)"
        if length > shape[axis]:
            return fault
    if old[:axis] + old[axis + 1 :] != new[:axis] + new[axis + 1 :]:
        return f"a Vocabulary changes only axis {axis}"
    return Move(old, new, axis, resize._origins)


class ResizeRule:
    """A `resize` argument that has been checked against the model."""

    def __init__(self, resize: Mapping[str, Resize] | None, model: LiveModel) -> None:
        if not (resize is None or isinstance(resize, Mapping)):
            raise FormatError(
                "`resize` must map globs of the model's names to 'overlap' or a Vocabulary, as in "
                f"{{'head/*': 'overlap'}}, not {resize!r:.80}."
            )
        self.by_glob = dict(resize or {})
        for glob, way in self.by_glob.items():
            check_resize(way)
            require_match(glob, "resize", model)

    def way_for(self, names: list[str]) -> Resize | None:
        """Return the way of the first glob that matches any of a variable's names."""
        for glob, way in self.by_glob.items():
            if fnmatch.filter(names, glob):
                return way
        return None

    def singles_out(self, names: list[str]) -> bool:
        """Tell whether a variable has a Vocabulary, or a key that is its name or its very layer's glob."""
        if isinstance(self.way_for(names), Vocabulary):
            return True
        return any(name in self.by_glob or f"{name.rpartition('/')[0]}/*" in self.by_glob for name in names)

    def moves_to(self, tokens: list[str]) -> bool:
        """Tell whether the new tokens of any Vocabulary are these, perhaps followed by placeholders."""
        vocabularies = [way for way in self.by_glob.values() if isinstance(way, Vocabulary)]
        return any(list(each._new)[: len(tokens)] == tokens for each in vocabularies)
