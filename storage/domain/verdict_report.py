"""The data from which a verdict's DICOM structured report is built."""

from dataclasses import dataclass
from datetime import datetime

from storage.domain.artifacts import ArchivedFile
from storage.domain.dicom_entities import Eye, InstanceReference, Study
from storage.domain.review import CaseGrading, Reading


@dataclass(frozen=True)
class ReportedPhotograph:
    id: int
    pacs: str
    instance: InstanceReference
    study: Study
    """The case's study, with its current patient."""
    is_patient_corrected: bool
    """The header of `source` may name a previous patient."""
    laterality: Eye | None
    source: ArchivedFile | None


@dataclass(frozen=True)
class VerdictReport:
    verdict_id: int
    report_uid: str
    replaced_report_uid: str | None
    """The SOP Instance UID of the case's previous report."""
    created_at: datetime
    reviewer_name: str
    reviewer_full_name: str
    reading: Reading
    grading: CaseGrading
    reference_photograph: ReportedPhotograph
    """Supplies the report's patient and study attributes, its archive directory and its destination."""
    photographs: tuple[ReportedPhotograph, ...]
    """The photographs that the reviewer graded."""
    is_enqueued: bool
    """The report is already archived and enqueued, and must not be created again under the same UID."""
