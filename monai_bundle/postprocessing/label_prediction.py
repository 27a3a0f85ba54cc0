"""The probability and uncertainty maps of one label, and the masks derived from them."""

from __future__ import annotations  # Training also runs on Python 3.12.

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from monai_bundle.array_types import Mask, Uint8Map
from monai_bundle.manifest import IDENTITY_CALIBRATION, PlattParameters
from monai_bundle.transforms.geometry import CropTransform

MIN_CALIBRATED_LEVEL = 13
"""Probability 0.05 as uint8. Sums exclude lower levels, or the background would outweigh the structure."""
MIN_CONFIDENT_PEAK = 0.95
MIN_CONFIDENT_AREA_PIXELS = 150
"""In grid pixels."""


def apply_platt_scaling(probability: Uint8Map, parameters: PlattParameters, strength: float = 1) -> Uint8Map:
    """Return sigmoid(scale * logit(probability) + bias), computed with a lookup table.

    Args:
        strength: Interpolates from the identity (0) to the full calibration (1).
    """
    scale = parameters.scale**strength
    bias = parameters.bias * strength
    levels = np.arange(256, dtype=np.float64)
    positive_weight = levels**scale * np.exp(bias)
    negative_weight = (255 - levels) ** scale
    lookup_table = np.round(255 * positive_weight / (positive_weight + negative_weight))
    # The parameters are not fitted to the lowest levels. Those are only capped, so that the table stays monotonic.
    lookup_table[:MIN_CALIBRATED_LEVEL] = np.minimum(levels[:MIN_CALIBRATED_LEVEL], lookup_table[MIN_CALIBRATED_LEVEL])
    return np.asarray(cv2.LUT(probability, lookup_table.astype(np.uint8)), np.uint8)


def _dilate_map(levels: Uint8Map) -> Uint8Map:
    return np.asarray(cv2.dilate(levels, np.ones((3, 3), np.uint8)), np.uint8)


class ConnectedRegions(NamedTuple):
    """The 8-connected regions of a mask. Index 0 is the background, with area 0."""

    label_map: np.ndarray
    """Shape (rows, columns): the region index of each pixel."""
    areas: np.ndarray
    """The pixel count of each region."""
    peaks: np.ndarray
    """The maximum probability of each region, from 0 to 1."""


@dataclass(frozen=True)
class LabelPrediction:
    """Every map is on the grid of `crop`. `BranchOutput` documents their encodings."""

    crop: CropTransform
    probability: Uint8Map
    epistemic: Uint8Map
    aleatoric: Uint8Map
    threshold: float
    decision_map: Uint8Map
    """The mask is where this exceeds `threshold`. For arteries and veins it is the vessel probability."""
    region_mask: Uint8Map | None = None
    """The mask is restricted to where this exceeds 127."""
    error_calibration: PlattParameters = IDENTITY_CALIBRATION
    high_resolution_calibration: PlattParameters = IDENTITY_CALIBRATION

    @cached_property
    def mask(self) -> Mask:
        return self._apply_threshold(self.decision_map, self.region_mask)

    @cached_property
    def regions(self) -> ConnectedRegions:
        label_count, label_map = cv2.connectedComponents(self.mask.view(np.uint8))
        pixel_labels = label_map[self.mask].astype(np.intp)
        peaks = np.zeros(label_count, np.uint8)
        np.maximum.at(peaks, pixel_labels, self.probability[self.mask])
        return ConnectedRegions(label_map, np.bincount(pixel_labels, minlength=label_count), peaks / 255)

    @property
    def has_confident_region(self) -> bool:
        """Whether one region reaches both MIN_CONFIDENT_PEAK and MIN_CONFIDENT_AREA_PIXELS.

        It tests the decision map, because a large false positive raises the calibrated probability of all lesions.
        """
        label_map, areas, _ = self.regions
        is_confident = self.mask & (self.decision_map >= 255 * MIN_CONFIDENT_PEAK)
        return bool((areas[label_map[is_confident]] >= MIN_CONFIDENT_AREA_PIXELS).any())

    @property
    def high_resolution_weight(self) -> float:
        """From 0 for a source no finer than the grid, to 1 for a source with at least twice as many pixels."""
        return float(np.clip(self.crop.pixel_area - 1, 0, 1))

    def compute_source_mask(self, source_shape: tuple[int, int]) -> Mask:
        """Return the mask on the source pixels. It is thresholded after resizing, for smooth edges."""
        source_mask = np.zeros(source_shape, np.bool_)
        grid_maps = [self.decision_map] if self.region_mask is None else [self.decision_map, self.region_mask]
        # A source pixel in the mask has a grid neighbour above each threshold, which need not be the same neighbour.
        support = self._apply_threshold(_dilate_map(self.decision_map), self.region_mask)
        self.crop.map_to_source(self._apply_threshold, grid_maps, support, source_mask)
        return source_mask

    def compute_crop_mask(self) -> Mask:
        """Return the mask on the source pixels of the crop."""
        rows, columns = self.crop.source_slices
        return self.compute_source_mask((rows.stop, columns.stop))[rows, columns]

    def compute_crop_probability(self) -> Uint8Map:
        """Return the calibrated probability on the source pixels of the crop."""
        probability = self.crop.resize_to_crop(self.probability)
        return apply_platt_scaling(probability, self.high_resolution_calibration, self.high_resolution_weight)

    def compute_error_probability(self) -> Uint8Map:
        """Return the calibrated probability that the mask is wrong at each pixel."""
        # XOR with 255 gives 255 - probability inside the mask.
        error_probability = self.probability ^ (self.mask.view(np.uint8) * np.uint8(255))
        return apply_platt_scaling(error_probability, self.error_calibration)

    def compute_expected_dice_terms(self) -> tuple[float, float]:
        """Return the numerator and denominator of the mask's expected Dice coefficient, in grid pixels."""
        expected_area = float(self.probability[self.probability >= MIN_CALIBRATED_LEVEL].sum()) / 255
        return 2 * float(self.probability[self.mask].sum()) / 255, expected_area + np.count_nonzero(self.mask)

    def restrict_to(self, retained_mask: Mask) -> LabelPrediction:
        """Return a copy whose mask is limited to `retained_mask`, dilated by one pixel."""
        # With the dilation, the threshold still determines the edge of a retained region.
        return replace(self, region_mask=_dilate_map(retained_mask.view(np.uint8) * np.uint8(255)))

    def keep_confident_regions(self, min_peak: float) -> LabelPrediction:
        """Return a copy without the regions whose maximum probability is below `min_peak`."""
        label_map, _, peaks = self.regions
        retained_mask = self.mask.copy()
        retained_mask[self.mask] = peaks[label_map[self.mask]] >= min_peak
        return self.restrict_to(retained_mask)

    def keep_strongest_region(self, weights: Uint8Map | None = None) -> LabelPrediction:
        """Return a copy with only the region that has the largest sum of `weights`, by default the probability."""
        label_map = self.regions.label_map
        weights = self.probability if weights is None else weights
        region_sums = np.bincount(label_map[self.mask], weights[self.mask], minlength=1)
        return self.restrict_to((label_map == region_sums.argmax()) & self.mask)

    def _apply_threshold(self, decision_map: Uint8Map, region_mask: Uint8Map | None = None) -> Mask:
        mask = decision_map > int(self.threshold * 255)
        return mask if region_mask is None else mask & (region_mask > 127)
