"""Records readings, and decides which of them are final."""

import hashlib
from dataclasses import asdict, replace
from datetime import datetime

from pydicom.uid import generate_uid
from sqlalchemy import func, select

from storage.domain.coverage import VerdictCoverage
from storage.domain.dicom_entities import Eye
from storage.domain.events import EventType
from storage.domain.review import CaseGrading, ConflictError, InvalidRequestError, Outcome, Reading, User
from storage.domain.triage import Reason
from storage.models.review import GradedEye, Review, Verdict
from storage.models.screening import Case, File
from storage.repositories.cases import set_case_queue_state, update_case_triage
from storage.repositories.review.alerts import create_verdict_alert
from storage.repositories.review.claims import get_writable_review, release_claim
from storage.repositories.review.coverage import build_coverage, list_latest_verdicts
from storage.repositories.review.queue import QueueEntry
from storage.repositories.unit_of_work import UnitOfWork


def compute_case_revision(unit: UnitOfWork, case: Case) -> str:
    """Return a digest for optimistic locking, of the case's verdicts, patient, photographs, results and flags."""
    latest_verdict_id = unit.session.scalar(select(func.max(Verdict.id)).filter_by(case_id=case.id))
    state = (latest_verdict_id, build_coverage(case, ()), [flag.reason for flag in case.triage_flags])
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def list_visible_verdicts(unit: UnitOfWork, entry: QueueEntry, reviewer_name: str | None = None) -> list[Verdict]:
    """Return the case's verdicts, oldest first.

    Second readings are blind: a pending reading is visible only to its author, and to all reviewers once
    arbitration is due.

    Args:
        reviewer_name: None for an API client, which sees no pending reading.
    """
    final_verdict_id = (entry.review and entry.review.verdict_id) or 0
    is_arbitrating = reviewer_name is not None and entry.next_reading == Reading.ARBITRATION
    verdicts = unit.session.scalars(select(Verdict).filter_by(case_id=entry.case.id).order_by(Verdict.id))
    return [
        verdict
        for verdict in verdicts
        if verdict.id <= final_verdict_id
        or verdict.reviewer_name == reviewer_name
        or is_arbitrating
        or (verdict.withdrawn_at and verdict.report_uid)
    ]


def list_final_verdicts(unit: UnitOfWork, after_id: int, limit: int) -> list[Verdict]:
    """Return final verdicts, including those that were amended later, in order of ID."""
    statement = select(Verdict).where(Verdict.id > after_id, Verdict.report_uid.is_not(None)).order_by(Verdict.id)
    return list(unit.session.scalars(statement.limit(limit)))


def find_report_send_time(unit: UnitOfWork, verdict: Verdict) -> datetime | None:
    return unit.session.scalar(select(File.sent_at).filter_by(sop_uid=verdict.report_uid))


def get_next_reading(entry: QueueEntry, reviewer_name: str) -> Reading:
    """Return the reading that this reviewer would give. A first reader may revise theirs until the second is in."""
    is_first_reader = entry.review is not None and entry.review.first_reader == reviewer_name
    return Reading.FIRST if is_first_reader and entry.next_reading == Reading.SECOND else entry.next_reading


def find_revised_verdict(unit: UnitOfWork, entry: QueueEntry, reviewer_name: str) -> Verdict | None:
    """Return the reading that this reviewer would revise: the current verdict, or their own pending first reading."""
    if entry.next_reading == Reading.AMENDMENT:
        return entry.verdict
    is_revision = entry.next_reading == Reading.SECOND and get_next_reading(entry, reviewer_name) == Reading.FIRST
    return list_latest_verdicts(unit, entry.case, 1)[0] if is_revision else None


def record_verdict(
    unit: UnitOfWork,
    case: Case,
    user: User,
    grading: CaseGrading,
    *,
    expected_revision: str,
    requires_second_reading: bool,
    replaced_verdict_id: int | None = None,
) -> Verdict:
    """Store a reading and release the claim. A final reading dequeues the case and makes its report due.

    If the reviewer repeats their last reading, as after a lost response, that reading is returned unchanged.

    Args:
        expected_revision: The result of `compute_case_revision` when the reviewer opened the case.
        replaced_verdict_id: The other reviewer's verdict whose replacement this reviewer has confirmed.

    Raises:
        ConflictError: The revision differs, the reviewer may not read the case now, or a replacement is unconfirmed.
        InvalidRequestError: An amendment has no new note.
    """
    if repeated_verdict := _find_repeated_verdict(unit, case, user, grading):
        release_claim(unit, user.name)
        return repeated_verdict
    review = get_writable_review(unit, case, user.name)
    mask_versions = {(photograph.id, photograph.mask_version) for photograph in case.photographs}
    has_stale_edits = any(
        (edits.photograph_id, edits.mask_version) not in mask_versions for edits in grading.mask_edits
    )
    if has_stale_edits or expected_revision != compute_case_revision(unit, case):
        raise ConflictError("This case has changed since you opened it. Reload to see how: what you typed is kept.")
    entry = QueueEntry(case, review)
    reading = get_next_reading(entry, user.name)
    if review.verdict and review.verdict.reviewer_name != user.name and review.verdict.id != replaced_verdict_id:
        raise ConflictError(
            f"{review.verdict.full_name} gave the verdict “{review.verdict.outcome.label}”. Confirm its replacement."
        )
    if reading == Reading.AMENDMENT and review.verdict and not _is_amendment_explained(grading, review.verdict):
        raise InvalidRequestError("Say in the note why the verdict is amended.")
    is_final = reading != Reading.FIRST or not requires_second_reading
    if reading == Reading.SECOND:
        (first_verdict,) = list_latest_verdicts(unit, case, 1)
        is_final = grading.agrees_with(first_verdict.grading)
        grading = _merge_if_agreed(grading, first_verdict)
    coverage = build_coverage(case, grading.side_corrections)
    # An urgent referral never waits for another reading.
    is_final = is_final or grading.outcome == Outcome.URGENT
    verdict = Verdict(
        case_id=case.id,
        created_at=unit.now,
        reviewer_name=user.name,
        full_name=user.full_name,
        reading=reading,
        outcome=grading.outcome,
        note=grading.note,
        recall_months=grading.recall_months,
        coverage=coverage,
        mask_edits=grading.mask_edits,
        reasons=" ".join(entry.reasons),
        report_uid=generate_uid(None) if is_final else None,
        report_due=is_final,
        eyes=[
            GradedEye(
                **asdict(eye), referable=eye.referable, model_referable=_is_referable_by_model(case, coverage, eye.eye)
            )
            for eye in grading.eyes
        ],
    )
    unit.session.add(verdict)
    unit.session.flush()
    create_verdict_alert(unit, verdict, review.verdict)
    _update_review_status(unit, case, review, verdict)
    event_type = EventType.REVIEWED if is_final else EventType.READ
    unit.record_event(event_type, reading.label, actor=user.name, case_id=case.id)
    return verdict


def _find_repeated_verdict(unit: UnitOfWork, case: Case, user: User, grading: CaseGrading) -> Verdict | None:
    verdicts = list_latest_verdicts(unit, case, 2)
    is_reopened = any(flag.reason == Reason.REOPENED for flag in case.triage_flags)
    if not verdicts or is_reopened or verdicts[0].withdrawn_at or verdicts[0].reviewer_name != user.name:
        return None
    if verdicts[0].reading == Reading.SECOND:
        grading = _merge_if_agreed(grading, verdicts[1])
    # The form of an amendment starts without the edits that have taken effect.
    mask_edits = verdicts[0].mask_edits if verdicts[0].report_uid and not grading.mask_edits else grading.mask_edits
    return verdicts[0] if verdicts[0].grading == replace(grading, mask_edits=mask_edits) else None


def _is_amendment_explained(grading: CaseGrading, amended_verdict: Verdict) -> bool:
    """Return True if the amendment has a new note, or changes only the masks."""
    is_otherwise_equal = replace(amended_verdict.grading, mask_edits=grading.mask_edits) == grading
    return grading.note not in ("", amended_verdict.note) or (bool(grading.mask_edits) and is_otherwise_equal)


def _merge_if_agreed(grading: CaseGrading, first_verdict: Verdict) -> CaseGrading:
    if not grading.agrees_with(first_verdict.grading):
        return grading
    return grading.merge_first_reading(first_verdict.grading, first_verdict.full_name)


def _is_referable_by_model(case: Case, coverage: VerdictCoverage, eye: Eye) -> bool | None:
    """Return None if the model had no gradable photograph of `eye`."""
    photograph_ids = {covered.id for covered in coverage.photographs if covered.eye == eye}
    summaries = (photograph.current_summary for photograph in case.photographs if photograph.id in photograph_ids)
    gradable_summaries = [summary for summary in summaries if summary and summary.gradable]
    return any(Reason.FINDINGS in summary.reasons for summary in gradable_summaries) if gradable_summaries else None


def _update_review_status(unit: UnitOfWork, case: Case, review: Review, verdict: Verdict) -> None:
    review.claimed_by = review.claimed_until = None
    if verdict.report_uid:
        review.verdict = verdict
        review.first_reader = review.second_reader = None
    elif verdict.reading == Reading.FIRST:
        review.first_reader = verdict.reviewer_name
    else:
        review.second_reader = verdict.reviewer_name
    set_case_queue_state(unit, case, [flag for flag in case.triage_flags if flag.reason != Reason.REOPENED], verdict)
    if verdict.report_uid:
        _apply_side_corrections(unit, case, verdict.grading)


def _apply_side_corrections(unit: UnitOfWork, case: Case, grading: CaseGrading) -> None:
    corrected_eyes = {correction.photograph_id: correction.eye for correction in grading.side_corrections}
    if any(photograph.corrected_eye != corrected_eyes.get(photograph.id) for photograph in case.photographs):
        for photograph in case.photographs:
            photograph.corrected_eye = corrected_eyes.get(photograph.id)
        update_case_triage(unit, [case])
