"""A source as a state_dict: its names without what wrappers added, its plain values and its `_metadata`."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import Any

from weightsvc._base.names import FLATTENED, join, relative_to
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    aliases_of,
    full_name_of,
    origin_of,
    scope_of,
    whole_of,
)
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.nests import ABSENT, Leaf, nest_of
from weightsvc._formats.pytorch.reader import ORIGIN
from weightsvc._frameworks.torch import private as torch_private


class StoredState:
    """What a checkpoint holds, by the names that a module without wrappers would ask for.

    Args:
        asked_scopes: The scopes in which the model looks. One that is called "module" is no wrapper's.
    """

    def __init__(self, checkpoint: Checkpoint, asked_scopes: Collection[str]) -> None:
        self.checkpoint = checkpoint
        self._asked_scopes = asked_scopes

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """The variables by their names and aliases, without any name that would stand for several."""
        found: dict[str, set[Variable]] = defaultdict(set)
        for name, variable in self.checkpoint.items():
            aliases = [
                relative_to(with_slashes(each), scope_of(self.checkpoint)) for each in aliases_of(variable)
            ]
            for each in filter(None, [name, *aliases]):
                found[self._unwrapped(each)].add(variable)
        return {name: variables.pop() for name, variables in found.items() if len(variables) == 1}

    @cached_property
    def parts(self) -> dict[str, Any]:
        """Each part of the nest that a path of keys leads to. Extra state counts as one part."""
        parts = {"": self._nest}
        waiting = [("", self._nest)]
        while waiting:
            scope, part = waiting.pop()
            if isinstance(part, list | tuple) and any(isinstance(item, dict) for item in part):
                part = dict(enumerate(part))
            if isinstance(part, dict) and not scope.endswith(torch_private.EXTRA_STATE):
                within = [(join(scope, str(key)), value) for key, value in part.items()]
                parts.update(within)
                waiting += within
        return {self._unwrapped(name): part for name, part in parts.items()}

    def value_at(self, name: str) -> Any:
        """Return the nest that is stored under a name, or ABSENT."""
        name = with_slashes(name)
        if name in self.parts:
            return self.parts[name]
        return Leaf(full_name_of(self.variables[name])) if name in self.variables else ABSENT

    @property
    def may_have_lost_metadata(self) -> bool:
        """Whether it is a version from a writer or from a release that stored no `_metadata`."""
        whole = whole_of(self.checkpoint)
        if FLATTENED in whole:
            return True
        return bool(whole.digest) and origin_of(whole) in (ORIGIN, None) and self._nest is ABSENT

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What `_metadata` says of each module, such as its version, by the module's scope."""
        found = {}
        for scope, part in self.parts.items():
            by_module = torch_private.metadata_of(part)
            # A wrapper comes before its module, which so takes its place.
            for key, facts in by_module.items() if isinstance(by_module, dict) else ():
                if isinstance(facts, dict):
                    found[self._unwrapped(join(scope, str(key)))] = facts
        return found

    @cached_property
    def _nest(self) -> Any:
        return nest_of(self.checkpoint)

    @cached_property
    def _children(self) -> dict[str, set[str]]:
        children = defaultdict(set)
        for name in map(with_slashes, self.checkpoint):
            while name:
                name, _, step = name.rpartition("/")
                children[name].add(step)
        return children

    def _unwrapped(self, name: str) -> str:
        stored = kept = ""
        for step in with_slashes(name).split("/"):
            # DataParallel holds nothing beside its module.
            is_parallel = (
                step == "module"
                and self._children.get(stored) == {step}
                and join(kept, step) not in self._asked_scopes
            )
            if not (is_parallel or step in torch_private.WRAPPED_AS):
                kept = join(kept, step)
            stored = join(stored, step)
        return kept
