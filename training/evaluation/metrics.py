"""Segmentation metrics. `docs/reference/evaluation.md` defines the protocols."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Self

import cv2
import numpy as np
from sklearn.metrics import auc, average_precision_score, roc_auc_score

from monai_bundle.array_types import Mask, Uint8Map
from monai_bundle.postprocessing.label_prediction import MIN_CALIBRATED_LEVEL
from monai_bundle.structures import ARTERY, VEIN, VESSEL
from training.data.labelled_image import GroundTruth, decode_mask

LEVEL_PROBABILITIES = np.arange(256) / 255
"""The probability that each uint8 level represents."""
IDRID_THRESHOLD_LEVELS = np.linspace(0, 255, 33).round().astype(int)


def compute_dice(predicted_mask: Mask, true_mask: Mask) -> float:
    """Return the Dice coefficient, which is 1 if both masks are empty."""
    total_area = np.count_nonzero(predicted_mask) + np.count_nonzero(true_mask)
    return 2 * np.count_nonzero(predicted_mask & true_mask) / total_area if total_area else 1.0


def compute_vessel_metrics(artery: Mask, vein: Mask, ground_truth: dict[str, GroundTruth]) -> dict[str, float]:
    """Score predicted artery and vein masks. Unclassified vessel pixels count only towards the vessel Dice."""
    true_artery, true_vein, true_vessel = (
        decode_mask(ground_truth[label].mask, artery.shape) for label in (ARTERY.label, VEIN.label, VESSEL)
    )
    is_valid = ~decode_mask(ground_truth[ARTERY.label].ignore_mask, artery.shape)
    is_scored = (true_artery ^ true_vein) & is_valid & (artery | vein)
    is_correct = (artery == true_artery) & (vein == true_vein)
    return {
        "vessel Dice": compute_dice(artery | vein, true_vessel),
        "artery Dice": compute_dice(artery & is_valid, true_artery & is_valid),
        "vein Dice": compute_dice(vein & is_valid, true_vein & is_valid),
        "artery/vein accuracy": float(is_correct[is_scored].mean()) if is_scored.any() else 0.0,
    }


def count_matched_regions(predicted_mask: Mask, true_mask: Mask) -> np.ndarray:
    """Return [[matched predicted, all predicted], [matched true, all true]] counts of connected regions.

    A region is matched if it overlaps the other mask.
    """
    counts = []
    for mask in (predicted_mask, true_mask):
        label_count, label_map = cv2.connectedComponents(mask.view(np.uint8))
        counts.append((len(np.unique(label_map[predicted_mask & true_mask])), label_count - 1))
    return np.array(counts)


@dataclass(frozen=True)
class PixelHistogram:
    """The pixel counts of one label. Histograms of several images are pooled by addition."""

    level_counts: np.ndarray
    """Shape (2, 256): the negative and the positive pixels at each uint8 probability level."""
    confusion: np.ndarray
    """[[true negatives, false positives], [false negatives, true positives]]."""

    @classmethod
    def from_prediction(cls, probability: Uint8Map, predicted_mask: Mask, ground_truth: GroundTruth) -> Self:
        """Count the pixels outside `ground_truth.ignore_mask`."""
        true_mask = decode_mask(ground_truth.mask, predicted_mask.shape)
        is_valid = ~decode_mask(ground_truth.ignore_mask, predicted_mask.shape)
        class_masks = (is_valid & ~true_mask, is_valid & true_mask)
        level_counts = [
            cv2.calcHist([probability], [0], class_mask.view(np.uint8), [256], (0, 256)).ravel()
            for class_mask in class_masks
        ]
        confusion = [
            [np.count_nonzero(class_mask & prediction) for prediction in (~predicted_mask, predicted_mask)]
            for class_mask in class_masks
        ]
        return cls(np.array(level_counts, np.int64), np.array(confusion))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.level_counts + other.level_counts, self.confusion + other.confusion)

    def compute_metrics(self) -> dict[str, float]:
        """Return the pixel metrics by name, or an empty dict if there is no positive pixel."""
        (true_negatives, false_positives), (false_negatives, true_positives) = self.confusion
        if not true_positives + false_negatives:
            return {}
        classes = np.repeat([0, 1], 256)
        scores = np.tile(LEVEL_PROBABILITIES, 2)
        weights = self.level_counts.ravel()
        return {
            "accuracy": (true_positives + true_negatives) / self.confusion.sum(),
            "sensitivity": true_positives / (true_positives + false_negatives),
            "specificity": true_negatives / (true_negatives + false_positives),
            "PPV": true_positives / max(true_positives + false_positives, 1),
            "IoU": true_positives / (true_positives + false_positives + false_negatives),
            "F1": self.compute_dice(),
            "ROC-AUC": roc_auc_score(classes, scores, sample_weight=weights),
            "PR-AUC": average_precision_score(classes, scores, sample_weight=weights),
            "ECE": self.compute_calibration_error(),
        }

    def compute_dice(self) -> float:
        (_, false_positives), (false_negatives, true_positives) = self.confusion
        denominator = 2 * true_positives + false_positives + false_negatives
        return float(2 * true_positives / denominator) if denominator else 1.0

    def compute_cumulative_counts(self) -> np.ndarray:
        """Return the false and the true positives at each threshold level, with shape (2, 256)."""
        return self.level_counts[:, ::-1].cumsum(1)[:, ::-1]

    def compute_idrid_pr_area(self) -> float:
        """Return the IDRiD challenge's precision-recall area: the trapezoidal rule over 33 even thresholds."""
        false_positives, true_positives = self.compute_cumulative_counts()[:, IDRID_THRESHOLD_LEVELS]
        predicted_positives = true_positives + false_positives
        precision = np.where(predicted_positives > 0, true_positives / np.maximum(predicted_positives, 1), 1)
        return float(auc(np.append(true_positives / true_positives[0], 0), np.append(precision, 1)))

    def compute_reliability_bins(self) -> np.ndarray:
        """Return the pixel count, probability sum and positive count of 16 bins, with shape (3, 16).

        Pixels below MIN_CALIBRATED_LEVEL are excluded.
        """
        counts = np.where(np.arange(256) >= MIN_CALIBRATED_LEVEL, self.level_counts, 0)
        pixel_counts = counts.sum(0)
        return np.asarray(np.reshape([pixel_counts, pixel_counts * LEVEL_PROBABILITIES, counts[1]], (3, 16, 16)).sum(2))

    def compute_calibration_error(self) -> float:
        """Return the expected calibration error (ECE)."""
        pixel_counts, probability_sums, positive_counts = self.compute_reliability_bins()
        return float(np.abs(probability_sums - positive_counts).sum() / max(pixel_counts.sum(), 1))


def sum_histograms(histograms: Iterable[PixelHistogram]) -> PixelHistogram:
    return reduce(add, histograms)
