"""How a Keras model's variables are found in a source and converted."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from weightsvc._base.names import KERAS_LAYOUT, join
from weightsvc._checkpoint.checkpoint import Variable, whole_of
from weightsvc._checkpoint.expressions import Stored
from weightsvc._frameworks.keras import from_torch, old_layouts
from weightsvc._frameworks.keras.ambiguity import ambiguous_layers
from weightsvc._frameworks.keras.backends import is_on_tensorflow
from weightsvc._frameworks.keras.kinds import is_convolution, is_keras_model
from weightsvc._frameworks.keras.lookups import doubts_about_lookups
from weightsvc._frameworks.keras.matchers.by_spelling import by_keras_spelling
from weightsvc._frameworks.keras.matchers.by_state_path import by_state_path, by_weight_number
from weightsvc._frameworks.keras.numbering import with_stored_numbers
from weightsvc._restore.layouts import Converted, LayoutRule, Pattern
from weightsvc._restore.matching import (
    Ambiguity,
    Conventions,
    Excused,
    Match,
    Matcher,
    Outcome,
    Wanted,
    by_name,
)
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.resize import ResizeRule
from weightsvc._restore.scopes import Address, ScopeRule


class KerasConventions(Conventions):
    def __init__(self, root: Any, model: LiveModel, layouts: LayoutRule) -> None:
        super().__init__(model, layouts)
        self._root = root
        self._is_from_theano = functools.cache(old_layouts.is_from_theano)

    def with_stored_numbers(self, scope: ScopeRule) -> ScopeRule:
        return with_stored_numbers(scope, self.model)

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
        if self._is_mirrored(wanted):
            return Converted(old_layouts.mirrored(Stored(stored)), "mirrored, from Theano")
        return old_layouts.from_cudnn(wanted, stored) or Converted(Stored(stored))

    def rearranged(self, wanted: Wanted, stored: Variable, pattern: Pattern) -> Converted:
        value = super().rearranged(wanted, stored, pattern)
        # A pattern only orders the axes, so it cannot undo the mirroring.
        if self._is_mirrored(wanted) and pattern.text != old_layouts.AS_IT_IS:
            return Converted(old_layouts.mirrored(value.expression), f"{pattern}, and mirrored, from Theano")
        return value

    def _is_mirrored(self, wanted: Wanted) -> bool:
        is_kernel = len(wanted.variable.shape) > 2 and is_convolution(wanted.owner)
        return is_kernel and self._is_from_theano(wanted.address.checkpoint)

    def doubts(
        self, matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule
    ) -> Mapping[LiveVariable, str]:
        doubts = doubts_about_lookups(self.model, matches, scope, resize)
        doubts |= old_layouts.doubts_about_mirroring(matches, scope, resize, self.layouts)
        if self.layouts.has_any_from_torch:
            doubts |= from_torch.doubts_about_square_kernels(matches, self.layouts)
            doubts |= from_torch.doubts_about_flat_features(self._root, self.model, matches, self.layouts)
        return doubts

    def ambiguities(self, outcome: Outcome) -> Sequence[Ambiguity]:
        return ambiguous_layers(outcome, self.model)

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
