"""The data that a classifier is trained on."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TrainingSet:
    """All training photographs, on the training device."""

    images: Tensor
    """Shape (count, 3, size, size), uint8."""
    targets: Tensor
    """Shape (count, labels), 0 or 1."""
    label_weights: Tensor
    """Shape (count, labels); 0 where the label is unknown."""
    sampling_weights: Tensor
    """Shape (count,)."""
