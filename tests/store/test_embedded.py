"""Opening a registry's directory: when it is absent, is of a newer format, or has lost its catalog."""

import json

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import weightsvc
from tests.store.operations import alter_catalog, files_in
from weightsvc import CorruptionError, FormatError
from weightsvc._store.catalog import chunk_catalog, schema


def test_reading_creates_nothing(registry_path):
    assert weightsvc.connect().models() == []
    assert not registry_path.exists()


@pytest.mark.usefixtures("real_migrations")
def test_the_migrations_build_the_declared_schema(registry_path):
    weightsvc.save({"w": 1}, "net")
    engine = sa.create_engine(f"sqlite:///{registry_path}/catalog.sqlite", poolclass=sa.NullPool)
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


@pytest.mark.parametrize("newer", ["marker", "catalog"])
def test_a_newer_format_is_refused_untouched(registry_path, newer):
    weightsvc.save({"w": 1}, "net")
    if newer == "marker":
        (registry_path / "weightsvc.json").write_text(json.dumps({"format": 99}))
    else:
        alter_catalog(registry_path, "UPDATE alembic_version SET version_num = '99'")
    before = files_in(registry_path)
    with pytest.raises(FormatError, match="Upgrade weightsvc"):
        weightsvc.save({"w": 2}, "net")
    assert files_in(registry_path) == before


@pytest.mark.parametrize("remains", [b"", b"not a database" * 100], ids=["empty", "garbage"])
def test_a_lost_catalog_is_not_taken_for_a_new_registry(registry_path, remains):
    weightsvc.save({"w": 1}, "net")
    (registry_path / "catalog.sqlite").write_bytes(remains)
    with pytest.raises(CorruptionError, match="weightsvc recover"):
        weightsvc.save({"w": 2}, "net")


def test_a_file_is_no_registry(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FormatError, match="is a file"):
        weightsvc.connect(tmp_path / "file").models()


def test_a_flipped_bit_in_the_catalogs_schema_is_named(registry_path):
    weightsvc.save({"w": 1}, "net")
    catalog = registry_path / "catalog.sqlite"
    catalog.write_bytes(catalog.read_bytes().replace(b"CREATE INDEX", b"CREATE \xc9NDEX"))
    with pytest.raises(CorruptionError, match=r"catalog .* is damaged"):
        weightsvc.open("net:1")


def test_reading_some_files_locates_only_the_chunks_near_them(monkeypatch):
    files = {f"notes/{number:04}": b"%d" % number for number in range(1500)}
    version = weightsvc.save({"w": 1}, "net", files=files)
    located, locate = [], chunk_catalog.locate

    def counted(connection, digests):
        located.append(len(digests))
        return locate(connection, digests)

    monkeypatch.setattr(chunk_catalog, "locate", counted)
    for path in list(files)[700:900]:
        assert version.files[path] == files[path]
    assert len(located) <= 3
    assert sum(located) < 600
