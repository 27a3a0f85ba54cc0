from datetime import date

import numpy as np
import pytest

from daemon.errors import FundusdError
from daemon.triage.calibration import GradedScores, PilotCase, find_threshold_for_capacity, find_threshold_for_miss_rate

NON_REFERABLE_SCORES = [0.1] * 20


def test_miss_rate_threshold_over_simulated_sites_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    sites = [GradedScores(rng.random(80).tolist(), NON_REFERABLE_SCORES) for _ in range(100)]
    # With uniform scores, the true miss rate equals the threshold.
    miss_rates = np.array([find_threshold_for_miss_rate(scores, 0.1) for scores in sites])
    assert (miss_rates <= 0.1).mean() >= 0.93
    assert miss_rates.mean() > 0.04


def test_miss_rate_threshold_with_too_few_cases_reports_required_count():
    with pytest.raises(FundusdError, match="59 referable cases, and there are 58"):
        find_threshold_for_miss_rate(GradedScores([0.9] * 58, NON_REFERABLE_SCORES), 0.05)
    assert find_threshold_for_miss_rate(GradedScores([0.9] * 59, NON_REFERABLE_SCORES), 0.05) == 0.9
    with pytest.raises(FundusdError, match="At least 20"):
        GradedScores([0.9] * 19, NON_REFERABLE_SCORES)


def test_capacity_threshold_with_other_reasons_counts_them_and_quality_control():
    cases = [PilotCase(date(2026, 1, 1 + index % 2), index / 100, index < 10, None) for index in range(100)]
    # Two days of 23 cases: 10 queued for other reasons, 30 flagged, and 6 sampled from the other 60.
    assert find_threshold_for_capacity(cases, 23) == 0.7
    with pytest.raises(FundusdError, match="too low"):
        find_threshold_for_capacity(cases, 9)
