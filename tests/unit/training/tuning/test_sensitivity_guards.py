"""The rules that stop tuning from passing diseased eyes."""

from pathlib import Path

import numpy as np
import pytest

from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.referral import ReferralClassifier
from monai_bundle.inference.screening import ScoreModel, ScreeningScores
from training.data.diagnosis_labels import build_grade_labels
from training.data.labelled_image import LabelledImage, Split
from training.posttraining.observations import Observation
from training.posttraining.screening import restore_glaucoma_score
from training.tuning.branch_selection import has_lost_pseudo_labels, select_fraction
from training.tuning.held_out import BundleResults, find_regressions
from training.tuning.mask_errors import MaskErrors
from training.tuning.scores import match_sensitivity, restore_lesion_score


def create_image(patient, grade):
    diagnoses = {} if grade is None else build_grade_labels(grade)
    return LabelledImage("site", patient, Split.TEST, Path(f"{patient}.png"), diagnoses=diagnoses)


def create_results(referral_scores, mask_errors):
    scores = [ScreeningScores({Diagnosis.REFERABLE: score}) for score in referral_scores]
    return BundleResults(scores, mask_errors, {Diagnosis.REFERABLE: 0.2})


@pytest.mark.parametrize(("tuned_scores", "expected"), [([0.9, 0.15, 0.12], 0.15), ([0.9, 0.8, 0.7], 0.2)])
def test_match_sensitivity_lowers_but_never_raises_threshold(tuned_scores, expected):
    assert match_sensitivity(0.2, np.array([0.9, 0.3, 0.1]), np.array(tuned_scores)) == pytest.approx(
        expected, abs=1e-4
    )


def test_restore_lesion_score_with_fainter_lesions_keeps_diseased_eyes_score():
    referral = ReferralClassifier(weights=(2,), bias=-3, threshold=0.5)
    diseased, healthy = create_image("a", 2), create_image("b", 0)
    base, tuned = (
        [
            Observation(image, np.array([area]), None, None)
            for image, area in zip((diseased, healthy), areas, strict=True)
        ]
        for areas in ((2, 1), (1.5, 0))
    )

    assert restore_lesion_score(referral, base, tuned).bias == -2
    assert restore_lesion_score(referral, tuned, base) == referral


def test_restore_glaucoma_score_with_smaller_cups_keeps_probability():
    model = ScoreModel(weights={"cup_to_disc": 5}, means={"cup_to_disc": 0.5}, bias=-1)
    base, tuned = ([Observation(create_image("a", 0), np.zeros(1), ratio, None)] for ratio in (0.8, 0.7))
    restored = restore_glaucoma_score(model, base, tuned)
    assert restored.predict_probability({"cup_to_disc": 0.7}) == pytest.approx(
        model.predict_probability({"cup_to_disc": 0.8})
    )


@pytest.mark.parametrize(
    ("missed_count", "reported_count", "expected"), [(0, 30, False), (2, 27, False), (3, 30, True), (0, 26, True)]
)
def test_has_lost_pseudo_labels_over_a_tenth_by_either_count_is_true(missed_count, reported_count, expected):
    base = MaskErrors(true_region_count=20, predicted_region_count=30)
    tuned = MaskErrors(missed_region_count=missed_count, true_region_count=20, predicted_region_count=reported_count)
    assert has_lost_pseudo_labels(base, tuned) == expected


@pytest.mark.parametrize(
    ("false_and_missed_counts", "expected"),
    [([(30, 0), (20, 1), (10, 2), (0, 3)], 0.6), ([(30, 0), (5, 9), (1, 15), (0, 20)], 0), ([(3, 0)] * 4, 0.3)],
)
def test_select_fraction_rejects_updates_that_lose_lesions(false_and_missed_counts, expected):
    errors = [MaskErrors(0, 0, false_count, missed_count, 20) for false_count, missed_count in false_and_missed_counts]
    assert select_fraction("lesions", dict(zip((0, 0.3, 0.6, 1), errors, strict=True))) == expected


@pytest.mark.parametrize(
    ("grade", "true_region_count", "expected_count"), [(2, 0, 1), (None, 3, 1), (0, 0, 0), (1, 3, 0)]
)
def test_find_regressions_reports_lost_eye_even_if_another_is_gained(grade, true_region_count, expected_count):
    images = [create_image("a", grade), create_image("b", 3)]
    mask_errors = [{"haemorrhage": MaskErrors(true_region_count=true_region_count)}, {}]
    base, tuned = (create_results(scores, mask_errors) for scores in ([0.5, 0.1], [0.1, 0.5]))
    assert len(list(find_regressions(images, base, tuned))) == expected_count


def test_find_regressions_without_held_out_patients_reports_it():
    (regression,) = find_regressions([], create_results([], []), create_results([], []))
    assert "untested" in regression
