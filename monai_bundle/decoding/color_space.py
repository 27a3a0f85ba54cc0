"""Distinguishes RGB from YCbCr components. Converters write either one under the other's label."""

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, RgbImage

SAMPLE_GRID_SIZE = 64
CHROMA_OFFSET = 128
YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)
GAMUT_TOLERANCE_LEVELS = 32
"""Lossy compression moves a valid colour out of the RGB gamut by less than this."""
MAX_OUT_OF_GAMUT_FRACTION = 0.05
MAX_FUNDUS_CB = 140
MIN_RGB_SLOPE = 0.25
"""Green and blue rise with red at more than this slope. Cb does not rise with Y so steeply in a fundus."""


def has_ycbcr_components(components: RgbImage, *, is_declared_ycbcr: bool) -> bool:
    """Return whether uint8 `components` of shape (rows, columns, 3) are YCbCr.

    The declaration holds unless it is impossible, or only the other colour space gives the colours of a fundus. The
    result does not depend on the presence of a black surround.
    """
    samples = _sample_pixels(components)
    converted = (samples - (0, CHROMA_OFFSET, CHROMA_OFFSET)) @ YCBCR_TO_RGB.T
    is_out_of_gamut = (np.abs(converted - 127.5) > 127.5 + GAMUT_TOLERANCE_LEVELS).any(axis=1)
    if is_out_of_gamut.mean() > MAX_OUT_OF_GAMUT_FRACTION:
        return False
    first, second, third = samples.mean(axis=0)
    deviations = samples - (first, second, third)
    second_slope, third_slope = deviations[:, 0] @ deviations[:, 1:] / max(deviations[:, 0] @ deviations[:, 0], 1)
    if is_declared_ycbcr:
        return not (first > second > third and second_slope > MIN_RGB_SLOPE)
    has_fundus_chroma = third > max(second, CHROMA_OFFSET) and second < MAX_FUNDUS_CB
    return bool(has_fundus_chroma and min(second_slope, third_slope) < MIN_RGB_SLOPE)


def is_red_dominant(pixels: RgbImage) -> bool:
    """Return whether, as in a fundus, hardly any pixel is distinctly green or blue."""
    red, green, blue = _sample_pixels(pixels).T
    return bool((np.maximum(green, blue) > red + GAMUT_TOLERANCE_LEVELS).mean() <= MAX_OUT_OF_GAMUT_FRACTION)


def convert_ycbcr_to_rgb(components: RgbImage) -> RgbImage:
    offsets = -CHROMA_OFFSET * YCBCR_TO_RGB[:, 1:].sum(axis=1)
    return np.asarray(cv2.transform(components, np.column_stack([YCBCR_TO_RGB, offsets])), np.uint8)


def _sample_pixels(pixels: RgbImage) -> Float32Array:
    """Return a regular grid of pixels, with shape (count, 3)."""
    row_step, column_step = (max(side // SAMPLE_GRID_SIZE, 1) for side in pixels.shape[:2])
    return pixels[::row_step, ::column_step].reshape(-1, 3).astype(np.float32)
