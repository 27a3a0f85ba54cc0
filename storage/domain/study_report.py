"""The one-page report of a study, and the messages that carry it to the record system.

The database stores enum member names, and ReportContent as JSON. A field that is added needs a default.
"""

import hashlib
import json
from dataclasses import dataclass
from datetime import date, datetime
from enum import StrEnum

from storage.domain.artifacts import ArchivedFile
from storage.domain.dicom_entities import Eye, PatientIdentity
from storage.domain.review import EyeGrading, Outcome


class ReportStatus(StrEnum):
    PRELIMINARY = "preliminary"
    """The case awaits review."""
    FINAL = "final"
    """The case was reviewed, or passed automatically."""
    CORRECTED = "corrected"
    """It replaces a report for the same patient that was not preliminary."""
    WITHDRAWN = "withdrawn"


class Assessment(StrEnum):
    """The summary for one eye. The members are in ascending order of severity."""

    NOT_REFERABLE = "not_referable"
    NOT_PHOTOGRAPHED = "not_photographed"
    INCONCLUSIVE = "inconclusive"
    UNGRADABLE = "ungradable"
    OTHER_FINDING = "other_finding"
    """A reviewer found another disease, and the outcome says whether it is referred."""
    REFERABLE = "referable"
    SIGHT_THREATENING = "sight_threatening"


@dataclass(frozen=True)
class EyeFindings:
    eye: Eye | None
    """None for photographs of unknown laterality."""
    assessment: Assessment
    diagnoses: tuple[str, ...]
    """The diseases that were found or suspected, as lower-case phrases."""
    statements: tuple[str, ...]
    """In clinical English, most important first."""
    photograph_id: int | None = None
    """The photograph that the page shows."""
    result_id: int | None = None
    outlined_labels: tuple[str, ...] = ()
    """The segments of that result to draw, if it contains them."""
    grading: EyeGrading | None = None
    """None for an automated result."""
    outline_editors: tuple[str, ...] = ()
    """The full name of the reviewer who made each correction of that result's masks."""

    @property
    def title(self) -> str:
        return f"{self.eye.name.capitalize()} eye" if self.eye else "Side unknown"


@dataclass(frozen=True)
class ReportAuthor:
    verdict_id: int
    account_name: str
    full_name: str
    read_at: datetime


@dataclass(frozen=True)
class ReportContent:
    """Everything that a report states. A report is out of date if the case now gives a different value."""

    patient: PatientIdentity
    study_uid: str
    accession: str
    study_date: date | None
    base_status: ReportStatus
    """The status that it would have as the case's first report, so never CORRECTED."""
    conclusion: str
    action: str
    outcome: Outcome | None = None
    due_date: date | None = None
    eyes: tuple[EyeFindings, ...] = ()
    author: ReportAuthor | None = None
    """None if no clinician's verdict covers the case."""
    remarks: tuple[str, ...] = ()
    screened_for: tuple[str, ...] = ()

    @property
    def order_id(self) -> str:
        """The report's identifier in the record system: the same for all versions under one Patient ID."""
        key = (self.study_uid, self.patient.issuer, self.patient.identifier)
        return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:20]

    @property
    def is_urgent(self) -> bool:
        is_suspected = not self.author and any(eye.assessment == Assessment.SIGHT_THREATENING for eye in self.eyes)
        return is_suspected or self.outcome == Outcome.URGENT


@dataclass(frozen=True)
class ReportVersion:
    """One issue of a case's report."""

    number: int
    """From 1, within the case."""
    uid: str
    """The SOP Instance UID of its Encapsulated PDF."""
    status: ReportStatus
    issued_at: datetime
    content: ReportContent


class Channel(StrEnum):
    """The values are the names of the settings sections."""

    HL7 = "hl7"
    FHIR = "fhir"


class MessageState(StrEnum):
    DUE = "due"
    ACKNOWLEDGED = "acknowledged"
    SUPERSEDED = "superseded"
    """A later version was issued before this message was acknowledged."""
    WITHHELD = "withheld"
    """Not sent, because sending was disabled, the patient has no ID, or the study was deleted from the PACS."""


@dataclass(frozen=True)
class OutboundMessage:
    id: int
    case_id: int
    photograph_id: int
    """The photograph whose directory holds `archived_file`."""
    source_pacs: str
    report: ReportVersion
    archived_file: ArchivedFile
    """The report's Encapsulated PDF."""
    is_retraction: bool
    """It tells the receiver that `report` was filed under the wrong patient, and carries no findings."""
    is_unanswered: bool
    """An earlier attempt got no response, so the receiver may have the message already."""

    @property
    def header_issuer(self) -> str:
        """Issuer of Patient ID, or an empty string if the header has none."""
        issuer = self.report.content.patient.issuer
        return "" if issuer == self.source_pacs else issuer
