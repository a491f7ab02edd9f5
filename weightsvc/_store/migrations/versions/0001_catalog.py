"""Models, versions, tags, chunks and uploads."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    _create_versions()
    _create_chunks()
    _create_uploads()


def _create_versions() -> None:
    op.create_table(
        "models",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("last_number", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "versions",
        sa.Column("model", sa.Text, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("upload", sa.Text, nullable=False),
        sa.Column("manifest", sa.Text, nullable=False),
        sa.Column("created", sa.BigInteger, nullable=False),
        sa.Column("variables", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("new_size", sa.BigInteger, nullable=False),
        sa.Column("metadata", sa.Text, nullable=False),
        sa.Index("versions_by_digest", "digest"),
        sa.Index("versions_by_upload", "upload", unique=True),
    )
    op.create_table(
        "tags",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.ForeignKeyConstraint(["model", "number"], ["versions.model", "versions.number"]),
        sa.Index("tags_by_version", "model", "number"),
    )


def _create_chunks() -> None:
    op.create_table(
        "packs",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "chunks",
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        sa.Column("pack", sa.Text, sa.ForeignKey("packs.key"), nullable=False),
        sa.Column("offset", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("damaged", sa.Boolean, nullable=False),
        sa.Index("chunks_by_pack", "pack"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "uses",
        sa.Column("digest", sa.LargeBinary, sa.ForeignKey("chunks.digest"), primary_key=True),
        sa.Column("model", sa.Text, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("last_number", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )


def _create_uploads() -> None:
    op.create_table(
        "uploads",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("touched", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("upload", sa.Text, sa.ForeignKey("uploads.id"), primary_key=True),
        sa.Column("digest", sa.LargeBinary, sa.ForeignKey("chunks.digest"), primary_key=True),
        sa.Column("sent", sa.Boolean, nullable=False),
        sa.Index("leases_by_digest", "digest"),
        sqlite_with_rowid=False,
    )
