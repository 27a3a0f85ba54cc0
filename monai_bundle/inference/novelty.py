"""Out-of-distribution detection: the distance of a feature vector from the principal subspace of familiar ones."""

import numpy as np

from monai_bundle.array_types import Float32Array
from monai_bundle.manifest import Bundle

SUBSPACE_FILE_STEM = "familiar_subspace"


def read_familiar_subspace(bundle: Bundle) -> Float32Array:
    with bundle.translate_load_errors(SUBSPACE_FILE_STEM):
        return np.asarray(np.load(bundle.get_model_path(SUBSPACE_FILE_STEM, "npy")), np.float32)


def compress_features(features: Float32Array) -> Float32Array:
    """Take the square root. Otherwise the few large features of a severe disease would dominate the distance."""
    return np.sqrt(features)


def compute_subspace_distance(features: Float32Array, subspace: Float32Array) -> float:
    """Return the root mean square of the standardised `features`, less their projection on `subspace`.

    Args:
        subspace: Row 0 is the mean of the compressed features, and row 1 their scale. The others are orthonormal.
    """
    standardised = (compress_features(features) - subspace[0]) / subspace[1]
    coordinates = np.einsum("cf,f->c", subspace[2:], standardised)
    residual = standardised - np.einsum("cf,c->f", subspace[2:], coordinates)
    return float(np.sqrt(np.mean(residual**2)))
