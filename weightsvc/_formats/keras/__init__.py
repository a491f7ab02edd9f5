"""HDF5: plain, and in the layouts of Keras 2 and Keras 3."""

import warnings
from collections.abc import Mapping, Sequence

from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.streaming import Progress
from weightsvc._formats.format import Format
from weightsvc._formats.shard_index import KERAS_SHARD
from weightsvc._formats.unreadable import HDF5_MAGIC
from weightsvc._io.files import File, split_suffix
from weightsvc._io.local import Output

_SMALLEST_USER_BLOCK = 512


class _Hdf5(Format):
    def recognises(self, file: File) -> bool:
        # The signature follows an optional user block, whose size is a power of two.
        offset = 0
        while offset < file.size:
            if file.peek(offset, len(HDF5_MAGIC)) == HDF5_MAGIC:
                return True
            offset = max(2 * offset, _SMALLEST_USER_BLOCK)
        return False

    def open(self, file: File) -> Reader:
        from weightsvc._formats.keras.dialects import open_hdf5

        # Any other number may as well be an epoch's.
        if (match := KERAS_SHARD.fullmatch(file.name)) and int(match[2]) == 0:
            warnings.warn(
                f"{file} is named like a first shard, but {match[1]}.weights.json is missing. "
                "It may hold only some of the weights.",
                stacklevel=2,
            )
        return open_hdf5(file)

    def open_shards(self, label: str, shards: Mapping[File, Sequence[str]]) -> Reader:
        from weightsvc._formats.keras.dialects import open_keras3

        return open_keras3(label, shards, {})

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        from weightsvc._formats.keras.writing import write_hdf5, write_keras_shards

        is_index = split_suffix(output.name)[1] == ".json"
        (write_keras_shards if is_index else write_hdf5)(checkpoint, output, on_progress)


FORMAT = _Hdf5()
