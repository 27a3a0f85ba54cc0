"""Metrics of the image-level scores. An eye's score is the maximum over its photographs."""

from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.metrics import cohen_kappa_score, roc_auc_score

from monai_bundle.diagnoses import RETINOPATHY_LEVELS, Diagnosis
from monai_bundle.inference.screening import ScreeningScores
from training.data.labelled_image import LabelledImage


def compute_diagnosis_metrics(
    scored_images: Sequence[tuple[LabelledImage, ScreeningScores]], thresholds: Mapping[Diagnosis, float]
) -> dict[str, float]:
    """Return each label's AUC, its sensitivity and specificity if it has a threshold, and the grade's kappa."""
    scores_by_eye: dict[str, list[ScreeningScores]] = {}
    for image, scores in scored_images:
        scores_by_eye.setdefault(image.eye_id, []).append(scores)
    metrics = {}
    for diagnosis in Diagnosis:
        images = [
            image
            for image, scores in scored_images
            if image.diagnoses.get(diagnosis) is not None and diagnosis in scores.probabilities
        ]
        is_positive = np.array([image.diagnoses[diagnosis] for image in images], np.bool_)
        if is_positive.all() or not is_positive.any():
            continue
        values = np.array(
            [max(scores.probabilities[diagnosis] for scores in scores_by_eye[image.eye_id]) for image in images]
        )
        name = "referral" if diagnosis == Diagnosis.REFERABLE else diagnosis.replace("_", " ")
        metrics[f"{name} AUC"] = roc_auc_score(is_positive, values)
        if diagnosis in thresholds:
            metrics[f"{name} sensitivity"] = float((values[is_positive] >= thresholds[diagnosis]).mean())
            metrics[f"{name} specificity"] = float((values[~is_positive] < thresholds[diagnosis]).mean())
    grade_pairs = [
        (grade, max(scores.grade or 0 for scores in scores_by_eye[image.eye_id]))
        for image, scores in scored_images
        if (grade := _get_true_grade(image)) is not None and scores.grade is not None
    ]
    if len({true_grade for true_grade, _ in grade_pairs}) > 1:
        metrics["grade kappa"] = cohen_kappa_score(
            *zip(*grade_pairs, strict=True), labels=range(5), weights="quadratic"
        )
    return metrics


def _get_true_grade(image: LabelledImage) -> int | None:
    levels = [image.diagnoses.get(level) for level in RETINOPATHY_LEVELS]
    return None if None in levels else sum(map(bool, levels))
