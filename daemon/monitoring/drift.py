"""Detect a shift in a camera's results, such as a dirty lens, new firmware or a new operator would cause.

The sampling unit is the case, because one patient's photographs are correlated. A warning requires both statistical
significance and a minimum effect size, because the patient population differs from run to run.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
from scipy import stats

from daemon.context import SiteContext
from storage.repositories.statistics import list_camera_case_scores

SCORE_NAMES = ("uncertainty", "referral score")
BASELINE_PERIOD = timedelta(days=180)
MIN_CURRENT_CASES = 10
MIN_BASELINE_CASES = 50
FAMILY_WISE_ERROR_RATE = 0.001
"""Probability of any warning after a run with no drift. A Bonferroni correction divides it among the tests."""
MIN_AUC_SHIFT = 0.2
"""Minimum distance from 0.5 of the probability that a current case scores above a baseline case."""
MIN_UNGRADABLE_RATE_CHANGE = 0.1


@dataclass(frozen=True)
class CaseScores:
    """The results of one case on one camera."""

    scores: tuple[float | None, ...]
    """Mean over the photographs, in the order of SCORE_NAMES."""
    is_ungradable: bool
    """True if any photograph was ungradable."""


@dataclass(frozen=True)
class CameraHistory:
    current_cases: list[CaseScores]
    baseline_cases: list[CaseScores]


class _Shift(NamedTuple):
    p_value: float
    description: str


def load_camera_histories(context: SiteContext, run_start_time: datetime) -> dict[str, CameraHistory]:
    """Return each camera's cases since `run_start_time`, and in the BASELINE_PERIOD before it."""
    with context.store.begin_read() as unit:
        rows = list_camera_case_scores(unit, run_start_time - BASELINE_PERIOD)
    histories: dict[str, CameraHistory] = defaultdict(lambda: CameraHistory([], []))
    for row in rows:
        history = histories[row.camera]
        cases = history.current_cases if row.analysed_at >= run_start_time else history.baseline_cases
        cases.append(CaseScores((row.uncertainty, row.referral_score), row.has_ungradable_photograph))
    return dict(histories)


def detect_drift(histories_by_camera: Mapping[str, CameraHistory]) -> list[str]:
    """Return a warning for each score, and for the ungradable rate, that has shifted on any camera."""
    testable_histories = {
        camera: history
        for camera, history in histories_by_camera.items()
        if len(history.current_cases) >= MIN_CURRENT_CASES and len(history.baseline_cases) >= MIN_BASELINE_CASES
    }
    test_count = len(testable_histories) * (len(SCORE_NAMES) + 1)
    return [
        f"Camera {camera or 'without a name'!r} may have drifted: {shift.description} "
        f"({len(history.current_cases)} cases, against {len(history.baseline_cases)} earlier). Inspect its photographs."
        for camera, history in sorted(testable_histories.items())
        for shift in (*_find_score_shifts(history), *_find_ungradable_rate_shift(history))
        if shift.p_value < FAMILY_WISE_ERROR_RATE / test_count
    ]


def _find_score_shifts(history: CameraHistory) -> Iterator[_Shift]:
    """Apply the Mann-Whitney U test to each score. It makes no assumption about the scores' distribution."""
    for index, score_name in enumerate(SCORE_NAMES):
        current_scores, baseline_scores = (
            [score for case in cases if (score := case.scores[index]) is not None]
            for cases in (history.current_cases, history.baseline_cases)
        )
        if not (current_scores and baseline_scores):
            continue
        test_result = stats.mannwhitneyu(current_scores, baseline_scores)
        auc = test_result.statistic / len(current_scores) / len(baseline_scores)
        if abs(auc - 0.5) >= MIN_AUC_SHIFT:
            yield _Shift(
                test_result.pvalue,
                f"its median {score_name} went from {np.median(baseline_scores):.2g} "
                f"to {np.median(current_scores):.2g}",
            )


def _find_ungradable_rate_shift(history: CameraHistory) -> Iterator[_Shift]:
    """Apply Fisher's exact test to the fraction of ungradable cases."""
    contingency_table = np.array(
        [
            np.bincount([case.is_ungradable for case in cases], minlength=2)
            for cases in (history.current_cases, history.baseline_cases)
        ]
    )
    current_rate, baseline_rate = contingency_table[:, 1] / contingency_table.sum(1)
    if abs(current_rate - baseline_rate) >= MIN_UNGRADABLE_RATE_CHANGE:
        yield _Shift(
            stats.fisher_exact(contingency_table).pvalue,
            f"cases with an ungradable photograph went from {baseline_rate:.0%} to {current_rate:.0%}",
        )
