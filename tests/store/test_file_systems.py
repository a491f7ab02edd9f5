"""Storage that lacks something: hard links, a directory's fsync, or conditional puts."""

import errno
import os
import stat
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

import weightsvc
from tests import services
from tests.servers import serve_handlers
from weightsvc import UnavailableError
from weightsvc._io import buckets
from weightsvc._store.blobs import DirectoryBlobs
from weightsvc._store.s3 import S3Blobs

KEY = "journal/000000000001"


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def blobs_without_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing_with(errno.EPERM))
    return DirectoryBlobs(tmp_path)


@pytest.mark.parametrize("stalled_call", ["link", "listdir", "replace"])
def test_without_hard_links_a_late_write_replaces_nothing(blobs_without_links, stalled_call, monkeypatch):
    real = getattr(os, stalled_call)

    def overtaken(*arguments):
        monkeypatch.setattr(os, stalled_call, real)
        blobs_without_links.create(KEY, b"acknowledged")
        assert blobs_without_links.get(KEY) == b"acknowledged"
        return real(*arguments)

    monkeypatch.setattr(os, stalled_call, overtaken)
    blobs_without_links.create(KEY, b"late")
    assert blobs_without_links.get(KEY) == b"acknowledged"
    assert list(blobs_without_links.sizes("journal")) == [KEY]


def test_without_hard_links_a_write_outlives_a_rival_that_crashes(blobs_without_links, tmp_path, monkeypatch):
    real = os.replace

    def fenced_off(partial, path):
        monkeypatch.setattr(os, "replace", real)
        partial.unlink()
        (tmp_path / f"{KEY}.0badf00d.partial").write_bytes(b"crashed")
        real(partial, path)

    monkeypatch.setattr(os, "replace", fenced_off)
    blobs_without_links.create(KEY, b"record")
    assert blobs_without_links.sizes("journal") == {KEY: len(b"record")}


def fail_on_directories(monkeypatch, number):
    real = os.fsync

    def fsync(descriptor):
        is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        (failing_with(number) if is_directory else real)(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_directory_that_cannot_be_synced_is_no_fault_but_a_failed_sync_is(tmp_path, monkeypatch):
    fail_on_directories(monkeypatch, errno.ENOTSUP)
    weightsvc.save({"w": 1}, "net").export(f"{tmp_path}/exported/")
    assert weightsvc.open(tmp_path / "exported")["w"][...] == 1
    fail_on_directories(monkeypatch, errno.EIO)
    with pytest.raises(UnavailableError, match="Input/output error"):
        weightsvc.save({"w": 2}, "net")


NO_DIRECTORY_SYNC = """
#include <errno.h>
#include <sys/stat.h>
int fsync(int descriptor) {
    struct stat status;
    if (fstat(descriptor, &status) == 0 && !S_ISDIR(status.st_mode)) return 0;
    errno = EINVAL;
    return -1;
}
int fdatasync(int descriptor) { return fsync(descriptor); }
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It needs LD_PRELOAD.")
def test_sqlite_too_commits_where_a_directory_cannot_be_synced(tmp_path):
    library = tmp_path / "no_sync.so"
    compiler = [services.program("cc"), "-shared", "-fPIC", "-o", library, "-x", "c", "-"]
    subprocess.run(compiler, input=NO_DIRECTORY_SYNC, text=True, check=True)
    saving = [sys.executable, "-c", "import weightsvc; weightsvc.save({'w': 1}, 'net')"]
    subprocess.run(saving, env=os.environ | {"LD_PRELOAD": str(library)}, check=True)
    assert weightsvc.open("net:1")["w"][...] == 1


@pytest.fixture(params=["rejects", "ignores"])
def limited_s3(request, monkeypatch):
    """What a store without conditional puts does with them, and its objects by path."""
    objects = {}

    def answer(handler, status):
        handler.send_response(status)
        size = len(objects.get(handler.path, b"")) if handler.command == "HEAD" else 0
        handler.send_header("Content-Length", size)
        handler.send_header("ETag", '"1"')
        handler.send_header("Last-Modified", handler.date_time_string())
        handler.end_headers()

    def put(handler):
        data = handler.rfile.read(int(handler.headers["Content-Length"]))
        if request.param == "rejects" and "If-None-Match" in handler.headers:
            return answer(handler, 501)
        objects[handler.path] = data
        return answer(handler, 200)

    def delete(handler):
        del objects[handler.path]
        answer(handler, 204)

    def head(handler):
        answer(handler, 200 if handler.path in objects else 404)

    monkeypatch.setattr(buckets, "RETRIES", 0)
    with serve_handlers(do_PUT=put, do_DELETE=delete, do_HEAD=head) as address:
        for name, value in services.S3(urlsplit(f"//{address}").port).environment().items():
            monkeypatch.setenv(name, value)
        yield request.param, objects


def test_s3_without_conditional_puts_is_written_only_by_choice(limited_s3, monkeypatch):
    behaviour, objects = limited_s3
    blobs = S3Blobs("s3://weights/team")
    for write in (lambda: blobs.create(KEY, b"record"), lambda: blobs.put("packs/first", [b"values"])):
        with pytest.raises(UnavailableError, match=f"store {behaviour} .* AWS_CONDITIONAL_PUT=disabled"):
            write()
    assert objects == {}

    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    blobs = S3Blobs("s3://weights/team")
    for data in (b"first", b"second"):
        blobs.create(KEY, data)
    assert objects == {f"/weights/team/{KEY}": b"first"}
