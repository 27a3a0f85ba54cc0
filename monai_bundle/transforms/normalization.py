"""Crops and normalises a photograph for a network. Training and inference both use this module."""

import math
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, RgbImage, Uint8Map
from monai_bundle.errors import BundleError
from monai_bundle.transforms.geometry import (
    NETWORK_STRIDE,
    Circle,
    CropTransform,
    SourcePixels,
    create_pyramid,
    resize_image,
)

DISC_CROP_DIAMETERS = 2.2
"""The width of the crop around the optic disc, in disc diameters."""
MAX_NORMALIZED_VALUE = 6
PADDED_SIDE_MULTIPLE = 64
MIN_PADDED_SIDE_FRACTION = 0.75
"""Of `PreprocessingConfig.diameter`."""


@dataclass(frozen=True)
class PreprocessingConfig:
    """The input of one branch: the `view` table of a recipe and of `models/<branch>.json`. Field names are keys."""

    around: Literal["field", "disc"]
    """The subject on which the crop is centred."""
    diameter: int
    """The width of the crop on the network input grid, in pixels."""
    background: float = 0.03
    """The Gaussian sigma of the illumination estimate, as a fraction of `diameter`."""
    contrast: Literal["background", "plain", "clahe"] = "background"
    """With "background" the illumination is divided out. The others standardise each band, "clahe" after CLAHE."""
    gamma: float = 1
    """The exponent applied before CLAHE."""
    bands: int = 3
    """The number of bands in the source image."""
    selected: tuple[int, ...] = ()
    """The 1-based indices of the bands to use. Empty selects all."""

    def __post_init__(self) -> None:
        if not all(1 <= band <= self.bands for band in self.selected):
            raise ValueError(f"selected bands must be from 1 to {self.bands}")
        if self.contrast == "background" and (self.bands != 3 or self.selected):
            raise ValueError('a view of a spectral cube needs contrast = "plain" or "clahe"')

    def select_bands[Pixels: SourcePixels](self, pixels: Pixels) -> Pixels | RgbImage:
        if pixels.shape[2] != self.bands:
            raise BundleError(f"The image has {pixels.shape[2]} bands, but the model takes {self.bands}.")
        return create_pyramid(pixels).source.take(np.array(self.selected) - 1, 2) if self.selected else pixels

    def create_crop(self, subject: Circle, source_shape: tuple[int, ...]) -> CropTransform:
        """Create the crop for `subject`, which is the field of view or the optic disc according to `around`."""
        crop_diameter = subject.diameter * (DISC_CROP_DIAMETERS if self.around == "disc" else 1)
        return CropTransform.from_circle(Circle(subject.centre, crop_diameter), source_shape, self.diameter)

    def get_padded_shape(self, grid_shape: tuple[int, ...]) -> tuple[int, int]:
        """Round the rows and columns up to one of a few sizes, because a backend compiles a model for each shape."""

        def pad_side(side: int) -> int:
            multiple_count = math.ceil(max(side, MIN_PADDED_SIDE_FRACTION * self.diameter) / PADDED_SIDE_MULTIPLE)
            whole_side = math.ceil(self.diameter / NETWORK_STRIDE) * NETWORK_STRIDE
            return max(min(multiple_count * PADDED_SIDE_MULTIPLE, whole_side), side)

        return pad_side(grid_shape[0]), pad_side(grid_shape[1])

    def pad_image(self, image: Float32Array) -> Float32Array:
        """Extend a normalised image below and to the right, with the 0 that it has outside the field of view."""
        rows, columns = self.get_padded_shape(image.shape)
        if (rows, columns) == image.shape[:2]:
            return image
        return np.pad(image, ((0, rows - image.shape[0]), (0, columns - image.shape[1]), (0, 0)))

    def normalize_image(self, pixels: RgbImage, fov_mask: Uint8Map) -> Float32Array:
        """Return shape (rows, columns, bands), within ±MAX_NORMALIZED_VALUE, and 0 outside `fov_mask`."""
        if self.contrast == "background":
            return self._correct_illumination(pixels, fov_mask)
        if self.contrast == "clahe":
            gamma_table = np.round(255 * np.linspace(0, 1, 256) ** self.gamma).astype(np.uint8)
            clahe = cv2.createCLAHE(2, (8, 8))
            pixels = np.dstack([clahe.apply(gamma_table[band]) for band in np.moveaxis(pixels, 2, 0)])
        foreground_values = pixels[::3, ::3][fov_mask[::3, ::3] > 0].astype(np.float32)
        standardized = (pixels - foreground_values.mean(0)) / (foreground_values.std(0) + 1)
        clipped = standardized.clip(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE)
        return np.asarray(clipped * (fov_mask > 0)[..., None], np.float32)

    def _correct_illumination(self, pixels: RgbImage, fov_mask: Uint8Map) -> Float32Array:
        """Divide by the background to remove exposure, vignetting and pigmentation, then rescale to remove haze."""
        kernel_size = 2 * (1 + self.diameter // 400) + 1
        fov_mask = np.asarray(cv2.erode(fov_mask, np.ones((kernel_size, kernel_size), np.uint8)), np.uint8)
        foreground = cv2.copyTo(pixels, fov_mask)
        background = self._estimate_background(foreground, fov_mask)
        # The offset limits the amplification of noise in a nearly black channel.
        offset = 0.15 * max(cv2.mean(pixels, fov_mask)[:3]) + 2
        gain = resize_image(1 / (background + offset), pixels.shape)
        # The operations work in place, because allocating each array takes as long as computing it.
        contrast = resize_image(background, pixels.shape)
        np.subtract(foreground, contrast, out=contrast)
        contrast *= gain
        green_contrast = np.abs(contrast[::3, ::3, 1][fov_mask[::3, ::3] > 0])
        scale = max(float(np.percentile(green_contrast, 80)), 0.01) if green_contrast.size else 1.0
        contrast *= np.float32(1 / (8 * scale))
        np.tanh(contrast, out=contrast)
        contrast *= np.float32(MAX_NORMALIZED_VALUE)
        gain.fill(0)
        return np.asarray(cv2.copyTo(contrast, fov_mask, gain), np.float32)

    def _estimate_background(self, foreground: np.ndarray, fov_mask: Uint8Map) -> np.ndarray:
        """Return a downsampled Gaussian blur that ignores the pixels outside `fov_mask` (normalised convolution)."""
        sigma = self.background * self.diameter
        step = 8 if sigma >= 16 else 2
        coarse_shape = (foreground.shape[0] // step, foreground.shape[1] // step)
        weighted_sum, weight = (
            cv2.GaussianBlur(resize_image(image.astype(np.float32), coarse_shape), (0, 0), sigma / step)
            for image in (foreground, fov_mask)
        )
        return np.asarray(weighted_sum * 255 / np.maximum(weight, 1e-3)[..., None])
