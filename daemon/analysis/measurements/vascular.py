"""Calibre, tortuosity, density, fractal dimension and bifurcation angle of the vessels, by zone."""

from dataclasses import dataclass
from enum import Enum, StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from daemon.analysis.measurements.centrelines import Centrelines, Positions, trace_centrelines
from daemon.analysis.measurements.vessel_calibre import (
    ARTERY_BRANCHING_COEFFICIENT,
    VEIN_BRANCHING_COEFFICIENT,
    RingWidths,
    measure_central_equivalent,
    measure_ring_widths,
)
from monai_bundle.array_types import Mask
from monai_bundle.transforms.field_of_view import FieldOfView
from monai_bundle.transforms.geometry import Circle, CropTransform

MIN_VISIBLE_ZONE_FRACTION = 0.7
MIN_CENTRELINE_POINTS = 50
MIN_TORTUOSITY_RUN_POINTS = 20
MIN_BIFURCATION_COUNT = 3
BOXES_PER_FIELD_DIAMETER = np.array([8, 16, 32, 64, 128, 256])


class Zone(Enum):
    """The value is the inner and outer radius about the disc's centre, in disc diameters."""

    FIELD = None
    B = (1.0, 1.5)
    C = (1.0, 2.5)

    @property
    def label(self) -> str:
        return "the field of view" if self is Zone.FIELD else f"zone {self.name}"


class VesselType(StrEnum):
    ARTERY = "artery"
    VEIN = "vein"
    ALL = "vessel"


class VascularQuantity(StrEnum):
    CENTRAL_EQUIVALENT = "central_equivalent"
    CALIBRE = "calibre"
    TORTUOSITY = "tortuosity"
    BIFURCATION_ANGLE = "bifurcation_angle"
    DENSITY = "density"
    FRACTAL_DIMENSION = "fractal_dimension"


class VascularMeasurement(NamedTuple):
    quantity: VascularQuantity
    vessel_type: VesselType
    zone: Zone


def _define_measurements() -> dict[str, VascularMeasurement]:
    measurements = {
        "crae": VascularMeasurement(VascularQuantity.CENTRAL_EQUIVALENT, VesselType.ARTERY, Zone.B),
        "crve": VascularMeasurement(VascularQuantity.CENTRAL_EQUIVALENT, VesselType.VEIN, Zone.B),
    }
    for zone, suffix in ((Zone.FIELD, ""), (Zone.B, "_zone_b"), (Zone.C, "_zone_c")):
        # Zone B is too narrow for any quantity but the calibre.
        for quantity in [VascularQuantity.CALIBRE] if zone is Zone.B else list(VascularQuantity)[1:]:
            for vessel_type in (VesselType.ARTERY, VesselType.VEIN):
                measurements[f"{vessel_type}_{quantity}{suffix}"] = VascularMeasurement(quantity, vessel_type, zone)
        if zone is not Zone.B:
            for name, quantity in (
                ("vessel_density", VascularQuantity.DENSITY),
                ("fractal_dimension", VascularQuantity.FRACTAL_DIMENSION),
            ):
                measurements[name + suffix] = VascularMeasurement(quantity, VesselType.ALL, zone)
    return measurements


VASCULAR_MEASUREMENTS = _define_measurements()
MICROMETRE_NAME_BY_WIDTH = {
    name: f"{name}_um"
    for name, measurement in VASCULAR_MEASUREMENTS.items()
    if measurement.quantity in (VascularQuantity.CENTRAL_EQUIVALENT, VascularQuantity.CALIBRE)
}
"""A width in micrometres has its own name, so that no column of a table mixes units."""


@dataclass(frozen=True)
class VesselMasks:
    """The masks are on the grid of `crop`. `field_of_view` and `disc` are in source pixels."""

    artery: Mask
    vein: Mask
    crop: CropTransform
    field_of_view: FieldOfView
    disc: Circle | None

    @cached_property
    def ring_widths(self) -> dict[VesselType, RingWidths]:
        """The widths in zone B, for the central equivalents and the artery-vein ratio. Empty without `disc`."""
        if self.disc is None:
            return {}
        vessel_types = (VesselType.ARTERY, VesselType.VEIN)
        return {key: measure_ring_widths(self.get_mask(key), self.crop, self.disc) for key in vessel_types}

    def get_mask(self, vessel_type: VesselType) -> Mask:
        if vessel_type is VesselType.ALL:
            return self.artery | self.vein
        return self.artery if vessel_type is VesselType.ARTERY else self.vein


class _ZoneView(NamedTuple):
    region: Mask
    skeletons: dict[VesselType, Positions]
    """The skeleton pixels in `region`."""


def measure_vasculature(masks: VesselMasks, no_disc_message: str) -> tuple[dict[str, float], dict[str, str]]:
    """Return the values of VASCULAR_MEASUREMENTS by name, and the reason for each that is absent.

    Widths are in source pixels, and angles in degrees.
    """
    region_by_zone, reason_by_zone = _create_zone_masks(masks, no_disc_message)
    centrelines = {VesselType.ARTERY: trace_centrelines(masks.artery), VesselType.VEIN: trace_centrelines(masks.vein)}
    view_by_zone = {zone: _create_zone_view(region, centrelines) for zone, region in region_by_zone.items()}
    values = {}
    missing = {}
    for name, measurement in VASCULAR_MEASUREMENTS.items():
        if measurement.zone in reason_by_zone:
            missing[name] = reason_by_zone[measurement.zone]
        elif (value := _compute_value(measurement, masks, centrelines, view_by_zone[measurement.zone])) is None:
            is_angle = measurement.quantity is VascularQuantity.BIFURCATION_ANGLE
            subject = "bifurcations" if is_angle else "vessels"
            missing[name] = f"Too few {subject} were found in {measurement.zone.label}."
        else:
            values[name] = value
    return values, missing


def compute_box_dimension(positions: Positions, field_diameter: float) -> float:
    """Return the slope of the log count of occupied boxes against the log of BOXES_PER_FIELD_DIAMETER."""
    x, y = ((coordinates - coordinates.min()) / field_diameter for coordinates in (positions.real, positions.imag))
    box_counts = []
    for scale in BOXES_PER_FIELD_DIAMETER:
        rows, columns = (y * scale).astype(np.intp), (x * scale).astype(np.intp)
        box_counts.append(np.count_nonzero(np.bincount(rows * (columns.max() + 1) + columns)))
    return float(np.polyfit(np.log(BOXES_PER_FIELD_DIAMETER), np.log(box_counts), 1)[0])


def _create_zone_masks(masks: VesselMasks, no_disc_message: str) -> tuple[dict[Zone, Mask], dict[Zone, str]]:
    """Return the visible part of each measurable zone on the grid, and the reason for each other zone."""
    crop, disc = masks.crop, masks.disc
    region_by_zone = {Zone.FIELD: masks.field_of_view.create_mask(crop) > 0}
    if disc is None:
        return region_by_zone, dict.fromkeys((Zone.B, Zone.C), no_disc_message)
    centre = crop.to_grid(disc.centre)
    row_count, column_count = crop.shape
    offsets_y = (np.arange(row_count, dtype=np.float32) - centre.y) * (crop.height / row_count / disc.diameter)
    offsets_x = (np.arange(column_count, dtype=np.float32) - centre.x) * (crop.width / column_count / disc.diameter)
    squared_radii = offsets_y[:, None] ** 2 + offsets_x**2
    reason_by_zone = {}
    for zone in (Zone.B, Zone.C):
        inner_radius, outer_radius = zone.value
        region = (squared_radii >= inner_radius**2) & (squared_radii <= outer_radius**2) & region_by_zone[Zone.FIELD]
        zone_area = np.pi * (outer_radius**2 - inner_radius**2) * disc.diameter**2 / crop.pixel_area
        if np.count_nonzero(region) >= MIN_VISIBLE_ZONE_FRACTION * zone_area:
            region_by_zone[zone] = region
        else:
            reason_by_zone[zone] = f"Less than {MIN_VISIBLE_ZONE_FRACTION:.0%} of {zone.label} is in view."
    return region_by_zone, reason_by_zone


def _create_zone_view(region: Mask, centrelines: dict[VesselType, Centrelines]) -> _ZoneView:
    skeletons = {key: tree.skeleton[_sample_mask(region, tree.skeleton)] for key, tree in centrelines.items()}
    return _ZoneView(region, skeletons | {VesselType.ALL: np.concatenate(list(skeletons.values()))})


def _compute_value(
    measurement: VascularMeasurement, masks: VesselMasks, centrelines: dict[VesselType, Centrelines], view: _ZoneView
) -> float | None:
    """Return None if the zone contains too few vessels."""
    quantity, vessel_type, _ = measurement
    region = view.region
    skeleton = view.skeletons[vessel_type]
    if len(skeleton) < MIN_CENTRELINE_POINTS:
        return None
    source_pixels_per_grid_pixel = float(np.sqrt(masks.crop.pixel_area))
    match quantity:
        case VascularQuantity.CENTRAL_EQUIVALENT:
            is_artery = vessel_type is VesselType.ARTERY
            coefficient = ARTERY_BRANCHING_COEFFICIENT if is_artery else VEIN_BRANCHING_COEFFICIENT
            ring_widths = masks.ring_widths[vessel_type]
            return measure_central_equivalent(ring_widths, masks.disc, coefficient) if masks.disc else None
        case VascularQuantity.CALIBRE:
            width = _compute_mean_width(centrelines[vessel_type], region)
            return None if width is None else width * source_pixels_per_grid_pixel
        case VascularQuantity.TORTUOSITY:
            return _compute_tortuosity(centrelines[vessel_type], region)
        case VascularQuantity.BIFURCATION_ANGLE:
            tree = centrelines[vessel_type]
            angles = tree.bifurcation_angles_degrees[_sample_mask(region, tree.bifurcations)]
            return float(angles.mean()) if len(angles) >= MIN_BIFURCATION_COUNT else None
        case VascularQuantity.DENSITY:
            mask = masks.get_mask(vessel_type)
            return float(np.count_nonzero(mask & region) / np.count_nonzero(region))
        case VascularQuantity.FRACTAL_DIMENSION:
            return compute_box_dimension(skeleton, masks.field_of_view.circle.diameter / source_pixels_per_grid_pixel)


def _sample_mask(mask: Mask, positions: Positions) -> Mask:
    return mask[np.rint(positions.imag).astype(np.intp), np.rint(positions.real).astype(np.intp)]


def _select_steps(centrelines: Centrelines, region: Mask) -> Mask:
    """Return, for each pair of consecutive points, whether both are in `region` and in one segment."""
    is_inside = _sample_mask(region, centrelines.points)
    return np.asarray(is_inside[1:] & is_inside[:-1] & (np.diff(centrelines.segment_indices) == 0))


def _compute_mean_width(centrelines: Centrelines, region: Mask) -> float | None:
    """Return the length-weighted mean width, in grid pixels."""
    is_selected = _select_steps(centrelines, region)
    if np.count_nonzero(is_selected) < MIN_CENTRELINE_POINTS:
        return None
    step_lengths = np.abs(np.diff(centrelines.points))
    return float(np.average(centrelines.widths[1:][is_selected], weights=step_lengths[is_selected]))


def _compute_tortuosity(centrelines: Centrelines, region: Mask) -> float | None:
    """Return the total arc length divided by the total chord length, over the parts of segments in `region`."""
    is_selected = _select_steps(centrelines, region)
    runs = np.flatnonzero(np.diff(is_selected, prepend=False, append=False)).reshape(-1, 2)
    starts, ends = runs[runs[:, 1] - runs[:, 0] >= MIN_TORTUOSITY_RUN_POINTS].T
    if (ends - starts).sum() < MIN_CENTRELINE_POINTS:
        return None
    points = centrelines.points
    arc_lengths = np.cumsum(np.abs(np.diff(points, prepend=points[0])))
    return float((arc_lengths[ends] - arc_lengths[starts]).sum() / np.abs(points[ends] - points[starts]).sum())
