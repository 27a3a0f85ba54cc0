"""Loads archived instances for sending, and creates the overlays that are derived from them."""

import io
import logging
import secrets
from collections.abc import Mapping

import pydicom
from pydicom import Dataset
from pydicom.uid import EncapsulatedPDFStorage

from daemon.context import SiteContext
from daemon.ingest.header import get_study
from daemon.pacs.transcoding import DicomPayload
from storage.archive import Archive
from storage.dicom.common import encode_dataset
from storage.dicom.headers import read_header
from storage.dicom.patient import apply_patient_identity
from storage.dicom.secondary_capture import create_secondary_capture
from storage.domain.artifacts import ArtifactName, ResultArtifact
from storage.domain.work_items import OutboundInstance
from storage.errors import FileIntegrityError
from storage.repositories.deliveries import add_result_artifact, can_regenerate_file, discard_damaged_file

SEGMENTATION_NAMES = (ArtifactName.SEGMENTATION, ArtifactName.UNCERTAINTY, ArtifactName.PROBABILITY)

logger = logging.getLogger(__name__)


def load_payload(archive: Archive, outbound: OutboundInstance) -> DicomPayload:
    """Return the archived file's path, or a corrected dataset if the file names a previous patient.

    Raises:
        FileIntegrityError: The file is missing or fails its checksum.
    """
    content = archive.read_file(outbound.archived_file)
    if not _has_outdated_patient(read_header(content), outbound):
        return archive.get_path(outbound.archived_file)
    return _correct_patient(pydicom.dcmread(io.BytesIO(content)), outbound)


def load_dataset(archive: Archive, outbound: OutboundInstance) -> Dataset:
    """Read the archived file, under the current patient of its case."""
    return _correct_patient(pydicom.dcmread(io.BytesIO(archive.read_file(outbound.archived_file))), outbound)


def load_header(archive: Archive, outbound: OutboundInstance) -> Dataset:
    """Read the archived file without its pixel data, under the current patient of its case."""
    content = archive.read_file(outbound.archived_file)
    return _correct_patient(read_header(content), outbound)


def concerns_study_report(archive: Archive, outbound: OutboundInstance) -> bool:
    """Return True for a study report, and for a rejection note that references only study reports."""
    if outbound.name != ArtifactName.REJECTION_NOTE:
        return outbound.name == ArtifactName.STUDY_REPORT
    elements = load_header(archive, outbound).iterall()
    sop_classes = {element.value for element in elements if element.keyword == "ReferencedSOPClassUID"}
    return sop_classes == {EncapsulatedPDFStorage}


def schedule_regeneration(context: SiteContext, outbound: OutboundInstance, error: FileIntegrityError) -> bool:
    """Discard a damaged file, so that the next analysis creates it again. Return False if no analysis can."""
    with context.store.begin_write() as unit:
        if not can_regenerate_file(unit, outbound):
            return False
        logger.warning("%s It will be created again under a new UID.", error)
        discard_damaged_file(unit, outbound, str(error))
    return True


def add_secondary_capture(
    context: SiteContext, result_files: Mapping[str, OutboundInstance]
) -> OutboundInstance | None:
    """Archive and enqueue a result's overlay as a Secondary Capture instance.

    Returns:
        None if the segmentation or the overlay is damaged and must be created again first.
    """
    segmentation = result_files[ArtifactName.SEGMENTATION]
    overlay = result_files[ArtifactName.OVERLAY]
    try:
        header = load_header(context.archive, segmentation)
    except FileIntegrityError as error:
        schedule_regeneration(context, segmentation, error)
        return None
    try:
        overlay_png = context.archive.read_file(overlay.archived_file)
    except FileIntegrityError as error:
        schedule_regeneration(context, overlay, error)
        return None
    capture = create_secondary_capture(header, overlay_png)
    artifact = archive_in_new_directory(
        context.archive, segmentation.photograph_id, ArtifactName.SECONDARY_CAPTURE, capture
    )
    with context.store.begin_write() as unit:
        return add_result_artifact(unit, segmentation, artifact)


def archive_in_new_directory(archive: Archive, photograph_id: int, name: str, dataset: Dataset) -> ResultArtifact:
    """Write `dataset` without overwriting an earlier file of the same `name`."""
    archived_file = archive.write_file(photograph_id, f"{secrets.token_hex(6)}/{name}", encode_dataset(dataset))
    return ResultArtifact(name, archived_file, dataset.SOPInstanceUID)


def _has_outdated_patient(dataset: Dataset, outbound: OutboundInstance) -> bool:
    return get_study(dataset, outbound.source_pacs).patient != outbound.patient


def _correct_patient(dataset: Dataset, outbound: OutboundInstance) -> Dataset:
    """Replace a previous patient in place. Sending it unchanged would create that patient in the PACS again."""
    if _has_outdated_patient(dataset, outbound):
        apply_patient_identity(dataset, outbound.patient, outbound.accession, outbound.source_pacs)
    return dataset
