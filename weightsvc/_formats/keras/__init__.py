"""HDF5 files, both plain ones and those in the layouts of Keras 2 and Keras 3, and .keras archives.

Start with reading.py. It has hdf5.py list a file's datasets, and keras2.py or keras3.py name them. writing.py
writes the same layouts again, and attributes.py carries whatever other attributes a file has. Those modules
import h5py, which is slow, so this one imports them on demand.
"""

from collections.abc import Collection, Mapping, Sequence

from weightsvc._base.errors import NotFoundError
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, attributes_of
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.streaming import Progress
from weightsvc._formats.format import Format
from weightsvc._formats.shards import KERAS_SHARD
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
        from weightsvc._formats.keras.reading import open_hdf5

        # A shard that has its index is opened through that, and never gets here.
        if (match := KERAS_SHARD.fullmatch(file.name)) and _is_shard(file, match[1], int(match[2])):
            raise NotFoundError(
                f"{file} is one shard of Keras's weights, but no {match[1]}.weights.json beside it lists "
                "it. Copy that index and every shard, or rename this one to read it alone."
            )
        return open_hdf5(file)

    def open_shards(self, label: str, shards: Mapping[File, Sequence[str]]) -> Reader:
        from weightsvc._formats.keras.reading import open_keras3

        return open_keras3(label, shards, bookkeeping={})

    def cannot_hold(self, checkpoint: Checkpoint) -> Losses:
        from weightsvc._formats.keras.writing import cannot_be_datasets

        return cannot_be_datasets(checkpoint)

    def hidden_to_write(self, checkpoint: Checkpoint) -> Collection[Variable]:
        return attributes_of(checkpoint).values()

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        from weightsvc._formats.keras.writing import write_hdf5, write_keras_shards

        if split_suffix(output.name)[1] == ".json":
            write_keras_shards(checkpoint, output, on_progress)
        else:
            write_hdf5(checkpoint, output, on_progress)


FORMAT = _Hdf5()


def _is_shard(file: File, stem: str, number: int) -> bool:
    """Tell a shard from a whole file that is numbered in the same way, as by its epoch."""
    from weightsvc._formats.keras.reading import is_later_shard, starts_keras3_model

    if number > 0:
        return is_later_shard(file)
    # A first shard looks like a whole file, so only a whole file with the next number shows that it is one.
    following = file.folder.file(f"{stem}_00001.weights.h5")
    is_in_series = following is not None and FORMAT.recognises(following) and starts_keras3_model(following)
    return starts_keras3_model(file) and not is_in_series
