"""Zip, tar and gzip files, which hold a checkpoint of another format.

The archive is opened as a Folder. If no format takes that folder as a whole, it is searched for one.
A path may also lead into an archive, as agent.zip/policy.pth does.
"""

from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.locate import Located, locate, locate_in_archive
from weightsvc._formats.table import FORMATS, what_is_read
from weightsvc._io.archives import is_gzip, is_tar, is_zip, open_gzip, open_tar, open_zip
from weightsvc._io.files import File, Folder


class _Archives(Format):
    def recognises(self, file: File) -> bool:
        return is_zip(file) or is_gzip(file) or is_tar(file)

    def open(self, file: File) -> Reader:
        kind, folder = _open_archive(file)
        for row in FORMATS:
            if row.load().recognises_folder(folder):
                return Located(row.load(), folder, folder).reader()
        # An archive within an archive is not searched, or one that holds itself would never end.
        if not file.folder.is_archive and (located := locate_in_archive(folder)):
            return located.reader()
        raise FormatError(f"{file} is a {kind} archive of {abridge(list(folder.files()))}. {what_is_read()}")


FORMAT = _Archives()


def locate_inside(archive: File, path: str) -> Located:
    """Find the checkpoint that a path within an archive means. Raise if it means none."""
    _, folder = _open_archive(archive)
    *parents, name = path.split("/")
    inner = folder.folder("/".join(parents)) if parents else folder
    if inner and (located := locate(inner, name)):
        return located
    raise NotFoundError(f"{archive} has no {path!r}. It holds {abridge(list((inner or folder).files()))}.")


def _open_archive(file: File) -> tuple[str, Folder]:
    """Return what messages call the archive's kind, and its members."""
    if is_zip(file):
        return "zip", open_zip(file)
    if is_gzip(file):
        return open_gzip(file)
    return "tar", open_tar(file)
