"""Claims: expiring locks that prevent concurrent readings of a case. A reviewer holds at most one."""

from datetime import timedelta

from sqlalchemy import select, update

from storage.domain.review import ConflictError
from storage.models.auth import Account
from storage.models.review import Review
from storage.models.screening import Case
from storage.repositories.unit_of_work import UnitOfWork


def get_writable_review(unit: UnitOfWork, case: Case, reviewer_name: str) -> Review:
    """Return the case's Review row, creating it if necessary.

    Raises:
        ConflictError: Another reviewer holds the claim, or this one would arbitrate their own reading.
    """
    review = unit.session.scalar(select(Review).filter_by(case_id=case.id)) or Review(case_id=case.id)
    if review.second_reader and reviewer_name in (review.first_reader, review.second_reader):
        raise ConflictError("The two readings differ, and one is yours. A third reviewer must arbitrate.")
    holder_name = review.get_claim_holder(unit.now)
    if holder_name not in (None, reviewer_name):
        full_name = unit.session.scalar(select(Account.full_name).filter_by(name=holder_name))
        raise ConflictError(f"{full_name} has this case open. You can look, but not save, until they leave it.")
    unit.session.add(review)
    return review


def claim_case(unit: UnitOfWork, case: Case, reviewer_name: str, duration: timedelta) -> None:
    """Release the reviewer's previous claim, and then claim `case`. Raises as `get_writable_review` does."""
    release_claim(unit, reviewer_name)
    review = get_writable_review(unit, case, reviewer_name)
    review.claimed_by = reviewer_name
    review.claimed_until = unit.now + duration


def release_claim(unit: UnitOfWork, reviewer_name: str, case_id: int | None = None) -> None:
    """Release the reviewer's claim. With `case_id`, a claim on another case is kept."""
    statement = update(Review).filter_by(claimed_by=reviewer_name).values(claimed_by=None, claimed_until=None)
    unit.session.execute(statement if case_id is None else statement.filter_by(case_id=case_id))
