"""Synthesises spectral cubes from colour photographs, because no labelled spectral data set is available."""

from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

from monai_bundle.array_types import RgbImage, Uint8Map
from monai_bundle.inference.segmenter import MACULA_RADIUS_DISC_DIAMETERS, TYPICAL_DISC_TO_FIELD_RATIO
from monai_bundle.structures import DISC, MACULA, VESSEL
from monai_bundle.transforms.field_of_view import find_field_of_view
from monai_bundle.transforms.geometry import CropTransform
from training.data.labelled_image import LabelledImage

BAND_WAVELENGTHS_NM = np.linspace(420, 710, 30)
RGB_PEAK_WAVELENGTHS_NM = np.array([610, 540, 460])
RGB_RESPONSE_SIGMA_NM = 45
SHOT_NOISE_SCALE = 0.01
FIELD_DIAMETER_PIXELS = 384


def write_cube(photograph: LabelledImage, output_directory: Path, seed: int) -> None:
    """Write a cube and its masks in the directory layout of a site data set."""
    pixels = photograph.read_pixels()
    name = photograph.image_path.stem.replace("_", "-")
    circle = find_field_of_view(pixels).circle
    crop = CropTransform.from_circle(circle, pixels.shape, FIELD_DIAMETER_PIXELS)
    masks = _build_masks(photograph, pixels.shape[:2], circle.diameter)
    for subdirectory in ("images", *(f"masks/{label}" for label in masks)):
        (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
    cube = synthesise_cube(crop.crop_and_resize(pixels), np.random.default_rng(seed))
    tifffile.imwrite(output_directory / "images" / f"{name}.tif", cube, photometric="minisblack")
    for label, mask in masks.items():
        Image.fromarray(crop.crop_and_resize(mask)).save(output_directory / "masks" / label / f"{name}.png")


def synthesise_cube(pixels: RgbImage, rng: np.random.Generator) -> np.ndarray:
    """Return uint16 of shape (bands, rows, columns). Each band is a weighted mean of RGB, with independent noise."""
    response = np.exp(-(((BAND_WAVELENGTHS_NM[:, None] - RGB_PEAK_WAVELENGTHS_NM) / RGB_RESPONSE_SIGMA_NM) ** 2) / 2)
    bands = np.einsum("bc,yxc->byx", response / response.sum(1, keepdims=True), pixels / 255)
    noise = SHOT_NOISE_SCALE * np.sqrt(bands) * rng.standard_normal(bands.shape)
    return np.asarray((bands + noise).clip(0, 1) * 65535, np.uint16)


def _build_masks(photograph: LabelledImage, shape: tuple[int, ...], field_diameter: float) -> dict[str, Uint8Map]:
    ground_truth = photograph.read_ground_truth()
    masks = {
        label: mask
        for label in (VESSEL, DISC.label)
        if label in ground_truth and (mask := ground_truth[label].mask) is not None
    }
    if fovea := photograph.fovea:
        masks[MACULA.label] = np.zeros(shape, np.uint8)
        radius = round(MACULA_RADIUS_DISC_DIAMETERS * TYPICAL_DISC_TO_FIELD_RATIO * field_diameter)
        cv2.circle(masks[MACULA.label], (round(fovea.x), round(fovea.y)), radius, (255,), -1)
    return masks
