"""What a file format implements."""

from collections.abc import Mapping, Sequence

from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.streaming import Progress
from weightsvc._io.files import File, Folder
from weightsvc._io.local import Output


class Format:
    """A file format. It overrides `recognises` and `open`, or the same pair for folders, or both pairs.

    Every format is asked about files that are not its own, so it imports slow libraries only when it opens.
    """

    def recognises(self, file: File) -> bool:
        """Tell by a few of its bytes whether the file is of this format. Damage is for `open` to report."""
        return False

    def main_file(self, file: File) -> File:
        """Return the one file that stands for the checkpoint of which `file` is a part."""
        return file

    def open(self, file: File) -> Reader:
        """List the variables, and check all that reading them will rely on. Read no values yet."""
        raise NotImplementedError

    def recognises_folder(self, folder: Folder) -> bool:
        """Tell whether a directory or an archive, as a whole, is one checkpoint of this format."""
        return False

    def main_folder(self, folder: Folder) -> Folder:
        """Return the folder of the checkpoint that a recognised folder stands for."""
        return folder

    def open_folder(self, folder: Folder) -> Reader:
        """Open a recognised folder, as `open` does a file."""
        raise NotImplementedError

    def open_shards(self, label: str, shards: Mapping[File, Sequence[str]]) -> Reader | None:
        """Open the shards that a JSON index lists, or return None if this format has no such shards.

        `shards` maps each file to the keys that the index places in it.
        """
        return None

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        """Stream every variable into `output.files`, or raise before any file appears."""
        raise NotImplementedError
