"""Reads the cases of an export."""

from collections.abc import Iterator, Sequence
from itertools import batched

from sqlalchemy import select
from sqlalchemy.orm import joinedload, selectinload

from storage.domain.dicom_entities import StudyQuery
from storage.domain.states import PhotographState
from storage.models.review import Review, Verdict
from storage.models.screening import Case, Photograph, Result
from storage.repositories.photograph_queries import build_study_conditions
from storage.repositories.unit_of_work import UnitOfWork

CASES_PER_QUERY = 500


def list_exportable_case_ids(unit: UnitOfWork, query: StudyQuery) -> Sequence[int]:
    """Return the cases that match `query`, and have a verdict or a photograph that was not skipped."""
    has_verdict = Case.id.in_(select(Review.case_id).where(Review.verdict_id.is_not(None)))
    has_photograph = Case.photographs.any(Photograph.state != PhotographState.SKIPPED)
    statement = select(Case.id).where(has_verdict | has_photograph, *build_study_conditions(query))
    return unit.session.scalars(statement).all()


def iterate_cases(unit: UnitOfWork, case_ids: Sequence[int]) -> Iterator[tuple[Case, Verdict | None]]:
    """Yield each case with its current final verdict, in the order of `case_ids`, loading CASES_PER_QUERY at a time."""
    statement = (
        select(Case, Verdict)
        .outerjoin(Review, Review.case_id == Case.id)
        .outerjoin(Verdict, Verdict.id == Review.verdict_id)
        .options(joinedload(Case.patient))
        .options(selectinload(Case.photographs).selectinload(Photograph.results).selectinload(Result.corrections))
    )
    for batch_ids in batched(case_ids, CASES_PER_QUERY, strict=False):
        rows = unit.session.execute(statement.where(Case.id.in_(batch_ids)))
        rows_by_id = {case.id: (case, verdict) for case, verdict in rows}
        yield from (rows_by_id[case_id] for case_id in batch_ids if case_id in rows_by_id)
