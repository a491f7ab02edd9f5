"""What `torch.save` writes, as one file or as several shards."""

import re
from collections.abc import Mapping, Sequence

from weightsvc._base.errors import CorruptionError
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.placed import parsing
from weightsvc._formats.pytorch.containers import PICKLE, Saved, read_archive, read_legacy
from weightsvc._formats.pytorch.reader import open_saved
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Folder

_HEAD_BYTES = 512
_ARCHIVE = re.compile(rb"(?s)PK\x03\x04.{26}[^\0/]*/data\.pkl")
# PyTorch's magic number, as a pickle of protocol 2 or later.
_LEGACY = re.compile(rb"(?s)\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19")


class _PyTorch(Format):
    def recognises(self, file: File) -> bool:
        head = file.peek(0, _HEAD_BYTES)
        return bool(_ARCHIVE.match(head) or _LEGACY.match(head))

    def open(self, file: File) -> Reader:
        return self.open_shards(str(file), {file: []})

    def recognises_folder(self, folder: Folder) -> bool:
        return folder.is_archive and any(name.partition("/")[2] == PICKLE for name in folder.files())

    def open_folder(self, folder: Folder) -> Reader:
        return open_saved(str(folder), {str(folder): read_saved(folder)})

    def open_shards(self, label: str, shards: Mapping[File, Sequence[str]]) -> Reader:
        files = {str(file): read_saved(file) for file in shards}
        for file, promised in shards.items():
            if absent := set(promised) - files[str(file)].tensors.keys():
                raise CorruptionError(
                    f"{label} places {min(absent)!r} in {file}, which lacks it. They are from different "
                    "saves."
                )
        return open_saved(label, files)


FORMAT = _PyTorch()


def read_saved(place: File | Folder) -> Saved:
    from weightsvc._io.archives import open_zip

    with parsing(place, "PyTorch file"):
        if isinstance(place, File) and _LEGACY.match(place.peek(0, _HEAD_BYTES)):
            return read_legacy(place)
        folder = open_zip(place) if isinstance(place, File) else place
        if not FORMAT.recognises_folder(folder):
            raise MalformedError("it does not list its pickle")
        return read_archive(folder)
