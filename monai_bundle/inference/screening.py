"""Combines the classifiers, the lesion maps and the cup-to-disc ratio into calibrated probabilities."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from pydantic import BaseModel

from monai_bundle.backends.base import Backend
from monai_bundle.diagnoses import RETINOPATHY_LEVELS, Diagnosis
from monai_bundle.inference.classifier import ClassifierEnsemble, ClassifierOutput
from monai_bundle.inference.novelty import compute_subspace_distance, read_familiar_subspace
from monai_bundle.inference.referral import ReferralClassifier, extract_referral_features
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.manifest import Bundle
from monai_bundle.structures import HAEMORRHAGE, LESIONS
from monai_bundle.transforms.geometry import SourcePixels

LESION_EVIDENCE = "lesions"
CUP_TO_DISC_EVIDENCE = "cup_to_disc"


class ScoreModel(BaseModel, frozen=True):
    """A logistic regression on centred evidence. Evidence that is missing, such as a hidden disc's, adds nothing."""

    weights: dict[str, float]
    means: dict[str, float]
    bias: float
    threshold: float = 0.5
    """The default probability at which a photograph is flagged."""

    def predict_probability(self, evidence: Mapping[str, float]) -> float:
        terms = (
            weight * (evidence[name] - self.means[name]) for name, weight in self.weights.items() if name in evidence
        )
        return float(0.5 + 0.5 * np.tanh((sum(terms) + self.bias) / 2))


class ScreeningConfig(BaseModel, frozen=True):
    """`models/screening.json`. A bundle without classifiers has none."""

    scores: dict[Diagnosis, ScoreModel]
    max_familiar_distance: float
    """A photograph further than this from `models/familiar_subspace.npy` is unfamiliar."""

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> Self | None:
        if not bundle.classifiers:
            return None
        with bundle.translate_load_errors("screening"):
            return cls.model_validate_json(bundle.get_model_path("screening", "json").read_bytes())


@dataclass(frozen=True)
class ScreeningScores:
    probabilities: dict[Diagnosis, float]
    """A bundle without classifiers gives only REFERABLE."""
    is_ungradable: bool | None = None
    """None if the bundle has no classifiers."""
    is_unfamiliar: bool = False
    referral_logits: tuple[float, ...] = ()
    """The uncalibrated logit of REFERABLE under each weight sample of the classifiers."""

    @property
    def disagreement(self) -> float | None:
        """Twice the standard deviation of the probability of REFERABLE over the weight samples."""
        return float(np.tanh(np.divide(self.referral_logits, 2)).std()) if self.referral_logits else None

    @property
    def grade_probabilities(self) -> list[float] | None:
        """The probabilities of ICDR grades 0 to 4."""
        if RETINOPATHY_LEVELS[0] not in self.probabilities:
            return None
        at_least = np.maximum.accumulate([self.probabilities[level] for level in reversed(RETINOPATHY_LEVELS)])[::-1]
        return list(map(float, -np.diff([1, *at_least, 0])))

    @property
    def grade(self) -> int | None:
        """The median of `grade_probabilities`."""
        probabilities = self.grade_probabilities
        return int(np.searchsorted(np.cumsum(probabilities), 0.5)) if probabilities else None


def collect_evidence(
    output: ClassifierOutput, lesion_score: float | None, cup_to_disc: float | None
) -> dict[str, float]:
    """Reduce each label's samples to the logit of their mean probability, and add the segmentation's evidence."""
    evidence = {
        label: float(samples.mean() / np.sqrt(1 + np.pi / 8 * samples.var()))
        for label, samples in output.logit_samples.items()
    }
    if lesion_score is not None:
        evidence[LESION_EVIDENCE] = float(np.log((lesion_score + 1e-3) / (1 - lesion_score + 1e-3)))
    if cup_to_disc is not None:
        evidence[CUP_TO_DISC_EVIDENCE] = cup_to_disc
    return evidence


def suppress_unsupported_lesions(
    segmentation: Segmentation, scores: ScreeningScores, referral_threshold: float
) -> Segmentation:
    """Empty the lesion masks of a photograph whose scores show no retinopathy. They are dust, reflexes or drusen.

    The probability maps are unchanged, so the uncertainty map still marks each candidate.
    """
    if (
        scores.grade != 0
        or scores.probabilities[Diagnosis.REFERABLE] >= referral_threshold
        or segmentation.predictions[HAEMORRHAGE].has_confident_region
    ):
        return segmentation
    lesions = {lesion: segmentation.predictions[lesion].keep_confident_regions(np.inf) for lesion in LESIONS}
    return replace(segmentation, predictions=segmentation.predictions | lesions)


class Screener:
    """Scores a segmented photograph for each diagnosis that the bundle supports."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self._referral_classifier = ReferralClassifier.from_bundle(bundle)
        self._ensemble = ClassifierEnsemble(bundle, backend)
        self.config = ScreeningConfig.from_bundle(bundle)
        if self.config:
            self._subspace = read_familiar_subspace(bundle)

    @property
    def thresholds(self) -> dict[Diagnosis, float]:
        """The bundle's default thresholds."""
        if not self.config:
            return {Diagnosis.REFERABLE: self._referral_classifier.threshold}
        return {diagnosis: model.threshold for diagnosis, model in self.config.scores.items()}

    def screen_image(self, pixels: SourcePixels, segmentation: Segmentation) -> tuple[Segmentation, ScreeningScores]:
        """Return the segmentation to report, and the scores."""
        scores = self._score_image(pixels, segmentation)
        return suppress_unsupported_lesions(segmentation, scores, self.thresholds[Diagnosis.REFERABLE]), scores

    def _score_image(self, pixels: SourcePixels, segmentation: Segmentation) -> ScreeningScores:
        features = extract_referral_features(segmentation.predictions, segmentation.features)
        lesion_score = self._referral_classifier.predict_probability(features)
        if not self.config:
            return ScreeningScores({Diagnosis.REFERABLE: lesion_score})
        output = self._ensemble.classify_image(pixels, segmentation.field_of_view, segmentation.disc)
        evidence = collect_evidence(output, lesion_score, segmentation.cup_to_disc)
        probabilities = {label: model.predict_probability(evidence) for label, model in self.config.scores.items()}
        distance = compute_subspace_distance(output.features, self._subspace)
        return ScreeningScores(
            probabilities,
            is_ungradable=probabilities[Diagnosis.UNGRADABLE] >= self.config.scores[Diagnosis.UNGRADABLE].threshold,
            is_unfamiliar=distance > self.config.max_familiar_distance,
            referral_logits=tuple(output.logit_samples[Diagnosis.REFERABLE].tolist()),
        )
