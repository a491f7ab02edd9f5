"""Zip, tar and gzip, which hold a checkpoint of another format as a folder or as a file."""

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.table import FORMATS, what_is_read
from weightsvc._io import archives as gzip
from weightsvc._io.archives import ArchiveFolder, is_tar, open_tar
from weightsvc._io.files import File, Folder, Joined, Stretch, split_suffix

_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")


class _Archives(Format):
    def recognises(self, file: File) -> bool:
        return is_zip(file) or _is_gzip(file) or is_tar(file)

    def open(self, file: File) -> Reader:
        from weightsvc._formats.locate import Located, locate_in_archive

        kind, folder = _unpacked(file)
        for row in FORMATS:
            if row.load().recognises_folder(folder):
                return Located(row.load(), row.load().main_folder(folder), folder).reader()
        # Only once, or an archive that holds itself would never end.
        if not file.folder.is_archive and (located := locate_in_archive(folder)):
            return located.reader()
        raise FormatError(f"{file} is a {kind} archive of {abridge(list(folder.files()))}. {what_is_read()}")


FORMAT = _Archives()


def is_zip(file: File) -> bool:
    return file.peek(0, 4) in _ZIP_MAGICS


def _is_gzip(file: File) -> bool:
    return file.peek(0, len(gzip.MAGIC)) == gzip.MAGIC


def _unpacked(file: File) -> tuple[str, Folder]:
    from weightsvc._io.archives import open_zip

    if is_zip(file):
        return "zip", open_zip(file)
    plain = gzip.Gunzipped(file) if _is_gzip(file) else file
    if is_tar(plain):
        return "tar", open_tar(plain, file)
    members: dict[str, File] = {}
    root, name = ArchiveFolder(file, members), split_suffix(file.name)[0]
    members[name] = Joined(root, name, [Stretch(plain, 0, plain.size)])
    return "gzip", root
