"""Locates the optic disc where the vessels converge. Lengths are on a grid downsampled by STRIDE."""

import cv2
import numpy as np
from skimage.morphology import reconstruction

from monai_bundle.array_types import Float32Array, Mask
from monai_bundle.transforms.geometry import Point, resize_image
from training.research.exudates.preprocessing import PreprocessedImage, apply_gaussian_blur

STRIDE = 4
LINE_ELEMENT_LENGTH = 11
WINDOW_SIZE = 15
"""Corresponds to the paper's 70 pixels on DIARETDB1."""
LINE_HALF_LENGTH = 60
"""Each straight vessel segment is extended this far from its midpoint in both directions."""


def segment_vessels(image: PreprocessedImage) -> Mask:
    """Apply Zana and Klein's method: opening by reconstruction, summed top-hats, and a ridge curvature test."""
    shape = (image.fov_mask.shape[0] // STRIDE, image.fov_mask.shape[1] // STRIDE)
    inverted_green = -resize_image(image.contrast[..., 1], shape)
    elements = create_line_elements(LINE_ELEMENT_LENGTH, 12)
    openings = [cv2.morphologyEx(inverted_green, cv2.MORPH_OPEN, element) for element in elements]
    elongated = reconstruction(np.max(openings, 0), inverted_green)
    top_hat = np.mean([cv2.morphologyEx(elongated, cv2.MORPH_TOPHAT, element) for element in elements], 0)
    ridges = top_hat * (cv2.Laplacian(apply_gaussian_blur(top_hat, 1), cv2.CV_32F) < 0) * _downsample_fov_mask(image)
    return np.asarray(ridges > np.percentile(ridges, 100 - 8 * image.fov_mask.mean()))


def create_line_elements(length: int, angle_count: int) -> list[np.ndarray]:
    """Return linear structuring elements at evenly spaced angles."""
    centre = length // 2
    angles = np.arange(angle_count) * np.pi / angle_count
    endpoints = np.round(centre + centre * np.stack([np.cos(angles), np.sin(angles)], 1)).astype(int)
    halves = [cv2.line(np.zeros((length, length), np.uint8), (centre, centre), end, (1,)) for end in endpoints]
    return [np.maximum(half, half[::-1, ::-1]) for half in halves]


def locate_disc_by_vessel_density(vessel_mask: Mask) -> Point:
    """As published: of the three windows that the most lines cross, select the one with the most vessel pixels."""
    crossings = cv2.blur(_count_hough_lines(vessel_mask), (WINDOW_SIZE, WINDOW_SIZE))
    density = cv2.blur(vessel_mask.astype(np.float32), (WINDOW_SIZE, WINDOW_SIZE))
    candidates = []
    for _ in range(3):
        x, y = cv2.minMaxLoc(crossings)[3]
        candidates.append((density[y, x], x, y))
        cv2.rectangle(crossings, (x - WINDOW_SIZE, y - WINDOW_SIZE), (x + WINDOW_SIZE, y + WINDOW_SIZE), (0,), -1)
    return _upsample_point(*max(candidates)[1:])


def locate_disc_by_brightness(vessel_mask: Mask, image: PreprocessedImage) -> Point:
    """Maximise the product of line crossings and centre-surround brightness."""
    fov_mask = _downsample_fov_mask(image)
    grey = resize_image(image.pixels, vessel_mask.shape).mean(2) * fov_mask
    centre, surround = (
        apply_gaussian_blur(grey, sigma) / (apply_gaussian_blur(fov_mask, sigma) + 1e-6) for sigma in (7, 28)
    )
    score = apply_gaussian_blur(_count_hough_lines(vessel_mask), 8) * np.maximum(centre / (surround + 1) - 1, 0)
    return _upsample_point(*cv2.minMaxLoc(score * fov_mask)[3])


def _count_hough_lines(vessel_mask: Mask) -> Float32Array:
    """Return the number of extended Hough segments through each pixel."""
    segments = cv2.HoughLinesP(vessel_mask.view(np.uint8), 1, np.pi / 90, 12, minLineLength=12, maxLineGap=2)
    counts = np.zeros(vessel_mask.shape, np.float32)
    for start, end in () if segments is None else segments.reshape(-1, 2, 2):
        midpoint = (start + end) / 2
        offset = LINE_HALF_LENGTH * (end - start) / np.hypot(*(end - start))
        counts += cv2.line(
            np.zeros_like(counts), (midpoint - offset).astype(int), (midpoint + offset).astype(int), (1,)
        )
    return counts


def _downsample_fov_mask(image: PreprocessedImage) -> Mask:
    return image.fov_mask[STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]


def _upsample_point(x: int, y: int) -> Point:
    return Point((x + 0.5) * STRIDE - 0.5, (y + 0.5) * STRIDE - 0.5)
