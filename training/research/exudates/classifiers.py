"""The paper's three classifiers as plain arrays, so that inference needs no scikit-learn."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

SHIPPED_CLASSIFIERS_PATH = Path(__file__).with_name("classifiers.safetensors")


class ClassifierType(StrEnum):
    """The values prefix the keys of a classifier file."""

    MLP = "MLP"
    RBF = "RBF"
    SVM = "SVM"


@dataclass(frozen=True)
class Classifier:
    """A model with one hidden layer: ReLU units in the MLP, and Gaussian kernels in the RBF network and the SVM."""

    classifier_type: ClassifierType
    hidden_vectors: np.ndarray
    """Shape (units, features): ReLU weights, or kernel centres."""
    hidden_scalars: np.ndarray
    """Shape (units,): ReLU biases, or kernel gammas."""
    output_weights: np.ndarray
    output_bias: np.ndarray

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return one score per row of `features`. Exudates score higher."""
        if self.classifier_type == ClassifierType.MLP:
            activations = np.maximum(features @ self.hidden_vectors.T + self.hidden_scalars, 0)
        else:
            activations = compute_gaussian_kernel(features, self.hidden_vectors, self.hidden_scalars)
        return np.asarray(activations @ self.output_weights + self.output_bias)


def compute_gaussian_kernel(features: np.ndarray, centres: np.ndarray, gammas: np.ndarray) -> np.ndarray:
    squared_distances = (features**2).sum(1)[:, None] - 2 * features @ centres.T + (centres**2).sum(1)
    return np.asarray(np.exp(-gammas * squared_distances))
