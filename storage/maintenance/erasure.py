"""Erases a patient: their records, all rows that reference those directly or indirectly, and their files."""

import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, Table, func, or_, select
from sqlalchemy.orm import Session, aliased

from storage.archive import Archive
from storage.clock import get_utc_now
from storage.database.engine import OLD_DATABASES_DIRECTORY_NAME, Database
from storage.database.snapshot import open_snapshot, reflect_tables
from storage.domain.events import EventType
from storage.domain.review import AuditAction
from storage.domain.states import TombstoneKind
from storage.errors import StorageError
from storage.maintenance.lock import acquire_maintenance_lock
from storage.maintenance.redaction import redact_cases
from storage.models.auth import AuditLogEntry
from storage.models.screening import Case, File, FormerPatient, Patient, Photograph
from storage.repositories.tombstones import add_tombstones, compute_digest, compute_study_digests
from storage.repositories.unit_of_work import insert_event

NO_SUCH_PATIENT_MESSAGE = "The database has no such patient. Nothing was erased."


@dataclass(frozen=True)
class PatientRecordSummary:
    """One row of `patients`. A person has several if headers spell their identity differently."""

    patient_id: int
    issuer: str
    identifier: str
    name: str
    birth_date: str
    case_ids: tuple[int, ...]
    """The cases to erase."""


def find_patient_records(
    database: Database, identifier: str, issuer: str | None, birth_date: str | None
) -> list[PatientRecordSummary]:
    """Return the records of the one person who has or had the Patient ID `identifier`. None matches any value.

    Raises:
        StorageError: No record matches, or the matching records may belong to different people.
    """
    with database.open_read_session() as session:
        patients = session.scalars(select(Patient).filter_by(identifier=identifier)).all()
        records = _summarize_records(session, patients)
        matches = [
            record for record in records if issuer in (None, record.issuer) and birth_date in (None, record.birth_date)
        ]
        if not matches:
            raise StorageError(NO_SUCH_PATIENT_MESSAGE)
        matches_with_cases = [record for record in matches if record.case_ids]
        if len(issuers := sorted({record.issuer for record in matches_with_cases})) > 1:
            raise StorageError(f"That Patient ID has several issuers: {', '.join(issuers)}. Select one with --issuer.")
        if len({record.birth_date for record in matches_with_cases}) > 1:
            raise StorageError("That Patient ID has several birth dates. Select one with --birth-date.")
        linked_records = _find_linked_records(session, [record.patient_id for record in matches])
    # A query response without the issuer or birth date leaves a record that has no case but still names the patient.
    return list(dict.fromkeys([*linked_records, *(record for record in records if not record.case_ids)]))


def find_case_records(database: Database, case_id: int) -> list[PatientRecordSummary]:
    """Return the records of a case's patient. Of a record that may combine several people, only that case is erased."""
    with database.open_read_session() as session:
        if (case := session.get(Case, case_id)) is None:
            raise StorageError(NO_SUCH_PATIENT_MESSAGE)
        patient = case.patient
        if patient.name and patient.birth_date:
            return _find_linked_records(session, [patient.id])
        return [_summarize_record(patient, [case_id])]


def erase_patient(database: Database, records: Collection[PatientRecordSummary], actor: str, reason: str) -> int:
    """Erase the cases of `records` and each record that is then left without a case. Return the number of files."""
    case_ids = [case_id for record in records for case_id in record.case_ids]
    return erase_records(database, case_ids, [record.patient_id for record in records], actor, reason)


def erase_records(
    database: Database, case_ids: Collection[int], patient_ids: Collection[int], actor: str, reason: str
) -> int:
    """Erase `case_ids`, and those of `patient_ids` that have no other case. Return the number of files.

    Files are deleted before the commit, so an interrupted erasure can be repeated.
    """
    archive = Archive(database.archive_directory)
    with acquire_maintenance_lock(database.archive_directory):
        with database.open_read_session() as session:
            case_ids, patient_ids = _complete_selection(session, case_ids, patient_ids)
            moved_cases = select(FormerPatient.case_id).where(FormerPatient.patient_id.in_(patient_ids))
            moved_case_ids = set(session.scalars(moved_cases)) - case_ids
        redact_cases(database, moved_case_ids)
        for path in (database.archive_directory / OLD_DATABASES_DIRECTORY_NAME).glob("*.sqlite"):
            with open_snapshot(path) as connection:
                connection.exec_driver_sql("PRAGMA secure_delete=ON")
                _delete_rows(connection, case_ids, patient_ids)
        with database.begin_transaction() as session:
            photograph_ids = select(Photograph.id).where(Photograph.case_id.in_(case_ids))
            file_count = session.scalars(select(func.count()).where(File.photograph_id.in_(photograph_ids))).one()
            directories = list(map(archive.get_photograph_directory, session.scalars(photograph_ids)))
            now = get_utc_now()
            add_tombstones(session, TombstoneKind.ERASED, _compute_digests(session, case_ids, patient_ids), now)
            row_count = _delete_rows(session.connection(), case_ids, patient_ids)
            insert_event(
                session, now, EventType.PATIENT_ERASED, actor, f"{reason} ({row_count} rows, {file_count} files)"
            )
            audit_actor = f"console:{actor.lower()}"
            session.add(AuditLogEntry(timestamp=now, actor=audit_actor, address="", action=AuditAction.PATIENT_ERASED))
            # Whole directories are deleted, because a crash can leave files that the database does not reference.
            for directory in filter(Path.exists, directories):
                shutil.rmtree(directory)
    if database.dialect_name == "sqlite":
        # The write-ahead log still contains the deleted rows.
        with closing(database.engine.raw_connection()) as driver_connection:
            driver_connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return file_count


def _find_linked_records(session: Session, patient_ids: Iterable[int]) -> list[PatientRecordSummary]:
    """Return the records `patient_ids`, and those that corrections link to them and that are the same person.

    A correction that keeps the name and birth date changes one person's ID. Any other moves a misfiled study.
    """
    former, current = aliased(Patient), aliased(Patient)
    select_links = (
        select(former.id, current.id)
        .join_from(FormerPatient, former, former.id == FormerPatient.patient_id)
        .join(Case, Case.id == FormerPatient.case_id)
        .join(current, current.id == Case.patient_id)
        .where(former.name == current.name, former.birth_date == current.birth_date)
        .where(former.name != "", former.birth_date != "")
    )
    linked_ids: set[int] = set()
    new_ids = set(patient_ids)
    while new_ids:
        linked_ids |= new_ids
        links = session.execute(select_links.where(former.id.in_(new_ids) | current.id.in_(new_ids)))
        new_ids = {patient_id for link in links for patient_id in link} - linked_ids
    patients = session.scalars(select(Patient).where(Patient.id.in_(linked_ids)).order_by(Patient.id)).all()
    return _summarize_records(session, patients)


def _summarize_records(session: Session, patients: Sequence[Patient]) -> list[PatientRecordSummary]:
    return [
        _summarize_record(patient, session.scalars(select(Case.id).filter_by(patient_id=patient.id).order_by(Case.id)))
        for patient in patients
    ]


def _summarize_record(patient: Patient, case_ids: Iterable[int]) -> PatientRecordSummary:
    return PatientRecordSummary(
        patient.id, patient.issuer, patient.identifier, patient.name, patient.birth_date, tuple(case_ids)
    )


def _complete_selection(
    session: Session, selected_case_ids: Collection[int], selected_patient_ids: Collection[int]
) -> tuple[set[int], set[int]]:
    """Return the IDs of all cases and patient records to delete.

    Added are the studies' cases that have only a query response, and the records that only these cases have named.
    """
    study_uids = select(Case.study_uid).where(Case.id.in_(selected_case_ids)).correlate(None)
    empty_cases = select(Case.id).where(Case.study_uid.in_(study_uids), ~Case.photographs.any())
    case_ids = {*selected_case_ids, *session.scalars(empty_cases)}
    linked_ids = {
        *session.scalars(select(Case.patient_id).where(Case.id.in_(case_ids))),
        *session.scalars(select(FormerPatient.patient_id).where(FormerPatient.case_id.in_(case_ids))),
    }
    other_links = select(FormerPatient.patient_id).where(
        FormerPatient.patient_id.in_(linked_ids), FormerPatient.case_id.not_in(case_ids)
    )
    patient_ids = {*selected_patient_ids, *linked_ids.difference(session.scalars(other_links))}
    other_cases = select(Case.patient_id).where(Case.patient_id.in_(patient_ids), Case.id.not_in(case_ids))
    return case_ids, patient_ids.difference(session.scalars(other_cases))


def _compute_digests(session: Session, case_ids: Collection[int], patient_ids: Collection[int]) -> list[str]:
    """Return the digests of the cases' instances, and of each study under each Patient ID that is erased."""
    is_erased = Photograph.case_id.in_(case_ids)
    # Another patient's photograph may have the same UID.
    shared_uids = select(Photograph.sop_uid).where(~is_erased).correlate(None)
    sop_uids = [
        *session.scalars(select(Photograph.sop_uid).where(is_erased, Photograph.sop_uid.not_in(shared_uids))),
        *session.scalars(select(File.sop_uid).join(Photograph).where(is_erased)),
    ]
    current = aliased(Patient)
    former_studies = session.execute(
        select(Case.study_uid, Patient.identifier)
        .join_from(FormerPatient, Case, Case.id == FormerPatient.case_id)
        .join(Patient, Patient.id == FormerPatient.patient_id)
        .join(current, current.id == Case.patient_id)
        # A record that differs only in its name or birth date must not mark a remaining case as erased.
        .where(Patient.id.in_(patient_ids), current.identifier != Patient.identifier)
    )
    cases = session.scalars(select(Case).where(Case.id.in_(case_ids))).all()
    return [
        *(compute_digest(uid) for uid in sop_uids if uid),
        *(compute_digest(*study) for study in former_studies),
        *(digest for case in cases for digest in compute_study_digests(case.study)),
    ]


def _delete_rows(connection: Connection, case_ids: Collection[int], patient_ids: Collection[int]) -> int:
    """Delete the cases, the patient records and all rows that reference them, and return the row count."""
    ids_by_table_name = {Case.__tablename__: case_ids, Patient.__tablename__: patient_ids}
    conditions: dict[Table, ColumnElement[bool]] = {}
    for table in reflect_tables(connection).values():
        references = [
            key.parent.in_(select(key.column).where(conditions[key.column.table]))
            for key in table.foreign_keys
            if key.column.table in conditions and key.column.table is not table
        ]
        if table.name in ids_by_table_name:
            references.append(table.c.id.in_(ids_by_table_name[table.name]))
        if references:
            conditions[table] = or_(*references)
    return sum(
        connection.execute(table.delete().where(condition)).rowcount
        for table, condition in reversed(conditions.items())
    )
