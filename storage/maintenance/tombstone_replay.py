"""Repeats, on a restored database, the erasures and withdrawals that followed its backup."""

from collections.abc import Collection

from sqlalchemy import select

from storage.domain.states import TombstoneKind
from storage.maintenance.erasure import erase_records
from storage.maintenance.tombstone_journal import JournalEntry, list_tombstones
from storage.models.screening import Case, FormerPatient, Patient, Photograph, Tombstone
from storage.repositories.tombstones import compute_digest
from storage.repositories.unit_of_work import DataStore
from storage.repositories.withdrawal import withdraw_photographs

REPLAY_REASON = "Repeated after a restore"


def replay_tombstones(store: DataStore, journal_entries: set[JournalEntry], actor: str) -> None:
    """Apply and store the entries that the database lacks."""
    new_entries = journal_entries - list_tombstones(store.database)
    if not new_entries:
        return
    _replay_erasures(store, {entry.digest for entry in new_entries if entry.kind == TombstoneKind.ERASED}, actor)
    withdrawn_digests = {entry.digest for entry in new_entries if entry.kind == TombstoneKind.WITHDRAWN}
    with store.begin_write() as unit:
        rows = unit.session.execute(select(Photograph.id, Photograph.sop_uid))
        photograph_ids = [row.id for row in rows if compute_digest(row.sop_uid) in withdrawn_digests]
        withdraw_photographs(unit, photograph_ids, actor, REPLAY_REASON)
        unit.session.add_all(Tombstone(**entry._asdict()) for entry in sorted(new_entries))


def _replay_erasures(store: DataStore, digests: Collection[str], actor: str) -> None:
    select_studies = select(Case.id, Patient.id, Case.study_uid, Patient.identifier)
    select_former_studies = select_studies.join_from(FormerPatient, Case, Case.id == FormerPatient.case_id).join(
        Patient, Patient.id == FormerPatient.patient_id
    )
    with store.begin_read() as unit:
        current_rows, former_rows = (
            [row for row in unit.session.execute(statement) if compute_digest(row[2], row[3]) in digests]
            for statement in (select_studies.join(Case.patient), select_former_studies)
        )
        photographs = unit.session.execute(select(Photograph.case_id, Photograph.sop_uid))
        case_ids = {row.case_id for row in photographs if compute_digest(row.sop_uid) in digests}
    case_ids |= {row[0] for row in current_rows}
    patient_ids = {row[1] for row in (*current_rows, *former_rows)}
    if case_ids or patient_ids:
        erase_records(store.database, case_ids, patient_ids, actor, REPLAY_REASON)
