"""The paper's region-level metrics, and how well the detected area separates diseased from healthy eyes."""

from __future__ import annotations  # Training also runs on Python 3.12.

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from monai_bundle.array_types import Mask, RgbImage
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.runtime.progress import ProgressReporter
from monai_bundle.structures import HARD_EXUDATE
from monai_bundle.transforms.field_of_view import find_field_of_view
from training.data.datasets import load_dataset, load_split
from training.data.labelled_image import LabelledImage, Split
from training.research.exudates.candidates import Candidates, find_candidates
from training.research.exudates.classifiers import ClassifierType
from training.research.exudates.detector import ExudateDetector
from training.research.exudates.regions import Regions
from training.research.exudates.training_samples import (
    GRADING_DATASET,
    MIN_EXUDATE_OVERLAP,
    SEGMENTATION_DATASET,
    read_exudate_mask,
)

PUBLISHED_RESULTS = {
    ClassifierType.MLP: (0.9729, 0.8157),
    ClassifierType.RBF: (0.5270, 0.9978),
    ClassifierType.SVM: (0.7703, 0.8332),
}
"""Sensitivity and specificity per region on DIARETDB1, from the paper's Table 2."""
DIABETIC_SUFFIX_BY_DATASET = {"hrf": "_dr", "fundus_avseg": "_D"}
"""File name suffixes of diabetic eyes in data sets from other cameras. Not all of those eyes have exudates."""


@dataclass(frozen=True)
class RegionCounts:
    """A confusion matrix of candidates, and counts of annotated regions. Add instances to pool photographs."""

    true_positives: int = 0
    false_negatives: int = 0
    false_positives: int = 0
    true_negatives: int = 0
    detected_annotations: int = 0
    annotations: int = 0

    def __add__(self, other: RegionCounts) -> RegionCounts:
        return RegionCounts(**{name: count + getattr(other, name) for name, count in vars(self).items()})

    def compute_metrics(self) -> dict[str, float | None]:
        """Return each metric by its column title; None if its denominator is 0."""
        correct_and_incorrect = {
            "exudates right": (self.true_positives, self.false_negatives),
            "others right": (self.true_negatives, self.false_positives),
            "PPV": (self.true_positives, self.false_positives),
            "NPV": (self.true_negatives, self.false_negatives),
            "accuracy": (self.true_positives + self.true_negatives, self.false_negatives + self.false_positives),
            "marks touched": (self.detected_annotations, self.annotations - self.detected_annotations),
        }
        return {
            title: correct / (correct + incorrect) if correct + incorrect else None
            for title, (correct, incorrect) in correct_and_incorrect.items()
        }


@dataclass(frozen=True)
class AreaComparison:
    """Each eye's detected area, in pixels of the preprocessing grid."""

    title: str
    diseased_areas: list[int]
    healthy_areas: list[int]

    @property
    def auc(self) -> float:
        labels = [1] * len(self.diseased_areas) + [0] * len(self.healthy_areas)
        return float(roc_auc_score(labels, self.diseased_areas + self.healthy_areas))


def count_regions(
    is_exudate: np.ndarray, is_selected: np.ndarray, predicted_mask: Mask, annotations: Regions
) -> RegionCounts:
    return RegionCounts(
        true_positives=int((is_exudate & is_selected).sum()),
        false_negatives=int((is_exudate & ~is_selected).sum()),
        false_positives=int((~is_exudate & is_selected).sum()),
        true_negatives=int((~is_exudate & ~is_selected).sum()),
        detected_annotations=int((annotations.average_plane(predicted_mask) > 0).sum()),
        annotations=annotations.count,
    )


def evaluate_regions(
    data_directory: Path, split: Split, detector: ExudateDetector, segmenter: Segmenter | None
) -> tuple[dict[str, RegionCounts], list[int]]:
    """Return the counts by method, and the area that the MLP detects in each eye with annotated exudates."""
    photographs = load_split(data_directory, SEGMENTATION_DATASET, split)
    counts_by_method: dict[str, RegionCounts] = defaultdict(RegionCounts)
    areas = []
    with ProgressReporter("Scoring regions", len(photographs)) as progress:
        for photograph in photographs:
            pixels = photograph.read_pixels()
            annotations = Regions(read_exudate_mask(photograph, pixels.shape))
            candidates = find_candidates(pixels, as_published=detector.as_published)
            is_exudate = candidates.compute_overlap(annotations.mask) >= MIN_EXUDATE_OVERLAP
            selections = _classify_by_each_method(candidates, pixels, detector, segmenter)
            for method, is_selected in selections.items():
                predicted_mask = candidates.create_source_mask(is_selected, pixels.shape)
                counts_by_method[method] += count_regions(is_exudate, is_selected, predicted_mask, annotations)
            if annotations.count:
                areas.append(int(candidates.regions.areas[selections[ClassifierType.MLP]].sum()))
            progress.advance()
    return counts_by_method, areas


def compare_detected_areas(
    data_directory: Path, split: Split, detector: ExudateDetector, annotated_eye_areas: list[int]
) -> list[AreaComparison]:
    """Return a comparison for each available data set that has both diseased and healthy eyes in `split`."""

    def load_photographs(dataset_name: str) -> list[LabelledImage]:
        if not (data_directory / dataset_name).is_dir():
            return []
        return [photograph for photograph in load_dataset(data_directory, dataset_name) if photograph.split == split]

    def measure_healthy_areas(photographs: list[LabelledImage]) -> list[int]:
        return _measure_areas([photograph for photograph in photographs if photograph.healthy], detector)

    healthy_areas = measure_healthy_areas(load_photographs(GRADING_DATASET))
    comparisons = [AreaComparison("IDRiD, with exudates", annotated_eye_areas, healthy_areas)]
    for dataset_name, suffix in DIABETIC_SUFFIX_BY_DATASET.items():
        photographs = load_photographs(dataset_name)
        diabetic_photographs = [photograph for photograph in photographs if photograph.image_path.stem.endswith(suffix)]
        diabetic_areas = _measure_areas(diabetic_photographs, detector)
        comparisons.append(
            AreaComparison(f"{dataset_name}, diabetic", diabetic_areas, measure_healthy_areas(photographs))
        )
    return [comparison for comparison in comparisons if comparison.diseased_areas and comparison.healthy_areas]


def _classify_by_each_method(
    candidates: Candidates, pixels: RgbImage, detector: ExudateDetector, segmenter: Segmenter | None
) -> dict[str, np.ndarray]:
    """Return each method's selection. The network selects candidates that its mask covers by MIN_EXUDATE_OVERLAP."""
    selections = {"no classifier": np.ones(candidates.regions.count, np.bool_)}
    for classifier_type in ClassifierType:
        selections[classifier_type.value] = detector.classify_candidates(candidates, classifier_type)
    if segmenter:
        prediction = segmenter.predict_lesions(pixels, find_field_of_view(pixels))[0][HARD_EXUDATE]
        mask = prediction.compute_source_mask((pixels.shape[0], pixels.shape[1]))
        selections["network"] = candidates.compute_overlap(mask) >= MIN_EXUDATE_OVERLAP
    return selections


def _measure_areas(photographs: list[LabelledImage], detector: ExudateDetector) -> list[int]:
    areas = []
    with ProgressReporter("Measuring areas", len(photographs)) as progress:
        for photograph in photographs:
            candidates = find_candidates(photograph.read_pixels(), as_published=detector.as_published)
            areas.append(int(candidates.regions.areas[detector.classify_candidates(candidates)].sum()))
            progress.advance()
    return areas
