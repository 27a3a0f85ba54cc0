"""Results of the aggregate queries behind status, monitoring and calibration."""

from dataclasses import dataclass
from datetime import date, datetime

from storage.domain.result_summary import ResultSummary
from storage.domain.triage import TriageFlag


@dataclass(frozen=True)
class PhotographCounts:
    """The field names are published as `status --json` keys and metric labels."""

    delivered: int
    skipped: int
    waiting: int
    """UNANALYSED or UNSENT."""
    failed: int


@dataclass(frozen=True)
class QueueBacklog:
    case_count: int
    longest_wait_seconds: float


@dataclass(frozen=True)
class CameraCaseScores:
    """Mean scores of one case's photographs from one camera."""

    camera: str
    analysed_at: datetime
    """The creation time of the latest result."""
    has_ungradable_photograph: bool
    uncertainty: float | None
    referral_score: float | None


@dataclass(frozen=True)
class GradedCase:
    """The results of one case under one bundle version, and the reviewers' grading."""

    study_date: date | None
    summaries: tuple[ResultSummary, ...]
    triage_flags: tuple[TriageFlag, ...]
    referable_by_eye: tuple[bool | None, ...]
    """From the current verdict; empty if there is none. None marks an ungradable eye."""
    cameras: frozenset[str]
