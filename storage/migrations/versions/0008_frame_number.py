"""Add photographs.frame_number. Earlier releases analysed only single-frame instances."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("photographs", sa.Column("frame_number", sa.Integer(), nullable=False, server_default="1"))
