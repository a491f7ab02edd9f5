"""Zip, tar and gzip files as Folders, whose members are read in place, at any offset, in bounded memory.

`open_zip`, `open_tar` and `open_gzip` each return an `_ArchiveFolder`. A tar member is a range of the
archive, and a stored zip member is a range with a checksum. Compressed bytes, of a zip member or of a whole
gzip file, are read through `_SeekableInflater`, at the end of this file.
"""

import bisect
import contextlib
import functools
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_HEADER_BYTES, MAX_VARIABLES, MIB
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.checksums import CheckedBytes, MalformedError, check_crc
from weightsvc._io.files import File, Folder, Joined, OpenFile, Stretch, check_expansion, split_suffix


class _ArchiveFolder(Folder):
    """A folder within an archive. An archive lists only its files' paths, so its folders are implied."""

    is_archive = True

    def __init__(
        self,
        archive: File,
        members: Mapping[str, File],
        prefix: str = "",
        root: "_ArchiveFolder | None" = None,
    ) -> None:
        """`members` has all files of the archive by path. It may be filled until the first look-up."""
        self._archive = archive
        self._members = members
        self._prefix = prefix
        self._root = root or self

    def names(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.files()})

    def open(self, name: str) -> File | Folder | None:
        if file := self._members.get(self._prefix + name):
            return file
        inner = f"{self._prefix}{name}/"
        return self.folder_of(inner) if self._positions_under(inner) else None

    def files(self) -> dict[str, File]:
        """Return its files in the archive's own order, in which a compressed archive is quickest to read."""
        if not self._prefix:
            return dict(self._members)
        entries = [self._root._index[position] for position in self._positions_under(self._prefix)]
        entries.sort(key=lambda entry: entry[1])
        return {path.removeprefix(self._prefix): self._members[path] for path, _ in entries}

    def folder_of(self, path: str) -> "_ArchiveFolder":
        """Return the folder in which a member of that path lies."""
        return _ArchiveFolder(self._archive, self._members, path[: path.rfind("/") + 1], self._root)

    def label_of(self, name: str) -> str:
        return f"{self._archive}/{self._prefix}{name}"

    def __str__(self) -> str:
        return self.label_of("").removesuffix("/")

    @functools.cached_property
    def _index(self) -> list[tuple[str, int]]:
        """Each member's path and number, sorted by path, so that no look-up goes through all of them."""
        return sorted((path, number) for number, path in enumerate(self._members))

    def _positions_under(self, prefix: str) -> range:
        """Return where the index has the paths that start with `prefix`, which ends in a slash."""
        index = self._root._index
        # "0" is the character after the slash.
        return range(bisect.bisect(index, (prefix,)), bisect.bisect(index, (f"{prefix[:-1]}0",)))


class _OpenContent(OpenFile):
    """The verified, unpacked bytes of a zip member or of a gzip file."""

    def __init__(self, source: OpenFile, content: "CheckedBytes | _SeekableInflater", size: int) -> None:
        self._source = source
        self._content = content
        self.size = size
        self.doing = source.doing

    def read_into(self, offset: int, buffer: Array) -> None:
        try:
            if offset + buffer.size > self.size:
                raise MalformedError(f"its member ends before byte {offset + buffer.size}")
            self._content.read_into(self._source, offset, buffer)
        except MalformedError as fault:
            raise CorruptionError(
                f"Cannot {self.doing}: {fault}. The file is damaged. Copy it again."
            ) from None


# Zip.

_LOCAL_SIGNATURE, _END_SIGNATURE, _END_64_SIGNATURE = b"PK\x03\x04", b"PK\x05\x06", b"PK\x06\x06"
# A member's local header: its signature, and the lengths of the name and the extra field that follow.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# The records that end an archive: the number of members, and the size of the central directory.
_END_RECORDS = {_END_64_SIGNATURE: struct.Struct("<32xQQ"), _END_SIGNATURE: struct.Struct("<10xHI")}
# The 64-bit record, if there is one, starts this far before the plain one.
_END_64_DISTANCE = 76
# Both records and the longest comment fit in this.
_TAIL_BYTES = 66_000
_ENCRYPTED_FLAG = 1


def is_zip(file: File) -> bool:
    return file.peek(0, 4) in (_LOCAL_SIGNATURE, _END_SIGNATURE)


def open_zip(file: File) -> Folder:
    count = _declared_member_count(file)
    members: dict[str, File] = {}
    root = _ArchiveFolder(file, members)
    with file.reading() as source, source.stream() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                infos = _checked_file_infos(file, archive, count)
                # PyTorch can be told to compute no checksums, and then writes 0 for each of its members.
                has_crcs = any(info.CRC for info in infos) or not any(map(_is_from_pytorch, infos))
                for info in infos:
                    folder = root.folder_of(info.filename)
                    members[info.filename] = _ZipMember(folder, file, info, source, has_crc=has_crcs)
                    # No checksum covers the names, but each is written twice, and opening compares the two.
                    archive.open(info).close()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise CorruptionError(
                f"{file} is a zip archive that is cut short or damaged ({error}). Fetch it again."
            ) from None
    if len(members) < len(infos):
        raise CorruptionError(f"{file} holds two members of one name. Save it again.")
    return root


def _is_from_pytorch(info: zipfile.ZipInfo) -> bool:
    return info.filename.endswith("/.data/serialization_id")


def _declared_member_count(file: File) -> int | None:
    """Return how many members the end record declares. Raise before zipfile would parse too many."""
    tail = file.peek(max(file.size - _TAIL_BYTES, 0), _TAIL_BYTES)
    plain_at = tail.rfind(_END_SIGNATURE)
    for at in (plain_at - _END_64_DISTANCE, plain_at):
        record = _END_RECORDS.get(tail[at : at + 4])
        if at < 0 or record is None or at + record.size > len(tail):
            continue
        count, size = record.unpack_from(tail, at)
        if count > MAX_VARIABLES or size > MAX_HEADER_BYTES:
            raise LimitError(
                f"{file} lists {count} members in {size} bytes; "
                f"the limits are {MAX_VARIABLES} and {MAX_HEADER_BYTES}."
            )
        return int(count)
    return None


def _checked_file_infos(file: File, archive: zipfile.ZipFile, count: int | None) -> list[zipfile.ZipInfo]:
    """Return the members that are files. Raise if their number or their sizes cannot be right."""
    # One wrong length in the central directory would swallow the members after it.
    if len(archive.infolist()) != count:
        raise zipfile.BadZipFile(f"it lists {len(archive.infolist())} of {count} members")
    infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
    if sum(info.compress_size for info in infos) > file.size:
        raise CorruptionError(f"The members of {file} claim more than its {file.size} bytes.")
    check_expansion(file, sum(info.file_size for info in infos))
    return infos


class _ZipMember(File):
    """A file in a zip archive. One checksum covers all of it, so the first read goes through all of it."""

    def __init__(
        self, folder: Folder, archive: File, info: zipfile.ZipInfo, source: OpenFile, *, has_crc: bool
    ) -> None:
        super().__init__(folder, info.filename.rpartition("/")[2], info.file_size)
        is_stored = info.compress_type == zipfile.ZIP_STORED
        if info.flag_bits & _ENCRYPTED_FLAG or not (is_stored or info.compress_type == zipfile.ZIP_DEFLATED):
            raise FormatError(f"{self} is encrypted, or compressed other than by deflate. Unpack it first.")
        start = _data_offset(source, info)
        if start is None or (is_stored and info.compress_size != self.size):
            raise CorruptionError(f"{archive} is wrong about its member {info.filename!r}. Fetch it again.")
        self._archive = archive
        self._start = start
        self._content: CheckedBytes | _SeekableInflater
        if is_stored:
            self._content = CheckedBytes(
                start, self.size, info.CRC, extend=_extend_crc32 if has_crc else _ignore
            )
        else:
            stream = _Stream(
                start, start + info.compress_size, size=self.size, crc=info.CRC if has_crc else None
            )
            # An archive may have very many members, so each keeps little.
            self._content = _SeekableInflater(stream, cached_segments=1)

    @contextlib.contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        with self._archive.reading(variable) as source:
            yield _OpenContent(source, self._content, self.size)

    def peek(self, offset: int, size: int) -> bytes:
        """Where it can, skip the checksum, which would take a pass over the whole member."""
        size = max(min(size, self.size - offset), 0)
        if isinstance(self._content, CheckedBytes):
            return self._archive.peek(self._start + offset, size)
        if offset or not size:
            return super().peek(offset, size)
        # This much is enough even if the bytes grew when they were packed.
        packed = self._archive.peek(self._start, 2 * size + 1024)
        try:
            return zlib.decompressobj(_RAW_DEFLATE).decompress(packed, size)
        except zlib.error:
            return b""


def _data_offset(source: OpenFile, info: zipfile.ZipInfo) -> int | None:
    """Return where a member's bytes start, or None if it has no header there or does not fit the archive."""
    if not 0 <= info.header_offset <= source.size - _LOCAL_HEADER.size:
        return None
    header = source.read(info.header_offset, _LOCAL_HEADER.size)
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header.data)
    start: int = info.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
    if signature != _LOCAL_SIGNATURE or start + info.compress_size > source.size:
        return None
    return start


def _extend_crc32(crc: int, data: Any) -> int:
    return zlib.crc32(data, crc)


def _ignore(crc: int, _data: Any) -> int:
    return crc


# Tar.

_TAR_MAGICS, _TAR_MAGIC_OFFSET = (b"ustar\0", b"ustar "), 257
_MAX_LINK_HOPS = 8


def is_tar(file: File) -> bool:
    return file.peek(_TAR_MAGIC_OFFSET, len(_TAR_MAGICS[0])) in _TAR_MAGICS


def open_tar(file: File, packed: File | None = None) -> Folder:
    """Return the files in a tar archive. `packed` is the gzip file that holds the archive, if one does."""
    # Of two members with one name the later counts, as when they are unpacked.
    infos = {posixpath.normpath(info.name).lstrip("/"): info for info in _list_tar(file)}
    members: dict[str, File] = {}
    root = _ArchiveFolder(file, members)
    for path, info in infos.items():
        target = _follow_links(info, infos)
        if target.issparse():
            raise FormatError(f"{root.label_of(path)} is stored as a sparse file. Unpack the archive first.")
        if target.isreg():
            stretch = Stretch(file, target.offset_data, target.size)
            members[path] = Joined(root.folder_of(path), posixpath.basename(path), [stretch])
    # Any number of links may repeat one member, so each counts as a copy.
    check_expansion(packed or file, sum(member.size for member in members.values()))
    return root


def _list_tar(file: File) -> list[tarfile.TarInfo]:
    infos: list[tarfile.TarInfo] = []
    try:
        with file.reading() as source, source.stream() as stream, tarfile.TarFile(fileobj=stream) as archive:
            for info in archive:
                if info.size < 0 or archive.offset > file.size:
                    raise tarfile.ReadError(f"{info.name!r:.200} reaches beyond its end")
                infos.append(info)
                if len(infos) > MAX_VARIABLES:
                    raise LimitError(f"{file} has more than the limit of {MAX_VARIABLES} members.")
            # tarfile takes a damaged or missing header for the end.
            if file.peek(archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it lacks its end")
    except (tarfile.TarError, ValueError, LookupError, OverflowError, MemoryError, RecursionError) as error:
        raise CorruptionError(
            f"{file} is a tar archive that is cut short or damaged ({error}). Fetch it again."
        ) from None
    return infos


def _follow_links(info: tarfile.TarInfo, infos: Mapping[str, tarfile.TarInfo]) -> tarfile.TarInfo:
    """Return the member that a link stands for. One that leads out of the archive stays a link."""
    for _ in range(_MAX_LINK_HOPS):
        if info.issym():
            target = posixpath.join(posixpath.dirname(info.name), info.linkname)
        elif info.islnk():
            target = info.linkname
        else:
            break
        info = infos.get(posixpath.normpath(target), info)
    return info


# Gzip.

_GZIP_MAGIC = b"\x1f\x8b\x08"


def is_gzip(file: File) -> bool:
    return file.peek(0, len(_GZIP_MAGIC)) == _GZIP_MAGIC


def open_gzip(file: File) -> tuple[str, Folder]:
    """Return "tar" and the files of the tar archive that a gzip file holds, or "gzip" and its one file."""
    content = _GzipContent(file)
    if is_tar(content):
        return "tar", open_tar(content, file)
    members: dict[str, File] = {}
    root = _ArchiveFolder(file, members)
    name, _ = split_suffix(file.name)
    members[name] = Joined(root, name, [Stretch(content, 0, content.size)])
    return "gzip", root


class _GzipContent(File):
    """What a gzip file unpacks to. Opening goes through all of it, to verify it and to learn its size."""

    def __init__(self, packed: File) -> None:
        self._packed = packed
        self._inflater = _SeekableInflater(_Stream(0, packed.size), cached_segments=4)
        size = 0
        with packed.reading() as source:
            try:
                for segment in self._inflater.scan(source):
                    size += len(segment)
                    check_expansion(packed, size)
            except MalformedError as fault:
                raise CorruptionError(
                    f"Cannot {source.doing}: the file is cut short or damaged ({fault}). Fetch it again."
                ) from None
        super().__init__(packed.folder, packed.name, size)

    def __str__(self) -> str:
        return str(self._packed)

    @contextlib.contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        with self._packed.reading(variable) as source:
            yield _OpenContent(source, self._inflater, self.size)

    def peek(self, offset: int, size: int) -> bytes:
        # Every format peeks at every member of a tar archive, and opening the file would be most of the work.
        return self._inflater.cached(offset, size) or super().peek(offset, size)


# Deflate.

_SEGMENT_BYTES = 4 * MIB
_INPUT_BYTES = 64 * 1024
# zlib's `wbits` for bare deflate data, and for deflate data between a gzip header and trailer.
_RAW_DEFLATE, _GZIP = -zlib.MAX_WBITS, 16 + zlib.MAX_WBITS


class _Stream(NamedTuple):
    """The range of a file that holds compressed bytes."""

    start: int
    end: int
    # The size and the CRC-32 of the unpacked bytes, which a zip archive states for each member.
    # A gzip file has them in its trailers, where zlib checks them.
    size: int | None = None
    crc: int | None = None

    @property
    def is_gzip(self) -> bool:
        return self.size is None


class _ResumePoint(NamedTuple):
    """The state of zlib, or None before a stream or gzip member starts, and the next offset in the file."""

    decompressor: Any
    position: int


class _SeekableInflater:
    """Reads any range of what a deflate stream unpacks to.

    Deflate can only be unpacked from its start. So a first pass verifies the whole stream, and saves zlib's
    state at the start of each segment of 4 MiB. Later reads unpack only the segments that they touch.
    """

    def __init__(self, stream: _Stream, cached_segments: int) -> None:
        self._stream = stream
        self._cached_segments = cached_segments
        self._size = 0
        self._points: list[_ResumePoint] = []
        # The segments that were read last, by number, with the oldest first.
        self._cache: dict[int, bytes] = {}
        self._lock = ProcessLock()

    def __getstate__(self) -> dict[str, Any]:
        # zlib's state cannot be pickled, so a copy makes the first pass again.
        return {**vars(self), "_points": [], "_cache": {}}

    def scan(self, source: OpenFile) -> Iterator[bytes]:
        """Make the first pass, and yield each segment. Raise MalformedError if the stream is damaged."""
        stream = self._stream
        points, point = [], _ResumePoint(None, stream.start)
        size = crc = 0
        while size != stream.size:
            points.append(point)
            segment, point = _inflate(source, stream, point, size)
            if not segment:
                break
            size += len(segment)
            if stream.crc is not None:
                crc = zlib.crc32(segment, crc)
            yield segment
        if stream.size not in (None, size):
            raise MalformedError(f"it unpacks to less than its {stream.size} bytes")
        if stream.crc is not None:
            check_crc(crc, stream.crc)
        self._points, self._size = points, size

    def read_into(self, source: OpenFile, start: int, out: Array) -> None:
        """Fill a flat uint8 array with the bytes from `start` on. Raise MalformedError if they are wrong."""
        end = start + out.size
        with self._lock:
            if not self._points:
                # The first pass serves this read too, so reading all of a member unpacks it only once.
                for number, segment in enumerate(self.scan(source)):
                    _copy_overlap(segment, number * _SEGMENT_BYTES, out, start)
                return
            for number in range(start // _SEGMENT_BYTES, -(-end // _SEGMENT_BYTES)):
                _copy_overlap(self._segment(source, number), number * _SEGMENT_BYTES, out, start)
            # A reader that has reached the end is most likely done.
            if end == self._size:
                self._cache.clear()

    def cached(self, start: int, size: int) -> bytes | None:
        """Return a range if it lies within one cached segment."""
        number, within = divmod(start, _SEGMENT_BYTES)
        segment = self._cache.get(number, b"")
        return segment[within : within + size] if within + size <= len(segment) else None

    def _segment(self, source: OpenFile, number: int) -> bytes:
        segment = self._cache.pop(number, None)
        if segment is None:
            segment, _ = _inflate(source, self._stream, self._points[number], number * _SEGMENT_BYTES)
        self._cache[number] = segment
        if len(self._cache) > self._cached_segments:
            del self._cache[next(iter(self._cache))]
        return segment


def _inflate(
    source: OpenFile, stream: _Stream, point: _ResumePoint, offset: int
) -> tuple[bytes, _ResumePoint]:
    """Unpack the segment that starts at `point`, which is byte `offset` of the unpacked bytes.

    Return the segment, which is short or empty at the stream's end, and the point after it.
    """
    decompressor = point.decompressor.copy() if point.decompressor else None
    position = point.position
    remaining = _SEGMENT_BYTES if stream.size is None else min(_SEGMENT_BYTES, stream.size - offset)
    pieces = []
    while remaining:
        data = source.read(position, min(_INPUT_BYTES, stream.end - position))
        if decompressor is None:
            if not data.size:
                break
            # A gzip file may have several members, and zeros may pad it after each.
            if stream.is_gzip and data[0] == 0:
                position += int(np.argmax(data != 0)) or data.size
                continue
            decompressor = zlib.decompressobj(_GZIP if stream.is_gzip else _RAW_DEFLATE)
        try:
            piece = decompressor.decompress(data.data, remaining)
        except zlib.error as error:
            raise MalformedError(str(error)) from None
        pieces.append(piece)
        remaining -= len(piece)
        if decompressor.eof:
            position = position + data.size - len(decompressor.unused_data) if stream.is_gzip else stream.end
            decompressor = None
        elif data.size or piece:
            position += data.size - len(decompressor.unconsumed_tail)
        else:
            raise MalformedError("it ends too soon")
    return b"".join(pieces), _ResumePoint(decompressor, position)


def _copy_overlap(segment: bytes, segment_start: int, out: Array, out_start: int) -> None:
    """Copy the bytes that a segment shares with `out`, given where each starts in the unpacked bytes."""
    low = max(segment_start, out_start)
    high = min(segment_start + len(segment), out_start + out.size)
    if low < high:
        out[low - out_start : high - out_start] = np.frombuffer(
            segment, np.uint8, high - low, low - segment_start
        )
