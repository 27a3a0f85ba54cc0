"""A healthy retina, with and without painted exudates."""

import cv2
import numpy as np
from skimage import data

from training.research.exudates.regions import Regions

HEALTHY_IMAGE = cv2.resize(data.retina(), (900, 900), interpolation=cv2.INTER_AREA)


def paint_exudates(seed=0):
    """Return HEALTHY_IMAGE with yellow flecks beside its macula, and their mask."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(HEALTHY_IMAGE.shape[:2], np.uint8)
    for cluster_centre in rng.normal((570, 440), 45, (25, 2)):
        for centre in cluster_centre + rng.normal(0, 2, (3, 2)):
            cv2.circle(mask, centre.astype(int).tolist(), int(rng.integers(1, 4)), 1, -1)
    gain = 1 + cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.7)[..., None] * (0.12, 0.6, 0.2)
    return np.clip(HEALTHY_IMAGE * gain, 0, 255).astype(np.uint8), mask > 0


def compute_region_recall(true_mask, predicted_mask):
    return (Regions(true_mask).average_plane(predicted_mask) > 0).mean()
