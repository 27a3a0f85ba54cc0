"""Measures image quality, and decides whether a photograph is gradable."""

import cv2
import numpy as np

from monai_bundle.array_types import RgbImage
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.structures import ARTERY, VEIN
from monai_bundle.transforms.geometry import resize_image
from storage.domain.result_summary import QualityMetrics

# Limits on the fields of QualityMetrics, in their units.
MIN_BRIGHTNESS = 16
MIN_CONTRAST = 0.008
MIN_VESSEL_LENGTH = 5.5
MAX_SATURATED_FRACTION = 0.3
MAX_FUNDUS_TEXTURE_SCORE = 0.11

MIN_SATURATED_LEVEL = 250
THUMBNAIL_SIZE = 128


def find_quality_defect(quality: QualityMetrics, *, is_ungradable: bool | None = None) -> str | None:
    """Return why the photograph is ungradable, as a phrase such as "too dark". None if it is gradable.

    Args:
        is_ungradable: The classifiers' decision, if the bundle has any. The limits on the metrics apply as well,
            because the classifiers pass some evenly washed-out photographs.
    """
    if quality.brightness < MIN_BRIGHTNESS:
        return "too dark"
    if quality.vessel_length < MIN_VESSEL_LENGTH:
        return "too blurred or obscured"
    if quality.saturated_fraction > MAX_SATURATED_FRACTION or quality.contrast < MIN_CONTRAST:
        return "too washed out"
    return "too blurred or obscured" if is_ungradable else None


def is_in_distribution(quality: QualityMetrics) -> bool:
    """Return whether the aperture and the texture resemble those of the training photographs."""
    return quality.round_field and quality.texture_score <= MAX_FUNDUS_TEXTURE_SCORE


def measure_quality(pixels: RgbImage, segmentation: Segmentation) -> QualityMetrics:
    """Compute the metrics on the grid of the vessel branch."""
    vessel_mask = (segmentation.predictions[ARTERY].mask | segmentation.predictions[VEIN].mask).view(np.uint8)
    crop = segmentation.predictions[ARTERY].crop
    grid_image = cv2.resize(pixels[crop.source_slices], crop.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    fov_mask = segmentation.field_of_view.create_mask(crop)
    foreground_values = grid_image[::4, ::4][fov_mask[::4, ::4] > 0]
    green = np.ascontiguousarray(grid_image[..., 1])
    vessel_margin = cv2.dilate(vessel_mask, np.ones((7, 7), np.uint8)) - vessel_mask
    green_difference = cv2.mean(green, cv2.bitwise_and(vessel_margin, fov_mask))[0] - cv2.mean(green, vessel_mask)[0]
    return QualityMetrics(
        brightness=float(np.median(foreground_values[:, 0])),
        saturated_fraction=round(float((foreground_values[:, 1] >= MIN_SATURATED_LEVEL).mean()), 3),
        contrast=round(float(green_difference / max(foreground_values.mean(0).max(), 1)), 4),
        vessel_length=round(segmentation.vessel_length, 2),
        texture_score=round(_compute_texture_score(grid_image, fov_mask), 3),
        round_field=segmentation.field_of_view.is_round,
    )


def _compute_texture_score(pixels: np.ndarray, fov_mask: np.ndarray) -> float:
    """Return the 80th percentile of a high-pass filtered thumbnail, relative to its brightest channel."""
    shape = tuple(max(side * THUMBNAIL_SIZE // max(fov_mask.shape), 1) for side in fov_mask.shape)
    thumbnail = resize_image(pixels, shape).astype(np.float32)
    interior = cv2.erode(resize_image(fov_mask, shape), np.ones((9, 9), np.uint8)) == 255
    if not interior.any():
        return 0.0
    detail = np.abs(thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 2)).max(2)
    return float(np.percentile(detail[interior], 80) / max(thumbnail[interior].mean(0).max(), 20))
