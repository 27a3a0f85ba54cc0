"""Simulates other cameras, because all annotated photographs come from one."""

import cv2
import numpy as np

from monai_bundle.array_types import Mask, RgbImage
from monai_bundle.transforms.field_of_view import find_field_of_view
from monai_bundle.transforms.geometry import Circle, CropTransform, Point
from training.data.labelled_image import encode_mask


def simulate_camera(pixels: RgbImage, exudate_mask: Mask, rng: np.random.Generator) -> tuple[RgbImage, Mask]:
    """Randomise the field of view, resolution, colour, haze, focus, noise and JPEG quality."""
    field_of_view = find_field_of_view(pixels)
    source_circle = field_of_view.circle
    diameter_fraction = rng.choice([1, rng.uniform(0.65, 1)])
    x_shift, y_shift = rng.uniform(-0.35, 0.35, 2) * (1 - diameter_fraction) * source_circle.diameter
    shifted_centre = Point(source_circle.centre.x + x_shift, source_circle.centre.y + y_shift)
    circle = Circle(shifted_centre, diameter_fraction * source_circle.diameter)
    crop = CropTransform.from_circle(circle, pixels.shape, int(rng.uniform(600, 1400)))
    rows, columns = np.indices(crop.shape)
    centre = crop.to_grid(circle.centre)
    radius = circle.diameter / 2 / np.sqrt(crop.pixel_area)
    fov_mask = (field_of_view.create_mask(crop) > 0) & (np.hypot(columns - centre.x, rows - centre.y) < radius)
    image = _randomize_colour(crop.crop_and_resize(pixels), fov_mask, rng)
    image = np.asarray(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.2, 1.1)), np.float32)
    image += rng.uniform(0, 2) * rng.standard_normal((*crop.shape, 1), np.float32)
    quantized_image = (np.clip(image, 0, 255) * fov_mask[..., None]).astype(np.uint8)
    jpeg = cv2.imencode(".jpg", quantized_image[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 99))))[1]
    cropped_mask = crop.crop_and_resize(encode_mask(exudate_mask)) > 127
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB), np.uint8), cropped_mask


def _randomize_colour(pixels: RgbImage, fov_mask: Mask, rng: np.random.Generator) -> np.ndarray:
    """Add channel crosstalk and haze, and shift the channel means to those of a random retina."""
    red = rng.uniform(90, 235)
    green = red * rng.uniform(0.3, 0.85)
    target_means = np.array([red, green, green * rng.uniform(0.15, 0.95)])
    crosstalk = np.eye(3) + rng.uniform(0, 1, (3, 3)) * [[0, 0.4, 0], [0.1, 0, 0], [0, 0.7, 0]]
    haze = rng.uniform(0, 0.4, 3)
    gains = target_means * (1 - haze) / (crosstalk @ cv2.mean(pixels, encode_mask(fov_mask))[:3] + 1)
    return cv2.transform(pixels.astype(np.float32), np.column_stack([crosstalk * gains[:, None], target_means * haze]))
