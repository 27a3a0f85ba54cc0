"""Stores DiagnosticReports on a FHIR R4 server by conditional update, so that a repeated request adds no duplicate."""

import re
from datetime import tzinfo
from http import HTTPStatus
from typing import Any

import httpx

from daemon.network.oauth import OAuthTokenSource, TokenRequestError
from daemon.network.tls import create_client_context, describe_tls_error
from daemon.record_system.errors import MessageRefusedError, ReceiverUnavailableError, UnansweredMessageError
from daemon.record_system.fhir_resource import REPORT_IDENTIFIER_SYSTEM, build_diagnostic_report, build_subject
from daemon.reporting.wording import parse_birth_date
from daemon.settings.reporting import FhirSettings
from storage.domain.dicom_entities import PatientIdentity
from storage.domain.study_report import OutboundMessage

FHIR_JSON = "application/fhir+json"
UNAVAILABLE_HTTP_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class FhirClient:
    def __init__(self, settings: FhirSettings, timezone: tzinfo) -> None:
        self._settings = settings
        self._timezone = timezone
        self._token_source = settings.oauth and OAuthTokenSource(settings.oauth, settings.ca, settings.timeout_seconds)

    def check_connection(self) -> None:
        """Search for a report that cannot exist, which tests the address and the credentials."""
        with self._create_http_client() as client:
            identifier = f"{REPORT_IDENTIFIER_SYSTEM}|check"
            self._read_bundle(self._send_request(client, "GET", "DiagnosticReport", params={"identifier": identifier}))

    def send_report(self, message: OutboundMessage, pdf: bytes | None) -> None:
        """Return once the server has stored the report.

        Raises:
            ReceiverError: It has not.
        """
        content = message.report.content
        system = self._settings.patient_systems.get(content.patient.issuer)
        with self._create_http_client() as client:
            # A retraction must not depend on a Patient that may have been merged or deleted.
            is_linked = system and not message.is_retraction
            resource_id = self._find_patient_id(client, content.patient, str(system)) if is_linked else None
            subject = build_subject(content.patient, message.header_issuer, system, resource_id)
            self._send_request(
                client,
                "PUT",
                "DiagnosticReport",
                params={"identifier": f"{REPORT_IDENTIFIER_SYSTEM}|{content.order_id}"},
                json=build_diagnostic_report(message.report, pdf, subject, self._timezone),
                headers={"Content-Type": FHIR_JSON, "Prefer": "return=minimal"},
            )

    def _create_http_client(self) -> httpx.Client:
        settings = self._settings
        headers = {"Accept": FHIR_JSON}
        if settings.token:
            headers["Authorization"] = f"Bearer {settings.token.read_secret().strip()}"
        if self._token_source:
            try:
                headers["Authorization"] = f"Bearer {self._token_source.get_token()}"
            except TokenRequestError as error:
                raise ReceiverUnavailableError(f"{settings} {error}") from None
        # A proxy from the environment, or a redirect, could send patient data to another host.
        return httpx.Client(
            base_url=settings.url,
            auth=(settings.user, settings.password.read_secret()) if settings.password else None,
            headers=headers,
            verify=create_client_context(settings.ca, settings.certificate, settings.key),
            timeout=settings.timeout_seconds,
            trust_env=False,
            follow_redirects=False,
        )

    def _find_patient_id(self, client: httpx.Client, patient: PatientIdentity, system: str) -> str:
        """Return the ID of the one Patient with this identifier. The search is a POST, to keep it out of the URL."""
        token = f"{system}|" + re.sub(r"([\\|,$])", r"\\\1", patient.identifier)
        resources = self._read_bundle(self._send_request(client, "POST", "Patient/_search", data={"identifier": token}))
        # A lenient server ignores a parameter that it does not support, and returns other patients.
        matches = [
            resource
            for resource in resources
            if resource.get("resourceType") == "Patient"
            and any(
                (identifier.get("system"), identifier.get("value")) == (system, patient.identifier)
                for identifier in resource.get("identifier", ())
            )
        ]
        if len(matches) != 1:
            quantity = "several patients" if matches else "no patient"
            raise MessageRefusedError(f"{self._settings} has {quantity} with the Patient ID of a report.")
        birth_date = parse_birth_date(patient.birth_date)
        if birth_date and not birth_date.isoformat().startswith(matches[0].get("birthDate", "")):
            raise MessageRefusedError(f"{self._settings} has a different birth date for the patient of a report.")
        return str(matches[0]["id"])

    def _read_bundle(self, response: httpx.Response) -> list[Any]:
        try:
            bundle = response.json()
            if bundle["resourceType"] == "Bundle":
                return [entry["resource"] for entry in bundle.get("entry", ())]
        except ValueError, KeyError, TypeError:
            pass
        raise ReceiverUnavailableError(f"{self._settings} did not answer a search with a Bundle. Check fhir.url.")

    def _send_request(self, client: httpx.Client, method: str, path: str, **options: Any) -> httpx.Response:
        server = self._settings
        try:
            response = client.request(method, path, **options)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            cause = describe_tls_error(error, "fhir.ca") or "cannot be reached. Check that it is running, and fhir.url."
            raise ReceiverUnavailableError(f"{server} {cause}") from None
        except httpx.HTTPError as error:
            cause = describe_tls_error(error, "fhir.ca") or "timed out or closed the connection before it answered."
            raise UnansweredMessageError(f"{server} {cause}") from None
        status = response.status_code
        if response.is_redirect:
            raise ReceiverUnavailableError(f"{server} redirects requests. Set fhir.url to the final address.")
        if status == HTTPStatus.UNAUTHORIZED:
            raise ReceiverUnavailableError(f"{server} denied access (HTTP 401). Check its credentials.")
        if status in UNAVAILABLE_HTTP_STATUSES:
            raise ReceiverUnavailableError(f"{server} is unavailable (HTTP {status}).")
        if response.is_server_error:
            raise UnansweredMessageError(f"{server} failed to process a report (HTTP {status}).")
        if not response.is_success:
            raise MessageRefusedError(f"{server} refused a request (HTTP {status}). Its log has the reason.")
        # A login page is served with status 200.
        if response.content and "json" not in response.headers.get("Content-Type", ""):
            raise ReceiverUnavailableError(f"{server} did not answer as a FHIR server. Check fhir.url.")
        return response
