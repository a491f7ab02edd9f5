"""Restoring a whole nest, all or nothing: plan every part, read every part, and only then assign."""

import contextlib
import dataclasses
import fnmatch
import glob
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weightsvc._base.errors import MismatchError, NotFoundError
from weightsvc._base.libraries import is_instance
from weightsvc._base.names import join, relative_to
from weightsvc._base.terminal import format_table
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, full_name_of, label_of, scope_of
from weightsvc._checkpoint.partial import without
from weightsvc._frameworks.nests.leaves import LooseLeaves
from weightsvc._frameworks.nests.objects import (
    accessors_of,
    copy_of_state,
    distributed_images,
    is_optimizer,
    parameters_of,
)
from weightsvc._frameworks.nests.planning import Filled, Model, NestPlan
from weightsvc._frameworks.nests.walking import framework_of_model, is_subtree
from weightsvc._frameworks.plain_values import check_depth
from weightsvc._restore.framework import ProcessGroup
from weightsvc._restore.model import LiveModel, LiveVariable, require_match
from weightsvc._restore.options import DEFAULTS, RestoreOptions
from weightsvc._restore.ranks import fail_together
from weightsvc._restore.report import Report
from weightsvc._restore.restore import Prepared, prepare
from weightsvc._restore.scopes import Scope, ScopeRule


def restoring_group_in(nest: Any, depth: int = 0) -> ProcessGroup | None:
    """Return the processes that restore one of a nest's models together, and so the whole nest."""
    check_depth(depth)
    if framework := framework_of_model(nest):
        return framework.restoring_group(nest)
    if not is_subtree(nest):
        return None
    for member in nest.values() if isinstance(nest, Mapping) else nest:
        if group := restoring_group_in(member, depth + 1):
            return group
    return None


def restore_nest(
    tree: Any,
    source: Checkpoint,
    scope: Scope,
    options: RestoreOptions = DEFAULTS,
    group: ProcessGroup | None = None,
) -> tuple[Any, Report]:
    """Return the new tree and the report. `weightsvc.restore_tree` explains the arguments."""

    def make_plans() -> tuple[NestPlan, dict[str, Prepared], Report]:
        plan = NestPlan(tree, source, scope)
        label = f"the {type(tree).__name__} given"
        # The frameworks check the keys of `scope` that lie within their models.
        inner_keys = [
            key for key in plan.scope_keys if any(relative_to(key, each.name) for each in plan.models)
        ]
        loose = LiveModel(label, list(plan.loose.values()), stateful=[*plan.other_names, *inner_keys])
        ScopeRule(scope, source, loose)
        if options.strict and (plan.missing or plan.mismatched):
            raise MismatchError(_describe_faults(plan, label))

        names = _names_by_part(plan, loose, layouts=options.layouts, resize=options.resize)

        def prepare_part(part: Model, checkpoint: Checkpoint, part_scope: Scope) -> Prepared:
            of_part = options._replace(
                layouts=_globs_within(options.layouts, part.name, names),
                resize=_globs_within(options.resize, part.name, names),
                optimizer=options.optimizer if part.name or not plan.models else None,
            )
            return prepare(part.framework, part.what, checkpoint, part_scope, of_part, is_part=True)

        parts = {each.name: prepare_part(each, *_place_of(each, plan, source, scope)) for each in plan.models}
        if loose.variables:
            # What the other parts take is not left over beside a loose leaf.
            taken = set(_taken(plan, parts)).intersection(source.values())
            parts[""] = prepare_part(Model("", LooseLeaves(), loose), without(source, taken), scope)
        report = _report(plan, parts)
        if not report.restored and not plan.filled:
            raise MismatchError(_describe_faults(plan, label))
        return plan, parts, report

    plan, parts, report = fail_together(group, "restore", make_plans)
    for part in parts.values():
        for message in part.warnings:
            warnings.warn(message, stacklevel=3)
    if not options.dry_run:
        _execute(plan, [part for part in parts.values() if part.plan.takes_any], options.since, group)
    return plan.build(), report


def _place_of(model: Model, plan: NestPlan, source: Checkpoint, scope: Scope) -> tuple[Checkpoint, Scope]:
    """Return the source and the scope with which `restore` would be called for one model of the nest."""
    if callable(scope):
        return source, lambda name: scope(join(model.name, name))
    address = plan.rule.locate(model.name)
    inner: dict[str, str | Checkpoint | None] = {}
    for key, place in scope.items() if isinstance(scope, Mapping) else ():
        if rest := relative_to(key.strip("/"), model.name):
            inner[rest] = place
    if address is None:
        return source, {"": None, **inner}
    try:
        view = address.checkpoint.scope(address.name)
    except NotFoundError:
        return address.checkpoint, {"": address.name, **inner}
    if inner:
        return source, {"": view, **inner}
    # Unless the user gave a scope, the model is meant to take all that was saved for it.
    return view, None if scope is None else ""


def _names_by_part(plan: NestPlan, loose: LiveModel, **arguments: object) -> dict[str, list[str]]:
    """Return the names within each model, and under "" the loose ones, if an argument has globs."""
    globs = {argument: given for argument, given in arguments.items() if isinstance(given, Mapping)}
    if not globs:
        return {}
    models = {"": loose} | {each.name: each.framework.walk(each.what) for each in plan.models}
    names = {
        scope: [name for variable in model.variables for name in variable.names]
        for scope, model in models.items()
    }
    everything = [LiveVariable([join(scope, name)], (), "", {}) for scope in names for name in names[scope]]
    for argument, given in globs.items():
        for pattern in given:
            require_match(pattern, argument, LiveModel(loose.label, everything))
    return names


def _globs_within(argument: Any, scope: str, names: Mapping[str, list[str]]) -> Any:
    """Return an argument whose keys are globs of the nest's names, as one for the part at `scope`."""
    if not isinstance(argument, Mapping):
        return argument
    within: dict[str, Any] = {}
    for pattern, value in argument.items():
        for name in names[scope]:
            if fnmatch.fnmatchcase(join(scope, name), pattern):
                within.setdefault(glob.escape(name), value)
    return within or None


def _taken(plan: NestPlan, parts: Mapping[str, Prepared]) -> list[Variable]:
    """Return the stored variables that the objects, the plain values and these parts take."""
    taken = [variable for filled in plan.filled for variable in filled.part.variables.values()]
    for part in parts.values():
        unused = set(part.plan.unused)
        for source in part.plan.scope.sources:
            taken += [variable for variable in source.values() if variable not in unused]
    return taken


def _execute(
    plan: NestPlan, parts: Sequence[Prepared], since: Checkpoint | None, group: ProcessGroup | None
) -> None:
    """Read everything, and then assign it. If an object or a model refuses, put the others back."""

    def read() -> list[tuple[Prepared, Callable[[], Any]]]:
        for each in plan.filled:
            each.value = each.part.read(dict(distributed_images(each.holder, each.live, each.part.nest)))
        return [(part, part.read(since)) for part in parts]

    assignments = fail_together(group, "restore", read)
    ways_back = {id(part): part.framework.way_back(part.what, part.plan.model) for part in parts}
    # Loose leaves change nothing of the user's. They come first, and then the models whose own code may fail.
    assignments.sort(key=lambda pair: (pair[0].framework.is_in_place, not ways_back[id(pair[0])]))
    objects = [each for each in plan.filled if each.holder is not None]
    waiting = [each for each in objects if _waits_for_parameters(each.holder)]

    with contextlib.ExitStack() as undoing:
        for each in objects:
            undoing.push(_undo_for(each.holder))
            _load(each)
        for part, assign in assignments:
            # A model that fails puts itself back, so the last step needs no way back.
            way_back = ways_back[id(part)]
            if way_back and (waiting or part is not assignments[-1][0]):
                undoing.enter_context(way_back())
            assign()
        plan.update_trained_tensors()
        for each in waiting:
            _load(each)


def _waits_for_parameters(what: Any) -> bool:
    """Tell whether it is an optimizer that would move its state to parameters that have no memory yet."""
    return is_optimizer(what) and any(
        is_instance(each, "torch.nn", "UninitializedParameter") or each.is_meta
        for each in parameters_of(what)
    )


def _undo_for(what: Any) -> Callable[..., None]:
    """Return an exit function that gives an object its present state back if there was an error."""
    accessors = accessors_of(what)
    assert accessors is not None
    before = copy_of_state(what, accessors.get())

    def undo(error_type: object, error: object, traceback: object) -> None:
        if error_type is not None:
            accessors.set(before)

    return undo


def _load(filled: Filled) -> None:
    what, state = filled.holder, filled.value
    accessors = accessors_of(what)
    assert accessors is not None
    try:
        accessors.set(state)
    except Exception as error:
        raise MismatchError(
            f"The {type(what).__name__} refused the state at {filled.address.name!r} in "
            f"{label_of(filled.address.checkpoint)}: {error!r}. Nothing was changed."
        ) from error


def _report(plan: NestPlan, parts: Mapping[str, Prepared]) -> Report:
    """Return one report for the whole nest, with the names that the nest and the sources have."""
    taken = set(_taken(plan, parts))
    sources = plan.rule.sources
    names = {variable: name for source in sources for name, variable in source.items()}
    unused = [name for variable, name in names.items() if variable not in taken]
    report = Report({}, list(plan.missing), dict(plan.mismatched), list(plan.skipped), unused, {})
    notes: list[str] = []
    for scope, part in parts.items():
        for match in part.plan.matched:
            report.restored[join(scope, match.target.name)] = names.get(match.stored, match.stored.name)
        report.missing.extend(join(scope, name) for name in part.report.missing)
        report.skipped.extend(join(scope, name) for name in part.report.skipped)
        for field in ("mismatched", "reordered", "resized"):
            details = getattr(part.report, field)
            getattr(report, field).update({join(scope, name): details[name] for name in details})
        notes += part.report._notes
    for filled in plan.filled:
        stored_scope = join(scope_of(filled.address.checkpoint), filled.address.name)
        for variable in filled.part.variables.values():
            name = join(filled.name, relative_to(full_name_of(variable), stored_scope) or "")
            report.restored[name] = names.get(variable, variable.name)
        if not filled.part.variables:
            report.restored[filled.name] = filled.address.name
    return dataclasses.replace(report, _notes=tuple(notes))


def _describe_faults(plan: NestPlan, label: str) -> str:
    heading = f"Cannot restore {label} from {' and '.join(map(label_of, plan.rule.sources))}"
    rows = [("missing", name or "(top level)", detail) for name, detail in plan.missing.items()]
    rows += [("mismatched", name or "(top level)", detail) for name, detail in plan.mismatched.items()]
    where = "`scope` says where it lies in the source; `weightsvc ls` lists a source."
    if not rows:
        return f"{heading}: no variable matches. Nothing was changed. {where}"
    return (
        f"{heading}.\n{format_table(rows, '  ')}\nNothing was changed. Build an object as it was built for "
        f"saving. To leave out a part of a nest, map it to None in `scope`, or pass strict=False. {where}"
    )
