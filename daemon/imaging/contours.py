"""Converts a binary SEG into polygons, which stay sharp at any zoom, and selects its regions of interest."""

from collections.abc import Collection
from dataclasses import dataclass

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from monai_bundle.structures import DISC, LESIONS, STRUCTURES, Structure
from storage.dicom.seg_frames import iterate_binary_masks

SIMPLIFICATION_TOLERANCE_PIXELS = 0.7
MAX_UNSIMPLIFIED_VERTICES = 12
MAX_REGIONS_PER_LABEL = 2
MIN_REGION_SEPARATION = 0.1
"""As a fraction of the image's shorter side. Closer regions appear in the same zoomed view."""


@dataclass(frozen=True)
class RegionOfInterest:
    """A target of the viewer's region navigation. The centre and size are in source pixels."""

    label: str
    x: float
    y: float
    size: float


class Contours(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)

    polygons: dict[str, list[list[int]]]
    """By label. Each is [x0, y0, x1, y1, ...] through the centres of boundary pixels, for an even-odd fill."""
    outer_indices: dict[str, list[int]] = Field(serialization_alias="outerIndices")
    """By lesion label. For each polygon, the index of the outer polygon of its lesion, which differs for a hole."""
    regions: list[RegionOfInterest] = Field(serialization_alias="stops")
    """Lesions first, then the optic disc."""


def trace_contours(seg_content: bytes, structures: Collection[Structure] = STRUCTURES) -> Contours:
    polygons = {}
    outer_indices = {}
    regions = []
    for label, mask in iterate_binary_masks(seg_content):
        if label not in (structure.label for structure in structures):
            continue
        is_lesion = label in (lesion.label for lesion in LESIONS)
        mode = cv2.RETR_CCOMP if is_lesion else cv2.RETR_LIST
        contours, hierarchy = cv2.findContours(mask, mode, cv2.CHAIN_APPROX_SIMPLE)
        if is_lesion:
            parents = np.reshape(hierarchy, (-1, 4))[:, 3].tolist() if contours else []
            outer_indices[label] = [index if parent < 0 else parent for index, parent in enumerate(parents)]
        polygons[label] = [_simplify_contour(contour) for contour in contours]
        if is_lesion or label == DISC.label:
            candidates = [_create_region(label, *cv2.boundingRect(contour)) for contour in contours]
            regions += select_separated_regions(sorted(candidates, key=lambda region: -region.size), min(mask.shape))
    regions.sort(key=lambda region: region.label == DISC.label)
    return Contours(polygons=polygons, outer_indices=outer_indices, regions=regions)


def select_separated_regions(candidates: list[RegionOfInterest], shorter_side: int) -> list[RegionOfInterest]:
    """Greedily select up to MAX_REGIONS_PER_LABEL regions that are more than MIN_REGION_SEPARATION apart."""
    min_distance = MIN_REGION_SEPARATION * shorter_side
    selected: list[RegionOfInterest] = []
    for region in candidates:
        if len(selected) == MAX_REGIONS_PER_LABEL:
            break
        if all(np.hypot(region.x - other.x, region.y - other.y) > min_distance for other in selected):
            selected.append(region)
    return selected


def _simplify_contour(contour: cv2.typing.MatLike) -> list[int]:
    if len(contour) > MAX_UNSIMPLIFIED_VERTICES:
        contour = cv2.approxPolyDP(contour, SIMPLIFICATION_TOLERANCE_PIXELS, closed=True)
    coordinates: list[int] = np.asarray(contour, np.int32).ravel().tolist()
    return coordinates


def _create_region(label: str, left: int, top: int, width: int, height: int) -> RegionOfInterest:
    return RegionOfInterest(label, left + (width - 1) / 2, top + (height - 1) / 2, max(width, height))
