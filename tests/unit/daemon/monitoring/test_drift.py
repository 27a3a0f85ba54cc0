import numpy as np

from benchmarks.drift import count_warnings, simulate_run
from daemon.monitoring.drift import CameraHistory, detect_drift


def test_detect_drift_without_shift_rarely_warns():
    assert count_warnings(200, 0.2) <= 4


def test_detect_drift_with_large_shift_nearly_always_warns():
    assert count_warnings(40, shift=1.2) >= 38


def test_detect_drift_with_small_shift_and_many_cases_does_not_warn():
    rng = np.random.default_rng(0)
    current_cases, baseline_cases = (
        [case for _ in range(50) for case in simulate_run(rng, 0, shift)] for shift in (0.3, 0)
    )
    assert detect_drift({"Busy": CameraHistory(current_cases, baseline_cases)}) == []
