"""The PACS names that the database stores."""

from sqlalchemy import select, update
from sqlalchemy.orm import aliased

from storage.domain.events import EventType
from storage.models.batch import ListedStudy, SearchCursor
from storage.models.screening import Patient, Photograph
from storage.repositories.unit_of_work import UnitOfWork


def list_stored_pacs_names(unit: UnitOfWork) -> list[str]:
    return list(unit.session.scalars(select(Photograph.pacs).distinct()))


def rename_pacs(unit: UnitOfWork, old_name: str, new_name: str) -> None:
    """Replace `old_name` by `new_name`, except in rows that already have a counterpart under `new_name`."""
    photograph, patient, cursor = aliased(Photograph), aliased(Patient), aliased(SearchCursor)
    same_photographs = select(photograph.id).where(
        photograph.pacs == new_name, photograph.sop_uid == Photograph.sop_uid
    )
    same_patients = select(patient.id).where(
        patient.issuer == new_name,
        patient.identifier == Patient.identifier,
        patient.name == Patient.name,
        patient.birth_date == Patient.birth_date,
    )
    new_cursors = select(cursor.id).where(cursor.pacs == new_name)
    for statement in (
        update(ListedStudy).where(ListedStudy.pacs == old_name, ~new_cursors.exists()).values(pacs=new_name),
        update(Photograph).where(Photograph.pacs == old_name, ~same_photographs.exists()).values(pacs=new_name),
        update(Patient).where(Patient.issuer == old_name, ~same_patients.exists()).values(issuer=new_name),
        update(SearchCursor).where(SearchCursor.pacs == old_name, ~new_cursors.exists()).values(pacs=new_name),
    ):
        unit.session.execute(statement.execution_options(synchronize_session=False))
    unit.record_event(EventType.PACS_RENAMED, f'from "{old_name}" to "{new_name}"')
