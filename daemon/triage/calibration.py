"""Fits the referral threshold to a site's own graded cases."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import beta

from daemon.errors import FundusdError
from daemon.triage.case_rules import QUALITY_CONTROL_INTERVAL
from storage.domain.result_summary import ResultSummary
from storage.domain.statistics import GradedCase
from storage.domain.triage import Reason

CONFIDENCE_LEVEL = 0.95
MIN_CASES_PER_CLASS = 20
THRESHOLD_DEPENDENT_REASONS = {Reason.FINDINGS, Reason.QUALITY_CONTROL}


@dataclass(frozen=True)
class PilotCase:
    """One observation. The unit is the case, because cases are queued and a patient's two eyes are not independent."""

    study_date: date | None
    referral_score: float
    """The maximum over the case's photographs."""
    is_queued_for_other_reason: bool
    """Whether the case is queued at any referral threshold."""
    is_referable: bool | None
    """According to the reviewer. None if there is no verdict, or if it is inconclusive."""
    cameras: frozenset[str] = frozenset({""})


@dataclass(frozen=True)
class GradedScores:
    """The referral scores of the cases with a conclusive verdict."""

    referable_scores: Sequence[float]
    non_referable_scores: Sequence[float]

    def __post_init__(self) -> None:
        if min(len(self.referable_scores), len(self.non_referable_scores)) < MIN_CASES_PER_CLASS:
            raise FundusdError(
                f"Too few graded cases: {len(self.referable_scores)} referable and {len(self.non_referable_scores)} "
                f"non-referable under this bundle. At least {MIN_CASES_PER_CLASS} of each are needed."
            )

    @classmethod
    def from_cases(cls, cases: Sequence[PilotCase]) -> GradedScores:
        return cls(
            referable_scores=[case.referral_score for case in cases if case.is_referable is True],
            non_referable_scores=[case.referral_score for case in cases if case.is_referable is False],
        )

    def count_misses(self, threshold: float) -> int:
        return sum(score < threshold for score in self.referable_scores)

    def compute_miss_rate_bound(self, threshold: float) -> float:
        """Return the one-sided Clopper-Pearson upper bound on the miss rate, at CONFIDENCE_LEVEL."""
        miss_count = self.count_misses(threshold)
        detected_count = len(self.referable_scores) - miss_count
        return float(beta.ppf(CONFIDENCE_LEVEL, miss_count + 1, detected_count)) if detected_count else 1.0

    def compute_false_positive_rate(self, threshold: float) -> float:
        return sum(score >= threshold for score in self.non_referable_scores) / len(self.non_referable_scores)


def get_triage_score(summary: ResultSummary) -> float:
    """Return the referral score. A photograph without one is queued at any threshold, so it counts as 1."""
    return 1.0 if summary.referral_score is None else summary.referral_score


def select_pilot_cases(graded_cases: Iterable[GradedCase]) -> list[PilotCase]:
    """Return the cases that were triaged before calibration, when every case was queued.

    After calibration only a sample of the low scores is reviewed, so later verdicts would understate the miss rate.
    """
    return [
        PilotCase(
            study_date=case.study_date,
            referral_score=max(map(get_triage_score, case.summaries)),
            is_queued_for_other_reason=any(
                flag.reason not in THRESHOLD_DEPENDENT_REASONS for flag in case.triage_flags
            ),
            is_referable=combine_referable_values(case.referable_by_eye),
            cameras=case.cameras,
        )
        for case in graded_cases
        if not any(summary.thresholds.calibrated for summary in case.summaries)
    ]


def combine_referable_values(values: Sequence[bool | None]) -> bool | None:
    """Return True if any eye or image is referable, False if none is and all were graded, and otherwise None."""
    if any(values):
        return True
    return False if values and None not in values else None


def find_threshold_for_miss_rate(scores: GradedScores, max_miss_rate: float) -> float:
    """Return the highest threshold whose true miss rate is at most `max_miss_rate`, at CONFIDENCE_LEVEL."""
    thresholds = [score for score in scores.referable_scores if scores.compute_miss_rate_bound(score) <= max_miss_rate]
    if not thresholds:
        required_count = int(np.ceil(np.log(1 - CONFIDENCE_LEVEL) / np.log(1 - max_miss_rate)))
        raise FundusdError(
            f"Too few graded cases: a miss rate of {max_miss_rate:.1%} needs {required_count} referable cases, "
            f"and there are {len(scores.referable_scores)}."
        )
    return max(thresholds)


def find_threshold_for_capacity(cases: Sequence[PilotCase], daily_capacity: int) -> float:
    """Return the lowest threshold that queues at most `daily_capacity` cases on a mean day, with quality control."""
    total_capacity = daily_capacity * len({case.study_date for case in cases})
    scores = np.sort([case.referral_score for case in cases if not case.is_queued_for_other_reason])
    for threshold in (*scores, 1.0):
        unflagged_count = np.searchsorted(scores, threshold)
        if len(cases) - unflagged_count + unflagged_count / QUALITY_CONTROL_INTERVAL <= total_capacity:
            return float(threshold)
    raise FundusdError(
        f"A capacity of {daily_capacity} cases a day is too low: quality control and the other reasons exceed it."
    )


def plot_tradeoff(scores: GradedScores, threshold: float, path: Path) -> None:
    """Save a plot of the miss rate against the false positive rate, with `threshold` marked."""
    thresholds = sorted({0.0, *scores.referable_scores, 1.0})
    false_positive_percentages = [100 * scores.compute_false_positive_rate(value) for value in thresholds]
    miss_percentages = [100 * scores.count_misses(value) / len(scores.referable_scores) for value in thresholds]
    bound_percentages = [100 * scores.compute_miss_rate_bound(value) for value in thresholds]
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(false_positive_percentages, miss_percentages, label="measured")
    axes.plot(false_positive_percentages, bound_percentages, "--", label=f"{CONFIDENCE_LEVEL:.0%} upper bound")
    axes.axvline(100 * scores.compute_false_positive_rate(threshold), color="black", label=f"threshold {threshold:g}")
    axes.set(xlabel="other cases flagged, %", ylabel="referable cases missed, %", ylim=(0, 40))
    axes.legend()
    figure.savefig(path)
