"""Measurements of synthetic phantoms with known dimensions."""

import cv2
import numpy as np
import pytest

from daemon.analysis.measurements.summary import NO_DISC_MESSAGE, compute_measurements
from daemon.analysis.measurements.vascular import VASCULAR_MEASUREMENTS, Zone
from daemon.analysis.measurements.vessel_calibre import compute_central_equivalent
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.postprocessing.disc_validation import find_disc_defect
from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.structures import ARTERY, CUP, DISC, HAEMORRHAGE, HARD_EXUDATE, STRUCTURES, VEIN
from monai_bundle.transforms.field_of_view import FieldOfView
from monai_bundle.transforms.geometry import Circle, CropTransform, Point

# Phantoms are drawn on the grid, which is half the size of the source.
CROP = CropTransform(0, 0, 2000, 2000, (1000, 1000))
ROWS, COLUMNS = np.indices(CROP.shape)
ZEROS = np.zeros(CROP.shape, np.uint8)
DISC_CIRCLE = Circle(CROP.to_source(Point(300, 500)), 300)
FOVEA = CROP.to_source(Point(700, 500))


def draw_ellipse(x, y, width, height):
    return ((COLUMNS - x) / width) ** 2 + ((ROWS - y) / height) ** 2 < 0.25


WHOLE_DISC = draw_ellipse(300, 500, 150, 150)


def draw_radial_vessels(widths, first_angle):
    mask = np.zeros(CROP.shape, bool)
    for index, width in enumerate(widths):
        angle = first_angle + index * 2 * np.pi / len(widths)
        axial_offset = (COLUMNS - 300) * np.cos(angle) + (ROWS - 500) * np.sin(angle)
        lateral_offset = (ROWS - 500) * np.cos(angle) - (COLUMNS - 300) * np.sin(angle)
        mask |= (axial_offset > 0) & (np.abs(lateral_offset) < width / 2)
    return mask


def measure_phantom(masks, disc=DISC_CIRCLE, fovea=FOVEA, cup_to_disc_interval=None):
    predictions = {}
    for structure in STRUCTURES:
        mask = masks.get(structure, WHOLE_DISC if structure == DISC else ZEROS).astype(np.uint8)
        predictions[structure] = LabelPrediction(CROP, mask * 255, ZEROS, ZEROS, 0.5, mask * 255)
    outline = cv2.ellipse2Poly((1000, 1000), (990, 990), 0, 0, 360, 5).astype(np.float32)
    field_of_view = FieldOfView(Circle(Point(1000, 1000), 1980), outline)
    features = np.zeros(1, np.float32)
    defect = find_disc_defect(predictions[DISC], field_of_view) if DISC in masks else None
    segmentation = Segmentation(
        (2000, 2000), field_of_view, predictions, None if defect else disc, fovea, features, defect
    )
    return compute_measurements(segmentation, cup_to_disc_interval)


def test_cup_to_disc_is_vertical_and_has_only_a_fitted_interval():
    masks = {DISC: draw_ellipse(300, 500, 140, 160), CUP: draw_ellipse(300, 500, 110, 64)}
    ratio = measure_phantom(masks, cup_to_disc_interval=(-0.5, 0.1)).values["cup_to_disc"]
    assert (ratio.value, ratio.low, ratio.high) == pytest.approx((0.4, 0, 0.5), abs=0.01)
    assert measure_phantom(masks).values["cup_to_disc"].low is None


def test_central_equivalent_of_six_widths_pairs_widest_with_narrowest():
    # The pairs (100, 60), (90, 70) and (80, 75) give 102.62, 100.34 and 96.50. The outer two give 123.96.
    assert compute_central_equivalent([100, 90, 80, 75, 70, 60], 0.88) == pytest.approx(140.34, abs=0.02)


@pytest.mark.parametrize("artery_width", [7, 9, 12])
def test_avr_with_seven_vessels_uses_six_widest(artery_width):
    artery_widths = [artery_width] * 6 + [3]
    vein_widths = [12, 14, 10, 12, 13, 11, 3]
    expected = compute_central_equivalent(artery_widths[:6], 0.88) / compute_central_equivalent(vein_widths[:6], 0.95)
    masks = {ARTERY: draw_radial_vessels(artery_widths, 0.1), VEIN: draw_radial_vessels(vein_widths, 0.55)}
    assert measure_phantom(masks).get_value("avr") == pytest.approx(expected, abs=0.03)


def test_lesions_with_both_landmarks_are_counted_by_quadrant_in_source_pixels():
    haemorrhages = draw_ellipse(800, 400, 20, 20) | draw_ellipse(850, 300, 20, 20) | draw_ellipse(600, 700, 40, 40)
    measurements = measure_phantom({HAEMORRHAGE: haemorrhages, HARD_EXUDATE: draw_ellipse(700, 410, 30, 30)})
    suffixes = ("", "_superior_temporal", "_inferior_nasal", "_superior_nasal", "_inferior_temporal")
    assert [measurements.get_value(f"haemorrhage_count{suffix}") for suffix in suffixes] == [3, 2, 1, 0, 0]
    assert measurements.get_value("haemorrhage_area_inferior_nasal") == pytest.approx(np.pi * 40**2, rel=0.02)
    assert measurements.get_value("exudate_to_fovea") == pytest.approx(0.5, abs=0.01)


def test_measurements_without_disc_are_missing_with_reason():
    measurements = measure_phantom({HARD_EXUDATE: draw_ellipse(700, 410, 30, 30)}, disc=None)
    expected_names = ("cup_to_disc", "avr", "exudate_to_fovea", "quadrants")
    zone_names = (name for name, measurement in VASCULAR_MEASUREMENTS.items() if measurement.zone is not Zone.FIELD)
    names_without_disc = {name for name, reason in measurements.missing.items() if reason == NO_DISC_MESSAGE}
    assert names_without_disc == {*expected_names, *zone_names}
    assert measurements.get_value("hard_exudate_count") == 1


@pytest.mark.parametrize(
    ("disc_mask", "expected_text"),
    [
        (draw_ellipse(20, 500, 150, 150) & draw_ellipse(500, 500, 990, 990), "edge"),
        (draw_ellipse(60, 500, 150, 150) & draw_ellipse(500, 500, 990, 990), "edge"),
        (draw_ellipse(300, 500, 25, 25), "implausible"),
    ],
    ids=["half visible", "clipped", "speck"],
)
def test_measurements_with_unusable_disc_are_missing_with_reason(disc_mask, expected_text):
    measurements = measure_phantom({DISC: disc_mask, HARD_EXUDATE: draw_ellipse(700, 410, 30, 30)})
    for name in ("cup_to_disc", "avr", "exudate_to_fovea", "quadrants"):
        assert expected_text in measurements.missing[name]
