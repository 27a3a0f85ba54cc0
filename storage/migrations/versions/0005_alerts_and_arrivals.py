"""Add alerts, revoked_tokens, photographs.arrived_at, patients.search_name, and indexes on two dates."""

import sqlalchemy as sa
from alembic import op

from storage.domain.search import normalize_search_text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "alerts",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("case_id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("mailed_at", sa.DateTime(), nullable=True),
        sa.Column("posted_at", sa.DateTime(), nullable=True),
        sa.Column("acknowledged_at", sa.DateTime(), nullable=True),
        sa.Column("acknowledged_by", sa.String(), nullable=False),
        sa.Column("note", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["case_id"], ["cases.id"], name="fk_alerts_case_id"),
        sa.PrimaryKeyConstraint("id", name="pk_alerts"),
    )
    op.create_index("ix_alerts_case_id", "alerts", ["case_id"])
    op.create_index("ix_alerts_kind_acknowledged_at", "alerts", ["kind", "acknowledged_at"])
    op.create_table(
        "revoked_tokens",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_revoked_tokens"),
        sa.UniqueConstraint("digest", name="uq_revoked_tokens_digest"),
    )
    op.create_index("ix_cases_study_date", "cases", ["study_date"])
    op.create_index("ix_events_at", "events", ["at"])
    op.add_column("photographs", sa.Column("arrived_at", sa.DateTime(), nullable=True))
    op.create_index("ix_photographs_arrived_at", "photographs", ["arrived_at"])
    op.add_column("patients", sa.Column("search_name", sa.String(), nullable=False, server_default=""))
    connection = op.get_bind()
    parameters = [
        {"id": patient_id, "search_name": normalize_search_text(name)}
        for patient_id, name in connection.execute(sa.text("SELECT id, name FROM patients"))
    ]
    if parameters:
        connection.execute(sa.text("UPDATE patients SET search_name = :search_name WHERE id = :id"), parameters)
