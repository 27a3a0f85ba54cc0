"""Add study reports and their messages. Existing cases get a report only after a new result or verdict."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("cases", sa.Column("report_due_at", sa.DateTime(), nullable=True))
    op.add_column("cases", sa.Column("reportable_after", sa.DateTime(), nullable=True))
    op.create_index("ix_cases_report_due_at", "cases", ["report_due_at"])
    cases = sa.table("cases", sa.column("reportable_after", sa.DateTime()))
    op.execute(cases.update().values(reportable_after=datetime.now(UTC).replace(tzinfo=None)))
    op.create_table(
        "study_reports",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("case_id", sa.Integer(), sa.ForeignKey("cases.id"), nullable=False, index=True),
        sa.Column("patient_id", sa.Integer(), sa.ForeignKey("patients.id"), nullable=False, index=True),
        sa.Column("file_id", sa.Integer(), sa.ForeignKey("files.id"), nullable=False, index=True),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("uid", sa.String(), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("issued_at", sa.DateTime(), nullable=False),
        sa.Column("content", sa.JSON(), nullable=False),
    )
    op.create_table(
        "report_messages",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("report_id", sa.Integer(), sa.ForeignKey("study_reports.id"), nullable=False, index=True),
        sa.Column("channel", sa.String(16), nullable=False),
        sa.Column("is_retraction", sa.Boolean(), nullable=False),
        sa.Column("state", sa.String(16), nullable=False, index=True),
        sa.Column("is_transmitted", sa.Boolean(), nullable=False),
        sa.Column("failure_count", sa.Integer(), nullable=False),
        sa.Column("next_attempt_at", sa.DateTime(), nullable=False),
        sa.Column("error_message", sa.String(), nullable=False),
    )
