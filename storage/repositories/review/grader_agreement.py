"""Compares each grader's readings with the final verdicts."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import aliased

from storage.domain.review import Reading
from storage.models.review import Review, Verdict
from storage.repositories.unit_of_work import UnitOfWork


@dataclass
class GraderAgreement:
    full_name: str = ""
    case_count: int = 0
    same_outcome_count: int = 0
    eye_count: int = 0
    same_grade_count: int = 0
    referable_eye_count: int = 0
    """Eyes that are referable in the final verdict."""
    detected_eye_count: int = 0
    """Of those, the eyes that the grader found referable."""
    non_referable_eye_count: int = 0
    cleared_eye_count: int = 0
    """Of the non-referable eyes, those that the grader found non-referable."""


def compute_grader_agreement(unit: UnitOfWork, since: datetime) -> dict[str, GraderAgreement]:
    """Return the agreement by account name, over the cases whose current verdict was given at or after `since`.

    Only first and second readings count, because an arbitration or an amendment is not blind. A reading counts only
    if a colleague read the same photographs, since a sole reader always agrees with the final verdict.
    """
    final = aliased(Verdict)
    colleague = aliased(Verdict)
    has_colleague = select(colleague.id).where(
        colleague.case_id == Review.case_id, colleague.reviewer_name != final.reviewer_name
    )
    statement = (
        select(Verdict)
        .join(Review, Review.case_id == Verdict.case_id)
        .join(final, final.id == Review.verdict_id)
        .where(final.created_at >= since, Verdict.id <= final.id, has_colleague.exists())
    )
    verdicts_by_case_id = defaultdict(list)
    for verdict in unit.session.scalars(statement.order_by(Verdict.id)):
        verdicts_by_case_id[verdict.case_id].append(verdict)

    agreements: dict[str, GraderAgreement] = defaultdict(GraderAgreement)
    for verdicts in verdicts_by_case_id.values():
        final_verdict = verdicts[-1]
        comparable = [verdict for verdict in verdicts if _get_digests(verdict) == _get_digests(final_verdict)]
        if len({verdict.reviewer_name for verdict in comparable}) > 1:
            blind_readings = (verdict for verdict in comparable if verdict.reading in (Reading.FIRST, Reading.SECOND))
            for name, reading in {verdict.reviewer_name: verdict for verdict in blind_readings}.items():
                _add_reading(agreements[name], reading, final_verdict)
    return dict(agreements)


def _get_digests(verdict: Verdict) -> set[str]:
    return {photograph.digest for photograph in verdict.coverage.photographs}


def _add_reading(agreement: GraderAgreement, reading: Verdict, final_verdict: Verdict) -> None:
    agreement.full_name = reading.full_name
    agreement.case_count += 1
    agreement.same_outcome_count += reading.outcome == final_verdict.outcome
    grading_by_eye = {eye.eye: eye for eye in reading.grading.eyes}
    for final_eye in final_verdict.grading.eyes:
        eye = grading_by_eye[final_eye.eye]
        agreement.eye_count += 1
        agreement.same_grade_count += (eye.grade_label, eye.oedema) == (final_eye.grade_label, final_eye.oedema)
        agreement.referable_eye_count += final_eye.referable is True
        agreement.detected_eye_count += final_eye.referable is True and eye.referable is True
        agreement.non_referable_eye_count += final_eye.referable is False
        agreement.cleared_eye_count += final_eye.referable is False and eye.referable is False
