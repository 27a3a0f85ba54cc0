"""The date of the last complete search of each PACS."""

from datetime import date

from sqlalchemy import select

from storage.models.batch import SearchCursor
from storage.repositories.unit_of_work import UnitOfWork


def find_last_search_date(unit: UnitOfWork, pacs: str) -> date | None:
    return unit.session.scalar(select(SearchCursor.search_date).filter_by(pacs=pacs))


def set_last_search_date(unit: UnitOfWork, pacs: str, search_date: date) -> None:
    cursor = unit.session.scalar(select(SearchCursor).filter_by(pacs=pacs)) or SearchCursor(pacs=pacs)
    cursor.search_date = search_date
    unit.session.add(cursor)
