"""Queries on the review queue, and the search over all cases."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, and_, func, or_, select
from sqlalchemy.orm import joinedload, selectinload

from storage.domain.person_matching import is_same_person
from storage.domain.review import MAX_CLAIM_DURATION, QueueFilter, Reading
from storage.domain.triage import Reason
from storage.models.review import Review, Verdict
from storage.models.screening import Case, Patient, Photograph
from storage.repositories.cases import build_reason_condition, build_waiting_condition
from storage.repositories.review.search import build_criteria_conditions, build_search_condition
from storage.repositories.unit_of_work import UnitOfWork

ORDER_BY_URGENCY = (Case.urgency.desc().nulls_last(), Case.queued_at, Case.id)
ORDER_BY_NEWEST = (Case.study_date.desc().nulls_last(), Case.id.desc())


@dataclass(frozen=True)
class QueueEntry:
    """A case and its review status. In lists, the patient and the verdict are loaded eagerly."""

    case: Case
    review: Review | None

    @property
    def is_waiting(self) -> bool:
        return self.case.urgency is not None or bool(self.review and self.review.first_reader)

    @property
    def verdict(self) -> Verdict | None:
        """The current final verdict."""
        return self.review.verdict if self.review else None

    @property
    def next_reading(self) -> Reading:
        if self.review and self.review.first_reader:
            return Reading.ARBITRATION if self.review.second_reader else Reading.SECOND
        return Reading.AMENDMENT if self.review and self.review.verdict_id and not self.is_waiting else Reading.FIRST

    @property
    def reasons(self) -> list[Reason]:
        """The distinct triage reasons, most urgent first."""
        return list(dict.fromkeys(flag.reason for flag in self.case.triage_flags))


def find_entry(unit: UnitOfWork, case_id: int) -> QueueEntry | None:
    case = unit.session.get(Case, case_id)
    return QueueEntry(case, unit.session.scalar(select(Review).filter_by(case_id=case_id))) if case else None


def find_photograph(unit: UnitOfWork, photograph_id: int) -> Photograph | None:
    return unit.session.get(Photograph, photograph_id)


def list_waiting_entries(unit: UnitOfWork, queue_filter: QueueFilter, limit: int, offset: int = 0) -> list[QueueEntry]:
    """Return the cases that await review, most urgent first."""
    conditions = [build_waiting_condition(), *_build_filter_conditions(queue_filter)]
    return _list_entries(unit, conditions, limit, offset, by_urgency=True)


def count_waiting_entries(unit: UnitOfWork, queue_filter: QueueFilter) -> int:
    return _count_entries(unit, [build_waiting_condition(), *_build_filter_conditions(queue_filter)])


def list_all_entries(unit: UnitOfWork, queue_filter: QueueFilter, limit: int, offset: int = 0) -> list[QueueEntry]:
    """Return cases whether or not they await review, newest first."""
    return _list_entries(unit, _build_filter_conditions(queue_filter), limit, offset)


def count_all_entries(unit: UnitOfWork, queue_filter: QueueFilter) -> int:
    return _count_entries(unit, _build_filter_conditions(queue_filter))


def search_entries(unit: UnitOfWork, term: str, limit: int) -> list[QueueEntry]:
    return _list_entries(unit, [build_search_condition(term)], limit)


def list_prior_entries(unit: UnitOfWork, case: Case, limit: int) -> list[QueueEntry]:
    """Return the same person's other cases up to the date of `case`, newest first."""
    conditions = [Case.patient_id.in_(_list_same_person_ids(unit, case.patient)), Case.study_uid != case.study_uid]
    if case.study_date:
        conditions.append(Case.study_date <= case.study_date)
    return _list_entries(unit, conditions, limit)


def list_patient_study_uids(unit: UnitOfWork, patient: Patient) -> list[str]:
    is_same_person = Case.patient_id.in_(_list_same_person_ids(unit, patient))
    return list(unit.session.scalars(select(Case.study_uid).where(is_same_person)))


def list_next_case_ids(unit: UnitOfWork, reviewer_name: str, queue_filter: QueueFilter, limit: int = 1) -> list[int]:
    """Return the most urgent waiting cases that no other reviewer has claimed and this reviewer has not read."""
    is_unavailable = or_(
        and_(
            Review.claimed_by > "",
            Review.claimed_by != reviewer_name,
            Review.claimed_until > unit.now,
            Review.claimed_until <= unit.now + MAX_CLAIM_DURATION,
        ),
        and_(
            Review.first_reader > "", or_(Review.first_reader == reviewer_name, Review.second_reader == reviewer_name)
        ),
    )
    statement = select(Case.id).where(
        build_waiting_condition(), ~_build_review_condition(is_unavailable), *_build_filter_conditions(queue_filter)
    )
    return list(unit.session.scalars(statement.order_by(*ORDER_BY_URGENCY).limit(limit)))


def _list_same_person_ids(unit: UnitOfWork, patient: Patient) -> list[int]:
    records = unit.session.scalars(
        select(Patient).filter_by(identifier=patient.identifier).where(Patient.identifier != "")
    )
    return [record.id for record in records if is_same_person(record.identity, patient.identity)]


def _build_filter_conditions(queue_filter: QueueFilter) -> list[ColumnElement[bool]]:
    conditions = build_criteria_conditions(queue_filter.criteria)
    if queue_filter.skipped_case_ids:
        conditions.append(Case.id.not_in(queue_filter.skipped_case_ids))
    if queue_filter.reason:
        conditions.append(build_reason_condition(queue_filter.reason))
    if queue_filter.reading:
        conditions.append(_build_reading_condition(queue_filter.reading))
    return conditions


def _build_reading_condition(next_reading: Reading) -> ColumnElement[bool]:
    if next_reading == Reading.ARBITRATION:
        return _build_review_condition(Review.second_reader.is_not(None))
    if next_reading == Reading.SECOND:
        return _build_review_condition(and_(Review.first_reader > "", Review.second_reader.is_(None)))
    return ~_build_review_condition(Review.first_reader > "")


def _build_review_condition(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    """Match the cases whose Review row satisfies `condition`."""
    return Case.id.in_(select(Review.case_id).where(condition).correlate(None))


def _count_entries(unit: UnitOfWork, conditions: list[ColumnElement[bool]]) -> int:
    return unit.session.scalars(select(func.count(Case.id)).where(*conditions)).one()


def _list_entries(
    unit: UnitOfWork, conditions: list[ColumnElement[bool]], limit: int, offset: int = 0, *, by_urgency: bool = False
) -> list[QueueEntry]:
    order = ORDER_BY_URGENCY if by_urgency else ORDER_BY_NEWEST
    select_ids = select(Case.id).where(*conditions).order_by(*order).limit(limit).offset(offset)
    case_ids = unit.session.scalars(select_ids).all()
    statement = select(Case, Review).outerjoin(Review).where(Case.id.in_(case_ids)).order_by(*order)
    rows = unit.session.execute(statement.options(joinedload(Case.patient), selectinload(Review.verdict)))
    return [QueueEntry(case, review) for case, review in rows]
