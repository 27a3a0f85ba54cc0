"""Add the grading form's fields, and each verdict's coverage, reconstructed from the event log and result times.

A reviewed case that gained a photograph, or whose patient was corrected, without being queued is queued.
"""

from datetime import datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

EYE_VALUES = {"RIGHT": "R", "LEFT": "L", None: None}
REOPENED_FLAG: dict[str, Any] = {"reason": "reopened", "sentence": "It changed after the last reading.", "urgency": 600}
REFERRAL_URGENCY = 1000


def upgrade() -> None:
    op.add_column("photographs", sa.Column("corrected_eye", sa.String(8), nullable=True))
    op.add_column("verdicts", sa.Column("coverage", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("verdicts", sa.Column("recall_months", sa.Integer(), nullable=True))
    op.add_column("graded_eyes", sa.Column("english_grade", sa.String(16), nullable=True))
    op.add_column("graded_eyes", sa.Column("laser_scars", sa.Boolean(), nullable=True))
    op.add_column("graded_eyes", sa.Column("other_diseases", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("graded_eyes", sa.Column("visual_acuity", sa.String(), nullable=False, server_default=""))

    metadata = sa.MetaData()
    metadata.reflect(op.get_bind())
    verdicts = metadata.tables["verdicts"]
    previous = None
    for verdict in op.get_bind().execute(verdicts.select().order_by(verdicts.c.case_id, verdicts.c.id)).all():
        values: dict[str, Any] = {"coverage": _reconstruct_coverage(metadata, verdict)}
        is_agreement = verdict.reading == "SECOND" and verdict.report_uid
        if is_agreement and previous and previous.case_id == verdict.case_id and previous.note not in verdict.note:
            values["note"] = f"{verdict.note}\nFirst reader, {previous.full_name}: {previous.note}".strip()
        op.get_bind().execute(verdicts.update().filter_by(id=verdict.id).values(values))
        _queue_if_unsettled(metadata, verdict, values["coverage"])
        previous = verdict


def _reconstruct_coverage(metadata: sa.MetaData, verdict: sa.Row[Any]) -> dict[str, Any]:
    cases, photographs, events = (metadata.tables[name] for name in ("cases", "photographs", "events"))
    connection = op.get_bind()
    is_later_correction = sa.and_(events.c.what == "corrected", events.c.at > verdict.at)
    is_corrected = connection.scalar(
        sa.select(events.c.id).filter_by(case_id=verdict.case_id).where(is_later_correction)
    )
    patient_id = connection.scalar(sa.select(cases.c.patient_id).filter_by(id=verdict.case_id))
    first_event_time = sa.select(sa.func.min(events.c.at)).where(events.c.photograph_id == photographs.c.id)
    statement = sa.select(photographs, first_event_time.scalar_subquery().label("registered_at"))
    return {
        "patient_id": None if is_corrected else patient_id,
        "photographs": [
            _reconstruct_photograph(metadata, photograph, verdict.at)
            for photograph in connection.execute(statement.where(photographs.c.case_id == verdict.case_id)).all()
            if (photograph.registered_at or verdict.at) <= verdict.at
        ],
    }


def _reconstruct_photograph(metadata: sa.MetaData, photograph: sa.Row[Any], read_at: datetime) -> dict[str, Any]:
    results = metadata.tables["results"]
    statement = results.select().filter_by(photograph_id=photograph.id).where(results.c.made_at <= read_at)
    result = op.get_bind().execute(statement.order_by(results.c.id.desc())).first()
    summary = result.summary if result else {}
    result_id = result.id if result and not (result.withdrawn_at and result.withdrawn_at <= read_at) else None
    flags = sorted(summary.get("concerns", ()), key=lambda flag: flag["urgency"])
    return {
        "id": photograph.id,
        "digest": photograph.digest,
        "result_id": result_id,
        "urgency_by_reason": {flag["reason"]: flag["urgency"] for flag in flags},
        "header_eye": EYE_VALUES[photograph.eye],
        "eye": EYE_VALUES[photograph.eye] or (summary.get("eye_in_picture") if result_id else None),
    }


def _queue_if_unsettled(metadata: sa.MetaData, verdict: sa.Row[Any], coverage: dict[str, Any]) -> None:
    """Queue an unqueued case if `verdict` awaits a second reading, or stands and does not cover the case."""
    cases, photographs, reviews = (metadata.tables[name] for name in ("cases", "photographs", "reviews"))
    connection = op.get_bind()
    case = connection.execute(cases.select().filter_by(id=verdict.case_id)).one()
    review = connection.execute(reviews.select().filter_by(case_id=case.id)).first()
    if review is None or case.urgency is not None:
        return
    update_case = cases.update().filter_by(id=case.id).values(queued_at=verdict.at)
    covered_ids = [covered["id"] for covered in coverage["photographs"] if covered["result_id"]]
    is_uncovered = sa.and_(photographs.c.state.in_(("UNSENT", "DELIVERED")), photographs.c.id.not_in(covered_ids))
    if review.first_reader:
        if verdict.id > (review.verdict_id or 0):
            connection.execute(update_case.values(urgency=REFERRAL_URGENCY if verdict.outcome == "REFER" else 0))
    elif review.verdict_id == verdict.id and (
        coverage["patient_id"] is None
        or connection.scalar(sa.select(photographs.c.id).filter_by(case_id=case.id).where(is_uncovered))
    ):
        flags = sorted([*case.concerns, REOPENED_FLAG], key=lambda flag: -flag["urgency"])
        connection.execute(update_case.values(concerns=flags, urgency=flags[0]["urgency"]))
