"""What a reviewer had in view when giving a verdict. It is stored as JSON in `verdicts.coverage`."""

from dataclasses import dataclass

from storage.domain.dicom_entities import Eye
from storage.domain.triage import Reason


@dataclass(frozen=True)
class CoveredPhotograph:
    id: int
    digest: str
    """Empty if it had not been retrieved."""
    result_id: int | None
    """None if it had no result, or a withdrawn one."""
    urgency_by_reason: dict[Reason, int]
    """The triage flags of its latest result."""
    header_eye: Eye | None
    eye: Eye | None
    """The eye under which it was graded."""
    is_side_corrected: bool = False
    """A reviewer chose `eye`, in place of the header's or the model's laterality."""


@dataclass(frozen=True)
class VerdictCoverage:
    patient_id: int | None
    """None if a verdict of schema revision 0002 preceded a correction of the patient."""
    photographs: tuple[CoveredPhotograph, ...]
    """All photographs of the case, including skipped ones."""
