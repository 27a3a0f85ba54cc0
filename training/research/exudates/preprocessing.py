"""Normalises a photograph's scale and illumination across cameras."""

from dataclasses import dataclass

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, Mask, RgbImage
from monai_bundle.transforms.field_of_view import find_field_of_view
from monai_bundle.transforms.geometry import CropTransform, resize_image
from monai_bundle.transforms.normalization import PreprocessingConfig

PREPROCESSING = PreprocessingConfig("field", 1152, 0.03)
"""Unless stated otherwise, lengths in this package are in pixels of this grid, on which the field spans 1152."""
FOV_EROSION_PIXELS = 6
REFERENCE_COLOUR = np.array([170, 110, 60], np.float32)
MAX_COLOUR_DEVIATION = np.array([50, 70, 25], np.float32)


@dataclass(frozen=True)
class PreprocessedImage:
    """All arrays are on the grid of `crop`."""

    crop: CropTransform
    fov_mask: Mask
    pixels: RgbImage
    contrast: Float32Array
    """Shape (rows, columns, 3). Relative to the illumination, with haze and pigmentation divided out."""
    detail: Float32Array
    """Shape (rows, columns, 3). Relative to the local background, in units of the green channel's typical deviation."""

    def normalize_colour(self) -> RgbImage:
        """Return `detail` as an image whose background is REFERENCE_COLOUR."""
        return np.asarray(REFERENCE_COLOUR + MAX_COLOUR_DEVIATION * np.tanh(self.detail / 5), np.uint8)


def preprocess_image(source: RgbImage) -> PreprocessedImage:
    field_of_view = find_field_of_view(source)
    crop = PREPROCESSING.create_crop(field_of_view.circle, source.shape)
    pixels = crop.crop_and_resize(source)
    fov_mask = field_of_view.create_mask(crop)
    eroded_mask = cv2.erode(fov_mask, np.ones((2 * FOV_EROSION_PIXELS + 1,) * 2, np.uint8), borderValue=(0,)) > 0
    contrast = np.asarray(cv2.GaussianBlur(PREPROCESSING.normalize_image(pixels, fov_mask), (0, 0), 0.7), np.float32)
    # The narrow median separates adjacent small exudates, and the wide one keeps a large plaque connected.
    detail = contrast - 0.6 * _apply_median_filter(contrast, 2, 11) - 0.4 * _apply_median_filter(contrast, 4, 21)
    green_sample = np.abs(detail[::3, ::3, 1][eroded_mask[::3, ::3]])
    typical_deviation = max(float(np.percentile(green_sample, 70)), 0.05) if green_sample.size else 1.0
    return PreprocessedImage(crop, eroded_mask, pixels, contrast, detail / typical_deviation)


def apply_gaussian_blur(plane: np.ndarray, sigma: float) -> Float32Array:
    """Blur `plane`. For speed, a large `sigma` is applied on a downsampled grid."""
    stride = max(int(sigma // 2), 1)
    shape = (max(plane.shape[0] // stride, 1), max(plane.shape[1] // stride, 1))
    downsampled = resize_image(plane.astype(np.float32), shape)
    return resize_image(cv2.GaussianBlur(downsampled, (0, 0), sigma / stride), plane.shape)


def _apply_median_filter(contrast: Float32Array, stride: int, kernel_size: int) -> Float32Array:
    downsampled = resize_image(contrast, (contrast.shape[0] // stride, contrast.shape[1] // stride))
    quantized_median = cv2.medianBlur(cv2.convertScaleAbs(downsampled, alpha=20, beta=128), kernel_size)
    return resize_image((quantized_median.astype(np.float32) - 128) / 20, contrast.shape)
