from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from monai_bundle.diagnoses import Diagnosis
from training.data.diagnosis_labels import parse_odir_keywords
from training.data.labelled_image import LabelledImage, Split
from training.posttraining.prediction_interval import fit_prediction_interval
from training.posttraining.screening import (
    FALSE_POSITIVE_RATES,
    ImageEvidence,
    fit_score,
)


def create_evidence(diagnoses, evidence):
    return ImageEvidence(LabelledImage("camera", "1", Split.VALIDATION, Path(), diagnoses=diagnoses), evidence, None)


def test_fit_score_with_two_sources_is_calibrated_and_meets_false_positive_rate():
    rng = np.random.default_rng(0)
    classifier_logits, lesion_logits = rng.normal(size=(2, 4000))
    true_probabilities = 1 / (1 + np.exp(1 - 2 * classifier_logits - lesion_logits))
    is_referable = rng.random(4000) < true_probabilities
    results = [
        create_evidence({Diagnosis.REFERABLE: bool(label)}, {"referable": first, "lesions": second})
        for label, first, second in zip(is_referable, classifier_logits, lesion_logits, strict=True)
    ]
    model = fit_score(Diagnosis.REFERABLE, results)
    scores = np.array([model.predict_probability(result.evidence) for result in results])
    assert np.abs(scores - true_probabilities).mean() < 0.02
    assert np.mean(scores[~is_referable] >= model.threshold) == pytest.approx(
        FALSE_POSITIVE_RATES[Diagnosis.REFERABLE], abs=0.005
    )
    assert fit_score(Diagnosis.GLAUCOMA, results) is None


def test_fit_score_of_glaucoma_still_ranks_eyes_when_the_best_source_fails_on_a_new_camera():
    rng = np.random.default_rng(0)

    def create_results(field_separation):
        return [
            create_evidence(
                {Diagnosis.GLAUCOMA: label},
                {
                    "glaucoma": rng.normal(field_separation * label),
                    "disc_glaucoma": rng.normal(1.2 * label),
                    "cup_to_disc": rng.normal(0.5 + 0.12 * label, 0.1),
                },
            )
            for label in [False, True] * 500
        ]

    model = fit_score(Diagnosis.GLAUCOMA, create_results(field_separation=4))

    scores = [model.predict_probability(result.evidence) for result in create_results(field_separation=0)]
    assert roc_auc_score([False, True] * 500, scores) > 0.82


def test_fit_prediction_interval_covers_each_convention():
    residuals = {"small cups": np.linspace(-0.2, 0, 99), "large cups": np.linspace(0, 0.1, 99), "few": [0.9]}
    assert fit_prediction_interval(residuals) == pytest.approx((-0.192, 0.096), abs=0.001)
    assert fit_prediction_interval({"few": [0.9]}) is None


@pytest.mark.parametrize(
    ("keywords", "expected_positive", "expected_unknown"),
    [
        ("lens dust\uff0cnormal fundus", set(), set()),
        ("moderate non proliferative retinopathy", {"mild", "moderate", "referable"}, {"sight_threatening"}),
        ("drusen", set(), {"macular_degeneration"}),
        ("suspected glaucoma,pathological myopia", {"glaucoma", "myopia", "other_disease"}, set()),
    ],
)
def test_parse_odir_keywords_separates_unknown_from_absent(keywords, expected_positive, expected_unknown):
    labels = parse_odir_keywords(keywords)
    assert {label for label, value in labels.items() if value} == expected_positive
    assert {label for label, value in labels.items() if value is None} == expected_unknown
