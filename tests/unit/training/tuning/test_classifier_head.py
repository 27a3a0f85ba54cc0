import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from sklearn.metrics import roc_auc_score

from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.classifier import ClassifierOutput
from monai_bundle.inference.referral import ReferralClassifier
from monai_bundle.inference.screening import ScoreModel, ScreeningConfig
from monai_bundle.manifest import Bundle, ClassifierConfig
from training.data.labelled_image import LabelledImage, Split
from training.posttraining.observations import Observation
from training.tuning import scores
from training.tuning.classifier_head import fit_label_correction

FEATURE_COUNT = 16


def draw_site(seed, image_count, prevalence):
    """Return features, of which the first four show the disease, and the labels."""
    rng = np.random.default_rng(seed)
    is_positive = np.arange(image_count) < prevalence * image_count
    features = rng.normal(3, 1, (image_count, FEATURE_COUNT))
    features[:, :4] += 1.5 * is_positive[:, None]
    return features, is_positive


def test_fit_label_correction_at_low_prevalence_keeps_mean_logit_of_positives():
    features, is_positive = draw_site(0, 200, 0.05)
    (weights,) = fit_label_correction([features], np.full(200, 3.0), is_positive, np.arange(200)).weights
    shifts = features @ weights[:-1] + weights[-1]
    assert shifts[is_positive].mean() == pytest.approx(0, abs=1e-6)
    assert shifts[~is_positive].mean() < -1


def test_fit_label_correction_with_random_labels_repeated_by_patient_returns_none():
    features, _ = draw_site(0, 40, 0)
    is_positive = np.arange(40) % 2 == 0
    repeated = (np.repeat(array, 4, 0) for array in (np.zeros(40), is_positive, np.arange(40)))
    assert fit_label_correction([np.repeat(features, 4, 0)], *repeated) is None


def test_fit_label_correction_with_four_positive_patients_returns_none():
    features, is_positive = draw_site(0, 40, 0.1)
    assert fit_label_correction([features], np.zeros(40), is_positive, np.arange(40)) is None


def test_tune_scores_with_grades_improves_every_member_on_other_patients(tmp_path, monkeypatch):
    base, tuned = Bundle(tmp_path / "base"), Bundle(tmp_path / "tuned")
    (base.root / "models" / "classifiers").mkdir(parents=True)
    config = ClassifierConfig(architecture="", around="field", size=1, labels=("mild", "referable"), step_count=1)
    for name in "ab":
        base.get_classifier_path(name, "json").write_text(config.model_dump_json())
        save_file(
            {"heads": np.zeros((2, 2, FEATURE_COUNT + 1), np.float32)}, base.get_classifier_path(name, "safetensors")
        )
    model = ScoreModel(weights={"referable": 0.5}, means={"referable": 0}, bias=0, threshold=0.6)
    screening = ScreeningConfig(scores={Diagnosis.REFERABLE: model}, max_familiar_distance=1)
    base.get_model_path("screening", "json").write_text(screening.model_dump_json())
    base.get_model_path("referral", "json").write_text(
        ReferralClassifier(weights=(1,), bias=0, threshold=0.5).model_dump_json()
    )
    shutil.copytree(base.root, tuned.root)
    observations = [
        Observation(
            LabelledImage("site", str(index), Split.TRAINING, Path(), diagnoses={Diagnosis.REFERABLE: bool(label)}),
            np.zeros(1),
            None,
            ClassifierOutput({"referable": np.zeros(4)}, np.concatenate([row, row[::-1]])),
        )
        for index, (row, label) in enumerate(zip(*draw_site(0, 80, 0.5), strict=True))
    ]
    monkeypatch.setattr(scores, "_observe_images", lambda *_: observations)

    notes = scores.tune_scores(base, tuned, [observation.image for observation in observations], [], use_grades=True)

    assert notes == ["Classifiers: tuned for referable."]
    features, is_positive = draw_site(1, 200, 0.5)
    for name, member_features in (("a", features), ("b", features[:, ::-1])):
        heads = tuned.read_classifier_heads(name)
        assert roc_auc_score(is_positive, member_features @ heads[1, 1, :-1]) > 0.9
        assert not heads[:, 0].any()
