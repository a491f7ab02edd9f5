"""A model's variables at one moment, as a Checkpoint to save."""

from weightsvc._core.checkpoint import Checkpoint
from weightsvc._core.errors import FormatError
from weightsvc._core.memory import checkpoint_from_values
from weightsvc._tf.walkers import walk


def snapshot(what: object) -> Checkpoint:
    """Capture the values of a model under the names that `restore` looks for."""
    model = walk(what)
    if model is None:
        raise FormatError(
            f"Cannot save an object of type {type(what).__name__}: `save` takes a Keras 3 model or layer, "
            "a mapping of names to arrays or variables, or a Checkpoint, such as weightsvc.open(path)."
        )
    values = {variable.name: variable.read() for variable in model.variables}
    return checkpoint_from_values(values, label=model.label)
