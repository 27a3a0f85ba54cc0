"""Tombstones: digests that record an erasure or a withdrawal, and identify no one."""

import hashlib
from collections.abc import Iterable
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from storage.domain.dicom_entities import Study
from storage.domain.states import TombstoneKind
from storage.models.screening import Photograph, Tombstone
from storage.repositories.unit_of_work import UnitOfWork


def compute_digest(*values: str) -> str:
    """Return the digest of a SOP Instance UID, or of a Study Instance UID followed by attributes of its patient."""
    return hashlib.sha256("\\".join(values).encode(errors="replace")).hexdigest()


def compute_study_digests(study: Study) -> list[str]:
    """Return the digests that recognise a study's patient: by ID, and after a change of ID by name and birth date."""
    patient = study.patient
    digests = [compute_digest(study.uid, patient.identifier)]
    if patient.name and patient.birth_date:
        digests.append(compute_digest(study.uid, patient.name.casefold(), patient.birth_date))
    return digests


def is_study_erased(unit: UnitOfWork, study: Study) -> bool:
    """Return True if the study is filed under an erased patient. If it moves to someone else, it must be screened."""
    statement = select(Tombstone.id).where(Tombstone.digest.in_(compute_study_digests(study)))
    return unit.session.scalar(statement.limit(1)) is not None


def add_tombstones(session: Session, kind: TombstoneKind, digests: Iterable[str], now: datetime) -> None:
    session.add_all(Tombstone(digest=digest, kind=kind, created_at=now) for digest in sorted(set(digests)))


def add_withdrawal_tombstones(unit: UnitOfWork, photograph_ids: Iterable[int]) -> None:
    sop_uids = unit.session.scalars(select(Photograph.sop_uid).where(Photograph.id.in_(photograph_ids)))
    add_tombstones(unit.session, TombstoneKind.WITHDRAWN, map(compute_digest, sop_uids), unit.now)


def select_tombstoned_uids(unit: UnitOfWork, kind: TombstoneKind, sop_uids: Iterable[str]) -> set[str]:
    """Return those of `sop_uids` that have a tombstone of `kind`."""
    uid_by_digest = {compute_digest(sop_uid): sop_uid for sop_uid in sop_uids}
    statement = select(Tombstone.digest).where(Tombstone.kind == kind, Tombstone.digest.in_(uid_by_digest))
    return {uid_by_digest[digest] for digest in unit.session.scalars(statement)}
