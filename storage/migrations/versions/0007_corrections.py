"""Add the state for corrections, withdrawals and erasures, and schedule the replacement of invalid JPEG-LS."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("cases", sa.Column("correction_count", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("cases", sa.Column("listed_identifier", sa.String(), nullable=True))
    op.add_column("photographs", sa.Column("missing_since", sa.DateTime(), nullable=True))
    op.create_index(op.f("ix_photographs_missing_since"), "photographs", ["missing_since"])
    op.add_column("files", sa.Column("remediation", sa.String(16), nullable=True))
    op.create_index(op.f("ix_files_remediation"), "files", ["remediation"])
    op.add_column("verdicts", sa.Column("withdrawn_at", sa.DateTime(), nullable=True))
    op.create_table(
        "tombstones",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tombstones")),
    )
    op.create_index(op.f("ix_tombstones_digest"), "tombstones", ["digest"])
    _create_former_patients()
    _allow_several_results_per_bundle()
    # If a header contradicted the query response, the study's first case has the listed patient and no photograph.
    op.execute(
        "UPDATE cases SET listed_identifier = (SELECT patients.identifier FROM cases AS listed "
        "JOIN patients ON patients.id = listed.patient_id WHERE listed.study_uid = cases.study_uid "
        "AND (listed.id = cases.id OR NOT EXISTS (SELECT 1 FROM photographs WHERE case_id = listed.id)) "
        "ORDER BY listed.id LIMIT 1)"
    )
    op.execute(
        "UPDATE photographs SET missing_since = (SELECT max(withdrawn_at) FROM results "
        "WHERE photograph_id = photographs.id) WHERE state = 'FAILED' AND message LIKE '%The PACS no longer holds%'"
    )
    op.execute(
        "UPDATE files SET remediation = 'REENCODE' "
        "WHERE name IN ('uncertainty.dcm', 'probability.dcm') AND sending <> 'WITHDRAWN'"
    )
    op.execute(
        "UPDATE files SET remediation = 'REFILE' WHERE sending IN ('UNCONFIRMED', 'DONE') AND name <> 'rejection.dcm' "
        "AND photograph_id IN (SELECT photographs.id FROM photographs JOIN cases ON cases.id = case_id "
        "WHERE cases.reassigned)"
    )


def _create_former_patients() -> None:
    table = op.create_table(
        "former_patients",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("case_id", sa.Integer(), nullable=False),
        sa.Column("patient_id", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["case_id"], ["cases.id"], name=op.f("fk_former_patients_case_id")),
        sa.ForeignKeyConstraint(["patient_id"], ["patients.id"], name=op.f("fk_former_patients_patient_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_former_patients")),
    )
    for column_name in ("case_id", "patient_id"):
        op.create_index(op.f(f"ix_former_patients_{column_name}"), "former_patients", [column_name])
    connection = op.get_bind()
    patient_ids = set(connection.scalars(sa.text("SELECT id FROM patients")))
    for case_id, reason in connection.execute(
        sa.text("SELECT case_id, why FROM events WHERE what = 'corrected'")
    ).all():
        if (match := re.search(r"from record (\d+) to record \d+\.$", reason)) and int(match[1]) in patient_ids:
            connection.execute(table.insert().values(case_id=case_id, patient_id=int(match[1])))


def _allow_several_results_per_bundle() -> None:
    # SQLite recreates the table. Its rows keep their IDs, so the references to them are invalid only in between.
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    if is_sqlite:
        op.execute("PRAGMA defer_foreign_keys = ON")
    with op.batch_alter_table("results") as batch:
        batch.drop_constraint(op.f("uq_results_photograph_id_bundle"), type_="unique")
    if is_sqlite:
        op.execute("PRAGMA defer_foreign_keys = OFF")
    op.create_index(op.f("ix_results_photograph_id_bundle"), "results", ["photograph_id", "bundle"])
