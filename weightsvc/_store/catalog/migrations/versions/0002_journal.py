"""The journal's copy, the history, deleted versions, and patches."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    # First, since every transaction starts by reading this table, and PostgreSQL then waits for those.
    op.add_column("registry", sa.Column("position", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("registry", sa.Column("head", _TEXT, nullable=False, server_default=""))
    op.add_column("registry", sa.Column("closed", sa.Boolean, nullable=False, server_default=sa.false()))
    for table in ("versions", "tags", "tokens"):
        op.rename_table(table, f"{table}_2")
    for column in ("author", "parents"):
        op.add_column("versions_2", sa.Column(column, _TEXT))
    for column in ("base", "sketch"):
        op.add_column("chunks", sa.Column(column, sa.LargeBinary))
    for table in ("chunks", "leases"):
        op.add_column(table, sa.Column("patch_size", sa.BigInteger))
    is_patch = sa.text("base IS NOT NULL")
    op.create_index("chunks_by_base", "chunks", ["base"], sqlite_where=is_patch, postgresql_where=is_patch)
    op.create_table(
        "deleted",
        sa.Column("model", _TEXT, sa.ForeignKey("models.name"), primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True),
        *(
            sa.Column(name, _TEXT, nullable=False)
            for name in ("digest", "upload", "manifest", "metadata", "tags")
        ),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("created", "variables", "size", "new_size", "record")
        ),
        *(sa.Column(name, _TEXT) for name in ("author", "parents")),
    )
    op.create_table(
        "records",
        sa.Column(
            "number",
            sa.BigInteger().with_variant(sa.Integer, "sqlite"),
            primary_key=True,
            autoincrement=False,
        ),
        sa.Column("line", sa.LargeBinary, nullable=False),
        sa.Column("request", _TEXT),
    )
    op.create_index("records_by_request", "records", ["request"])
    op.create_table(
        "history",
        sa.Column("model", _TEXT, primary_key=True),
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
