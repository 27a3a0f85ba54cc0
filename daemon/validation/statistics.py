"""Diagnostic accuracy with 95% confidence intervals. A figure without a denominator is None."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import expit, logit
from scipy.stats import binomtest, norm, rankdata

from daemon.triage.calibration import CONFIDENCE_LEVEL
from daemon.validation.evidence import ImageGroup

GRADE_COUNT = 5


class Estimate(BaseModel, frozen=True):
    value: float
    low: float | None
    high: float | None


class Proportion(Estimate, frozen=True):
    """With the exact (Clopper-Pearson) interval."""

    count: int
    total: int


class DecisionAccuracy(BaseModel, frozen=True):
    sensitivity: Proportion | None
    specificity: Proportion | None
    positive_predictive_value: Proportion | None
    negative_predictive_value: Proportion | None
    sight_threatening_sensitivity: Proportion | None
    workload: Proportion | None
    """The fraction that is positive, including those without a reference grade."""


class Accuracy(BaseModel, frozen=True):
    count: int
    referable_count: int
    inconclusive_count: int
    """Those that the grader found ungradable. They count only towards `workload`."""
    auc: Estimate | None
    referral: DecisionAccuracy
    """Positive means a referral score at or above the threshold, or ungradable for the model."""
    any_flag: DecisionAccuracy
    """Positive means any reason for review."""


class GradeAgreement(BaseModel, frozen=True):
    confusion_matrix: list[list[int]]
    """Eyes by reference grade (rows) and model grade (columns): ICDR 0 to 4, then ungradable."""
    quadratic_kappa: float | None


def estimate_proportion(outcomes: Sequence[bool]) -> Proportion | None:
    if not outcomes:
        return None
    count, total = sum(outcomes), len(outcomes)
    low, high = binomtest(count, total).proportion_ci(CONFIDENCE_LEVEL, "exact")
    return Proportion(value=count / total, low=low, high=high, count=count, total=total)


def estimate_auc(positive_scores: Sequence[float], negative_scores: Sequence[float]) -> Estimate | None:
    """Return the AUC with DeLong's interval on the logit scale. There is no interval if the variance is undefined."""
    positive_count, negative_count = len(positive_scores), len(negative_scores)
    if not (positive_count and negative_count):
        return None
    ranks = rankdata([*positive_scores, *negative_scores])
    positive_placements = (ranks[:positive_count] - rankdata(positive_scores)) / negative_count
    negative_placements = (ranks[positive_count:] - rankdata(negative_scores)) / positive_count
    auc = float(positive_placements.mean())
    if min(positive_count, negative_count) < 2:
        return Estimate(value=auc, low=None, high=None)
    variance = positive_placements.var(ddof=1) / positive_count + negative_placements.var(ddof=1) / negative_count
    if not variance:
        return Estimate(value=auc, low=None, high=None)
    half_width = norm.ppf((1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(variance) / (auc * (1 - auc))
    return Estimate(value=auc, low=expit(logit(auc) - half_width), high=expit(logit(auc) + half_width))


def compute_accuracy(groups: Sequence[ImageGroup]) -> Accuracy:
    positive_scores = [group.triage_score for group in groups if group.is_referable]
    negative_scores = [group.triage_score for group in groups if group.is_referable is False]
    return Accuracy(
        count=len(groups),
        referable_count=len(positive_scores),
        inconclusive_count=len(groups) - len(positive_scores) - len(negative_scores),
        auc=estimate_auc(positive_scores, negative_scores),
        referral=_compute_decision_accuracy(groups, [group.is_referred for group in groups]),
        any_flag=_compute_decision_accuracy(groups, [group.is_flagged for group in groups]),
    )


def compute_grade_agreement(eyes: Sequence[ImageGroup]) -> GradeAgreement | None:
    """Return None if the model graded no eye, as under a bundle without classifiers."""
    if all(eye.model_grade is None for eye in eyes):
        return None
    matrix = np.zeros((GRADE_COUNT + 1, GRADE_COUNT + 1), np.int64)
    for eye in eyes:
        matrix[tuple(GRADE_COUNT if grade is None else grade for grade in (eye.grade, eye.model_grade))] += 1
    observed = matrix[:GRADE_COUNT, :GRADE_COUNT]
    weights = np.subtract.outer(np.arange(GRADE_COUNT), np.arange(GRADE_COUNT)) ** 2
    chance_disagreement = (weights * np.outer(observed.sum(axis=1), observed.sum(axis=0))).sum()
    kappa = 1 - observed.sum() * (weights * observed).sum() / chance_disagreement if chance_disagreement else None
    return GradeAgreement(confusion_matrix=matrix.tolist(), quadratic_kappa=kappa)


def _compute_decision_accuracy(groups: Sequence[ImageGroup], decisions: Sequence[bool]) -> DecisionAccuracy:
    pairs = list(zip(groups, decisions, strict=True))
    conclusive = [(truth, decision) for group, decision in pairs if (truth := group.is_referable) is not None]
    return DecisionAccuracy(
        sensitivity=estimate_proportion([decision for truth, decision in conclusive if truth]),
        specificity=estimate_proportion([not decision for truth, decision in conclusive if not truth]),
        positive_predictive_value=estimate_proportion([truth for truth, decision in conclusive if decision]),
        negative_predictive_value=estimate_proportion([not truth for truth, decision in conclusive if not decision]),
        sight_threatening_sensitivity=estimate_proportion(
            [decision for group, decision in pairs if group.is_sight_threatening]
        ),
        workload=estimate_proportion(decisions),
    )
