"""Fit each label's Platt scaling and thresholds on the validation examples, on the network input grid."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monai_bundle.manifest import IDENTITY_CALIBRATION, LabelCalibration, PlattParameters
from monai_bundle.networks.dense_fcn import compute_probit_scale
from monai_bundle.networks.ensemble import PosteriorEnsemble
from monai_bundle.structures import LESIONS
from training.data.dataloader import create_input_batch
from training.data.labelled_image import GroundTruth
from training.data.preparation import Example
from training.recipe import Recipe

LOGIT_BINS = torch.linspace(-16, 16, 513, dtype=torch.float64)
"""The bin centres of the logit histograms."""
MIN_FITTED_LOGIT = -5
"""Lower logits are background. They would dominate the fit, and affect no decision."""
MAX_NEGATIVE_IMAGES_PER_DATASET = 24
"""Limit on images without any annotated structure. More would take minutes and barely change the fit."""
LESION_PRIOR_IMAGE_COUNT = 4
"""The pooled histogram of all lesion types counts as this many images in each type's fit, since some are rare."""
LESION_PEAK_THRESHOLD = 0.55
"""A lesion region is kept only if its calibrated probability reaches this."""

# A lesion's image-level threshold is this quantile of the negative images' maximum probabilities.
IMAGE_THRESHOLD_QUANTILE = 0.95
MIN_NEGATIVE_IMAGE_COUNT = 10
MAX_IMAGE_THRESHOLD = 0.9


@torch.no_grad()
def calibrate_labels(
    ensemble: PosteriorEnsemble, examples: list[Example], recipe: Recipe
) -> dict[str, LabelCalibration]:
    """Return the calibration of each of the recipe's labels."""
    labels = recipe.network.labels
    histograms = torch.zeros(len(labels), 2, len(LOGIT_BINS), dtype=torch.float64)
    negative_image_maxima = []
    for example in _subsample_negative_examples(examples):
        logits = _predict_logits(ensemble, recipe.view.normalize_image(example.pixels, example.fov_mask))
        if not _has_foreground(example) and len(example.ground_truth) == len(labels):
            negative_image_maxima.append(logits[:, torch.from_numpy(example.fov_mask > 0)].amax(1))
        bin_indices = torch.bucketize(logits.double(), (LOGIT_BINS[1:] + LOGIT_BINS[:-1]) / 2).numpy()
        for index, label in enumerate(labels):
            if truth := example.ground_truth.get(label):
                histograms[index] += _compute_logit_histogram(bin_indices[index], truth, example.fov_mask > 0)
    if not set(labels) <= {lesion.label for lesion in LESIONS}:
        return {label: fit_label_calibration(*histogram) for label, histogram in zip(labels, histograms, strict=True)}
    image_counts = [
        sum(example.ground_truth.get(label, GroundTruth()).mask is not None for example in examples) for label in labels
    ]
    image_threshold_logits = None
    if len(negative_image_maxima) >= MIN_NEGATIVE_IMAGE_COUNT:
        image_threshold_logits = torch.stack(negative_image_maxima).quantile(IMAGE_THRESHOLD_QUANTILE, 0)
    return dict(zip(labels, fit_lesion_calibrations(histograms, image_counts, image_threshold_logits), strict=True))


def fit_lesion_calibrations(
    histograms: Tensor, image_counts: list[int], image_threshold_logits: Tensor | None
) -> Iterator[LabelCalibration]:
    """Yield each lesion type's calibration, shrunk towards that of all types together.

    Args:
        histograms: Positive and negative pixel counts, with shape (labels, 2, bins).
        image_counts: For each label, the number of images in which it is annotated.
        image_threshold_logits: For each label, a logit that few negative images reach. None disables that threshold.
    """
    positive_histograms = histograms[:, 0]
    frequencies = histograms / positive_histograms.sum(1).clamp(min=1)[:, None, None]
    frequencies = frequencies * positive_histograms.any(1)[:, None, None]
    prior = LESION_PRIOR_IMAGE_COUNT * frequencies.mean(0)
    for index, image_count in enumerate(image_counts):
        calibration = fit_label_calibration(*(image_count * frequencies[index] + prior))
        image_threshold = 0.0
        if image_threshold_logits is not None:
            image_threshold = float(torch.sigmoid(calibration.scale * image_threshold_logits[index] + calibration.bias))
        image_threshold = round(min(image_threshold, MAX_IMAGE_THRESHOLD), 2)
        yield calibration.model_copy(
            update={"region_peak_threshold": LESION_PEAK_THRESHOLD, "image_threshold": image_threshold}
        )


def fit_label_calibration(positive_counts: Tensor, negative_counts: Tensor) -> LabelCalibration:
    """Fit Platt scaling, then the threshold that maximises Dice. The counts are histograms over LOGIT_BINS."""
    if not positive_counts.any():
        return LabelCalibration()
    is_fitted = LOGIT_BINS > MIN_FITTED_LOGIT
    scale, bias = fit_platt_scaling(LOGIT_BINS[is_fitted], positive_counts[is_fitted], negative_counts[is_fitted])
    true_positives = positive_counts.flip(0).cumsum(0).flip(0)
    predicted_positives = (positive_counts + negative_counts).flip(0).cumsum(0).flip(0)
    best_logit = LOGIT_BINS[(2 * true_positives / (predicted_positives + positive_counts.sum())).argmax()]
    threshold = float(torch.sigmoid(scale * best_logit + bias).clamp(0.15, 0.7))
    return LabelCalibration(scale=scale, bias=bias, threshold=round(threshold, 3))


def fit_platt_scaling(logits: Tensor, positive_counts: Tensor, negative_counts: Tensor) -> PlattParameters:
    """Return the maximum-likelihood scale and bias, given the pixel counts at each of `logits`."""
    total_counts = positive_counts + negative_counts
    targets = positive_counts / total_counts.clamp(min=1e-12)
    weights = total_counts / total_counts.sum().clamp(min=1e-12)
    parameters = torch.tensor(IDENTITY_CALIBRATION, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimiser.zero_grad()
        calibrated_logits = parameters[0] * logits + parameters[1]
        loss = functional.binary_cross_entropy_with_logits(calibrated_logits, targets, weights, reduction="sum")
        loss.backward()
        return loss

    optimiser.step(compute_loss)
    scale, bias = parameters.tolist()
    return PlattParameters(round(scale, 4), round(bias, 4))


def _compute_logit_histogram(bin_indices: np.ndarray, truth: GroundTruth, fov_mask: np.ndarray) -> Tensor:
    """Return the positive and negative pixel counts, with shape (2, bins). A soft mask counts fractionally."""
    is_valid = fov_mask if truth.ignore_mask is None else fov_mask & (truth.ignore_mask < 128)
    target = np.zeros(is_valid.sum()) if truth.mask is None else truth.mask[is_valid] / 255
    counts = [np.bincount(bin_indices[is_valid], weights, len(LOGIT_BINS)) for weights in (target, 1 - target)]
    return torch.from_numpy(np.stack(counts))


def _has_foreground(example: Example) -> bool:
    return any(truth.mask is not None for truth in example.ground_truth.values())


def _subsample_negative_examples(examples: list[Example]) -> list[Example]:
    """Keep every positive example, and evenly spaced negative examples of each dataset."""
    selected_examples = []
    negatives_by_dataset: dict[str, list[Example]] = {}
    for example in examples:
        if _has_foreground(example):
            selected_examples.append(example)
        else:
            negatives_by_dataset.setdefault(example.dataset, []).append(example)
    for negatives in negatives_by_dataset.values():
        selected_examples += negatives[:: math.ceil(len(negatives) / MAX_NEGATIVE_IMAGES_PER_DATASET)]
    return selected_examples


def _predict_logits(ensemble: PosteriorEnsemble, image: np.ndarray) -> Tensor:
    """Return the ensemble's mean marginal logit, with shape (labels, rows, columns)."""
    batch = create_input_batch(image, ensemble)
    features, _ = ensemble.trunk(batch)
    samples = ensemble.iterate_samples(batch, features)
    marginal_logits = torch.stack([logits * compute_probit_scale(sigma) for logits, sigma in samples])
    return ensemble.trunk.unfold_blocks(marginal_logits.mean(0))[0].cpu()
