"""The `layouts` argument of `restore`, which says how the source orders a variable's axes."""

import fnmatch
from collections.abc import Mapping
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.expressions import Expression, Rearrange
from weightsvc._restore.model import LiveModel, require_match

Layouts = str | Mapping[str, str | tuple[str, Mapping[str, int]]] | None

# In place of a pattern, this asks for PyTorch's names and axis orders. The model's framework knows them.
TORCH = "torch"


class Converted(NamedTuple):
    """How the value of a live variable is made of stored variables."""

    expression: Expression
    # What the report calls the change of layout, if there is one.
    layout: str | None = None
    # Why the result cannot be trusted even if its shape fits. It completes "The stored variable has ...".
    doubt: str | None = None


class Pattern(NamedTuple):
    """An einops pattern, with the sizes of the axes that a shape does not determine."""

    text: str
    sizes: Mapping[str, int]

    def __str__(self) -> str:
        return self.text + "".join(f", {axis}={size}" for axis, size in self.sizes.items())

    def applied_to(self, stored: Expression) -> Converted:
        """Return the rearranged value, or raise a MismatchError if the pattern does not fit its shape."""
        return Converted(Rearrange(stored, self.text, tuple(self.sizes.items())), str(self))


class LayoutRule:
    """A `layouts` argument that has been checked against the model."""

    def __init__(self, layouts: Layouts, model: LiveModel) -> None:
        rules: Mapping[str, Any]
        if layouts is None:
            rules = {}
        elif isinstance(layouts, Mapping):
            rules = layouts
        elif layouts == TORCH:
            rules = {"*": TORCH}
        else:
            raise FormatError(
                f"`layouts` must be 'torch' or map globs to einops patterns, not {layouts!r:.80}."
            )
        for glob in rules:
            require_match(glob, "layouts", model)
        self._globs_from_torch = [glob for glob, rule in rules.items() if rule == TORCH]
        self._patterns = {glob: _read_pattern(rule) for glob, rule in rules.items() if rule != TORCH}

    @property
    def has_any_from_torch(self) -> bool:
        return bool(self._globs_from_torch)

    def is_from_torch(self, name: str) -> bool:
        """Tell whether the source has this variable of the model as PyTorch would."""
        return any(fnmatch.fnmatchcase(name, glob) for glob in self._globs_from_torch)

    def pattern_for(self, name: str) -> Pattern | None:
        """Return the first pattern whose glob matches. It wins over PyTorch's order of axes."""
        for glob, pattern in self._patterns.items():
            if fnmatch.fnmatchcase(name, glob):
                return pattern
        return None


def _read_pattern(rule: Any) -> Pattern:
    match rule:
        case str() if "->" in rule:
            return Pattern(rule, {})
        case [str() as text, Mapping() as sizes]:
            return Pattern(text, sizes)
    raise FormatError(
        f"{rule!r:.80} in `layouts` is no einops pattern such as 'o i -> i o', "
        "and no pair of a pattern and axis sizes such as ('o (c n) -> (n c) o', {'c': 8})."
    )
