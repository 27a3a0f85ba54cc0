"""Compare posterior sampling methods by how well their uncertainty detects their own errors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from monai_bundle.array_types import RgbImage
from monai_bundle.manifest import SamplingMethod
from monai_bundle.runtime.progress import ProgressReporter
from monai_bundle.transforms.field_of_view import find_field_of_view
from training.data.labelled_image import LabelledImage
from training.errors import TrainingError
from training.evaluation.branch_evaluation import BranchEvaluation, BranchPredictor, evaluate_branch
from training.evaluation.markdown_table import MarkdownTable
from training.evaluation.metrics import sum_histograms

COMPARED_METHODS: tuple[SamplingMethod, ...] = ("single", "dropout", "swa", "swag", "swag-head")
U_METRICS = ("PR-AUC", "ROC-AUC", "sensitivity", "PPV", "specificity")
COLUMNS = (
    *("photographs", "method", "Dice", "AP: chance", "AP: error probability", "AP: epistemic"),
    *(f"U-{name}" for name in U_METRICS),
    *("AURC", "AURC: random", "AURC: oracle", "CPU seconds"),
)


class ImageGroup(NamedTuple):
    name: str
    images: list[LabelledImage]
    corruption: Callable[[RgbImage], RgbImage] = np.asarray


def simulate_defocus(pixels: RgbImage) -> RgbImage:
    sigma = find_field_of_view(pixels).circle.diameter / 250
    return np.asarray(cv2.GaussianBlur(pixels, (0, 0), sigma), np.uint8)


def simulate_underexposure(pixels: RgbImage) -> RgbImage:
    """Reduce the brightness to a fifth, and add shot noise."""
    noise = np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    return np.asarray((pixels / np.float32(5) + noise * np.sqrt(pixels / np.float32(40))).clip(0, 255), np.uint8)


def build_comparison_table(
    predictors: dict[SamplingMethod, BranchPredictor], datasets: dict[str, list[LabelledImage]]
) -> MarkdownTable:
    """Evaluate each method on each dataset, and on a blurred and an underexposed sample of all the datasets."""
    labels = next(iter(predictors.values())).branch_config.network.labels
    for name, images in datasets.items():
        if not images[0].read_ground_truth().keys() & labels:
            raise TrainingError(f'Dataset "{name}" has no masks of any of: {", ".join(labels)}.')
    mixed_images = [image for images in datasets.values() for image in images][:: len(datasets)]
    groups = [
        *(ImageGroup(name, images) for name, images in datasets.items()),
        ImageGroup("blurred", mixed_images, simulate_defocus),
        ImageGroup("dim", mixed_images, simulate_underexposure),
    ]
    evaluations: dict[tuple[str, SamplingMethod], list[BranchEvaluation]] = {
        (name, method): [] for name in (*(group.name for group in groups), "all") for method in predictors
    }
    with ProgressReporter("Comparing methods", sum(len(group.images) for group in groups)) as progress:
        for group in groups:
            for image in group.images:
                pixels = group.corruption(image.read_pixels())
                ground_truth = image.read_ground_truth()
                for method, predictor in predictors.items():
                    evaluation, _ = evaluate_branch(predictor, pixels, ground_truth)
                    evaluations[group.name, method].append(evaluation)
                    evaluations["all", method].append(evaluation)
                progress.advance()
    rows: list[tuple[str | float, ...]] = [(*key, *_compute_row(values)) for key, values in evaluations.items()]
    return MarkdownTable("Error detection, by method", COLUMNS, rows)


def compute_risk_coverage_area(errors: np.ndarray, uncertainties: Sequence[float]) -> float:
    """Return the AURC: the mean error of the k least uncertain images, averaged over every k."""
    sorted_errors = errors[np.argsort(uncertainties, kind="stable")]
    return float(np.mean(sorted_errors.cumsum() / np.arange(1, len(errors) + 1)))


def _compute_row(evaluations: list[BranchEvaluation]) -> list[float]:
    """Return the values of COLUMNS from "Dice" onwards."""
    histograms = {
        name: sum_histograms(evaluation.error_detection_histograms[name] for evaluation in evaluations)
        for name in evaluations[0].error_detection_histograms
    }
    dice_errors = np.array([evaluation.dice_error for evaluation in evaluations])
    total_metrics = histograms["total"].compute_metrics()
    confusion = histograms["total"].confusion
    return [
        1 - dice_errors.mean(),
        confusion[1].sum() / confusion.sum(),
        *(histograms[name].compute_metrics().get("PR-AUC", np.nan) for name in ("error probability", "epistemic")),
        *(total_metrics.get(name, np.nan) for name in U_METRICS),
        compute_risk_coverage_area(dice_errors, [evaluation.expected_dice_error for evaluation in evaluations]),
        dice_errors.mean(),
        compute_risk_coverage_area(dice_errors, dice_errors.tolist()),
        float(np.mean([evaluation.cpu_seconds for evaluation in evaluations])),
    ]
