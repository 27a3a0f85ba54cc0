"""The protocol-independent PACS client: queries, retrieval and storage, with retries and a circuit breaker."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from typing import Literal, Self

from pydicom import Dataset
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, stop_after_delay, wait_exponential

from daemon.errors import (
    PacsRequestError,
    PacsTransientError,
    PacsUnavailableError,
    PacsUnreachableError,
)
from daemon.ingest.header import get_text
from daemon.ingest.validation import PHOTOGRAPH_MODALITIES
from daemon.pacs.query_splitting import QueryKeys, QueryResponse, QuerySplitter
from daemon.pacs.study_matches import StudyMatch, parse_study_match
from daemon.pacs.transcoding import DicomPayload
from daemon.settings.pacs import PacsSettings
from storage.dicom.common import get_laterality
from storage.domain.dicom_entities import InstanceReference, Study, StudyQuery

type QueryLevel = Literal["STUDY", "SERIES", "IMAGE"]

STUDY_RETURN_KEYS = dict.fromkeys(
    (
        "StudyInstanceUID",
        "StudyDate",
        "StudyTime",
        "PatientID",
        "IssuerOfPatientID",
        "PatientName",
        "PatientBirthDate",
        "AccessionNumber",
        "StudyDescription",
        "ModalitiesInStudy",
        "NumberOfStudyRelatedInstances",
    ),
    "",
)

MAX_MATCHES_PER_QUERY = 20_000
"""A larger response is cancelled and its query is split, which bounds the memory in use."""

# Circuit breaker. A PACS that aborts on one instance may still serve the next, so the breaker opens only after six
# consecutive transient failures, or two timeouts.
MAX_FAILURE_SCORE = 6
TIMEOUT_FAILURE_SCORE = 3


class TruncatedResponseError(PacsRequestError):
    """The PACS returned only some of a query's matches. `matches` holds those."""

    def __init__(self, pacs_settings: PacsSettings, matches: list[Dataset]) -> None:
        super().__init__(
            f"{pacs_settings} truncated its response to a query. Ask its administrator to raise the match limit."
        )
        self.matches = matches


class PacsClient(ABC):
    """A client of one PACS. Not thread-safe. Requests raise PacsUnavailableError or PacsRequestError."""

    def __init__(self, pacs_settings: PacsSettings) -> None:
        self.pacs_settings = pacs_settings
        self._failure_score = 0
        self._match_limit = pacs_settings.max_matches
        self._largest_match_count = 0
        self._retry_policy = Retrying(
            retry=retry_if_exception_type((PacsUnreachableError, PacsTransientError)),
            stop=stop_after_attempt(pacs_settings.retries + 1) | stop_after_delay(pacs_settings.timeout_seconds),
            wait=wait_exponential(0.5),
            reraise=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def find_studies(self, query: StudyQuery) -> Iterator[Study]:
        """Yield the matching studies that may contain photographs.

        Raises:
            TruncatedResponseError: The result may be incomplete. The studies that were returned are yielded first.
        """
        keys = {"AccessionNumber": query.accession} if query.accession else {}
        for match in self._iterate_study_matches(keys, query.since, query.until):
            # A PACS may ignore any matching key.
            if match.may_contain_photographs and query.includes(match.study):
                yield match.study

    def find_all_studies(self) -> Iterator[StudyMatch]:
        """Yield every study that may contain photographs, whatever its date. A study may be yielded more than once.

        Raises:
            TruncatedResponseError: The result may be incomplete. The studies that were returned are yielded first.
        """
        has_match = False
        truncation_error = None
        # The last query is for a PACS that does not index Modalities in Study, and so matches no value of it.
        for modality in (*sorted(PHOTOGRAPH_MODALITIES), ""):
            if has_match and not modality:
                break
            is_key_ignored = False
            try:
                for match in self._iterate_study_matches({"ModalitiesInStudy": modality}, None, None):
                    has_match = True
                    is_key_ignored |= bool(match.modalities) and modality not in match.modalities
                    if match.may_contain_photographs:
                        yield match
            except TruncatedResponseError as error:
                truncation_error = error
            if is_key_ignored:
                break
        if truncation_error:
            raise truncation_error

    def find_patient_studies(self, patient_id: str) -> list[Study]:
        """Return the studies with exactly this PatientID. The caller must compare issuer, name and birth date."""
        matches = self.find_matches("STUDY", PatientID=patient_id) if patient_id else []
        return [study for study in self._select_photograph_studies(matches) if study.patient.identifier == patient_id]

    def find_studies_by_uid(self, study_uid: str) -> list[Study]:
        """Return one study for each patient under whom the PACS stores `study_uid`."""
        matches = self.find_matches("STUDY", StudyInstanceUID=study_uid)
        return [study for study in self._select_photograph_studies(matches) if study.uid == study_uid]

    def find_instances(self, study: Study) -> list[InstanceReference]:
        """Return the instances of every series of `study` that may contain photographs."""
        instances = [
            instance
            for series_uid in self._find_photograph_series_uids(study)
            for instance in self.find_series_instances(study.uid, series_uid)
        ]
        if not all(instance.uid and instance.series_uid for instance in instances):
            raise PacsRequestError(
                f"{self.pacs_settings} listed an instance without SOPInstanceUID or SeriesInstanceUID. "
                "Report this to its administrator."
            )
        return instances

    def has_instance(self, instance: InstanceReference) -> bool:
        """Return whether `instance` is still listed by the query that discovered it, which the PACS supports."""
        series_instances = self.find_series_instances(instance.study_uid, instance.series_uid)
        return any(listed_instance.uid == instance.uid for listed_instance in series_instances)

    def find_matches(self, level: QueryLevel, **keys: str) -> list[Dataset]:
        """Send one query. A key with an empty value is a return key.

        Raises:
            TruncatedResponseError: The PACS reported a truncation, or the response has the size of a known limit.
        """
        query_keys = STUDY_RETURN_KEYS | keys if level == "STUDY" else keys
        matches = self._call_with_retry(lambda: self._send_query(level, query_keys))
        if len(matches) == self._match_limit or len(matches) >= MAX_MATCHES_PER_QUERY:
            raise TruncatedResponseError(self.pacs_settings, matches)
        return matches

    def retrieve_instance(self, instance: InstanceReference) -> bytes:
        """Return `instance` as a DICOM file, in the transfer syntax in which the PACS stores it."""
        return self._call_with_retry(lambda: self._send_retrieve_request(instance))

    def store_instance(self, payload: DicomPayload) -> None:
        """Store `payload` by C-STORE or STOW-RS, in the first transfer syntax that the PACS accepts."""
        self._call_with_retry(lambda: self._send_store_request(payload))

    def find_stored_instance_uids(self, instances: Sequence[InstanceReference]) -> set[str]:
        """Return the SOP Instance UIDs of those `instances` that the PACS has stored."""
        return {
            get_text(match, "SOPInstanceUID")
            for instance in instances
            for match in self.find_matches(
                "IMAGE",
                StudyInstanceUID=instance.study_uid,
                SeriesInstanceUID=instance.series_uid,
                SOPInstanceUID=instance.uid,
            )
        }

    @abstractmethod
    def check_connection(self, *, is_destination: bool) -> list[str]:
        """Test each configured service without changing the PACS, and return warnings.

        Args:
            is_destination: Whether results are sent to this PACS.
        """

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _send_query(self, level: QueryLevel, keys: dict[str, str]) -> list[Dataset]: ...

    @abstractmethod
    def _send_retrieve_request(self, instance: InstanceReference) -> bytes: ...

    @abstractmethod
    def _send_store_request(self, payload: DicomPayload) -> None: ...

    def _iterate_study_matches(
        self, keys: QueryKeys, first_date: date | None, last_date: date | None
    ) -> Iterator[StudyMatch]:
        """Run a study query with splitting. The matches that were received are yielded before an error is raised."""
        splitter = QuerySplitter(self._send_study_query, keys)
        try:
            is_complete = splitter.collect_matches(first_date, last_date)
        except PacsRequestError:
            yield from splitter.matches
            raise
        self._match_limit = self._match_limit or splitter.inferred_limit
        yield from splitter.matches
        if not is_complete:
            raise TruncatedResponseError(self.pacs_settings, [])

    def _send_study_query(self, keys: QueryKeys) -> QueryResponse:
        is_truncated = False
        try:
            datasets = self.find_matches("STUDY", **keys)
        except TruncatedResponseError as error:
            datasets = error.matches
            is_truncated = True
        matches = [parse_study_match(dataset, self.pacs_settings.name) for dataset in datasets]
        return QueryResponse(matches, is_truncated, self._record_match_count(len(matches)))

    def _record_match_count(self, match_count: int) -> bool:
        """Return whether `match_count` may be an unreported limit, because no response was larger."""
        self._largest_match_count = max(self._largest_match_count, match_count)
        return match_count == self._largest_match_count > 1

    def _find_photograph_series_uids(self, study: Study) -> list[str]:
        keys = {"StudyInstanceUID": study.uid, "SeriesInstanceUID": ""}
        try:
            matches = self.find_matches("SERIES", **keys, Modality="")
            may_be_truncated = self._record_match_count(len(matches))
        except TruncatedResponseError as error:
            matches = error.matches
            may_be_truncated = True
        if may_be_truncated:
            # Each result is a series of its own, so results soon outnumber photographs.
            matches += [
                match
                for modality in sorted(PHOTOGRAPH_MODALITIES)
                for match in self.find_matches("SERIES", **keys, Modality=modality)
            ]
        series_uids = (
            get_text(match, "SeriesInstanceUID")
            for match in matches
            if (get_text(match, "Modality") or "OT") in PHOTOGRAPH_MODALITIES
        )
        return list(dict.fromkeys(series_uids))

    def find_series_instances(self, study_uid: str, series_uid: str) -> list[InstanceReference]:
        return_keys = dict.fromkeys(("SOPInstanceUID", "SOPClassUID", "ImageLaterality"), "")
        matches = self.find_matches("IMAGE", StudyInstanceUID=study_uid, SeriesInstanceUID=series_uid, **return_keys)
        return [
            InstanceReference(
                study_uid,
                series_uid,
                get_text(match, "SOPInstanceUID"),
                get_text(match, "SOPClassUID"),
                laterality=get_laterality(match),
            )
            for match in matches
        ]

    def find_instances_by_modality(self, study_uid: str, modalities: Iterable[str]) -> list[InstanceReference]:
        """Return the study's instances that have one of `modalities`."""
        series_uids = [
            get_text(match, "SeriesInstanceUID")
            for modality in modalities
            for match in self.find_matches(
                "SERIES", StudyInstanceUID=study_uid, SeriesInstanceUID="", Modality=modality
            )
            if get_text(match, "Modality") == modality
        ]
        return [
            instance for series_uid in series_uids for instance in self.find_series_instances(study_uid, series_uid)
        ]

    def _select_photograph_studies(self, matches: Iterable[Dataset]) -> list[Study]:
        study_matches = (parse_study_match(match, self.pacs_settings.name) for match in matches)
        return list(dict.fromkeys(match.study for match in study_matches if match.may_contain_photographs))

    def _call_with_retry[T](self, request: Callable[[], T]) -> T:
        """Call `request`, retrying connection and transient errors with exponential backoff.

        Raises:
            PacsTransientError: The retries are exhausted. Later requests may succeed.
            PacsUnavailableError: No connection was made, or the failure score reached MAX_FAILURE_SCORE.
        """
        start_time = time.monotonic()
        try:
            response = self._retry_policy(request)
        except PacsTransientError as error:
            timed_out = time.monotonic() - start_time >= self.pacs_settings.timeout_seconds
            self._failure_score += TIMEOUT_FAILURE_SCORE if timed_out else 1
            if self._failure_score < MAX_FAILURE_SCORE:
                raise
            # The message is unchanged so that the run reports the repeated error once.
            raise PacsUnavailableError(str(error)) from error
        self._failure_score = 0
        return response
