"""Evaluate a whole bundle on labelled images, at source resolution, with bootstrap confidence intervals.

The metric names are the keys of `figures.json`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from monai_bundle.array_types import Mask
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.screening import Screener, ScreeningScores
from monai_bundle.inference.segmentation import UNCERTAINTY_MAP_NAMES, Segmentation
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.runtime.progress import ProgressReporter
from monai_bundle.structures import (
    ARTERY,
    CUP,
    DISC,
    HARD_EXUDATE,
    LESIONS,
    MICROANEURYSM,
    STRUCTURES,
    VEIN,
    VESSEL,
    Structure,
)
from training.data.labelled_image import GroundTruth, LabelledImage, decode_mask, encode_mask
from training.evaluation.diagnosis_metrics import compute_diagnosis_metrics
from training.evaluation.metrics import (
    PixelHistogram,
    compute_dice,
    compute_vessel_metrics,
    count_matched_regions,
    sum_histograms,
)

IDRID_IMAGE_WIDTH = 4288
"""Fovea errors are scaled to an image of this width, for comparison with the IDRiD challenge."""
BOOTSTRAP_SAMPLE_COUNT = 200
DICE_METRICS_BY_GROUP = {
    "vessels": ("artery Dice", "vein Dice"),
    "disc": ("optic disc Dice", "optic cup Dice"),
    "lesions": ("lesion Dice",),
}
"""The metrics that each uncertainty group is compared with."""


@dataclass(frozen=True)
class ImageEvaluation:
    """One image's contribution to the dataset's metrics."""

    image: LabelledImage
    metrics: dict[str, float]
    """The metrics that are averaged over images."""
    histograms: dict[str, PixelHistogram]
    """Keyed by label, for the metrics that are pooled over pixels."""
    uncertainty_by_group: dict[str, float]
    scores: ScreeningScores
    exudate_area: int
    microaneurysm_counts: np.ndarray | None
    """The result of `count_matched_regions`."""
    error_histogram: PixelHistogram | None
    """The result of `compute_error_histogram`."""

    @property
    def mean_dice(self) -> float:
        return float(np.mean([value for name, value in self.metrics.items() if name.endswith("Dice")] or [0]))


@dataclass(frozen=True)
class MetricEstimate:
    """A metric with its 95% confidence interval. The field names are keys of `figures.json`."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class DatasetEvaluation:
    name: str
    evaluations: list[ImageEvaluation]
    estimates: dict[str, MetricEstimate]


def evaluate_dataset(
    name: str, images: list[LabelledImage], segmenter: Segmenter, screener: Screener
) -> DatasetEvaluation:
    """Segment and evaluate every image."""
    evaluations = []
    with ProgressReporter(f"Evaluating {name}", len(images)) as progress:
        for image in images:
            evaluations.append(evaluate_image(image, segmenter, screener))
            progress.advance()
    return DatasetEvaluation(name, evaluations, estimate_metrics(evaluations, screener.thresholds))


def evaluate_image(image: LabelledImage, segmenter: Segmenter, screener: Screener) -> ImageEvaluation:
    """Analyse an image, and compare the result with every annotation that it has."""
    pixels = image.read_pixels()
    segmentation, scores = screener.screen_image(pixels, segmenter.segment_image(pixels))
    ground_truth = image.read_ground_truth()
    masks = {
        structure: segmentation.compute_mask(structure) for structure in STRUCTURES if structure.label in ground_truth
    }
    histograms = compute_label_histograms(segmentation, masks, ground_truth)

    def get_true_mask(structure: Structure) -> Mask:
        return decode_mask(ground_truth[structure.label].mask, segmentation.shape)

    metrics = compute_vessel_metrics(masks[ARTERY], masks[VEIN], ground_truth) if {ARTERY, VEIN} <= masks.keys() else {}
    if VESSEL in ground_truth and ARTERY not in masks:
        vessel_mask = segmentation.compute_mask(ARTERY) | segmentation.compute_mask(VEIN)
        metrics["vessel Dice"] = compute_dice(vessel_mask, decode_mask(ground_truth[VESSEL].mask, segmentation.shape))
    for structure in (DISC, CUP):
        if structure in masks:
            metrics[f"{structure.label} Dice"] = compute_dice(masks[structure], get_true_mask(structure))
    if lesion_histograms := [histograms[lesion.label] for lesion in LESIONS if lesion in masks]:
        metrics["lesion Dice"] = sum_histograms(lesion_histograms).compute_dice()
    microaneurysm_counts = None
    if MICROANEURYSM in masks:
        microaneurysm_counts = count_matched_regions(masks[MICROANEURYSM], get_true_mask(MICROANEURYSM))
    return ImageEvaluation(
        image=image,
        metrics=metrics | _compute_image_label_metrics(image, segmentation),
        histograms=histograms,
        uncertainty_by_group=segmentation.compute_group_uncertainty(),
        scores=scores,
        exudate_area=int(np.count_nonzero(segmentation.predictions[HARD_EXUDATE].mask)),
        microaneurysm_counts=microaneurysm_counts,
        error_histogram=compute_error_histogram(segmentation, masks, ground_truth) if masks else None,
    )


def compute_label_histograms(
    segmentation: Segmentation, masks: dict[Structure, Mask], ground_truth: dict[str, GroundTruth]
) -> dict[str, PixelHistogram]:
    """Score the probability map and predicted mask of each structure in `masks`. The result is keyed by label."""
    return {
        structure.label: PixelHistogram.from_prediction(
            segmentation.compute_probability(structure), mask, ground_truth[structure.label]
        )
        for structure, mask in masks.items()
    }


def compute_error_histogram(
    segmentation: Segmentation, masks: dict[Structure, Mask], ground_truth: dict[str, GroundTruth]
) -> PixelHistogram:
    """Score the error probability map as a detector of the pixels where any of the predicted `masks` is wrong."""
    shape = segmentation.shape
    uncertainty_maps = segmentation.compute_uncertainty_maps(masks)
    error_probability = segmentation.resample_to_source(uncertainty_maps[UNCERTAINTY_MAP_NAMES[0]])
    error_mask = reduce(
        or_, (mask ^ decode_mask(ground_truth[structure.label].mask, shape) for structure, mask in masks.items())
    )
    ignore_mask = reduce(or_, (decode_mask(ground_truth[structure.label].ignore_mask, shape) for structure in masks))
    errors = GroundTruth(encode_mask(error_mask), encode_mask(ignore_mask))
    return PixelHistogram.from_prediction(error_probability, error_probability > 127, errors)


def estimate_metrics(
    evaluations: list[ImageEvaluation], thresholds: dict[Diagnosis, float]
) -> dict[str, MetricEstimate]:
    """Aggregate the metrics, with percentile intervals from a bootstrap over patients."""
    patients = list(_group_evaluations(evaluations, lambda image: image.patient).values())
    rng = np.random.default_rng(0)
    replicates = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        indices = rng.integers(len(patients), size=len(patients))
        resampled = [evaluation for index in indices for evaluation in patients[index]]
        replicates.append(aggregate_metrics(resampled, thresholds))
    estimates = {}
    for name, value in aggregate_metrics(evaluations, thresholds).items():
        low, high = np.nanpercentile([replicate.get(name, np.nan) for replicate in replicates], (2.5, 97.5))
        estimates[name] = MetricEstimate(float(value), float(low), float(high))
    return estimates


def aggregate_metrics(evaluations: list[ImageEvaluation], thresholds: dict[Diagnosis, float]) -> dict[str, float]:
    """Return every metric that the images' annotations allow."""
    values_by_name: dict[str, list[float]] = {}
    for evaluation in evaluations:
        for name, value in evaluation.metrics.items():
            values_by_name.setdefault(name, []).append(value)
    return (
        {name: float(np.mean(values)) for name, values in values_by_name.items()}
        | _aggregate_pixel_metrics(evaluations)
        | _aggregate_lesion_metrics(evaluations)
        | compute_uncertainty_correlations(evaluations)
        | compute_diagnosis_metrics([(evaluation.image, evaluation.scores) for evaluation in evaluations], thresholds)
    )


def sum_label_histograms(evaluations: list[ImageEvaluation]) -> dict[str, PixelHistogram]:
    """Pool each label's pixels over the images."""
    histograms_by_label: dict[str, list[PixelHistogram]] = {}
    for evaluation in evaluations:
        for label, histogram in evaluation.histograms.items():
            histograms_by_label.setdefault(label, []).append(histogram)
    return {label: sum_histograms(histograms) for label, histograms in histograms_by_label.items()}


def compute_uncertainty_correlations(evaluations: list[ImageEvaluation]) -> dict[str, float]:
    """Return the Spearman correlation between each group's uncertainty and its true error, 1 - Dice."""
    metrics = {}
    for group, names in DICE_METRICS_BY_GROUP.items():
        pairs = [
            (evaluation.uncertainty_by_group[group], 1 - np.mean(dice_values))
            for evaluation in evaluations
            if (dice_values := [evaluation.metrics[name] for name in names if name in evaluation.metrics])
        ]
        if pairs and np.ptp(pairs, axis=0).all():
            metrics[f"{group} uncertainty Spearman"] = float(spearmanr(*zip(*pairs, strict=True)).statistic)
    return metrics


def _compute_image_label_metrics(image: LabelledImage, segmentation: Segmentation) -> dict[str, float]:
    """Compute the metrics whose ground truth is not a mask."""
    predictions = segmentation.predictions
    metrics: dict[str, float] = {}
    if (expert_ratio := image.read_cup_to_disc()) is not None:
        metrics["cup-to-disc error"] = abs((segmentation.cup_to_disc or 0) - expert_ratio)
    if image.fovea:
        metrics["fovea found"] = segmentation.fovea is not None
        if segmentation.fovea:
            distance = segmentation.fovea.distance_to(image.fovea)
            metrics["fovea error"] = distance * IDRID_IMAGE_WIDTH / segmentation.shape[1]
    if image.healthy:
        lesion_count = sum(len(predictions[lesion].regions.areas) - 1 for lesion in LESIONS)
        metrics["false lesions, healthy photograph"] = lesion_count
        metrics["healthy photographs with none"] = lesion_count == 0
    return metrics


def _aggregate_pixel_metrics(evaluations: list[ImageEvaluation]) -> dict[str, float]:
    histograms = sum_label_histograms(evaluations)
    metrics = {
        f"{label} {name}": value
        for label, histogram in histograms.items()
        for name, value in histogram.compute_metrics().items()
    }
    if all(f"{lesion.label} PR-AUC" in metrics for lesion in LESIONS):
        metrics["mean lesion PR-AUC"] = float(np.mean([metrics[f"{lesion.label} PR-AUC"] for lesion in LESIONS]))
        areas = {lesion.label: histograms[lesion.label].compute_idrid_pr_area() for lesion in LESIONS}
        metrics |= {f"{label} area, 33 thresholds": area for label, area in areas.items()}
        metrics["mean lesion area, 33 thresholds"] = float(np.mean(list(areas.values())))
    if error_histograms := [evaluation.error_histogram for evaluation in evaluations if evaluation.error_histogram]:
        error_metrics = sum_histograms(error_histograms).compute_metrics()
        metrics |= {f"error map {name}": error_metrics[name] for name in ("PR-AUC", "ECE") if name in error_metrics}
    return metrics


def _aggregate_lesion_metrics(evaluations: list[ImageEvaluation]) -> dict[str, float]:
    metrics = {}
    region_counts = [
        evaluation.microaneurysm_counts for evaluation in evaluations if evaluation.microaneurysm_counts is not None
    ]
    if region_counts:
        matched_counts, total_counts = np.sum(region_counts, 0).T
        precision, recall = matched_counts / np.maximum(total_counts, 1)
        metrics["single microaneurysm F1"] = 2 * precision * recall / max(precision + recall, 1e-9)
    labelled = [evaluation for evaluation in evaluations if evaluation.image.has_exudates is not None]
    has_exudates = [evaluation.image.has_exudates for evaluation in labelled]
    if len(set(has_exudates)) == 2:
        metrics["exudate AUC"] = roc_auc_score(has_exudates, [evaluation.exudate_area for evaluation in labelled])
    return metrics


def _group_evaluations(
    evaluations: list[ImageEvaluation], get_key: Callable[[LabelledImage], str]
) -> dict[str, list[ImageEvaluation]]:
    groups: dict[str, list[ImageEvaluation]] = {}
    for evaluation in evaluations:
        groups.setdefault(get_key(evaluation.image), []).append(evaluation)
    return groups
