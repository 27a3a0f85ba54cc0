"""Fit the Platt scalings of the output maps, at source resolution.

There are three: of the error probability, of lesions in a diseased eye, and of vessels on a high-resolution source.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from monai_bundle.array_types import Mask
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import IDENTITY_CALIBRATION, PlattParameters
from monai_bundle.postprocessing.label_prediction import MIN_CALIBRATED_LEVEL
from monai_bundle.runtime.progress import ProgressReporter
from monai_bundle.structures import ARTERY, LESIONS, STRUCTURES, Structure
from training.data.datasets import list_present_datasets, load_dataset
from training.data.labelled_image import GroundTruth, LabelledImage, Split
from training.evaluation.bundle_evaluation import compute_error_histogram, compute_label_histograms
from training.evaluation.metrics import LEVEL_PROBABILITIES, PixelHistogram, sum_histograms
from training.posttraining.label_calibration import fit_platt_scaling

SEGMENTATION_DATASETS = ("rite", "hrf", "fundus_avseg", "idrid", "drishti_gs", "ddr", "origa", "g1020")
MAX_IMAGES_PER_DATASET = 40
MIN_CALIBRATION_IMAGE_COUNT = 5
"""With fewer images, a fit returns the identity."""


@dataclass(frozen=True)
class BranchPrediction:
    """One image's segmentation, with the predicted masks of the branch's structures that are annotated in it."""

    branch_name: str
    dataset: str
    segmentation: Segmentation
    masks: dict[Structure, Mask]
    ground_truth: dict[str, GroundTruth]

    def compute_histograms(self) -> list[PixelHistogram]:
        return list(compute_label_histograms(self.segmentation, self.masks, self.ground_truth).values())


def load_validation_images(data_directory: Path, site_datasets: Iterable[str]) -> list[LabelledImage]:
    """List the validation images of `site_datasets` and of the SEGMENTATION_DATASETS that are present."""
    validation_images = []
    for name in [*list_present_datasets(data_directory, SEGMENTATION_DATASETS), *site_datasets]:
        images = [image for image in load_dataset(data_directory, name) if image.split == Split.VALIDATION]
        validation_images += images[:: len(images) // MAX_IMAGES_PER_DATASET + 1]
    return validation_images


def fit_diseased_calibration(segmenter: Segmenter, images: list[LabelledImage]) -> PlattParameters:
    """Fit one calibration for all lesion types, since few validation images have lesion masks."""
    histograms_by_image = [
        prediction.compute_histograms()
        for prediction in _predict_images(segmenter, ["lesions"], images)
        if len(prediction.masks) == len(LESIONS)
    ]
    if len(histograms_by_image) < MIN_CALIBRATION_IMAGE_COUNT:
        return IDENTITY_CALIBRATION
    return fit_map_calibration([sum_histograms(histograms) for histograms in zip(*histograms_by_image, strict=True)])


def fit_high_resolution_calibration(segmenter: Segmenter, images: list[LabelledImage]) -> PlattParameters:
    """Fit one calibration for arteries and veins, on images with at least twice the network input's pixel count."""
    histograms_by_dataset: dict[str, list[PixelHistogram]] = {}
    for prediction in _predict_images(segmenter, ["vessels"], images):
        if prediction.segmentation.predictions[ARTERY].high_resolution_weight == 1:
            histogram = sum_histograms(prediction.compute_histograms())
            histograms_by_dataset.setdefault(prediction.dataset, []).append(histogram)
    return _fit_across_datasets(histograms_by_dataset)


def fit_error_calibrations(
    segmenter: Segmenter, branch_names: Collection[str], images: list[LabelledImage]
) -> dict[str, PlattParameters]:
    """Fit the calibration of each branch's error probability map."""
    histograms: dict[str, dict[str, list[PixelHistogram]]] = {name: {} for name in branch_names}
    for prediction in _predict_images(segmenter, branch_names, images):
        histogram = compute_error_histogram(prediction.segmentation, prediction.masks, prediction.ground_truth)
        histograms[prediction.branch_name].setdefault(prediction.dataset, []).append(histogram)
    return {name: _fit_across_datasets(histograms_by_dataset) for name, histograms_by_dataset in histograms.items()}


def fit_map_calibration(histograms: list[PixelHistogram]) -> PlattParameters:
    """Fit Platt scaling, giving each histogram equal weight whatever its pixel count."""
    fitted_levels = slice(MIN_CALIBRATED_LEVEL, -1)
    level_counts = [histogram.level_counts[:, fitted_levels] for histogram in histograms]
    frequencies = np.sum([counts / max(counts.sum(), 1) for counts in level_counts], 0)
    if not frequencies.any(1).all():
        return IDENTITY_CALIBRATION
    negative_counts, positive_counts = torch.from_numpy(frequencies)
    logits = torch.from_numpy(LEVEL_PROBABILITIES[fitted_levels]).logit()
    parameters = fit_platt_scaling(logits, positive_counts, negative_counts)
    # A non-positive scale means that the map does not correlate with the ground truth. Scaling cannot fix that.
    return parameters if parameters.scale > 0 else IDENTITY_CALIBRATION


def _fit_across_datasets(histograms_by_dataset: dict[str, list[PixelHistogram]]) -> PlattParameters:
    if sum(map(len, histograms_by_dataset.values())) < MIN_CALIBRATION_IMAGE_COUNT:
        return IDENTITY_CALIBRATION
    return fit_map_calibration([sum_histograms(histograms) for histograms in histograms_by_dataset.values()])


def _predict_images(
    segmenter: Segmenter, branch_names: Collection[str], images: list[LabelledImage]
) -> Iterator[BranchPrediction]:
    """Yield a prediction for each image and each branch that it has annotations for. Segment each image once."""
    with ProgressReporter("Calibrating the maps", len(images)) as progress:
        for image in images:
            ground_truth = image.read_ground_truth()
            segmentation = None
            for branch_name in branch_names:
                labels = ground_truth.keys() & segmenter.bundle.branches[branch_name].network.labels
                if structures := [structure for structure in STRUCTURES if structure.label in labels]:
                    segmentation = segmentation or segmenter.segment_image(image.read_pixels())
                    masks = {structure: segmentation.compute_mask(structure) for structure in structures}
                    yield BranchPrediction(branch_name, image.dataset, segmentation, masks, ground_truth)
            progress.advance()
