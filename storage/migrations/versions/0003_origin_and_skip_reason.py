"""Add photographs.origin, populated from the event log; photographs.skip_reason; and cases.has_other_modality."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("photographs", sa.Column("origin", sa.String(16), nullable=False, server_default="LISTED"))
    op.add_column("photographs", sa.Column("skip_reason", sa.String(32), nullable=True))
    op.add_column("cases", sa.Column("has_other_modality", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute(
        "UPDATE photographs SET origin = 'PUSHED' WHERE id IN (SELECT photograph_id FROM events WHERE what = 'pushed')"
    )
