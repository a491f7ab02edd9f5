"""A bundle's data files, and what to tell someone whose files do not fit their index."""

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._base.limits import MIB
from weightsvc._base.names import abridge
from weightsvc._checkpoint.dtypes import STRING, VARIANT
from weightsvc._formats import unreadable
from weightsvc._formats.tensorflow import paths
from weightsvc._formats.tensorflow.index import Index, Stored
from weightsvc._io.checksums import CheckedBytes, MalformedError
from weightsvc._io.files import File, OpenFile

# How much else is read to tell a flipped bit from the data of another step.
_DIAGNOSIS_BYTES = 64 * MIB
_DIAGNOSIS_TENSORS = 100


class Shards:
    """The data files. Each exists and is long enough for all that the index places in it."""

    def __init__(self, index_file: File, index: Index) -> None:
        self._index_file = index_file
        self._index = index
        self._files: dict[int, File] = {}
        for tensor in index.tensors:
            for stored in tensor.stored:
                if stored.size:
                    self._check(tensor.key, stored)

    def __getitem__(self, shard: int) -> File:
        return self._files[shard]

    def damage(self, file: OpenFile, stored: Stored, fault: MalformedError) -> CorruptionError:
        """Return the error for a part whose bytes are wrong."""
        if verdict := unreadable.stand_in(self._files[stored.shard]):
            return CorruptionError(f"Cannot {file.doing}: the file {verdict}")
        failed, checked = self._check_others(file, stored)
        if failed:
            cause = (
                f"So do {failed} of {checked} other tensors tried: {self._index_file.name} is probably "
                "from another step than its data. Copy all files of one save again."
            )
            return CorruptionError(f"Cannot {file.doing}: it fails verification ({fault}). {cause}")
        cause = (
            "The file is damaged" if checked else "The file is damaged, or from another step than its index"
        )
        return CorruptionError(f"Cannot {file.doing}: {fault}. {cause}. Copy it again.")

    def _check(self, key: str, stored: Stored) -> None:
        if stored.shard not in self._files:
            self._files[stored.shard] = self._find(key, stored.shard)
        file, end = self._files[stored.shard], stored.offset + stored.size
        if end <= file.size:
            return
        if verdict := unreadable.stand_in(file):
            kind = FormatError if file.size else CorruptionError
            raise kind(f"{file}, which should hold {key!r}, {verdict}")
        raise CorruptionError(
            f"{file} has {file.size} bytes, but {key!r} reaches to byte {end}. "
            f"It is cut short, or {self._index_file.name} is from another checkpoint: copy both again."
        )

    def _find(self, key: str, shard: int) -> File:
        name, folder = (
            paths.data_name(self._index_file.name, shard, self._index.shards),
            self._index_file.folder,
        )
        if isinstance(file := folder.open(name), File):
            return file
        present = paths.data_names_beside(self._index_file)
        beside = f" Beside the index there is only {abridge(present)}." if present else ""
        raise NotFoundError(
            f"{folder.label_of(name)}, which holds {key!r}, is missing.{beside} Copy every file of the save."
        )

    def _check_others(self, file: OpenFile, suspect: Stored) -> tuple[int, int]:
        others = (
            stored
            for tensor in self._index.tensors
            if tensor.dtype not in (STRING, VARIANT)
            for stored in tensor.stored
            if stored.shard == suspect.shard and stored.size and stored != suspect
        )
        failed = checked = spent = 0
        for stored in others:
            if checked < _DIAGNOSIS_TENSORS and spent + stored.size <= _DIAGNOSIS_BYTES:
                checked, spent = checked + 1, spent + stored.size
                try:
                    CheckedBytes(stored.offset, stored.size, stored.crc).verify(file)
                except MalformedError:
                    failed += 1
        return failed, checked
