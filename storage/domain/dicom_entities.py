"""Patients, studies and instances, as DICOM headers and query responses identify them."""

from dataclasses import dataclass, field
from datetime import date
from enum import StrEnum


class Eye(StrEnum):
    """Laterality. The values are DICOM's; the database stores the member names."""

    RIGHT = "R"
    LEFT = "L"


@dataclass(frozen=True)
class PatientIdentity:
    """The patient attributes of one header. Identities that differ in any field are separate patient records."""

    issuer: str
    """Issuer of Patient ID, or the name of the PACS if that attribute is empty."""
    identifier: str
    name: str
    birth_date: str


@dataclass(frozen=True)
class Study:
    uid: str
    patient: PatientIdentity
    date: date | None
    accession: str
    description: str
    has_other_modality: bool = field(default=False, compare=False)
    """Modalities in Study names an acquisition modality other than photography, such as OPT."""


@dataclass(frozen=True)
class InstanceReference:
    """The UIDs that locate an instance in a PACS."""

    study_uid: str
    series_uid: str
    uid: str
    sop_class: str
    """SOP Class UID; empty if the PACS did not return it."""
    laterality: Eye | None = field(default=None, compare=False, kw_only=True)
    """From a query response, in which it is optional."""


@dataclass(frozen=True)
class StudyQuery:
    """Selects studies by accession number or by an inclusive range of study dates. None is an open bound."""

    since: date | None = None
    until: date | None = None
    accession: str = ""

    @property
    def is_empty(self) -> bool:
        return self == StudyQuery()

    def includes(self, study: Study) -> bool:
        """Return whether `study` matches. An undated study matches every date range."""
        is_in_range = study.date is None or (self.since or date.min) <= study.date <= (self.until or date.max)
        return is_in_range and self.accession in ("", study.accession)
