"""What a source holds of the optimizer that its Keras model was trained with.

Equal shapes do not show that state fits: Adam and Adamax each keep two slots for a weight. So this also
gathers whatever the source tells about the optimizer's class, and about the weights that it was built for.
"""

import enum
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from weightsvc._base.names import KERAS_LAYOUT, KERAS_SCOPE, TF_KERAS_CONFIG, join, relative_to
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    hidden_variables,
    read_whole,
    scope_of,
    variables_by_key,
    whole_of,
)
from weightsvc._formats.format import is_from
from weightsvc._formats.keras import keras2
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.tensorflow.object_graph import ATTRIBUTES, SLOT_MARK, Node, node_at, object_graph_of
from weightsvc._formats.tensorflow.state import tensors_by_key
from weightsvc._frameworks.keras.configs import (
    configs_in,
    json_in,
    mappings_in,
    optimizer_config_of,
    writer_version_of,
)
from weightsvc._frameworks.optimizer_names import is_stock_name

# In a version, what Keras would write beside the weights lies under this scope.
STATE_SCOPE = f"{KERAS_SCOPE}/state"
# Under the next two, each optimizer goes by the model's attribute that holds it. Older versions lack them.
# What `save` records of an optimizer that no config holds, as JSON.
RECORDS_SCOPE = f"{KERAS_SCOPE}/optimizers"
# The variables that an optimizer does not list.
UNLISTED_SCOPE = f"{KERAS_SCOPE}/unlisted"
# The attribute of the optimizer that `compile` was given. A model such as a GAN holds others beside it.
MAIN = "optimizer"

# The key of a numbered variable in a .keras file or in a version of tf-keras, with its attribute and number.
_NUMBERED_KEY = re.compile(rf"(?:([^/\\]+)[/\\]vars|{re.escape(STATE_SCOPE)}/([^/]+))/(\d+)")
# The key of an optimizer's variable in any format.
_ANY_KEY = re.compile(r"(^|/)optimizer(_weights)?/")
# Up to 2.0.5, Keras sorted the weights by name before it gave them to the optimizer.
_SORTING_RELEASES = re.compile(r"1\.|2\.0\.[0-5]\b")
# The name of a weight of batch normalization that is not trained, in those releases.
_MOVING_STATISTIC = re.compile(r"(moving|running)_(mean|variance|std)(_\d+)?(:0)?\Z")
# The attributes in which an optimizer keeps lists of variables that are no slots.
_OTHER_LISTS = ("_variables", "_trainable_variables")


class Generation(enum.Enum):
    """Each generation of optimizers lists its variables in another way."""

    # Keras 2 up to 2.10, and `tf_keras.optimizers.legacy`: the step, then one kind of slot after the other.
    LEGACY = "a legacy optimizer of Keras 2"
    # The step, then the slots, mostly one weight after the other.
    KERAS_2 = "an optimizer of Keras 2"
    # The same, with the learning rate after the step unless it has a schedule.
    KERAS_3 = "an optimizer of Keras 3"


@dataclass(frozen=True)
class SavedOptimizer:
    generation: Generation
    # Its variables, in the order in which it listed them.
    listed: Sequence[Variable] = ()
    # Those that go by an attribute's name, such as the learning rate and the loss scale of tf-keras.
    named: Mapping[str, Variable] = field(default_factory=dict)
    # By weight and kind, for a legacy optimizer in a TensorFlow checkpoint, which lists nothing.
    slots: Mapping[tuple[Variable, str], Variable] | None = None
    # The rest is None or empty where the source does not tell. Under a loss scale, it is about the inner one.
    # The weights that it was built for, in that order.
    trained: Sequence[Variable] | None = None
    # The name of its class, or else its own name, which by default is made of that.
    name: str | None = None
    # Its arguments.
    config: Mapping[str, Any] = field(default_factory=dict)
    # The attributes in which it kept slots.
    slot_lists: Sequence[str] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.listed or self.named)

    def has_trained(self) -> bool:
        """Tell whether it has made a step, so that something is lost without its state."""
        variables = [*self.listed, *self.named.values()]
        counters = [each for each in variables if not each.shape and dtype_of(each).startswith("int")]
        if not counters:
            return bool(self.listed)
        return any(read_whole(counters))


def has_optimizer_state(source: Checkpoint) -> bool:
    """Tell whether a source holds an optimizer's variables. A scope of a checkpoint holds none."""
    return not scope_of(source) and any(map(_ANY_KEY.search, variables_by_key(source)))


def numbered_by_attribute(source: Checkpoint) -> dict[str, list[Variable]]:
    """Return the variables of each optimizer or layer that the model holds directly, in their order."""
    numbered: dict[str, dict[int, Variable]] = defaultdict(dict)
    for key, variable in variables_by_key(whole_of(source)).items():
        if match := _NUMBERED_KEY.fullmatch(relative_to(key, scope_of(source)) or ""):
            numbered[match[1] or match[2]][int(match[3])] = variable
    return {attribute: [held[n] for n in sorted(held)] for attribute, held in numbered.items()}


def model_in_nest(source: Checkpoint, model_path: str) -> Checkpoint | None:
    """Return the scope at this path if it is a Keras model that was saved in a nest, with its state."""
    whole = whole_of(source)
    scope = join(model_path, KERAS_SCOPE)
    if model_path and any(relative_to(variable.name, scope) for variable in hidden_variables(whole)):
        return whole.scope(model_path)
    return None


def saved_optimizer_in(
    source: Checkpoint, attribute: str, model_path: str, assumed: Generation
) -> SavedOptimizer:
    """Return what a source holds of the optimizer in an attribute of the model.

    Args:
        model_path: Where the model lies in a TensorFlow checkpoint.
        assumed: The generation to take it for if the source does not tell.
    """
    source = model_in_nest(source, model_path) or whole_of(source)
    config = _without_loss_scale(optimizer_config_of(source)) if attribute == MAIN else None
    if graph := object_graph_of(source):
        saved = _in_graph(source, graph, attribute, model_path)
    else:
        saved = _in_keras_file(source, attribute, _generation_in(source, config, assumed))
    if isinstance(config, dict):
        saved = replace(saved, name=str(config["class_name"]), config=config.get("config") or {})
    elif config:
        saved = replace(saved, name=str(config))
    if record := json_in(source, join(RECORDS_SCOPE, attribute)):
        saved = _with_record(saved, record, source, attribute)
    return saved


def _without_loss_scale(config: Any) -> Any:
    if isinstance(config, dict):
        return (config.get("config") or {}).get("inner_optimizer", config)
    return config


# Keras's own files, and versions.


def _generation_in(source: Checkpoint, config: Any, assumed: Generation) -> Generation:
    version = writer_version_of(source)
    if version and not version.startswith(("1.", "2.")):
        return Generation.KERAS_3
    if tree := state_tree_of(source):
        # These files never hold the state of a legacy optimizer.
        if tree.holds_names:
            return Generation.KERAS_3
        return Generation.KERAS_2 if version or assumed is Generation.LEGACY else assumed
    if isinstance(config, dict):
        is_legacy = (config.get("config") or {}).get("is_legacy_optimizer", True)
        return Generation.LEGACY if is_legacy else Generation.KERAS_2
    return Generation.KERAS_2 if config and TF_KERAS_CONFIG in source else assumed


def _in_keras_file(source: Checkpoint, attribute: str, generation: Generation) -> SavedOptimizer:
    if is_from(source, keras2.ORIGIN) and attribute == MAIN:
        # An .h5 file does not number them, but lists them in order.
        stored = variables_by_key(source)
        listed = [variable for key, variable in stored.items() if key.startswith("optimizer_weights/")]
        if _SORTING_RELEASES.match(writer_version_of(source)):
            listed = _in_order_of_layers(listed, source)
        return SavedOptimizer(generation, listed)
    name = None
    tree = state_tree_of(source)
    if tree and attribute in tree.children_of(""):
        inner = f"{attribute}/inner_optimizer"
        name = tree.name_of(inner if inner in tree.children_of(attribute) else attribute)
    return SavedOptimizer(generation, numbered_by_attribute(source).get(attribute, ()), name=name)


def _in_order_of_layers(listed: list[Variable], source: Checkpoint) -> list[Variable]:
    """Reorder the slots of an .h5 file that has them in the alphabetical order of their weights."""
    frozen = {item.get("name") for item in mappings_in(configs_in(source)) if item.get("trainable") is False}
    # Each weight that was trained, after the name that it was sorted by.
    weights: list[tuple[str, Variable]] = []
    for group, names in json_in(source, KERAS_LAYOUT)["weight_names"].items():
        if group.startswith("model_weights/"):
            for name in names:
                key = f"{group}/{name}"
                if frozen.isdisjoint(key.split("/")[1:-1]) and not _MOVING_STATISTIC.search(name):
                    weights.append((name, source[key]))
    slots = [variable for variable in listed if variable.shape]
    if not weights or len(slots) % len(weights):
        return listed

    alphabetical = sorted(weights, key=lambda weight: weight[0])
    reordered = [variable for variable in listed if not variable.shape]
    for start in range(0, len(slots), len(weights)):
        of_one_kind = dict(zip(alphabetical, slots[start:], strict=False))
        reordered += [of_one_kind[weight] for weight in weights]
    return reordered


def _with_record(
    saved: SavedOptimizer, record: Mapping[str, Any], source: Checkpoint, attribute: str
) -> SavedOptimizer:
    named = {}
    for variable in hidden_variables(source):
        if name := relative_to(variable.name, join(UNLISTED_SCOPE, attribute)):
            named[name] = variable
    trained = None
    if record["trained"] and all(name in source for name in record["trained"]):
        trained = [source[name] for name in record["trained"]]
    generation = Generation[record["generation"]]
    return replace(saved, generation=generation, name=record["class"], named=named, trained=trained)


# TensorFlow's checkpoints and SavedModels.


def _in_graph(source: Checkpoint, graph: list[Node], attribute: str, model_path: str) -> SavedOptimizer:
    # A tf.train.Checkpoint may hold the optimizer beside the model.
    paths = [path for path in (join(model_path, attribute), attribute) if node_at(graph, path)]
    if not paths:
        return SavedOptimizer(Generation.KERAS_2)
    top = graph[node_at(graph, paths[0]) or 0]
    inner = graph[top.children["inner_optimizer"]] if "inner_optimizer" in top.children else top
    named = _variables_at(graph, inner)
    for edge, variable in _variables_at(graph, _child(graph, top, "loss_scale")).items():
        named[f"loss_scale/{edge}"] = variable

    if "_variables" not in top.children:
        slots = _slots_in(source, graph, top)
        trained = list(dict.fromkeys(weight for weight, _ in slots)) or None
        name = _stock_name_among(_items(graph, top))
        return SavedOptimizer(Generation.LEGACY, named=named, slots=slots, trained=trained, name=name)

    nodes = _listed_nodes(graph, top)
    slot_lists = [
        edge
        for edge, number in inner.children.items()
        if edge not in _OTHER_LISTS and "0" in _variables_at(graph, graph[number])
    ]
    if "_trainable_variables" in top.children:
        generation = Generation.KERAS_3
        weights = list(_variables_at(graph, _child(graph, top, "_trainable_variables")).values())
    else:
        generation = Generation.KERAS_2
        weights = _weights_named_in(nodes, graph)
    listed = [node.variable for node in nodes if node.variable]
    name = _stock_name_among(_items(graph, _child(graph, inner, "_variables")))
    return SavedOptimizer(generation, listed, named, None, weights or None, name, slot_lists=slot_lists)


def _child(graph: list[Node], node: Node, attribute: str) -> Node:
    """Return the object that a node holds in an attribute, or an empty one."""
    return graph[node.children[attribute]] if attribute in node.children else Node({}, None, "")


def _items(graph: list[Node], node: Node) -> list[Node]:
    return [graph[number] for number in node.children.values()]


def _variables_at(graph: list[Node], node: Node) -> dict[str, Variable]:
    """Return the variables that an object holds directly, by attribute or position."""
    held = {attribute: graph[number].variable for attribute, number in node.children.items()}
    return {attribute: variable for attribute, variable in held.items() if variable}


def _listed_nodes(graph: list[Node], optimizer: Node) -> list[Node]:
    """Return the nodes of an optimizer's `variables`: its own, and then those of the optimizers within it."""
    inner = _child(graph, optimizer, "inner_optimizer")
    optimizers = [optimizer, inner]
    for outer in (optimizer, inner):
        optimizers += _items(graph, _child(graph, outer, "_inner_optimizers"))
    return [node for each in optimizers for node in _items(graph, _child(graph, each, "_variables"))]


def _weights_named_in(slots: Sequence[Node], graph: list[Node]) -> list[Variable]:
    """Return the weights after which tf-keras has named these slots, as in "Adam/m/dense/kernel".

    The list is empty if several variables have such a name, or if a slot has none, as a sharded one has not.
    """
    if not all(slot.own_name for slot in slots):
        return []
    of_optimizer = {slot.variable for slot in slots}
    by_name: dict[str, list[Variable]] = {}
    for node in graph:
        if node.variable and node.variable not in of_optimizer:
            by_name.setdefault(node.own_name, []).append(node.variable)
    weights: dict[Variable, None] = {}
    for slot in slots:
        segments = slot.own_name.split("/")
        endings = ("/".join(segments[first:]) for first in range(1, len(segments)))
        namesakes = next((by_name[ending] for ending in endings if ending in by_name), [])
        if len(namesakes) > 1:
            return []
        weights |= dict.fromkeys(namesakes)
    return list(weights)


def _slots_in(source: Checkpoint, graph: list[Node], optimizer: Node) -> dict[tuple[Variable, str], Variable]:
    """Return a legacy optimizer's slots, which are stored under their weights and not in the graph."""
    stored = tensors_by_key(source)
    slots = {}
    for key, variable in stored.items():
        weight_path, _, rest = key.partition(SLOT_MARK)
        optimizer_path, _, kind = rest.partition(ATTRIBUTES)[0].rpartition("/")
        weight = stored.get(f"{weight_path}{ATTRIBUTES}VARIABLE_VALUE")
        if weight and graph[node_at(graph, optimizer_path) or 0] is optimizer:
            slots[weight, kind] = variable
    return slots


def _stock_name_among(variables: Sequence[Node]) -> str | None:
    """Return the class of Keras's own after which the scope of an optimizer's variables is named, if any."""
    scopes = (variable.own_name.split("/")[0] for variable in variables)
    return next(filter(is_stock_name, scopes), None)
