"""From a path as people give it to the checkpoint that it means, and the format that opens that.

A file means the checkpoint that it is part of. A directory means the checkpoint that the first of these
rules finds:

1. It has the config of transformers, diffusers or PEFT, and weights that this library would load.
2. It is a SavedModel, or its `checkpoint` file names a TensorFlow checkpoint.
3. It holds only one checkpoint, in any format. If folders in it have weights too, that one must be called
   the model, as model.pt is.
4. All its checkpoints are numbered steps of one run, and no other folder in it has weights. Then it means
   the newest step.
5. It has no checkpoint of its own, but accelerate's folder of a model that FSDP sharded.

If a rule finds several, the error lists them: a guess could store the wrong file as a model.
"""

import contextlib
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from weightsvc._base.errors import AccessError, FormatError, NotFoundError, WeightsvcError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats import orbax, rank_files, shards, tensorflow, unreadable
from weightsvc._formats.format import Format
from weightsvc._formats.model_folders import (
    TRAINER_STATE,
    is_trainer_state,
    pretrained_weights,
    with_files_in,
)
from weightsvc._formats.table import ARCHIVES, FORMATS, what_is_read
from weightsvc._formats.tensorflow import paths as tensorflow_paths
from weightsvc._formats.unlisted import UnlistedFolder
from weightsvc._io.files import File, Folder, split_suffix

_MAX_FOLDERS_AROUND = 8
_NAMES_SHOWN = 20
# How deep a folder is searched for weights, how many of each folder's entries, and how many folders in all.
_MAX_DEPTH = 4
_MAX_ENTRIES = 100
_MAX_FOLDERS = 200

# The weights that are tried in a directory that cannot be listed, if it has no config.
USUAL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# The folders of the first two models that accelerate has prepared.
_FSDP_MODELS = ("pytorch_model_fsdp_0", "pytorch_model_fsdp_1")
# As in model.pt, pytorch_model.bin or model.weights.h5.
_CALLED_MODEL = re.compile(
    r"((pytorch|tf|flax|diffusion_pytorch|adapter)_)?(model|weights)\..*", re.IGNORECASE
)

# A number counts as a step only after one of these words, since it could also be a rank, a fold or a seed.
# It must be a whole number, and not that of a shard as in "-00001-of-00002".
_STEP_NUMBER = re.compile(
    r"(?<![a-z])(step|epoch|iter|iteration|ckpt|checkpoint)[-_=]?([0-9]{1,18})(?![0-9]|\.[0-9]|-of-)",
    re.IGNORECASE,
)
# Orbax's manager needs no such word: it calls a step's folder NUMBER or PREFIX_NUMBER.
_ORBAX_STEP = re.compile(r"(.*_)?([0-9]{1,18})")
# After such a prefix a number is no step, whoever saved the folder.
_COUNTS_RUNS = re.compile(r"(.*[^a-z])?(seed|fold|trial|rank|member|replica)_", re.IGNORECASE)


class Located(NamedTuple):
    """A checkpoint that was found, but is not open yet."""

    format: Format
    # The one file or folder that stands for the checkpoint.
    place: File | Folder
    # The directory in which it was chosen, whose other files may belong to the model.
    directory: Folder | None = None

    def open(self) -> Checkpoint:
        return Checkpoint(self.reader())

    def reader(self) -> Reader:
        if isinstance(self.place, File):
            reader = self.format.open(self.place)
        else:
            reader = self.format.open_folder(self.place)
        if self.directory is None:
            return reader
        reader = with_files_in(self.directory, reader, self.place)
        reader.located = self
        return reader


def locate(folder: Folder, name: str) -> Located | None:
    """Find the checkpoint that a name in a folder means.

    Return None if nothing has that name. Raise if something has, but it is not exactly one checkpoint.
    """
    found = folder.open(name)
    if isinstance(found, File):
        return _from_file(found)
    if found and (located := _from_directory(found)):
        return located
    # The prefix of a TensorFlow checkpoint is no file, so even a link that dangles may lead to one.
    if index := tensorflow_paths.index_through_links(folder, name):
        return Located(tensorflow.FORMAT, index)
    if found:
        raise _no_weights_in(found)
    if target := folder.link_target(name):
        target_folder, target_name = target
        raise NotFoundError(
            f"{folder.label_of(name)} is a symbolic link to {target_folder.label_of(target_name)}, where "
            "there is nothing."
        )
    return None


def locate_in_archive(folder: Folder) -> Located | None:
    """Find the checkpoint in an archive, also if it was packed with the folders around it."""
    for _ in range(_MAX_FOLDERS_AROUND):
        if located := _from_directory(folder):
            return located
        # macOS adds a folder of its own to a zip archive.
        names = [name for name in folder.names()[:_NAMES_SHOWN] if not name.startswith((".", "__MACOSX"))]
        inner_folders = [inner for name in names if (inner := folder.folder(name))]
        if len(inner_folders) != 1:
            break
        [folder] = inner_folders
    return None


def locate_unlisted(folder: Folder) -> Located | None:
    """Find the checkpoint in a directory that cannot be listed, by the names that libraries give to files."""
    directory = UnlistedFolder(folder)
    if located := _declared_in(directory):
        return located
    for name in USUAL_WEIGHTS:
        if (file := directory.file(name)) and not unreadable.failed_download(file):
            return _from_file(file)._replace(directory=directory)
    if graph := directory.file("saved_model.pb"):
        tensorflow_paths.refuse_without_index(directory, graph.name)
    return None


# Files.


def _from_file(file: File) -> Located:
    """Find the checkpoint that a file is part of. Raise if it is part of none."""
    format_ = _format_by_content(file)
    # TensorFlow's files are found by their names below, since a table may be an index or one of many shards.
    if format_ and format_ is not tensorflow.FORMAT:
        if index := shards.index_of(file):
            return Located(shards.FORMAT, index)
        rank_files.check_name(file)
        if shards.shard_count(file.name) > 1 and not format_.joins_numbered_shards:
            raise shards.cannot_join(file)
        return Located(format_, format_.main_file(file))
    if tensorflow_paths.is_state_file(file):
        return Located(tensorflow.FORMAT, tensorflow_paths.index_named_by_state(file))
    if index := tensorflow_paths.index_through_links(file.folder, file.name):
        return Located(tensorflow.FORMAT, index)
    for folder, name in file.folder.link_chain(file.name):
        tensorflow_paths.refuse_without_index(folder, name)
    raise unreadable.error_for(file)


def _format_by_content(file: File) -> Format | None:
    # A TensorFlow data file is raw tensors, which may start with any bytes.
    if tensorflow_paths.is_data_file(file.name):
        return None
    for row in FORMATS:
        if row.load().recognises(file):
            return row.load()
    return None


def _format_by_suffix(name: str) -> Format | None:
    suffix = split_suffix(name)[1]
    for row in FORMATS:
        if suffix in row.suffixes:
            return row.load()
    return None


# Directories.


def _from_directory(directory: Folder) -> Located | None:
    """Find the checkpoint that a directory means, by the rules at the top. Return None if it holds none."""
    if located := _declared_in(directory):
        return located
    files = _checkpoint_files(directory)
    # A format that takes up a whole directory has one such file, as an unzipped .keras has its weights.
    if len(files) <= 1 and (whole := _as_a_whole(directory)):
        return whole
    candidates: list[File | Folder] = [*files, *_checkpoint_folders(directory)]
    if not candidates:
        return _sharded_by_accelerate(directory)
    _refuse_partial_copy(directory, candidates)
    is_the_model = len(candidates) == len(files) == 1 and _is_called_model(files[0].name)
    if not is_the_model:
        # A folder such as "best" or "weights" is as good a candidate as a step or a stray file.
        candidates += _other_folders_with_weights(directory, candidates)
    newest = _newest_of_each_run(directory, candidates)
    if len(newest) > 1:
        raise _several_in(directory, candidates if len(candidates) <= _NAMES_SHOWN else newest)
    [chosen] = newest
    if isinstance(chosen, Folder):
        return _from_step(chosen)
    return _from_file(chosen)._replace(directory=directory)


def _declared_in(directory: Folder) -> Located | None:
    """Find the checkpoint that a config, a graph or a state file in the directory points at."""
    declared = pretrained_weights(directory) or tensorflow_paths.declared_indexes(directory)
    if len(declared) > 1:
        raise _several_in(directory, declared)
    if declared:
        return _from_file(declared[0])._replace(directory=directory)
    return _as_a_whole(directory) if tensorflow_paths.is_saved_model(directory) else None


def _sharded_by_accelerate(directory: Folder) -> Located | None:
    """Find the model in a state that accelerate, or so the Trainer, saved with FSDP's sharded state dicts."""
    models = [folder for name in _FSDP_MODELS if (folder := directory.folder(name))]
    if len(models) > 1:
        raise _several_in(directory, models)
    if not models:
        return None
    located = _from_directory(models[0])
    if located is None:
        raise _no_weights_in(models[0])
    return located._replace(directory=directory)


def _is_called_model(name: str) -> bool:
    """Tell whether a name is one of those that programs give to a finished model, or to its first shard."""
    if shard := shards.NUMBERED_SHARD.fullmatch(name):
        name = shard[1] + shard[4]
    return _CALLED_MODEL.fullmatch(name) is not None and _step_of(name) is None


def _refuse_partial_copy(directory: Folder, candidates: list[File | Folder]) -> None:
    """Raise if a choice among the candidates would pass over weights only because they were not fetched."""
    absent = [path for path in directory.not_fetched() if _format_by_suffix(path)]
    names = [_name_in(directory, candidate) for candidate in candidates]
    if absent and not set(names) <= set(USUAL_WEIGHTS):
        raise FormatError(
            f"{directory} holds several checkpoints, but the Hub's cache has {abridge(names)} and lacks "
            f"{abridge(absent)}. Give the path of one."
        )


def _from_step(step: Folder) -> Located:
    """Find the model in the folder of a run's newest step. Raise if it has none: no older step will do."""
    located = _from_directory(step)
    if located is None:
        raise _no_weights_in(step)
    if isinstance(located.place, File) and TRAINER_STATE.fullmatch(located.place.name):
        raise FormatError(
            f"The newest step has no model, but only {located.place}. Give the path of a checkpoint."
        )
    return located


def _as_a_whole(directory: Folder) -> Located | None:
    """Return the directory as a checkpoint, if a format recognises it as one."""
    for row in FORMATS:
        if row.load().recognises_folder(directory):
            return Located(row.load(), directory, directory)
    return None


def _checkpoint_files(directory: Folder) -> list[File]:
    """Return the main file of each checkpoint that lies directly in a directory."""
    if directory.is_archive:
        # In the archive's own order, since going back and forth in a gzip file unpacks megabytes each time.
        names = [path for path in directory.files() if "/" not in path]
    else:
        names = directory.names()
    formats: dict[File, Format] = {}
    for name in names:
        file = directory.file(name)
        if file and (format_ := _format_as_candidate(file)):
            formats[file] = format_

    listed_shards: set[File] = set()
    for file, format_ in formats.items():
        if format_ is shards.FORMAT:
            listed_shards.update(shards.read_index(file))
    main_files = [format_.main_file(file) for file, format_ in formats.items() if file not in listed_shards]
    return list(dict.fromkeys(main_files))


def _format_as_candidate(file: File) -> Format | None:
    """Return the format of a file in a directory, or None if the file is not to be taken for weights."""
    # A leading dot hides a download or an export in progress.
    if file.name.startswith(".") or is_trainer_state(file):
        return None
    if tensorflow_paths.is_index(file.name):
        return tensorflow.FORMAT
    by_content, by_suffix = _format_by_content(file), _format_by_suffix(file.name)
    # An archive may hold anything, so it must also be named as weights are, as an .npz is.
    if by_content is ARCHIVES.load() and by_suffix is None:
        return None
    if by_content:
        return by_content
    # Damaged weights count too, or a file beside them would be read in their place. But .bin says too little.
    return None if split_suffix(file.name)[1] == ".bin" else by_suffix


def _several_in(directory: Folder, candidates: Iterable[File | Folder]) -> FormatError:
    names = [_name_in(directory, candidate) for candidate in candidates]
    example = f", as in {directory.label_of(names[0])}" if directory.is_archive else ""
    return FormatError(
        f"{directory} holds several checkpoints: {abridge(names, _NAMES_SHOWN)}. "
        f"Give the path of one{example}."
    )


def _no_weights_in(directory: Folder) -> WeightsvcError:
    """Return the error for a directory without a checkpoint. It blames a file that should have been one."""
    for name in directory.names():
        tensorflow_paths.refuse_without_index(directory, name)
        file = directory.file(name) if _format_by_suffix(name) else None
        if file and not is_trainer_state(file):
            return unreadable.error_for(file)
    if absent := directory.not_fetched():
        return NotFoundError(
            f"No weights in {directory}, since the Hub's cache lacks {abridge(absent, _NAMES_SHOWN)}. "
            "Fetch them with `hf download`."
        )
    holds = abridge(directory.names(), _NAMES_SHOWN) or "nothing"
    return NotFoundError(f"No weights in the directory {directory}, which holds {holds}. {what_is_read()}")


def _name_in(directory: Folder, place: File | Folder) -> str:
    return str(place).removeprefix(directory.label_of("").removesuffix("/") + "/")


# The steps of a run.


class _Step(NamedTuple):
    # The name without its step numbers, which is the same for all steps of a run.
    run: str
    # There are two in a name such as "epoch=3-step=400.ckpt". An epoch comes first, since some programs count
    # steps anew in each.
    numbers: tuple[int, ...]


def _step_of(name: str) -> _Step | None:
    """Return which step of which run a name stands for, or None if it has no step number."""
    matches = sorted(_STEP_NUMBER.finditer(name), key=lambda match: match[1].lower() != "epoch")
    numbers = tuple(int(match[2]) for match in matches)
    # Where Keras's first shard lies without its index, the higher numbers are shards too.
    if not numbers or shards.is_first_keras_shard(name):
        return None
    return _Step(_STEP_NUMBER.sub(r"\1/", name), numbers)


def is_same_run(name: str, other: str) -> bool:
    """Tell whether two names are those of steps of one run."""
    step, other_step = _step_of(name), _step_of(other)
    return step is not None and other_step is not None and step.run == other_step.run


def _newest_of_each_run(directory: Folder, candidates: list[File | Folder]) -> list[File | Folder]:
    """Return the candidates without those that a later step of the same run supersedes."""
    steps = [_step_of(_name_in(directory, candidate)) for candidate in candidates]
    highest: dict[str, tuple[int, ...]] = {}
    for step in filter(None, steps):
        highest[step.run] = max(highest.get(step.run, ()), step.numbers)
    return [
        candidate
        for candidate, step in zip(candidates, steps, strict=True)
        if step is None or step.numbers == highest[step.run]
    ]


def _checkpoint_folders(directory: Folder) -> list[Folder]:
    """Return the newest saved step of each run that keeps its steps as folders in the directory."""
    runs: dict[str, list[tuple[tuple[int, ...], str]]] = defaultdict(list)
    for name in _visible_folder_names(directory):
        if step := _step_of_folder(directory, name):
            runs[step.run].append((step.numbers, name))

    found = []
    for steps in runs.values():
        newest = None
        for numbers, name in sorted(steps, reverse=True):
            # Names such as "step_10" and "step_010" are equally new, and both count.
            if newest is not None and numbers != newest:
                break
            if folder := _saved_step(directory, name):
                found.append(folder)
                newest = numbers
    return found


def _other_folders_with_weights(directory: Folder, candidates: list[File | Folder]) -> list[Folder]:
    """Return the folders that have weights in them, other than the steps of the candidates' runs."""
    runs = set()
    for candidate in candidates:
        name = _name_in(directory, candidate)
        if isinstance(candidate, Folder) and (step := _step_of_folder(directory, name)):
            runs.add(step.run)
    found = []
    for name in _visible_folder_names(directory):
        step = _step_of_folder(directory, name)
        folder = None if step and step.run in runs else directory.folder(name)
        # A folder that may not be read, such as lost+found, holds nothing that the user can mean.
        with contextlib.suppress(AccessError):
            if folder and not orbax.is_being_saved(name, folder) and _has_weights(folder):
                found.append(folder)
    return found


def _visible_folder_names(directory: Folder) -> list[str]:
    return [name for name in directory.names() if not name.startswith(".") and not directory.file(name)]


def _has_weights(top: Folder) -> bool:
    """Tell whether a folder, or one not far below it, seems to hold weights.

    This goes by names alone and gives up early, since the folder may be a data set of any size.
    """
    waiting = deque([(top, 1)])
    seen = 1
    while waiting:
        folder, depth = waiting.popleft()
        names = [name for name in folder.names() if not name.startswith(".")]
        if any(_format_by_suffix(name) or tensorflow_paths.is_index(name) for name in names):
            return True
        if tensorflow_paths.is_saved_model(folder) or orbax.FORMAT.recognises_folder(folder):
            return True
        for name in names[:_MAX_ENTRIES]:
            if depth < _MAX_DEPTH and seen < _MAX_FOLDERS and (inner := folder.folder(name)):
                waiting.append((inner, depth + 1))
                seen += 1
    return False


def _step_of_folder(directory: Folder, name: str) -> _Step | None:
    """Return which step a folder is, as `_step_of` does, but also by the names that Orbax's manager gives."""
    if step := _step_of(name):
        return step
    match = _ORBAX_STEP.fullmatch(name)
    if match is None:
        return None
    prefix = match[1] or ""
    # A manager keeps each tree in a folder within the step. A bare tree was named by its user, whose number
    # may count anything, so it is a run of its own.
    if prefix and (_COUNTS_RUNS.fullmatch(prefix) or orbax.is_bare_tree(directory, name)):
        return _Step(name, ())
    return _Step(prefix, (int(match[2]),))


def _saved_step(directory: Folder, name: str) -> Folder | None:
    """Return the folder of that name if a checkpoint was saved in it, even one that is now damaged."""
    folder = directory.folder(name)
    if folder is None or orbax.is_being_saved(name, folder):
        return None
    if orbax.FORMAT.recognises_folder(folder):
        return folder
    if _step_of(name) and (_has_weights(folder) or _checkpoint_files(folder)):
        return folder
    return None
