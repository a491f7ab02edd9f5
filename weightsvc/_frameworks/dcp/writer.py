"""RegistryWriter: a version as the storage to which torch.distributed.checkpoint saves.

The coordinator begins an upload, and each rank sends the boxes that the planner has dealt to it, as
_registry/shares.py describes. Values that are no tensors go to the coordinator. It puts the nest together
again, stores that as `save` would, and commits.
"""

import dataclasses
import io
import os
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from weightsvc._base.errors import FormatError, MismatchError, WeightsvcError
from weightsvc._base.names import FLATTENED, check_name, check_unreserved
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Checkpoint, hidden_variables, sources_of, standalone_entry
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.dtypes import DTYPES, Array
from weightsvc._checkpoint.flattened import Path, unflattened
from weightsvc._checkpoint.memory import Values, checkpoint_from_entries, checkpoint_from_values, entries_for
from weightsvc._checkpoint.partial import leave_out, unreadable_in
from weightsvc._checkpoint.reader import Entry, PartReader
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats.model_folders import with_files
from weightsvc._formats.pytorch.reader import ORIGIN
from weightsvc._frameworks.capture import capture
from weightsvc._frameworks.nests.walking import NestWalk, name_clash
from weightsvc._frameworks.torch.modules import box_of
from weightsvc._frameworks.torch.tensors import dtype_of, view_of
from weightsvc._registry.refs import Ref, parse_target
from weightsvc._registry.shares import Upload, begin_upload, commit_shares, send_share
from weightsvc._sources import Files, Parents, as_parents, backend_for, list_parents

_LABEL = "the state_dict given"
# The upload of the save that this thread is in.
_announced: ContextVar[Upload | None] = ContextVar("announced_upload", default=None)


class _Announcement:
    """Tells a rank the upload at the moment that its plan arrives there, and is unpickled.

    The plan itself cannot, since a planner that caches plans replaces it with that of an earlier save.
    """

    def __init__(self, upload: Upload) -> None:
        self._upload = upload

    def __reduce__(self) -> tuple[Any, ...]:
        return _announce, (self._upload,)


def _announce(upload: Upload | None) -> None:
    _announced.set(upload)


@dataclasses.dataclass
class _Written:
    """What a rank hands to the coordinator."""

    share: bytes
    # The dtype and the whole shape of each tensor of which it was dealt a box, by key.
    tensors: dict[str, tuple[torch.dtype, torch.Size]]
    # The other values that it was dealt, as `torch.save` wrote them.
    pickles: dict[str, bytes]


class RegistryWriter(StorageWriter):  # type: ignore[misc]
    """Lets `torch.distributed.checkpoint.save` and `async_save` store a version.

    Each rank sends only its own shards to the registry. Nothing is visible until all have done so. What those
    functions return has the new version's ref, such as "run:7", as `storage_meta.checkpoint_id`.

    Args:
        target: "model", or "model:tag" to move that tag too; either may follow a server's URL.
            `save(checkpoint_id=...)` replaces it.
        metadata, files, parents, partial: As for `weightsvc.save`. Those of the coordinator count.
    """

    def __init__(
        self,
        target: str | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Files = None,
        parents: Parents = None,
        partial: bool = False,
    ) -> None:
        self._metadata = check_metadata({} if metadata is None else metadata)
        self._files = {} if files is None else files
        # The writer may be pickled into another process, which a Checkpoint cannot be.
        self._parents: list[Any] = []
        for parent in () if parents is None else list_parents(parents):
            self._parents += sources_of(parent) if isinstance(parent, Checkpoint) else [parent]
        self._partial = partial
        self._target: Ref | None = None
        self.reset(target)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._target = parse_target(checkpoint_id)
            self._backend = backend_for(self._target.server)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        try:
            parse_target(checkpoint_id)
        except WeightsvcError:
            return False
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        _announce(None)
        self._require_target()
        has_other_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_other_ranks and not kwargs.get("use_collectives", True):
            raise FormatError(
                "RegistryWriter cannot save with use_collectives=False: no rank would know when all shards "
                "are stored. Leave that argument out."
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Begin the upload, and tell all ranks."""
        # A file that is missing should be found before the weights are sent.
        with_files(checkpoint_from_values({}), self._files)
        parents = as_parents(self._backend, self._parents)
        upload = begin_upload(self._backend, self._require_target().model, parents)
        _announce(upload)
        return [dataclasses.replace(plan, storage_data=_Announcement(upload)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Send this rank's boxes. The one result stands for all of them."""
        upload = self._require_upload()
        boxes: list[tuple[WriteItem, Any]] = []
        written = _Written(b"", {}, {})
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                written.pickles[item.index.fqn] = data.getvalue()
            elif item.tensor_data:
                boxes.append((item, data))
                written.tensors[item.index.fqn] = data.dtype, item.tensor_data.size
        written.share = send_share(self._backend, upload, Checkpoint(_BoxReader(boxes)))
        size = sum(tensor.nbytes for _, tensor in boxes)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(upload.model), size, written)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Store the rest of the nest and the files, and commit the version."""
        upload = self._require_upload()
        by_rank: list[_Written] = [result.storage_data for of_rank in results for result in of_rank]
        rest = with_files(_all_but_boxes(metadata, by_rank), self._files)
        rest = leave_out(rest, unreadable_in(rest), "save", partial=self._partial)
        # The first share decides the order of the variables, and their keys.
        shares = [send_share(self._backend, upload, rest), *(written.share for written in by_rank)]
        tag = self._require_target().selector
        version = commit_shares(self._backend, upload, shares, tag, self._metadata, ORIGIN)
        metadata.storage_meta = StorageMeta(f"{upload.model}:{version.number}")

    def _require_target(self) -> Ref:
        if self._target is None:
            raise FormatError("RegistryWriter needs a target: pass it one, or pass `save` a `checkpoint_id`.")
        return self._target

    def _require_upload(self) -> Upload:
        upload, model = _announced.get(), self._require_target().model
        if upload is None or upload.model != model:
            raise MismatchError(
                f"Cannot save to {model!r}: the coordinator saves somewhere else. The shards of all ranks "
                "make one version, so give each rank a RegistryWriter for the same model."
            )
        return upload


class _BoxReader(PartReader):
    """The variables of which this rank writes boxes. Values leave their device a few at a time."""

    def __init__(self, boxes: Iterable[tuple[WriteItem, Any]]) -> None:
        self._tensors: dict[str, dict[Box, Any]] = {}
        entries: dict[str, Entry] = {}
        devices = set()
        for item, tensor in boxes:
            entry, box = _entry_and_box(item, tensor)
            if entries.setdefault(entry.name, entry).key != entry.key:
                raise name_clash(entry.name)
            of_entry = self._tensors.setdefault(entry.name, {})
            if tensor.numel():
                of_entry[box] = tensor.detach()
                devices.add(tensor.device)
        with_parts = [
            dataclasses.replace(entries[name], parts=tuple(self._tensors[name])) for name in entries
        ]
        super().__init__(_LABEL, with_parts)
        # Other threads read the tensors, and their streams would not wait for the work of this one's.
        for device in devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        tensor = self._tensors[entry.name][entry.parts[part]]
        # An upload asks only for consecutive positions.
        out[...] = view_of(tensor[tuple(slice(positions[0], positions[-1] + 1) for positions in selection)])


def _entry_and_box(item: WriteItem, tensor: Any) -> tuple[Entry, Box]:
    """Return the whole variable of an item, as yet with no parts, and the item's box. Check the tensor."""
    key, described = item.index.fqn, item.tensor_data
    assert described is not None
    name = check_unreserved(check_name(with_slashes(key)))
    box_of(tensor, key, _LABEL)
    if tensor.is_meta:
        raise MismatchError(f"Cannot save {key!r}: it is on the meta device, and has no values.")
    if dtype_of(tensor) not in DTYPES:
        raise FormatError(f"Cannot save {key!r}: the dtype {dtype_of(tensor)} is not supported.")
    box = Box(tuple(described.chunk.offsets), tuple(described.chunk.sizes))
    if tuple(tensor.shape) != box.shape and (tensor.numel() or 0 not in box.shape):
        raise MismatchError(
            f"Cannot save {key!r}: this rank's shard has the shape {tuple(tensor.shape)}, where the planner "
            f"expects {box.shape}."
        )
    return Entry(name, key, dtype_of(tensor), tuple(described.size), ()), box


def _path_of(key: str, recorded: object) -> Path:
    """Return the path of a key in the nest. A planner of the user's own may record anything, or nothing."""
    if isinstance(recorded, tuple) and ".".join(map(str, recorded)) == key:
        return recorded
    return (key,)


def _all_but_boxes(metadata: Metadata, by_rank: Iterable[_Written]) -> Checkpoint:
    """Return the whole state as `save` would store it, except that the planner's tensors have no parts."""
    values: dict[str, Any] = {}
    stand_ins = set()
    for written in by_rank:
        for key, (dtype, size) in written.tensors.items():
            if key not in values:
                values[key] = torch.empty(size, dtype=dtype, device="meta")
                stand_ins.add(id(values[key]))
        for key, pickled in written.pickles.items():
            # These are the live objects of this very run, which its collectives have pickled already.
            values[key] = torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=False)
    if not values:
        raise FormatError(f"There is nothing to save: {_LABEL} is empty.")
    # The default planner records the path of each key, in the order of the state_dict.
    paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
    keys = [key for key in {**paths, **values} if key in values]
    placed = [(_path_of(key, paths.get(key)), values[key]) for key in keys]
    # PyTorch has already replaced objects with their state, whose keys the user does not choose.
    walk = NestWalk(unflattened(placed, torch.is_tensor, _clash_at), any_keys=True)

    order = {name: position for position, name in enumerate(walk.members)}
    entries: dict[Entry, Values] = {}
    for name, member in list(walk.members.items()):
        if id(member.value) in stand_ins:
            entries[Entry(name, member.key, dtype_of(member.value), tuple(member.value.shape), ())] = ()
            del walk.members[name]
    plain = capture(walk)
    entries |= {standalone_entry(each): each for each in (*plain.values(), *hidden_variables(plain))}
    entries |= entries_for({FLATTENED: np.zeros(0, np.uint8)}, hidden=True)
    in_order = sorted(entries, key=lambda entry: order.get(entry.name, len(order)))
    return checkpoint_from_entries(_LABEL, {entry: entries[entry] for entry in in_order})


def _clash_at(path: Path) -> FormatError:
    return FormatError(f"Cannot save {path}: the ranks have values of different kinds on that path.")
