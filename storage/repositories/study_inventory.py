"""The studies that each PACS has listed, against which a new listing is compared."""

from collections.abc import Sequence
from dataclasses import asdict, fields

from sqlalchemy import delete, insert, select, update

from storage.domain.batch_runs import InventoryEntry
from storage.models.batch import ListedStudy, SearchCursor
from storage.models.screening import Photograph
from storage.repositories.unit_of_work import UnitOfWork


def load_inventory(unit: UnitOfWork, pacs: str) -> dict[str, InventoryEntry]:
    """Return the entries by `uid_digest`."""
    columns = [getattr(ListedStudy, field.name) for field in fields(InventoryEntry)]
    rows = unit.session.execute(select(*columns).where(ListedStudy.pacs == pacs))
    return {row.uid_digest: InventoryEntry(*row) for row in rows}


def save_inventory_entries(unit: UnitOfWork, pacs: str, entries: Sequence[InventoryEntry]) -> None:
    """Insert or replace `entries`, which must not be empty."""
    digests = [entry.uid_digest for entry in entries]
    unit.session.execute(delete(ListedStudy).where(ListedStudy.pacs == pacs, ListedStudy.uid_digest.in_(digests)))
    unit.session.execute(insert(ListedStudy), [asdict(entry) | {"pacs": pacs} for entry in entries])


def has_baseline(unit: UnitOfWork, pacs: str) -> bool:
    return bool(unit.session.scalar(select(SearchCursor.has_baseline).filter_by(pacs=pacs)))


def mark_baseline_complete(unit: UnitOfWork, pacs: str) -> None:
    unit.session.execute(update(SearchCursor).filter_by(pacs=pacs).values(has_baseline=True))


def list_registered_study_uids(unit: UnitOfWork, pacs: str) -> set[str]:
    return set(unit.session.scalars(select(Photograph.study_uid).filter_by(pacs=pacs).distinct()))
