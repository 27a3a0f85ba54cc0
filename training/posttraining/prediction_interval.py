"""Fit the prediction interval of the cup-to-disc ratio, by split conformal calibration within each dataset."""

import math
from collections.abc import Iterable, Mapping, Sequence

from training.posttraining.observations import Observation

TAIL_PROBABILITY = 0.05
MIN_RESIDUAL_COUNT = 19
"""With fewer residuals, no order statistic bounds a tail of TAIL_PROBABILITY."""


def measure_cup_to_disc_residuals(observations: Iterable[Observation]) -> dict[str, list[float]]:
    """Return, by dataset, the expert's ratio minus the model's for each image that has a disc and a cup mask."""
    residuals: dict[str, list[float]] = {}
    for observation in observations:
        expert_ratio = observation.image.read_cup_to_disc()
        if expert_ratio is not None and observation.cup_to_disc is not None:
            residuals.setdefault(observation.image.dataset, []).append(expert_ratio - observation.cup_to_disc)
    return residuals


def fit_prediction_interval(residuals_by_dataset: Mapping[str, Sequence[float]]) -> tuple[float, float] | None:
    """Return the offsets that cover 90% of every dataset, whose experts each draw the cup by their own convention."""
    bounds = []
    for residuals in map(sorted, residuals_by_dataset.values()):
        if len(residuals) >= MIN_RESIDUAL_COUNT:
            rank = math.floor(TAIL_PROBABILITY * (len(residuals) + 1))
            bounds += [residuals[rank - 1], residuals[-rank]]
    return (round(min(bounds), 3), round(max(bounds), 3)) if bounds else None
