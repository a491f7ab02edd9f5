"""`push --all-files`: taking the rest of the folder in which a checkpoint was found, such as a trainer's.

The files are stored as they are, and none is parsed. What is no part of this checkpoint is left, and listed:
dot-files, other steps, caches, environments and registries. Any other file that cannot be taken is a loss.
"""

import re
from collections.abc import Iterator

from weightsvc._base.errors import FormatError
from weightsvc._base.names import VERSION_FILES_SCOPE
from weightsvc._checkpoint.attachments import folded, path_fault, stored_name
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    files_of,
    hidden_variables,
    label_of,
    reader_of,
)
from weightsvc._checkpoint.memory import with_hidden
from weightsvc._checkpoint.partial import lacking_files
from weightsvc._formats import distributed, rank_shards, shards, tensorflow
from weightsvc._formats.folder_vocabularies import vocabulary_files
from weightsvc._formats.locate import Located, is_same_run
from weightsvc._formats.tensorflow.paths import INDEX_SUFFIX
from weightsvc._formats.tensors import Plain, Tensor, TensorReader, escape, variant
from weightsvc._io.files import File, Folder

# Python's cache, and the folders of a Trainer's steps. DeepSpeed's global_step500 belongs to its own step.
_OTHER_FOLDERS = re.compile(r"__pycache__|(tmp-)?checkpoint-[0-9]+")
# A folder with one of these files is a cache, an environment of Python's or a registry.
_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg", "weightsvc.json")


def with_all_files(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the other files of its folder too. They are read only when it is pushed."""
    located = reader_of(checkpoint).located
    if not (located and located.directory and located.directory.can_list and isinstance(located.place, File)):
        raise FormatError(
            f"Cannot take all files of {label_of(checkpoint)}: it was not given as a folder that can be "
            "listed and has files of weights in it. Give such a folder, or leave out --all-files."
        )
    sweep = _Sweep(checkpoint, located, located.directory, located.place)
    tensors = list(sweep.tensors_in(located.directory, ""))
    added = hidden_variables(
        Checkpoint(TensorReader(label_of(checkpoint), "files", (), None, hidden=tensors))
    )
    files = [*lacking_files(checkpoint), *files_of(checkpoint).values(), *added]
    result = with_hidden(checkpoint, VERSION_FILES_SCOPE, {file.name: file for file in files})
    reader_of(result).files_left = sweep.left
    return result


class _Sweep:
    """One walk through the folder of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, located: Located, directory: Folder, main_file: File) -> None:
        self._directory = directory
        self._main_file = main_file
        self._weights = _files_of_weights(located, main_file)
        self._held = {*files_of(checkpoint), *vocabulary_files(checkpoint)}
        self._held_without_case = set(map(folded, self._held))
        # The paths of what is no part of the checkpoint.
        self.left: list[str] = []

    def tensors_in(self, folder: Folder, prefix: str) -> Iterator[Tensor]:
        """Yield a vector of bytes for each further file, or a variant if that file cannot be taken."""
        for name in folder.names():
            path, file, inner = prefix + name, folder.file(name), folder.folder(name)
            if path in self._held or file in self._weights:
                continue
            if self._is_unrelated(path, name, inner):
                self.left.append(f"{path}/" if inner else path)
            elif inner and not folder.link_target(name):
                yield from self.tensors_in(inner, f"{path}/")
            elif why := self._why_not_taken(path, file):
                yield variant(escape(stored_name(path)), (), why)
            elif file:
                self._held_without_case.add(folded(path))
                yield Tensor(stored_name(path), "uint8", (file.size,), Plain(file, 0))

    def _is_unrelated(self, path: str, name: str, inner: Folder | None) -> bool:
        if name.startswith("."):
            # A torch.distributed.checkpoint cannot be read without this one, so it must count as a loss.
            return name != ".metadata"
        if is_same_run(path, self._main_file.name):
            return True
        if inner is None:
            return False
        return _OTHER_FOLDERS.fullmatch(name) is not None or any(map(inner.file, _MARKERS))

    def _why_not_taken(self, path: str, file: File | None) -> str | None:
        if file is None:
            return "it is neither a regular file nor a link to one"
        if not shards.lies_within(file, self._directory, self._main_file):
            return "it links out of the folder"
        if fault := path_fault(path):
            return f"a version's file cannot have this path, since {fault}"
        if folded(path) in self._held_without_case:
            return "its path differs from another only in case"
        return None


def _files_of_weights(located: Located, main_file: File) -> set[File]:
    """Return the files whose content the version holds as variables."""
    if located.format is shards.FORMAT:
        return {main_file, *shards.read_index(main_file)}
    if located.format is tensorflow.FORMAT:
        start = main_file.name.removesuffix(INDEX_SUFFIX) + ".data-"
        names = [name for name in main_file.folder.names() if name.startswith(start)]
        return {main_file, *filter(None, map(main_file.folder.file, names))}
    if located.format is distributed.FORMAT:
        beside = filter(None, map(main_file.folder.file, main_file.folder.names()))
        return set(filter(distributed.FORMAT.recognises, beside))
    return {main_file, *(rank_shards.all_files(main_file) or shards.shards_by_name(main_file))}
