"""The numeric findings of one photograph, which are the input of triage."""

from dataclasses import dataclass

from daemon.analysis.image_quality import find_quality_defect, measure_quality
from daemon.analysis.measurements.summary import MeasurementSet, compute_measurements, withhold_measurements
from monai_bundle.array_types import RgbImage
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.screening import ScreeningScores
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.structures import HAEMORRHAGE
from monai_bundle.transforms.geometry import Circle, Point
from storage.domain.dicom_entities import Eye
from storage.domain.result_summary import CLASSIFIER_SCREENING_CONDITIONS, LESION_SCREENING_CONDITIONS, QualityMetrics


@dataclass(frozen=True)
class PhotographFindings:
    quality: QualityMetrics
    measurements: MeasurementSet
    uncertainty_by_group: dict[str, float]
    lesion_uncertainty: float
    """The uncertainty of the lesions, discounted when their area is small."""
    scores: ScreeningScores
    quality_defect: str | None
    """Why the photograph is ungradable, as a phrase such as "too dark"."""
    has_confident_haemorrhage: bool
    """Such a haemorrhage flags a gradable photograph at any referral score."""
    disc: Circle | None
    fovea: Point | None
    macula_in_view: bool
    """Whether the field of view contains the fovea and about one disc diameter around it."""

    @property
    def referral_score(self) -> float:
        return round(self.scores.probabilities[Diagnosis.REFERABLE], 4)

    @property
    def screened_conditions(self) -> tuple[str, ...]:
        has_classifiers = self.scores.is_ungradable is not None
        return CLASSIFIER_SCREENING_CONDITIONS if has_classifiers else LESION_SCREENING_CONDITIONS

    @property
    def is_gradable(self) -> bool:
        """Whether the scores and measurements can be trusted."""
        return not (self.quality_defect or self.scores.is_unfamiliar)

    @property
    def triage_uncertainty_by_group(self) -> dict[str, float]:
        """The values that triage uses. A few small, uncertain lesions are left to the referral score."""
        return self.uncertainty_by_group | {"lesions": self.lesion_uncertainty}

    @property
    def uncertainty(self) -> float:
        return max(self.triage_uncertainty_by_group.values())

    @property
    def predicted_laterality(self) -> Eye | None:
        """In an upright photograph of a right eye, the disc is to the right of the fovea."""
        if not (self.disc and self.fovea) or abs(self.disc.centre.x - self.fovea.x) < self.disc.diameter:
            return None
        return Eye.RIGHT if self.disc.centre.x > self.fovea.x else Eye.LEFT


def compute_findings(
    pixels: RgbImage,
    segmentation: Segmentation,
    scores: ScreeningScores,
    cup_to_disc_interval: tuple[float, float] | None,
) -> PhotographFindings:
    quality = measure_quality(pixels, segmentation)
    quality_defect = find_quality_defect(quality, is_ungradable=scores.is_ungradable)
    if quality_defect:
        measurements = withhold_measurements(f"The photograph is {quality_defect} to grade.")
    elif scores.is_unfamiliar:
        measurements = withhold_measurements("The photograph is unlike those that the model learnt from.")
    else:
        measurements = compute_measurements(segmentation, cup_to_disc_interval)
    group_uncertainty = segmentation.compute_group_uncertainty()
    if scores.disagreement is not None:
        group_uncertainty["diagnosis"] = scores.disagreement
    return PhotographFindings(
        quality=quality,
        measurements=measurements,
        uncertainty_by_group={group: round(value, 4) for group, value in group_uncertainty.items()},
        lesion_uncertainty=round(segmentation.compute_lesion_uncertainty(), 4),
        scores=scores,
        quality_defect=quality_defect,
        has_confident_haemorrhage=segmentation.predictions[HAEMORRHAGE].has_confident_region,
        disc=segmentation.disc,
        fovea=segmentation.fovea,
        macula_in_view=_is_macula_in_view(segmentation),
    )


def _is_macula_in_view(segmentation: Segmentation) -> bool:
    if segmentation.fovea is None:
        return False
    central_macula = Circle(segmentation.fovea, 2 * segmentation.disc.diameter if segmentation.disc else 0)
    return segmentation.field_of_view.contains_circle(central_macula, radius_fraction=0.8)
