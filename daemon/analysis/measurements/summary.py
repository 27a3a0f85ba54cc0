"""Computes every measurement of a segmentation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from daemon.analysis.measurements.lesions import compute_nearest_distance, count_lesions
from daemon.analysis.measurements.vascular import VASCULAR_MEASUREMENTS, VesselMasks, VesselType, measure_vasculature
from daemon.analysis.measurements.vessel_calibre import compute_artery_vein_ratio
from monai_bundle.array_types import Mask
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.structures import ARTERY, HARD_EXUDATE, LESIONS, VEIN, Structure
from monai_bundle.transforms.geometry import Circle, CropTransform, Point
from storage.domain.result_summary import AVR, CUP_TO_DISC, EXUDATE_DISTANCE, Measurement

QUADRANT_MEASUREMENTS = "quadrants"
"""The key in `MeasurementSet.missing` for all per-quadrant measurements."""
LESION_MEASUREMENTS = "lesions"
REFERRAL_SCORE = "referral_score"
NO_DISC_MESSAGE = "The optic disc was not found."
NO_EXUDATE_MESSAGE = "No hard exudate was found."
NO_FOVEA_MESSAGE = "The fovea was not found."


class _NotMeasurableError(Exception):
    """The message is the reason shown to clinicians."""


@dataclass(frozen=True)
class MeasurementSet:
    """Measurements by name. MEASUREMENT_DEFINITIONS has their units."""

    values: dict[str, Measurement]
    missing: dict[str, str]
    """The reason for each measurement that is absent from `values`."""

    def get_value(self, name: str) -> float | None:
        return self.values[name].value if name in self.values else None


def get_lesion_measurement_name(lesion: Structure, quantity: Literal["count", "area"], quadrant: str = "") -> str:
    """Return a name such as "hard_exudate_count_superior_nasal". An empty `quadrant` means the whole field."""
    return "_".join(f"{lesion.label} {quantity} {quadrant}".split())


def compute_measurements(
    segmentation: Segmentation, cup_to_disc_interval: tuple[float, float] | None = None
) -> MeasurementSet:
    """Measure the masks.

    Args:
        cup_to_disc_interval: `BranchConfig.cup_to_disc_interval`. The other measurements have no prediction interval.
    """
    values: dict[str, Measurement] = {}
    missing: dict[str, str] = {}
    artery, vein = segmentation.predictions[ARTERY], segmentation.predictions[VEIN]
    vessel_masks = VesselMasks(artery.mask, vein.mask, artery.crop, segmentation.field_of_view, segmentation.disc)
    measurement_functions: dict[str, Callable[[], float]] = {
        CUP_TO_DISC: lambda: _measure_cup_to_disc(segmentation),
        AVR: lambda: _measure_avr(segmentation, vessel_masks),
        EXUDATE_DISTANCE: lambda: _measure_exudate_distance(segmentation),
    }
    for name, measure in measurement_functions.items():
        try:
            values[name] = Measurement(value=round(measure(), 3))
        except _NotMeasurableError as error:
            missing[name] = str(error)
    if cup_to_disc_interval and (ratio := values.get(CUP_TO_DISC)):
        low, high = (round(min(max(ratio.value + offset, 0.0), 1.0), 3) for offset in cup_to_disc_interval)
        values[CUP_TO_DISC] = Measurement(value=ratio.value, low=low, high=high)
    try:
        _require_fovea_and_disc(segmentation)
    except _NotMeasurableError as error:
        missing[QUADRANT_MEASUREMENTS] = str(error)
    for lesion in LESIONS:
        prediction = segmentation.predictions[lesion]
        values |= measure_lesion_totals(lesion, prediction.mask, prediction.crop, segmentation.fovea, segmentation.disc)
    vascular_values, vascular_missing = measure_vasculature(vessel_masks, segmentation.disc_defect or NO_DISC_MESSAGE)
    values |= {name: Measurement(value=round(value, 4)) for name, value in vascular_values.items()}
    return MeasurementSet(values, missing | vascular_missing)


def measure_lesion_totals(
    lesion: Structure, mask: Mask, crop: CropTransform, fovea: Point | None, disc: Circle | None
) -> dict[str, Measurement]:
    """Return the counts and areas of `lesion`, by measurement name. `mask` is on the grid of `crop`."""
    values = {}
    for quadrant, totals in count_lesions(mask, crop, fovea, disc).items():
        values[get_lesion_measurement_name(lesion, "count", quadrant)] = Measurement(value=totals.lesion_count)
        values[get_lesion_measurement_name(lesion, "area", quadrant)] = Measurement(value=totals.area_pixels)
    return values


def withhold_measurements(reason: str) -> MeasurementSet:
    """Return the measurements of a photograph that cannot be graded: none, each with `reason`."""
    names = (CUP_TO_DISC, AVR, EXUDATE_DISTANCE, LESION_MEASUREMENTS, REFERRAL_SCORE, *VASCULAR_MEASUREMENTS)
    return MeasurementSet({}, dict.fromkeys(names, reason))


def _measure_cup_to_disc(segmentation: Segmentation) -> float:
    if (ratio := segmentation.cup_to_disc) is None:
        raise _NotMeasurableError(segmentation.disc_defect or NO_DISC_MESSAGE)
    return ratio


def _measure_avr(segmentation: Segmentation, masks: VesselMasks) -> float:
    _require_disc(segmentation)
    ratio = compute_artery_vein_ratio(masks.ring_widths[VesselType.ARTERY], masks.ring_widths[VesselType.VEIN])
    if ratio is None:
        raise _NotMeasurableError("Too few arteries or veins were found around the disc.")
    return ratio


def _measure_exudate_distance(segmentation: Segmentation) -> float:
    fovea, disc = _require_fovea_and_disc(segmentation)
    exudates = segmentation.predictions[HARD_EXUDATE]
    distance = compute_nearest_distance(exudates.mask, exudates.crop, fovea)
    if distance is None:
        raise _NotMeasurableError(NO_EXUDATE_MESSAGE)
    return distance / disc.diameter


def _require_disc(segmentation: Segmentation) -> Circle:
    if segmentation.disc is None:
        raise _NotMeasurableError(segmentation.disc_defect or NO_DISC_MESSAGE)
    return segmentation.disc


def _require_fovea_and_disc(segmentation: Segmentation) -> tuple[Point, Circle]:
    disc = _require_disc(segmentation)
    if segmentation.fovea is None:
        raise _NotMeasurableError(NO_FOVEA_MESSAGE)
    return segmentation.fovea, disc
