"""How a Keras model's variables are found in a source and converted, and when a match deserves a warning."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightsvc._base.names import KERAS_LAYOUT, abridge, join, scopes_of
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, label_of, whole_of
from weightsvc._checkpoint.expressions import Stored
from weightsvc._frameworks.keras import from_torch, old_layouts
from weightsvc._frameworks.keras.backends import is_on_tensorflow
from weightsvc._frameworks.keras.kinds import class_word, is_convolution, is_keras_model
from weightsvc._frameworks.keras.lookups import doubts_about_lookups
from weightsvc._frameworks.keras.matchers.by_spelling import by_keras_spelling
from weightsvc._frameworks.keras.matchers.by_state_path import by_state_path, by_weight_number
from weightsvc._restore.layouts import Converted, LayoutRule
from weightsvc._restore.matching import Conventions, Excused, Match, Matcher, Wanted, by_name
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.resize import ResizeRule
from weightsvc._restore.scopes import Address, ScopeRule, children_by_kind


class KerasConventions(Conventions):
    def __init__(self, root: Any, model: LiveModel, layouts: LayoutRule) -> None:
        super().__init__(model, layouts)
        self._root = root
        self._is_from_theano = functools.cache(old_layouts.is_from_theano)

    def matchers(self) -> Sequence[Matcher]:
        # What the file's own writer would do comes first, then names, and then other spellings of names.
        by_identity: list[Matcher] = [functools.partial(by_state_path, self._root, self.model)]
        by_torch: list[Matcher] = []
        by_other_names: list[Matcher] = [by_weight_number]
        if is_on_tensorflow(self._root):
            from weightsvc._frameworks.keras.matchers.by_object_graph import by_object_graph, by_saved_name

            by_identity.append(functools.partial(by_object_graph, self._root, self.model))
            by_other_names.append(functools.partial(by_saved_name, self._root))
        if self.layouts.has_any_from_torch:
            by_torch.append(functools.partial(from_torch.by_torch_module, self.model, self.layouts))
            by_torch.append(functools.partial(from_torch.by_torch_name, self.layouts))
        by_other_names.append(functools.partial(by_keras_spelling, self.model))
        return [*by_identity, *by_torch, by_name, *by_other_names]

    def expected_address(self, wanted: Wanted) -> Address:
        if self.layouts.is_from_torch(wanted.name):
            return from_torch.torch_address(wanted)
        return wanted.address

    def converted(self, wanted: Wanted, stored: Variable) -> Converted:
        if self.layouts.is_from_torch(wanted.name):
            return from_torch.converted(wanted, stored)
        source = wanted.address.checkpoint
        if len(stored.shape) > 2 and is_convolution(wanted.owner) and self._is_from_theano(source):
            return Converted(old_layouts.mirrored(Stored(stored)), "mirrored, from Theano")
        return old_layouts.from_cudnn(wanted, stored) or Converted(Stored(stored))

    def doubts(
        self, matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule
    ) -> Mapping[LiveVariable, str]:
        doubts = doubts_about_lookups(self.model, matches, scope, resize)
        doubts |= old_layouts.doubts_about_mirroring(matches, scope, resize, self.layouts)
        if self.layouts.has_any_from_torch:
            doubts |= from_torch.doubts_about_square_kernels(matches, self.layouts)
            doubts |= from_torch.doubts_about_flat_features(self._root, self.model, matches, self.layouts)
        return doubts

    def is_single_layer(self, owner: object) -> bool:
        return not is_keras_model(owner)

    def excused(self, missing: Sequence[LiveVariable], matched: Sequence[Match]) -> Excused:
        """Excuse LoRA adapters where one of Keras's files has their product merged into the kernel."""
        adapters = {
            variable.name: variable
            for variable in missing
            if getattr(variable.owners[variable.name], "lora_enabled", False)
        }
        if not adapters:
            return Excused()
        excused, zeroed = [], []
        for match in matched:
            layer, _, leaf = match.target.name.rpartition("/")
            first, second = (adapters.get(join(layer, f"lora_{leaf}_{factor}")) for factor in "ab")
            if first and second and KERAS_LAYOUT in whole_of(match.checkpoint):
                excused += [first, second]
                # With both factors at zero, as Keras's own loader leaves them, neither would get a gradient.
                zeroed.append(second)
        if not excused:
            return Excused()
        note = "The source has no LoRA adapters, so the model's were set to add nothing."
        return Excused(excused, zeroed, [note])

    def advice_for(self, faulty: Wanted) -> str | None:
        return old_layouts.describe_foreign_layout(faulty)


def warnings_about(plan: Plan) -> list[str]:
    """Return a warning for each way in which Keras layers may be restored wrongly although all fits."""
    if not plan.model.layers:
        return []
    scope = plan.scope
    warnings = []
    for source in scope.sources:
        if scope.locates_scopes and (shifted := list(_shifted_layers(plan, source))):
            fitting = scope.renumbered(plan.model)
            advice = f"Taken in order, they fit with scope={fitting}" if fitting else "Name them in `scope`."
            warnings.append(
                f"Keras's automatic numbers are shifted between {plan.model.label} and {label_of(source)}, "
                f"so {abridge(shifted)} may have got the weights of other layers. {advice}"
            )
    return warnings


def _shifted_layers(plan: Plan, source: Checkpoint) -> Iterator[str]:
    """Yield the layers that were matched by an automatic name whose number means another place on each side.

    For example, `dense_1` is the second Dense of a model with `dense` and `dense_1`, but the first of a file
    with `dense_1` and `dense_2`.
    """
    # A layer that `scope` names, or that was found by more than its name, is as the user meant it.
    matched_by_name: set[str] = set()
    # The variables, on each side, that a matcher paired although their names differ.
    ours_renamed, theirs_renamed = set(), set()
    for match in plan.matched:
        if match.checkpoint is not source:
            continue
        if match.wanted.address.name == match.stored.name:
            _, named = plan.scope.prefixes_for(match.wanted.name) or ("", "")
            matched_by_name.update(each for each in scopes_of([match.stored.name]) if len(each) > len(named))
        else:
            ours_renamed.add(match.target.name)
            theirs_renamed.add(match.stored.name)

    with_weights = scopes_of(each.name for each in plan.model.variables if each.name not in ours_renamed)
    ours = []
    for layer, _ in plan.model.layers:
        address = plan.scope.locate_even_if_skipped(layer)
        if layer in with_weights and address and address.checkpoint is source:
            ours.append(address.name)
    their_tree = children_by_kind(scopes_of(name for name in source if name not in theirs_renamed))

    automatic_kinds = {class_word(layer) for _, layer in plan.model.layers}
    for parent, by_kind in children_by_kind(ours).items():
        for kind, children in by_kind.items():
            their_places = {child: place for place, child in enumerate(their_tree[parent][kind])}
            for place, child in enumerate(children):
                is_shifted = kind in automatic_kinds and their_places.get(child, place) != place
                if is_shifted and join(parent, child) in matched_by_name:
                    yield join(parent, child)
