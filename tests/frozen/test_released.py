"""The first release beside today's: as a client, as a server, and as a process that is still running."""

import subprocess
import sys
from pathlib import Path

import pytest

import weightsvc
from tests import released
from tests.frozen import everyday
from tests.servers import serve_in_thread
from weightsvc import FormatError, UnavailableError
from weightsvc._registry.access import Actor
from weightsvc._sources import backend_for
from weightsvc._store.upkeep.recover import recover

ADMIN = {"WEIGHTSVC_ADMIN_TOKEN": "made-up"}


def as_admin_of(server, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", server.url)
    monkeypatch.setenv("WEIGHTSVC_TOKEN", ADMIN["WEIGHTSVC_ADMIN_TOKEN"])


def test_its_client_with_our_server(tmp_path, monkeypatch):
    with serve_in_thread(tmp_path / "registry", **ADMIN) as server:
        as_admin_of(server, monkeypatch)
        released.run(tmp_path, Path(everyday.__file__).read_text(), server.url)
        assert {event.actor for event in weightsvc.connect().history("net")} == {"admin"}


def test_our_client_with_its_server(tmp_path, monkeypatch):
    with released.serve(tmp_path, tmp_path / "registry", **ADMIN) as server:
        as_admin_of(server, monkeypatch)
        subprocess.run([sys.executable, "-P", everyday.__file__, server.url], check=True)
        registry = weightsvc.connect()
        assert [(version.author, version.parents) for version in registry.versions("net")] == [(None, [])] * 2
        with pytest.raises(weightsvc.ConflictError):
            registry.tag("net:3", "prod", if_at=1)
        with pytest.raises(FormatError, match="too old to keep `parents`"):
            registry.save({"w": 1}, "net", parents=["net:2"])
        for ask in (registry.history, registry.undelete):
            with pytest.raises(UnavailableError, match="too old"):
                ask("net")


STILL_RUNNING = """
from weightsvc._sources import backend_for
store = backend_for()
registry = weightsvc.Registry(store)
for number in (1, 2):
    registry.save({"w": number}, "net:prod")
token, _ = store.upkeep.create_token("", "read", "*", None)
input("ready\\n")
for change in (
    lambda: store.upkeep.collect(None, 0, False),
    lambda: registry.save({"w": 9}, "net"),
    lambda: registry.tag("net:2", "other"),
    lambda: registry.untag("net", "prod"),
    lambda: registry.delete("net:2", force=True),
    lambda: store.upkeep.revoke_token(token.id),
    lambda: store.upkeep.create_token("", "admin", "*", None),
    lambda: weightsvc.connect().models(),
):
    try:
        change()
    except weightsvc.WeightsvcError:
        print("refused")
"""


@pytest.mark.parametrize("is_shared", [False, True], ids=["directory", "postgres and s3"])
def test_its_process_does_no_harm_after_the_upgrade(is_shared, request, tmp_path, monkeypatch):
    for name, value in request.getfixturevalue("shared_persistence").items() if is_shared else ():
        monkeypatch.setenv(name, value)
    with released.start(tmp_path, STILL_RUNNING, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        registry = weightsvc.connect()
        assert [(event.action, event.version) for event in registry.history("net")] == [
            ("save", 2),
            ("save", 1),
        ]
        registry.delete("net:1")
        assert process.communicate("\n")[0].split() == ["refused"] * 8
    registry.undelete("net:1")
    assert [weightsvc.open(f"net:{selector}")["w"][...] for selector in (1, "prod")] == [1, 2]
    assert registry.save({"w": 3}, "net").ref == "net:3"
    assert len(backend_for().upkeep.list_tokens()) == 1


def test_versions_that_a_stale_catalog_of_format_1_lacks_are_spared_and_offered(registry_path, tmp_path):
    code = """
import shutil, sys
weightsvc.save({"w": 1}, "net")
shutil.copy(sys.argv[1], "yesterday")
weightsvc.save({"w": 2}, "net", metadata={"step": 9})
shutil.move("yesterday", sys.argv[1])
"""
    released.run(tmp_path, code.replace("yesterday", f"{tmp_path}/old"), registry_path / "catalog.sqlite")
    done = backend_for().upkeep.collect(None, 0, False)
    assert (done.strays, done.freed) == (1, 0)
    offered = recover(backend_for().persistence, Actor("tester"), adopt="found")
    assert ([stray.metadata for stray in offered.strays], offered.adopted) == ([{"step": 9}], ["found:1"])
    assert backend_for().upkeep.collect(None, 0, False).strays == 0
    assert [weightsvc.open(ref)["w"][...] for ref in ("net:1", "found:1")] == [1, 2]
