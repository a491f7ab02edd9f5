"""A Keras model's vocabularies in a folder that is not Keras's own, as that of a tf-keras model is not.

They lie under assets/, as in a .keras archive. One more file tells which layer each belongs to, and marks
those assets as vocabularies, so that opening the folder takes them again.
"""

from collections.abc import Iterator

import numpy as np

from weightsvc._base.names import ASSETS_SCOPE, FILES_SCOPE, LOOKUPS, name_fault
from weightsvc._checkpoint.attachments import check_paths
from weightsvc._checkpoint.checkpoint import Checkpoint, assets_of
from weightsvc._formats.headers import read_whole
from weightsvc._formats.shards import check_lies_within
from weightsvc._formats.tensors import Tensor, in_memory
from weightsvc._io.files import File, Folder

_LOOKUPS_FILE = "weightsvc_lookups.json"


def vocabulary_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the content of each file that a folder gets for a checkpoint's vocabularies, by its path."""
    assets = assets_of(checkpoint)
    files = {name.removeprefix(f"{FILES_SCOPE}/"): asset[...].item() for name, asset in assets.items()}
    # The names may come from a server.
    check_paths(files)
    if files and LOOKUPS in checkpoint:
        files[_LOOKUPS_FILE] = checkpoint[LOOKUPS][...].item()
    return files


def vocabularies_in(directory: Folder, weights: File) -> Iterator[Tensor]:
    """Yield the hidden tensors for the files that `vocabulary_files` gave a folder, if it has those."""
    lookups = directory.file(_LOOKUPS_FILE)
    if lookups is None:
        return
    files = {LOOKUPS: lookups}
    if assets := directory.folder("assets"):
        files |= {f"{ASSETS_SCOPE}/{path}": file for path, file in assets.files().items()}
    for name, file in files.items():
        if not name_fault(name):
            check_lies_within(file, directory, weights)
            yield in_memory(name, np.array(read_whole(file), object))
