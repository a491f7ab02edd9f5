"""Reading vocabularies out of a SavedModel's graph, which holds a static table as two constants.

The graph is only parsed, and nothing of it is run.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from weightsvc._formats.tensorflow import messages


class Table(NamedTuple):
    """A static table of a graph."""

    # The name of the layer that holds it. Only tf-keras records that.
    layer: str | None
    # The position of the first token. Those before it are the mask's and the unknown token's.
    start: int
    # None if the table is read from a file, or if it holds no vocabulary.
    tokens: list[str] | None


def tables_in(files: Mapping[str, bytes]) -> list[Table]:
    """Return the static tables of a SavedModel, given its files by their paths.

    The weights can be read without the graph, so a damaged one is no error, and has no tables.
    """
    try:
        return list(_tables_in(files))
    except (DecodeError, IndexError, TypeError, ValueError):
        return []


def _tables_in(files: Mapping[str, bytes]) -> Iterator[Table]:
    layer_names = _layer_names_in(files)
    for graph in saved_model_pb2.SavedModel.FromString(files["saved_model.pb"]).meta_graphs[:1]:
        objects = graph.object_graph_def
        operations = {node.name: node for node in graph.graph_def.node}
        children = [{child.local_name: child.node_id for child in node.children} for node in objects.nodes]
        holders = {}
        for number, name in layer_names.items():
            # A TextVectorization has its table in an inner layer, which is not named in its place.
            inner = children[number].get("_lookup_layer")
            if inner is not None:
                holders[children[inner].get("lookup_table")] = name
            else:
                holders.setdefault(children[number].get("lookup_table"), name)
        for number, by_name in enumerate(children):
            if "_initializer" in by_name and "_initialize" in by_name:
                constants = _constants_of(objects.nodes[by_name["_initialize"]], objects, operations)
                yield Table(holders.get(number), *_tokens_among(constants))


def _layer_names_in(files: Mapping[str, bytes]) -> dict[int, str]:
    """Return the name of each layer, by its number among the graph's objects."""
    if "keras_metadata.pb" not in files:
        return {}
    nodes = messages.KerasMetadata.FromString(files["keras_metadata.pb"]).nodes
    return {node.id: json.loads(node.metadata).get("name") for node in nodes}


def _constants_of(function: Any, objects: Any, operations: Mapping[str, Any]) -> list[Any]:
    """Return the values of the constants that a saved function has captured."""
    names = [
        objects.nodes[captured].constant.operation
        for concrete in function.function.concrete_functions[:1]
        for captured in objects.concrete_functions[concrete].bound_inputs
    ]
    return [tf.make_ndarray(operations[name].attr["value"].tensor) for name in names if name in operations]


def _tokens_among(constants: list[Any]) -> tuple[int, list[str] | None]:
    """Return the first position and the tokens. An inverted table has its positions first."""
    if len(constants) == 2:
        for tokens, positions in (constants, constants[::-1]):
            if positions.dtype.kind == "i" and positions.ndim == 1 and positions.size:
                start = int(positions[0])
                if positions.tolist() == list(range(start, start + positions.size)):
                    return start, list(map(_as_text, tokens.tolist()))
    return 0, None


def _as_text(token: bytes | int) -> str:
    return token.decode(errors="replace") if isinstance(token, bytes) else str(token)
