"""Add listed_studies, searches.has_baseline, photographs.crash_count, and the state of a request."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "listed_studies",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("pacs", sa.String(), nullable=False),
        sa.Column("uid_digest", sa.String(), nullable=False),
        sa.Column("patient_digest", sa.String(), nullable=False),
        sa.Column("instance_count", sa.Integer(), nullable=True),
        sa.Column("photograph_count", sa.Integer(), nullable=True),
        sa.Column("checked_at", sa.DateTime(), nullable=True),
        sa.Column("is_baseline", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_listed_studies"),
        sa.UniqueConstraint("pacs", "uid_digest", name="uq_listed_studies_pacs_uid_digest"),
    )
    op.add_column("searches", sa.Column("has_baseline", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("photographs", sa.Column("crash_count", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("requests", sa.Column("state", sa.String(16), nullable=False, server_default="PENDING"))
    op.add_column("requests", sa.Column("attempts", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("requests", sa.Column("message", sa.String(), nullable=False, server_default=""))
    op.add_column("requests", sa.Column("finished_at", sa.DateTime(), nullable=True))
