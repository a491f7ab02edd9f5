"""The mutable tables that a user's own Keras layers hold. A version has them, though Keras's files do not.

They are TensorFlow's, so that is imported only for a model that has any.
"""

from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of, read_whole
from weightsvc._checkpoint.memory import Values
from weightsvc._checkpoint.partial import tables_of
from weightsvc._checkpoint.reader import Entry
from weightsvc._formats.tensorflow.object_graph import TrackedObject, escaped
from weightsvc._frameworks.keras.layers import layers_under, tables_in
from weightsvc._restore.framework import OtherState
from weightsvc._restore.model import LiveModel
from weightsvc._restore.scopes import ScopeRule


def tables_to_save(model: LiveModel) -> dict[Entry, Values]:
    """Return the hidden variables that hold the keys and the values of a model's tables."""
    hidden: dict[Entry, Values] = {}
    for path, table in tables_in(model.layers):
        from weightsvc._frameworks.tensorflow.saving import state_of

        hidden |= state_of(table, TrackedObject(), "/".join(map(escaped, path.split("/"))))
    return hidden


def plan_tables(model: LiveModel, scope: ScopeRule) -> OtherState:
    """Return the tables to restore, and those that the source lacks."""
    if not model.stateful:
        return OtherState()
    from weightsvc._frameworks.tensorflow.stateful import plan_stateful

    return plan_stateful(tables_in(model.layers), scope)


def fill_tables(root: Any, version: Checkpoint) -> None:
    """Give the tables of a model that was rebuilt from a version what that holds for them."""
    if not tables_of(version):
        return
    layers = list(layers_under(root))
    model = LiveModel(root.name, (), layers=layers, stateful=[path for path, _ in tables_in(layers)])
    state = plan_tables(model, ScopeRule(None, version, model))
    for path, reason in state.missing:
        raise MismatchError(
            f"Cannot fill the table {path!r} from {label_of(version)}: {reason}. Build the model, and call "
            "weightsvc.restore with a `scope`."
        )
    for each in state.to_assign:
        each.assign(read_whole(each.stored))
