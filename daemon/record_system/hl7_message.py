"""Encodes a report as an HL7 v2.5.1 ORU^R01 message."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import date, datetime, tzinfo

import hl7
from pydicom.sr.coding import Code

from daemon.record_system.observations import SCREENING_PROCEDURE, Observation, iterate_observations
from daemon.reporting.wording import parse_birth_date, replace_control_characters
from daemon.settings.reporting import Hl7Settings
from storage.dicom.encapsulated_pdf import IMAGING_REPORT
from storage.domain.person_name import split_person_name
from storage.domain.study_report import ReportStatus, ReportVersion

APPLICATION_NAME = "FUNDUSD"
ENCODING_CHARACTERS = r"^~\&"
MAX_CONTROL_ID_LENGTH = 20
RESULT_STATUS_CODES = {
    ReportStatus.PRELIMINARY: "P",
    ReportStatus.FINAL: "F",
    ReportStatus.CORRECTED: "C",
    ReportStatus.WITHDRAWN: "C",
}
"""OBR-25. A withdrawal is sent as a correction, which makes a receiver replace what it displays."""
OBSERVATION_STATUS_CODES = RESULT_STATUS_CODES | {ReportStatus.WITHDRAWN: "W"}
"""OBX-11. W is "post original as wrong"."""
_DEFAULT_DELIMITERS = hl7.parse(f"MSH|{ENCODING_CHARACTERS}|")


def get_control_id(report: ReportVersion) -> str:
    """Return MSH-10. Every attempt repeats it, so that a receiver can discard a duplicate."""
    return hashlib.sha256(f"{report.uid} {report.status}".encode()).hexdigest()[:MAX_CONTROL_ID_LENGTH]


def encode_oru_message(
    report: ReportVersion, pdf: bytes | None, issuer: str, settings: Hl7Settings, timezone: tzinfo
) -> str:
    """Return the message, to be sent as UTF-8.

    Args:
        issuer: Issuer of Patient ID; empty if the header has none.
    """
    content = report.content
    issued_at = _format_timestamp(report.issued_at, timezone)
    order_number = _join_components(content.order_id, APPLICATION_NAME)
    accession = _join_components(content.accession)
    birth_date = parse_birth_date(content.patient.birth_date)
    names = [
        _join_components(family, given, middle, suffix, prefix)
        for family, given, middle, prefix, suffix in split_person_name(content.patient.name)
    ]
    header_fields = {
        2: ENCODING_CHARACTERS,
        3: APPLICATION_NAME,
        4: _encode_designator(settings.sending_facility),
        5: _encode_designator(settings.receiving_application),
        6: _encode_designator(settings.receiving_facility),
        7: issued_at,
        9: "ORU^R01^ORU_R01",
        10: get_control_id(report),
        11: "P",
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    patient_fields = {
        1: "1",
        3: _join_components(content.patient.identifier, "", "", issuer or settings.assigning_authority, "MR"),
        5: "~".join(names) or "^^^^^^U",  # PID-5 is required. The name type U is "unspecified".
        7: f"{birth_date:%Y%m%d}" if birth_date else "",
    }
    request_fields = {
        1: "1",
        2: accession,
        3: order_number,
        4: _encode_code(SCREENING_PROCEDURE),
        7: f"{content.study_date:%Y%m%d}" if content.study_date else "",
        18: accession,
        22: issued_at,
        24: "OTH",
        25: RESULT_STATUS_CODES[report.status],
    }
    if author := content.author:
        request_fields[32] = "&".join(map(_join_components, (author.account_name, author.full_name)))
    segments = [
        # MSH-1 is the field separator itself.
        _encode_segment("MSH", {index - 1: value for index, value in header_fields.items()}),
        _encode_segment("PID", patient_fields),
        _encode_segment("ORC", {1: "RE", 2: accession, 3: order_number}),
        _encode_segment("OBR", request_fields),
        *_iterate_observation_segments(report, pdf, timezone),
    ]
    return "".join(f"{segment}\r" for segment in segments)


def _iterate_observation_segments(report: ReportVersion, pdf: bytes | None, timezone: tzinfo) -> Iterator[str]:
    segment_fields = []
    occurrence_counts: Counter[tuple[str, str]] = Counter()
    for observation in iterate_observations(report.content, timezone):
        # OBX-4 must distinguish the segments that share an OBX-3.
        side = observation.eye.value if observation.eye else ""
        key = observation.code.value, side
        occurrence_counts[key] += 1
        sub_id = side if occurrence_counts[key] == 1 else f"{side}.{occurrence_counts[key]}"
        value_type, value = _encode_value(observation)
        segment_fields.append(
            {2: value_type, 3: _encode_code(observation.code), 4: sub_id, 5: value, 8: observation.interpretation}
        )
    if pdf:
        document = f"{APPLICATION_NAME}^AP^PDF^Base64^{base64.b64encode(pdf).decode()}"
        segment_fields.append({2: "ED", 3: _encode_code(IMAGING_REPORT), 5: document})
    for set_id, fields in enumerate(segment_fields, 1):
        yield _encode_segment("OBX", {1: str(set_id), **fields, 11: OBSERVATION_STATUS_CODES[report.status]})


def _encode_value(observation: Observation) -> tuple[str, str]:
    """Return OBX-2 and OBX-5."""
    match observation.value:
        case Code() as code:
            return "CWE", _encode_code(code)
        case date() as value:
            return "DT", f"{value:%Y%m%d}"
        case text:
            return "FT", _escape_text(replace_control_characters(text).replace("\n", "\r"))


def _encode_segment(name: str, value_by_index: Mapping[int, str]) -> str:
    return "|".join([name, *(value_by_index.get(index, "") for index in range(1, max(value_by_index) + 1))])


def _encode_code(code: Code) -> str:
    return _join_components(code.value, code.meaning, code.scheme_designator)


def _encode_designator(setting: str) -> str:
    """Encode an HD value, whose components a site separates with carets."""
    return _join_components(*setting.split("^"))


def _join_components(*components: str) -> str:
    single_lines = (replace_control_characters(component).replace("\n", " ") for component in components)
    return "^".join(map(_escape_text, single_lines)).rstrip("^")


def _escape_text(text: str) -> str:
    # python-hl7 would escape a character such as é as a Latin-1 byte, which is invalid in a UTF-8 message.
    return re.sub(r"[\x00-\x7f]+", lambda match: _DEFAULT_DELIMITERS.escape(match[0]), text)


def _format_timestamp(timestamp: datetime, timezone: tzinfo) -> str:
    return f"{timestamp.astimezone(timezone):%Y%m%d%H%M%S%z}"
