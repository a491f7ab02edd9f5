"""Copying a Folder to a temporary directory, for a library that reads only directories."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from weightsvc._base.errors import from_os_error
from weightsvc._base.limits import MIB
from weightsvc._base.names import name_fault
from weightsvc._io.files import Folder


def temporary_copy(folder: Folder, owner: object) -> str:
    """Return the path of a copy that lives as long as `owner`."""
    try:
        directory = tempfile.mkdtemp(prefix="weightsvc-")
        weakref.finalize(owner, _remove, directory, os.getpid())
        for name, file in folder.files().items():
            # A name such as "../x", which an archive may hold, would lead out of the directory.
            if name_fault(name):
                continue
            path = Path(directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with file.reading() as source, source.stream() as stream, path.open("xb") as copy:
                shutil.copyfileobj(stream, copy, 16 * MIB)
    except OSError as error:
        raise from_os_error(error, f"copy {folder} to the temporary directory") from None
    return directory


def _remove(directory: str, creator_pid: int) -> None:
    # A forked child must leave the directory to its parent.
    if os.getpid() == creator_pid:
        shutil.rmtree(directory, ignore_errors=True)
