"""Laying out a folder that is written, so that the loader which its files belong to can use it.

model_folders.py knows the same layouts from the other side, for reading.
"""

import contextlib
import dataclasses
import re
from typing import Any, NamedTuple

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_NAME_BYTES
from weightsvc._base.names import MODEL_CONFIG, WEIGHTS_VARIANT
from weightsvc._checkpoint.attachments import folded, path_fault
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    files_of,
    hidden_variables,
    label_of,
    nbytes_of,
    origin_of,
    standalone_entry,
)
from weightsvc._checkpoint.memory import with_entries
from weightsvc._checkpoint.nests import has_plain_values, nest_of
from weightsvc._formats import flax, keras, pytorch, safetensors, tensorflow
from weightsvc._formats.folder_vocabularies import vocabulary_files
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parse_object
from weightsvc._formats.keras.archive import files_beside_weights
from weightsvc._formats.model_folders import ADAPTER_CONFIG, CONFIG, KEYS_OF_MODEL_CONFIGS, VARIANT_NAME
from weightsvc._formats.pytorch.state_dicts import came_from_pytorch
from weightsvc._formats.tensorflow.paths import SAVED_MODEL_GRAPHS

_DEFAULT_WEIGHTS = "model.safetensors"
# Weights from these formats have names and layouts in which a model of PyTorch finds none of its own.
_FOREIGN_ORIGINS = (
    "onnx",
    "gguf",
    "tflite",
    "tfjs",
    "tensorflow",
    "graphdef",
    "keras3",
    "keras2-h5",
    "flax",
    "orbax",
)
# The start of the names in an adapter of PEFT.
_ADAPTER_NAMES = ("base_model/", "base_model.", "prompt_embeddings")
# As in model/encoder.weight. A slash stands for a container around the state_dict, whose own keys have dots.
_NESTED_KEY = re.compile(r"[^.]+/[^/]+\.")


class Layout(NamedTuple):
    """What a folder gets beside the files of its version."""

    # The variables, under the keys that the loader looks for.
    weights: Checkpoint
    # Their path, or None for a frozen SavedModel, whose weights are inside its graph.
    path: str | None
    format: Format
    # The content of further files, by their paths.
    further_files: dict[str, bytes]
    # A second path for the same weights, where `from_pretrained` looks for the variant that they came from.
    variant_path: str | None = None


def layout_of(checkpoint: Checkpoint) -> Layout:
    """Return the layout of a checkpoint's folder. Raise FormatError if its loader could not use any."""
    files = files_of(checkpoint)
    if any(name in files for name in SAVED_MODEL_GRAPHS):
        return _for_saved_model(checkpoint)
    vocabularies = vocabulary_files(checkpoint)
    is_whole_keras_model = origin_of(checkpoint) == "keras3" and MODEL_CONFIG in checkpoint
    if vocabularies and is_whole_keras_model and CONFIG not in files:
        # This is what `model.save(folder, zipped=False)` writes.
        return Layout(checkpoint, "model.weights.h5", keras.FORMAT, dict(files_beside_weights(checkpoint)))
    weights, path, file_format = _for_hugging_face(checkpoint)
    return Layout(weights, path, file_format, vocabularies, _path_of_variant(checkpoint, path))


def _path_of_variant(checkpoint: Checkpoint, path: str) -> str | None:
    stored = checkpoint.get(WEIGHTS_VARIANT)
    if stored is None or not path.endswith(".safetensors") or not 0 < nbytes_of(stored) <= MAX_NAME_BYTES:
        return None
    name = stored[...].tobytes().decode(errors="replace")
    variant_path = f"{path.removesuffix('.safetensors')}.{name}.safetensors"
    is_free = folded(variant_path) not in map(folded, files_of(checkpoint))
    return variant_path if is_free and re.fullmatch(VARIANT_NAME, name) else None


def _for_saved_model(checkpoint: Checkpoint) -> Layout:
    from weightsvc._formats.tensorflow.saved_model import weights_for_graph

    weights = weights_for_graph(checkpoint)
    if weights is None:
        return Layout(checkpoint, None, tensorflow.FORMAT, {})
    return Layout(weights, "variables/variables.index", tensorflow.FORMAT, {})


def _for_hugging_face(checkpoint: Checkpoint) -> tuple[Checkpoint, str, Format]:
    """Return the weights, their path and their format, as `from_pretrained` expects them."""
    files, origin, config = files_of(checkpoint), origin_of(checkpoint), _config_in(checkpoint)
    is_diffusers = "_diffusers_version" in config
    if CONFIG in files and origin == "keras2-h5":
        return checkpoint, "tf_model.h5", keras.FORMAT
    if CONFIG in files and origin == flax.ORIGIN:
        path = "diffusion_flax_model.msgpack" if is_diffusers else "flax_model.msgpack"
        return checkpoint, path, flax.FORMAT

    if ADAPTER_CONFIG in files and (CONFIG not in files or _is_adapter(checkpoint)):
        path = "adapter_model.safetensors"
    elif is_diffusers:
        path = "diffusion_pytorch_model.safetensors"
    elif not KEYS_OF_MODEL_CONFIGS.isdisjoint(config):
        path = _path_named_in(config, checkpoint)
    elif has_plain_values(nest_of(checkpoint)):
        return checkpoint, "model.pt", pytorch.FORMAT
    else:
        return checkpoint, _DEFAULT_WEIGHTS, safetensors.FORMAT
    _check_is_for_pytorch(checkpoint)
    return _with_dotted_keys(checkpoint), path, safetensors.FORMAT


def _config_in(checkpoint: Checkpoint) -> dict[str, Any]:
    content = checkpoint.files.get(CONFIG, b"{}")
    # Another program's config.json need not be valid JSON.
    with contextlib.suppress(CorruptionError, LimitError):
        return parse_object(content, CONFIG)
    return {}


def _is_adapter(checkpoint: Checkpoint) -> bool:
    return all(name.startswith(_ADAPTER_NAMES) for name in checkpoint)


def _path_named_in(config: dict[str, Any], checkpoint: Checkpoint) -> str:
    """Return the file from which transformers loads the weights, which its config may choose."""
    path = config.get("transformers_weights")
    if not isinstance(path, str) or path == _DEFAULT_WEIGHTS:
        return _DEFAULT_WEIGHTS
    if path_fault(path) or not path.endswith(".safetensors"):
        raise FormatError(
            f"Cannot write {label_of(checkpoint)} as a folder: its {CONFIG} sets `transformers_weights` to "
            f"{path!r:.200}, which cannot name one file of safetensors. Nothing was written. Save it again "
            "with a config in `files` that lacks that setting."
        )
    return path


def _check_is_for_pytorch(checkpoint: Checkpoint) -> None:
    """Raise if the weights are not what `from_pretrained` looks for. It would keep its random ones."""
    origin = origin_of(checkpoint)
    keys = [standalone_entry(variable).key for variable in checkpoint.values()]
    nested = [key for key in keys if _NESTED_KEY.match(key)]
    if nested and came_from_pytorch(checkpoint):
        raise FormatError(
            f"Cannot write {label_of(checkpoint)} as a folder: its loader would not find weights that lie "
            f"inside a container, as {nested[0]!r:.200} does. Nothing was written. Save only the model's "
            "scope, with the same `files`."
        )
    if origin in _FOREIGN_ORIGINS:
        fault = f"they have the names and layouts of {origin}"
    elif origin is None and any(name.endswith("/kernel") for name in checkpoint):
        fault = "they have the names and layouts of Keras or flax"
    elif origin == "pytorch" and any(_is_component(name, checkpoint) for name in checkpoint):
        fault = "its quantised or sparse tensors would be written as their components"
    else:
        return
    raise FormatError(
        f"Cannot write {label_of(checkpoint)} as a folder: its config is for a loader of PyTorch's weights, "
        f"but {fault}. Nothing was written. Write them to a file, such as weights.safetensors, and read the "
        "other files from `Checkpoint.files`."
    )


def _is_component(name: str, checkpoint: Checkpoint) -> bool:
    """Tell whether a variable holds the integers of a quantised tensor, or the values of a sparse one."""
    tensor, _, leaf = name.rpartition("/")
    return leaf == "int_repr" or (leaf == "values" and f"{tensor}/size" in checkpoint)


def _with_dotted_keys(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with PyTorch's dots in the keys that join their scopes with slashes."""
    values = {standalone_entry(variable): variable for variable in hidden_variables(checkpoint)}
    for variable in checkpoint.values():
        entry = standalone_entry(variable)
        key = entry.key if "." in entry.key else entry.key.replace("/", ".")
        values[dataclasses.replace(entry, key=key)] = variable
    return with_entries(checkpoint, values, safetensors.ORIGIN)
