"""PyTorch's files, read without PyTorch: `torch.save`, TorchScript and torch.export.

Such a file is a pickle, and beside it the storages: the raw buffers of which tensors are views. Start with
reader.py, which finds both. pickles.py turns the pickle into inert data without running it, and contents.py
takes that apart into tensors and plain values. exported.py reads the archives of torch.export. writer.py
writes a file of `torch.save`, with the keys and the nest that state_dicts.py chooses.
"""

from collections.abc import Collection, Mapping, Sequence

from weightsvc._base.errors import FormatError
from weightsvc._base.names import NEST, abridge
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, whole_of
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.streaming import Progress
from weightsvc._formats.format import Format
from weightsvc._formats.pytorch import exported, reader, writer
from weightsvc._formats.rank_files import check_settings
from weightsvc._formats.shards import check_shard, shards_by_name, shards_of_format
from weightsvc._io.files import File, Folder
from weightsvc._io.local import Output


class _PyTorch(Format):
    joins_numbered_shards = True

    def recognises(self, file: File) -> bool:
        return reader.is_from_torch_save(file)

    def main_file(self, file: File) -> File:
        return shards_by_name(file)[0]

    def open(self, file: File) -> Reader:
        files = {shard.name: reader.read_saved(shard) for shard in shards_of_format(self, file)}
        for saved in files.values():
            check_settings(file, saved.contents.nest)
        keys = [key for saved in files.values() for key in saved.contents.tensors]
        if len(set(keys)) < len(keys):
            raise FormatError(
                f"The files that are numbered like {file} repeat each other's keys, so they are several "
                f"checkpoints: {abridge(list(files))}. Rename one to read it alone."
            )
        return reader.reader_of(str(file), list(files.values()))

    def recognises_folder(self, folder: Folder) -> bool:
        # An archive that was packed again need not start with the pickle, but has all its files in a folder.
        if not folder.is_archive:
            return False
        files = folder.files()
        if exported.is_exported(files):
            return True
        return all("/" in path for path in files) and reader.pickle_among(files) is not None

    def open_folder(self, folder: Folder) -> Reader:
        if exported.is_exported(folder.files()):
            return reader.reader_of(str(folder), [exported.read_exported(folder)])
        return reader.reader_of(str(folder), [reader.read_saved(folder)])

    def open_shards(self, label: str, shards: Mapping[File, Sequence[str]]) -> Reader:
        files = []
        for shard, promised in shards.items():
            saved = reader.read_saved(shard)
            check_shard(label, shard, promised, saved.contents.tensors)
            files.append(saved)
        return reader.reader_of(label, files)

    def cannot_hold(self, checkpoint: Checkpoint) -> Losses:
        return writer.losses_of(checkpoint)

    def hidden_to_write(self, checkpoint: Checkpoint) -> Collection[Variable]:
        whole = whole_of(checkpoint)
        return [whole[NEST]] if NEST in whole else []

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        writer.write(checkpoint, output, on_progress)


FORMAT = _PyTorch()
