"""Vocabulary, the way to resize a variable that has a row or a column for each token."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from pathlib import Path

import numpy as np

from weightsvc._base.errors import FormatError, from_os_error

Tokens = Iterable[str | bytes | int] | str | os.PathLike[str]


class Vocabulary:
    """For `resize`: moves each position on an axis from its token's old place to its new one.

    Args:
        old: The tokens of the stored variable, in order, or a UTF-8 text file with one a line.
        new: The same for the model's variable.
        axis: The axis that has a position for each token.
    """

    def __init__(self, old: Tokens, new: Tokens, *, axis: int = 0) -> None:
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            raise FormatError(f"A Vocabulary's `axis` must be an integer, not {axis!r:.80}.")
        places = _positions_of_tokens(old, "old")
        self._new = _positions_of_tokens(new, "new")
        self._axis = int(axis)
        self._old_length = len(places)
        # For each new position, the old position of its token, or -1.
        self._origins = np.fromiter((places.get(token, -1) for token in self._new), np.int64, len(self._new))
        _warn_of_spaces(places.keys() - self._new.keys(), self._new.keys() - places.keys())

    def __repr__(self) -> str:
        return f"<weightsvc.Vocabulary of {self._old_length} old and {len(self._new)} new tokens>"


def _positions_of_tokens(given: Tokens, which: str) -> dict[str, int]:
    """Map each token to its position. `which` is "old" or "new", for error messages."""
    if isinstance(given, str | os.PathLike):
        tokens = _read_lines(given)
        where, first = f"{os.fspath(given)}, at lines", 1
    elif isinstance(given, Iterable) and not isinstance(given, Set | Mapping | bytes) and _is_flat(given):
        listed = given.numpy() if hasattr(given, "numpy") else given
        tokens = [_as_text(token) for token in listed]
        where, first = f"the {which} vocabulary, at positions", 0
    else:
        raise FormatError(
            f"A Vocabulary's `{which}` must be tokens in order, or a file's path, not a "
            f"{type(given).__name__}."
        )
    places = {token: place for place, token in enumerate(tokens)}
    if len(places) < len(tokens):
        token = next(token for token, count in Counter(tokens).items() if count > 1)
        raise FormatError(
            f"The token {token!r:.80} appears twice in {where} {tokens.index(token) + first} and "
            f"{places[token] + first}, so its place is ambiguous."
        )
    return places


def _warn_of_spaces(dropped: Set[str], added: Set[str]) -> None:
    """Warn if a dropped token and an added one differ only by trailing spaces, which an editor may add."""
    dropped_by_stem = {token.rstrip(" \t"): token for token in dropped}
    alike = []
    for token in added:
        stem = token.rstrip(" \t")
        if stem and stem in dropped_by_stem:
            alike.append((dropped_by_stem[stem], token))
    if alike:
        old, new = min(alike)
        warnings.warn(
            f"The old token {old!r:.80} and the new {new!r:.80} differ only by spaces, but count as two.",
            stacklevel=3,
        )


def _is_flat(given: object) -> bool:
    return not hasattr(given, "shape") or len(given.shape) == 1


def _read_lines(path: str | os.PathLike[str]) -> list[str]:
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise from_os_error(error, f"read the vocabulary {path}") from None
    except UnicodeDecodeError as error:
        raise FormatError(f"The vocabulary {path} is not UTF-8 text: {error}") from None
    except ValueError as error:
        raise FormatError(f"{path!r:.80} is no path of a vocabulary: {error}.") from None
    # str.splitlines would also cut at characters that BERT has as tokens.
    return text.rstrip("\n").split("\n") if text else []


def _as_text(token: object) -> str:
    if isinstance(token, bytes):
        return token.decode(errors="surrogateescape")
    if isinstance(token, str | int | np.integer):
        return str(token)
    raise FormatError(f"A token is text, bytes or an integer, not {token!r:.80}.")
