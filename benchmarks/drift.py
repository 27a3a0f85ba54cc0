"""Measures how often drift detection warns on simulated batch runs: python -m benchmarks.drift"""

import numpy as np

from daemon.monitoring.drift import CameraHistory, CaseScores, detect_drift

RUN_COUNT = 2000
CASES_PER_RUN = 40
BASELINE_RUN_COUNT = 25
RUNS_PER_BASELINE = 20
SCENARIOS = {
    "no change": {},
    "no change, but runs differ by 0.2 SD": {"between_run_deviation": 0.2},
    "uncertainty up by 0.5 SD": {"shift": 0.5},
    "uncertainty up by 1 SD": {"shift": 1},
    "ungradable from 8% to 40%": {"ungradable_fraction": 0.4},
}


def simulate_run(
    rng: np.random.Generator, between_run_deviation: float, shift: float = 0, ungradable_fraction: float = 0.08
) -> list[CaseScores]:
    """Draw logit-normal scores. `between_run_deviation` and `shift` are in between-case standard deviations."""
    means = rng.normal(0, between_run_deviation, 2) + np.array([shift - 1, -2])
    logits = rng.normal(means, 1, (CASES_PER_RUN, 2))
    return [CaseScores(tuple(scores), bool(rng.random() < ungradable_fraction)) for scores in 1 / (1 + np.exp(-logits))]


def count_warnings(run_count: int, between_run_deviation: float = 0, **changes: float) -> int:
    """Count the runs that raise a warning. `changes` are passed to `simulate_run`, except for the baseline."""
    rng = np.random.default_rng(0)
    warning_count = 0
    for _ in range(run_count // RUNS_PER_BASELINE):
        baseline_cases = [case for _ in range(BASELINE_RUN_COUNT) for case in simulate_run(rng, between_run_deviation)]
        for _ in range(RUNS_PER_BASELINE):
            history = CameraHistory(simulate_run(rng, between_run_deviation, **changes), baseline_cases)
            warning_count += bool(detect_drift({"": history}))
    return warning_count


if __name__ == "__main__":
    for title, parameters in SCENARIOS.items():
        print(f"{title}: {count_warnings(RUN_COUNT, **parameters)} of {RUN_COUNT} runs")
