"""The inputs and outputs of triage. The rules are in `daemon.triage`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, with_config

from storage.domain.dicom_entities import Eye
from storage.domain.states import PhotographState, SkipReason

if TYPE_CHECKING:
    from storage.domain.result_summary import ResultSummary


class Reason(StrEnum):
    """A reason to queue a case for review. The members are in ascending order of urgency."""

    QUALITY_CONTROL = "quality_control"
    UNCERTAINTY = "uncertainty"
    UNFAMILIAR = "unfamiliar"
    MISSING_FIELD = "missing_field"
    MISSING_EYE = "missing_eye"
    UNGRADABLE = "ungradable"
    REOPENED = "reopened"
    FAILED = "failed"
    NOT_SCREENED = "not_screened"
    CUPPING = "cupping"
    OTHER_DISEASE = "other_disease"
    LATERALITY = "laterality"
    IDENTITY = "identity"
    FINDINGS = "findings"

    def create_flag(self, message: str, severity: float = 0) -> TriageFlag:
        """Create a flag for this reason.

        Args:
            message: The explanation shown to the reviewer, in clinical English.
            severity: From 0 to 1. It orders the cases that share this reason.
        """
        return TriageFlag(self, message, BASE_URGENCY_BY_REASON[self] + round(99 * severity))


URGENCY_BAND_WIDTH = 100
"""Urgencies in one band differ only by severity."""
BASE_URGENCY_BY_REASON = {
    Reason.QUALITY_CONTROL: 0,
    Reason.UNCERTAINTY: 100,
    Reason.UNFAMILIAR: 200,
    Reason.MISSING_FIELD: 300,
    Reason.MISSING_EYE: 400,
    Reason.UNGRADABLE: 500,
    Reason.REOPENED: 600,
    Reason.FAILED: 600,
    Reason.NOT_SCREENED: 600,
    Reason.CUPPING: 700,
    Reason.OTHER_DISEASE: 700,
    Reason.LATERALITY: 800,
    Reason.IDENTITY: 900,
    Reason.FINDINGS: 1000,
}
"""Urgencies are stored with results and cases, so a new reason must not change the existing values."""
SIGHT_THREATENING_URGENCY = 1100
"""A FINDINGS flag from this urgency upwards is in the queue's highest tier."""


@with_config(validate_by_name=True, serialize_by_alias=True)
@dataclass(frozen=True)
class TriageFlag:
    """One reason to review a photograph or a case. It is stored in `result.json` and in `cases.concerns`."""

    reason: Reason
    message: Annotated[str, Field(alias="sentence")]
    urgency: int


ClassifierThreshold = Annotated[float | None, Field(exclude_if=lambda threshold: threshold is None)]
"""None, and absent from `result.json`, under a bundle without classifiers."""


@dataclass(frozen=True)
class TriageThresholds:
    """A photograph is flagged when one of its values is at or above the threshold of the same name."""

    referral_score: float
    uncertainty: float = 0.45
    cup_to_disc: float = 0.7
    calibrated: bool = False
    """Whether the site has fitted `referral_score` to its own graded cases, for this bundle and camera."""
    sight_threatening: ClassifierThreshold = None
    glaucoma: ClassifierThreshold = None
    macular_degeneration: ClassifierThreshold = None
    other_disease: ClassifierThreshold = None


@dataclass(frozen=True)
class PhotographTriageInput:
    """One photograph of a case, as input to the case-level rules."""

    state: PhotographState
    message: str
    eye: Eye | None
    """The laterality that a reviewer assigned, or else the one in the DICOM header."""
    summary: ResultSummary | None
    """The summary of the latest result."""
    skip_reason: SkipReason | None = None
    """None unless the photograph is SKIPPED and its reason was recorded."""
    sop_class: str = ""

    @property
    def laterality(self) -> Eye | None:
        """The laterality in the header or, if the header has none, the one predicted from the image."""
        return self.eye or (self.summary.predicted_laterality if self.summary else None)


@dataclass(frozen=True)
class CaseTriageInput:
    """Everything that the case-level rules may read. It contains no patient name or ID."""

    study_uid: str
    photographs: tuple[PhotographTriageInput, ...]
    has_identity_conflict: bool
    has_other_modality: bool = False
    """Whether the study contains an acquisition modality other than photography, such as OPT."""


type CaseTriageRule = Callable[[CaseTriageInput], Sequence[TriageFlag]]
