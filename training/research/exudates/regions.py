"""Connected components of a mask, with vectorised statistics per component."""

from functools import cached_property

import cv2
import numpy as np

from monai_bundle.array_types import Mask


class Regions:
    """Each method's `values` has one element per mask pixel, as from `plane[regions.pixel_indices]`."""

    def __init__(self, mask: Mask) -> None:
        label_count, label_map = cv2.connectedComponents(mask.view(np.uint8))
        self.mask = mask
        self.count = label_count - 1
        self.pixel_indices = np.nonzero(mask)
        self._region_indices = label_map[self.pixel_indices].astype(np.intp) - 1
        self.areas = np.bincount(self._region_indices, minlength=self.count)

    @cached_property
    def centroids(self) -> np.ndarray:
        """Shape (regions, 2), as (x, y)."""
        rows, columns = self.pixel_indices
        return np.stack([self.compute_mean(columns), self.compute_mean(rows)], 1)

    def compute_sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._region_indices, values, self.count)

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self.compute_sum(values) / self.areas)

    def compute_variance(self, values: np.ndarray) -> np.ndarray:
        return self.compute_mean((values - self.compute_mean(values)[self._region_indices]) ** 2)

    def compute_max(self, values: np.ndarray) -> np.ndarray:
        maxima = np.full(self.count, -np.inf)
        np.maximum.at(maxima, self._region_indices, values.astype(float))
        return maxima

    def average_plane(self, plane: np.ndarray) -> np.ndarray:
        """Return each region's mean of a full-size `plane`. For a mask, this is the overlap fraction."""
        return self.compute_mean(plane[self.pixel_indices])

    def select_mask(self, is_selected: np.ndarray) -> Mask:
        """Return the mask of the regions for which `is_selected`, of shape (regions,), is True."""
        mask = np.zeros_like(self.mask)
        mask[self.pixel_indices] = is_selected[self._region_indices]
        return mask
