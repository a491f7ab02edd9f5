"""Checkpoints that consist of several files.

safetensors, PyTorch and Keras 3 put the same JSON index beside their shards. It is a format of its own here,
which hands the shards on to the format that recognises them. Other formats name further files in their
headers. Either way, a name from a file must not lead out of that file's directory.
"""

import re
from collections.abc import Container, Iterable

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats import unreadable
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parse_object, read_whole
from weightsvc._formats.table import FORMATS
from weightsvc._io.files import File, Folder

# As in model-00001-of-00002.safetensors. The groups are the stem, the number, the count and the suffix.
NUMBERED_SHARD = re.compile(r"(.+)-([0-9]{1,6})-of-([0-9]{1,6})(\.safetensors|\.bin)", re.IGNORECASE)
# As in model_00000.weights.h5. The groups are the stem and the number.
KERAS_SHARD = re.compile(r"(.+)_([0-9]{5})\.weights\.h5", re.IGNORECASE)

_HEAD_BYTES = 64 * 1024
_START_OF_INDEX = re.compile(rb'(?s)(\xef\xbb\xbf)?\s*\{.*"weight_map"')


class _ShardIndex(Format):
    def recognises(self, file: File) -> bool:
        return _START_OF_INDEX.match(file.peek(0, _HEAD_BYTES)) is not None

    def open(self, file: File) -> Reader:
        shards = read_index(file)
        formats = [row.load() for row in FORMATS]
        for format_ in formats:
            if all(map(format_.recognises, shards)) and (reader := format_.open_shards(str(file), shards)):
                return reader
        for shard in shards:
            if not any(format_.recognises(shard) for format_ in formats):
                raise unreadable.error_for(shard)
        raise unreadable.error_for(next(iter(shards)))


FORMAT = _ShardIndex()


def read_index(index: File) -> dict[File, list[str]]:
    """Map each shard to the keys that the index places in it."""
    what = f"The index {index}"
    weight_map = parse_object(read_whole(index, what), what).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CorruptionError(f"{what} has no weight_map that lists its shards. Copy it again.")
    keys_by_name: dict[str, list[str]] = {}
    for key, names in weight_map.items():
        # Keras gives a list, since the weights of one layer may lie in several shards.
        if not isinstance(names, list):
            names = [names]
        for name in names:
            if not isinstance(name, str):
                raise CorruptionError(f"{what} places {key!r} in {name!r:.80}, which is no file name.")
            keys_by_name.setdefault(name, []).append(key)
    shards: dict[File, list[str]] = {}
    for name, keys in keys_by_name.items():
        shard = file_named_by(index, name, repr(keys[0]), follow_links=True)
        shards.setdefault(shard, []).extend(keys)
    return shards


def index_of(shard: File) -> File | None:
    """Return the index beside a shard, if there is one and it lists that shard."""
    if match := NUMBERED_SHARD.fullmatch(shard.name):
        index = shard.folder.file(f"{match[1]}{match[4]}.index.json")
    elif match := KERAS_SHARD.fullmatch(shard.name):
        index = shard.folder.file(f"{match[1]}.weights.json")
    else:
        return None
    if index and any(listed.name == shard.name for listed in read_index(index)):
        return index
    return None


def is_first_keras_shard(name: str) -> bool:
    """Tell whether a name is that of Keras's first shard. Any other number may as well be an epoch's."""
    match = KERAS_SHARD.fullmatch(name)
    return match is not None and int(match[2]) == 0


def check_shard(index_label: str, shard: File, promised: Iterable[str], held: Container[str]) -> None:
    """Raise if a shard lacks a key that its index places in it."""
    absent = [key for key in promised if key not in held]
    if absent:
        raise CorruptionError(
            f"{index_label} places {min(absent)!r} in {shard}, which lacks it. They are from different saves."
        )


def in_two_shards(key: str, first: File, second: File) -> CorruptionError:
    return CorruptionError(f"{key!r} is both in {first} and in {second}.")


def file_named_by(referrer: File, name: str, content: str, *, follow_links: bool = False) -> File:
    """Return the file that `referrer` calls `name`. Raise if it is missing or outside the directory.

    `content` tells in errors what the file should hold. With `follow_links` it may be a link to anywhere.
    """
    is_absolute = re.match(r"[/\\]|[A-Za-z]:", name) is not None
    goes_up = ".." in re.split(r"[/\\]", name)
    if not name or not name.isprintable() or is_absolute or goes_up:
        raise FormatError(
            f"{referrer} places {content} in {name!r:.200}, outside its own directory. "
            "weightsvc does not follow that."
        )
    name = "/".join(segment for segment in name.split("/") if segment not in ("", "."))
    # If the referrer is a link, the file may lie at either end of it. A Hub cache links every file to a
    # nameless blob, while people link only the index.
    for folder in (referrer.folder, referrer.real_folder()):
        file = folder.open(name)
        if isinstance(file, File):
            if not follow_links:
                check_lies_within(file, folder, referrer)
            return file
    raise NotFoundError(
        f"{referrer.folder.label_of(name)}, which holds {content}, is missing. Copy every shard."
    )


def lies_within(file: File, directory: Folder, main_file: File) -> bool:
    """Tell whether a file, with its links followed, lies under `directory` or beside the main file.

    The second case is a Hub cache, where all files of a checkpoint are links into one folder of blobs.
    """
    place = file.real_folder().real_path()
    top = directory.real_path()
    return place in (top, main_file.real_folder().real_path()) or place.startswith(f"{top.rstrip('/')}/")


def check_lies_within(file: File, directory: Folder, main_file: File) -> None:
    if not lies_within(file, directory, main_file):
        raise FormatError(f"{file} links out of its directory. weightsvc does not follow that.")
