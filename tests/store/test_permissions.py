"""Which Unix users can enter a registry."""

import os
import stat
from pathlib import Path

import pytest

import weightsvc
from tests import services
from tests.store.operations import run_recover
from weightsvc._base.environment import default_registry_path
from weightsvc._store.catalog.sqlite import SqliteDatabase


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def default(tmp_path, monkeypatch):
    """The directory of the default registry, in a home that its user's group may write."""
    tmp_path.chmod(0o775)
    monkeypatch.delenv("WEIGHTSVC_REGISTRY")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return default_registry_path()


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def group_rights_in(root):
    """Return the different rights to read and write that the group has under a directory."""
    return {mode_of(path) & 0o060 for path in root.rglob("*")}


def test_the_default_registry_is_private_also_if_it_was_made_open(default):
    assert weightsvc.connect().models() == []
    assert not default.exists()
    weightsvc.save({"w": 1}, "net")
    assert mode_of(default) == 0o700
    default.chmod(0o775)
    assert weightsvc.open("net:1")["w"][...] == 1
    assert mode_of(default) == 0o700


def test_a_default_registry_that_was_given_to_a_group_stays_with_it(default):
    services.require(os.geteuid() == 0, "root, to give a directory to any group")
    default.mkdir(parents=True)
    os.chown(default, -1, 54321)
    default.chmod(0o775)
    weightsvc.connect().models()
    assert mode_of(default) == 0o770


def test_a_registry_that_the_default_only_links_to_keeps_its_mode(default, tmp_path):
    (tmp_path / "published").mkdir()
    default.parent.mkdir(parents=True)
    default.symlink_to(tmp_path / "published")
    weightsvc.connect().models()
    assert mode_of(default) == 0o755


@pytest.mark.parametrize("place", ["", "below/it"])
@pytest.mark.parametrize(("umask", "rights"), [(0o077, 0), (0o027, 0o060), (0o022, 0o060)])
def test_the_umask_decides_whether_a_new_registry_is_shared(tmp_path, place, umask, rights):
    tmp_path.chmod(0o775)
    os.umask(umask)
    weightsvc.connect(tmp_path / place).save({"w": 1}, "net")
    assert group_rights_in(tmp_path) == {rights}


def test_a_shared_registry_stays_shared_under_any_umask(registry_path):
    registry_path.parent.chmod(0o775)
    weightsvc.connect().draft("net", "first")
    os.umask(0o077)
    weightsvc.save({"w": 1}, "net")
    for name in ("catalog.sqlite", "weightsvc.json"):
        (registry_path / name).unlink()
    run_recover()
    assert group_rights_in(registry_path) == {0o060}


def test_a_temporary_copy_of_a_catalog_is_private(registry_path):
    weightsvc.save({"w": 1}, "net")
    copy = SqliteDatabase(registry_path / "catalog.sqlite").private_copy()
    with copy.reading() as connection:
        path = Path(connection.exec_driver_sql("PRAGMA database_list").one().file)
    assert (mode_of(path), mode_of(path.parent)) == (0o600, 0o700)
