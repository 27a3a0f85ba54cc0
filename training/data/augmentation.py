"""Augmentations that simulate other cameras and other eyes.

Images are normalised float32 arrays of shape (size, size, bands), and are exactly 0 outside the field of view.
"""

from dataclasses import dataclass
from functools import reduce

import cv2
import numpy as np
from numpy.random import Generator

from monai_bundle.array_types import Float32Array, Mask, Uint8Map
from monai_bundle.transforms.geometry import resize_image

# To save memory, a normalised image is stored as uint8: value * QUANTIZATION_SCALE + QUANTIZATION_ZERO_POINT.
QUANTIZATION_SCALE = 20
QUANTIZATION_ZERO_POINT = 128


@dataclass(frozen=True)
class Patch:
    """One training sample. `target` and `weight` are uint8 of shape (size, size, labels), where 255 is 1."""

    image: Float32Array
    target: Uint8Map
    weight: Uint8Map


def dequantize_image(image: np.ndarray) -> Float32Array:
    """Convert a uint8 image back to normalised float32 values."""
    centred = np.subtract(image, QUANTIZATION_ZERO_POINT, dtype=np.float32)
    return np.asarray(np.divide(centred, QUANTIZATION_SCALE, out=centred))


def apply_copy_paste(host: Patch, donor: Patch, rng: Generator) -> Patch:
    """Blend the donor's annotated structures into `host`, which has none.

    This stops the network from learning that disease occurs only with the annotated dataset's camera.
    """
    donor_mask = reduce(np.maximum, cv2.split(donor.target))
    dilated_mask = cv2.dilate(donor_mask, np.ones((5, 5), np.uint8)) / np.float32(255)
    fov_mask = _get_fov_mask(host.image)
    alpha = cv2.merge([cv2.GaussianBlur(dilated_mask, (0, 0), 2)] * host.image.shape[2])
    pasted = cv2.GaussianBlur(donor.image * alpha, (0, 0), rng.uniform(0.3, 1.5))
    image = host.image * (1 - 0.5 * alpha) + _apply_mask(pasted, fov_mask)
    return Patch(image, _apply_mask(donor.target, fov_mask), host.weight)


def apply_photometric_augmentation(image: Float32Array, max_blur_sigma: float, rng: Generator) -> Float32Array:
    """Randomise the colour response, contrast, sharpness, noise and JPEG compression of an RGB image."""
    augmented = _jitter_colour(image, rng)
    if rng.random() < 0.35:
        augmented = cv2.GaussianBlur(augmented, (0, 0), rng.uniform(0.3, max(max_blur_sigma, 0.3)))
    elif rng.random() < 0.15:
        augmented = 2 * augmented - cv2.GaussianBlur(augmented, (0, 0), rng.uniform(0.7, 2))
    if rng.random() < 0.3:
        noise = cv2.GaussianBlur(rng.standard_normal(image.shape, np.float32), (0, 0), rng.uniform(0.4, 1.2))
        augmented = augmented + noise * rng.uniform(0, 0.6)
    if rng.random() < 0.2:
        augmented = _apply_jpeg_compression(augmented, int(rng.integers(15, 70)))
    return _apply_mask(augmented, _get_fov_mask(image))


def simulate_low_resolution(image: Float32Array, rng: Generator) -> Float32Array:
    """Downsample an RGB image to between 33% and 75% of its size, compress it, and upsample it again."""
    size = round(len(image) * rng.uniform(0.33, 0.75))
    downsampled = resize_image(_jitter_colour(image, rng), (size, size))
    compressed = _apply_jpeg_compression(downsampled, int(rng.integers(25, 95)))
    return _apply_mask(resize_image(compressed, image.shape, cv2.INTER_CUBIC), _get_fov_mask(image))


def apply_glare(patch: Patch, rng: Generator) -> Patch:
    """Add the artefacts that mislead disc detection.

    These are up to two reflections as round and bright as a disc, an overexposed red channel that has lost the
    disc's outline, and a field-of-view edge that crosses the patch.
    """
    size = len(patch.image)
    image = patch.image.copy()
    fov_mask = _get_fov_mask(image)
    for _ in range(rng.integers(3)):
        ellipse = np.zeros((size, size), np.float32)
        axes = rng.uniform(0.08, 0.22) * rng.uniform(0.7, 1.3, 2)
        cv2.ellipse(ellipse, (tuple(rng.uniform(0, size, 2)), tuple(axes * size), rng.uniform(0, 180)), (1,), -1)
        alpha = cv2.GaussianBlur(ellipse, (0, 0), rng.uniform(0.01, 0.05) * size)[..., None] * rng.uniform(0.2, 0.8)
        image += alpha * (rng.uniform((2, 4, 4), 6).astype(np.float32) - image)
    if rng.random() < 0.4:
        image[..., 0] *= rng.uniform(0, 0.3)
    if rng.random() < 0.3:
        angle = rng.uniform(0, 2 * np.pi)
        row_offsets, column_offsets = np.indices((size, size)) - size / 2
        distance = row_offsets * np.cos(angle) + column_offsets * np.sin(angle)
        fov_mask &= (distance < rng.uniform(0.2, 0.45) * size)[..., None]
    return Patch(image * fov_mask, patch.target * fov_mask, patch.weight)


def apply_circular_aperture(patch: Patch, rng: Generator) -> Patch:
    """Zero the image and target outside a centred circle, to simulate a narrow field of view."""
    size = len(patch.image)
    aperture = np.zeros((size, size, 1), np.uint8)
    cv2.circle(aperture, (size // 2, size // 2), round(size * rng.uniform(0.45, 0.55)), (1,), -1)
    return Patch(patch.image * aperture, patch.target * aperture, patch.weight)


def _get_fov_mask(image: Float32Array) -> Mask:
    """Return the pixels where any band is non-zero, with shape (size, size, 1)."""
    return np.asarray(reduce(np.logical_or, np.moveaxis(image != 0, -1, 0)))[..., None]


def _apply_mask(image: np.ndarray, mask: Mask) -> np.ndarray:
    """Zero `image` outside `mask`. Several times faster than a product, which NumPy broadcasts pixel by pixel."""
    return np.atleast_3d(cv2.copyTo(image, mask.view(np.uint8)))


def _jitter_colour(image: Float32Array, rng: Generator) -> np.ndarray:
    mixing_matrix = np.diag(np.exp(rng.normal(0, (0.25, 0.1, 0.35)))) + rng.normal(0, 0.06, (3, 3))
    return cv2.transform(image, mixing_matrix * np.exp(rng.normal(0, 0.2)))


def _apply_jpeg_compression(image: np.ndarray, quality: int) -> Float32Array:
    quantized = np.clip(image * QUANTIZATION_SCALE + QUANTIZATION_ZERO_POINT, 0, 255).astype(np.uint8)
    _, encoded = cv2.imencode(".jpg", quantized, (cv2.IMWRITE_JPEG_QUALITY, quality))
    return dequantize_image(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR)))
