"""The DICOMweb client: QIDO-RS, WADO-RS and STOW-RS."""

from datetime import date
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from urllib3.fields import RequestField
from urllib3.filepost import choose_boundary, encode_multipart_formdata

from daemon.errors import PacsRequestError, PacsTransientError, PacsUnsupportedError
from daemon.ingest.header import get_text
from daemon.pacs.client import (
    MAX_MATCHES_PER_QUERY,
    PacsClient,
    QueryLevel,
    TruncatedResponseError,
)
from daemon.pacs.dicomweb_responses import parse_match, read_failure_reason
from daemon.pacs.http_transport import PacsSession, get_http_status, translate_http_errors
from daemon.pacs.query_splitting import format_date_range
from daemon.pacs.size_limit import read_retrieved_file
from daemon.pacs.store_status import STATUSES_ALREADY_STORED, create_store_error
from daemon.pacs.transcoding import DicomPayload, get_presentation_context, list_transfer_syntaxes, transcode_payload
from storage.dicom.common import encode_dataset
from storage.domain.dicom_entities import InstanceReference

PAGE_SIZE = 200
RETRIEVE_HEADERS = {"Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*'}
MATCH_KEY_KEYWORDS = ("StudyInstanceUID", "PatientID", "SeriesInstanceUID", "SOPInstanceUID")
URL_PATH_KEYWORDS = {"STUDY": (), "SERIES": ("StudyInstanceUID",), "IMAGE": ("StudyInstanceUID", "SeriesInstanceUID")}
"""For each query level, the keys that are segments of the URL path instead of query parameters."""


class DicomWebClient(PacsClient):
    def check_connection(self, *, is_destination: bool) -> list[str]:
        self.find_matches("STUDY", StudyDate=format_date_range(date.max, date.max))
        pacs = self.pacs_settings
        if pacs.url.startswith("http:") and (pacs.token or pacs.password or pacs.oauth):
            return ["Its password or token is sent unencrypted. Use https."]
        return []

    def has_instance(self, instance: InstanceReference) -> bool:
        # A proxy whose PACS is down also returns 404 for the instances. It does so for a study query too, which raises.
        self.find_matches("STUDY", StudyInstanceUID=instance.study_uid)
        return super().has_instance(instance)

    def close(self) -> None:
        if "_session" in vars(self):
            self._session.close()

    @cached_property
    def _session(self) -> PacsSession:
        """Created on first use, because that reads the certificates and the password."""
        return PacsSession(self.pacs_settings)

    @cached_property
    def _web_client(self) -> DICOMwebClient:
        pacs = self.pacs_settings
        client = DICOMwebClient(pacs.url.rstrip("/"), self._session, permissive_uid=True, timeout=pacs.timeout_seconds)
        client.set_http_retry_params(retry=False)
        return client

    def _send_query(self, level: QueryLevel, keys: dict[str, str]) -> list[Dataset]:
        """Request pages until one is empty, since a server may silently return fewer than PAGE_SIZE matches."""
        matches: dict[tuple[str, ...], Dataset] = {}
        offset = 0
        while len(matches) < MAX_MATCHES_PER_QUERY and (page := self._request_page(level, keys, offset)):
            previous_match_count = len(matches)
            offset += len(page)
            matches |= {tuple(get_text(match, keyword) for keyword in MATCH_KEY_KEYWORDS): match for match in page}
            if len(matches) == previous_match_count:
                # The server ignores the offset, so matches beyond a full page are unreachable.
                if len(page) >= PAGE_SIZE:
                    raise TruncatedResponseError(self.pacs_settings, list(matches.values()))
                break
        return list(matches.values())

    def _request_page(self, level: QueryLevel, keys: dict[str, str], offset: int) -> list[Dataset]:
        query_keys = dict(keys)
        path_uids = [query_keys.pop(keyword) for keyword in URL_PATH_KEYWORDS[level]]
        with translate_http_errors(self.pacs_settings, "refused a search"):
            search_methods: dict[QueryLevel, Any] = {
                "STUDY": self._web_client.search_for_studies,
                "SERIES": self._web_client.search_for_series,
                "IMAGE": self._web_client.search_for_instances,
            }
            try:
                json_matches = search_methods[level](
                    *path_uids,
                    limit=PAGE_SIZE,
                    offset=offset,
                    fields=[keyword for keyword, value in query_keys.items() if not value],
                    search_filters={keyword: value for keyword, value in query_keys.items() if value},
                )
            except requests.HTTPError as error:
                if path_uids and get_http_status(error) == HTTPStatus.NOT_FOUND:
                    return []
                if get_http_status(error) == HTTPStatus.CONTENT_TOO_LARGE:
                    raise TruncatedResponseError(self.pacs_settings, []) from None
                raise
            return [parse_match(json_match, keys) for json_match in json_matches]

    def _send_retrieve_request(self, instance: InstanceReference) -> bytes:
        pacs = self.pacs_settings
        uids = (instance.study_uid, instance.series_uid, instance.uid)
        path = "/studies/{}/series/{}/instances/{}".format(*(quote(uid, safe="") for uid in uids))
        with (
            translate_http_errors(pacs, "listed a photograph but did not send it"),
            self._session.get(
                pacs.url.rstrip("/") + path, headers=RETRIEVE_HEADERS, stream=True, timeout=pacs.timeout_seconds
            ) as response,
        ):
            response.raise_for_status()
            return read_retrieved_file(response)

    def _send_store_request(self, payload: DicomPayload) -> None:
        """Try each transfer syntax in turn, since STOW-RS has no negotiation."""
        refusals = []
        for transfer_syntax in list_transfer_syntaxes(payload, prefer_deflate=self.pacs_settings.deflate):
            refusal = self._post_instance(transcode_payload(payload, transfer_syntax))
            if refusal is None:
                return
            if isinstance(refusal, PacsTransientError):
                raise refusal
            refusals.append(refusal)
        # The refusal of one transfer syntax must not hide the cause for which another was refused.
        raise min(refusals, key=lambda refusal: isinstance(refusal, PacsUnsupportedError))

    def _post_instance(self, payload: DicomPayload) -> PacsRequestError | None:
        """Send a STOW-RS request, and return the error if the PACS refused the instance.

        dicomweb-client is not used, because it discards the Failure Reason.
        """
        pacs = self.pacs_settings
        sop_class, _ = get_presentation_context(payload)
        part = RequestField("instance", payload.read_bytes() if isinstance(payload, Path) else encode_dataset(payload))
        part.headers["Content-Type"] = "application/dicom"
        boundary = choose_boundary()
        body, _ = encode_multipart_formdata([part], boundary)
        headers = {
            "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}',
            "Accept": "application/dicom+json",
        }
        url = f"{pacs.url.rstrip('/')}/studies"
        with translate_http_errors(pacs, f"refused an instance of {sop_class.name}"):
            response = self._session.post(url, body, headers=headers, timeout=pacs.timeout_seconds)
            if response.status_code == HTTPStatus.CONTENT_TOO_LARGE:
                return PacsRequestError(
                    f"{pacs} refused an instance of {sop_class.name} as too large (HTTP 413). "
                    "Ask its administrator to raise the request size limit."
                )
            status = read_failure_reason(response)
        return None if status in (0, *STATUSES_ALREADY_STORED) else create_store_error(pacs, sop_class, status)
