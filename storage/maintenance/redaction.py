"""Removes an erased patient from the archived files of studies that have since moved to someone else."""

import io
import secrets
from collections.abc import Collection
from pathlib import PurePosixPath

import pydicom
from pydicom.errors import InvalidDicomError
from sqlalchemy import select

from storage.archive import Archive
from storage.database.engine import Database
from storage.dicom.patient import apply_patient_identity
from storage.errors import FileIntegrityError
from storage.models.screening import File, Photograph

PATIENT_GROUP = 0x0010


def redact_cases(database: Database, case_ids: Collection[int]) -> None:
    """Rewrite each DICOM file of the cases that names a patient other than the current one.

    New files are committed before the old ones are deleted, so an interrupted call can be repeated.
    """
    archive = Archive(database.archive_directory)
    with database.begin_transaction() as session:
        photographs = session.scalars(select(Photograph).where(Photograph.case_id.in_(case_ids))).all()
        files = [file for photograph in photographs for file in photograph.files]
        for file in files:
            if file.name.endswith(".dcm"):
                _redact_file(archive, file)
        referenced_paths = {archive.get_path(file.archived_file) for file in files}
        directories = [archive.get_photograph_directory(photograph.id) for photograph in photographs]
    for path in [path for directory in directories for path in directory.rglob("*")]:
        if path.is_file() and path not in referenced_paths:
            path.unlink()


def _redact_file(archive: Archive, file: File) -> None:
    case = file.photograph.case
    try:
        dataset = pydicom.dcmread(io.BytesIO(archive.read_file(file.archived_file)))
        identity = (str(dataset.get("PatientID", "")).strip(), str(dataset.get("PatientName", "")).rstrip("^= "))
    except FileIntegrityError, InvalidDicomError:
        archive.get_path(file.archived_file).unlink(missing_ok=True)  # Unusable, but it may still name the patient.
        return
    if identity == (case.patient.identifier, case.patient.name):
        return
    for element in dataset.group_dataset(PATIENT_GROUP):
        del dataset[element.tag]
    dataset.remove_private_tags()
    dataset.pop("OriginalAttributesSequence", None)
    dataset.pop("EncapsulatedDocument", None)  # The page of a withdrawn PDF names the patient.
    dataset.decode()
    dataset.SpecificCharacterSet = "ISO_IR 192"
    apply_patient_identity(dataset, case.patient.identity, case.accession, file.photograph.pacs)
    buffer = io.BytesIO()
    dataset.save_as(buffer)
    name = f"{secrets.token_hex(6)}/{PurePosixPath(file.path).name}"
    archived_file = archive.write_file(file.photograph_id, name, buffer.getvalue())
    file.path, file.sha256, file.size = archived_file.path, archived_file.sha256, archived_file.size
