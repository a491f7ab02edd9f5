"""Finding the model within a training state, so that its folder has the model and leaves out the rest.

The model is the state_dict that a config of transformers, PEFT or diffusers describes. That config lies among
the version's files, at the top or in a folder such as model/.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge, join, relative_to, scopes_of
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    files_of,
    full_name_of,
    label_of,
    origin_of,
    scope_of,
    whole_of,
)
from weightsvc._checkpoint.nests import Leaf, nest_of
from weightsvc._formats import safetensors
from weightsvc._formats.folder_loaders import class_in_transformers, is_model_config, settings_in
from weightsvc._formats.model_folders import ADAPTER_CONFIG, CONFIG

# As in model/encoder.weight. A slash stands for a container around the state_dict, whose own keys have dots.
_NESTED_KEY = re.compile(r"([^.]+)/[^/]+\.")
# The name of a variable in an optimizer's state. The group that matches is the optimizer's scope.
_OF_OPTIMIZER = re.compile(
    r"(.+?)/param_groups/|(.+?)/state/.+/(?:exp_avg|exp_avg_sq|momentum_buffer|square_avg|step)\Z"
    r"|((?:[^/]+/)?(?:optim|optimizers?|optimizer_state\w*))/"
)
# Two configs of one model may differ in these, since a library sets them when it saves.
_SET_WHEN_SAVED = {
    "architectures", "dtype", "torch_dtype", "transformers_version", "_name_or_path", "_diffusers_version",
    "inference_mode", "auto_mapping", "base_model_name_or_path", "target_modules",
}  # fmt: skip


class Model(NamedTuple):
    """The part of a checkpoint that makes up its model."""

    scope: str
    # By their names within that scope.
    variables: dict[str, Variable]
    # By their paths in the model's folder.
    files: dict[str, Variable]


def model_in(checkpoint: Checkpoint) -> Model | None:
    """Return the model that a checkpoint has a config for, or None. Raise FormatError if that is unclear."""
    files = files_of(checkpoint)
    folders = _folders_with_config(files)
    if not folders:
        return None
    weights = _without_optimizers(checkpoint)
    state_dicts = _state_dicts_in(checkpoint, weights, folders)
    if "" in folders and state_dicts == [""]:
        return Model("", weights, files)

    # Beside a config at the top, one in a folder that is no scope belongs to something else.
    described = [folder for folder in folders if _within(state_dicts, folder) and folder]
    if not described:
        described = [""] if "" in folders else folders
    if len(described) > 1:
        raise FormatError(
            f"Cannot make a folder of {label_of(checkpoint)}: it holds several models, with configs in "
            f"{abridge(described)}. Nothing was written. Pull one with --scope, or save that scope as a "
            "version of its own."
        )
    [folder] = described
    candidates = _within(state_dicts, folder) or state_dicts
    if len(candidates) == 1 and not relative_to(folder, candidates[0]):
        candidates = _modules_for_config(checkpoint, candidates[0], _files_for(checkpoint, folder))
    if len(candidates) > 1:
        largest = max(reversed(candidates), key=lambda candidate: len(checkpoint.scope(candidate)))
        raise FormatError(
            f"Cannot make a folder of {label_of(checkpoint)}: its config may describe any of the scopes "
            f"{abridge(candidates)}. Nothing was written. Save it again with the config under the model's "
            f"scope, as files={{{join(largest, CONFIG)!r}: ...}}. To get them all, pull a file."
        )
    [scope] = candidates
    if relative_to(folder, scope) and scope:
        # The config describes one module of the state_dict, such as the network in a LightningModule.
        scope = folder
    others = [other for other in state_dicts if other != scope and relative_to(other, scope)]
    variables = {
        inner: variable
        for name, variable in weights.items()
        if (inner := relative_to(name, scope)) and not any(relative_to(name, other) for other in others)
    }
    return Model(scope, variables, _files_for(checkpoint, folder))


def _modules_for_config(checkpoint: Checkpoint, scope: str, files: Mapping[str, Variable]) -> list[str]:
    """Return the scopes that a config for a state_dict may describe. A LightningModule only holds a model."""
    nest, config = nest_of(checkpoint), settings_in(files.get(CONFIG))
    if not isinstance(nest, dict) or "pytorch-lightning_version" not in nest:
        return [scope]
    names = checkpoint.scope(scope)
    modules = sorted({join(scope, name.partition("/")[0]) for name in names if "/" in name})
    if modules and "_diffusers_version" in config:
        return modules
    # Several modules may be the body and the head that a class of transformers has under the same names.
    has_loader = ADAPTER_CONFIG in files or class_in_transformers(config)
    if has_loader and len(modules) == 1 and all("/" in name for name in names):
        return modules
    return [scope]


def _folders_with_config(files: Mapping[str, Variable]) -> list[str]:
    """Return the folders that have a model's config. One with weights of its own is a model apart."""
    with_weights = {path.rpartition("/")[0] for path in files if path.endswith((".safetensors", ".bin"))}
    folders = set()
    for path, file in files.items():
        folder, _, name = path.rpartition("/")
        if folder and folder in with_weights:
            continue
        if name == ADAPTER_CONFIG or (name == CONFIG and is_model_config(settings_in(file))):
            folders.add(folder)
    return sorted(folders)


def _without_optimizers(checkpoint: Checkpoint) -> dict[str, Variable]:
    matches = filter(None, map(_OF_OPTIMIZER.match, checkpoint))
    optimizers = tuple({f"{match[1] or match[2] or match[3]}/" for match in matches})
    return {name: variable for name, variable in checkpoint.items() if not name.startswith(optimizers)}


def _state_dicts_in(
    checkpoint: Checkpoint, weights: Mapping[str, Variable], folders: Collection[str]
) -> list[str]:
    """Return the scopes that hold a state_dict. The checkpoint itself is the scope ""."""
    found = set(_scopes_with_dotted_keys(nest_of(checkpoint), checkpoint))
    if not found and origin_of(checkpoint) != safetensors.ORIGIN:
        keys = (relative_to(variable.key, scope_of(checkpoint)) or "" for variable in weights.values())
        found = {match[1] for match in map(_NESTED_KEY.match, keys) if match}
    found &= scopes_of(weights) | {""}
    if found:
        # The state_dict of a single layer, such as a head, has no key with a dot.
        matrices = [name for name in weights if name.endswith("/weight") and len(weights[name].shape) > 1]
        apart = [name for name in matrices if not any(relative_to(name, scope) for scope in found)]
        return sorted(found | {name.removesuffix("/weight") for name in apart})
    # Only names are left to go by. Those of one model may start with "model/" too, beside "lm_head/".
    tops = {name.partition("/")[0] for name in weights if name.endswith(("/weight", ".weight"))}
    is_state = len(weights) < len(checkpoint) or (len(tops) == 1 and tops <= set(folders))
    return sorted(tops & scopes_of(weights) or [""]) if is_state else [""]


def _scopes_with_dotted_keys(nest: Any, checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the scope of each dict in a nest that has a variable under a key with a dot."""
    if isinstance(nest, list | tuple):
        nest = dict(enumerate(nest))
    if not isinstance(nest, dict):
        return
    is_found = False
    for key, value in nest.items():
        if not isinstance(value, Leaf):
            yield from _scopes_with_dotted_keys(value, checkpoint)
        elif not is_found and isinstance(key, str) and "." in key and value.kind != "python":
            variable = whole_of(checkpoint).get(value.name)
            name = None if variable is None else relative_to(full_name_of(variable), scope_of(checkpoint))
            if name and name.replace("/", ".").endswith(key.replace("/", ".")):
                is_found = True
                yield name[: -len(key)].rstrip("/.")


def _within(state_dicts: Collection[str], folder: str) -> list[str]:
    """Return the state_dicts that a config in this folder may describe, going by the folder's path."""
    if folder and folder in state_dicts:
        return [folder]
    inside = [scope for scope in state_dicts if not folder or relative_to(scope, folder)]
    return inside or [scope for scope in state_dicts if scope and relative_to(folder, scope)]


def _files_for(checkpoint: Checkpoint, folder: str) -> dict[str, Variable]:
    """Return the checkpoint's files, with those in the model's folder moved to the top."""
    outer: dict[str, Variable] = {}
    inner: dict[str, Variable] = {}
    for path, file in files_of(checkpoint).items():
        if within := relative_to(path, folder):
            inner[within] = file
        else:
            outer[path] = file
    for name in (CONFIG, ADAPTER_CONFIG):
        first, second = settings_in(outer.get(name)), settings_in(inner.get(name))
        shared = sorted(first.keys() & second.keys() - _SET_WHEN_SAVED)
        differing = [key for key in shared if first[key] != second[key]]
        if differing and (name == ADAPTER_CONFIG or is_model_config(first)):
            raise FormatError(
                f"Cannot make a folder of {label_of(checkpoint)}: {name} and {folder}/{name} differ in "
                f"{abridge(differing)}. Nothing was written. Pull it with --scope {folder}, or save it again "
                "with one config."
            )
    return outer | inner
