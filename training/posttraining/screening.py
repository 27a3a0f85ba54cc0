"""Fit the screening scores, their default thresholds and the subspace of familiar photographs, on validation data."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from monai_bundle.array_types import Float32Array
from monai_bundle.diagnoses import RETINOPATHY_LEVELS, Diagnosis
from monai_bundle.inference.classifier import DISC_EVIDENCE_PREFIX, ClassifierEnsemble
from monai_bundle.inference.novelty import SUBSPACE_FILE_STEM
from monai_bundle.inference.referral import ReferralClassifier
from monai_bundle.inference.screening import (
    CUP_TO_DISC_EVIDENCE,
    LESION_EVIDENCE,
    ScoreModel,
    ScreeningConfig,
    collect_evidence,
)
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle
from monai_bundle.runtime.progress import ProgressReporter
from training.data.datasets import list_present_datasets, load_dataset
from training.data.labelled_image import LabelledImage, Split
from training.errors import TrainingError
from training.posttraining.novelty import fit_familiar_subspace, fit_max_familiar_distance
from training.posttraining.observations import Observation, observe_image

SCREENING_DATASETS = ("odir", "eyepacs", "rahim", "idrid_grading", "fives", "origa")
"""DDR is left out because all its eyes are diseased, and G1020 because no evidence predicts its glaucoma labels.
DeepDRiD and RIM-ONE are left out to measure new cameras."""
EXTRA_EVIDENCE = {
    **dict.fromkeys((*RETINOPATHY_LEVELS, Diagnosis.REFERABLE, Diagnosis.SIGHT_THREATENING), (LESION_EVIDENCE,)),
    Diagnosis.GLAUCOMA: (DISC_EVIDENCE_PREFIX + Diagnosis.GLAUCOMA, CUP_TO_DISC_EVIDENCE),
}
"""What a score combines with the classifiers' logit for its own label."""
EQUALLY_WEIGHTED_DIAGNOSES = (Diagnosis.GLAUCOMA,)
"""Their standardised evidence shares one coefficient. Fitted separately on the training cameras, the coefficients
favour the whole-field classifiers, whose glaucoma logit transfers to a new camera much worse than the rest."""
FALSE_POSITIVE_RATES = {
    Diagnosis.REFERABLE: 0.11,
    Diagnosis.SIGHT_THREATENING: 0.015,
    Diagnosis.GLAUCOMA: 0.06,
    Diagnosis.MACULAR_DEGENERATION: 0.06,
    Diagnosis.OTHER_DISEASE: 0.025,
    Diagnosis.UNGRADABLE: 0.03,
}
"""A default threshold flags this fraction of the negative photographs that have no other disease either."""
MAX_LESION_IMAGE_COUNT = 250
"""The lesion branch is slow, so the retinopathy scores are fitted on an even sample of a larger dataset."""
L2_PENALTY = 1.0


@dataclass(frozen=True)
class ImageEvidence:
    image: LabelledImage
    evidence: dict[str, float]
    features: Float32Array


def load_screening_images(data_directory: Path, site_datasets: Iterable[str] = ()) -> list[LabelledImage]:
    """List the validation photographs that have image-level labels."""
    names = [*list_present_datasets(data_directory, SCREENING_DATASETS), *site_datasets]
    images = (image for name in names for image in load_dataset(data_directory, name))
    return [image for image in images if image.split == Split.VALIDATION and image.diagnoses]


def extract_evidence(segmenter: Segmenter, images: Sequence[LabelledImage]) -> list[ImageEvidence]:
    """Run the classifiers on each image, and only those branches that its labels need."""
    ensemble = ClassifierEnsemble(segmenter.bundle, segmenter.backend)
    referral_classifier = ReferralClassifier.from_bundle(segmenter.bundle)
    image_counts = Counter(image.dataset for image in images)
    results = []
    with ProgressReporter("Classifying validation photographs", len(images)) as progress:
        for index, image in enumerate(images):
            stride = image_counts[image.dataset] // MAX_LESION_IMAGE_COUNT + 1
            needs_lesions = image.diagnoses.get(Diagnosis.REFERABLE) is not None and index % stride == 0
            branch_names = ["lesions"] if needs_lesions else []
            if image.diagnoses.get(Diagnosis.GLAUCOMA) is not None:
                branch_names.append("disc")
            observation = observe_image(image, segmenter, branch_names, ensemble)
            assert observation.classifier_output
            score = referral_classifier.predict_probability(observation.lesion_features) if needs_lesions else None
            evidence = collect_evidence(observation.classifier_output, score, observation.cup_to_disc)
            results.append(ImageEvidence(image, evidence, observation.classifier_output.features))
            progress.advance()
    return results


def write_screening_model(bundle: Bundle, results: Sequence[ImageEvidence], base: ScreeningConfig | None) -> None:
    """Write `screening.json` and `familiar_subspace.npy`. A score that `results` cannot fit is taken from `base`."""
    scores = {}
    for diagnosis in Diagnosis:
        score = fit_score(diagnosis, results) or (base.scores.get(diagnosis) if base else None)
        if not score:
            raise TrainingError(f'The validation data needs positive and negative photographs of "{diagnosis}".')
        scores[diagnosis] = score
    features = np.stack([result.features for result in results])
    np.save(bundle.get_model_path(SUBSPACE_FILE_STEM, "npy"), fit_familiar_subspace(features).astype(np.float16))
    quality = scores[Diagnosis.UNGRADABLE]
    is_gradable = np.array([quality.predict_probability(result.evidence) <= quality.threshold for result in results])
    dataset_names = np.array([result.image.dataset for result in results])
    max_distance = fit_max_familiar_distance(features, dataset_names, is_gradable)
    write_screening_config(bundle, ScreeningConfig(scores=scores, max_familiar_distance=max_distance))


def write_screening_config(bundle: Bundle, config: ScreeningConfig) -> None:
    bundle.get_model_path("screening", "json").write_text(config.model_dump_json(indent=1) + "\n")


def fit_score(diagnosis: Diagnosis, results: Sequence[ImageEvidence]) -> ScoreModel | None:
    """Fit one score. Return None unless `results` have both positives and negatives."""
    if LESION_EVIDENCE in EXTRA_EVIDENCE.get(diagnosis, ()):
        results = [result for result in results if LESION_EVIDENCE in result.evidence]
    known = [result for result in results if result.image.diagnoses.get(diagnosis) is not None]
    is_positive = [bool(result.image.diagnoses[diagnosis]) for result in known]
    if len(set(is_positive)) < 2:
        return None
    candidates = (diagnosis.value, *EXTRA_EVIDENCE.get(diagnosis, ()))
    names = [name for name in candidates if any(name in result.evidence for result in known)]
    table = np.array([[result.evidence.get(name, np.nan) for name in names] for result in known])
    means = np.nanmean(table, 0)
    scales = np.nanstd(table, 0) + 1e-6
    inputs = np.nan_to_num((table - means) / scales)
    if diagnosis in EQUALLY_WEIGHTED_DIAGNOSES:
        inputs = inputs.sum(1, keepdims=True)
    regression = LogisticRegression(alpha=L2_PENALTY).fit(inputs, is_positive)
    # More evidence of a disease must never lower its score, whatever a small sample suggests.
    weights = regression.coef_[0].clip(min=0) / scales
    model = ScoreModel(
        weights=dict(zip(names, weights.round(4).tolist(), strict=True)),
        means=dict(zip(names, means.round(4).tolist(), strict=True)),
        bias=round(float(regression.intercept_[0]), 4),
    )
    # Datasets that do not record the label count as negative too, so that the threshold suits their cameras.
    negatives = [
        result
        for result in results
        if result.image.diagnoses.get(diagnosis, False) is False and not _has_queued_diagnosis(result.image)
    ]
    if diagnosis not in FALSE_POSITIVE_RATES or not negatives:
        return model
    negative_scores = [model.predict_probability(result.evidence) for result in negatives]
    threshold = float(np.quantile(negative_scores, 1 - FALSE_POSITIVE_RATES[diagnosis]))
    return model.model_copy(update={"threshold": round(threshold, 4)})


def restore_glaucoma_score(model: ScoreModel, base: Sequence[Observation], tuned: Sequence[Observation]) -> ScoreModel:
    """Recentre the cup-to-disc ratio, since drawing every cup smaller makes no eye healthier."""
    shifts = [
        after.cup_to_disc - before.cup_to_disc
        for before, after in zip(base, tuned, strict=True)
        if before.cup_to_disc is not None and after.cup_to_disc is not None
    ]
    if CUP_TO_DISC_EVIDENCE not in model.means or not any(shifts):
        return model
    centre = round(model.means[CUP_TO_DISC_EVIDENCE] + float(np.mean(shifts)), 4)
    return model.model_copy(update={"means": model.means | {CUP_TO_DISC_EVIDENCE: centre}})


def _has_queued_diagnosis(image: LabelledImage) -> bool:
    return any(image.diagnoses.get(diagnosis) for diagnosis in FALSE_POSITIVE_RATES)
