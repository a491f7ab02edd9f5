"""torch.distributed.checkpoint: pickled metadata, and one or more data files of chunks from each rank.

A chunk here is PyTorch's word for a box of one tensor. Each becomes a part. Any other value is one chunk. The
ranks share one `.metadata`, or with `use_collectives=False` each writes its own, as `__0.metadata`.

This module finds the metadata. metadata.py parses it, with records.py to read its pickle quickly. contents.py
joins what the ranks saved into tensors and a nest, and chunks.py reads the values.
"""

import contextlib
import gc
import re
from collections.abc import Iterator
from typing import NoReturn

from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.distributed.contents import reader_of_ranks
from weightsvc._formats.distributed.metadata import read_metadata
from weightsvc._formats.format import Format
from weightsvc._formats.pytorch.reader import is_from_torch_save, read_saved
from weightsvc._io.files import File, Folder, split_suffix

METADATA = ".metadata"
_DATA_SUFFIX = ".distcp"
# Any file of one rank. The group is the rank.
_FILE_OF_RANK = re.compile(r"__([0-9]{1,9})(\.metadata(\.tmp)?|_[0-9]+\.distcp)")
# Lightning saves the models and optimizers as chunks, and the rest of its state in this file beside them.
_LIGHTNING_STATE = "meta.pt"
# The module of the class that the metadata's pickle starts with.
_METADATA_MODULE = b"torch.distributed.checkpoint.metadata"
_HEAD_BYTES = 128


class _Distributed(Format):
    def recognises(self, file: File) -> bool:
        if file.name == _LIGHTNING_STATE:
            return is_from_torch_save(file) and file.folder.file(METADATA) is not None
        # A data file starts like a file of another format, so only its name tells the two apart.
        return split_suffix(file.name)[1] == _DATA_SUFFIX or _is_metadata(file)

    def main_file(self, file: File) -> File:
        if not _FILE_OF_RANK.fullmatch(file.name) and _is_metadata(file):
            return file
        return file.folder.file(METADATA) or file.folder.file(_metadata_name(0)) or _missing(file, METADATA)

    def open(self, file: File) -> Reader:
        folder = file.folder
        if not _is_metadata(file):
            _missing(file, METADATA)
        if folder.file(METADATA) and folder.file(_metadata_name(0)):
            raise FormatError(
                f"{folder} has both {METADATA} and {_metadata_name(0)}, so one save has overwritten the data "
                "of another. Delete the metadata of the older save."
            )
        files = _metadata_of_each_rank(file) if _FILE_OF_RANK.fullmatch(file.name) else [file]
        rest = folder.file(_LIGHTNING_STATE)
        beside = [read_saved(rest)] if rest and self.recognises(rest) else []
        with _without_garbage_collection():
            return reader_of_ranks(str(folder), read_metadata(files), beside)


FORMAT = _Distributed()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause Python's collector, which would go through the millions of new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_metadata(file: File) -> bool:
    head = file.peek(0, _HEAD_BYTES)
    return head.startswith(b"\x80") and _METADATA_MODULE in head


def _metadata_name(rank: int) -> str:
    return f"__{rank}{METADATA}"


def _metadata_of_each_rank(first: File) -> list[File]:
    """Return the ranks' own metadata, in order. Raise if a rank has left other files, but not that."""
    files = [first]
    while file := first.folder.file(_metadata_name(len(files))):
        files.append(file)
    if _has_rank_from(len(files), first.folder):
        _missing(first, _metadata_name(len(files)))
    return files


def _has_rank_from(lowest: int, folder: Folder) -> bool:
    if not folder.can_list:
        return folder.file(f"__{lowest}_0{_DATA_SUFFIX}") is not None
    matches = filter(None, map(_FILE_OF_RANK.fullmatch, folder.names()))
    return any(int(match[1]) >= lowest for match in matches)


def _missing(file: File, name: str) -> NoReturn:
    raise NotFoundError(
        f"{file} is part of a distributed checkpoint whose {name} is missing or damaged. Its save did not "
        "finish, or that file was not copied."
    )
