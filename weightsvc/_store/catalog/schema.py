"""The catalog's tables in the current format. A change here needs a migration.

`uploads`, `leases`, `draft_parts`, `dead` and `tokens` exist only in the catalog. The rest follows from the
blobs.
"""

from typing import Any

import sqlalchemy as sa

# The newest migration. Knowing it spares most runs the import of Alembic.
REVISION = "3"

# Text is compared byte by byte, whatever the locale of a PostgreSQL database.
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
        # The manifest's metadata as JSON, so that a listing reads no manifest.
        sa.Column("metadata", _TEXT, nullable=False),
        sa.Column("author", _TEXT),
        # A JSON list.
        sa.Column("parents", _TEXT),
    ]


# The live versions. This table, `tags` and `tokens` were renamed by the upgrade from format 1, so that a
# process of that format which is still running fails, and does no harm.
versions = sa.Table(
    "versions_2",
    metadata,
    *_version_columns(),
    # The name of the draft that it was committed from.
    sa.Column("draft", _TEXT),
    sa.Index("versions_by_draft", "model", "draft", unique=True),
    sa.Index("versions_by_digest", "digest"),
    sa.Index("versions_by_upload", "upload", unique=True),
)

# The deleted versions that gc has not purged. Each has the number of the record that deleted it, and a JSON
# list of the tags that it had.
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

# Where each chunk lies. Of several copies, the catalog knows only one.
chunks = sa.Table(
    "chunks",
    metadata,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("pack", _TEXT, sa.ForeignKey("packs.key"), nullable=False),
    sa.Column("offset", sa.BigInteger, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    # A damaged chunk counts as missing, so that the next push of it heals the store.
    sa.Column("damaged", sa.Boolean, nullable=False),
    # If it is stored as a patch: the chunk that the patch applies to, and the patch's size in the pack.
    sa.Column("base", sa.LargeBinary),
    sa.Column("patch_size", sa.BigInteger),
    # A sample of its bytes, if known. It can rule the chunk out as a base, without a read.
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

# The pushes and drafts that are open. gc abandons one that has not been touched for long.
uploads = sa.Table(
    "uploads",
    metadata,
    sa.Column("id", _TEXT, primary_key=True),
    sa.Column("model", _TEXT, nullable=False),
    sa.Column("touched", sa.BigInteger, nullable=False),
    # For a draft: its name, and how often its parts have changed.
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
    # If the chunk was sent and made a patch: the patch's size, which is what it adds to `new_size`.
    sa.Column("patch_size", sa.BigInteger),
    sa.Index("leases_by_digest", "digest"),
    sqlite_with_rowid=False,
)

# The parts written to open drafts. Offsets and shapes are JSON lists; the chunks' digests are concatenated.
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

# When gc first found something dead: a blob, named by its key, or one deletion of a version. A row that is
# lost only makes the wait begin anew.
dead = sa.Table(
    "dead",
    metadata,
    sa.Column("name", _TEXT, primary_key=True),
    sa.Column("since", sa.BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

# A token is found by the hash of its secret. `models` is the pattern of the models that it opens.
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

# This table has one row. The storage's marker repeats its id.
registry = sa.Table(
    "registry",
    metadata,
    sa.Column("id", _TEXT, primary_key=True),
    # The number and the hash of the last record that the catalog has applied.
    sa.Column("position", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("head", _TEXT, nullable=False, server_default=""),
    # Whether the registry has ever had a token.
    sa.Column("closed", sa.Boolean, nullable=False, server_default=sa.false()),
)

# A copy of the journal. The hashes in its lines show any damage to it.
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

# The events that `Registry.history` lists.
history = sa.Table(
    "history",
    metadata,
    sa.Column("model", _TEXT, primary_key=True),
    # It rises with the record's number, and with the event's place in the record.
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
