"""Derives each case's outcome and due date. Reports, exports and the API all use `get_follow_up`."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from itertools import batched

from dateutil.relativedelta import relativedelta
from sqlalchemy import func, select
from sqlalchemy.orm import joinedload, selectinload

from storage.domain.follow_up import FollowUp, FollowUpPolicy, FollowUpStatus
from storage.domain.review import Outcome
from storage.domain.states import PhotographState
from storage.models.review import Review, Verdict
from storage.models.screening import Case, Photograph
from storage.repositories.review.queue import ORDER_BY_NEWEST, QueueEntry
from storage.repositories.review.search import build_changed_condition
from storage.repositories.unit_of_work import UnitOfWork

EXPORT_CHUNK_SIZE = 500


def get_follow_up(unit: UnitOfWork, entry: QueueEntry, policy: FollowUpPolicy) -> FollowUp:
    """Return the outcome and due date of any case, read or not. A reading that is not final has no effect."""
    case = entry.case
    verdict = entry.verdict
    if entry.is_waiting:
        if verdict and verdict.outcome in (Outcome.REFER, Outcome.URGENT):
            return FollowUp(FollowUpStatus.AWAITING_REVIEW, verdict.outcome, _get_due_date(unit, verdict, policy))
        deadline = policy.get_review_deadline(case.urgency, case.queued_at or unit.now)
        return FollowUp(FollowUpStatus.AWAITING_REVIEW, None, policy.get_local_date(deadline))
    if verdict:
        return FollowUp(FollowUpStatus.REVIEWED, verdict.outcome, _get_due_date(unit, verdict, policy))
    if any(photograph.state == PhotographState.UNANALYSED for photograph in case.photographs):
        return FollowUp(FollowUpStatus.IN_PROGRESS, None, None)
    if not any(photograph.current_result for photograph in case.photographs):
        return FollowUp(FollowUpStatus.EXCLUDED, None, None)
    interval = relativedelta(months=policy.months_by_recall_outcome[Outcome.ROUTINE_RECALL])
    due_date = _get_screening_date(case, unit.now, policy) + interval
    return FollowUp(FollowUpStatus.AUTOMATED, Outcome.ROUTINE_RECALL, due_date)


def list_follow_ups(unit: UnitOfWork, entries: Sequence[QueueEntry], policy: FollowUpPolicy) -> list[FollowUp]:
    """Call `get_follow_up` for each entry, after loading all their photographs and results together."""
    statement = select(Case).where(Case.id.in_([entry.case.id for entry in entries]))
    unit.session.scalars(statement.options(selectinload(Case.photographs).selectinload(Photograph.results))).all()
    return [get_follow_up(unit, entry, policy) for entry in entries]


def iterate_follow_ups(
    unit: UnitOfWork, since: datetime, policy: FollowUpPolicy, limit: int | None
) -> Iterator[tuple[QueueEntry, FollowUp]]:
    """Yield the cases that were photographed or have changed since `since`, newest first."""
    is_in_period = (Case.study_date >= policy.get_local_date(since)) | build_changed_condition(since)
    case_ids = unit.session.scalars(select(Case.id).where(is_in_period).order_by(*ORDER_BY_NEWEST).limit(limit)).all()
    for chunk_ids in batched(case_ids, EXPORT_CHUNK_SIZE, strict=False):
        statement = select(Case, Review).outerjoin(Review).where(Case.id.in_(chunk_ids)).order_by(*ORDER_BY_NEWEST)
        rows = unit.session.execute(statement.options(joinedload(Case.patient), selectinload(Review.verdict)))
        entries = [QueueEntry(case, review) for case, review in rows]
        yield from zip(entries, list_follow_ups(unit, entries, policy), strict=True)


def _get_due_date(unit: UnitOfWork, verdict: Verdict, policy: FollowUpPolicy) -> date:
    if default_months := policy.months_by_recall_outcome.get(verdict.outcome):
        interval = relativedelta(months=verdict.recall_months or default_months)
        return _get_screening_date(verdict.case, verdict.created_at, policy) + interval
    # An amendment that retains the outcome must not postpone the action.
    select_first_time = select(func.min(Verdict.created_at)).where(
        Verdict.case_id == verdict.case_id, Verdict.outcome == verdict.outcome, Verdict.report_uid.is_not(None)
    )
    decision_date = policy.get_local_date(unit.session.scalars(select_first_time).one())
    return decision_date + timedelta(policy.days_by_action_outcome[verdict.outcome])


def _get_screening_date(case: Case, latest_time: datetime, policy: FollowUpPolicy) -> date:
    """Return the study date, or the date of the first analysis if the study date is missing or later than that."""
    analysis_times = [result.created_at for photograph in case.photographs for result in photograph.results]
    return min(case.study_date or date.max, policy.get_local_date(min([latest_time, *analysis_times])))
