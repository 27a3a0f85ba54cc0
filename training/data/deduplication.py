"""Detect eyes that occur in two datasets: renamed, resized, or photographed twice."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from scipy import fft

THUMBNAIL_SIZE = (192, 128)
MIN_DUPLICATE_CORRELATION = 0.22
"""Threshold on the peak cross-correlation of two vessel patterns. Different IDRiD eyes reach at most 0.19."""


@cache
def find_duplicate_eyes(image_paths: tuple[Path, ...], reference_paths: tuple[Path, ...]) -> set[Path]:
    """Return the `image_paths` that show the same eye as one of `reference_paths`."""
    if not reference_paths:
        return set()
    reference_spectra = np.stack([_compute_vessel_spectrum(path) for path in reference_paths]).conj()
    return {
        path
        for path in image_paths
        if fft.irfft2(reference_spectra * _compute_vessel_spectrum(path)).max() > MIN_DUPLICATE_CORRELATION
    }


def _compute_vessel_spectrum(path: Path) -> np.ndarray:
    """Return the FFT of the high-passed green channel, cropped to exclude the rim that a camera's images share."""
    with Image.open(path) as image:
        image.draft("RGB", THUMBNAIL_SIZE)
        thumbnail = image.convert("RGB").getchannel("G").resize(THUMBNAIL_SIZE, Image.Resampling.BOX)
    green = np.asarray(thumbnail, np.float32)
    high_pass = (green - cv2.GaussianBlur(green, (0, 0), 2)).clip(-4, 4)[16:-16, 42:-42]
    return np.asarray(fft.rfft2(high_pass / max(float(np.linalg.norm(high_pass)), 1e-6)))
