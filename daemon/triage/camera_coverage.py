"""Fits one referral threshold, and decides which cameras the evidence covers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scipy.stats import binom

from daemon.errors import FundusdError
from daemon.triage.calibration import (
    CONFIDENCE_LEVEL,
    GradedScores,
    PilotCase,
    find_threshold_for_capacity,
    find_threshold_for_miss_rate,
)
from daemon.triage.thresholds import normalize_camera_name

MIN_CAMERA_CASES_PER_CLASS = 10


@dataclass(frozen=True)
class Calibration:
    threshold: float
    scores: GradedScores
    """Those of the covered cameras."""
    cameras: tuple[str, ...]
    exclusion_reasons: dict[str, str]
    """For each other camera in the evidence."""


def fit_calibration(cases: Sequence[PilotCase], max_miss_rate: float | None, daily_capacity: int | None) -> Calibration:
    """Fit the threshold to `max_miss_rate` if it is given, and otherwise to `daily_capacity`.

    A camera with too few cases, or with significantly more misses than the others, is excluded before the final fit.
    """
    cases = [replace(case, cameras=frozenset(map(normalize_camera_name, case.cameras))) for case in cases]
    cases_by_camera: dict[str, list[PilotCase]] = defaultdict(list)
    for case in cases:
        for camera in case.cameras:
            cases_by_camera[camera].append(case)
    exclusion_reasons = {
        camera: reason for camera in sorted(cases_by_camera) if (reason := _describe_shortage(cases_by_camera[camera]))
    }
    while True:
        try:
            threshold, scores = _fit_threshold(cases, set(exclusion_reasons), max_miss_rate, daily_capacity)
        except FundusdError as error:
            details = (f"Camera {camera!r} is excluded: {reason}." for camera, reason in exclusion_reasons.items())
            raise FundusdError("\n".join([str(error), *details])) from None
        cameras = tuple(sorted(cases_by_camera.keys() - exclusion_reasons.keys()))
        miss_rate_bound = scores.compute_miss_rate_bound(threshold)
        new_reasons = {
            camera: reason
            for camera in cameras
            if (reason := _describe_excess_misses(cases_by_camera[camera], threshold, miss_rate_bound))
        }
        if not new_reasons:
            return Calibration(threshold, scores, cameras, exclusion_reasons)
        exclusion_reasons |= new_reasons


def _fit_threshold(
    cases: Sequence[PilotCase], excluded_cameras: set[str], max_miss_rate: float | None, daily_capacity: int | None
) -> tuple[float, GradedScores]:
    scores = GradedScores.from_cases([case for case in cases if not case.cameras & excluded_cameras])
    if max_miss_rate:
        return find_threshold_for_miss_rate(scores, max_miss_rate), scores
    # The cases of an excluded camera are all queued, so they use capacity at any threshold.
    cases = [
        replace(case, is_queued_for_other_reason=True) if case.cameras & excluded_cameras else case for case in cases
    ]
    return find_threshold_for_capacity(cases, daily_capacity or 0), scores


def _describe_shortage(cases: Sequence[PilotCase]) -> str | None:
    referable_count, other_count = (sum(case.is_referable is value for case in cases) for value in (True, False))
    if min(referable_count, other_count) >= MIN_CAMERA_CASES_PER_CLASS:
        return None
    return (
        f"it has {referable_count} referable and {other_count} other cases, "
        f"and needs {MIN_CAMERA_CASES_PER_CLASS} of each"
    )


def _describe_excess_misses(cases: Sequence[PilotCase], threshold: float, miss_rate_bound: float) -> str | None:
    referable_scores = [case.referral_score for case in cases if case.is_referable]
    miss_count = sum(score < threshold for score in referable_scores)
    if binom.sf(miss_count - 1, len(referable_scores), miss_rate_bound) >= 1 - CONFIDENCE_LEVEL:
        return None
    return f"a threshold of {threshold:g} misses {miss_count} of its {len(referable_scores)} referable cases"
