"""The safetensors files that torch.distributed.checkpoint's HuggingFaceStorageWriter writes.

With `save_distributed=True`, each rank writes its shards under the keys of the whole tensors, and records
their offsets in the header. Each shard becomes a part. No file records the shapes of the whole tensors or the
number of ranks, so a rank that is missing shows only in the files' names, or in what lies beside them.
"""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from weightsvc._base.errors import CorruptionError, FormatError, LimitError, NotFoundError
from weightsvc._base.limits import MAX_DISTRIBUTED_CHUNKS
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault
from weightsvc._checkpoint.dtypes import VARIANT
from weightsvc._checkpoint.reader import check_count, check_size
from weightsvc._formats.headers import parse_object, read_whole
from weightsvc._formats.pytorch.reader import is_from_torch_save
from weightsvc._formats.shards import TOKEN_TABLE, file_named_by
from weightsvc._formats.tensors import Tensor, Values, stored_bytes
from weightsvc._io.files import File, Folder

# The groups are the rank, if the save was distributed, the file's number and the highest such number.
_NAME = re.compile(r"(?:shard-([0-9]{5})-)?model-([0-9]{5})-of-([0-9]{5})\.safetensors")
_INDEX = "model.safetensors.index.json"
# The folder of the ranks' files, if the writer also joined them in the folder above.
_SHARDED = "sharded"
_VOCABULARY_SIZE = re.compile(rb'"vocab_size"\s*:\s*([0-9]{1,18})')
# The way on if files only seem to be missing.
_IF_COMPLETE = (
    "If none is missing, load them with HuggingFaceStorageReader, and save them with FileSystemWriter."
)
# The record with which a zip archive ends, and its size.
_END_OF_ZIP, _END_OF_ZIP_BYTES = b"PK\x05\x06", 22


class _Name(NamedTuple):
    """The numbers in the name of a rank's file. They count from 1."""

    rank: int
    number: int
    last_number: int

    def __str__(self) -> str:
        return f"shard-{self.rank:05}-model-{self.number:05}-of-{self.last_number:05}.safetensors"


def _parse_name(name: str) -> _Name | None:
    match = _NAME.fullmatch(name)
    if match is None or match[1] is None:
        return None
    parsed = _Name(*map(int, match.groups()))
    return parsed if parsed.rank > 0 and 0 < parsed.number <= parsed.last_number else None


# Finding the files.


def first_file(file: File) -> File | None:
    """Return the first file of the first rank, or None if `file` is no rank's."""
    name = _parse_name(file.name)
    if name is None:
        return None
    for number in range(1, name.last_number + 1):
        if first := file.folder.file(str(name._replace(rank=1, number=number))):
            return first
    raise _missing(file, name._replace(rank=1))


def all_files(file: File) -> list[File]:
    """Return the files of all ranks, or none if `file` is no rank's. Raise if a rank or a number has none."""
    name = _parse_name(file.name)
    if name is None:
        return []
    names = _names_beside(file, name)
    ranks, numbers = {each.rank for each in names}, {each.number for each in names}
    if ranks == {1}:
        raise NotFoundError(
            f"{file} holds the first rank's shards, and the files of other ranks are missing. Copy them too. "
            "If there was only one rank, take 'shard-00001-' out of the files' names."
        )
    if absent := set(range(1, max(ranks, default=1) + 1)) - ranks:
        raise _missing(file, name._replace(rank=min(absent)))
    if absent := set(range(1, name.last_number + 1)) - numbers:
        raise _missing(file, name._replace(number=min(absent)))
    if absent_names := _names_told_of(file.folder, name.last_number) - set(names):
        raise _missing(file, min(absent_names))
    return [file_named_by(file, str(each), "a rank's shards", follow_links=True) for each in names]


def _names_beside(file: File, name: _Name) -> list[_Name]:
    if file.folder.can_list:
        listed = filter(None, map(_parse_name, file.folder.names()))
        return [each for each in listed if each.last_number == name.last_number]
    names: list[_Name] = []
    for rank in itertools.count(1):
        possible = (_Name(rank, number + 1, name.last_number) for number in range(name.last_number))
        found = [each for each in possible if file.folder.file(str(each))]
        if not found:
            break
        names += found
    return names


def _names_told_of(folder: Folder, last_number: int) -> set[_Name]:
    """Return the ranks' files of which a folder has any trace, such as a checksum or an unfinished copy."""
    if not folder.can_list:
        return set()
    matches = filter(None, map(_NAME.search, [*folder.names(), *folder.not_fetched()]))
    names = filter(None, (_parse_name(match[0]) for match in matches))
    return {name for name in names if name.last_number == last_number}


def _missing(file: File, name: _Name) -> NotFoundError:
    return NotFoundError(
        f"{file} holds one rank's shards, and {name} is missing. Copy every rank's files. {_IF_COMPLETE}"
    )


# Joining the shards.


def joined_tensors(files: Mapping[File, Sequence[tuple[Tensor, Shape]]]) -> list[Tensor]:
    """Return the whole tensors, given the shards in each file with their offsets."""
    first = next(iter(files))
    if sum(map(len, files.values())) > MAX_DISTRIBUTED_CHUNKS:
        raise LimitError(f"{first.folder} has more than the limit of {MAX_DISTRIBUTED_CHUNKS} shards.")
    by_key: dict[str, list[tuple[Tensor, Shape]]] = defaultdict(list)
    for shards in files.values():
        for tensor, offset in shards:
            by_key[tensor.key].append((tensor, offset))
    check_count(len(by_key))
    _check_no_file_is_missing(files, {key: len(shards) for key, shards in by_key.items()})
    tensors = [_joined(shards, first.folder) for shards in by_key.values()]
    _check_against_joined_copy(first.folder, tensors)
    _check_against_config(first.folder, tensors)
    warnings.warn(
        f"The files in {first.folder} do not record how many ranks saved them. If any belong after "
        f"{list(files)[-1].name}, the tensors lack their ends.",
        stacklevel=2,
    )
    return tensors


def _check_no_file_is_missing(
    files: Mapping[File, Sequence[tuple[Tensor, Shape]]], shard_counts: Mapping[str, int]
) -> None:
    """Raise if the numbers of the tensors' shards suggest that a file is missing.

    A rank may well lack a file: it may hold another stage of a pipeline, or a replica may have saved for it.
    So that counts only if the tensors in such files have fewer shards than others do.
    """
    names = {name: file for file in files if (name := _parse_name(file.name))}
    most_shards: dict[int, int] = defaultdict(int)
    for name, file in names.items():
        counts = (shard_counts[tensor.key] for tensor, _ in files[file])
        most_shards[name.number] = max(most_shards[name.number], *counts, 0)
    last = max(names)
    for number, count in most_shards.items():
        if count < max(most_shards.values()):
            for rank in range(last.rank, 0, -1):
                if (name := _Name(rank, number, last.last_number)) not in names:
                    raise _missing(names[last], name)
    # Each replica, and each stage of a pipeline, has as many ranks as its tensors have shards.
    if last.rank % max(*most_shards.values(), 1):
        raise _missing(names[last], last._replace(rank=last.rank + 1))


def _check_against_joined_copy(folder: Folder, tensors: Sequence[Tensor]) -> None:
    """Raise if the writer also joined the shards, and its index counts more bytes than the tensors have."""
    above = folder.parent() if folder.real_path().rstrip("/").endswith(f"/{_SHARDED}") else None
    index = above.file(_INDEX) if above else None
    if index and _counts_more(index, tensors):
        raise NotFoundError(
            f"{index} counts more bytes than the shards in {folder} have, so a rank's files are missing. "
            f"Copy every rank's files, or open the joined ones in {above}."
        )


def _check_against_config(folder: Folder, tensors: Sequence[Tensor]) -> None:
    """Raise if the model has a table of tokens, but no tensor is as long as a vocabulary in its config."""
    config = folder.file("config.json")
    if config is None or not any(TOKEN_TABLE.fullmatch(tensor.key) for tensor in tensors):
        return
    tokens = min(map(int, _VOCABULARY_SIZE.findall(read_whole(config))), default=0)
    if all(size < tokens for tensor in tensors for size in tensor.shape):
        raise NotFoundError(
            f"{config} has a vocabulary of {tokens} tokens, but the shards beside it make up a smaller "
            f"table. Copy every rank's files. {_IF_COMPLETE}"
        )


def _joined(shards: Sequence[tuple[Tensor, Shape]], folder: Folder) -> Tensor:
    first, _ = shards[0]
    for tensor, offset in shards:
        if tensor.dtype != first.dtype or not len(offset) == len(tensor.shape) == len(first.shape):
            raise CorruptionError(f"The shards of {first.key!r} in {folder} are from different saves.")
    # If there are more ranks than rows, the last ranks save empty shards.
    filled = [
        (Box(offset, tensor.shape), tensor.values) for tensor, offset in shards if 0 not in tensor.shape
    ]
    if not filled:
        return first
    boxes = [box for box, _ in filled]
    shape = tuple(
        max(box.offset[axis] + box.shape[axis] for box in boxes) for axis in range(len(first.shape))
    )
    check_size(first.key, first.dtype, shape, folder)
    if fault := tiling_fault(shape, boxes):
        raise CorruptionError(
            f"The shards of {first.key!r} in {folder} do not make up a tensor: {fault}. Copy the files of "
            "every rank, and those of no other save."
        )
    if first.dtype == VARIANT:
        return first._replace(shape=shape)
    return first._replace(shape=shape, values=cast("dict[Box, Values]", dict(filled)))


# What the writer leaves if it is used wrongly.


def check_at_origin(file: File, offsets: Mapping[str, Shape]) -> None:
    """Raise if a file that is not named as a rank's holds a shard from within a larger tensor."""
    for key, offset in offsets.items():
        if any(offset):
            raise FormatError(
                f"{file} holds only one rank's shard of {key!r:.200}, which starts at {offset}. Keep the "
                "files of all ranks together, under the names that PyTorch gave them. If they were saved "
                "without `save_distributed=True`, they overwrote each other: save them again."
            )


def check_total_size(file: File, tensors: Sequence[Tensor]) -> None:
    """Raise if the writer's index counts more bytes than its files hold."""
    index = file.folder.file(_INDEX) if _NAME.fullmatch(file.name) else None
    if index and _counts_more(index, tensors):
        raise CorruptionError(
            f"{index} counts more bytes than its files hold. Several ranks wrote them, and overwrote each "
            "other. Save them again with `save_distributed=True`."
        )


def _counts_more(index: File, tensors: Sequence[Tensor]) -> bool:
    """Tell whether the total size in an index is more than that of the tensors."""
    if any(tensor.dtype == VARIANT for tensor in tensors):
        return False
    match parse_object(read_whole(index), f"The index {index}"):
        case {"metadata": {"total_size": int(saved)}}:
            return saved > sum(stored_bytes(tensor.dtype, tensor.shape) for tensor in tensors)
    return False


def follows_plain_values(file: File) -> bool:
    """Tell whether the writer has put values that are no tensors in front of a safetensors file."""
    if not (_NAME.fullmatch(file.name) and is_from_torch_save(file)):
        return False
    starts_as_zip = file.peek(0, 2) == b"PK"
    return starts_as_zip and file.peek(max(file.size - _END_OF_ZIP_BYTES, 0), 4) != _END_OF_ZIP


def refuse_plain_values(file: File) -> None:
    if follows_plain_values(file):
        raise FormatError(
            f"{file} is no valid safetensors file, since HuggingFaceStorageWriter was given values that are "
            "no tensors, and wrote them without their keys. Save only the tensors, or use FileSystemWriter."
        )
