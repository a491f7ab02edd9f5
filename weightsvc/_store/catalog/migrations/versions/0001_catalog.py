"""Models, versions, tags, chunks, uploads, drafts and tokens."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

# Compared byte by byte, whatever the locale of a PostgreSQL database.
_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    _create_versions()
    _create_chunks()
    _create_uploads()
    _create_tokens()
    registry = op.create_table("registry", sa.Column("id", _TEXT, primary_key=True))
    op.bulk_insert(registry, [{"id": secrets.token_hex(16)}])


def _create_versions() -> None:
    op.create_table(
        "models",
        sa.Column("name", _TEXT, primary_key=True),
        sa.Column("last_number", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "versions",
        sa.Column("model", _TEXT, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("digest", _TEXT, nullable=False),
        sa.Column("upload", _TEXT, nullable=False),
        sa.Column("manifest", _TEXT, nullable=False),
        sa.Column("created", sa.BigInteger, nullable=False),
        sa.Column("variables", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("new_size", sa.BigInteger, nullable=False),
        sa.Column("metadata", _TEXT, nullable=False),
        sa.Column("draft", _TEXT),
        sa.Index("versions_by_draft", "model", "draft", unique=True),
        sa.Index("versions_by_digest", "digest"),
        sa.Index("versions_by_upload", "upload", unique=True),
    )
    op.create_table(
        "tags",
        sa.Column("model", _TEXT, primary_key=True),
        sa.Column("name", _TEXT, primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.ForeignKeyConstraint(["model", "number"], ["versions.model", "versions.number"]),
        sa.Index("tags_by_version", "model", "number"),
    )


def _create_chunks() -> None:
    op.create_table(
        "packs",
        sa.Column("key", _TEXT, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "chunks",
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        sa.Column("pack", _TEXT, sa.ForeignKey("packs.key"), nullable=False),
        sa.Column("offset", sa.BigInteger, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("damaged", sa.Boolean, nullable=False),
        sa.Index("chunks_by_pack", "pack"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "uses",
        sa.Column("digest", sa.LargeBinary, sa.ForeignKey("chunks.digest"), primary_key=True),
        sa.Column("model", _TEXT, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("last_number", sa.BigInteger, nullable=False),
        sa.Index("uses_by_model", "model"),
        sqlite_with_rowid=False,
    )


def _create_uploads() -> None:
    op.create_table(
        "uploads",
        sa.Column("id", _TEXT, primary_key=True),
        sa.Column("model", _TEXT, nullable=False),
        sa.Column("touched", sa.BigInteger, nullable=False),
        sa.Column("draft", _TEXT),
        sa.Column("edits", sa.BigInteger, nullable=False),
        sa.Index("uploads_by_draft", "model", "draft", unique=True),
    )
    op.create_table(
        "leases",
        sa.Column("upload", _TEXT, sa.ForeignKey("uploads.id"), primary_key=True),
        sa.Column("digest", sa.LargeBinary, sa.ForeignKey("chunks.digest"), primary_key=True),
        sa.Column("sent", sa.Boolean, nullable=False),
        sa.Index("leases_by_digest", "digest"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "draft_parts",
        sa.Column("upload", _TEXT, sa.ForeignKey("uploads.id"), primary_key=True),
        sa.Column("name", _TEXT, primary_key=True),
        sa.Column("offset", _TEXT, primary_key=True),
        sa.Column("dtype", _TEXT, nullable=False),
        sa.Column("shape", _TEXT, nullable=False),
        sa.Column("variable_shape", _TEXT, nullable=False),
        sa.Column("digests", sa.LargeBinary, nullable=False),
    )


def _create_tokens() -> None:
    op.create_table(
        "tokens",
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
