"""Laying out a checkpoint's folder, so that the loader which its files belong to can use it.

model_folders.py knows the same layouts from the other side, for reading.
"""

import dataclasses
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_NAME_BYTES
from weightsvc._base.names import MODEL_CONFIG, NEST, WEIGHTS_VARIANT, name_fault
from weightsvc._checkpoint.attachments import path_fault, stored_name
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    files_of,
    hidden_variables,
    label_of,
    marks_of,
    nbytes_of,
    origin_of,
    standalone_entry,
    whole_of,
)
from weightsvc._checkpoint.memory import Values, entries_for, with_entries
from weightsvc._checkpoint.nests import has_plain_values, nest_of
from weightsvc._checkpoint.partial import lacking_files
from weightsvc._checkpoint.reader import Entry
from weightsvc._formats import flax, keras, pytorch, safetensors, tensorflow
from weightsvc._formats.folder_keys import keys_for_loader
from weightsvc._formats.folder_loaders import settings_in
from weightsvc._formats.folder_model import Model, model_in
from weightsvc._formats.folder_vocabularies import vocabulary_files
from weightsvc._formats.format import Format
from weightsvc._formats.keras.archive import files_beside_weights
from weightsvc._formats.model_folders import ADAPTER_WEIGHTS, CONFIG, INDEX_SUFFIX, VARIANT_NAME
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


class Layout(NamedTuple):
    """What a folder gets."""

    # The variables under the keys that the loader looks for, and the files by their paths in the folder.
    weights: Checkpoint
    # Their path, or None for a frozen SavedModel, whose weights are inside its graph.
    path: str | None
    format: Format
    # The content of further files, by their paths.
    further_files: dict[str, bytes]
    # The variant that the weights came from, such as "fp16". `from_pretrained` finds them under that too.
    variant: str | None = None
    # Whether the rest of a training state is left out.
    is_only_model: bool = False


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
    return _for_hugging_face(checkpoint)._replace(further_files=vocabularies, variant=_variant_of(checkpoint))


def _variant_of(checkpoint: Checkpoint) -> str | None:
    stored = checkpoint.get(WEIGHTS_VARIANT)
    if stored is None or not 0 < nbytes_of(stored) <= MAX_NAME_BYTES:
        return None
    name = stored[...].tobytes().decode(errors="replace")
    return name if re.fullmatch(VARIANT_NAME, name) else None


def _for_saved_model(checkpoint: Checkpoint) -> Layout:
    from weightsvc._formats.tensorflow.saved_model import weights_for_graph

    weights = weights_for_graph(checkpoint)
    if weights is None:
        return Layout(checkpoint, None, tensorflow.FORMAT, {})
    return Layout(weights, "variables/variables.index", tensorflow.FORMAT, {})


def _for_hugging_face(checkpoint: Checkpoint) -> Layout:
    """Return the layout that `from_pretrained` expects."""
    files, origin = files_of(checkpoint), origin_of(checkpoint)
    if CONFIG in files and origin == "keras2-h5":
        return Layout(checkpoint, "tf_model.h5", keras.FORMAT, {})
    if CONFIG in files and origin == flax.ORIGIN:
        is_diffusers = "_diffusers_version" in settings_in(files[CONFIG])
        path = "diffusion_flax_model.msgpack" if is_diffusers else "flax_model.msgpack"
        return Layout(checkpoint, path, flax.FORMAT, {})

    model = model_in(checkpoint)
    if model is None and has_plain_values(nest_of(checkpoint)):
        return Layout(checkpoint, "model.pt", pytorch.FORMAT, {})
    if model is None:
        return Layout(checkpoint, _DEFAULT_WEIGHTS, safetensors.FORMAT, {})
    _check_is_for_pytorch(checkpoint, model)
    keyed, is_adapter = keys_for_loader(checkpoint, model)
    config = settings_in(model.files.get(CONFIG))
    if is_adapter:
        path = ADAPTER_WEIGHTS
    elif "_diffusers_version" in config:
        path = "diffusion_pytorch_model.safetensors"
    else:
        path = _path_named_in(config, checkpoint)
    is_only_model = len(model.variables) < len(checkpoint) or has_plain_values(nest_of(checkpoint))
    weights = _as_checkpoint(checkpoint, model, keyed)
    return Layout(weights, path, safetensors.FORMAT, {}, is_only_model=is_only_model)


def _path_named_in(config: dict[str, Any], checkpoint: Checkpoint) -> str:
    """Return the file from which transformers loads the weights, which its config may choose."""
    path = config.get("transformers_weights")
    if not isinstance(path, str):
        return _DEFAULT_WEIGHTS
    # It may name the index of shards. Their paths count from the top of the folder.
    one_file = path if "/" in path else path.removesuffix(INDEX_SUFFIX)
    if one_file != _DEFAULT_WEIGHTS and (path_fault(one_file) or not one_file.endswith(".safetensors")):
        raise FormatError(
            f"Cannot make a folder of {label_of(checkpoint)}: its {CONFIG} sets `transformers_weights` to "
            f"{path!r:.200}, which cannot name a file of safetensors. Nothing was written. Save it again "
            "with a config in `files` that lacks that setting."
        )
    return path


def _check_is_for_pytorch(checkpoint: Checkpoint, model: Model) -> None:
    """Raise if the weights are not what `from_pretrained` looks for. It would keep its random ones."""
    origin, names = origin_of(whole_of(checkpoint)), model.variables
    if origin in _FOREIGN_ORIGINS:
        fault = f"they have the names and layouts of {origin}"
    elif origin is None and any(name.endswith("/kernel") for name in names):
        fault = "they have the names and layouts of Keras or flax"
    elif origin == "pytorch" and any(_is_component(name, names) for name in names):
        fault = "its quantised or sparse tensors would be written as their components"
    else:
        return
    raise FormatError(
        f"Cannot make a folder of {label_of(checkpoint)}: its config is for a loader of PyTorch's weights, "
        f"but {fault}. Nothing was written. Write them to a file, such as weights.safetensors, and read the "
        "other files from `Checkpoint.files`."
    )


def _is_component(name: str, names: Container[str]) -> bool:
    """Tell whether a variable holds the integers of a quantised tensor, or the values of a sparse one."""
    tensor, _, leaf = name.rpartition("/")
    return leaf == "int_repr" or (leaf == "values" and f"{tensor}/size" in names)


def _as_checkpoint(checkpoint: Checkpoint, model: Model, keyed: Mapping[str, Variable]) -> Checkpoint:
    """Return a checkpoint that has only the model, with these keys and with the files of its folder."""
    replaced = {*files_of(checkpoint).values(), *files_of(checkpoint.scope(model.scope)).values()}
    hidden = [*hidden_variables(checkpoint.scope(model.scope)), *lacking_files(checkpoint)]
    values: dict[Entry, Values] = {}
    for variable in dict.fromkeys(hidden):
        if variable not in replaced and variable.name != NEST:
            values[standalone_entry(variable)] = variable
    values |= entries_for({stored_name(path): file for path, file in model.files.items()}, hidden=True)
    for key, variable in keyed.items():
        name = key.replace(".", "/")
        entry = dataclasses.replace(standalone_entry(variable), key=key, aliases=marks_of(variable))
        values[entry if name_fault(name) else dataclasses.replace(entry, name=name)] = variable
    return with_entries(checkpoint, values, safetensors.ORIGIN)
