"""Secret: a token or a password, held so that it reaches no repr and no pickle that could be stored."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self


class Secret:
    """Text that only copies and the pickles of multiprocessing carry along.

    Any other pickle holds just `fallback`, which gives what the unpickling process has in its place. So that
    function must hold no secret itself.
    """

    def __init__(self, text: str | None, fallback: Callable[[], str | None] | None = None) -> None:
        self._text = text
        self._fallback = fallback
        self._is_withheld = False

    def reveal(self) -> str:
        """Return the text, or "" if there is none."""
        if self._is_withheld and self._fallback:
            return self._fallback() or ""
        return self._text or ""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_text": None, "_is_withheld": True}

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _reduce_for_child(secret: Secret) -> tuple[Any, ...]:
    return Secret, (None,), vars(secret)


# multiprocessing, and so concurrent.futures and PyTorch's DataLoader, send their pickles only through pipes.
ForkingPickler.register(Secret, _reduce_for_child)
