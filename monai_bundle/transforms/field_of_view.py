"""Detects the camera's field of view in a photograph."""

from dataclasses import dataclass

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, RgbImage, Uint8Map
from monai_bundle.transforms.geometry import Circle, CropTransform, Point

THUMBNAIL_SIZE = 512
MIN_FOREGROUND_FRACTION = 0.05
FIELD_DEPTH_FRACTIONS = (0.25, 0.5, 0.8)
"""Fractions of the largest field's radius. The first is the smallest field counted, and the last the widest overlap."""
MAX_FIELD_COUNT = 16
MIN_SINGLE_FIELD_FILL = 0.88
"""A hull that fills this much of its enclosing circle is one aperture, even if a shadow divides it."""
MAX_APERTURE_ASPECT_RATIO = 1.6
"""Some exports resize a 3:2 or 4:3 frame to a square, which makes the aperture elliptical."""


@dataclass(frozen=True)
class FieldOfView:
    circle: Circle
    """The smallest circle that encloses `outline`."""
    outline: Float32Array
    """Shape (vertices, 2): a convex polygon as (x, y) in source pixels. Many cameras truncate the top and bottom."""

    @property
    def is_round(self) -> bool:
        """Whether the outline follows more than a third of an ellipse, as a camera aperture does."""
        if len(self.outline) < 5:
            return False
        (x, y), (width, height), tilt_degrees = cv2.fitEllipse(self.outline)
        angles = np.linspace(0, 2 * np.pi, 72, endpoint=False)
        offsets = (width * np.cos(angles) + 1j * height * np.sin(angles)) / 2 * np.exp(1j * np.radians(tilt_degrees))
        distances = [abs(self._get_signed_distance(Point(x + offset.real, y + offset.imag))) for offset in offsets]
        match_count = sum(distance < 0.02 * self.circle.diameter for distance in distances)
        return max(width, height) < MAX_APERTURE_ASPECT_RATIO * min(width, height) and match_count > len(angles) / 3

    def contains_circle(self, circle: Circle, radius_fraction: float) -> bool:
        """Return whether `circle`, with its radius scaled by `radius_fraction`, is inside the outline."""
        return self._get_signed_distance(circle.centre) >= radius_fraction * circle.diameter / 2

    def create_mask(self, crop: CropTransform) -> Uint8Map:
        """Rasterise the outline on the grid of `crop`: 255 inside, 0 outside."""
        scale = np.array([crop.shape[1] / crop.width, crop.shape[0] / crop.height])
        vertices = (self.outline + 0.5 - (crop.left, crop.top)) * scale - 0.5
        mask = np.zeros(crop.shape, np.uint8)
        cv2.fillConvexPoly(mask, np.round(vertices * 16).astype(np.int32), (255,), shift=4)
        return mask

    def _get_signed_distance(self, point: Point) -> float:
        """Return the distance from `point` to the outline, which is positive inside."""
        return cv2.pointPolygonTest(self.outline, (float(point.x), float(point.y)), measureDist=True)


def find_field_of_view(pixels: RgbImage) -> FieldOfView:
    """Return the illuminated region of the photograph, or the whole frame if it has no uniform background."""
    rows, columns = pixels.shape[:2]
    foreground, step = _segment_thumbnail(pixels, THUMBNAIL_SIZE)
    contours, _ = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest_contour = max(contours, key=cv2.contourArea, default=None)
    if largest_contour is None or cv2.contourArea(largest_contour) < MIN_FOREGROUND_FRACTION * foreground.size:
        frame = np.array([(0, 0), (columns - 1, 0), (columns - 1, rows - 1), (0, rows - 1)], np.float32)
        return FieldOfView(Circle(Point((columns - 1) / 2, (rows - 1) / 2), max(rows, columns)), frame)
    return _create_field_of_view(largest_contour, step)


def count_round_fields(pixels: RgbImage) -> int:
    """Count the camera apertures in an image, including those that touch or overlap slightly."""
    foreground, _ = _segment_thumbnail(pixels, THUMBNAIL_SIZE // 2)
    contours, _ = cv2.findContours(np.pad(foreground, 1), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return 0
    hull = cv2.convexHull(np.concatenate(contours))
    if cv2.contourArea(hull) > MIN_SINGLE_FIELD_FILL * np.pi * cv2.minEnclosingCircle(hull)[1] ** 2:
        return 1
    filled = cv2.drawContours(np.pad(foreground, 1), contours, -1, (1,), cv2.FILLED)
    depth = cv2.distanceTransform(filled, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    field_counts = [0]
    for depth_fraction in FIELD_DEPTH_FRACTIONS:
        # An opening by a disc of this radius separates the fields, and preserves the outline of each.
        radius = depth_fraction * float(depth.max())
        label_count, labels = cv2.connectedComponents((depth > radius).view(np.uint8))
        if label_count <= 2:
            field_counts.append(label_count - 1)
        elif label_count <= MAX_FIELD_COUNT + 1:
            field_counts.append(sum(_is_round_field(labels == label, radius) for label in range(1, label_count)))
    return max(field_counts)


def _is_round_field(core: np.ndarray, radius: float) -> bool:
    """Return whether the boolean mask `core`, dilated by `radius`, is round."""
    mask = cv2.distanceTransform((~core).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= radius
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return _create_field_of_view(max(contours, key=cv2.contourArea), 1).is_round


def _create_field_of_view(contour: np.ndarray, step: int) -> FieldOfView:
    outline = (cv2.convexHull(contour)[:, 0] * step + step // 2).astype(np.float32)
    (x, y), radius = cv2.minEnclosingCircle(outline)
    return FieldOfView(Circle(Point(x, y), 2 * radius + step), outline)


def _segment_thumbnail(pixels: RgbImage, size: int) -> tuple[np.ndarray, int]:
    """Return the foreground mask of a thumbnail of about `size` pixels, and its step in source pixels."""
    step = min(max(max(pixels.shape[:2]) // size, 1), *pixels.shape[:2])
    # Three evenly spaced bands, so that a spectral cube is handled like an RGB image.
    band_indices = np.linspace(0, pixels.shape[2] - 1, 7).round().astype(int)[1::2]
    thumbnail = cv2.blur(pixels[step // 2 :: step, step // 2 :: step].take(band_indices, 2), (3, 3))
    return _segment_foreground(thumbnail), step


def _segment_foreground(thumbnail: np.ndarray) -> np.ndarray:
    """Return 1 where a pixel differs from a black or white background. All 0 if the corners are neither colour."""
    corner_size = max(min(thumbnail.shape[:2]) // 25, 1)
    corner_indices = np.r_[:corner_size, -corner_size:0]
    background = np.median(thumbnail[np.ix_(corner_indices, corner_indices)], axis=(0, 1))
    if background.max() > 40 and background.min() < 235:
        return np.zeros(thumbnail.shape[:2], np.uint8)
    difference = np.abs(thumbnail.astype(np.int16) - background.astype(np.int16))
    contrast = np.maximum(np.maximum(difference[..., 0], difference[..., 1]), difference[..., 2])
    foreground = (contrast > max(3.0, 0.1 * float(np.percentile(contrast[::4, ::4], 85)))).astype(np.uint8)
    # Morphological opening removes burnt-in text and the orientation notch.
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * corner_size + 1,) * 2)
    return cv2.morphologyEx(foreground, cv2.MORPH_OPEN, kernel)
