"""Tune the screening scores on a site's grades, and keep them as sensitive as the base bundle's."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import expit, logit

from monai_bundle.backends.factory import create_backend
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.classifier import ClassifierEnsemble
from monai_bundle.inference.referral import ReferralClassifier
from monai_bundle.inference.screening import ScoreModel, ScreeningConfig, collect_evidence
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import CLASSIFIER_HEADS_KEY, Bundle
from monai_bundle.runtime.progress import ProgressReporter
from training.data.labelled_image import LabelledImage
from training.posttraining.observations import EVIDENCE_BRANCHES, Observation, observe_image
from training.posttraining.screening import FALSE_POSITIVE_RATES, restore_glaucoma_score, write_screening_config
from training.tuning.classifier_head import fit_label_correction

FLAGGED_DIAGNOSES = tuple(diagnosis for diagnosis in FALSE_POSITIVE_RATES if diagnosis != Diagnosis.UNGRADABLE)
"""The diseases whose thresholds queue a case."""
MAX_LOGIT = 15


def tune_scores(
    base: Bundle, output: Bundle, images: Sequence[LabelledImage], tuned_branches: Collection[str], *, use_grades: bool
) -> list[str]:
    """Update the lesion score, the classifiers' heads and the thresholds in `output`. Return notes on the changes.

    Args:
        output: A copy of `base`, with the weights of `tuned_branches` changed.
        images: No held-out patient's.
    """
    base_observations = _observe_images(base, images)
    observations = _observe_again(output, base_observations, tuned_branches)
    base_referral = ReferralClassifier.from_bundle(base)
    referral = restore_lesion_score(base_referral, base_observations, observations)
    config = ScreeningConfig.from_bundle(base)
    if not config:
        base_scores, scores = (
            np.array([model.predict_probability(observation.lesion_features) for observation in group])
            for model, group in ((base_referral, base_observations), (referral, observations))
        )
        is_positive = np.array([bool(image.referable) for image in images], np.bool_)
        threshold = match_sensitivity(base_referral.threshold, base_scores[is_positive], scores[is_positive])
        _write_referral(output, base_referral, referral.model_copy(update={"threshold": threshold}))
        return ["The base bundle has no classifiers, so it learns nothing from grades."]
    _write_referral(output, base_referral, referral)
    notes = []
    corrected_diagnoses = []
    models = {}
    for diagnosis, base_model in config.scores.items():
        model = models[diagnosis] = restore_glaucoma_score(base_model, base_observations, observations)
        indices = [index for index, image in enumerate(images) if image.diagnoses.get(diagnosis) is not None]
        if not indices:
            continue
        graded = [observations[index] for index in indices]
        is_positive = np.array([observation.image.diagnoses[diagnosis] for observation in graded], np.bool_)
        base_scores = _compute_scores(base_model, base_referral, [base_observations[index] for index in indices])
        scores = _compute_scores(model, referral, graded)
        if use_grades and (validated := _correct_heads(output, diagnosis, model, graded, scores)) is not None:
            corrected_diagnoses.append(diagnosis.replace("_", " "))
            scores = validated
        threshold = match_sensitivity(model.threshold, base_scores[is_positive], scores[is_positive])
        if diagnosis in FLAGGED_DIAGNOSES and threshold < model.threshold:
            notes.append(f"Threshold of {diagnosis}: lowered from {model.threshold} to {threshold}, for sensitivity.")
            models[diagnosis] = model.model_copy(update={"threshold": threshold})
    if models != config.scores:
        write_screening_config(output, config.model_copy(update={"scores": models}))
    if corrected_diagnoses:
        notes.insert(0, f"Classifiers: tuned for {', '.join(corrected_diagnoses)}.")
    elif use_grades and any(image.diagnoses for image in images):
        notes.insert(0, "Classifiers: unchanged, since the grades are too few or improve no score in cross-validation.")
    return notes


def match_sensitivity(threshold: float, base_scores: np.ndarray, tuned_scores: np.ndarray) -> float:
    """Return the highest threshold, up to `threshold`, that flags as many of these positives as the base did."""
    flagged_count = np.count_nonzero(base_scores >= threshold)
    if np.count_nonzero(tuned_scores >= threshold) >= flagged_count:
        return threshold
    return float(np.floor(np.sort(tuned_scores)[-flagged_count] * 1e4) / 1e4)


def restore_lesion_score(
    referral: ReferralClassifier, base: Sequence[Observation], tuned: Sequence[Observation]
) -> ReferralClassifier:
    """Raise the bias by the mean logit that fainter or fewer lesions cost the eyes with retinopathy."""
    losses = [
        np.dot(referral.weights, before.lesion_features - after.lesion_features)
        for before, after in zip(base, tuned, strict=True)
        if before.image.referable
        or (
            before.image.referable is None
            and referral.predict_probability(before.lesion_features) >= referral.threshold
        )
    ]
    return referral.model_copy(update={"bias": referral.bias + max(float(np.mean(losses or [0])), 0)})


def _correct_heads(
    bundle: Bundle, diagnosis: Diagnosis, model: ScoreModel, observations: Sequence[Observation], scores: np.ndarray
) -> np.ndarray | None:
    """Write a correction of `diagnosis` to the field classifiers, and return the cross-validated scores under it."""
    names = [name for name, config in bundle.classifiers.items() if config.around == "field"]
    evidence_weight = model.weights.get(diagnosis)
    if not evidence_weight or not all(diagnosis in bundle.classifiers[name].labels for name in names):
        return None
    features = np.stack([output.features for item in observations if (output := item.classifier_output)])
    feature_counts = [bundle.read_classifier_heads(name).shape[2] - 1 for name in names]
    logits = logit(scores).clip(-MAX_LOGIT, MAX_LOGIT)
    correction = fit_label_correction(
        np.split(features.astype(np.float64), np.cumsum(feature_counts)[:-1], 1),
        logits,
        np.array([observation.image.diagnoses[diagnosis] for observation in observations], np.bool_),
        np.array([observation.image.patient for observation in observations]),
    )
    if not correction:
        return None
    for name, weights in zip(names, correction.weights, strict=True):
        path = bundle.get_classifier_path(name, "safetensors")
        heads = bundle.read_classifier_heads(name).copy()
        heads[:, bundle.classifiers[name].labels.index(diagnosis)] += weights / evidence_weight
        save_file({key: array.copy() for key, array in load_file(path).items()} | {CLASSIFIER_HEADS_KEY: heads}, path)
    return np.asarray(expit(logits + correction.validated_shifts))


def _compute_scores(model: ScoreModel, referral: ReferralClassifier, observations: Sequence[Observation]) -> np.ndarray:
    evidence = (
        collect_evidence(output, referral.predict_probability(observation.lesion_features), observation.cup_to_disc)
        for observation in observations
        if (output := observation.classifier_output)
    )
    return np.array(list(map(model.predict_probability, evidence)))


def _write_referral(bundle: Bundle, base: ReferralClassifier, tuned: ReferralClassifier) -> None:
    if tuned != base:
        bundle.get_model_path("referral", "json").write_text(tuned.model_dump_json() + "\n")


def _observe_images(bundle: Bundle, images: Sequence[LabelledImage]) -> list[Observation]:
    segmenter = Segmenter(bundle, create_backend(bundle))
    ensemble = ClassifierEnsemble(bundle, segmenter.backend) if bundle.classifiers else None
    observations = []
    with ProgressReporter("Scoring with the base bundle", len(images)) as progress:
        for image in images:
            observations.append(observe_image(image, segmenter, EVIDENCE_BRANCHES, ensemble))
            progress.advance()
    return observations


def _observe_again(bundle: Bundle, observations: list[Observation], branch_names: Collection[str]) -> list[Observation]:
    """Recompute only what depends on `branch_names`."""
    if EVIDENCE_BRANCHES.isdisjoint(branch_names):
        return observations
    segmenter = Segmenter(bundle, create_backend(bundle))
    updated = []
    with ProgressReporter("Scoring with the tuned branches", len(observations)) as progress:
        for observation in observations:
            tuned = observe_image(observation.image, segmenter, branch_names)
            features = (tuned if "lesions" in branch_names else observation).lesion_features
            cup_to_disc = (tuned if "disc" in branch_names else observation).cup_to_disc
            updated.append(replace(observation, lesion_features=features, cup_to_disc=cup_to_disc))
            progress.advance()
    return updated
