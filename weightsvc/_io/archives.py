"""The folders within an archive, which lists only the paths of its files."""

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
from weightsvc._io.checksums import CheckedBytes, MalformedError
from weightsvc._io.files import File, Folder, Joined, OpenFile, Stretch, check_expansion


class ArchiveFolder(Folder):
    """`members` may be filled later, until something is looked up."""

    is_archive = True

    def __init__(
        self,
        archive: File,
        members: Mapping[str, File],
        prefix: str = "",
        root: "ArchiveFolder | None" = None,
    ) -> None:
        self._archive, self._members, self._prefix, self._root = archive, members, prefix, root or self

    def names(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.files()})

    def open(self, name: str) -> File | Folder | None:
        if file := self._members.get(self._prefix + name):
            return file
        inner = f"{self._prefix}{name}/"
        return self.holding(inner) if self._places_within(inner) else None

    def files(self) -> dict[str, File]:
        """In the archive's own order."""
        if not self._prefix:
            return dict(self._members)
        within = sorted(self._root._index[place][::-1] for place in self._places_within(self._prefix))
        return {path.removeprefix(self._prefix): self._members[path] for _, path in within}

    def holding(self, path: str) -> "ArchiveFolder":
        """Return the folder in which a member of that path lies."""
        return ArchiveFolder(self._archive, self._members, path[: path.rfind("/") + 1], self._root)

    def label_of(self, name: str) -> str:
        return f"{self._archive}/{self._prefix}{name}"

    def __str__(self) -> str:
        return self.label_of("").removesuffix("/")

    @functools.cached_property
    def _index(self) -> list[tuple[str, int]]:
        """Each path and its number, sorted, so that no look-up goes through all of them."""
        return sorted((path, number) for number, path in enumerate(self._members))

    def _places_within(self, prefix: str) -> range:
        # "0" is the character after the slash.
        return range(*(bisect.bisect(self._root._index, (path,)) for path in (prefix, f"{prefix[:-1]}0")))


# A gzip file's content, read at any offset without unpacking it to a disk.


MAGIC = b"\x1f\x8b\x08"
_WITH_HEADER = 16 + zlib.MAX_WBITS
_GZIP_SEGMENT_BYTES = 4 * MIB
_GZIP_INPUT_BYTES = 64 * 1024
_SEGMENTS_KEPT = 4


class _State(NamedTuple):
    """Where unpacking can go on from. An inflater of None is at the start of a gzip member."""

    inflater: Any
    position: int


class Gunzipped(File):
    """Opening goes through all of it once, which verifies it, and notes the state at each segment."""

    def __init__(self, packed: File) -> None:
        self._packed, self._lock = packed, ProcessLock()
        self._recent: dict[int, bytes] = {}
        with self._source() as source:
            self._states, self._starts = self._scan(source)
        super().__init__(packed.folder, packed.name, self._starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        # An inflater cannot be pickled.
        return {**vars(self), "_states": [], "_recent": {}}

    def __str__(self) -> str:
        return str(self._packed)

    @contextlib.contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        with self._source(variable) as source:
            yield _OpenGunzipped(self, source)

    def peek(self, offset: int, size: int) -> bytes:
        # Every format peeks at every member, and opening the file would be most of that work.
        number = bisect.bisect_right(self._starts, offset) - 1
        if (start := offset - self._starts[number]) + size <= len(segment := self._recent.get(number, b"")):
            return segment[start : start + size]
        with self.reading() as file:
            return file.read(offset, max(min(size, self.size - offset), 0)).tobytes()

    def bytes_from(self, source: OpenFile, offset: int) -> memoryview:
        """Return those up to the end of the offset's segment."""
        number = bisect.bisect_right(self._starts, offset) - 1
        with self._lock:
            self._states = self._states or self._scan(source)[0]
            segment = self._recent.pop(number, None) or _inflate(source, self._states[number])[0]
            self._recent = dict([*self._recent.items(), (number, segment)][-_SEGMENTS_KEPT:])
        return memoryview(segment)[offset - self._starts[number] :]

    @contextlib.contextmanager
    def _source(self, variable: str | None = None) -> Iterator[OpenFile]:
        with self._packed.reading(variable) as source:
            try:
                yield source
            except zlib.error as error:
                raise CorruptionError(
                    f"Cannot {source.doing}: the file is cut short or damaged ({error}). Fetch it again."
                ) from None

    def _scan(self, source: OpenFile) -> tuple[list[_State], list[int]]:
        states, starts = [_State(None, 0)], [0]
        while True:
            segment, state = _inflate(source, states[-1])
            if not segment:
                return states, starts
            states.append(state)
            starts.append(starts[-1] + len(segment))
            check_expansion(self._packed, starts[-1])


def _inflate(source: OpenFile, state: _State) -> tuple[bytes, _State]:
    inflater, position = state.inflater and state.inflater.copy(), state.position
    pieces, remaining = [], _GZIP_SEGMENT_BYTES
    while remaining:
        data = source.read(position, min(_GZIP_INPUT_BYTES, source.size - position))
        if inflater is None:
            # Zeros may pad the file after a member.
            if not data.size:
                break
            if not data[0]:
                position += int(np.argmax(data != 0)) or data.size
                continue
            inflater = zlib.decompressobj(_WITH_HEADER)
        pieces.append(inflater.decompress(data, remaining))
        remaining -= len(pieces[-1])
        position += data.size - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
        if inflater.eof:
            inflater = None
        elif not (data.size or pieces[-1]):
            raise zlib.error("it ends too soon")
    return b"".join(pieces), _State(inflater, position)


class _OpenGunzipped(OpenFile):
    def __init__(self, file: Gunzipped, source: OpenFile) -> None:
        self._file, self._source, self.size, self.doing = file, source, file.size, source.doing

    def read_into(self, offset: int, buffer: Array) -> None:
        while buffer.size:
            if offset >= self.size:
                raise CorruptionError(f"Cannot {self.doing}: the file ends before byte {offset}.")
            data = np.frombuffer(self._file.bytes_from(self._source, offset), np.uint8)[: buffer.size]
            buffer[: data.size] = data
            offset, buffer = offset + data.size, buffer[data.size :]


# The files in a tar archive, read in place.


_MAGIC_OFFSET, _MAGIC = 257, b"ustar"
_MAX_LINK_HOPS = 8


def is_tar(file: File) -> bool:
    return file.peek(_MAGIC_OFFSET, len(_MAGIC) + 1) in (_MAGIC + b"\0", _MAGIC + b" ")


def open_tar(file: File, packed: File) -> Folder:
    """`packed` is the gzip file that holds it, or else the archive itself."""
    # Of two members with one name the later counts, as when they are unpacked.
    infos = {posixpath.normpath(info.name).lstrip("/"): info for info in _list_members(file)}
    members: dict[str, File] = {}
    root = ArchiveFolder(file, members)
    for path, info in infos.items():
        for _ in range(_MAX_LINK_HOPS):
            if info.islnk() or info.issym():
                beside = posixpath.dirname(info.name) if info.issym() else ""
                info = infos.get(posixpath.normpath(posixpath.join(beside, info.linkname)), info)
        if info.issparse():
            raise FormatError(f"{root.label_of(path)} is stored as a sparse file. Unpack the archive first.")
        if info.isreg():
            stretch = Stretch(file, info.offset_data, info.size)
            members[path] = Joined(root.holding(path), posixpath.basename(path), [stretch])
    # Any number of links may repeat one member.
    check_expansion(packed, sum(member.size for member in members.values()))
    return root


def _list_members(file: File) -> list[tarfile.TarInfo]:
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


# The files in a zip archive, each read at any offset, verified, in bounded memory.


_LOCAL_HEADER = struct.Struct("<4s22xHH")
# The signature of each kind of closing record, and where it has the number of members and their list's size.
_CLOSING_RECORDS = {b"PK\x06\x06": struct.Struct("<32xQQ"), b"PK\x05\x06": struct.Struct("<10xHI")}
_TAIL_BYTES = 66_000
_ENCRYPTED = 1
_SEGMENT_BYTES = 4 * MIB
_INPUT_BYTES = 64 * 1024


def open_zip(file: File) -> Folder:
    count, members = _count_members(file), dict[str, Member]()
    root = ArchiveFolder(file, members)
    with file.reading() as source, source.stream() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                # One wrong length in the list would swallow the members after it.
                if len(archive.infolist()) != count:
                    raise zipfile.BadZipFile(f"it lists {len(archive.infolist())} of {count} members")
                infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
                if sum(info.compress_size for info in infos) > file.size:
                    raise CorruptionError(f"The members of {file} claim more than its {file.size} bytes.")
                check_expansion(file, sum(info.file_size for info in infos))
                for info in infos:
                    members[info.filename] = Member(root.holding(info.filename), file, info, source)
                    # No checksum covers the names, but each is written twice, and opening compares the two.
                    archive.open(info).close()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise CorruptionError(
                f"{file} is a zip archive that is cut short or damaged ({error}). Fetch it again."
            ) from None
    if len(members) < len(infos):
        raise CorruptionError(f"{file} holds two members of one name. Save it again.")
    return root


def _count_members(file: File) -> int | None:
    tail = file.peek(max(file.size - _TAIL_BYTES, 0), _TAIL_BYTES)
    last = tail.rfind(b"PK\x05\x06")
    # The 64-bit record, if there is one, lies 76 bytes before the plain one.
    for at in (last - 76, last):
        if at >= 0 and (record := _CLOSING_RECORDS.get(tail[at : at + 4])) and at + record.size <= len(tail):
            count, size = record.unpack_from(tail, at)
            if count > MAX_VARIABLES or size > MAX_HEADER_BYTES:
                raise LimitError(
                    f"{file} lists {count} members in {size} bytes; "
                    f"the limits are {MAX_VARIABLES} and {MAX_HEADER_BYTES}."
                )
            return int(count)
    return None


class Member(File):
    """The first read of any part goes through all of it, since one checksum covers it."""

    def __init__(self, folder: Folder, archive: File, info: zipfile.ZipInfo, source: OpenFile) -> None:
        super().__init__(folder, info.filename.rpartition("/")[2], info.file_size)
        self._archive = archive
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise FormatError(f"{self} is encrypted, or compressed other than by deflate. Unpack it first.")
        is_stored = info.compress_type == zipfile.ZIP_STORED
        damaged = CorruptionError(f"{archive} is wrong about its member {info.filename!r}. Fetch it again.")
        if not 0 <= info.header_offset <= archive.size - _LOCAL_HEADER.size:
            raise damaged
        signature, *lengths = _LOCAL_HEADER.unpack(source.read(info.header_offset, _LOCAL_HEADER.size).data)
        self._start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if signature != b"PK\x03\x04" or self._start + info.compress_size > archive.size:
            raise damaged
        if is_stored and info.compress_size != self.size:
            raise damaged
        self._bytes = (
            CheckedBytes(self._start, self.size, info.CRC, extend=_extend_crc)
            if is_stored
            else _Deflated(self._start, info)
        )

    @contextlib.contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        with self._archive.reading(variable) as file:
            yield _OpenMember(file, self._bytes, self.size)

    def peek(self, offset: int, size: int) -> bytes:
        size = max(min(size, self.size - offset), 0)
        if isinstance(self._bytes, CheckedBytes):
            return self._archive.peek(self._start + offset, size)
        if offset or not size:
            with self.reading() as file:
                return file.read(min(offset, self.size), size).tobytes()
        with contextlib.suppress(zlib.error):
            return _inflater().decompress(self._archive.peek(self._start, 2 * size + 1024), size)  # type: ignore[no-any-return]
        return b""


class _OpenMember(OpenFile):
    def __init__(self, file: OpenFile, checked: "CheckedBytes | _Deflated", size: int) -> None:
        self._file, self._checked, self.size, self.doing = file, checked, size, file.doing

    def read_into(self, offset: int, buffer: Array) -> None:
        try:
            if offset + buffer.size > self.size:
                raise MalformedError(f"its member ends before byte {offset + buffer.size}")
            self._checked.read_into(self._file, offset, buffer)
        except (MalformedError, zlib.error) as fault:
            raise CorruptionError(
                f"Cannot {self.doing}: {fault}. The file is damaged. Copy it again."
            ) from None


def _inflater() -> Any:
    return zlib.decompressobj(-zlib.MAX_WBITS)


class _Deflated:
    """The first read notes the inflater's state at each segment, for later reads to start from."""

    def __init__(self, start: int, info: zipfile.ZipInfo) -> None:
        self._start, self._end, self._size, self._crc = (
            start,
            start + info.compress_size,
            info.file_size,
            info.CRC,
        )
        self._states: list[tuple[Any, int]] = []
        self._recent = (-1, b"")
        self._lock = ProcessLock()

    def __getstate__(self) -> dict[str, Any]:
        # An inflater cannot be pickled.
        return {**vars(self), "_states": [], "_recent": (-1, b"")}

    def read_into(self, file: OpenFile, start: int, out: Array) -> None:
        def deliver(number: int, segment: bytes) -> None:
            first = number * _SEGMENT_BYTES - start
            low, high = max(first, 0), min(first + len(segment), out.size)
            if low < high:
                out[low:high] = np.frombuffer(segment, np.uint8)[low - first : high - first]

        with self._lock:
            if not self._states:
                for number, segment in enumerate(self._scan(file)):
                    deliver(number, segment)
                return
            for number in range(start // _SEGMENT_BYTES, -(-(start + out.size) // _SEGMENT_BYTES)):
                if self._recent[0] != number:
                    inflater, position = self._states[number]
                    inflater = inflater.copy() if inflater else _inflater()
                    self._recent = number, self._inflate(file, inflater, position, number)[0]
                deliver(*self._recent)
            if start + out.size == self._size:
                self._recent = (-1, b"")

    def _scan(self, file: OpenFile) -> Iterator[bytes]:
        inflater, position, crc, states = _inflater(), self._start, 0, []
        for number in range(-(-self._size // _SEGMENT_BYTES)):
            states.append((inflater.copy() if number else None, position))
            segment, position = self._inflate(file, inflater, position, number)
            crc = zlib.crc32(segment, crc)
            yield segment
        if crc != self._crc:
            raise MalformedError(f"its checksum is {crc:08x} instead of {self._crc:08x}")
        self._states = states

    def _inflate(self, file: OpenFile, inflater: Any, position: int, number: int) -> tuple[bytes, int]:
        pieces, remaining = [], min(_SEGMENT_BYTES, self._size - number * _SEGMENT_BYTES)
        while remaining:
            data = file.read(position, min(_INPUT_BYTES, self._end - position))
            pieces.append(inflater.decompress(data, remaining))
            if not pieces[-1] and (inflater.eof or not data.size):
                raise MalformedError(f"it unpacks to less than its {self._size} bytes")
            position += data.size - len(inflater.unconsumed_tail)
            remaining -= len(pieces[-1])
        return b"".join(pieces), position


def _extend_crc(crc: int, data: Any) -> int:
    return zlib.crc32(data, crc)
