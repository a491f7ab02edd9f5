"""Recipe: a list of rules that rename, cut, join and reorder variables, and its file format."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from weightsvc import _sources
from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.derived import DerivedReader
from weightsvc._checkpoint.expressions import Expression
from weightsvc._checkpoint.reader import check_count
from weightsvc._formats.headers import parse_object, read_header
from weightsvc._frameworks.capture import open_source
from weightsvc._io.files import File
from weightsvc._io.local import Output, expand_user, folder_and_name
from weightsvc._recipes.reversing import reverse
from weightsvc._recipes.rules import Rule
from weightsvc._recipes.writing import as_rules

_FORMAT = 1


class Recipe:
    """Rules that turn a source into a lazy Checkpoint with other names and layouts. It prints as JSON.

    Args:
        rules: Each has `to`, `from` and perhaps `steps`. If several give one name, the first wins.
        ignore: Variables of the source that a strict `restore` is to overlook. Without this, it objects if
            the rules take some of a layer's variables and leave out others.
        dotted_keys: Whether the keys of the result, and so of its safetensors export, have dots for slashes.
    """

    def __init__(
        self, rules: Sequence[Mapping[str, Any]], *, ignore: Sequence[str] = (), dotted_keys: bool = False
    ) -> None:
        try:
            # The round trip through JSON both checks and copies the arguments.
            rules, ignore = json.loads(json.dumps([rules, ignore], allow_nan=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise FormatError(f"A recipe holds only what JSON can: {error}.") from None
        if not (rules and isinstance(rules, list)):
            raise FormatError("A recipe is a list of one or more rules. For a file, use Recipe.load(path).")
        if not (isinstance(ignore, list) and all(isinstance(name, str) for name in ignore)):
            raise FormatError("A recipe's `ignore` is a list of names.")
        if not isinstance(dotted_keys, bool):
            raise FormatError("A recipe's `dotted_keys` is true or false.")
        self._rules_as_json = rules
        self._rules = [Rule(number, fields) for number, fields in enumerate(rules, 1)]
        self._ignore = ignore
        self._dotted_keys = dotted_keys

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Read a recipe from a JSON file, such as `save` writes."""
        folder, name = folder_and_name(expand_user(path))
        file = folder.open(name)
        if not isinstance(file, File):
            raise NotFoundError(f"No file {os.fspath(path)!r:.200} to load a recipe from.")
        try:
            fields = parse_object(read_header(file, 0, file.size, str(file)), "It", "Correct the file.")
            file_format = fields.pop("format", None)
            if file_format != _FORMAT:
                advice = "Upgrade weightsvc." if isinstance(file_format, int) else 'Add "format": 1.'
                raise FormatError(f"Its format is {file_format!r:.40}, and not {_FORMAT}. {advice}")
            if unknown := fields.keys() - {"rules", "ignore", "dotted_keys"}:
                raise FormatError(f"Its field {min(unknown)!r:.80} is not known.")
            return cls(fields.pop("rules", []), **fields)
        except (CorruptionError, FormatError) as error:
            raise FormatError(f"Cannot load the recipe {file}. {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe as JSON, with a line for each rule."""
        output = Output(expand_user(path))
        with output.files(output.name) as [file]:
            file.write(f"{self}\n".encode(errors="backslashreplace"))

    def apply(self, source: _sources.Source) -> Checkpoint:
        """Return the source as the rules make it. Shapes are checked now, and values read when needed."""
        checkpoint = open_source(source)
        return self._derive(checkpoint, self._compile(checkpoint))

    def reversed(self, source: _sources.Source) -> "Recipe":
        """Return the recipe that turns `apply(source)` back into the variables that it took from `source`.

        A sum of several variables cannot be divided again, so the first gets the sum, and the others zeros.

        Raises:
            MismatchError: A variable cannot be rebuilt from what the rules keep of it.
        """
        with open_source(source) as checkpoint:
            expressions = self._compile(checkpoint)
            result = self._derive(checkpoint, expressions)
            undone = reverse(expressions, result)
            in_order = {each.name: undone[each] for each in checkpoint.values() if each in undone}
            rules = as_rules(in_order, result)
        return Recipe(rules, dotted_keys=_have_dotted_keys(undone))

    def __str__(self) -> str:
        options = {"format": _FORMAT, "ignore": self._ignore, "dotted_keys": self._dotted_keys}
        head = json.dumps({key: value for key, value in options.items() if value}, ensure_ascii=False)
        rules = ",\n".join(f"  {json.dumps(rule, ensure_ascii=False)}" for rule in self._rules_as_json)
        # The rules go before the closing brace, with a line for each.
        return f'{head[:-1]}, "rules": [\n{rules}\n]}}'

    def __repr__(self) -> str:
        return f"<weightsvc.Recipe: {len(self._rules)} rules>"

    def _compile(self, source: Checkpoint) -> dict[str, Expression]:
        """Return the expression for each name that the rules give."""
        expressions: dict[str, Expression] = {}
        for rule in self._rules:
            expressions |= rule.compile(source, skip=expressions)
            check_count(len(expressions))
        return expressions

    def _derive(self, source: Checkpoint, expressions: Mapping[str, Expression]) -> Checkpoint:
        reader = DerivedReader(source, expressions, has_dotted_keys=self._dotted_keys, ignored=self._ignore)
        return Checkpoint(reader)


def _have_dotted_keys(variables: Collection[Variable]) -> bool:
    """Return whether their file has dots where their names have slashes, as PyTorch's files do."""
    has_scopes = any("/" in variable.name for variable in variables)
    return has_scopes and all(variable.key == variable.name.replace("/", ".") for variable in variables)
