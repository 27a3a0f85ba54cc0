"""Counts, areas and distances of lesions. Every mask is on the grid of the `crop` that is passed with it."""

from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from monai_bundle.array_types import Mask
from monai_bundle.transforms.geometry import Circle, CropTransform, Point

WHOLE_FIELD = ""
QUADRANTS = tuple(map(" ".join, product(("superior", "inferior"), ("nasal", "temporal"))))


class LesionTotals(NamedTuple):
    lesion_count: int
    area_pixels: int
    """In source pixels."""


def count_lesions(mask: Mask, crop: CropTransform, fovea: Point | None, disc: Circle | None) -> dict[str, LesionTotals]:
    """Return the totals for WHOLE_FIELD and, if `fovea` and `disc` are given, for each of QUADRANTS.

    The quadrants meet at the fovea, and the nasal side contains the disc. A lesion is assigned by its centroid.
    """
    areas_by_quadrant: dict[str, list[int]] = {WHOLE_FIELD: []}
    if fovea and disc:
        areas_by_quadrant |= {quadrant: [] for quadrant in QUADRANTS}
    for area, x, y in _measure_regions(mask):
        areas_by_quadrant[WHOLE_FIELD].append(area)
        if fovea and disc:
            centroid = crop.to_source(Point(x, y))
            is_temporal = (centroid.x > fovea.x) != (disc.centre.x > fovea.x)
            areas_by_quadrant[QUADRANTS[2 * int(centroid.y > fovea.y) + int(is_temporal)]].append(area)
    return {
        quadrant: LesionTotals(len(areas), round(sum(areas) * crop.pixel_area))
        for quadrant, areas in areas_by_quadrant.items()
    }


def compute_nearest_distance(mask: Mask, crop: CropTransform, source_point: Point) -> float | None:
    """Return the distance from `source_point` to the nearest mask pixel, in source pixels. None if it is empty."""
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    if not rows.size:
        return None
    origin = crop.to_grid(source_point)
    offset_y = (rows - origin.y) * crop.height / mask.shape[0]
    offset_x = (columns - origin.x) * crop.width / mask.shape[1]
    return float(np.hypot(offset_y, offset_x).min())


def _measure_regions(mask: Mask) -> list[tuple[int, float, float]]:
    """Return each region's area and centroid (x, y). On a sparse mask it is faster than OpenCV's own statistics."""
    flat_indices = np.flatnonzero(mask)
    if not flat_indices.size:
        return []
    region_indices = cv2.connectedComponents(mask.view(np.uint8))[1].ravel()[flat_indices].astype(np.intp) - 1
    areas = np.bincount(region_indices)
    mean_rows, mean_columns = (
        np.bincount(region_indices, coordinates) / areas for coordinates in np.divmod(flat_indices, mask.shape[1])
    )
    return list(zip(areas.tolist(), mean_columns, mean_rows, strict=True))
