"""Follows what a PACS changes after retrieval: a study's patient, a photograph's laterality, and rejections."""

import logging
from collections.abc import Iterable, Sequence

from pydicom import Dataset

from daemon.delivery.foreign_rejections import find_rejected_uids
from daemon.errors import PatientConflictError, UnreadableError
from daemon.ingest.header import get_instance_reference, get_study
from daemon.ingest.multi_frame import extract_frame
from daemon.ingest.parsing import parse_dicom
from daemon.pacs import PacsClient
from storage.dicom.common import get_laterality
from storage.domain.dicom_entities import InstanceReference, Study
from storage.domain.work_items import SourcePhotograph
from storage.repositories.corrections import apply_laterality_correction, apply_patient_corrections
from storage.repositories.patients import (
    are_listings_consistent,
    get_source_photograph,
    is_listing_accounted_for,
    list_study_sources,
    record_listed_identifiers,
)
from storage.repositories.unit_of_work import DataStore
from storage.repositories.withdrawal import reinstate_photograph, reject_photograph

logger = logging.getLogger(__name__)


def verify_patient_identity(pacs_client: PacsClient, store: DataStore, photograph_id: int) -> None:
    """Reconcile the photograph's study with its source PACS. Call this before sending anything about its case.

    It may correct the case or withdraw results, so read what is to be sent afterwards. A study that the PACS does not
    list passes, since a camera may have pushed it to fundusd only.

    Raises:
        PatientConflictError: Nothing about the case must be sent.
    """
    with store.begin_read() as unit:
        study_uid = get_source_photograph(unit, photograph_id).instance.study_uid
        sources = list_study_sources(unit, pacs_client.pacs_settings.name, study_uid)
    listed_studies = pacs_client.find_studies_by_uid(study_uid)
    if not listed_studies:
        return
    instances = [
        instance
        for series_uid in dict.fromkeys(source.instance.series_uid for source in sources)
        for instance in pacs_client.find_series_instances(study_uid, series_uid)
    ]
    follow_rejection_notes(pacs_client, store, study_uid)
    are_headers_readable = reconcile_study(pacs_client, store, listed_studies, instances)
    with store.begin_read() as unit:
        is_listed = any(is_listing_accounted_for(unit, photograph_id, study.patient) for study in listed_studies)
    if not (is_listed and are_headers_readable):
        raise PatientConflictError(
            f"{pacs_client.pacs_settings} lists a study under a patient that does not match the headers of its "
            "photographs. Nothing is sent for that study until they agree."
        )


def reconcile_study(
    pacs_client: PacsClient,
    store: DataStore,
    listed_studies: Sequence[Study],
    instances: Iterable[InstanceReference],
    *,
    force: bool = False,
) -> bool:
    """Apply the corrections to one study's retrieved photographs, and reinstate those that were missing.

    A query response alone changes no patient or laterality: on a mismatch, the headers are retrieved again.

    Args:
        listed_studies: The study-level query responses, one for each patient under whom the study is stored.
        instances: The instance-level query responses.
        force: Retrieve the headers even without a mismatch. Not every PACS lists the laterality.

    Returns:
        False if a header was needed and is unreadable, so that no correction was applied.
    """
    pacs_name = pacs_client.pacs_settings.name
    instance_by_uid = {instance.uid: instance for instance in instances}
    with store.begin_read() as unit:
        sources = list_study_sources(unit, pacs_name, listed_studies[0].uid)
        is_consistent = are_listings_consistent(unit, pacs_name, listed_studies)
    sources = [source for source in sources if source.is_retrieved and source.instance.uid in instance_by_uid]
    for source in sources:
        if source.is_missing:
            logger.info("%s lists photograph %d again, so its result is reinstated.", pacs_name, source.id)
            with store.begin_write() as unit:
                reinstate_photograph(unit, source.id)
    has_same_eyes = all(instance_by_uid[source.instance.uid].laterality in (None, source.eye) for source in sources)
    if is_consistent and has_same_eyes and not force:
        return True
    try:
        headers = {source.id: _retrieve_header(pacs_client, source) for source in sources}
    except UnreadableError:
        return is_consistent
    header_studies = {photograph_id: get_study(header, pacs_name) for photograph_id, header in headers.items()}
    with store.begin_write() as unit:
        if apply_patient_corrections(unit, header_studies):
            logger.info("Applied a patient correction from %s to photographs %s.", pacs_name, list(headers))
        record_listed_identifiers(unit, pacs_name, listed_studies)
        for photograph_id, header in headers.items():
            if apply_laterality_correction(unit, photograph_id, get_laterality(header)):
                logger.info("%s corrected the laterality of photograph %d.", pacs_name, photograph_id)
    return True


def follow_rejection_notes(pacs_client: PacsClient, store: DataStore, study_uid: str) -> None:
    """Exclude the study's registered photographs that a rejection note in the PACS references."""
    with store.begin_read() as unit:
        sources = list_study_sources(unit, pacs_client.pacs_settings.name, study_uid)
    rejected_uids = find_rejected_uids(pacs_client, store, study_uid) if sources else set()
    for source in sources:
        if source.instance.uid in rejected_uids:
            logger.info("A rejection note rejects photograph %d.", source.id)
            with store.begin_write() as unit:
                reject_photograph(unit, source.id)


def _retrieve_header(pacs_client: PacsClient, source: SourcePhotograph) -> Dataset:
    header = parse_dicom(pacs_client.retrieve_instance(source.instance))
    received = get_instance_reference(header)
    if (received.study_uid, received.uid) != (source.instance.study_uid, source.instance.uid):
        raise UnreadableError(f"The header of photograph {source.id} lacks the UIDs that the PACS listed.")
    if source.frame_number > 1:
        header = extract_frame(header, source.frame_number)
    header.pop("PixelData", None)
    return header
