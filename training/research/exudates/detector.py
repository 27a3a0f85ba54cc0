"""The fitted exudate detector, and its file format."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from monai_bundle.array_types import Mask, RgbImage
from training.errors import TrainingError
from training.research.exudates.candidates import Candidates, find_candidates
from training.research.exudates.classifiers import Classifier, ClassifierType

NEIGHBOURHOOD_RADIUS_PIXELS = 288
GRID_CELL_PIXELS = 16
MAX_STANDARD_SCORE = 5
"""Features are clipped to this, so that one outlying feature from an unfamiliar camera cannot dominate."""
CLASSIFIER_ATTRIBUTE_BY_KEY = {
    "units": "hidden_vectors",
    "offsets": "hidden_scalars",
    "weights": "output_weights",
    "bias": "output_bias",
}
"""The keys are a released file format."""


@dataclass(frozen=True)
class ExudateDetector:
    as_published: bool
    """It was fitted, and therefore runs, with no departure from the paper."""
    feature_mean: np.ndarray
    feature_std: np.ndarray
    classifiers: dict[ClassifierType, Classifier]

    def detect_exudates(self, pixels: RgbImage) -> Mask:
        candidates = find_candidates(pixels, as_published=self.as_published)
        return candidates.create_source_mask(self.classify_candidates(candidates), pixels.shape)

    def classify_candidates(
        self, candidates: Candidates, classifier_type: ClassifierType = ClassifierType.MLP
    ) -> np.ndarray:
        return self.compute_scores(candidates.features, candidates.regions.centroids, classifier_type) > 0

    def compute_scores(
        self, features: np.ndarray, centroids: np.ndarray, classifier_type: ClassifierType
    ) -> np.ndarray:
        """Score the regions of one image. A positive score is an exudate."""
        scores = self.classifiers[classifier_type].compute_scores(self.standardize_features(features))
        return scores if self.as_published else _blend_with_neighbours(scores, centroids)

    def standardize_features(self, features: np.ndarray) -> np.ndarray:
        standard_scores = (features - self.feature_mean) / self.feature_std
        return np.asarray(np.clip(standard_scores, -MAX_STANDARD_SCORE, MAX_STANDARD_SCORE))


def save_detector(detector: ExudateDetector, path: Path) -> None:
    arrays = {
        f"{classifier_type}.{key}": getattr(classifier, attribute)
        for classifier_type, classifier in detector.classifiers.items()
        for key, attribute in CLASSIFIER_ATTRIBUTE_BY_KEY.items()
    }
    arrays |= {"published": [detector.as_published], "mean": detector.feature_mean, "spread": detector.feature_std}
    tensors = {key: np.ascontiguousarray(array, np.float32) for key, array in arrays.items()}
    path.write_bytes(safetensors.numpy.save(tensors))


def load_detector(path: Path) -> ExudateDetector:
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        classifiers = {
            classifier_type: Classifier(
                classifier_type,
                **{
                    attribute: arrays[f"{classifier_type}.{key}"]
                    for key, attribute in CLASSIFIER_ATTRIBUTE_BY_KEY.items()
                },
            )
            for classifier_type in ClassifierType
        }
        return ExudateDetector(bool(arrays["published"][0]), arrays["mean"], arrays["spread"], classifiers)
    except OSError as error:
        raise TrainingError(f"The classifier {path} cannot be read: {error.strerror}.") from error
    except (SafetensorError, KeyError) as error:
        raise TrainingError(f"{path} is not a classifier. Create one with `fundus-train exudates fit`.") from error


def _blend_with_neighbours(scores: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Weight each score 2:1 with the maximum in its neighbourhood, because exudates occur in clusters."""
    cell_indices = tuple((centroids // GRID_CELL_PIXELS).astype(int).T)
    cell_maxima = np.full([axis.max(initial=0) + 1 for axis in cell_indices], -1e9)
    np.maximum.at(cell_maxima, cell_indices, scores)
    kernel_size = 2 * NEIGHBOURHOOD_RADIUS_PIXELS // GRID_CELL_PIXELS + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (kernel_size, kernel_size))
    return np.asarray((2 * scores + cv2.dilate(cell_maxima, kernel)[cell_indices]) / 3)
