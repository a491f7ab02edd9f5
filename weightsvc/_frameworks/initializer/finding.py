"""Finding the stored variable that an initializer is to read.

`candidate_names` lists what the new variable may be called in the source, and `find` picks among those names.
Where a file has no such name, or converts a layout, the code of `restore` does the work.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, MismatchError, NotFoundError
from weightsvc._base.names import abridge, join, relative_to
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable, dtype_of, scope_of
from weightsvc._checkpoint.expressions import Stored
from weightsvc._formats.keras.keras3 import StateTree, names_of_weights
from weightsvc._frameworks.initializer.call_stack import CallStack
from weightsvc._frameworks.initializer.layers_around import LayersAround, layers_in
from weightsvc._frameworks.initializer.opened_sources import OpenedSource
from weightsvc._frameworks.keras import kinds
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.matchers.by_spelling import by_place_in_layer, usual_leaf
from weightsvc._frameworks.keras.matchers.by_state_path import layers_along
from weightsvc._frameworks.keras.numbering import differ_by_one_amount
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._restore.layouts import Converted
from weightsvc._restore.matching import Wanted
from weightsvc._restore.model import LiveVariable
from weightsvc._restore.scopes import Address, number_of, without_number

InitializerScope = str | Callable[[str], str] | None


class CandidateNames(NamedTuple):
    """The names under which the source may hold the new variable."""

    # These are equally likely, so it is an error if more than one of them fits.
    names: list[str]
    # These are tried only if the source has none of `names`.
    fallbacks: list[str]
    # Whether a stored name that ends in the first of `names` counts as one of them.
    may_be_nested: bool


def candidate_names(var_name: str | None, scope: InitializerScope, stack: CallStack) -> CandidateNames:
    """Return the names to look for. The call stack supplies what `var_name` and `scope` leave open."""
    if var_name is not None and isinstance(scope, str):
        return _exactly(scope, var_name)
    variable = stack.new_variable()
    name = var_name or variable.name
    if name is None:
        raise FormatError(
            "restore_initializer cannot tell the name of the variable being made: it has none, or gets it "
            "only after its value, as in Sonnet. "
            "Pass `var_name`, or build the model and call weightsvc.restore."
        )
    if isinstance(scope, str):
        return _exactly(scope, name)

    outermost = stack.owners[-1] if stack.owners else None
    scopes = _with_and_without(tf_private.name_of_module(outermost), variable.scope)
    if scope is not None:
        scopes = _translate(scopes, scope)
    names = [join(each.strip("/"), name) for each in scopes]
    may_be_nested = scope is None and stack.may_lack_outer_scopes
    if kinds.is_keras_model(outermost):
        return CandidateNames(names, [], may_be_nested)
    # A layer or a module is more often part of something larger than saved alone, so its name is preferred.
    return CandidateNames(names[:1], names[1:], may_be_nested)


def _exactly(scope: str, name: str) -> CandidateNames:
    return CandidateNames([join(scope.strip("/"), name)], [], False)


def _with_and_without(outermost_name: str, scope: str) -> list[str]:
    """Return the scope, and then the same without the name of the outermost model, if it starts with that.

    `save` leaves out the name of the model that it is given. But what is outermost now may have been saved
    as a layer of a larger model.
    """
    if not outermost_name:
        return [scope]
    if scope == outermost_name:
        return [scope, ""]
    within = relative_to(scope, outermost_name)
    return [scope] if within is None else [scope, within]


def _translate(scopes: list[str], function: Callable[[str], str]) -> list[str]:
    """Apply a callable `scope` to each spelling of a scope. A dict's `__getitem__` need know only one."""
    translated: list[str] = []
    for scope in scopes:
        try:
            result = function(scope)
        except KeyError:
            if translated or scope != scopes[-1]:
                continue
            raise
        if not isinstance(result, str):
            raise FormatError(f"`scope` returned {result!r:.80} for {scope!r}: expected a string.")
        translated.append(result)
    return translated


class Sought(NamedTuple):
    """All that is known of a new variable, by which it is found in any version of the source."""

    candidates: CandidateNames
    # The last segment of its own name, and its whole shape.
    leaf: str
    shape: Shape
    around: LayersAround
    # Whether its place in the source follows from its place in the model, since `scope` is None.
    has_own_scope: bool


class Finding(NamedTuple):
    stored: Variable
    # The stored variable in the layout of the layer that is being built.
    value: Converted
    # Whether it was found by its layer's place in the model, in a file that has no names of layers.
    is_by_place: bool
    # What the source calls the layers that it has under other automatic numbers.
    renumbered: Mapping[str, str]


def find(opened: OpenedSource, sought: Sought) -> Finding:
    """Return the stored variable that is meant, and how the new variable's value is made of it.

    Raises a NotFoundError if there is none, and a MismatchError if there are several or one in doubt.
    """
    names, fallbacks, may_be_nested = sought.candidates
    # Outside Keras's layers, one name is the usual case, and there is nothing to choose or to convert.
    if len(names) == 1 and not (fallbacks or may_be_nested or sought.around.chain):
        named = opened.checkpoint[names[0]]
        return Finding(named, Converted(Stored(named)), is_by_place=False, renumbered={})

    by_place = _by_place_in_model(opened, sought)
    stored_names = _stored_names_of_layers(opened, sought)
    if stored_names:
        names = [
            "/".join(stored_names.get(segment, segment) for segment in name.split("/")) for name in names
        ]
        sought = sought._replace(candidates=CandidateNames(names, [], may_be_nested=False))
    stored = by_place or _by_name(opened, sought) or _by_other_spelling(opened, sought)
    if stored is None:
        stored = _by_last_name(opened, sought)
    value = Converted(Stored(stored))
    if sought.around.chain:
        try:
            value = opened.conventions.converted(_wanted(opened, sought, stored.name), stored)
        except MismatchError as error:
            value = value._replace(doubt=f"a layout that cannot be converted: {error}")
    return Finding(stored, value, by_place is not None, stored_names)


def _by_last_name(opened: OpenedSource, sought: Sought) -> Variable:
    """Look up the last of the names, for the checkpoint's own error, which suggests similar ones."""
    try:
        return opened.checkpoint[sought.candidates.names[-1]]
    except NotFoundError as error:
        if not (sought.has_own_scope and any(map(kinds.has_automatic_name, sought.around.chain[-1:]))):
            raise
        raise NotFoundError(
            f"{error} Keras gives a layer without a name a new number in every build. {_HOW_TO_NAME}"
        ) from None


def _wanted(opened: OpenedSource, sought: Sought, stored_name: str) -> Wanted:
    """Describe a new variable of a Keras layer as the matchers of `restore` expect it."""
    scope, owner = sought.around.scopes[-1]
    name = join(scope, sought.leaf)
    variable = LiveVariable([name], sought.shape, "", {}, {name: owner})
    return Wanted(variable, name, Address(opened.checkpoint, stored_name))


def _stored_names_of_layers(opened: OpenedSource, sought: Sought) -> dict[str, str]:
    """Map the model's automatic names to the source's, if that changes the new variable's path."""
    around = sought.around
    numbered = [layer.name for layer in around.chain[1:] if kinds.has_automatic_name(layer)]
    if not (numbered and sought.has_own_scope and around.has_whole_model) or opened.in_unnamed_layers:
        return {}
    model = around.chain[0]
    # A Sequential may get more layers, and must then be paired anew.
    count = len(keras_private.sublayers_of(model))
    if opened.paired_names.get(model, (None,))[0] != count:
        opened.paired_names[model] = count, _pair_numbered(layers_in(model)[1:], opened.segments)
    _, stored_names = opened.paired_names[model]
    return stored_names if any(name in stored_names for name in numbered) else {}


def _pair_numbered(layers: list[Any], stored_names: Collection[str]) -> dict[str, str]:
    """Map the automatic names of each class to the stored ones, if those differ from them by one amount."""
    numbered = list(filter(kinds.has_automatic_name, layers))
    pairs: dict[str, str] = {}
    for kind in {without_number(layer.name) for layer in numbered}:
        family = [layer for layer in numbered if without_number(layer.name) == kind]
        ours = sorted({layer.name for layer in family}, key=number_of)
        theirs = sorted((name for name in stored_names if without_number(name) == kind), key=number_of)
        # With a namesake in the source, the model may as well have lost one layer and gained a new one.
        may_have_new_layer = not set(ours).isdisjoint(theirs) and not all(map(_starts_from_source, family))
        if ours != theirs and differ_by_one_amount(ours, theirs) and not may_have_new_layer:
            pairs.update(zip(ours, theirs, strict=True))
    return pairs


def _starts_from_source(layer: Any) -> bool:
    """Tell whether a layer, or one within it, holds a `restore_initializer`."""
    held = (value for each in layers_in(layer) for value in vars(each).values())
    return any(type(value).__name__ == "RestoreInitializer" for value in held)


def _by_place_in_model(opened: OpenedSource, sought: Sought) -> Variable | None:
    """Find a weight in a file that only numbers its layers, if the model is known to have the same layers."""
    chain, tree = sought.around.chain, opened.state_tree
    if not (opened.in_unnamed_layers and sought.has_own_scope and chain and kinds.is_keras_model(chain[0])):
        return None
    start = tree.path_of(scope_of(opened.checkpoint)) if tree else None
    if tree is None or start is None:
        return None
    paths = {id(each.layer): each.path for each in layers_along(chain[0], tree, start)}
    if any(id(layer) not in paths for layer in chain):
        return None
    for model in filter(kinds.is_keras_model, chain):
        stored_classes = [each.rpartition("/")[2] for each in tree.children_of(paths[id(model)])]
        ours = Counter(map(kinds.class_word, model.layers))
        theirs = Counter(map(without_number, stored_classes))
        if set(ours - theirs).union(theirs - ours) - {"input_layer", "optimizer"}:
            return None
    return _weight_at(paths[id(chain[-1])], tree, sought)


def _weight_at(path: str, tree: StateTree, sought: Sought) -> Variable | None:
    """Find the new variable among the weights of the layer that a Keras 3 file stores under `path`."""
    owner = sought.around.chain[-1]
    leaf = usual_leaf(sought.candidates.names[0].rpartition("/")[2], owner)
    weights = tree.weights_at(path)
    # A file does not always tell the class of a layer that lies within another, but the live layer does.
    leaves = {}
    if weights and kinds.is_stock(owner):
        dtypes = {number: dtype_of(weights[number]) for number in sorted(weights)}
        leaves = names_of_weights(kinds.class_word(owner), dtypes, None)
    for number, stored in weights.items():
        stored_leaf = stored.name.rpartition("/")[2]
        if stored_leaf.isdigit():
            stored_leaf = leaves.get(number, stored_leaf)
        if usual_leaf(stored_leaf, owner) == leaf:
            return stored
    return None


def _by_name(opened: OpenedSource, sought: Sought) -> Variable | None:
    """Find the variable that one of the names means. Where several exist, the shape decides."""
    checkpoint, (names, fallbacks, may_be_nested) = opened.checkpoint, sought.candidates
    # Two names may be aliases of one variable.
    named = list(dict.fromkeys(checkpoint[name] for name in names if name in checkpoint))
    nested = []
    if may_be_nested:
        nested = [stored for stored in opened.ending_in(names[0]) if stored not in named]
    of_other_layers = [stored for stored in named if _is_in_sibling(stored, sought)]
    of_other_layers += [stored for stored in nested if _is_in_other_model(stored, opened, sought)]
    present = [stored for stored in (*named, *nested) if stored not in of_other_layers]

    fitting = [stored for stored in present if stored.shape == sought.shape]
    # A layer that has changed its shape must not fall back on a namesake deeper in the source.
    if len(fitting) == 1 and fitting[0] in nested and present[0] in named:
        fitting = [present[0], *fitting]
    if len(fitting) > 1 or (len(present) > 1 and not fitting):
        raise MismatchError(
            f"The name {names[0]!r} is ambiguous in {opened.label}: it may mean "
            f"{abridge([stored.name for stored in fitting or present])}. {_HOW_TO_NAME}"
        )
    if present:
        stored = (fitting or present)[0]
        if stored in nested and _may_be_coincidence(stored, opened, sought):
            raise _not_this_layer(names[0], [stored], opened)
        return stored
    if of_other_layers:
        raise _not_this_layer(names[0], of_other_layers, opened)
    return next((checkpoint[name] for name in fallbacks if name in checkpoint), None)


_HOW_TO_NAME = "Pass `scope` as a string, or build the model and call weightsvc.restore."


def _not_this_layer(name: str, namesakes: list[Variable], opened: OpenedSource) -> MismatchError:
    return MismatchError(
        f"{opened.label} has no {name!r}. It has {abridge([stored.name for stored in namesakes])}, but that "
        f"may be another layer of the same name, in another part of the model. {_HOW_TO_NAME}"
    )


def _scopes_above(stored: Variable, layer: Any) -> list[str]:
    """Return the segments of a stored name that precede a layer's name, or none if it lacks that."""
    segments = stored.name.split("/")[:-1]
    return segments[: segments.index(layer.name)] if layer.name in segments else []


def _is_in_sibling(stored: Variable, sought: Sought) -> bool:
    """Tell whether a stored variable lies within a layer that the model has beside the new variable's."""
    if not (sought.has_own_scope and sought.around.chain) or stored.name in sought.candidates.names:
        return False
    top = sought.around.top
    above = _scopes_above(stored, top)
    return bool(above) and any(sibling.name == above[-1] for sibling in sought.around.siblings_of(top))


def _is_in_other_model(stored: Variable, opened: OpenedSource, sought: Sought) -> bool:
    """Tell whether the layers around the new variable show that they do not lie where `stored` does."""
    around = sought.around
    above = _scopes_above(stored, around.top) if around.chain else []
    if not above:
        return False
    if around.top is not around.chain[0]:
        return without_number(above[-1]) != without_number(around.chain[0].name)
    siblings = [sibling.name for sibling in around.siblings_of(around.top)]
    return any(name in opened.segments and "/".join([*above, name]) not in opened.scopes for name in siblings)


def _may_be_coincidence(stored: Variable, opened: OpenedSource, sought: Sought) -> bool:
    """Tell whether only an automatic name leads into a nested model, and a layer elsewhere would fit too."""
    around = sought.around
    if not around.chain or not all(map(kinds.has_automatic_name, around.chain[:2])):
        return False
    top = around.top.name
    above = _scopes_above(stored, around.top)
    if not above or above[-1] == around.chain[0].name:
        return False
    is_in_unnamed_model = without_number(above[-1]) in ("functional", "model", "sequential")
    initialized = {layer.name for layer in opened.checked_numbers.values()}
    for name, weights in opened.by_scope_name.items():
        if without_number(name) != without_number(top) or name in initialized:
            continue
        # Where no model has a name, the layers count as one row, in which only an earlier one can be missing.
        if is_in_unnamed_model and number_of(name) >= number_of(top):
            continue
        if any(
            each.shape == stored.shape and relative_to(each.name, "/".join(above)) is None for each in weights
        ):
            return True
    return False


def _by_other_spelling(opened: OpenedSource, sought: Sought) -> Variable | None:
    """Find a weight of a Keras layer under the name that another release of Keras gave it."""
    if not sought.around.chain:
        return None
    layers = dict(sought.around.scopes)
    for name in sought.candidates.names:
        if stored := by_place_in_layer(_wanted(opened, sought, name), layers, opened.by_scope_name):
            return stored
        if stored := _by_place_in_stock_layer(name, opened, sought):
            return stored
    return None


def _by_place_in_stock_layer(name: str, opened: OpenedSource, sought: Sought) -> Variable | None:
    """Find a weight by the attributes that lead to it within one of Keras's own layers, such as attention."""
    tree, chain = opened.state_tree, sought.around.chain
    within = list(itertools.dropwhile(lambda layer: not kinds.is_stock(layer), chain))
    scope, *inner = name.rsplit("/", len(within))
    if tree is None or not within or inner[:-1] != [layer.name for layer in within[1:]]:
        return None
    start = tree.path_of(join(scope_of(opened.checkpoint), scope))
    if start is None:
        return None
    for stored_layer in layers_along(within[0], tree, start):
        if stored_layer.layer is chain[-1]:
            return _weight_at(stored_layer.path, tree, sought)
    return None
