"""The catalog's tables as they are today. A change here needs a migration."""

import sqlalchemy as sa

# The newest migration. Knowing it spares most runs the import of Alembic.
REVISION = "1"

metadata = sa.MetaData()

# A row outlives the model's versions, so that a number is never reused.
models = sa.Table(
    "models",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("last_number", sa.BigInteger, nullable=False),
)

versions = sa.Table(
    "versions",
    metadata,
    sa.Column("model", sa.Text, sa.ForeignKey("models.name"), primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False),
    # The upload that made this version, and the blob key of its manifest.
    sa.Column("upload", sa.Text, nullable=False),
    sa.Column("manifest", sa.Text, nullable=False),
    # Microseconds since 1970, as are all times here.
    sa.Column("created", sa.BigInteger, nullable=False),
    sa.Column("variables", sa.BigInteger, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("new_size", sa.BigInteger, nullable=False),
    # A copy of the manifest's, as JSON, for listings.
    sa.Column("metadata", sa.Text, nullable=False),
    sa.Index("versions_by_digest", "digest"),
    sa.Index("versions_by_upload", "upload", unique=True),
)

tags = sa.Table(
    "tags",
    metadata,
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False),
    sa.ForeignKeyConstraint(["model", "number"], ["versions.model", "versions.number"]),
    sa.Index("tags_by_version", "model", "number"),
)

packs = sa.Table(
    "packs",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
)

chunks = sa.Table(
    "chunks",
    metadata,
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("pack", sa.Text, sa.ForeignKey("packs.key"), nullable=False),
    sa.Column("offset", sa.BigInteger, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    # A damaged chunk counts as missing, so that the next push of it heals the store.
    sa.Column("damaged", sa.Boolean, nullable=False),
    sa.Index("chunks_by_pack", "pack"),
    sqlite_with_rowid=False,
)

# Which models use a chunk, and the last version of each that did.
uses = sa.Table(
    "uses",
    metadata,
    sa.Column("digest", sa.LargeBinary, sa.ForeignKey("chunks.digest"), primary_key=True),
    sa.Column("model", sa.Text, sa.ForeignKey("models.name"), primary_key=True),
    sa.Column("last_number", sa.BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

uploads = sa.Table(
    "uploads",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("touched", sa.BigInteger, nullable=False),
)

# The chunks that an upload sent, or was told not to send. Its manifest may use no others.
leases = sa.Table(
    "leases",
    metadata,
    sa.Column("upload", sa.Text, sa.ForeignKey("uploads.id"), primary_key=True),
    sa.Column("digest", sa.LargeBinary, sa.ForeignKey("chunks.digest"), primary_key=True),
    sa.Column("sent", sa.Boolean, nullable=False),
    sa.Index("leases_by_digest", "digest"),
    sqlite_with_rowid=False,
)
