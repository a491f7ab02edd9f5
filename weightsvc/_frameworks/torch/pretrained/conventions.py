"""Finding a model's variables in a source as `from_pretrained` does."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, dtype_of, files_of, origin_of, scope_of, whole_of
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._formats.model_folders import CONFIG
from weightsvc._formats.pytorch.reader import ORIGIN
from weightsvc._frameworks.torch.conventions import TorchConventions
from weightsvc._frameworks.torch.pretrained.converting import Converter, Result
from weightsvc._frameworks.torch.pretrained.library import Library, stand_in
from weightsvc._restore.layouts import Converted, LayoutRule
from weightsvc._restore.matching import Answer, Excused, Found, Match, Matcher, Search, Wanted, is_named
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.resize import ResizeRule
from weightsvc._restore.scopes import ScopeRule


class _Place(NamedTuple):
    """Says that one scope of a library's model lies under a scope of a source."""

    checkpoint: Checkpoint
    in_model: str
    in_source: str

    def file_beside(self, path: str) -> bytes:
        """Return a file of the stored model, or no bytes. A nest has them under its member's scope."""
        scope = join(scope_of(self.checkpoint), self.in_source)
        files = whole_of(self.checkpoint).files
        return files.get(join(scope, path)) or files.get(path, b"")


class PretrainedConventions(TorchConventions):
    """The conventions of a module that belongs to a library, or that holds some which do.

    Args:
        libraries: The library of each of those modules, by the module's scope.
    """

    def __init__(
        self, root: Any, model: LiveModel, layouts: LayoutRule, libraries: Mapping[str, Library]
    ) -> None:
        super().__init__(root, model, layouts)
        self._libraries = libraries
        if "" in libraries:
            self.takes_whole_source = libraries[""].takes_whole_source
        # The matchers note here which of the model's variables a source may lack, and why some are in doubt.
        self._may_lack: set[str] = set()
        self._doubts: dict[str, str] = {}

    def matchers(self) -> Sequence[Matcher]:
        by_library = [functools.partial(self._by_library, scope) for scope in self._libraries]
        return [*by_library, *super().matchers()]

    def doubts(
        self, matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule
    ) -> Mapping[LiveVariable, str]:
        doubtful = [match for match in matches if match.wanted.name in self._doubts]
        return {
            each.target: self._doubts[each.wanted.name]
            for each in doubtful
            if not is_named(each, scope, resize)
        }

    def excused(self, missing: Sequence[LiveVariable], matched: Sequence[Match]) -> Excused:
        spared = [variable for variable in missing if variable.name in self._may_lack]
        others = super().excused([each for each in missing if each.name not in self._may_lack], matched)
        return others._replace(variables=[*spared, *others.variables])

    def revised(self, plan: Plan) -> Plan:
        unused = () if plan.scope.is_given else plan.unused
        spare = {each.name.replace("/", "."): each for each in unused}
        spare |= {each.name.replace("/", "."): each for each, _ in plan.left_over}
        obsolete = {key for library in self._libraries.values() for key in library.obsolete(spare)}
        if not obsolete:
            return super().revised(plan)
        plan = self._planned_for(plan, [spare[key] for key in obsolete])
        return TorchConventions.revised(cast(TorchConventions, plan.conventions), plan)

    def _by_library(self, scope: str, search: Search) -> Answer:
        """Match the names of the module at a scope as its library would."""
        wanted = {key: each for each in search.wanted if (key := relative_to(each.name, scope))}
        if self._is_state_dict(scope, list(wanted.values()), search):
            return Answer({})
        by_place: dict[_Place, dict[str, Wanted]] = defaultdict(dict)
        for name, each in wanted.items():
            by_place[_place_of(name, each)][name.replace("/", ".")] = each
        found: dict[str, Found] = {}
        for place, at_place in by_place.items():
            found |= self._find_at(place, at_place, self._libraries[scope], search.scope)
        return Answer(found)

    def _is_state_dict(self, scope: str, wanted: Sequence[Wanted], search: Search) -> bool:
        """Tell whether the source has the module's tensors as the module does, and so needs no library."""
        present = {each.variable for each in wanted if search.find(each.address)}
        if any(each.variable not in present for each in wanted):
            return False
        sources = {whole_of(each.address.checkpoint) for each in wanted}
        if scope or all(origin_of(each) == ORIGIN and not _has_config(each) for each in sources):
            return True
        return not self._libraries[scope].converts_under_own_keys()

    def _find_at(
        self, place: _Place, wanted: Mapping[str, Wanted], library: Library, scope: ScopeRule
    ) -> dict[str, Found]:
        """Return what a library finds at one place, by the model's names. `wanted` has the library's keys."""
        stored = {}
        for name, variable in self._state_in(place.checkpoint, scope).variables.items():
            rest = relative_to(name, place.in_source)
            if rest and isinstance(getattr(torch, dtype_of(variable), None), torch.dtype):
                stored[join(place.in_model, rest).replace("/", ".")] = variable
        translation = library.translate(
            {key: stand_in(each.shape, dtype_of(each)) for key, each in stored.items()}
        )

        converter_for = functools.cache(functools.partial(Converter, stored=stored))
        found: dict[str, Found] = {}
        for key, each in wanted.items():
            source = translation.get(key)
            if isinstance(source, str):
                found[each.name] = stored[source]
            elif source is not None and not self.layouts.pattern_for(each.name):
                found[each.name] = Converted(Result(converter_for(source.conversion), source.key))

        self._may_lack.update(wanted[key].name for key in library.may_lack(translation) if key in wanted)
        if doubt := library.doubt(translation, place.file_beside):
            self._doubts |= dict.fromkeys(found, doubt)
        return found


def _place_of(name: str, wanted: Wanted) -> _Place:
    """Return the widest scopes that `scope` pairs in leading a name of a library's model to its address."""
    checkpoint, stored_name = wanted.address
    in_model, in_source = name.split("/"), with_slashes(stored_name).split("/")
    while in_model and in_source and in_model[-1] == in_source[-1]:
        del in_model[-1], in_source[-1]
    return _Place(checkpoint, "/".join(in_model), "/".join(in_source))


def _has_config(checkpoint: Checkpoint) -> bool:
    return any(path.rpartition("/")[2] == CONFIG for path in files_of(checkpoint))
