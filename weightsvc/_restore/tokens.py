"""The tokens of a Vocabulary: reading them from a sequence or a text file, and finding the old among the new.

A token that is not found loses its trained row, with nothing to show for it but a count. So whatever suggests
that two vocabularies only spell their tokens differently is either mended or refused.
"""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weightsvc._base.errors import FormatError, from_os_error

Tokens = Iterable[str | bytes | int] | str | os.PathLike[str]

_NUMBER = re.compile(r" *[-+]?((\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?|inf)\s*")
_TOKEN_AND_NUMBER = re.compile(rf"(.+?)[ ,;]{_NUMBER.pattern}")
_PASS_A_LIST = "Pass its tokens as a list, in the order of their positions."


class TokenList(NamedTuple):
    """One side of a Vocabulary."""

    # The position of each token, in order.
    places: dict[str, int]
    # The file that they were read from, if any.
    path: str | None


def read_tokens(given: Tokens, which: str) -> TokenList:
    """Return the tokens of a sequence or a file. `which` is "old" or "new", for error messages."""
    path = None
    if isinstance(given, str | os.PathLike):
        path = os.fspath(given)
        tokens = _tokens_in(_read_text(path), path)
        where, first = f"{path}, at lines", 1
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
    return TokenList(places, path)


def _is_flat(given: object) -> bool:
    return not hasattr(given, "shape") or len(given.shape) == 1


def _as_text(token: object) -> str:
    if isinstance(token, bytes):
        return token.decode(errors="surrogateescape")
    if isinstance(token, str | int | np.integer):
        return str(token)
    raise FormatError(f"A token is text, bytes or an integer, not {token!r:.80}.")


def _read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise from_os_error(error, f"read the vocabulary {path}") from None
    except UnicodeDecodeError as error:
        raise FormatError(f"The vocabulary {path} is not UTF-8 text: {error}") from None
    except ValueError as error:
        raise FormatError(f"{path!r:.80} is no path of a vocabulary: {error}.") from None


def _tokens_in(text: str, path: str) -> list[str]:
    """Return the token of each line, without the score, the count or the position that a tab sets apart."""
    if _is_json(text):
        raise FormatError(f"The vocabulary {path} is JSON, not text with one token a line. {_PASS_A_LIST}")
    # str.splitlines would also cut at characters that BERT has as tokens.
    lines = text.rstrip("\n").split("\n") if text else []
    if sum("\t" in line.strip() for line in lines) <= len(lines) / 2:
        return lines
    while not lines[-1].strip():
        lines.pop()
    tokens, _, numbers = zip(*(line.rstrip("\t").rpartition("\t") for line in lines), strict=True)
    if all(map(_NUMBER.fullmatch, numbers)) and sum("\t" in token for token in tokens) <= len(lines) / 2:
        if _are_positions(sorted(numbers, key=_by_value)) and not _are_in_order(numbers):
            raise FormatError(
                f"The numbers in the vocabulary {path} look like positions, but its lines have another "
                f"order. {_PASS_A_LIST}"
            )
        return list(tokens)
    positions, _, tokens = zip(*(line.partition("\t") for line in lines), strict=True)
    if _are_positions(positions):
        return list(tokens)
    odd = next((place for place, number in enumerate(numbers) if not _NUMBER.fullmatch(number)), 0)
    raise FormatError(
        f"The vocabulary {path} has columns, but line {odd + 1}, {lines[odd]!r:.80}, is not a token, a tab "
        f"and a number. {_PASS_A_LIST}"
    )


def _is_json(text: str) -> bool:
    try:
        return isinstance(parsed := json.loads(text), dict | list) and bool(parsed)
    except (ValueError, RecursionError):
        return False


def _by_value(digits: str) -> tuple[int, str]:
    return len(digits.strip()), digits.strip()


def _are_positions(numbers: Sequence[str]) -> bool:
    """Tell whether the numbers count up from 0 or from 1."""
    stripped = [number.strip() for number in numbers]
    return any(stripped == list(map(str, range(first, first + len(numbers)))) for first in (0, 1))


def _are_in_order(numbers: Sequence[str]) -> bool:
    """Tell whether the numbers rise as positions do, or fall to 1 as counts may."""
    return _are_positions(numbers) or (numbers[-1].strip() == "1" and _are_positions(numbers[::-1]))


def old_places_of(new: TokenList, old: TokenList) -> list[int]:
    """Return the old position of each new token, or -1 for one that is really new."""
    places = dict(old.places)
    path = old.path or new.path
    for old_token, new_token in _respelt(old, new, _plain if path else str.rstrip):
        if not path:
            raise FormatError(
                f"The old token {old_token!r:.80} and the new {new_token!r:.80} differ only by white space "
                "at the end. If they are one token, spell them alike. If not, give the old one another name."
            )
        places[new_token] = places[old_token]
    if path:
        _refuse_numbers_in_tokens(old, new)
        if places and new.places and places.keys().isdisjoint(new.places):
            old_first, new_first = next(iter(old.places)), next(iter(new.places))
            raise FormatError(
                f"The two vocabularies have no token in common: the old starts with {old_first!r:.80}, and "
                f"the new with {new_first!r:.80}. If {path} is not a file with one token a line, pass lists."
            )
    return [places.get(token, -1) for token in new.places]


def _plain(token: str) -> str:
    """Return a token without what an editor may change unseen: spaces around it, and its accents' coding."""
    return unicodedata.normalize("NFC", token.strip())


def _respelt(old: TokenList, new: TokenList, spelling: Callable[[str], str]) -> list[tuple[str, str]]:
    """Return the pairs of a dropped token and an added one that have the same usual spelling.

    There are none if either vocabulary has two tokens with one spelling, since it then tells such apart.
    """
    sides = []
    for side in (old, new):
        spelt = [(usual, token) for token in side.places if (usual := spelling(token))]
        sides.append(dict(spelt))
        if len(sides[-1]) < len(spelt):
            return []
    olds, news = sides
    return [(olds[usual], token) for usual, token in news.items() if olds.get(usual, token) != token]


def _refuse_numbers_in_tokens(old: TokenList, new: TokenList) -> None:
    """Raise if each line of a file ends in a number, without which more of its tokens would be found."""
    old_stems, new_stems = _without_numbers(old), _without_numbers(new)
    path = old.path if old_stems else new.path
    if not (old_stems or new_stems):
        return
    found_without = (old_stems or old.places.keys()) & (new_stems or new.places.keys())
    if len(found_without) > len(old.places.keys() & new.places.keys()):
        raise FormatError(
            f"Every line of the vocabulary {path} ends in a number, which may be a count or a part of the "
            f"token. {_PASS_A_LIST}"
        )


def _without_numbers(side: TokenList) -> set[str]:
    """Return a file's tokens without their last numbers, or none unless all have one and stay distinct.

    The first line may lack a number, since it may be a heading.
    """
    stems = set()
    for token, place in side.places.items() if side.path else ():
        match = _TOKEN_AND_NUMBER.fullmatch(token)
        if match is None and place == 0 and len(side.places) > 2:
            continue
        if match is None or match[1] in stems:
            return set()
        stems.add(match[1])
    return stems
