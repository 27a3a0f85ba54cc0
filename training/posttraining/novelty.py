"""Fit the subspace of familiar photographs' features, and the distance from it at which one is unfamiliar."""

import numpy as np
from sklearn.decomposition import PCA

from monai_bundle.array_types import Float32Array, Mask
from monai_bundle.inference.novelty import compress_features, compute_subspace_distance

MAX_COMPONENT_COUNT = 64
FAMILIAR_QUANTILE = 0.95
"""A higher quantile would depend on a few severely diseased eyes, and vary by a fifth between training runs."""
FAMILIAR_MARGIN = 1.15


def fit_familiar_subspace(features: Float32Array) -> Float32Array:
    """Return the table that `compute_subspace_distance` reads, for `features` of shape (photographs, features)."""
    compressed = compress_features(features)
    mean = compressed.mean(0)
    scale = compressed.std(0) + 0.01
    component_count = min(MAX_COMPONENT_COUNT, min(features.shape) // 2)
    components = PCA(component_count, random_state=0).fit((compressed - mean) / scale).components_
    return np.vstack([mean, scale, components]).astype(np.float32)


def fit_max_familiar_distance(features: Float32Array, dataset_names: np.ndarray, is_gradable: Mask) -> float:
    """Measure each dataset against the subspace of the others, so that a new ordinary camera is familiar.

    Ungradable photographs do not count: some are further away than an image that shows no eye.
    """
    groups = dataset_names if len(set(dataset_names)) > 1 else np.arange(len(features)) % 2
    distances = []
    for group in np.unique(groups):
        subspace = fit_familiar_subspace(features[groups != group])
        distances += [compute_subspace_distance(row, subspace) for row in features[(groups == group) & is_gradable]]
    return round(FAMILIAR_MARGIN * float(np.quantile(distances, FAMILIAR_QUANTILE)), 4)
