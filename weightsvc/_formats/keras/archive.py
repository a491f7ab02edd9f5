"""The .keras archive, zipped or not: a config, an HDF5 file of weights, and assets such as vocabularies.

Every member but the weights becomes a hidden variable, so that the archive can be written again after a push.
"""

import shutil
import zipfile
from collections.abc import Collection, Iterator

from weightsvc._base.errors import CorruptionError, FormatError
from weightsvc._base.names import FILES_SCOPE, MODEL_CONFIG, name_fault, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, assets_of, hidden_variables, label_of
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.streaming import Progress
from weightsvc._formats.format import Format
from weightsvc._formats.headers import read_whole
from weightsvc._formats.keras import FORMAT as HDF5
from weightsvc._formats.shards import check_lies_within
from weightsvc._io.files import File, Folder
from weightsvc._io.local import Output

_WEIGHTS = "model.weights.h5"
_CONFIG = "config.json"
_METADATA = "metadata.json"


class _KerasArchive(Format):
    def recognises_folder(self, folder: Folder) -> bool:
        weights = folder.file(_WEIGHTS)
        if weights is None:
            return False
        if folder.is_archive:
            return True
        # A directory must have all that `model.save(directory, zipped=False)` writes.
        return bool(folder.file(_CONFIG) and folder.file(_METADATA) and HDF5.recognises(weights))

    def open_folder(self, folder: Folder) -> Reader:
        from weightsvc._formats.keras.reading import open_keras3

        members = folder.files() if folder.is_archive else _members_in_directory(folder)
        if _CONFIG not in members:
            raise CorruptionError(f"{folder} holds {_WEIGHTS} but no {_CONFIG}. Save it again.")
        bookkeeping = {}
        for path, member in members.items():
            name = MODEL_CONFIG if path == _CONFIG else f"{FILES_SCOPE}/{path}"
            if name_fault(name):
                raise FormatError(
                    f"{folder} holds a member called {path!r:.200}, which no Keras archive has."
                )
            if path != _WEIGHTS:
                bookkeeping[name] = read_whole(member)
        return open_keras3(str(folder), {members[_WEIGHTS]: []}, bookkeeping)

    def cannot_hold(self, checkpoint: Checkpoint) -> Losses:
        return HDF5.cannot_hold(checkpoint)

    def hidden_to_write(self, checkpoint: Checkpoint) -> Collection[Variable]:
        return [*assets_of(checkpoint).values(), *HDF5.hidden_to_write(checkpoint)]

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        from weightsvc._formats.keras.writing import require_keras3, write_keras3

        require_keras3(checkpoint, output)
        if MODEL_CONFIG not in checkpoint:
            raise FormatError(
                f"{label_of(checkpoint)} has no Keras config, which {output} needs. Export a .weights.h5."
            )
        with (
            output.files(output.name) as [file],
            zipfile.ZipFile(file, "w") as archive,
            # HDF5 seeks as it writes, which a member of an archive does not allow.
            output.scratch() as weights,
        ):
            for path, content in files_beside_weights(checkpoint):
                archive.writestr(path, content)
            write_keras3(checkpoint, weights, on_progress)
            weights.seek(0)
            with archive.open(_WEIGHTS, "w", force_zip64=True) as member:
                shutil.copyfileobj(weights, member)


FORMAT = _KerasArchive()


def files_beside_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of each member of the checkpoint's archive, other than the weights."""
    for variable in hidden_variables(checkpoint):
        path = _CONFIG if variable.name == MODEL_CONFIG else relative_to(variable.name, FILES_SCOPE)
        # The name may come from a server, so it is checked again before it becomes a path.
        if path and not name_fault(path):
            yield path, variable[...].item()


def _members_in_directory(directory: Folder) -> dict[str, File]:
    """Return the files that Keras wrote in a directory, and none that someone put beside them."""
    members = {name: file for name in (_WEIGHTS, _CONFIG, _METADATA) if (file := directory.file(name))}
    if assets := directory.folder("assets"):
        members |= {f"assets/{path}": file for path, file in assets.files().items()}
    for file in members.values():
        check_lies_within(file, directory, members[_WEIGHTS])
    return members
