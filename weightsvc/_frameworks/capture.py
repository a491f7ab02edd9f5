"""Turning what a user holds in memory into a Checkpoint, to save it or to use it as a source.

That is either a model, whose framework names its variables, or a nest of mappings and lists, in which the
name of an array or a model is its path of keys and positions. A model that is sharded over several processes
is saved by all of them, as together.py describes.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from weightsvc import _sources
from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.names import (
    CLASSES_SCOPE,
    NEST,
    RESERVED_SCOPE,
    check_name,
    check_unreserved,
    join,
    relative_to,
)
from weightsvc._checkpoint.attachments import path_fault, stored_name
from weightsvc._checkpoint.boxes import tiling_fault
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    files_of,
    hidden_variables,
    sources_of,
    standalone_entry,
    with_sources,
)
from weightsvc._checkpoint.dtypes import DTYPES, VARIANT
from weightsvc._checkpoint.memory import Values, checkpoint_from_entries, entries_for, pinned
from weightsvc._checkpoint.nests import ABSENT, Leaf, nest_entries, nest_of, replace_leaves
from weightsvc._checkpoint.reader import Entry, check_count
from weightsvc._formats.pytorch.reader import ORIGIN as PYTORCH
from weightsvc._frameworks.nests.objects import accessors_of, advice_on
from weightsvc._frameworks.nests.walking import (
    MODEL,
    Member,
    NestWalk,
    framework_of_model,
    is_subtree,
    name_clash,
)
from weightsvc._frameworks.plain_values import is_array
from weightsvc._frameworks.table import framework_of, kinds_of_model
from weightsvc._restore.framework import Extras, Framework, NoValuesError, ProcessGroup
from weightsvc._restore.model import LiveVariable, sources_behind


def open_source(source: _sources.Source) -> Checkpoint:
    """Open anything that the manual calls a source. A mapping is read exactly as `save` would store it."""
    if isinstance(source, Mapping) and not isinstance(source, Checkpoint):
        return capture(source)
    return _sources.open(source)


def capture(what: object, *, may_lack_shards: bool = False, may_view: bool = False) -> Checkpoint:
    """Return a model or a nest as a Checkpoint, under the names that `restore` looks for.

    With `may_lack_shards`, a variable's parts need not cover it, since other processes have the rest.
    With `may_view`, the Checkpoint may look at a model's own memory, so it must be read before that changes.
    """
    what = walked(what)
    if isinstance(what, Checkpoint):
        return what
    if isinstance(what, NestWalk):
        return _capture_nest(what, may_lack_shards, may_view)
    if framework := framework_of(what):
        return snapshot(framework, what, may_lack_shards=may_lack_shards, may_view=may_view)
    raise FormatError(
        f"Cannot save an object of type {type(what).__name__}: `save` takes {kinds_of_model()}, "
        "an optimizer, a nest of those and of arrays, or a Checkpoint, such as weightsvc.open(path)."
        + advice_on(what)
    )


def snapshot(
    framework: Framework, what: Any, *, may_lack_shards: bool = False, may_view: bool = False
) -> Checkpoint:
    """Return the present values of a model's variables, with all else that its framework saves."""
    model = framework.walk(what)
    saved = framework.as_saved(what, model)
    extras = framework.extras(what, saved)
    listed = dict(
        _read_variable(framework, each, extras, may_lack_shards, may_view) for each in saved.variables
    )
    hidden = {entry: values if may_view else pinned(values) for entry, values in extras.hidden.items()}
    checkpoint = checkpoint_from_entries(model.label, {**listed, **hidden}, extras.origin)
    bearers = [*map(framework.source_bearer, model.variables), *framework.layers_in(what, model)]
    return with_sources(checkpoint, sources_behind(bearers))


def _read_variable(
    framework: Framework, variable: LiveVariable, extras: Extras, may_lack_shards: bool, may_view: bool
) -> tuple[Entry, Values]:
    """Return the entry of a live variable, and an array for each of its shards."""
    name = check_unreserved(check_name(variable.name))
    shards = framework.local_shards(variable)
    parts = tuple(sorted(shards))
    if variable.dtype not in DTYPES:
        raise FormatError(f"Cannot save {name!r}: the dtype {variable.dtype} is not supported.")
    if not may_lack_shards and (fault := tiling_fault(variable.shape, parts)):
        raise MismatchError(
            f"Cannot save {name!r} from only some of its shards: {fault}. Call `save` with all of them, or "
            "on every process that holds some."
        )
    key, aliases = extras.keys.get(variable, name), extras.aliases.get(variable, ())
    entry = Entry(name, key, variable.dtype, variable.shape, parts, aliases)
    read = framework.view if may_view else framework.read
    try:
        values = [framework.remote(shard) or read(shard) for _, shard in sorted(shards.items())]
    except NoValuesError as error:
        raise MismatchError(f"Cannot save {name!r}: {error}.") from None
    return entry, values if may_view else pinned(values)


def walked(what: object) -> object:
    """Return the walk through a nest or through an object such as an optimizer, and all else as it is."""
    if isinstance(what, Checkpoint | NestWalk):
        return what
    framework = framework_of(what)
    if not is_subtree(what):
        if framework or not accessors_of(what):
            return what
    elif framework and (framework.names_contents(what) or framework_of_model(what)):
        return what
    if isinstance(what, Sized):
        check_count(len(what))
    walk = NestWalk(what)
    if not walk.members and (what or not isinstance(what, Mapping)):
        if walk.irregular:
            raise walk.irregular[0]
        raise FormatError(f"There are no arrays in the {type(what).__name__} given.")
    return walk


def _capture_nest(walk: NestWalk, may_lack_shards: bool, may_view: bool) -> Checkpoint:
    """Return a nest as a Checkpoint. Arrays, models and any framework's variables may be mixed."""
    check_count(len(walk.members))
    values: dict[Entry, Values] = {}
    nests_of_models: dict[str, Any] = {}
    bearers: list[object] = []
    sources: list[str] = []
    for name, member in walk.members.items():
        if member.framework:
            model = snapshot(
                member.framework, member.value, may_lack_shards=may_lack_shards, may_view=may_view
            )
            values |= _entries_under(name, model)
            nests_of_models[name] = _nest_under(name, model, walk.has_torch)
            sources += sources_of(model)
            continue
        framework = _framework_of_member(member)
        if framework is None:
            values |= entries_for({name: member.value})
            continue
        variables = framework.walk({name: member.value}).variables
        if len(variables) > 1:
            raise FormatError(f"Cannot save {name!r}: it is no array, but holds {len(variables)}.")
        for variable in variables:
            as_given = dataclasses.replace(variable, names=[name])
            names = Extras(keys={as_given: member.key}, aliases={as_given: member.aliases})
            values.update([_read_variable(framework, as_given, names, may_lack_shards, may_view)])
            if not framework.is_in_place:
                bearers.append(framework.source_bearer(variable))
    for name, count in Counter(entry.name for entry in values).items():
        if count > 1:
            raise name_clash(name)

    def with_models(node: Any) -> Any:
        return nests_of_models[node.name] if isinstance(node, Leaf) and node.kind == MODEL else node

    values |= _hidden_entries(walk, replace_leaves(walk.nest, with_models))
    checkpoint = checkpoint_from_entries("the values given", values, PYTORCH if walk.has_torch else None)
    return with_sources(checkpoint, [*sources_of(checkpoint), *sources, *sources_behind(bearers)])


def _hidden_entries(walk: NestWalk, nest: Any) -> dict[Entry, Values]:
    """Return what a nest stores beside its variables. An object that cannot be stored becomes a variant."""
    classes = {join(join(CLASSES_SCOPE, name), "class"): kind for name, kind in walk.classes.items()}
    values = entries_for(classes, hidden=True)
    for name, why in walk.foreign.items():
        values[Entry(name, name, VARIANT, (), (), hidden=True, why_unreadable=why)] = ()
    if not _is_told_by_names(nest):
        values |= nest_entries(nest)
    return values


def _is_told_by_names(nest: Any) -> bool:
    """Tell whether a nest has only arrays in dicts with keys of text, so that their names say it all."""
    if isinstance(nest, Leaf):
        return nest.kind == "array"
    return type(nest) is dict and all(
        isinstance(key, str) and value != {} and _is_told_by_names(value) for key, value in nest.items()
    )


def _entries_under(scope: str, model: Checkpoint) -> dict[Entry, Values]:
    """Return the variables of a model for a nest that has the model at `scope`.

    The hidden ones move under that scope too, so that the scope is what the model alone would be.
    """
    values: dict[Entry, Values] = {}
    for variable in (*model.values(), *hidden_variables(model)):
        entry = standalone_entry(variable)
        if entry.name == NEST:
            continue
        aliases = [each if relative_to(each, RESERVED_SCOPE) else join(scope, each) for each in entry.aliases]
        name, key = check_name(join(scope, entry.name)), join(scope, entry.key)
        if not entry.hidden:
            check_unreserved(name)
        values[dataclasses.replace(entry, name=name, key=key, aliases=tuple(aliases))] = variable
    for path, file in files_of(model).items():
        if not path_fault(join(scope, path)):
            values |= entries_for({stored_name(join(scope, path)): file}, hidden=True)
    return values


def _nest_under(scope: str, model: Checkpoint, has_torch: bool) -> Any:
    """Return what stands for a model in a nest that has it at `scope`."""
    nest = nest_of(model)
    if nest is ABSENT:
        nest = {each.key: Leaf(each.name, "tensor" if has_torch else "array") for each in model.values()}

    def moved(node: Any) -> Any:
        return dataclasses.replace(node, name=join(scope, node.name)) if isinstance(node, Leaf) else node

    return replace_leaves(nest, moved)


def _framework_of_member(member: Member) -> Framework | None:
    if member.framework or not is_array(member.value) or isinstance(member.value, np.ndarray | Variable):
        return member.framework
    return framework_of(member.value)


def live_variables_in(contents: object) -> Iterator[Any]:
    """Yield the first shard of each variable that training changes in place, in what `walked` gave."""
    if isinstance(contents, NestWalk):
        holders = [
            (_framework_of_member(member), member.value if member.framework else {name: member.value})
            for name, member in contents.members.items()
        ]
    else:
        holders = [(framework_of(contents), contents)]
    for framework, holder in holders:
        if framework and framework.is_in_place:
            yield from (variable.first_shard for variable in framework.walk(holder).variables)


def process_group_of(what: object, contents: object) -> ProcessGroup | None:
    """Return the processes that each hold some shards of `what`, or None if this one has all.

    `contents` is what `walked` gave for it.
    """
    if isinstance(what, Checkpoint):
        return None
    framework = framework_of(what)
    # The arrays of a pytree may lie on different processes, so it is asked as a whole.
    if framework and not (isinstance(contents, NestWalk) and framework.is_in_place):
        return framework.process_group(what)
    for member in contents.members.values() if isinstance(contents, NestWalk) else ():
        framework = _framework_of_member(member)
        if framework and (group := framework.process_group(member.value)):
            return group
    return None
