"""Recipe: rules that rename, cut, join and reorder variables."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from weightsvc import _sources
from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.derived import DerivedReader
from weightsvc._checkpoint.expressions import Expression
from weightsvc._checkpoint.reader import check_count
from weightsvc._formats.json_text import parse_object, read_header
from weightsvc._io.files import File
from weightsvc._io.local import Output, expand_user, folder_and_name
from weightsvc._recipes.folding import as_rules
from weightsvc._recipes.reversing import reverse
from weightsvc._recipes.rules import Rule

_FORMAT = 1


class Recipe:
    """Turns a source into a lazy Checkpoint with other names and layouts. It is plain JSON, and prints so.

    Args:
        rules: Each has `to`, `from` and perhaps `steps`. The first that gives a name wins.
        ignore: Names in the source that strict mode is to overlook, though they are left out of a layer.
        dotted_keys: Whether the keys of the result, and so of its safetensors export, have dots for slashes.
    """

    def __init__(
        self, rules: Sequence[Mapping[str, Any]], *, ignore: Sequence[str] = (), dotted_keys: bool = False
    ) -> None:
        try:
            plain, self._ignore = json.loads(json.dumps([rules, ignore], allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise FormatError(f"A recipe holds only what JSON can: {error}.") from None
        if not (plain and isinstance(plain, list)):
            raise FormatError("A recipe is a list of one or more rules. For a file, use Recipe.load(path).")
        if not (isinstance(self._ignore, list) and all(isinstance(name, str) for name in self._ignore)):
            raise FormatError("A recipe's `ignore` is a list of names.")
        if not isinstance(dotted_keys, bool):
            raise FormatError("A recipe's `dotted_keys` is true or false.")
        self._plain, self._dotted_keys = plain, dotted_keys
        self._rules = [Rule(number, fields) for number, fields in enumerate(plain, 1)]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        folder, name = folder_and_name(expand_user(path))
        if not isinstance(file := folder.open(name), File):
            raise NotFoundError(f"No file {os.fspath(path)!r:.200} to load a recipe from.")
        try:
            fields = parse_object(read_header(file, 0, file.size, str(file)), "It")
            if (found := fields.pop("format", None)) != _FORMAT:
                advice = "Upgrade weightsvc." if isinstance(found, int) else 'Add "format": 1.'
                raise FormatError(f"Its format is {found!r:.40}, and not {_FORMAT}. {advice}")
            if unknown := fields.keys() - {"rules", "ignore", "dotted_keys"}:
                raise FormatError(f"Its field {min(unknown)!r:.80} is not known.")
            return cls(fields.pop("rules", []), **fields)
        except (CorruptionError, FormatError) as error:
            said = str(error).removesuffix(" Copy the file again.")
            raise FormatError(f"Cannot load the recipe {file}. {said}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, with a line for each rule."""
        output = Output(expand_user(path))
        with output.files(output.name) as [file]:
            file.write(f"{self}\n".encode(errors="backslashreplace"))

    def apply(self, source: _sources.Source) -> Checkpoint:
        """Return the source as the rules make it. Shapes are checked now, and values read when needed."""
        checkpoint = _sources.open(source)
        return Checkpoint(self._reader(checkpoint, self._expressions(checkpoint)))

    def reversed(self, source: _sources.Source) -> "Recipe":
        """Return the recipe that turns `apply(source)` back into what this one takes of `source`.

        A sum comes back as the sum and zeros.

        Raises:
            MismatchError: A variable cannot be rebuilt from what the rules keep of it.
        """
        with _sources.open(source) as checkpoint:
            expressions = self._expressions(checkpoint)
            results = Checkpoint(self._reader(checkpoint, expressions))
            undone = reverse(expressions, results)
            rules = as_rules(
                {variable.name: undone[variable] for variable in checkpoint.values() if variable in undone},
                results,
            )
        is_dotted = all(v.key == v.name.replace("/", ".") for v in undone) and any(
            "/" in v.name for v in undone
        )
        return Recipe(rules, dotted_keys=is_dotted)

    def __str__(self) -> str:
        options = {"format": _FORMAT, "ignore": self._ignore, "dotted_keys": self._dotted_keys}
        head = json.dumps({key: value for key, value in options.items() if value}, ensure_ascii=False)
        rules = ",\n".join(f"  {json.dumps(rule, ensure_ascii=False)}" for rule in self._plain)
        return f'{head[:-1]}, "rules": [\n{rules}\n]}}'

    def __repr__(self) -> str:
        return f"<weightsvc.Recipe: {len(self._rules)} rules>"

    def _expressions(self, source: Checkpoint) -> dict[str, Expression]:
        expressions: dict[str, Expression] = {}
        for rule in self._rules:
            expressions |= rule.expressions(source, expressions)
            check_count(len(expressions))
        return expressions

    def _reader(self, source: Checkpoint, expressions: Mapping[str, Expression]) -> DerivedReader:
        return DerivedReader(source, expressions, has_dotted_keys=self._dotted_keys, ignored=self._ignore)
