"""RegistryReader: any source as a storage from which torch.distributed.checkpoint loads.

Each variable is reported as one chunk, so the planner asks for exactly the boxes that a rank holds. The
planner unpickles what is no tensor. It gets only pickles that were made here, of data that runs no code.
"""

import dataclasses
import io
import os
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    ReadItem,
    StorageReader,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from weightsvc import _sources
from weightsvc._base.errors import ConflictError, FormatError, MismatchError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    is_quantised,
    itemsize_of,
    label_of,
)
from weightsvc._checkpoint.dtypes import can_cast
from weightsvc._checkpoint.flattened import Path
from weightsvc._checkpoint.nests import Foreign, leaves_of
from weightsvc._frameworks.capture import open_source
from weightsvc._frameworks.dcp.keys import Stored, flat_keys_of
from weightsvc._frameworks.nests.objects import is_optimizer_state
from weightsvc._frameworks.nests.stored import stored_part
from weightsvc._frameworks.torch import tensors
from weightsvc._frameworks.torch.distributed import local_box_of
from weightsvc._frameworks.torch.filling import Target, fill_tensors
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.refs import parse_ref
from weightsvc._restore.scopes import Address

# A planner may make a tensor for each item that it is asked to resolve, so it is asked for this much at once.
_RESOLVED_BYTES = 64 * MIB


class _Opened(NamedTuple):
    """What a rank tells the coordinator of the version that it has opened."""

    asked_for: str
    version: str
    digest: str
    # A digest of all that the rank's plan depends on.
    form: bytes


class RegistryReader(StorageReader):  # type: ignore[misc]
    """Lets `torch.distributed.checkpoint.load` read a version or any other source.

    Each rank reads only its own slices. Ranks that name one tag load one version, even if the tag moves
    meanwhile. No code from the source is run. The source is opened anew for each load.

    Args:
        source: A ref, a path, a URL, a Checkpoint or a mapping. `load(checkpoint_id=...)` replaces it.
    """

    _checkpoint: Checkpoint
    _stored: dict[str, Stored]

    def __init__(self, source: _sources.Source | None = None) -> None:
        self._source = source
        self._failure: Exception | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._source = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike) and bool(os.fspath(checkpoint_id))

    def read_metadata(self) -> Metadata:
        try:
            self._open(self._source)
        except Exception as error:
            # `load` would turn the error into an AssertionError. The next call that it makes raises it.
            self._failure = error
            return _Unreadable(error)
        self._failure = None
        described = {key: _description_of(each) for key, each in self._stored.items()}
        return Metadata(described, {key: each.path for key, each in self._stored.items()})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure:
            raise self._failure

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        ref, digest = self._checkpoint.ref, self._checkpoint.digest
        if not (isinstance(self._source, str) and ref and digest):
            return plan
        # Ranks may know one server by different addresses.
        asked_for, version = self._source.rpartition("/")[2], ref.rpartition("/")[2]
        form = [(key, _description_of(each)) for key, each in self._stored.items()]
        opened = _Opened(asked_for, version, digest, digest_of(ascii(sorted(form)).encode()))
        return dataclasses.replace(plan, storage_data=opened)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Give all ranks that asked for one ref the version that the first of them has opened."""
        firsts: dict[str, _Opened] = {}
        agreed = []
        for plan in plans:
            opened = plan.storage_data
            if isinstance(opened, _Opened):
                first = firsts.setdefault(opened.asked_for, opened)
                if first.form != opened.form:
                    raise ConflictError(
                        f"The ranks opened {first.version} and {opened.version}, whose variables differ. "
                        "Nothing was changed. If the tag has just moved, load again. Otherwise check that "
                        "all ranks use one registry."
                    )
                plan = dataclasses.replace(plan, storage_data=first)
            agreed.append(plan)
        return agreed

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        agreed = plan.storage_data
        if isinstance(agreed, _Opened) and agreed.digest != self._checkpoint.digest:
            self._checkpoint.close()
            self._open(str(dataclasses.replace(parse_ref(self._source), selector=f"@{agreed.digest}")))
        with self._checkpoint:
            self._load(plan.items, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _open(self, source: _sources.Source | None) -> None:
        if source is None:
            raise FormatError("RegistryReader needs a source: pass it one, or pass `load` a `checkpoint_id`.")
        self._checkpoint = open_source(source)
        self._stored = flat_keys_of(self._checkpoint)

    def _load(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        """Check all that can be checked, and then give the planner its tensors and its other values."""
        live = getattr(planner, "state_dict", {})
        of_tensors: list[ReadItem] = []
        of_values: list[ReadItem] = []
        for item in items:
            variable, present = self._stored_for(item).variable, live.get(item.dest_index.fqn)
            if item.type == LoadItemType.TENSOR:
                of_tensors.append(item)
            elif variable is not None and isinstance(present, torch.Tensor):
                of_tensors += _as_items_of_tensor(item, variable, present)
            else:
                of_values.append(item)
        for item in of_tensors:
            self._check_dtype(item, live.get(item.dest_index.fqn))
            _check_is_a_box(item, live.get(item.dest_index.fqn))
        if isinstance(planner, DefaultLoadPlanner) and not planner.allow_partial_load:
            self._check_optimizers(planner.original_state_dict, ())
        values = self._read_values(of_values, live)

        for batch in batches(of_tensors, self._bytes_of, _RESOLVED_BYTES):
            targets = [
                Target(self._variable_for(item), _box_of(item), planner.resolve_tensor(item).detach())
                for item in batch
            ]
            fill_tensors(targets)
            for item, target in zip(batch, targets, strict=True):
                planner.commit_tensor(item, target.tensor)
        for item, value in zip(of_values, values, strict=True):
            _hand_over(value, item, planner)

    def _stored_for(self, item: ReadItem) -> Stored:
        return self._stored[item.storage_index.fqn]

    def _variable_for(self, item: ReadItem) -> Variable:
        variable = self._stored_for(item).variable
        assert variable is not None
        return variable

    def _bytes_of(self, item: ReadItem) -> int:
        return int(item.lengths.numel()) * itemsize_of(self._variable_for(item))

    def _check_dtype(self, item: ReadItem, present: Any) -> None:
        """Raise unless a tensor may take its variable. Other dtypes are converted, as by PyTorch's reader."""
        variable = self._variable_for(item)
        if not isinstance(present, torch.Tensor) or tensors.dtype_of(present) == dtype_of(variable):
            return
        if is_quantised(variable) or not can_cast(dtype_of(variable), tensors.dtype_of(present)):
            raise MismatchError(
                f"Cannot load {item.dest_index.fqn!r}, which is {tensors.dtype_of(present)}: the values of "
                f"{dtype_of(variable)} in {label_of(self._checkpoint)} would lose their meaning. Give the "
                "tensor that dtype."
            )

    def _check_optimizers(self, node: Any, path: Path) -> None:
        """Raise if an optimizer has no state yet and the source has some, which the planner passes over."""
        if is_optimizer_state(node) and not node["state"]:
            scope = ".".join(map(str, (*path, "state")))
            if any(key.startswith(f"{scope}.") for key in self._stored):
                raise MismatchError(
                    f"{label_of(self._checkpoint)} has values under {scope!r}, but that optimizer has no "
                    "state yet into which to load them. Use `weightsvc.restore_tree`. If the state was saved "
                    "from PyTorch's `get_state_dict`, you can also load into what that returns."
                )
        elif isinstance(node, Mapping | list):
            for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
                self._check_optimizers(value, (*path, key))

    def _read_values(self, items: list[ReadItem], live: Mapping[str, Any]) -> list[Any]:
        """Read the values that are no tensors, in one batch."""
        nests = [self._stored_for(item).nest for item in items]
        present = [live.get(item.dest_index.fqn) for item in items]
        part = stored_part(nests, Address(self._checkpoint, ""), present)
        for item, nest in zip(items, part.nest, strict=True):
            for leaf in leaves_of(nest):
                if isinstance(leaf, Foreign):
                    raise MismatchError(
                        f"Cannot load {item.storage_index.fqn!r}: {label_of(self._checkpoint)} has a "
                        f"{leaf.class_name} there, which only its own code could rebuild. Leave that key out."
                    )
        return list(part.read({}))


class _Unreadable(Metadata):  # type: ignore[misc]
    """The metadata of a source that could not be opened. Looking into it raises the error that says why."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    @property
    def state_dict_metadata(self) -> Any:
        raise self._error


def _description_of(stored: Stored) -> TensorStorageMetadata | BytesStorageMetadata:
    if stored.variable is None or not stored.is_tensor:
        return BytesStorageMetadata()
    return _as_one_chunk(stored.variable)


def _as_one_chunk(variable: Variable) -> TensorStorageMetadata:
    size = torch.Size(variable.shape)
    properties = TensorProperties(getattr(torch, dtype_of(variable)))
    return TensorStorageMetadata(properties, size, [ChunkStorageMetadata(torch.Size([0] * len(size)), size)])


def _box_of(item: ReadItem) -> Box:
    return Box(tuple(item.storage_offsets), tuple(item.lengths))


def _check_is_a_box(item: ReadItem, present: Any) -> None:
    """Raise if this rank's part of a DTensor has gaps. The planner would take it for a box."""
    if tensors.is_distributed(present) and any(hasattr(each, "split_factor") for each in present.placements):
        local_box_of(present, item.dest_index.fqn)


def _as_items_of_tensor(item: ReadItem, variable: Variable, tensor: Any) -> list[ReadItem]:
    """Plan an item again, for a tensor that is to take what was saved as an array or as a number."""
    key = item.dest_index.fqn
    plan = create_default_local_load_plan({key: tensor}, Metadata({key: _as_one_chunk(variable)}))
    return [dataclasses.replace(each, storage_index=item.storage_index) for each in plan.items]


def _hand_over(value: Any, item: ReadItem, planner: LoadPlanner) -> None:
    """Put a value that is no tensor into the state_dict."""
    key = item.dest_index.fqn
    if callable(value):
        # It is the state_dict's own function, for which the source has only a place.
        return
    place = None
    if isinstance(planner, DefaultLoadPlanner) and planner.flatten_state_dict:
        place = _place_behind_other_keys(planner.original_state_dict, planner.mappings[key])
    if place:
        # The planner would turn a key such as 0 into "0", and so store the value beside the old one.
        container, last = place
        container[last] = value
        return
    pickled = io.BytesIO()
    torch.save(value, pickled)
    pickled.seek(0)
    planner.load_bytes(item, pickled)


def _place_behind_other_keys(root: Any, path: Path) -> tuple[MutableMapping[Any, Any], Any] | None:
    """Return the container and the key at the end of a path, if one of its steps stands for no text."""
    container, node, keys = root, root, []
    for step in path:
        container = node
        key = step
        if isinstance(container, Mapping) and step not in container:
            key = next((each for each in container if str(each) == step), step)
        keys.append(key)
        node = container[key]
    return None if tuple(keys) == path else (container, keys[-1])
