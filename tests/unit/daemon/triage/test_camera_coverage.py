from datetime import date

import pytest

from daemon.errors import FundusdError
from daemon.triage.calibration import PilotCase
from daemon.triage.camera_coverage import fit_calibration


def create_cases(camera, referable_scores, other_count=20):
    scores = [*((score, True) for score in referable_scores), *[(0.05, False)] * other_count]
    return [PilotCase(date(2026, 1, 1), score, False, truth, frozenset({camera})) for score, truth in scores]


def test_fit_calibration_with_small_or_inaccurate_camera_excludes_it():
    cases = [
        *create_cases("Good", [0.5 + index / 1000 for index in range(400)]),
        *create_cases("Inaccurate", [0.1] * 6 + [0.9] * 6),
        *create_cases("Small", [0.9] * 9),
    ]
    calibration = fit_calibration(cases, 0.05, None)
    assert calibration.cameras == ("good",)
    assert "misses 6 of its 12" in calibration.exclusion_reasons["inaccurate"]
    assert "9 referable and 20 other" in calibration.exclusion_reasons["small"]
    assert len(calibration.scores.referable_scores) == 400


def test_fit_calibration_for_capacity_counts_every_case_of_excluded_camera():
    covered_cases = create_cases("Good", [0.9] * 20)
    assert fit_calibration(covered_cases, None, 22).threshold == 0.9
    with pytest.raises(FundusdError, match=r"too low.*\nCamera 'new' is excluded"):
        fit_calibration(covered_cases + create_cases("New", [], 30), None, 22)
