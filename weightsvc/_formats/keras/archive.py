"""The .keras archive: a config, an HDF5 file of weights, and assets such as vocabularies."""

import shutil
import zipfile
from collections.abc import Iterator

from weightsvc._base.errors import CorruptionError, FormatError
from weightsvc._base.names import FILES_SCOPE, MODEL_CONFIG, name_fault, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, hidden_variables, label_of
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.streaming import Progress
from weightsvc._formats import keras as hdf5
from weightsvc._formats.format import Format
from weightsvc._formats.json_text import read_header
from weightsvc._formats.neighbours import lies_within
from weightsvc._io.files import File, Folder
from weightsvc._io.local import Output

WEIGHTS = "model.weights.h5"
CONFIG = "config.json"
_METADATA = "metadata.json"


class _KerasArchive(Format):
    def recognises_folder(self, folder: Folder) -> bool:
        weights = folder.file(WEIGHTS)
        if weights is None or folder.is_archive:
            return weights is not None
        # As `model.save(directory, zipped=False)` writes it.
        return all(map(folder.file, (CONFIG, _METADATA))) and hdf5.FORMAT.recognises(weights)

    def open_folder(self, folder: Folder) -> Reader:
        from weightsvc._formats.keras.dialects import open_keras3

        members = folder.files() if folder.is_archive else _members_in_directory(folder)
        if CONFIG not in members:
            raise CorruptionError(f"{folder} holds {WEIGHTS} but no {CONFIG}. Save it again.")
        bookkeeping = {}
        for name, member in members.items():
            if name_fault(f"{FILES_SCOPE}/{name}"):
                raise FormatError(
                    f"{folder} holds a member called {name!r:.200}, which no Keras archive has."
                )
            if name != WEIGHTS:
                kept_as = MODEL_CONFIG if name == CONFIG else f"{FILES_SCOPE}/{name}"
                bookkeeping[kept_as] = read_header(member, 0, member.size, str(member))
        return open_keras3(str(folder), {members[WEIGHTS]: []}, bookkeeping)

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        from weightsvc._formats.keras.writing import require_keras3, write_keras3

        require_keras3(checkpoint, output)
        if MODEL_CONFIG not in checkpoint:
            raise FormatError(
                f"{label_of(checkpoint)} has no Keras config, which {output} needs. Export a .weights.h5."
            )
        # HDF5 cannot be written in one pass.
        with (
            output.files(output.name) as [file],
            zipfile.ZipFile(file, "w") as archive,
            output.scratch() as weights,
        ):
            for name, content in files_beside_weights(checkpoint):
                archive.writestr(name, content)
            write_keras3(checkpoint, weights, on_progress)
            weights.seek(0)
            with archive.open(WEIGHTS, "w", force_zip64=True) as member:
                shutil.copyfileobj(weights, member)


FORMAT = _KerasArchive()


def _members_in_directory(directory: Folder) -> dict[str, File]:
    members = {name: file for name in (WEIGHTS, CONFIG, _METADATA) if (file := directory.file(name))}
    if assets := directory.folder("assets"):
        members |= {f"assets/{path}": file for path, file in assets.files().items()}
    for file in members.values():
        if not lies_within(file, directory, members[WEIGHTS]):
            raise FormatError(f"{file} links out of its directory. weightsvc does not follow that.")
    return members


def files_beside_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, bytes]]:
    for variable in hidden_variables(checkpoint):
        name = CONFIG if variable.name == MODEL_CONFIG else relative_to(variable.name, FILES_SCOPE)
        # A name from a server is checked again before it becomes a path.
        if name and not name_fault(name):
            yield name, variable[...].item()
