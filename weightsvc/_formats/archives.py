"""Zip, tar and gzip files, which hold a checkpoint of another format.

The archive is opened as a Folder. If no format takes that folder as a whole, it is searched for one.
"""

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.locate import Located, locate_in_archive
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


def _open_archive(file: File) -> tuple[str, Folder]:
    """Return what messages call the archive's kind, and its members."""
    if is_zip(file):
        return "zip", open_zip(file)
    if is_gzip(file):
        return open_gzip(file)
    return "tar", open_tar(file)
