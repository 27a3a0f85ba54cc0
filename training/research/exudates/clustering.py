"""Fuzzy k-means in two colour spaces, and selection of the cluster that contains the exudates in each."""

import numpy as np

from monai_bundle.array_types import Float32Array, Mask, RgbImage
from training.research.exudates.colour_spaces import compute_colour_components

CLUSTER_COUNT = 4
MAX_ITERATIONS = 2000
CONVERGENCE_TOLERANCE = 1e-4
LEVELS_PER_CHANNEL = 64
"""Clustering the distinct quantised colours, weighted by their counts, is much faster than clustering pixels."""


def compute_memberships(points: Float32Array, centres: Float32Array) -> Float32Array:
    """Return shape (clusters, points), with the paper's fuzziness exponent of 2."""
    squared_distances = (centres**2).sum(1)[:, None] - 2 * centres @ points.T + (points**2).sum(1)
    affinities = 1 / np.maximum(squared_distances, 1e-9)
    return np.asarray(affinities / affinities.sum(0))


def fit_fuzzy_k_means(points: Float32Array, weights: np.ndarray, initial_centres: Float32Array) -> Float32Array:
    """Return the converged cluster centres."""
    centres = initial_centres
    for _ in range(MAX_ITERATIONS):
        point_weights = compute_memberships(points, centres) ** 2 * weights
        previous_centres = centres
        centres = point_weights @ points / point_weights.sum(1, keepdims=True)
        if np.abs(centres - previous_centres).max() < CONVERGENCE_TOLERANCE:
            break
    return centres


def select_bright_and_yellow(colours: RgbImage) -> tuple[Mask, Mask]:
    """Return which of the (n, 3) colours are in the brightest cluster of HSVI, and in the yellowest of RGLuv."""
    bin_width = 256 // LEVELS_PER_CHANNEL
    histogram_shape = (LEVELS_PER_CHANNEL,) * 3
    bin_indices = np.ravel_multi_index(tuple(colours.T // bin_width), histogram_shape)
    counts = np.bincount(bin_indices, minlength=LEVELS_PER_CHANNEL**3)
    occupied_bins = np.flatnonzero(counts)
    bin_colours = np.stack(np.unravel_index(occupied_bins, histogram_shape), 1) * bin_width + bin_width // 2
    components = compute_colour_components(bin_colours.astype(np.uint8))
    weights = counts[occupied_bins].astype(np.float32)
    is_bright, is_yellow = np.zeros((2, LEVELS_PER_CHANNEL**3), np.bool_)
    is_bright[occupied_bins] = max(
        _cluster_colours(components, "HSVI", weights),
        key=lambda members: np.average(components["I"][members], weights=weights[members]),
    )
    is_yellow[occupied_bins] = min(
        _cluster_colours(components, "RGLuv", weights),
        key=lambda members: components["R"][members].max() - components["G"][members].max(),
    )
    return is_bright[bin_indices], is_yellow[bin_indices]


def _cluster_colours(components: dict[str, Float32Array], colour_space: str, weights: Float32Array) -> list[Mask]:
    """Return each cluster's membership mask. The initial centres are intensity quantiles, so this is deterministic."""
    points = np.stack([components[name] for name in colour_space], 1)
    points -= np.average(points, 0, weights)
    order = np.argsort(components["I"])
    quantiles = np.searchsorted(np.cumsum(weights[order]), np.linspace(0.02, 0.98, CLUSTER_COUNT) * weights.sum())
    assignments = compute_memberships(points, fit_fuzzy_k_means(points, weights, points[order[quantiles]])).argmax(0)
    return [assignments == cluster for cluster in np.unique(assignments)]
