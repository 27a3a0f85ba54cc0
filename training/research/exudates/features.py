"""Features of candidate regions, each of shape (regions,). Any change requires refitting the classifiers."""

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, Mask, RgbImage
from monai_bundle.transforms.geometry import Point, resize_image
from training.research.exudates.colour_spaces import compute_colour_components
from training.research.exudates.optic_disc import create_line_elements
from training.research.exudates.preprocessing import PREPROCESSING, PreprocessedImage, apply_gaussian_blur
from training.research.exudates.regions import Regions


def extract_published_features(regions: Regions, pixels: RgbImage) -> list[np.ndarray]:
    """Return the paper's twelve: area, perimeter, circularity, mean L, u, v, H, I and G, SD of G, and centroid."""
    neighbour_counts = cv2.filter2D(regions.mask.view(np.uint8), -1, np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]))
    perimeters = regions.compute_sum(4 - neighbour_counts[regions.pixel_indices])
    components = compute_colour_components(pixels[regions.pixel_indices])
    x, y = ((regions.centroids - np.array(pixels.shape[1::-1]) / 2) / PREPROCESSING.diameter).T
    shape_features = [np.log(regions.areas), np.log(perimeters), 4 * np.pi * regions.areas / perimeters**2]
    colour_means = [regions.compute_mean(components[name]) for name in "LuvHIG"]
    return [*shape_features, *colour_means, np.sqrt(regions.compute_variance(components["G"])), x, y]


def extract_context_features(
    regions: Regions, image: PreprocessedImage, vessel_mask: Mask, disc_centre: Point
) -> list[np.ndarray]:
    """Return edge and neighbourhood features, which separate exudates from reflexes, drusen and pigment gaps."""
    green = np.ascontiguousarray(image.detail[..., 1])
    unbounded_features = [
        *_extract_sharpness_features(regions, green),
        *_extract_neighbourhood_features(regions, green),
        *_extract_colour_contrast_features(regions, image),
    ]
    return [
        *map(np.arcsinh, unbounded_features),
        *_extract_orientation_features(regions, green),
        *_extract_distance_features(regions, image, vessel_mask, disc_centre),
    ]


def _extract_sharpness_features(regions: Regions, green: Float32Array) -> list[np.ndarray]:
    """Return the peak, the gradient, high-pass peaks, and the response to openings by lines."""
    indices = regions.pixel_indices
    gradient = cv2.magnitude(cv2.Scharr(green, -1, 1, 0), cv2.Scharr(green, -1, 0, 1))[indices] / 32
    openings = np.array(
        [cv2.morphologyEx(green, cv2.MORPH_OPEN, line)[indices] for line in create_line_elements(13, 8)]
    )
    return [
        regions.compute_max(green[indices]),
        regions.compute_max(gradient),
        regions.compute_mean(gradient),
        *(regions.compute_max((green - apply_gaussian_blur(green, sigma))[indices]) for sigma in (1, 2, 4)),
        *map(regions.compute_mean, (openings.max(0), openings.mean(0), openings.min(0))),
    ]


def _extract_neighbourhood_features(regions: Regions, green: Float32Array) -> list[np.ndarray]:
    """Return the local density of dark, bright and very bright detail. Reflexes adjoin vessels; exudates cluster."""
    planes = (np.maximum(-green, 0), np.maximum(green, 0), np.maximum(green - 5, 0))
    return [4 * regions.average_plane(apply_gaussian_blur(plane, sigma)) for plane in planes for sigma in (4, 12, 40)]


def _extract_colour_contrast_features(regions: Regions, image: PreprocessedImage) -> list[np.ndarray]:
    """Return each channel's contrast in and around the region, and the local illumination."""
    green_detail = regions.average_plane(image.detail[..., 1])
    background = apply_gaussian_blur(image.pixels, 8)
    differences = image.pixels[regions.pixel_indices] - background[regions.pixel_indices]
    red, green, blue = map(regions.compute_mean, differences.T)
    local_illumination = regions.average_plane(background[..., 1]) + 5
    mean_illumination = background[..., 1][image.fov_mask].mean() + 5
    return [
        *(regions.average_plane(image.detail[..., channel]) / green_detail for channel in (0, 2)),
        *(regions.average_plane(apply_gaussian_blur(image.contrast[..., channel], 6)) for channel in range(3)),
        red / (np.abs(green) + 2),
        blue / (np.abs(green) + 2),
        20 * green / local_illumination,
        local_illumination / mean_illumination,
    ]


def _extract_orientation_features(regions: Regions, green: Float32Array) -> list[np.ndarray]:
    """Return the structure tensor's coherence and energy. Vessels and nerve fibres have high coherence."""
    smoothed = apply_gaussian_blur(green, 1)
    x_gradient = cv2.Sobel(smoothed, -1, 1, 0)
    y_gradient = cv2.Sobel(smoothed, -1, 0, 1)
    tensor = (x_gradient * x_gradient, y_gradient * y_gradient, x_gradient * y_gradient)
    features = []
    for sigma in (4, 12):
        xx, yy, xy = (regions.average_plane(apply_gaussian_blur(component, sigma)) for component in tensor)
        features += [np.hypot(xx - yy, 2 * xy) / (xx + yy + 1e-6), np.log1p(xx + yy)]
    return features


def _extract_distance_features(
    regions: Regions, image: PreprocessedImage, vessel_mask: Mask, disc_centre: Point
) -> list[np.ndarray]:
    """Return the capped log distances to a vessel, to the edge of the field of view, and to the disc."""
    vessel_distance = cv2.distanceTransform((~vessel_mask).view(np.uint8), cv2.DIST_L2, 3)
    edge_distance = cv2.distanceTransform(np.pad(image.fov_mask, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    distances_and_caps = (
        (regions.average_plane(resize_image(vessel_distance, image.fov_mask.shape)), 15),
        (regions.average_plane(edge_distance), 100),
        (np.hypot(*(regions.centroids - (disc_centre.x, disc_centre.y)).T), 400),
    )
    return [np.log1p(np.minimum(distance, cap)) for distance, cap in distances_and_caps]
