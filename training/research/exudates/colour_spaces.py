"""The paper's colour spaces."""

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, RgbImage


def compute_colour_components(colours: RgbImage) -> dict[str, Float32Array]:
    """Convert RGB colours of shape (n, 3) to R, G, H, S, V and I in [0, 1], and CIE L, u and v divided by 100."""
    rgb = colours.astype(np.float32) / np.float32(255)
    if not len(rgb):
        return dict.fromkeys("RGHSVILuv", rgb[:, 0])
    hue, saturation, value = cv2.cvtColor(rgb[None], cv2.COLOR_RGB2HSV)[0].T
    # Hue wraps at cyan, which no retina contains. Wrapping at red would split the background into two clusters.
    hue = (hue / 360 + 0.5) % 1
    luv = cv2.cvtColor(rgb[None], cv2.COLOR_RGB2Luv)[0].T / 100
    return dict(zip("RGHSVILuv", (rgb[:, 0], rgb[:, 1], hue, saturation, value, rgb.mean(1), *luv), strict=True))


def apply_decorrelation_stretch(colours: RgbImage, reference_colours: RgbImage) -> Float32Array:
    """Apply the transform that decorrelates the channels of `reference_colours`, preserving means and variances."""
    mean = reference_colours.mean(0)
    covariance = np.cov(reference_colours.T) + 1e-3 * np.eye(3)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    transform = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T * np.sqrt(np.diag(covariance))
    return np.asarray((colours - mean) @ transform + mean, np.float32)
