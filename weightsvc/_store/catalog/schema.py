"""The catalog's tables as they are today. A change here needs a migration."""

from typing import Any

import sqlalchemy as sa

# The newest migration. Knowing it spares most runs the import of Alembic.
REVISION = "2"

# Compared byte by byte, whatever the locale of a PostgreSQL database.
_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

_IS_PATCH = sa.text("base IS NOT NULL")

metadata = sa.MetaData()

# A row outlives the model's versions, so that a number is never reused.
models = sa.Table(
    "models",
    metadata,
    sa.Column("name", _TEXT, primary_key=True),
    sa.Column("last_number", sa.BigInteger, nullable=False),
)


def _version_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("model", _TEXT, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("digest", _TEXT, nullable=False),
        # The upload that made this version, and the blob key of its manifest.
        sa.Column("upload", _TEXT, nullable=False),
        sa.Column("manifest", _TEXT, nullable=False),
        # Microseconds since 1970, as are all times here.
        sa.Column("created", sa.BigInteger, nullable=False),
        sa.Column("variables", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("new_size", sa.BigInteger, nullable=False),
        # A copy of the manifest's, as JSON, for listings.
        sa.Column("metadata", _TEXT, nullable=False),
        sa.Column("author", _TEXT),
        # A JSON list.
        sa.Column("parents", _TEXT),
    ]


# Three tables have another name than in format 1, so that a process of that time fails, and does no harm.
versions = sa.Table(
    "versions_2",
    metadata,
    *_version_columns(),
    sa.Column("draft", _TEXT),
    sa.Index("versions_by_draft", "model", "draft", unique=True),
    sa.Index("versions_by_digest", "digest"),
    sa.Index("versions_by_upload", "upload", unique=True),
)

# Until gc frees them. Each has the record that deleted it, and a JSON list of the tags that it had.
deleted = sa.Table(
    "deleted",
    metadata,
    *_version_columns(),
    sa.Column("record", sa.BigInteger, nullable=False),
    sa.Column("tags", _TEXT, nullable=False),
)

tags = sa.Table(
    "tags_2",
    metadata,
    sa.Column("model", _TEXT, primary_key=True),
    sa.Column("name", _TEXT, primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.ForeignKeyConstraint(["model", "number"], [versions.c.model, versions.c.number]),
    sa.Index("tags_by_version", "model", "number"),
)

packs = sa.Table(
    "packs",
    metadata,
    sa.Column("key", _TEXT, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
)

chunks = sa.Table(
    "chunks",
    metadata,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("pack", _TEXT, sa.ForeignKey("packs.key"), nullable=False),
    sa.Column("offset", sa.BigInteger, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    # A damaged chunk counts as missing, so that the next push of it heals the store.
    sa.Column("damaged", sa.Boolean, nullable=False),
    # If it is stored as a patch: the chunk that this applies to, and its size in the pack.
    sa.Column("base", sa.LargeBinary),
    sa.Column("patch_size", sa.BigInteger),
    # A sample of its bytes, where one is known.
    sa.Column("sketch", sa.LargeBinary),
    sa.Index("chunks_by_pack", "pack"),
    sa.Index("chunks_by_base", "base", sqlite_where=_IS_PATCH, postgresql_where=_IS_PATCH),
    sqlite_with_rowid=False,
)

# Which models use a chunk, and the last version of each that did.
uses = sa.Table(
    "uses",
    metadata,
    sa.Column("digest", sa.LargeBinary, sa.ForeignKey("chunks.digest"), primary_key=True),
    sa.Column("model", _TEXT, sa.ForeignKey("models.name"), primary_key=True),
    sa.Column("last_number", sa.BigInteger, nullable=False),
    sa.Index("uses_by_model", "model"),
    sqlite_with_rowid=False,
)

uploads = sa.Table(
    "uploads",
    metadata,
    sa.Column("id", _TEXT, primary_key=True),
    sa.Column("model", _TEXT, nullable=False),
    sa.Column("touched", sa.BigInteger, nullable=False),
    # The name of a draft, and how often its parts have changed.
    sa.Column("draft", _TEXT),
    sa.Column("edits", sa.BigInteger, nullable=False),
    sa.Index("uploads_by_draft", "model", "draft", unique=True),
)

# The chunks that an upload sent, or was told not to send. Its manifest may use no others.
leases = sa.Table(
    "leases",
    metadata,
    sa.Column("upload", _TEXT, sa.ForeignKey("uploads.id"), primary_key=True),
    sa.Column("digest", sa.LargeBinary, sa.ForeignKey("chunks.digest"), primary_key=True),
    sa.Column("sent", sa.Boolean, nullable=False),
    # What a chunk that was sent counts for in `new_size`, unless that is all of it.
    sa.Column("patch_size", sa.BigInteger),
    sa.Index("leases_by_digest", "digest"),
    sqlite_with_rowid=False,
)

# Offsets and shapes are JSON lists; the digests of the part's chunks follow each other.
draft_parts = sa.Table(
    "draft_parts",
    metadata,
    sa.Column("upload", _TEXT, sa.ForeignKey("uploads.id"), primary_key=True),
    sa.Column("name", _TEXT, primary_key=True),
    sa.Column("offset", _TEXT, primary_key=True),
    sa.Column("dtype", _TEXT, nullable=False),
    sa.Column("shape", _TEXT, nullable=False),
    sa.Column("variable_shape", _TEXT, nullable=False),
    sa.Column("digests", sa.LargeBinary, nullable=False),
)

tokens = sa.Table(
    "tokens_2",
    metadata,
    sa.Column("id", _TEXT, primary_key=True),
    sa.Column("hash", sa.LargeBinary, nullable=False),
    sa.Column("name", _TEXT, nullable=False),
    sa.Column("role", _TEXT, nullable=False),
    sa.Column("models", _TEXT, nullable=False),
    sa.Column("created", sa.BigInteger, nullable=False),
    sa.Column("expires", sa.BigInteger),
    sa.Column("revoked", sa.Boolean, nullable=False),
    sa.Index("tokens_by_hash", "hash", unique=True),
)

# One row. The storage's marker repeats its id.
registry = sa.Table(
    "registry",
    metadata,
    sa.Column("id", _TEXT, primary_key=True),
    # The number and the hash of the last record that the catalog has applied.
    sa.Column("position", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("head", _TEXT, nullable=False, server_default=""),
    # Whether it has ever had a token.
    sa.Column("closed", sa.Boolean, nullable=False, server_default=sa.false()),
)

# A copy of the journal, which its hashes prove.
records = sa.Table(
    "records",
    metadata,
    sa.Column(
        "number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True, autoincrement=False
    ),
    sa.Column("line", sa.LargeBinary, nullable=False),
    sa.Column("request", _TEXT),
    sa.Index("records_by_request", "request"),
)

history = sa.Table(
    "history",
    metadata,
    sa.Column("model", _TEXT, primary_key=True),
    # Rises with the record, and with the event's place in that.
    sa.Column("id", sa.BigInteger, primary_key=True),
    sa.Column("time", sa.BigInteger, nullable=False),
    sa.Column("actor", _TEXT),
    sa.Column("action", _TEXT, nullable=False),
    sa.Column("version", sa.BigInteger),
    sa.Column("tag", _TEXT),
    sa.Column("previous", sa.BigInteger),
    sa.Column("is_rollback", sa.Boolean, nullable=False),
    sqlite_with_rowid=False,
)
