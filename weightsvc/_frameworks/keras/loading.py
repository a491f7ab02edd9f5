"""What the loaders for Keras 3 and for tf-keras share."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, hidden_variables, read_whole
from weightsvc._formats.keras.archive import files_beside_weights
from weightsvc._frameworks.keras.backends import backend_of

# Tells initializers that the model being built will get all its weights assigned.
is_loading: ContextVar[bool] = ContextVar("is_loading", default=False)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    token = is_loading.set(True)
    try:
        yield
    finally:
        is_loading.reset(token)


@contextlib.contextmanager
def unpacked(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield the directory of assets. Layers take those, such as vocabularies, only from files."""
    with tempfile.TemporaryDirectory(prefix="weightsvc-") as directory:
        for name, content in files_beside_weights(checkpoint):
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(content)
        yield Path(directory, "assets")


def numbered(checkpoint: Checkpoint, scope: str) -> list[Any]:
    return read_whole(v for v in hidden_variables(checkpoint) if relative_to(v.name, scope))


def assign_all(variables: Sequence[Any], values: Sequence[Any], what: str) -> None:
    if len(variables) != len(values):
        raise MismatchError(f"The rebuilt model has {len(variables)} {what}, but {len(values)} were saved.")
    for variable, value in zip(variables, values, strict=True):
        if hasattr(variable, "assign"):
            variable.assign(value)
        else:
            backend = backend_of(None)
            backend.assign(variable, backend.to_tensor(value))


def warn_of_fresh_optimizer(cause: Exception) -> None:
    warnings.warn(f"The optimizer starts afresh, since its stored state does not fit: {cause}", stacklevel=2)
