"""The typed form of `result.json`.

The JSON keys, which are the aliases where a field has one, are a released format. They are also stored in the
`results.summary` column, so a field that is added needs a default.
"""

import json
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from storage.domain.dicom_entities import Eye
from storage.domain.triage import SIGHT_THREATENING_URGENCY, Reason, TriageFlag, TriageThresholds

# Keys of `ResultSummary.measurements` and `ResultSummary.missing_measurements`.
CUP_TO_DISC = "cup_to_disc"
AVR = "avr"
EXUDATE_DISTANCE = "exudate_to_fovea"

LESION_SCREENING_CONDITIONS = ("diabetic retinopathy", "cupping")
CLASSIFIER_SCREENING_CONDITIONS = (
    "diabetic retinopathy",
    "glaucoma",
    "macular degeneration",
    "pathological myopia",
    "cataract",
)


def describe_screening(conditions: Sequence[str]) -> str:
    """Return the notice on a result that nobody has read."""
    return f"Automated, not reviewed; screened for {', '.join(conditions[:-1])} and {conditions[-1]} only"


SourcePath = Annotated[str | None, Field(exclude_if=lambda path: path is None)]
"""The input's path. Only the analysis of a local file has one."""


class AnalysisStatus(StrEnum):
    ANALYSED = "analysed"
    SKIPPED = "skipped"
    """The input is not a colour fundus photograph."""
    FAILED = "failed"
    """The input may be a fundus photograph, but could not be analysed."""


class _JsonRecord(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    def encode_json(self) -> bytes:
        """Serialise the record in the format of `result.json`."""
        return json.dumps(self.model_dump(mode="json"), indent=1).encode() + b"\n"


class PixelPosition(_JsonRecord):
    """A position in source pixels, where (0, 0) is the centre of the top left pixel."""

    x: float
    y: float


class Measurement(_JsonRecord):
    """A measured value, where counts and areas are integers."""

    value: int | float
    low: int | float | None = None
    """With `high`, a 90% prediction interval for an expert's value. None if the bundle has no such interval."""
    high: int | float | None = None


class RetinopathyGrade(_JsonRecord):
    grade: int
    """ICDR, from 0 to 4: the median of `probabilities`."""
    probabilities: tuple[float, float, float, float, float]


class DiseaseScores(_JsonRecord):
    """Calibrated probabilities. All but `ungradable` are None for a photograph that could not be graded."""

    sight_threatening: float | None = None
    """Severe or proliferative retinopathy, or macular oedema."""
    glaucoma: float | None = None
    macular_degeneration: float | None = None
    other_disease: float | None = None
    ungradable: float


class QualityMetrics(_JsonRecord):
    """The image statistics that, beside the classifiers, decide whether a photograph is gradable."""

    brightness: float
    """The median of the red channel in the field of view, from 0 to 255."""
    saturated_fraction: Annotated[float, Field(alias="burnt_out")]
    """The fraction of the field of view in which the green channel, which carries the detail, is saturated."""
    contrast: float
    """The green-channel difference between the vessels and their surroundings, relative to the brightest channel."""
    vessel_length: float
    """The length of the segmented vessels, in field diameters. Blur and haze hide fine vessels and small lesions."""
    texture_score: Annotated[float, Field(alias="roughness")]
    """The detail in a thumbnail, relative to its brightness. A fundus is smooth at that size, and a scene is not."""
    round_field: bool
    """Whether the field of view has the shape of a camera aperture."""


class ResultSummary(_JsonRecord):
    """The summary of one analysed photograph."""

    source: SourcePath = None
    status: Literal[AnalysisStatus.ANALYSED]
    gradable: bool
    flagged: bool
    reasons: tuple[Reason, ...]
    uncertainty: float
    """The value that triage compares with `thresholds.uncertainty`."""
    uncertainty_by_group: Annotated[dict[str, float], Field(alias="uncertainty_of")]
    """One minus the expected Dice coefficient of "vessels", "disc" and "lesions"."""
    referral_score: float | None
    """The probability of moderate or worse retinopathy, or macular oedema. None if the photograph is not gradable."""
    retinopathy: RetinopathyGrade | None = None
    """None if the photograph is not gradable, or the bundle has no classifiers."""
    scores: DiseaseScores | None = None
    """None if the bundle has no classifiers."""
    screened_for: tuple[str, ...] = LESION_SCREENING_CONDITIONS
    """The conditions that the bundle looks for, in clinical English."""
    fovea: PixelPosition | None
    disc: PixelPosition | None
    cup_to_disc: float | None
    avr: float | None
    disc_diameter: float | None
    """In source pixels."""
    macula_in_view: bool
    predicted_laterality: Annotated[Eye | None, Field(alias="eye_in_picture")]
    triage_flags: Annotated[tuple[TriageFlag, ...], Field(alias="concerns")]
    """In descending order of urgency."""
    measurements: dict[str, Measurement]
    missing_measurements: Annotated[dict[str, str], Field(alias="not_measured")]
    """The reason for each measurement that is absent from `measurements`."""
    quality: QualityMetrics
    thresholds: TriageThresholds
    bundle_version: Annotated[str, Field(alias="bundle")]
    note: str

    @property
    def is_sight_threatening(self) -> bool:
        return any(flag.urgency >= SIGHT_THREATENING_URGENCY for flag in self.triage_flags)


class UnanalysedSummary(_JsonRecord):
    """The summary that `fundusd analyze` writes for a skipped or failed file. The headline values are null."""

    source: SourcePath = None
    status: Literal[AnalysisStatus.SKIPPED, AnalysisStatus.FAILED]
    message: str
    gradable: Literal[False] = False
    uncertainty: None = None
    uncertainty_by_group: Annotated[None, Field(alias="uncertainty_of")] = None
    referral_score: None = None
    retinopathy: None = None
    scores: None = None
    fovea: None = None
    disc: None = None
    cup_to_disc: None = None
    avr: None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flagged(self) -> bool:
        """A failed file needs review, and a skipped file does not."""
        return self.status == AnalysisStatus.FAILED

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reasons(self) -> tuple[Reason, ...]:
        return (Reason.FAILED,) if self.flagged else ()
