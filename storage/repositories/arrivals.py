"""Photographs that are analysed on arrival, without waiting for a batch run."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import date, datetime, timedelta

from sqlalchemy import ColumnElement, func, select, union, update
from sqlalchemy.orm import joinedload, selectinload

from storage.domain.batch_runs import RunCounters
from storage.domain.events import EventType
from storage.domain.states import MIN_REPORTED_CRASH_COUNT, DeliveryState, PhotographState
from storage.domain.work_items import PendingPhotograph
from storage.models.batch import BatchRun
from storage.models.screening import Case, Event, File, Photograph
from storage.repositories.photograph_queries import list_pending_photographs
from storage.repositories.unit_of_work import UnitOfWork

MAX_ARRIVAL_AGE = timedelta(hours=12)
"""An older arrival is left to the batch."""


def list_pending_arrivals(unit: UnitOfWork, pacs_names: Collection[str], limit: int) -> list[PendingPhotograph]:
    """Return recent arrivals that are archived and have no result. A bulk push of old studies is ordered last."""
    statement = (
        select(Photograph.id)
        .join(Case)
        .where(_build_recent_condition(unit), *_build_unanalysed_conditions(), Photograph.digest != "")
    )
    statement = statement.where(Photograph.pacs.in_(pacs_names))
    statement = statement.order_by(Photograph.crash_count, Case.study_date.desc().nulls_last(), Photograph.id)
    return _list_in_order(unit, pacs_names, unit.session.scalars(statement.limit(limit)).all())


def list_unretrieved_photographs(unit: UnitOfWork, pacs: str, study_uid: str) -> list[PendingPhotograph]:
    statement = select(Photograph.id).join(Case).where(Case.study_uid == study_uid, *_build_unanalysed_conditions())
    photograph_ids = unit.session.scalars(statement.where(Photograph.digest == "").order_by(Photograph.id)).all()
    return _list_in_order(unit, [pacs], photograph_ids)


def mark_arrived(unit: UnitOfWork, photograph_id: int) -> None:
    unit.session.execute(update(Photograph).filter_by(id=photograph_id).values(arrived_at=unit.now))


def list_arrival_deliveries(unit: UnitOfWork, pacs_names: Collection[str]) -> list[int]:
    """Return the IDs of recent arrivals with a DUE file that has not yet failed to store."""
    has_due_file = Photograph.files.any((File.delivery_state == DeliveryState.DUE) & (File.store_failure_count == 0))
    statement = select(Photograph.id).where(_build_recent_condition(unit), Photograph.state == PhotographState.UNSENT)
    return list(unit.session.scalars(statement.where(Photograph.pacs.in_(pacs_names), has_due_file)))


def list_cases_of_day(unit: UnitOfWork, day: date, day_start: datetime, limit: int) -> Sequence[Case]:
    """Return the cases with that study date or an arrival since `day_start`, the latest photographed first."""
    case_ids = union(
        select(Case.id).filter_by(study_date=day), select(Photograph.case_id).where(Photograph.arrived_at >= day_start)
    )
    latest_photograph_id = select(func.max(Photograph.id)).where(Photograph.case_id == Case.id).scalar_subquery()
    statement = select(Case).where(Case.id.in_(case_ids)).order_by(latest_photograph_id.desc()).limit(limit)
    options = (joinedload(Case.patient), selectinload(Case.photographs).selectinload(Photograph.results))
    return unit.session.scalars(statement.options(*options)).all()


def get_latest_event_id(unit: UnitOfWork) -> int:
    return unit.session.scalar(select(func.max(Event.id))) or 0


def count_arrivals_before_run(unit: UnitOfWork, run_start_time: datetime) -> tuple[datetime, RunCounters]:
    """Count the arrivals that were processed between the previous batch run and the one at `run_start_time`.

    Returns:
        The time of the first of them, or `run_start_time` if there is none; and the counts.
    """
    select_previous_time = select(func.max(func.coalesce(BatchRun.ended_at, BatchRun.started_at)))
    previous_time = unit.session.scalar(select_previous_time.where(BatchRun.started_at < run_start_time))
    statement = (
        select(Event.action, Event.timestamp)
        .join(Photograph, Photograph.id == Event.photograph_id)
        .where(Event.action.in_((EventType.ANALYSED, EventType.SKIPPED, EventType.FAILED)))
        .where(Photograph.arrived_at.is_not(None), Event.timestamp < run_start_time)
    )
    rows = unit.session.execute(statement.where(Event.timestamp > previous_time) if previous_time else statement).all()
    counts = Counter(action for action, _ in rows)
    counters = RunCounters(
        analysed=counts[EventType.ANALYSED], skipped=counts[EventType.SKIPPED], failed=counts[EventType.FAILED]
    )
    return min((timestamp for _, timestamp in rows), default=run_start_time), counters


def _build_recent_condition(unit: UnitOfWork) -> ColumnElement[bool]:
    return Photograph.arrived_at > unit.now - MAX_ARRIVAL_AGE


def _build_unanalysed_conditions() -> tuple[ColumnElement[bool], ...]:
    """Exclude reprocessing, and photographs on which the daemon has repeatedly crashed. The batch handles both."""
    return (
        Photograph.state == PhotographState.UNANALYSED,
        ~Photograph.results.any(),
        ~Photograph.stale,
        Photograph.crash_count < MIN_REPORTED_CRASH_COUNT,
    )


def _list_in_order(
    unit: UnitOfWork, pacs_names: Collection[str], photograph_ids: Sequence[int]
) -> list[PendingPhotograph]:
    photographs = list_pending_photographs(unit, pacs_names, photograph_ids) if photograph_ids else []
    return sorted(photographs, key=lambda photograph: photograph_ids.index(photograph.id))
