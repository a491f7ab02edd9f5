"""One suite for every kind of Folder and File."""

import gzip
import io
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.io.sites import COMMIT, act_as_hub, act_as_object_stores, serve_site
from weightsvc import CorruptionError
from weightsvc._io.archives import open_gzip, open_tar, open_zip
from weightsvc._io.files import File, Folder
from weightsvc._io.local import LocalFolder
from weightsvc._io.remote import folder_on
from weightsvc._io.urls import host_and_path

LONG = np.random.default_rng(0).integers(0, 16, 3_000_000, np.uint8).tobytes()
FILES = {"b.bin": LONG, "a/größe #1.txt": b"text", "a/deep/empty": b""}


def directory(root):
    for name, data in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return LocalFolder(root)


def in_a_zip(root, compression):
    with zipfile.ZipFile(root / "all.zip", "w", compression, compresslevel=1) as packed:
        for name, data in FILES.items():
            packed.writestr(name, data)
    return open_zip(LocalFolder(root).file("all.zip"))


def in_a_tar(root):
    directory(root / "plain")
    with tarfile.open(root / "all.tar", "w") as packed:
        for name in FILES:
            packed.add(root / "plain" / name, name)
    return open_tar(LocalFolder(root).file("all.tar"))


def in_a_gzipped_tar(root):
    in_a_tar(root)
    (root / "all.tgz").write_bytes(gzip.compress((root / "all.tar").read_bytes(), 1))
    _, folder = open_gzip(LocalFolder(root).file("all.tgz"))
    return folder


def in_a_bucket(root):
    directory(root / "weights/run")
    with serve_site(root) as site, pytest.MonkeyPatch.context() as patch:
        act_as_object_stores(site, patch)
        yield folder_on(*host_and_path("s3://weights/run"))


def on_the_hub(root):
    directory(root / "owner/net" / COMMIT)
    with serve_site(root) as site, pytest.MonkeyPatch.context() as patch:
        act_as_hub(site, patch, root / "cache")
        yield folder_on(*host_and_path("hf://owner/net"))


KINDS = {
    "directory": directory,
    "zip": lambda root: in_a_zip(root, zipfile.ZIP_STORED),
    "deflated": lambda root: in_a_zip(root, zipfile.ZIP_DEFLATED),
    "tar": in_a_tar,
    "tgz": in_a_gzipped_tar,
}
SERVED_KINDS = {"hub": on_the_hub, "bucket": in_a_bucket}


@pytest.fixture(scope="module", params=[*KINDS, *SERVED_KINDS])
def folder(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    if request.param in KINDS:
        yield KINDS[request.param](root)
    else:
        yield from SERVED_KINDS[request.param](root)


def test_it_lists_what_it_holds(folder):
    assert folder.names() == ["a", "b.bin"]
    assert folder.open("a").names() == ["deep", "größe #1.txt"]
    assert {name: file.size for name, file in folder.files().items()} == {n: len(d) for n, d in FILES.items()}
    assert sorted(folder.open("a").files()) == ["deep/empty", "größe #1.txt"]


def test_it_tells_files_from_folders_and_from_nothing(folder):
    assert isinstance(folder.open("a/deep"), Folder)
    assert isinstance(folder.open("a/deep/empty"), File)
    assert folder.file("a") is None
    assert folder.folder("b.bin") is None
    for name in ("c", "b", "b.bin/c", "a/de", "nul\0"):
        assert folder.open(name) is None


def test_a_file_knows_its_place(folder):
    file = folder.file("a/größe #1.txt")
    assert file.name == "größe #1.txt"
    assert file.folder.file(file.name) == file == folder.folder("a").file(file.name)
    assert len({file, folder.file("a/größe #1.txt"), folder.file("b.bin")}) == 2
    assert str(file) == folder.label_of("a/größe #1.txt")
    assert file.real_folder().names() == file.folder.names()


def test_ranges_are_read_in_any_order_and_from_any_thread(folder):
    ranges = [(2_999_990, 10), (0, 1), (1_048_570, 1_100_000), (5, 0), (0, len(LONG))]
    with folder.file("b.bin").reading() as file, ThreadPoolExecutor(4) as pool:
        read = list(pool.map(lambda wanted: file.read(*wanted).tobytes(), ranges))
    assert read == [LONG[offset : offset + size] for offset, size in ranges]


def test_it_is_a_seekable_stream(folder):
    with folder.file("b.bin").reading() as file, file.stream() as stream:
        stream.seek(-3, io.SEEK_END)
        assert stream.read() == LONG[-3:]
        stream.seek(7)
        assert stream.read(4) == LONG[7:11]


def test_a_peek_stops_at_the_end(folder):
    assert folder.file("a/größe #1.txt").peek(1, 100) == b"ext"
    assert folder.file("a/deep/empty").peek(0, 8) == b""


def test_a_read_past_the_end_names_the_file_and_the_variable(folder):
    with pytest.raises(CorruptionError, match=r"'kernel' from .*b\.bin|'kernel' from .*all\.zip"):  # noqa: SIM117
        with folder.file("b.bin").reading("kernel") as file:
            file.read(len(LONG) - 1, 2)
