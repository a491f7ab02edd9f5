"""Which files make up a TensorFlow checkpoint, and which checkpoint a path means.

A V2 checkpoint is `PREFIX.index` and some `PREFIX.data-NNNNN-of-NNNNN`, and perhaps a graph, `PREFIX.meta`.
A V1 checkpoint is the file `PREFIX`, or some `PREFIX-NNNNN-of-NNNNN`. The functions here return a checkpoint
as its index, and for V1 that means its first file. A directory may also have a state file, which is called
`checkpoint` and names the newest checkpoint of a run.
"""

import re
from contextlib import suppress

from weightsvc._base.errors import FormatError, NotFoundError, WeightsvcError
from weightsvc._base.limits import MAX_HEADER_BYTES
from weightsvc._base.names import abridge
from weightsvc._io.files import File, Folder, split_suffix

INDEX_SUFFIX = ".index"
TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
SAVED_MODEL_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")

_DATA_SUFFIX = re.compile(r"\.data-\d{5,}-of-\d{5,}", re.IGNORECASE)
# TensorFlow writes question marks for a shard's number where it means all shards.
_V1_SHARD = re.compile(r"(.*)-[\d?]{5}-of-(\d{5})", re.DOTALL)
_STATE_FILE = "checkpoint"
_STATE_HEAD_BYTES = 64 * 1024


def is_table(file: File) -> bool:
    """Tell whether a file ends as a V2 index or a V1 checkpoint does."""
    return file.peek(max(file.size - len(TABLE_MAGIC), 0), len(TABLE_MAGIC)) == TABLE_MAGIC


def is_index(name: str) -> bool:
    return split_suffix(name)[1] == INDEX_SUFFIX


def is_data_file(name: str) -> bool:
    return _DATA_SUFFIX.fullmatch(split_suffix(name)[1]) is not None


def is_saved_model(directory: Folder) -> bool:
    return any(directory.file(name) for name in SAVED_MODEL_GRAPHS)


def is_state_file(file: File) -> bool:
    head = file.peek(0, _STATE_HEAD_BYTES)
    return b"\0" not in head and b"model_checkpoint_path" in head and file.size <= MAX_HEADER_BYTES


# From an index to the checkpoint's other files.


def data_name(index_name: str, shard: int, shard_count: int) -> str:
    suffix = f".data-{shard:05}-of-{shard_count:05}"
    # If the index has its suffix in upper case, the data files have theirs so too.
    if index_name.endswith(INDEX_SUFFIX.upper()):
        suffix = suffix.upper()
    return split_suffix(index_name)[0] + suffix


def data_names_beside(index: File) -> list[str]:
    """Return the names of the data files that really lie beside an index and share its prefix."""
    prefix = split_suffix(index.name)[0]
    return [name for name in index.folder.names() if split_suffix(name)[0] == prefix and is_data_file(name)]


def v1_shards(file: File) -> list[File]:
    """Return all files of the V1 checkpoint that a file is part of. Raise if one is missing."""
    match = _V1_SHARD.fullmatch(file.name)
    if not match or int(match[2]) == 0:
        return [file]
    prefix, count = match.groups()
    shards = []
    for number in range(int(count)):
        name = f"{prefix}-{number:05}-of-{count}"
        shard = file.folder.file(name)
        if shard is None:
            raise NotFoundError(
                f"{file.folder.label_of(name)}, a shard of this checkpoint, is missing. Copy every file of "
                "the save."
            )
        shards.append(shard)
    return shards


# From a name to the index.


def index_through_links(folder: Folder, name: str) -> File | None:
    """Find the checkpoint that a name is the prefix or a file of, beside the name or where it links to."""
    found = [index for place in folder.link_chain(name) if (index := _index_for(*place))]
    # A link to an index ends as a table does, and so also passes for a V1 checkpoint.
    found = [index for index in found if is_index(index.name)] or found
    if len(found) > 1:
        # The data may lie at either end of a link. A Hub cache links every file to a nameless blob, while
        # people link only the index.
        found = [index for index in found if data_names_beside(index)] or found
    return found[0] if found else None


def refuse_without_index(folder: Folder, name: str) -> None:
    """Raise if a name for which no index was found is one that needs an index, such as a data file's."""
    if name.lower() in SAVED_MODEL_GRAPHS:
        raise NotFoundError(
            f"The SavedModel {folder} has no variables/variables.index. Copy its variables/ too. "
            "If it is frozen and has none, give the path of its directory."
        )
    if _is_data_or_graph(name):
        raise NotFoundError(
            f"{folder.label_of(name)} is part of a TensorFlow checkpoint whose "
            f"{split_suffix(name)[0]}{INDEX_SUFFIX} is missing. Copy that file beside it."
        )


def _index_for(folder: Folder, name: str) -> File | None:
    if file := folder.file(name):
        if is_index(name):
            return file
        if name.lower() in SAVED_MODEL_GRAPHS:
            return _saved_model_index(folder)
        if _is_data_or_graph(name):
            return _index_of_prefix(folder, split_suffix(name)[0])
    return _index_of_prefix(folder, name)


def _is_data_or_graph(name: str) -> bool:
    return is_data_file(name) or split_suffix(name)[1] == ".meta"


def _saved_model_index(directory: Folder) -> File | None:
    variables = directory.folder("variables")
    return _index_of_prefix(variables, "variables") if variables else None


def _index_of_prefix(folder: Folder, prefix: str) -> File | None:
    if not prefix:
        return None
    return (
        folder.file(prefix + INDEX_SUFFIX)
        or folder.file(prefix + INDEX_SUFFIX.upper())
        or _first_v1_file(folder, prefix)
    )


def _first_v1_file(folder: Folder, prefix: str) -> File | None:
    names = [prefix]
    if match := _V1_SHARD.fullmatch(prefix):
        names.insert(0, f"{match[1]}-00000-of-{match[2]}")
    # A ref such as "net:1" is tried as a path first, which must not cost a listing of the directory.
    elif ":" not in prefix and not folder.file(prefix):
        with suppress(WeightsvcError):
            names = [name for name in folder.names() if name.startswith(f"{prefix}-00000-of-")]
    for name in names:
        file = folder.file(name)
        if file and is_table(file):
            return file
    return None


# From a directory to the index.


def declared_indexes(directory: Folder) -> list[File]:
    """Return the checkpoints that a directory itself points at, as a SavedModel or by its state file."""
    indexes = []
    if is_saved_model(directory) and (index := _saved_model_index(directory)):
        indexes.append(index)
    state = directory.file(_STATE_FILE)
    if state and is_state_file(state):
        indexes.append(index_named_by_state(state))
    return list(dict.fromkeys(indexes))


def index_named_by_state(state: File) -> File:
    """Find the checkpoint that a state file names, but only within that file's own directory.

    The recorded path is often absolute. Following it would make a copied run read the original.
    """
    recorded, directory = _recorded_path(state), state.folder
    indexes = _indexes_within(directory, recorded) or _indexes_within(state.real_folder(), recorded)
    if len(indexes) == 1:
        return indexes[0]
    if indexes:
        raise FormatError(
            f"{state} names {recorded!r}, which may be any of {abridge(list(map(str, indexes)))}. "
            "Give the path of one."
        )
    present = sorted(split_suffix(name)[0] for name in directory.names() if is_index(name))
    advice = f"Give the path of one that is: {abridge(present, 20)}." if present else "Copy its files there."
    raise NotFoundError(f"{state} names the checkpoint {recorded!r}, which is not in {directory}. {advice}")


def _recorded_path(state: File) -> str:
    from google.protobuf import text_format

    from weightsvc._formats.tensorflow.messages import CheckpointState

    try:
        text = state.peek(0, state.size).decode("utf-8-sig")
        return str(text_format.Merge(text, CheckpointState(), allow_unknown_field=True).model_checkpoint_path)
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(
            f"{state} is not a valid list of checkpoints: {error}. Give the path of the checkpoint itself."
        ) from None


def _indexes_within(directory: Folder, recorded: str) -> list[File]:
    """Return the checkpoint at a relative path. If the run has moved, return those at the path's tails."""
    segments = re.split(r"[/\\]", recorded.removeprefix(f"{directory.real_path()}/"))
    is_relative = segments[0] != ""
    if is_relative and (index := _index_at(directory, segments)):
        return [index]
    found = [_index_at(directory, segments[start:]) for start in range(1, len(segments))]
    return [index for index in dict.fromkeys(found) if index]


def _index_at(directory: Folder, segments: list[str]) -> File | None:
    """Return the checkpoint whose prefix is at this path below a directory."""
    segments = [segment for segment in segments if segment]
    if not segments or ".." in segments:
        return None
    *folders, prefix = segments
    folder = directory.folder("/".join(folders)) if folders else directory
    return _index_of_prefix(folder, prefix) if folder else None
