"""Vascular measurements of drawn phantoms with known values."""

import cv2
import numpy as np
import pytest
from pydicom import Dataset

from daemon.analysis.measurements.definitions import MEASUREMENT_DEFINITIONS
from daemon.analysis.measurements.physical_units import add_micrometre_widths, get_pixel_spacing_mm
from daemon.analysis.measurements.summary import MeasurementSet
from daemon.analysis.measurements.vascular import (
    VASCULAR_MEASUREMENTS,
    VesselMasks,
    compute_box_dimension,
    measure_vasculature,
)
from daemon.analysis.measurements.vessel_calibre import compute_central_equivalent
from daemon.results.structured_report import REPORT_ITEM_BY_MEASUREMENT
from monai_bundle.transforms.field_of_view import FieldOfView
from monai_bundle.transforms.geometry import Circle, CropTransform, Point
from storage.domain.result_summary import Measurement

# Phantoms are drawn on the grid, which is half the size of the source. The disc's diameter is 120 grid pixels.
CROP = CropTransform(0, 0, 1664, 1664, (832, 832))
CENTRE = 416 + 416j
POSITIONS = np.arange(832) + 1j * np.arange(832)[:, None]
RADII = np.abs(POSITIONS - CENTRE)
DISC = Circle(CROP.to_source(Point(416, 416)), 240)
OUTLINE = cv2.ellipse2Poly((832, 832), (830, 830), 0, 0, 360, 2).astype(np.float32)
FIELD_OF_VIEW = FieldOfView(Circle(Point(832, 832), 1660), OUTLINE)
EMPTY = np.zeros(CROP.shape, bool)


def draw_line(start, angle_degrees, length, width):
    offsets = (POSITIONS - start) * np.exp(-1j * np.radians(angle_degrees))
    return (offsets.real >= 0) & (offsets.real <= length) & (np.abs(offsets.imag) < width / 2)


def draw_radial_vessels(widths, first_angle_degrees=10):
    angles = first_angle_degrees + np.linspace(0, 360, len(widths), endpoint=False)
    lines = [draw_line(CENTRE, angle, 400, width) for angle, width in zip(angles, widths, strict=True)]
    return np.any(lines, 0) & (RADII > 60)


def measure_phantom(artery, vein=EMPTY, disc=DISC):
    return measure_vasculature(VesselMasks(artery, vein, CROP, FIELD_OF_VIEW, disc), "No disc.")


def test_widths_of_straight_vessels_match_drawn_widths():
    artery_widths, vein_widths = [9, 8, 7, 7, 6, 5, 3], [12, 11, 10, 9, 8, 7, 4]
    values, _ = measure_phantom(draw_radial_vessels(artery_widths), draw_radial_vessels(vein_widths, 35))
    assert values["crae"] == pytest.approx(2 * compute_central_equivalent(artery_widths[:6], 0.88), rel=0.04)
    assert values["crve"] == pytest.approx(2 * compute_central_equivalent(vein_widths[:6], 0.95), rel=0.04)
    for suffix in ("", "_zone_b", "_zone_c"):
        assert values[f"artery_calibre{suffix}"] == pytest.approx(2 * np.mean(artery_widths), rel=0.02)
        assert values[f"vein_calibre{suffix}"] == pytest.approx(2 * np.mean(vein_widths), rel=0.02)
    assert values["artery_tortuosity"] == pytest.approx(1, abs=0.005)
    assert values["vein_tortuosity_zone_c"] == pytest.approx(1, abs=0.005)


def test_calibre_of_vessels_with_a_width_for_each_zone_uses_only_that_zone():
    values, _ = measure_phantom(np.where(RADII < 185, draw_radial_vessels([10] * 4), draw_radial_vessels([5] * 4)))
    assert values["artery_calibre_zone_b"] == pytest.approx(20, rel=0.02)
    assert values["artery_calibre_zone_c"] == pytest.approx((20 * 65 + 10 * 115) / 180, rel=0.02)


@pytest.mark.parametrize("arc_degrees", [60, 120, 180])
def test_tortuosity_of_circular_arc_is_arc_over_chord(arc_degrees):
    half_angle = np.radians(arc_degrees) / 2
    arc = (np.abs(RADII - 250) < 3) & (np.abs(np.angle((POSITIONS - CENTRE) * np.exp(0.4j))) < half_angle)
    values, _ = measure_phantom(EMPTY, arc)
    for name in ("vein_tortuosity", "vein_tortuosity_zone_c"):
        assert values[name] == pytest.approx(half_angle / np.sin(half_angle), rel=0.02)


@pytest.mark.parametrize("daughter_angles", [(-25, 25), (-40, 40), (-50, 50), (0, 70)])
def test_bifurcation_angle_of_drawn_branches_is_angle_between_daughters(daughter_angles):
    mask = EMPTY.copy()
    for angle in (5, 80, 150, 220, 290):
        junction = CENTRE + 200 * np.exp(1j * np.radians(angle))
        mask |= draw_line(junction, angle + 180, 80, 8) | (np.abs(POSITIONS - junction) < 4)
        for daughter_angle in daughter_angles:
            mask |= draw_line(junction, angle + daughter_angle, 80, 6)
    values, _ = measure_phantom(mask)
    for name in ("artery_bifurcation_angle", "artery_bifurcation_angle_zone_c"):
        assert values[name] == pytest.approx(daughter_angles[1] - daughter_angles[0], abs=3)


def test_density_of_parallel_stripes_match_their_spacing():
    phase = POSITIONS.imag % 20
    values, _ = measure_phantom((phase < 3) & (RADII < 415), (phase >= 2) & (phase < 7) & (RADII < 415))
    for suffix in ("", "_zone_c"):
        densities = [values[f"{vessel_type}_density{suffix}"] for vessel_type in ("artery", "vein", "vessel")]
        assert densities == pytest.approx([0.15, 0.25, 0.35], abs=0.004)


def test_fractal_dimension_of_straight_vessel_is_one():
    values, _ = measure_phantom(draw_line(3 + 416j, 0, 826, 7))
    assert values["fractal_dimension"] == values["artery_fractal_dimension"] == pytest.approx(1, abs=0.02)


def test_box_dimension_of_sierpinski_triangle_is_log2_of_three():
    rows, columns = np.nonzero(np.arange(512)[:, None] & np.arange(512) == 0)
    assert compute_box_dimension(columns + 1j * rows, 512) == pytest.approx(np.log2(3))


@pytest.mark.parametrize(
    ("disc", "expected_zones", "expected_reasons"),
    [
        (Circle(CROP.to_source(Point(140, 416)), 240), {"C"}, {"Less than 70% of zone C is in view."}),
        (None, {"B", "C"}, {"No disc."}),
    ],
)
def test_zone_out_of_view_is_missing_with_reason(disc, expected_zones, expected_reasons):
    stripes = (POSITIONS.imag % 40 < 6) & (RADII < 415)
    values, missing = measure_phantom(stripes, stripes, disc)
    names = {name for name, measurement in VASCULAR_MEASUREMENTS.items() if measurement.zone.name in expected_zones}
    assert {missing[name] for name in names} == expected_reasons
    assert "vessel_density" in values
    assert ("crae" in values) == ("B" not in expected_zones)


def test_measurements_with_too_few_vessels_are_missing_with_reason():
    values, missing = measure_phantom(EMPTY)
    assert (values, missing.keys()) == ({}, VASCULAR_MEASUREMENTS.keys())
    _, missing = measure_phantom(draw_radial_vessels([8] * 3))
    assert missing["crae"] == "Too few vessels were found in zone B."
    assert missing["artery_bifurcation_angle"] == "Too few bifurcations were found in the field of view."


@pytest.mark.parametrize(
    ("pixel_spacing", "expected_micrometres"),
    [([0.0075, 0.0075], 150), (None, None), ([1, 1], None), ([0, 0], None), ([0.007, 0.008], None), (0.0075, None)],
)
def test_micrometre_width_is_present_only_with_plausible_pixel_spacing(pixel_spacing, expected_micrometres):
    header = Dataset()
    header.PixelSpacing = pixel_spacing
    in_pixels = MeasurementSet({"crae": Measurement(value=20)}, {"crve": "No veins."})
    measurements = add_micrometre_widths(in_pixels, get_pixel_spacing_mm(header), DISC)
    assert (measurements.get_value("crae"), measurements.get_value("crae_um")) == (20, expected_micrometres)
    assert ("crae_um" in measurements.missing) == (expected_micrometres is None)
    assert measurements.missing["crve_um"] == "No veins."


def test_measurement_definitions_each_have_a_distinct_report_concept():
    assert REPORT_ITEM_BY_MEASUREMENT.keys() == MEASUREMENT_DEFINITIONS.keys()
    assert len({item.concept_name for item in REPORT_ITEM_BY_MEASUREMENT.values()}) == len(MEASUREMENT_DEFINITIONS)
