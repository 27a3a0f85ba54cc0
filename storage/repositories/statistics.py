"""Aggregate queries for status, monitoring and calibration."""

from collections import Counter, defaultdict
from datetime import date, datetime

from sqlalchemy import case as case_expression
from sqlalchemy import func, select

from storage.domain.events import EventType
from storage.domain.result_summary import ResultSummary
from storage.domain.states import DeliveryState, PhotographState, SkipReason
from storage.domain.statistics import CameraCaseScores, GradedCase, PhotographCounts, QueueBacklog
from storage.domain.triage import Reason
from storage.models.review import GradedEye, Review
from storage.models.screening import Case, Event, File, Photograph, Result
from storage.repositories.cases import build_reason_condition, build_waiting_condition
from storage.repositories.unit_of_work import UnitOfWork

MAX_STATUS_MESSAGE_COUNT = 10


def count_photographs_by_state(unit: UnitOfWork) -> PhotographCounts:
    # Nearly all photographs are DELIVERED. Counting the whole table and subtracting is much faster than filtering.
    count_all = select(func.count()).select_from(Photograph)
    statements = (
        count_all,
        count_all.where(Photograph.state == PhotographState.SKIPPED),
        count_all.where(Photograph.state.in_((PhotographState.UNANALYSED, PhotographState.UNSENT))),
        count_all.where(Photograph.state == PhotographState.FAILED),
    )
    subqueries = (statement.scalar_subquery() for statement in statements)
    total, skipped, waiting, failed = unit.session.execute(select(*subqueries)).one()
    return PhotographCounts(total - skipped - waiting - failed, skipped, waiting, failed)


def count_files_by_delivery_state(unit: UnitOfWork) -> dict[DeliveryState, int]:
    """Count the files in every delivery state except DONE."""
    states = [state for state in DeliveryState if state != DeliveryState.DONE]
    statement = select(File.delivery_state, func.count()).where(File.delivery_state.in_(states))
    counts = dict(unit.session.execute(statement.group_by(File.delivery_state)).all())
    return {state: counts.get(state, 0) for state in states}


def count_status_messages(unit: UnitOfWork, *states: PhotographState) -> dict[str, int]:
    """Count the most frequent messages of the photographs in `states`."""
    statement = (
        select(Photograph.message, func.count())
        .where(Photograph.state.in_(states), Photograph.message != "")
        .group_by(Photograph.state, Photograph.message)
        .order_by(func.count().desc())
        .limit(MAX_STATUS_MESSAGE_COUNT)
    )
    return dict(unit.session.execute(statement).all())


def has_pending_work(unit: UnitOfWork) -> bool:
    """Return True if a photograph awaits analysis or a file awaits delivery."""
    return bool(count_photographs_by_state(unit).waiting or count_files_by_delivery_state(unit)[DeliveryState.DUE])


def count_waiting_cases(unit: UnitOfWork) -> int:
    return unit.session.scalars(select(func.count(Case.id)).where(build_waiting_condition())).one()


def count_not_screened_cases(unit: UnitOfWork, since: datetime) -> int:
    """Count the cases that were queued as NOT_SCREENED at or after `since` and are still queued."""
    statement = select(func.count(Case.id)).where(Case.queued_at >= since, build_reason_condition(Reason.NOT_SCREENED))
    return unit.session.scalars(statement).one()


def count_excluded_studies(unit: UnitOfWork, start: datetime, end: datetime) -> dict[SkipReason, Counter[date]]:
    """Count the studies that were skipped entirely and not queued, by reason and UTC date, in [start, end).

    Each study counts once, as FILTERED, DUPLICATE or OTHER_EXAMINATION.
    """
    statement = (
        select(Case.id, Event.timestamp, Photograph.skip_reason)
        .join_from(Event, Photograph, Photograph.id == Event.photograph_id)
        .join(Case, Case.id == Photograph.case_id)
        .where(Event.action == EventType.SKIPPED, Event.timestamp >= start, Event.timestamp < end)
        .where(Photograph.skip_reason.is_not(None), ~build_reason_condition(Reason.NOT_SCREENED))
        .where(~Case.photographs.any(Photograph.state != PhotographState.SKIPPED))
    )
    specific_reasons = (SkipReason.FILTERED, SkipReason.DUPLICATE)
    exclusion_by_case_id: dict[int, tuple[SkipReason, date]] = {}
    for case_id, timestamp, skip_reason in unit.session.execute(statement):
        if skip_reason in specific_reasons:
            exclusion_by_case_id[case_id] = skip_reason, timestamp.date()
        else:
            exclusion_by_case_id.setdefault(case_id, (SkipReason.OTHER_EXAMINATION, timestamp.date()))
    counts = {reason: Counter[date]() for reason in (SkipReason.OTHER_EXAMINATION, *specific_reasons)}
    for reason, exclusion_date in exclusion_by_case_id.values():
        counts[reason][exclusion_date] += 1
    return counts


def get_queue_backlog(unit: UnitOfWork, min_urgency: int | None = None) -> QueueBacklog:
    statement = select(func.count(), func.min(Case.queued_at), func.max(Case.queued_at))
    if min_urgency is not None:
        statement = statement.where(Case.urgency >= min_urgency)
    case_count, *queue_times = unit.session.execute(statement.where(build_waiting_condition())).one()
    # The wait of a case that was queued while the clock was ahead is unknown, and must not count as none.
    wait_seconds = (abs((unit.now - queued_at).total_seconds()) for queued_at in queue_times if queued_at)
    return QueueBacklog(case_count, max(wait_seconds, default=0))


def list_camera_case_scores(unit: UnitOfWork, since: datetime) -> list[CameraCaseScores]:
    """Aggregate the results created at or after `since` by camera and case.

    Only the bundle version of the latest result is included, because scores are not comparable between versions.
    """
    latest_bundle = select(Result.bundle).order_by(Result.id.desc()).limit(1).correlate(None).scalar_subquery()
    statement = (
        select(
            Photograph.camera,
            func.max(Result.created_at),
            func.max(case_expression((Result.summary["gradable"].as_boolean(), 0), else_=1)),
            func.avg(Result.summary["uncertainty"].as_float()),
            func.avg(Result.summary["referral_score"].as_float()),
        )
        .join(Result, Result.photograph_id == Photograph.id)
        .where(Result.bundle == latest_bundle, Result.created_at >= since, Result.withdrawn_at.is_(None))
        .group_by(Photograph.camera, Photograph.case_id)
    )
    return [
        CameraCaseScores(camera, analysed_at, bool(has_ungradable), uncertainty, referral_score)
        for camera, analysed_at, has_ungradable, uncertainty, referral_score in unit.session.execute(statement)
    ]


def list_camera_names(unit: UnitOfWork) -> list[str]:
    """Return the cameras of the photographs that have a result."""
    statement = select(Photograph.camera).where(Photograph.results.any()).distinct().order_by(Photograph.camera)
    return list(unit.session.scalars(statement))


def list_graded_cases(unit: UnitOfWork, bundle_version: str) -> list[GradedCase]:
    """Return every case that has a result under `bundle_version`, with its current verdict's grading if any."""
    select_gradings = select(Review.case_id, GradedEye.referable).join_from(
        Review, GradedEye, GradedEye.verdict_id == Review.verdict_id
    )
    referable_by_case_id: dict[int, list[bool | None]] = defaultdict(list)
    for case_id, referable in unit.session.execute(select_gradings.order_by(GradedEye.id)):
        referable_by_case_id[case_id].append(referable)
    select_summaries = select(Case, Result.summary, Photograph.camera).join(Case.photographs).join(Photograph.results)
    select_summaries = select_summaries.where(Result.withdrawn_at.is_(None))
    summaries_by_case: dict[Case, list[ResultSummary]] = defaultdict(list)
    cameras_by_case: dict[Case, set[str]] = defaultdict(set)
    for case, summary, camera in unit.session.execute(select_summaries.where(Result.bundle == bundle_version)):
        summaries_by_case[case].append(summary)
        cameras_by_case[case].add(camera)
    return [
        GradedCase(
            case.study_date,
            tuple(summaries),
            tuple(case.triage_flags),
            tuple(referable_by_case_id[case.id]),
            frozenset(cameras_by_case[case]),
        )
        for case, summaries in summaries_by_case.items()
    ]
