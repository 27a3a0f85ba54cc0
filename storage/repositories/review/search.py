"""Conditions that select cases by patient, accession number and time of change."""

from collections.abc import Collection
from datetime import datetime

from sqlalchemy import ColumnElement, and_, false, func, or_, select
from sqlalchemy.orm import InstrumentedAttribute

from storage.domain.search import CaseCriteria, normalize_search_text
from storage.models.screening import Case, Event, Patient
from storage.repositories.unit_of_work import UnitOfWork

MAX_SEARCH_WORDS = 6


def build_search_condition(term: str) -> ColumnElement[bool]:
    """Match cases whose accession number or Patient ID equals `term`, or whose patient's name has all its words.

    Letter case, spaces and hyphens are ignored in identifiers. Names are compared after `normalize_search_text`.
    """
    words = normalize_search_text(term).split()[:MAX_SEARCH_WORDS]
    has_all_words = and_(*map(Patient.search_name.contains, words)) if words else false()
    patient_ids = select(Patient.id).where(has_all_words | _build_identifier_condition(Patient.identifier, term))
    return _build_identifier_condition(Case.accession, term) | Case.patient_id.in_(patient_ids)


def build_criteria_conditions(criteria: CaseCriteria) -> list[ColumnElement[bool]]:
    conditions: list[ColumnElement[bool]] = []
    for column, value in ((Patient.identifier, criteria.patient_identifier), (Patient.issuer, criteria.issuer)):
        if value:
            conditions.append(Case.patient_id.in_(select(Patient.id).where(column == value)))
    if criteria.accession:
        conditions.append(Case.accession == criteria.accession)
    if criteria.changed_since:
        conditions.append(build_changed_condition(criteria.changed_since))
    return conditions


def build_changed_condition(since: datetime) -> ColumnElement[bool]:
    """Match the cases with an event at or after `since`."""
    return Case.id.in_(select(Event.case_id).where(Event.timestamp >= since))


def get_change_times(unit: UnitOfWork, case_ids: Collection[int]) -> dict[int | None, datetime]:
    """Return the time of each case's latest event, by case ID."""
    statement = select(Event.case_id, func.max(Event.timestamp)).where(Event.case_id.in_(case_ids))
    return dict(unit.session.execute(statement.group_by(Event.case_id)).all())


def _build_identifier_condition(column: InstrumentedAttribute[str], term: str) -> ColumnElement[bool]:
    compact_term = "".join(term.replace("-", "").split())
    compact_column = func.upper(func.replace(func.replace(column, " ", ""), "-", ""))
    # SQLite's upper() converts only ASCII letters, so the term is also converted by the database.
    variants = (compact_term.upper(), func.upper(compact_term))
    return or_(*(compact_column == variant for variant in variants)) if compact_term else column == term
