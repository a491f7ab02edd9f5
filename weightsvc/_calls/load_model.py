"""`load_model`: hands a stored model to HGCalML's loader if it is one of theirs, and otherwise to Keras's."""

import json
import os
from collections.abc import Mapping
from typing import Any

from weightsvc._base.errors import FormatError, WeightsvcError
from weightsvc._base.names import MODEL_CONFIG
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of
from weightsvc._formats.format import is_from
from weightsvc._formats.keras import keras2
from weightsvc._frameworks.capture import open_source
from weightsvc._frameworks.keras.backends import is_on_tensorflow
from weightsvc._frameworks.keras.load_model import load_keras_model, stand_ins_for
from weightsvc._restore.model import note_source

# Our layers are written in TensorFlow, which Keras on JAX or PyTorch must not import.
if is_on_tensorflow():
    from weightsvc import layers  # noqa: F401 (it registers our classes with Keras)
    from weightsvc._gnn.hgcalml.load_model import is_hgcalml_model, load_hgcalml_model


def load_model(
    source: Checkpoint | str | os.PathLike[str],
    *,
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
) -> Any:
    """Rebuild a Keras model from its stored config, in safe mode, with its weights and optimizer state.

    A Keras 2 model comes back in Keras 3 if that computes the same, and otherwise in tf-keras.
    One of HGCalML's networks comes back as a model for inference, on weightsvc's kernels.

    Args:
        source: A version that was saved from a Keras model, a .keras or .h5 model, or a Keras 2 SavedModel.
        custom_objects: Your own classes and functions by name, unless they are registered with Keras.
        compile: False to leave out the optimizer, the loss and the metrics.
    """
    with open_source(source) as checkpoint:
        model = _load(checkpoint, dict(custom_objects or {}), compile)
        for weight in model.weights:
            note_source(weight, checkpoint)
    return model


def _load(checkpoint: Checkpoint, custom_objects: dict[str, Any], compile: bool) -> Any:
    if not is_on_tensorflow():
        return load_keras_model(checkpoint, stand_ins_for(checkpoint) | custom_objects, compile)
    if MODEL_CONFIG in checkpoint and is_from(checkpoint, keras2.ORIGIN):
        try:
            config = json.loads(checkpoint[MODEL_CONFIG][...].item(), object_hook=_decode_tuple)
            if is_hgcalml_model(config, custom_objects):
                return load_hgcalml_model(checkpoint, config, custom_objects)
        except WeightsvcError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise FormatError(
                f"Cannot rebuild {label_of(checkpoint)} from its config: {type(error).__name__}: {error}"
            ) from error
    return load_keras_model(checkpoint, custom_objects, compile)


def _decode_tuple(item: dict[str, Any]) -> Any:
    """Return the tuple that Keras 2 wrote as this JSON object, or else the object itself."""
    return tuple(item["items"]) if item.get("class_name") == "__tuple__" else item
