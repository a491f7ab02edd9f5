"""Registries as people set them up: shared by a group, read-only, behind PgBouncer, or on a limited S3."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import weightsvc
from tests import services
from tests.relay import Relay
from tests.values import counting, flip_bit
from weightsvc import LimitError, UnavailableError
from weightsvc._checkpoint import reader
from weightsvc._io import local
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for
from weightsvc._store import publishing
from weightsvc._store.s3 import S3Blobs

GROUP = 54321
AS_USER = """
import os, sys, weightsvc, alembic.command, alembic.config
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for
# Python itself may lie where other users cannot read, so all is imported first.
weightsvc.connect(sys.argv[3]).save({"w": 1}, "net")
os.setgroups([int(sys.argv[2])]), os.setgid(int(sys.argv[1])), os.setuid(int(sys.argv[1])), os.umask(0o022)
"""


@pytest.fixture
def group_directory(monkeypatch):
    services.require(os.geteuid() == 0, "root, to be other users")
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, 0, GROUP)
        Path(directory).chmod(0o775)
        monkeypatch.setenv("WEIGHTSVC_REGISTRY", directory)
        yield Path(directory)


def as_user(user, code, tmp_path, group=GROUP):
    """Run code in a process of another user and group, and return what it printed."""
    command = [sys.executable, "-c", AS_USER + code, str(user), str(group), tmp_path / str(user)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_two_users_of_one_group_share_a_registry(group_directory, tmp_path):
    weightsvc.save({"w": 0}, "net")
    as_user(60001, "weightsvc.save({'w': 1}, 'net')", tmp_path)
    as_user(
        60002,
        "weightsvc.save({'w': 2}, 'net')\n"
        "assert backend_for().upkeep.collect(Retention(1, 0, grace=0)).freed",
        tmp_path,
    )
    assert [version.author is not None for version in weightsvc.connect().versions("net")] == [True]
    assert not any(path.stat().st_mode & stat.S_IWOTH for path in group_directory.rglob("*"))


def test_a_read_only_registry_opens_whole_and_check_says_what_it_finds(group_directory, tmp_path):
    catalog = group_directory / "catalog.sqlite"
    weightsvc.save({"w": counting(99)}, "net")
    flip_bit(next((group_directory / "packs").iterdir()), 100)
    shutil.copy(catalog, tmp_path / "stale")
    weightsvc.save({"w": 2}, "net")
    shutil.copyfile(tmp_path / "stale", catalog)
    code = "print(weightsvc.open('net:latest')['w'][...], backend_for().upkeep.check().damaged)"
    assert as_user(60001, code, tmp_path, group=1) == "2 {'net:1': ['w']}\n"


def use_registry():
    """Save, collect and list, with text that is not ASCII."""
    for number in range(8):
        weightsvc.save({"wörter": number}, "net:prod", metadata={"é": 1}, parents=["/dätä"])
    assert len(backend_for().upkeep.collect(Retention(keep_last=1, grace=0)).versions) == 6
    assert [(v.number, v.parents) for v in weightsvc.connect().versions("net")] == [
        (7, ["/dätä"]),
        (8, ["/dätä"]),
    ]


@pytest.mark.slow
def test_pgbouncer_in_transaction_mode(postgres, monkeypatch):
    with services.pgbouncer(postgres.new_database()) as url:
        monkeypatch.setenv("WEIGHTSVC_DATABASE_URL", url)
        registry = weightsvc.connect()
        # The driver would prepare a statement at its fifth use on one connection.
        assert [registry.save({"w": 1}, "first").ref for _ in range(8)][-1] == "first:8"


@pytest.mark.slow
def test_a_sql_ascii_database(postgres, monkeypatch):
    monkeypatch.setenv(
        "WEIGHTSVC_DATABASE_URL", postgres.new_database("ENCODING SQL_ASCII TEMPLATE template0")
    )
    use_registry()


@pytest.fixture
def s3_relay(s3, monkeypatch):
    with Relay(s3.port) as relay:
        for name, value in s3.environment(relay.port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("WEIGHTSVC_STORAGE_URL", s3.new_storage())
        yield relay


@pytest.mark.slow
@pytest.mark.parametrize("conditional_put", ["etag", "disabled"])
def test_s3_without_bulk_delete_or_conditional_puts(s3_relay, conditional_put, monkeypatch):
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", conditional_put)
    s3_relay.meddle = lambda direction, data: None if b"?delete" in data else data
    use_registry()
    blobs = S3Blobs(os.environ["WEIGHTSVC_STORAGE_URL"])
    for data in (b"first", b"second"):
        blobs.create("once", data)
    assert blobs.get("once") == b"first"


@pytest.mark.slow
def test_the_endpoint_for_s3_alone(s3_relay, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert weightsvc.save({"w": 1}, "net")["w"][...] == 1


@pytest.mark.slow
def test_an_s3_error_is_in_the_servers_words(s3_relay, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-and-wrong")
    with pytest.raises(UnavailableError, match="SignatureDoesNotMatch: The request signature"):
        weightsvc.save({"w": 1}, "net")


def test_no_read_is_larger_than_macos_takes(monkeypatch):
    checkpoint = weightsvc.save({"w": counting(999)}, "net")
    real, sizes = os.preadv, []

    def measured(file, buffers, offset):
        sizes.append(len(buffers[0]))
        return real(file, buffers, offset)

    monkeypatch.setattr(local, "_MAX_READ_BYTES", 100)
    monkeypatch.setattr(os, "preadv", measured)
    assert (checkpoint["w"][...].tolist(), max(sizes)) == (list(range(999)), 100)


def test_where_there_is_a_full_sync_it_is_used(monkeypatch):
    calls = []
    monkeypatch.setattr(local.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(local.fcntl, "fcntl", lambda _, command: calls.append(command))
    monkeypatch.delattr(os, "fsync")
    weightsvc.save({"w": 1}, "net")
    assert set(calls) == {51}


def test_too_many_variables_are_refused_before_anything_is_written(registry_path, monkeypatch):
    values = {name: counting(1) for name in "abc"}
    checkpoint = weightsvc.open(values)
    monkeypatch.setattr(reader, "MAX_VARIABLES", 2)
    for what in (values, checkpoint):
        with pytest.raises(LimitError, match="2 variables, not 3"):
            weightsvc.save(what, "net")
    assert not registry_path.exists()


@pytest.mark.parametrize("changes", [4, 5])
def test_a_commit_has_five_tries(changes, monkeypatch):
    draft = weightsvc.connect().draft("net", "d")
    draft.write("w", 1)
    real, late_names = publishing.assemble, [f"w{number}" for number in range(changes)]

    def overtaken(*arguments):
        if late_names:
            draft.write(late_names.pop(), 1)
        return real(*arguments)

    monkeypatch.setattr(publishing, "assemble", overtaken)
    if changes == 5:
        with pytest.raises(weightsvc.ConflictError, match="keeps changing"):
            draft.commit()
    assert len(draft.commit()) == changes + 1
