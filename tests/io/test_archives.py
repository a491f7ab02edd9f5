"""The inflater, which zip members and gzip files share. tests/formats has archives as sources."""

import gzip
import pickle
import struct
import zipfile
from unittest import mock

import numpy as np
import pytest

from weightsvc import CorruptionError
from weightsvc._io import archives
from weightsvc._io.local import LocalFolder

SEGMENT = 1000
DATA = np.random.default_rng(0).integers(0, 16, 7 * SEGMENT, np.uint8).tobytes()


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(archives, "_SEGMENT_BYTES", SEGMENT)
    monkeypatch.setattr(archives, "_INPUT_BYTES", 100)


def write_zip(path, data):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", data)


def write_gzip(path, data):
    path.write_bytes(gzip.compress(data))


def write_padded_gzip_members(path, data):
    pieces = data[:SEGMENT], b"", data[SEGMENT:2500], data[2500:]
    path.write_bytes(b"".join(gzip.compress(piece) + bytes(250) for piece in pieces))


def member_of(path):
    file = LocalFolder(path.parent).file(path.name)
    folder = archives.open_zip(file) if archives.is_zip(file) else archives.open_gzip(file)[1]
    return folder.file("data")


def read(file, start, end):
    with file.reading() as opened:
        return opened.read(start, end - start).tobytes()


@pytest.mark.parametrize("write", [write_zip, write_gzip, write_padded_gzip_members])
@pytest.mark.parametrize("size", [0, SEGMENT - 1, SEGMENT, 6500, len(DATA)])
def test_any_range_is_right_also_in_a_pickle(tmp_path, write, size):
    data = DATA[:size]
    write(tmp_path / "data", data)
    member = member_of(tmp_path / "data")
    assert member.size == size
    ranges = np.sort(np.random.default_rng(1).integers(0, size + 1, (20, 2))).tolist()
    for file in (member, pickle.loads(pickle.dumps(member))):
        for start, end in [*ranges, (0, size), (size, size)]:
            assert read(file, start, end) == data[start:end]
            assert file.peek(start, 30) == data[start : start + 30]


@pytest.mark.parametrize("write", [write_zip, write_gzip])
def test_after_the_first_pass_a_read_unpacks_only_its_segments(tmp_path, monkeypatch, write):
    write(tmp_path / "data", DATA)
    member = member_of(tmp_path / "data")
    read(member, 0, 1)
    monkeypatch.setattr(archives, "_inflate", inflate := mock.Mock(wraps=archives._inflate))
    assert read(member, 4990, 5010) + read(member, 5010, 5020) == DATA[4990:5020]
    assert inflate.call_count == 2


@pytest.mark.parametrize(
    ("field_offset", "value", "message"),
    [(16, 0, "its checksum is"), (20, 500, "it ends too soon"), (24, 7001, "less than its 7001 bytes")],
    ids=["crc", "packed size", "size"],
)
def test_a_zip_member_that_belies_its_entry_is_refused_at_every_read(tmp_path, field_offset, value, message):
    write_zip(path := tmp_path / "data", DATA)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + field_offset, value)
    path.write_bytes(content)
    member = member_of(path)
    for _ in range(2):
        with pytest.raises(CorruptionError, match=message):
            read(member, 0, 1)


@pytest.mark.parametrize("trailer", [b"", bytes(8)], ids=["absent", "wrong"])
def test_a_gzip_file_is_verified_when_it_is_opened(tmp_path, trailer):
    (tmp_path / "data").write_bytes(gzip.compress(DATA)[:-8] + trailer)
    with pytest.raises(CorruptionError, match="cut short or damaged"):
        member_of(tmp_path / "data")
