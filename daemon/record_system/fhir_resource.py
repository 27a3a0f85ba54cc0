"""Encodes a report as a FHIR R4 DiagnosticReport that contains its Observations."""

import base64
from datetime import date, tzinfo
from typing import Any

from pydicom.sr.coding import Code

from daemon.record_system.observations import EYE_SITE_CODES, SCREENING_PROCEDURE, Observation, iterate_observations
from daemon.reporting.wording import replace_control_characters
from storage.dicom.codes import PRIVATE_SCHEME
from storage.dicom.encapsulated_pdf import IMAGING_REPORT, REPORT_TITLE
from storage.domain.dicom_entities import PatientIdentity
from storage.domain.person_name import format_person_names
from storage.domain.study_report import ReportStatus, ReportVersion

type JsonObject = dict[str, Any]

REPORT_IDENTIFIER_SYSTEM = "urn:uuid:7d0c1f6e-3b52-4c8a-9a41-52f0e6b8d7c3"
SYSTEM_BY_SCHEME = {
    "LN": "http://loinc.org",
    "SCT": "http://snomed.info/sct",
    "DCM": "http://dicom.nema.org/resources/ontology/DCM",
    PRIVATE_SCHEME: "urn:uuid:b4e2a9d1-6c07-4f35-8e1b-0a9c73d5f248",
}
IDENTIFIER_TYPE_SYSTEM = "http://terminology.hl7.org/CodeSystem/v2-0203"
SERVICE_SECTION_SYSTEM = "http://terminology.hl7.org/CodeSystem/v2-0074"
INTERPRETATION_SYSTEM = "http://terminology.hl7.org/CodeSystem/v3-ObservationInterpretation"
STATUS_CODES = {
    ReportStatus.PRELIMINARY: "preliminary",
    ReportStatus.FINAL: "final",
    ReportStatus.CORRECTED: "corrected",
    ReportStatus.WITHDRAWN: "entered-in-error",
}


def build_subject(patient: PatientIdentity, issuer: str, system: str | None, resource_id: str | None) -> JsonObject:
    """Return a reference to the patient by identifier and, if `resource_id` is given, to the server's Patient."""
    identifier = {
        "type": _build_concept(IDENTIFIER_TYPE_SYSTEM, "MR"),
        "system": system,
        "value": patient.identifier,
        "assigner": issuer and {"display": issuer},
    }
    return _omit_empty_values(
        reference=resource_id and f"Patient/{resource_id}",
        type="Patient",
        identifier=_omit_empty_values(**identifier),
        display=replace_control_characters(" = ".join(format_person_names(patient.name))),
    )


def build_diagnostic_report(
    report: ReportVersion, pdf: bytes | None, subject: JsonObject, timezone: tzinfo
) -> JsonObject:
    content = report.content
    shared_elements = _omit_empty_values(
        status=STATUS_CODES[report.status],
        subject=subject,
        effectiveDateTime=content.study_date and content.study_date.isoformat(),
        issued=report.issued_at.astimezone(timezone).isoformat(timespec="seconds"),
    )
    observations = [
        _build_observation(f"observation-{index}", observation) | shared_elements
        for index, observation in enumerate(iterate_observations(content, timezone), 1)
    ]
    accession = {"type": _build_concept(IDENTIFIER_TYPE_SYSTEM, "ACSN"), "value": content.accession}
    attachment = {
        "contentType": "application/pdf",
        "title": REPORT_TITLE,
        "data": base64.b64encode(pdf or b"").decode(),
    }
    return _omit_empty_values(
        resourceType="DiagnosticReport",
        contained=observations,
        identifier=[{"system": REPORT_IDENTIFIER_SYSTEM, "value": content.order_id}],
        basedOn=content.accession and [{"type": "ServiceRequest", "identifier": accession}],
        category=[_build_concept(SERVICE_SECTION_SYSTEM, "OTH")],
        code=_encode_codes(IMAGING_REPORT, SCREENING_PROCEDURE) | {"text": REPORT_TITLE},
        **shared_elements,
        resultsInterpreter=content.author and [{"display": replace_control_characters(content.author.full_name)}],
        result=[{"reference": f"#{observation['id']}"} for observation in observations],
        imagingStudy=[{"identifier": {"system": "urn:dicom:uid", "value": f"urn:oid:{content.study_uid}"}}],
        conclusion=content.conclusion,
        presentedForm=pdf and [attachment],
    )


def _build_observation(resource_id: str, observation: Observation) -> JsonObject:
    value_element: JsonObject
    match observation.value:
        case Code() as code:
            value_element = {"valueCodeableConcept": _encode_codes(code)}
        case date() as value:
            value_element = {"valueDateTime": value.isoformat()}
        case text:
            value_element = {"valueString": replace_control_characters(text)}
    return _omit_empty_values(
        resourceType="Observation",
        id=resource_id,
        code=_encode_codes(observation.code),
        **value_element,
        interpretation=observation.interpretation
        and [_build_concept(INTERPRETATION_SYSTEM, observation.interpretation)],
        bodySite=observation.eye and _encode_codes(EYE_SITE_CODES[observation.eye]),
    )


def _encode_codes(*codes: Code) -> JsonObject:
    """Return a CodeableConcept. It has no `display`, which a server may compare with its own edition's wording."""
    codings = [{"system": SYSTEM_BY_SCHEME[code.scheme_designator], "code": code.value} for code in codes]
    return {"coding": codings, "text": codes[0].meaning}


def _build_concept(system: str, code: str) -> JsonObject:
    return {"coding": [{"system": system, "code": code}]}


def _omit_empty_values(**elements: object) -> JsonObject:
    """FHIR JSON allows no null, empty string or empty array."""
    return {name: value for name, value in elements.items() if value}
