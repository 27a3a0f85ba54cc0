"""Merges two cases of one study, when a correction gives both the same patient."""

from sqlalchemy import Column, UniqueConstraint, delete, select, update

from storage.database.snapshot import reflect_tables
from storage.domain.review import Outcome
from storage.models.review import Review, Verdict
from storage.models.screening import Case
from storage.repositories.unit_of_work import UnitOfWork


def merge_cases(unit: UnitOfWork, case: Case, absorbed_case: Case) -> None:
    """Move every row that references `absorbed_case` to `case`, and delete `absorbed_case`.

    If both have a verdict, the one with the more urgent outcome stands. The caller triages `case`.
    """
    session = unit.session
    reviews = session.scalars(select(Review).where(Review.case_id.in_((case.id, absorbed_case.id)))).all()
    if verdicts := [review.verdict for review in reviews if review.verdict]:
        standing_verdict = max(verdicts, key=_rank_verdict)
        for review in reviews:
            review.verdict = standing_verdict
    case.correction_count = max(case.correction_count, absorbed_case.correction_count)
    case.has_other_modality |= absorbed_case.has_other_modality
    case.reassigned |= absorbed_case.reassigned
    case_id, absorbed_id = case.id, absorbed_case.id
    session.flush()
    for table in reflect_tables(session.connection()).values():
        for key in table.foreign_keys:
            if key.column.table.name == Case.__tablename__:
                _repoint_rows(unit, key.parent, absorbed_id, case_id)
    session.execute(delete(Case).filter_by(id=absorbed_id))
    session.expire_all()


def _rank_verdict(verdict: Verdict) -> tuple[bool, bool, int]:
    return verdict.outcome == Outcome.URGENT, verdict.outcome == Outcome.REFER, verdict.id


def _repoint_rows(unit: UnitOfWork, column: Column[int], old_id: int, new_id: int) -> None:
    """Set `column` from `old_id` to `new_id`. A row that would then violate a unique constraint is deleted."""
    table = column.table
    for constraint in table.constraints:
        if isinstance(constraint, UniqueConstraint) and column.name in constraint.columns:
            other = table.alias()
            equalities = [other.c[key.name] == key for key in constraint.columns if key.name != column.name]
            duplicates = select(other).where(other.c[column.name] == new_id, *equalities)
            unit.session.execute(delete(table).where(column == old_id, duplicates.exists()))
    unit.session.execute(update(table).where(column == old_id).values({column.name: new_id}))
