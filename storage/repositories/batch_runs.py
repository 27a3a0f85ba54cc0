"""The history of batch runs."""

from dataclasses import fields
from datetime import datetime
from typing import Any

from sqlalchemy import select, update

from storage.domain.batch_runs import BatchRunRecord, RunCounters
from storage.models.batch import BatchRun
from storage.repositories.unit_of_work import UnitOfWork

MAX_INSPECTED_RUN_COUNT = 400


def start_batch_run(unit: UnitOfWork, started_at: datetime) -> int:
    """Insert a batch run, and return its ID."""
    run = BatchRun(started_at=started_at)
    unit.session.add(run)
    unit.session.flush()
    return run.id


def finish_batch_run(unit: UnitOfWork, run_id: int, ended_at: datetime, counters: RunCounters) -> None:
    statement = update(BatchRun).filter_by(id=run_id).values(ended_at=ended_at, **_get_counter_values(counters))
    unit.session.execute(statement)


def find_last_batch_run(unit: UnitOfWork) -> BatchRunRecord | None:
    run = unit.session.scalar(select(BatchRun).order_by(BatchRun.id.desc()).limit(1))
    return BatchRunRecord(run.started_at, run.ended_at, RunCounters(**_get_counter_values(run))) if run else None


def has_batch_run_before(unit: UnitOfWork, timestamp: datetime) -> bool:
    return unit.session.scalar(select(BatchRun.id).where(BatchRun.started_at < timestamp).limit(1)) is not None


def find_first_start_time(unit: UnitOfWork) -> datetime | None:
    return unit.session.scalar(select(BatchRun.started_at).order_by(BatchRun.id).limit(1))


def list_last_start_times(unit: UnitOfWork, run_count: int) -> list[datetime]:
    """Return the start times of the last `run_count` runs, in the order in which they ran."""
    return list(unit.session.scalars(select(BatchRun.started_at).order_by(BatchRun.id.desc()).limit(run_count)))[::-1]


def find_last_success_time(unit: UnitOfWork) -> datetime | None:
    """Return the end time of the last run without errors.

    If the last MAX_INSPECTED_RUN_COUNT runs include none, return the start time of the earliest of them. If there has
    been no run, return None. A time in the future was written by a wrong clock, and is ignored.
    """
    statement = select(BatchRun).where(BatchRun.started_at <= unit.now).order_by(BatchRun.id.desc())
    runs = unit.session.scalars(statement.limit(MAX_INSPECTED_RUN_COUNT)).all()
    success_times = (run.ended_at for run in runs if run.ended_at and run.ended_at <= unit.now and not run.errors)
    return next(success_times, runs[-1].started_at if runs else None)


def _get_counter_values(source: RunCounters | BatchRun) -> dict[str, Any]:
    return {field.name: getattr(source, field.name) for field in fields(RunCounters)}
