"""The files of a version's folder, as `pull REF DIR/` writes them and as the server offers them.

folder_layout.py says which variables are the weights, and where their loader looks. This module adds the
shards and their index. What a shard holds depends only on its own variables, and where it ends only on the
keys and the sizes. So a shard that training has not touched is the same file in the next version.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.attachments import check_paths, folded
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, assets_of, dtype_of, files_of, label_of
from weightsvc._checkpoint.memory import original_of
from weightsvc._checkpoint.partial import Losses, describe
from weightsvc._formats import safetensors
from weightsvc._formats.fitting import fit
from weightsvc._formats.folder_layout import Layout, layout_of
from weightsvc._formats.folder_loaders import Loader, loader_of, reads_shards
from weightsvc._formats.model_folders import INDEX_SUFFIX
from weightsvc._formats.tensors import stored_bytes
from weightsvc._formats.virtual_files import VirtualFile

# The most bytes of values in one file, unless a single variable has more.
SHARD_BYTES = 2_000_000_000

_SUFFIX = ".safetensors"
# What loaders read from a file's metadata. The rest, such as a step, would differ between versions.
_METADATA_OF_LOADERS = ("_quantization_metadata", "lora_adapter_metadata", "tensor_names")
_FORMATS_OF_LOADERS = ("pt", "tf", "flax", "mlx")
# Estimates of the memory that a listing keeps in use, which includes the version's manifest.
_MEMORY_PER_VARIABLE = 2048
_STORED_BYTES_PER_BYTE_OF_MEMORY = 2048


class FolderPlan(NamedTuple):
    """A folder of which nothing has been read yet."""

    # Its `weights` lack the losses.
    layout: Layout
    # By path. One file may have two paths. The weights are among them only if they are safetensors.
    files: dict[str, VirtualFile]
    losses: Losses

    @property
    def path_to_write(self) -> str | None:
        """The path of weights that are not among the files, since only their format can write them."""
        return None if self.layout.format is safetensors.FORMAT else self.layout.path


class FolderListing(NamedTuple):
    """A folder that can be served whole."""

    files: dict[str, VirtualFile]
    loader: Loader | None
    # The bytes of memory that it keeps in use.
    footprint: int


def list_folder(checkpoint: Checkpoint) -> FolderListing:
    """Return the files of a version's folder. Raise FormatError if they cannot all be made on the fly."""
    plan = plan_folder(checkpoint, partial=True)
    if plan.path_to_write:
        raise FormatError(
            f"Cannot serve {label_of(checkpoint)} as a folder: its weights belong in {plan.path_to_write}, "
            "but only safetensors can be made while it is sent. Fetch it with `weightsvc pull`. If it is a "
            "model of transformers, PEFT or diffusers for PyTorch, save it with its config in `files`."
        )
    if plan.losses:
        raise FormatError(
            f"Cannot serve {label_of(checkpoint)} as a folder, which would lack {describe(plan.losses)}. "
            "Fetch the rest with `weightsvc pull --partial`, or save a version without those."
        )
    footprint = _MEMORY_PER_VARIABLE * (len(checkpoint) + len(plan.files))
    for file in plan.files.values():
        footprint += len(file.head) + file.size // _STORED_BYTES_PER_BYTE_OF_MEMORY
    loader = loader_of(plan.layout.weights, plan.layout.path)
    return FolderListing(dict(sorted(plan.files.items())), loader, footprint)


def plan_folder(checkpoint: Checkpoint, *, partial: bool) -> FolderPlan:
    """Return what a checkpoint's folder holds. Raise FormatError if it cannot have one."""
    check_paths(files_of(checkpoint))
    layout = layout_of(checkpoint)
    stored = files_of(layout.weights)
    losses: Losses = {}
    if layout.path:
        in_files = assets_of(layout.weights).values()
        weights, losses = fit(layout.weights, layout.format, partial=partial, elsewhere=in_files)
        layout = layout._replace(weights=weights)

    made = {path: VirtualFile(content) for path, content in layout.further_files.items()}
    if layout.format is safetensors.FORMAT:
        made |= _files_of_weights(layout)
    needed = {folded(path) for path in (layout.path or "", *made)}
    if taken := needed.intersection(map(folded, stored)):
        raise FormatError(
            f"Cannot make a folder of {label_of(checkpoint)}: the model itself needs the path of its file "
            f"{min(taken)!r}. Nothing was written. Save it again with another path in `files`."
        )
    files = {path: VirtualFile(b"", [original_of(variable)]) for path, variable in stored.items()}
    return FolderPlan(layout, files | made, losses)


def _files_of_weights(layout: Layout) -> dict[str, VirtualFile]:
    """Return one safetensors file or the shards with their index, by path."""
    assert layout.path
    weights, path = layout.weights, layout.path
    by_key = safetensors.keyed_variables(weights)
    groups = _in_shards(by_key)
    metadata = _metadata_for_loaders(weights.metadata)
    if path.endswith(INDEX_SUFFIX) or (len(groups) > 1 and reads_shards(weights, path)):
        stem = path.removesuffix(INDEX_SUFFIX).removesuffix(_SUFFIX)
        names = [f"{stem}-{number + 1:05}-of-{len(groups):05}{_SUFFIX}" for number in range(len(groups))]
        shards = dict(zip(names, groups, strict=True))
        files = {name: safetensors.file_of(group, metadata) for name, group in shards.items()}
        path = stem + _SUFFIX + INDEX_SUFFIX
        files[path] = _index_of(shards)
    else:
        in_order = {key: variable for group in groups for key, variable in group.items()}
        files = {path: safetensors.file_of(in_order, metadata)}

    if layout.variant:
        start, _, suffix = path.rpartition(".")
        variant_path = f"{start}.{layout.variant}.{suffix}"
        if folded(variant_path) not in map(folded, files_of(weights)):
            files[variant_path] = files[path]
    return files


def _in_shards(by_key: Mapping[str, Variable]) -> list[dict[str, Variable]]:
    """Group the variables in the order of their keys, which is the same whatever wrote the version."""
    shards: list[dict[str, Variable]] = [{}]
    filled = 0
    for key in sorted(by_key, key=_with_numbers_in_order):
        size = _size_of(by_key[key])
        if shards[-1] and filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][key] = by_key[key]
        filled += size
    return shards


def _with_numbers_in_order(key: str) -> tuple[str, str]:
    """Return what sorts layer 2 before layer 10, so that layers which are frozen together share shards."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(10), key), key


def _size_of(variable: Variable) -> int:
    return stored_bytes(dtype_of(variable), variable.shape)


def _index_of(shards: Mapping[str, Mapping[str, Variable]]) -> VirtualFile:
    total_size = sum(_size_of(variable) for shard in shards.values() for variable in shard.values())
    weight_map = {key: name for name, shard in shards.items() for key in shard}
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return VirtualFile(json.dumps(index, indent=2).encode() + b"\n")


def _metadata_for_loaders(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = list(_METADATA_OF_LOADERS)
    if isinstance(listed := metadata.get("tensor_names"), str):
        # torchao describes each of its tensors under that tensor's key, and lists those keys as JSON.
        keys += sorted(metadata.keys() & set(re.findall('"([^"]+)"', listed)))
    kept = {key: metadata[key] for key in keys if isinstance(metadata.get(key), str)}
    stated_format = metadata.get("format")
    return {"format": stated_format if stated_format in _FORMATS_OF_LOADERS else "pt", **kept}
