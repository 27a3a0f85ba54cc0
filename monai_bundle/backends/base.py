"""The interface of a backend."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from monai_bundle.array_types import Float32Array, Uint8Map

type Device = Literal["auto", "cpu", "cuda"]


class BranchOutput(NamedTuple):
    """The output of one branch. Each map is uint8 of shape (labels, rows, columns), on the network input grid."""

    probability: Uint8Map
    epistemic: Uint8Map
    """Twice the standard deviation of the probability over the weight samples."""
    aleatoric: Uint8Map
    """Twice the standard deviation of the probability under the predicted logit noise."""
    features: Float32Array
    """The bottleneck features, mean-pooled and max-pooled over the image."""


class InferenceRequest(NamedTuple):
    model_name: str
    is_classifier: bool
    image: Float32Array


class Backend(Protocol):
    """Runs the branches and classifiers of one bundle. Not thread-safe."""

    def run_branch(self, branch_name: str, image: Float32Array) -> BranchOutput:
        """Run a branch on a normalised `image` of shape (rows, columns, bands)."""

    def run_classifier(self, classifier_name: str, image: Float32Array) -> Float32Array:
        """Return a classifier's feature vector for an `image` of shape (size, size, 3), from 0 to 255."""

    def run_batch(self, requests: Sequence[InferenceRequest]) -> list[Sequence[np.ndarray]]:
        """Return each request's BranchOutput, or a sequence of its feature vector. None depends on the others."""
        return [
            [self.run_classifier(name, image)] if is_classifier else self.run_branch(name, image)
            for name, is_classifier, image in requests
        ]

    def precompile_branch(self, branch_name: str, image_shape: tuple[int, ...]) -> None:
        """Start preparing a later `run_branch` call in the background. The default implementation does nothing."""
        return

    def precompile_classifier(self, classifier_name: str, image_shape: tuple[int, ...]) -> None:
        """Start preparing a later `run_classifier` call, like `precompile_branch`."""
        return
