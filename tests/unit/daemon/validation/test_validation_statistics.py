import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from daemon.validation.evidence import ScoredImage, group_by_eye, group_by_patient
from daemon.validation.report import write_report
from daemon.validation.scoring import ValidationRun
from daemon.validation.statistics import compute_accuracy, compute_grade_agreement, estimate_auc, estimate_proportion
from daemon.validation.summary import summarise_run


def create_image(patient_index, eye_index, grade, referral_score, **overrides):
    defaults = {"row": 2, "image": "", "eye": None, "camera": "", "dicom_camera": "", "referral_threshold": 0.5}
    return ScoredImage(
        patient_index=patient_index,
        eye_index=eye_index,
        grade=grade,
        referral_score=referral_score,
        **defaults | {"oedema": None, "model_grade": None, "reasons": ()} | overrides,
    )


def test_estimate_proportion_with_no_failure_matches_closed_form():
    estimate = estimate_proportion([True] * 20)
    assert (estimate.low, estimate.high) == pytest.approx((0.025 ** (1 / 20), 1))
    assert estimate_proportion([]) is None


def test_estimate_auc_with_ties_matches_scikit_learn():
    scores = np.random.default_rng(0).integers(0, 5, 50) + np.repeat([1, 0], [20, 30])
    assert estimate_auc(scores[:20], scores[20:]).value == pytest.approx(roc_auc_score(np.arange(50) < 20, scores))
    assert estimate_auc([0.8, 0.9], [0.1, 0.2]).low is None


def test_estimate_auc_over_simulated_sites_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    true_auc = 0.8556  # Phi(1.5 / sqrt(2)).
    estimates = [estimate_auc(rng.normal(1.5, 1, 40), rng.normal(0, 1, 80)) for _ in range(400)]
    assert 0.92 < np.mean([estimate.low < true_auc < estimate.high for estimate in estimates]) < 0.98


def test_grade_agreement_with_random_grades_matches_scikit_learn():
    grades = np.random.default_rng(0).integers(0, 5, (60, 2)).tolist()
    images = [create_image(index, index, truth, 0.5, model_grade=model) for index, (truth, model) in enumerate(grades)]
    agreement = compute_grade_agreement(group_by_eye([*images, create_image(60, 60, 3, None)]))
    assert agreement.quadratic_kappa == pytest.approx(cohen_kappa_score(*np.transpose(grades), weights="quadratic"))
    assert agreement.confusion_matrix[3][5] == 1


def test_accuracy_by_eye_and_patient_uses_worst_photograph():
    images = [
        create_image(0, 0, 2, 0.1),
        create_image(0, 0, 2, 0.9),
        create_image(0, 1, 1, 0.2, oedema=True, reasons=("uncertainty",)),
        create_image(1, 2, 0, None),
        create_image(2, 3, 1, 0.1),
        create_image(2, 4, None, 0.1),
    ]
    by_eye, by_patient = compute_accuracy(group_by_eye(images)), compute_accuracy(group_by_patient(images))
    assert {name: (proportion.count, proportion.total) for name, proportion in by_eye.referral} == {
        "sensitivity": (1, 2),
        "specificity": (1, 2),
        "positive_predictive_value": (1, 2),
        "negative_predictive_value": (1, 2),
        "sight_threatening_sensitivity": (0, 1),
        "workload": (2, 5),
    }
    assert by_eye.any_flag.sight_threatening_sensitivity.value == 1
    assert (by_patient.count, by_patient.inconclusive_count, by_patient.referral.sensitivity.value) == (3, 1, 1)
    assert by_patient.referral.positive_predictive_value.value == 0.5
    assert by_patient.referral.negative_predictive_value is None


def test_report_with_model_grades_and_no_referable_eye_shows_confusion_matrix(tmp_path):
    images = [create_image(index, index, index % 2, 0.1, model_grade=index % 2) for index in range(5)]
    write_report(summarise_run(ValidationRun(images), "test-bundle"), {}, tmp_path)
    page = (tmp_path / "validation.html").read_text()
    assert '<td class="agreement">3</td>' in page
    assert "both graded: 1.000" in page
    assert "No patient is referable" in page
