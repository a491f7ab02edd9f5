"""Reading the JSON configs that a checkpoint may hold of its Keras model, as hidden variables."""

import json
from collections.abc import Iterator
from typing import Any

from weightsvc._base.names import (
    FILES_SCOPE,
    KERAS_LAYOUT,
    KERAS_SCOPE,
    MODEL_CONFIG,
    SAVED_MODEL_METADATA,
    TF_KERAS_CONFIG,
)
from weightsvc._checkpoint.checkpoint import Checkpoint

# The arguments of `compile`, which an .h5 file keeps apart from the model's config.
TRAINING_CONFIG = f"{KERAS_SCOPE}/training_config"


def json_in(checkpoint: Checkpoint, name: str) -> Any:
    """Return the JSON that a hidden variable holds, or an empty dict if there is no such variable."""
    if name not in checkpoint:
        return {}
    return json.loads(checkpoint[name][...].item())


def configs_in(checkpoint: Checkpoint) -> list[Any]:
    """Return the model's config from each place where a writer may have put it. Absent ones are empty."""
    return [json_in(checkpoint, name) for name in (MODEL_CONFIG, TF_KERAS_CONFIG, SAVED_MODEL_METADATA)]


def mappings_in(config: Any) -> Iterator[dict[str, Any]]:
    """Yield every mapping in a config, at any depth."""
    waiting = [config]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            yield item
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item


def writer_version_of(checkpoint: Checkpoint) -> str:
    """Return the release of Keras that wrote an .h5 or a .keras file, or "" if that is not stored."""
    for name in (KERAS_LAYOUT, f"{FILES_SCOPE}/metadata.json"):
        if version := json_in(checkpoint, name).get("keras_version"):
            return str(version)
    return ""


def optimizer_config_of(checkpoint: Checkpoint) -> Any:
    """Return the config or the name of the optimizer that the model was compiled with, or None."""
    for config in configs_in(checkpoint):
        optimizer = (config.get("compile_config") or {}).get("optimizer")
        optimizer = optimizer or (config.get("training_config") or {}).get("optimizer_config")
        if optimizer:
            return optimizer
    return json_in(checkpoint, TRAINING_CONFIG).get("optimizer_config")
