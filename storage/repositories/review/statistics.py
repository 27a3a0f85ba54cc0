"""Aggregates for the review site's reports. Only the current final verdict of each case is counted."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from sqlalchemy import JSON, ColumnElement, case, func, select, true, type_coerce
from sqlalchemy.orm import InstrumentedAttribute, joinedload

from storage.domain.review import Outcome
from storage.domain.triage import Reason
from storage.models.batch import BatchRun
from storage.models.review import GradedEye, Review, Verdict
from storage.models.screening import Case, Photograph, Result
from storage.repositories.cases import build_waiting_condition
from storage.repositories.unit_of_work import UnitOfWork


class VerdictSubset(Enum):
    ALL = auto()
    REFERRALS_AND_RETAKES = auto()
    QUALITY_CONTROL_SAMPLES = auto()
    QUALITY_CONTROL_MISSES = auto()
    """Samples in which the reviewer found disease."""


class CameraCounts(NamedTuple):
    camera: str
    photograph_count: int
    ungradable_count: int


def list_batch_runs(unit: UnitOfWork, since: datetime) -> Sequence[BatchRun]:
    """Return the batch runs that started at or after `since`, newest first."""
    statement = select(BatchRun).where(BatchRun.started_at >= since).order_by(BatchRun.started_at.desc())
    return unit.session.scalars(statement).all()


def count_waiting_cases_by_age(unit: UnitOfWork, boundaries: Sequence[datetime]) -> Counter[int]:
    """Count waiting cases by the index of the first boundary that precedes their queue time.

    Args:
        boundaries: Newest first. Cases older than all of them have the index `len(boundaries)`.
    """
    branches = ((Case.queued_at > boundary, index) for index, boundary in enumerate(boundaries))
    bins = select(case(*branches, else_=len(boundaries)).label("bin_index")).where(build_waiting_condition()).subquery()
    statement = select(bins.c.bin_index, func.count()).group_by(bins.c.bin_index)
    return Counter(dict(unit.session.execute(statement).all()))


def count_outcomes(unit: UnitOfWork, since: datetime, subset: VerdictSubset = VerdictSubset.ALL) -> Counter[Outcome]:
    statement = select(Verdict.outcome, func.count()).where(_build_verdict_condition(since, subset))
    return Counter(dict(unit.session.execute(statement.group_by(Verdict.outcome)).all()))


def list_outcome_times(unit: UnitOfWork, since: datetime) -> Sequence[tuple[datetime, Outcome]]:
    statement = select(Verdict.created_at, Verdict.outcome).where(_build_verdict_condition(since, VerdictSubset.ALL))
    return [(created_at, outcome) for created_at, outcome in unit.session.execute(statement)]


def list_current_verdicts(
    unit: UnitOfWork, since: datetime, subset: VerdictSubset, limit: int | None
) -> Sequence[Verdict]:
    """Return urgent verdicts first, and otherwise the newest first."""
    statement = (
        select(Verdict)
        .where(_build_verdict_condition(since, subset))
        .options(joinedload(Verdict.case).joinedload(Case.patient))
        .order_by(Verdict.outcome != Outcome.URGENT, Verdict.id.desc())
        .limit(limit)
    )
    return unit.session.scalars(statement).all()


def count_eyes_by_referability(unit: UnitOfWork, since: datetime) -> Counter[tuple[bool | None, ...]]:
    """Count graded eyes by (referable to the reviewer, referable to the model). None means ungradable."""
    return _count_graded_eyes(unit, since, GradedEye.referable, GradedEye.model_referable)


def count_eyes_by_segmentation_rating(unit: UnitOfWork, since: datetime) -> Counter[bool | None]:
    counts = _count_graded_eyes(unit, since, GradedEye.segmentation_acceptable)
    return Counter({is_acceptable: eye_count for (is_acceptable,), eye_count in counts.items()})


def count_photographs_by_camera(unit: UnitOfWork, since: datetime) -> list[CameraCounts]:
    """Count the photographs analysed at or after `since`, and those that the model found ungradable."""
    is_gradable = type_coerce(Result.summary, JSON)["gradable"].as_boolean()
    statement = (
        select(
            Photograph.camera,
            func.count(Photograph.id.distinct()),
            func.count(case((~is_gradable, Photograph.id)).distinct()),
        )
        .join(Result)
        .where(Result.created_at >= since, Result.withdrawn_at.is_(None))
        .group_by(Photograph.camera)
    )
    return [CameraCounts(*row) for row in unit.session.execute(statement)]


def _count_graded_eyes(
    unit: UnitOfWork, since: datetime, *columns: InstrumentedAttribute[bool | None]
) -> Counter[tuple[bool | None, ...]]:
    statement = select(func.count(), *columns).select_from(Verdict).join(GradedEye)
    statement = statement.where(_build_verdict_condition(since, VerdictSubset.ALL)).group_by(*columns)
    return Counter({tuple(values): eye_count for eye_count, *values in unit.session.execute(statement)})


def _build_verdict_condition(since: datetime, subset: VerdictSubset) -> ColumnElement[bool]:
    is_current = select(Review.id).where(Review.verdict_id == Verdict.id).exists()
    is_sample = Verdict.reasons == Reason.QUALITY_CONTROL.value
    is_referred = Verdict.outcome.in_((Outcome.REFER, Outcome.URGENT))
    has_diseased_eye = Verdict.eyes.any(GradedEye.referable | GradedEye.glaucoma_suspect)
    condition_by_subset: dict[VerdictSubset, ColumnElement[bool]] = {
        VerdictSubset.ALL: true(),
        VerdictSubset.REFERRALS_AND_RETAKES: is_referred | (Verdict.outcome == Outcome.RETAKE),
        VerdictSubset.QUALITY_CONTROL_SAMPLES: is_sample,
        VerdictSubset.QUALITY_CONTROL_MISSES: is_sample & (has_diseased_eye | is_referred),
    }
    return (Verdict.created_at >= since) & is_current & condition_by_subset[subset]
