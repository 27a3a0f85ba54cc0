"""Fit a correction to one label of the classifiers' linear heads, on cached features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.model_selection import GroupKFold

MIN_PATIENTS_PER_CLASS = 5
FOLD_COUNT = 5
L2_PENALTIES = (10.0, 1.0, 0.1)
"""Precisions of the prior on the correction, for feature vectors of unit mean squared norm."""
INTERCEPT_PENALTY = 1.0
MIN_LOSS_REDUCTION = 0.02
"""A correction must lower the cross-validated log loss by this fraction."""


@dataclass(frozen=True)
class LabelCorrection:
    weights: list[np.ndarray]
    """For each ensemble member, shape (features + 1,): an addition to the score's logit. The last is the bias."""
    validated_shifts: np.ndarray
    """For each photograph, the addition to its logit by a fit that excluded its patient."""


def fit_label_correction(
    member_features: Sequence[np.ndarray], logits: np.ndarray, is_positive: np.ndarray, patients: np.ndarray
) -> LabelCorrection | None:
    """Regress the labels on each member's features, with the present `logits` as an offset.

    Returns:
        None if a class has too few patients, or no penalty lowers the loss in cross-validation by patient.
    """
    if min(len(set(patients[is_positive])), len(set(patients[~is_positive]))) < MIN_PATIENTS_PER_CLASS:
        return None
    folds = list(GroupKFold(FOLD_COUNT).split(logits, groups=patients))
    shifts_by_penalty = {penalty: np.zeros(len(logits)) for penalty in L2_PENALTIES}
    for penalty, shifts in shifts_by_penalty.items():
        for fitted, held_out in folds:
            for features in member_features:
                weights = _fit_weights(features[fitted], logits[fitted], is_positive[fitted], penalty)
                shifts[held_out] += (features[held_out] @ weights[:-1] + weights[-1]) / len(member_features)
    losses = {penalty: _compute_loss(logits + shifts, is_positive) for penalty, shifts in shifts_by_penalty.items()}
    best_penalty = min(losses, key=losses.__getitem__)
    if losses[best_penalty] > (1 - MIN_LOSS_REDUCTION) * _compute_loss(logits, is_positive):
        return None
    member_weights = [_fit_weights(features, logits, is_positive, best_penalty) for features in member_features]
    return LabelCorrection(member_weights, shifts_by_penalty[best_penalty])


def _fit_weights(features: np.ndarray, logits: np.ndarray, is_positive: np.ndarray, penalty: float) -> np.ndarray:
    """Return weights that never lower the mean logit of the positives.

    A site with little disease would otherwise lower every score, and pass diseased eyes at the same thresholds.
    """
    if not is_positive.any():
        return np.zeros(features.shape[1] + 1)
    centre = features[is_positive].mean(0)
    # A feature that is nearly constant at this site may vary elsewhere, so it must not get a large weight.
    deviations = features.std(0)
    scale = (deviations + deviations.mean() + 1e-6) * np.sqrt(features.shape[1]) / 2
    design = np.column_stack([(features - centre) / scale, np.ones(len(features))])
    penalties = np.append(np.full(features.shape[1], penalty), INTERCEPT_PENALTY)

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        corrected_logits = logits + design @ weights
        gradient = design.T @ (expit(corrected_logits) - is_positive) + penalties * weights
        return _compute_loss(corrected_logits, is_positive) + penalties @ weights**2 / 2, gradient

    solution = minimize(compute_objective, np.zeros(len(penalties)), jac=True, method="L-BFGS-B").x
    slopes = solution[:-1] / scale
    return np.append(slopes, max(solution[-1], 0) - slopes @ centre)


def _compute_loss(logits: np.ndarray, is_positive: np.ndarray) -> float:
    return float(np.logaddexp(0, np.where(is_positive, -logits, logits)).sum())
