"""Counts the runs that died while they processed a photograph."""

from collections.abc import Collection

from sqlalchemy import select, update

from storage.domain.states import PhotographState
from storage.models.screening import Photograph
from storage.repositories.unit_of_work import UnitOfWork


def increment_crash_count(unit: UnitOfWork, photograph_id: int) -> None:
    unit.session.execute(update(Photograph).filter_by(id=photograph_id).values(crash_count=Photograph.crash_count + 1))


def set_crash_counts(unit: UnitOfWork, photograph_ids: Collection[int], crash_count: int) -> None:
    unit.session.execute(update(Photograph).where(Photograph.id.in_(photograph_ids)).values(crash_count=crash_count))


def get_crash_counts(unit: UnitOfWork) -> dict[int, int]:
    """Return the non-zero counts of the UNANALYSED and FAILED photographs, by ID."""
    statement = select(Photograph.id, Photograph.crash_count).where(
        Photograph.state.in_((PhotographState.UNANALYSED, PhotographState.FAILED)), Photograph.crash_count > 0
    )
    return dict(unit.session.execute(statement).all())
