"""Checkpoints that consist of several files.

safetensors, PyTorch and Keras 3 put the same JSON index beside their shards. It is a format of its own here,
which hands the shards on to the format that recognises them. Without the index, shards are found by the
numbers in their names, and none is ever read as if it were the whole. Other formats name further files in
their headers. A name from a file must not lead out of that file's directory.
"""

import contextlib
import re
from collections.abc import Container, Iterable

from weightsvc._base.errors import CorruptionError, FormatError, LimitError, NotFoundError
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats import unreadable
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parse_object, read_whole
from weightsvc._formats.table import FORMATS
from weightsvc._io import hub_cache
from weightsvc._io.files import File, Folder, split_suffix

# As in model-00001-of-00002.safetensors. The groups are the stem, the number, the count and the suffix.
NUMBERED_SHARD = re.compile(r"(.+)[-_]([0-9]{1,6})-of-([0-9]{1,6})((?:\.[a-z][a-z0-9]*)+)", re.IGNORECASE)
# After such a stem, as in fold-1-of-5.pt, the numbers count whole checkpoints unless they have five digits.
_STEM_OF_SERIES = re.compile(r"(.*[^a-z])?(epoch|step|iter|iteration|fold|seed|trial|run)", re.IGNORECASE)
# As in model_00000.weights.h5. The groups are the stem and the number.
KERAS_SHARD = re.compile(r"(.+)_([0-9]{5})\.weights\.h5", re.IGNORECASE)

# The index in which transformers lists shards of each suffix, whatever they are called.
_USUAL_INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}
# The keys under which transformers' models repeat their table of tokens.
TOKEN_TABLE = re.compile(
    r"(.+\.)?(lm_head|embed_out|proj_out|output_projection|decoder|embed_tokens|word_embeddings|wte|shared)"
    r"\.weight"
)
_SAYS_UNTIED = re.compile(rb'"tie_word_embeddings"\s*:\s*false')
_SAYS_TIED = re.compile(rb'"tie_word_embeddings"\s*:\s*true')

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
        raise cannot_join(next(iter(shards)))


FORMAT = _ShardIndex()


def read_index(index: File) -> dict[File, list[str]]:
    """Map each shard to the keys that the index places in it."""
    shards: dict[File, list[str]] = {}
    for name, keys in _keys_by_name(index).items():
        shard = file_named_by(index, name, repr(keys[0]), follow_links=True)
        shards.setdefault(shard, []).extend(keys)
    return shards


def _keys_by_name(index: File) -> dict[str, list[str]]:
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
    return keys_by_name


def index_of(shard: File) -> File | None:
    """Return the index beside a shard, if there is one and it lists that shard."""
    if match := NUMBERED_SHARD.fullmatch(shard.name):
        index = shard.folder.file(f"{match[1]}{match[4]}.index.json")
    elif match := KERAS_SHARD.fullmatch(shard.name):
        index = shard.folder.file(f"{match[1]}.weights.json")
    else:
        index = None
    if index and any(listed.name == shard.name for listed in read_index(index)):
        return index
    return _usual_index_of(shard)


def _usual_index_of(shard: File) -> File | None:
    """Return transformers' index if it lists a shard whose name does not tell, as layers-0.safetensors."""
    name = _USUAL_INDEXES.get(split_suffix(shard.name)[1])
    # On a web server, this would cost every file another request.
    if name and shard.folder.can_list and (index := shard.folder.file(name)):
        # A damaged index may have nothing to do with this file.
        with contextlib.suppress(CorruptionError, LimitError):
            if shard.name in _keys_by_name(index):
                return index
    return None


# Shards without an index.


def is_first_keras_shard(name: str) -> bool:
    """Tell whether a name is that of Keras's first shard. Any other number may as well be an epoch's."""
    match = KERAS_SHARD.fullmatch(name)
    return match is not None and int(match[2]) == 0


def shard_count(name: str) -> int:
    """Return how many shards a name such as model-00001-of-00002.bin tells of, or 0 for any other name."""
    match = NUMBERED_SHARD.fullmatch(name)
    if match is None or int(match[2]) > int(match[3]):
        return 0
    if len(match[3]) < 5 and _STEM_OF_SERIES.fullmatch(match[1]):
        return 0
    return int(match[3])


def shards_by_name(file: File) -> list[File]:
    """Return all shards of the checkpoint that a file is part of, going by their names. Raise for a gap."""
    match, count = NUMBERED_SHARD.fullmatch(file.name), shard_count(file.name)
    if match is None or not count:
        return [file]
    before, after = file.name[: match.start(2)], file.name[match.end(2) :]
    width = len(match[2]) if match[2].startswith("0") or len(match[2]) == len(match[3]) else 1

    def name_of(position: int) -> str:
        return f"{before}{position:0{width}}{after}"

    # Most writers count from 1. Those that count from 0 stop either at the count or one short of it.
    if not file.folder.file(name_of(0)):
        positions = range(1, count + 1)
    elif file.folder.file(name_of(count)):
        positions = range(count + 1)
    else:
        positions = range(count)
    shards = []
    for name in map(name_of, positions):
        shard = file.folder.file(name)
        if shard is None:
            raise NotFoundError(
                f"{file} is one shard of several, and {name} is missing. "
                "Copy every shard, or rename this one to read it alone."
            )
        shards.append(shard)
    return shards


def shards_of_format(format_: Format, file: File) -> list[File]:
    """Return what `shards_by_name` does. Raise if one of them is not of the format."""
    shards = shards_by_name(file)
    for shard in shards:
        if not format_.recognises(shard):
            raise unreadable.error_for(shard)
    return shards


def cannot_join(shard: File) -> FormatError:
    """Return the error for a shard of a format whose shards weightsvc cannot put together."""
    return FormatError(
        f"{shard} is one shard of several, and weightsvc cannot join shards of its format. Load them with "
        "the library that wrote them and save one file, or rename this one to read it alone."
    )


# What the formats check as they open shards.


def check_shard(index_label: str, shard: File, promised: Iterable[str], held: Container[str]) -> None:
    """Raise if a shard lacks a key that its index places in it."""
    absent = [key for key in promised if key not in held and not _may_be_tied(key, shard.folder)]
    if absent:
        raise CorruptionError(
            f"{index_label} places {min(absent)!r} in {shard}, which lacks it. They are from different saves."
        )


def _may_be_tied(key: str, directory: Folder) -> bool:
    """Tell whether transformers may have left a key out of the shards, since another key has its values."""
    if not TOKEN_TABLE.fullmatch(key) or not (config := directory.file("config.json")):
        return False
    # A config leaves the setting out where it is the default, and may have it once for each inner model.
    settings = read_whole(config)
    return bool(_SAYS_TIED.search(settings) or not _SAYS_UNTIED.search(settings))


def in_two_shards(key: str, first: File, second: File) -> CorruptionError:
    return CorruptionError(f"{key!r} is both in {first} and in {second}.")


# Files that other files name.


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

    The files of a snapshot in the Hub's cache are links, and count as lying in it.
    """
    place = file.real_folder().real_path()
    top = directory.real_path()
    if place in (top, main_file.real_folder().real_path()) or place.startswith(f"{top.rstrip('/')}/"):
        return True
    return hub_cache.holds_blobs_of(place, top)


def check_lies_within(file: File, directory: Folder, main_file: File) -> None:
    if not lies_within(file, directory, main_file):
        raise FormatError(f"{file} links out of its directory. weightsvc does not follow that.")
