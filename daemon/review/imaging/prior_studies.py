"""Loads a patient's prior studies that exist only in a PACS. They are cached in memory and never stored."""

import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import islice

from cachetools import LRUCache

from daemon.context import SiteContext
from daemon.errors import FundusdError, NotAFundusError, PacsRequestError, UnreadableError
from daemon.imaging.jpeg import RenderedImage, render_photograph
from daemon.ingest.header import get_study
from daemon.ingest.parsing import parse_dicom
from daemon.ingest.validation import validate_header, validate_sop_class
from daemon.pacs import PacsClient, create_pacs_client
from storage.dicom.common import get_laterality
from storage.domain.dicom_entities import Eye, PatientIdentity, Study
from storage.domain.person_matching import is_same_person
from storage.domain.review import InvalidRequestError
from storage.repositories.patients import is_same_patient
from storage.repositories.review.queue import find_entry, list_patient_study_uids

MAX_PRIOR_STUDIES = 3
MAX_IMAGES_PER_STUDY = 6
MAX_CACHED_QUERIES = 12
OTHER_PATIENT_WARNING = (
    "The PACS has pictures under this ID with another name, birth date or issuer. They are not shown."
)
RETRIEVAL_WARNING = "Some earlier photographs could not be fetched or read."


@dataclass(frozen=True)
class PriorImage:
    key: str
    """A digest that replaces the SOP Instance UID in URLs."""
    study_date: date | None
    eye: Eye | None
    image: RenderedImage


@dataclass
class PriorStudies:
    images: list[PriorImage] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)
    is_complete: bool = True
    """False if a PACS could not be queried."""


@dataclass(frozen=True)
class PriorStudyQuery:
    patient: PatientIdentity
    max_study_date: date
    excluded_study_uids: frozenset[str]
    """The patient's studies that are already cases."""


class PriorStudyLoader:
    """Queries every configured PACS on background threads. Thread-safe."""

    def __init__(self, site: SiteContext) -> None:
        self._site = site
        self._executor = ThreadPoolExecutor(2, "prior-studies")
        self._futures: LRUCache[PriorStudyQuery, Future[PriorStudies]] = LRUCache(MAX_CACHED_QUERIES)
        self._lock = threading.Lock()

    def load_async(self, case_id: int) -> Future[PriorStudies]:
        query = self._build_query(case_id)
        with self._lock:
            if query not in self._futures:
                self._futures[query] = self._executor.submit(self._run_query, query)
            return self._futures[query]

    def invalidate_case(self, case_id: int) -> None:
        query = self._build_query(case_id)
        with self._lock:
            self._futures.pop(query, None)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _build_query(self, case_id: int) -> PriorStudyQuery:
        with self._site.store.begin_read() as unit:
            if (entry := find_entry(unit, case_id)) is None:
                raise InvalidRequestError(f"Case {case_id} does not exist.")
            study_uids = frozenset(list_patient_study_uids(unit, entry.case.patient))
            return PriorStudyQuery(entry.case.patient.identity, entry.case.study_date or date.max, study_uids)

    def _run_query(self, query: PriorStudyQuery) -> PriorStudies:
        result = PriorStudies()
        if not query.patient.identifier:
            return result
        for pacs_settings in self._site.settings.pacs:
            try:
                with create_pacs_client(pacs_settings, self._site.settings) as client:
                    _add_prior_studies(client, query, result)
            except FundusdError as error:
                result.is_complete = False
                result.warnings.add(f"Earlier visits may be missing. {error}")
        return result


def _add_prior_studies(client: PacsClient, query: PriorStudyQuery, result: PriorStudies) -> None:
    studies = [
        study
        for study in client.find_patient_studies(query.patient.identifier)
        if study.uid not in query.excluded_study_uids and (study.date or date.min) <= query.max_study_date
    ]
    study_count = 0
    for study in sorted(studies, key=lambda study: study.date or date.min, reverse=True):
        listed_name_only = replace(query.patient, name=study.patient.name)
        stored_patient = listed_name_only if is_same_person(listed_name_only, query.patient) else query.patient
        if not is_same_patient(study.patient, stored_patient, client.pacs_settings.name):
            result.warnings.add(OTHER_PATIENT_WARNING)
        elif study_count < MAX_PRIOR_STUDIES:
            images = list(islice(_retrieve_images(client, study, query.patient, result.warnings), MAX_IMAGES_PER_STUDY))
            result.images += images
            study_count += bool(images)


def _retrieve_images(
    client: PacsClient, study: Study, patient: PatientIdentity, warnings: set[str]
) -> Iterator[PriorImage]:
    """Yield the study's fundus photographs whose own header names `patient`. Problems are added to `warnings`."""
    for instance in client.find_instances(study):
        try:
            validate_sop_class(instance.sop_class)
            dataset = parse_dicom(client.retrieve_instance(instance))
            validate_header(dataset)
            if is_same_person(get_study(dataset, client.pacs_settings.name).patient, patient):
                key = hashlib.sha256(instance.uid.encode()).hexdigest()[:16]
                yield PriorImage(key, study.date, get_laterality(dataset), render_photograph(dataset))
            else:
                warnings.add(OTHER_PATIENT_WARNING)
        except NotAFundusError:
            continue
        except UnreadableError, PacsRequestError:
            warnings.add(RETRIEVAL_WARNING)
