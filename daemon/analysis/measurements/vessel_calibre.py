"""The central retinal equivalents and their ratio, by the revised formulas of Knudtson et al. (2003)."""

import cv2
import numpy as np

from monai_bundle.array_types import Mask
from monai_bundle.transforms.geometry import Circle, CropTransform

ARTERY_BRANCHING_COEFFICIENT = 0.88
VEIN_BRANCHING_COEFFICIENT = 0.95
MIN_VESSEL_COUNT = 2
MIN_EQUIVALENT_VESSEL_COUNT = 4
"""Fewer vessels understate a central equivalent too much. In the ratio, that error cancels."""
MAX_VESSEL_COUNT = 6
RING_RADII_DISC_DIAMETERS = np.linspace(1.0, 1.5, 11)
"""The measurement zone extends from 0.5 to 1 disc diameter beyond the disc margin."""
RING_ANGLES = np.linspace(0, 2 * np.pi, 2000, endpoint=False)
ZONE_DISC_DIAMETER_PIXELS = 200
"""The zone is upsampled until the disc has this diameter, so that widths have sub-pixel resolution on the grid."""
ZONE_SIZE_PIXELS = int(2 * 1.6 * ZONE_DISC_DIAMETER_PIXELS)

type RingWidths = list[list[float]]


def compute_artery_vein_ratio(artery: RingWidths, vein: RingWidths) -> float | None:
    """Return the mean over the rings of the ratio of the central equivalents.

    Returns:
        None unless more than half of the rings cross MIN_VESSEL_COUNT arteries and as many veins.
    """
    ratios = []
    for artery_widths, vein_widths in zip(artery, vein, strict=True):
        # A central equivalent increases with the number of vessels, so both use the same number.
        vessel_count = min(len(artery_widths), len(vein_widths), MAX_VESSEL_COUNT)
        if vessel_count >= MIN_VESSEL_COUNT:
            artery_equivalent = compute_central_equivalent(artery_widths[:vessel_count], ARTERY_BRANCHING_COEFFICIENT)
            vein_equivalent = compute_central_equivalent(vein_widths[:vessel_count], VEIN_BRANCHING_COEFFICIENT)
            ratios.append(artery_equivalent / vein_equivalent)
    return float(np.mean(ratios)) if 2 * len(ratios) > len(RING_RADII_DISC_DIAMETERS) else None


def measure_central_equivalent(ring_widths: RingWidths, disc: Circle, branching_coefficient: float) -> float | None:
    """Return the median over the rings of the central equivalent of the widest vessels, in source pixels.

    Returns:
        None unless more than half of the rings cross MIN_EQUIVALENT_VESSEL_COUNT vessels.
    """
    equivalents = [
        compute_central_equivalent(widths[:MAX_VESSEL_COUNT], branching_coefficient)
        for widths in ring_widths
        if len(widths) >= MIN_EQUIVALENT_VESSEL_COUNT
    ]
    if 2 * len(equivalents) <= len(RING_RADII_DISC_DIAMETERS):
        return None
    return float(np.median(equivalents)) * disc.diameter / ZONE_DISC_DIAMETER_PIXELS


def compute_central_equivalent(widths: list[float], branching_coefficient: float) -> float:
    """Estimate the width of the central vessel by repeatedly combining the widest with the narrowest."""
    while len(widths) > 1:
        widths = sorted(widths)
        pair_count = len(widths) // 2
        combined_widths = [
            branching_coefficient * float(np.hypot(widths[index], widths[-1 - index])) for index in range(pair_count)
        ]
        widths = combined_widths + widths[pair_count : len(widths) - pair_count]
    return widths[0]


def measure_ring_widths(mask: Mask, crop: CropTransform, disc: Circle) -> RingWidths:
    """Return, for each ring, the widths in zone pixels of the vessels that cross it, in descending order."""
    centre = crop.to_grid(disc.centre)
    source_pixels_per_zone_pixel = disc.diameter / ZONE_DISC_DIAMETER_PIXELS
    scale_x, scale_y = source_pixels_per_zone_pixel * np.array(mask.shape[::-1]) / (crop.width, crop.height)
    zone_to_grid = np.array(
        [
            [scale_x, 0, centre.x - scale_x * ZONE_SIZE_PIXELS / 2],
            [0, scale_y, centre.y - scale_y * ZONE_SIZE_PIXELS / 2],
        ]
    )
    zone = cv2.warpAffine(
        mask.view(np.uint8) * np.uint8(255),
        zone_to_grid,
        (ZONE_SIZE_PIXELS, ZONE_SIZE_PIXELS),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
    )
    distance_map = cv2.distanceTransform((zone > 127).view(np.uint8), cv2.DIST_L2, 5)
    offsets = (np.outer(RING_RADII_DISC_DIAMETERS, function(RING_ANGLES)) for function in (np.sin, np.cos))
    rows, columns = (
        np.round(ZONE_SIZE_PIXELS / 2 + ZONE_DISC_DIAMETER_PIXELS * offset).astype(int) for offset in offsets
    )
    return [_find_crossing_widths(profile) for profile in distance_map[rows, columns]]


def _find_crossing_widths(profile: np.ndarray) -> list[float]:
    """Return twice the maximum of each non-zero run in a circular distance `profile`, in descending order."""
    profile = np.roll(profile, -int(profile.argmin()))
    run_starts = np.flatnonzero((profile[:-1] == 0) & (profile[1:] > 0))
    return sorted((2 * np.maximum.reduceat(profile, run_starts)).tolist(), reverse=True)
