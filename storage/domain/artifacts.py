"""Files in the archive."""

from dataclasses import dataclass
from enum import StrEnum


class ArtifactName(StrEnum):
    """File names in the archive and in the output of `analyze`. The values are stored in `files.name`."""

    SOURCE = "source.dcm"
    SEGMENTATION = "segmentation.dcm"
    UNCERTAINTY = "uncertainty.dcm"
    PROBABILITY = "probability.dcm"
    REPORT = "report.dcm"
    OVERLAY = "overlay.png"
    SECONDARY_CAPTURE = "overlay.dcm"
    REJECTION_NOTE = "rejection.dcm"
    SUMMARY = "result.json"
    STUDY_REPORT = "study-report.dcm"


MASK_DERIVED_NAMES = (
    ArtifactName.SEGMENTATION,
    ArtifactName.PROBABILITY,
    ArtifactName.REPORT,
    ArtifactName.OVERLAY,
    ArtifactName.SECONDARY_CAPTURE,
)
"""A reviewer's correction of the masks outdates these files of a result. No analysis creates them again."""


def build_verdict_report_name(verdict_id: int) -> str:
    return f"verdict-{verdict_id}.dcm"


def is_verdict_report_name(name: str) -> bool:
    return name.startswith("verdict-")


@dataclass(frozen=True)
class ArchivedFile:
    path: str
    """Relative to the archive root."""
    sha256: str
    size: int
    """In bytes."""


@dataclass(frozen=True)
class ResultArtifact:
    """A generated file that has been written to the archive."""

    name: str
    archived_file: ArchivedFile
    sop_uid: str | None
    """SOP Instance UID; None for a file that is not sent to a PACS."""
