"""The HDF5 layout of Keras 2.

A group lists its layers in `layer_names`, and each layer's group lists its datasets in `weight_names`. That
group is the root after `save_weights`, and `model_weights` after `save`.
"""

import json
import re
from typing import Any

import h5py
import numpy as np

from weightsvc._base.errors import CorruptionError
from weightsvc._base.names import KERAS_LAYOUT, KERAS_SCOPE, join
from weightsvc._formats.headers import decode
from weightsvc._formats.keras.hdf5 import Contents, Description, resolve
from weightsvc._io.files import File

ORIGIN = "keras2-h5"

# Attributes of the root that hold JSON.
CONFIGS = ("model_config", "training_config")
# Attributes that say what wrote the file. Keras goes by them to convert old weights.
PROVENANCE = ("keras_version", "backend")
# All the attributes that `describe` keeps.
ATTRIBUTES = re.compile("|".join([*CONFIGS, *PROVENANCE, "(layer|weight)_names[0-9]*"]))
_MODEL_WEIGHTS = "model_weights"
_OPTIMIZER_WEIGHTS = "optimizer_weights"
# The group of the weights that the model owns itself, outside any layer.
_TOP_LEVEL_WEIGHTS = "top_level_model_weights"


def recognises(contents: Contents) -> bool:
    return _weights_root(contents) is not None


def describe(contents: Contents, file: File) -> Description:
    """Name each weight after its layer, and keep what writing the file again will need."""
    root = _weights_root(contents)
    assert root is not None
    layers = _names_attribute(contents.groups[root], "layer_names", file)
    # The scope for the weights of each group.
    scopes = {resolve(root, layer): layer for layer in layers}
    if join(root, _TOP_LEVEL_WEIGHTS) in contents.groups:
        scopes.setdefault(join(root, _TOP_LEVEL_WEIGHTS), "")
    if _OPTIMIZER_WEIGHTS in contents.groups:
        scopes.setdefault(_OPTIMIZER_WEIGHTS, _OPTIMIZER_WEIGHTS)

    names: dict[str, str] = {}
    weight_names: dict[str, list[str]] = {}
    for group, scope in scopes.items():
        if group not in contents.groups:
            raise _missing(f"the layer {scope!r}", file)
        weight_names[group] = _names_attribute(contents.groups[group], "weight_names", file)
        for weight in weight_names[group]:
            key = resolve(group, weight)
            if key not in contents.datasets:
                raise _missing(f"the weight {key!r}", file)
            names[key] = scope_name(scope, weight)
    # Whatever else was put into the file is kept, under its path.
    names |= {key: key for key in sorted(contents.datasets) if key not in names}

    # Keras loads by position, so the order of the layers and of their weights must be kept.
    layout = {"root": root, "layer_names": layers, "weight_names": weight_names}
    for group in ("", root):
        layout |= {name: decode(text) for name, text in _texts(contents.groups[group], PROVENANCE).items()}
    configs = {join(KERAS_SCOPE, name): text for name, text in _texts(contents.groups[""], CONFIGS).items()}
    return Description(ORIGIN, names, {**configs, KERAS_LAYOUT: json.dumps(layout).encode()})


def scope_name(scope: str, weight: str) -> str:
    """Return the variable's name for an entry of `weight_names`, which may start with its layer's or not."""
    name = weight.removesuffix(":0")
    return name if f"{name}/".startswith(f"{scope}/") else join(scope, name)


def _weights_root(contents: Contents) -> str | None:
    """Return the path of the group that lists the layers, or None if no group does."""
    for path in ("", _MODEL_WEIGHTS):
        group = contents.groups.get(path)
        if group is not None and ("layer_names" in group.attrs or "layer_names0" in group.attrs):
            return path
    return None


def _names_attribute(group: h5py.Group, name: str, file: File) -> list[str]:
    """Read a list of names, which Keras spreads over `name0`, `name1`... when it outgrows one attribute."""
    attributes = []
    if name in group.attrs:
        attributes.append(name)
    else:
        while f"{name}{len(attributes)}" in group.attrs:
            attributes.append(f"{name}{len(attributes)}")
    names = []
    for attribute in attributes:
        # The items are checked and not the dtype, since Keras writes an empty list as an array of floats.
        for item in np.ravel(group.attrs[attribute]).tolist():
            text = _as_bytes(item)
            if text is None:
                raise CorruptionError(f"The {name} of {group.name!r} in {file} are not text. Save it again.")
            names.append(decode(text))
    return names


def _texts(group: h5py.Group, names: tuple[str, ...]) -> dict[str, bytes]:
    """Return those of the named attributes that the group has as text."""
    return {name: text for name in names if (text := _as_bytes(group.attrs.get(name))) is not None}


def _as_bytes(value: Any) -> bytes | None:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return bytes(value) if isinstance(value, bytes) else None


def _missing(what: str, file: File) -> CorruptionError:
    return CorruptionError(f"{file} lists {what} but lacks it. Its save did not finish: save it again.")
