"""Evaluate one branch in isolation: its masks, and how well its uncertainty detects their errors."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from monai_bundle.array_types import RgbImage, Uint8Map
from monai_bundle.backends.torch_eager import TorchBackend
from monai_bundle.errors import BundleError
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle
from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.transforms.field_of_view import FieldOfView, find_field_of_view
from training.data.labelled_image import GroundTruth, decode_mask, encode_mask
from training.evaluation.metrics import PixelHistogram, sum_histograms

LEVELS_PER_STANDARD_DEVIATION = 510
"""An uncertainty map stores twice the standard deviation, with 255 for 1."""
UNCERTAINTY_THRESHOLD_LEVEL = 127
"""The threshold of the U-metrics that need one: a standard deviation of 0.25."""


class BranchPredictor:
    """Runs one whole-field branch of a bundle or run directory, in float32."""

    def __init__(self, bundle: Bundle, branch_name: str) -> None:
        if branch_name not in bundle.branches or bundle.branches[branch_name].view.around != "field":
            raise BundleError(f'{bundle.root} has no "{branch_name}" branch with view.around = "field".')
        self.branch_name = branch_name
        self.branch_config = bundle.branches[branch_name]
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._segmenter = Segmenter(bundle, TorchBackend(bundle).optimize_for_device(device, torch.float32))

    def predict_image(self, pixels: RgbImage) -> tuple[dict[str, LabelPrediction], FieldOfView]:
        """Return the predictions, keyed by label, and the image's field of view."""
        fov = find_field_of_view(pixels)
        predictions, _ = self._segmenter.predict_branch(self.branch_name, pixels, fov, fov.circle)
        return predictions, fov


@dataclass(frozen=True)
class BranchEvaluation:
    """One image's results, at source resolution and within the field of view."""

    label_histograms: dict[str, PixelHistogram]
    error_detection_histograms: dict[str, PixelHistogram]
    """The maps "error probability", "epistemic" and "total" as detectors of wrong pixels, pooled over labels.

    "total" is the papers' uncertainty: aleatoric and epistemic variance added together.
    """
    variances: dict[str, float]
    """Sums over the image, keyed by "LABEL aleatoric" and "LABEL epistemic"."""
    dice_error: float
    """1 - Dice, pooled over labels."""
    expected_dice_error: float
    """The value of `dice_error` that the predicted probabilities imply."""
    cpu_seconds: float


def evaluate_branch(
    predictor: BranchPredictor, pixels: RgbImage, ground_truth: dict[str, GroundTruth]
) -> tuple[BranchEvaluation, dict[str, LabelPrediction]]:
    """Predict one image, and evaluate the labels in `ground_truth`. Also return the predictions of all labels."""
    start_time = time.process_time()
    predictions, fov = predictor.predict_image(pixels)
    cpu_seconds = time.process_time() - start_time
    scored_predictions = {label: prediction for label, prediction in predictions.items() if label in ground_truth}
    label_histograms = {}
    detection_histograms: dict[str, list[PixelHistogram]] = {}
    variances = {}
    for label, prediction in scored_predictions.items():
        crop = prediction.crop
        true_mask = decode_mask(ground_truth[label].mask, pixels.shape[:2])[crop.source_slices]
        is_ignored = decode_mask(ground_truth[label].ignore_mask, pixels.shape[:2])[crop.source_slices]
        ignore_mask = encode_mask(is_ignored | (crop.resize_to_crop(fov.create_mask(crop)) < 128))
        probability = crop.resize_to_crop(prediction.probability)
        mask = prediction.compute_crop_mask()
        truth = GroundTruth(encode_mask(true_mask), ignore_mask)
        label_histograms[label] = PixelHistogram.from_prediction(probability, mask, truth)
        errors = GroundTruth(encode_mask(mask ^ true_mask), ignore_mask)
        uncertainty_maps = {
            "error probability": probability ^ encode_mask(mask),
            "epistemic": crop.resize_to_crop(prediction.epistemic),
            "total": crop.resize_to_crop(_compute_total_uncertainty(prediction)),
        }
        for name, uncertainty in uncertainty_maps.items():
            histogram = PixelHistogram.from_prediction(uncertainty, uncertainty > UNCERTAINTY_THRESHOLD_LEVEL, errors)
            detection_histograms.setdefault(name, []).append(histogram)
        for name, levels in (("aleatoric", prediction.aleatoric), ("epistemic", prediction.epistemic)):
            variance_sum = float(np.square(levels / LEVELS_PER_STANDARD_DEVIATION).sum())
            variances[f"{label} {name}"] = variance_sum * crop.pixel_area
    dice_terms = [prediction.compute_expected_dice_terms() for prediction in scored_predictions.values()]
    numerator, denominator = np.sum(dice_terms, 0)
    evaluation = BranchEvaluation(
        label_histograms=label_histograms,
        error_detection_histograms={name: sum_histograms(group) for name, group in detection_histograms.items()},
        variances=variances,
        dice_error=1 - sum_histograms(label_histograms.values()).compute_dice(),
        expected_dice_error=1 - numerator / denominator if denominator else 0,
        cpu_seconds=cpu_seconds,
    )
    return evaluation, predictions


def _compute_total_uncertainty(prediction: LabelPrediction) -> Uint8Map:
    return np.hypot(prediction.aleatoric, prediction.epistemic, dtype=np.float32).clip(0, 255).astype(np.uint8)
