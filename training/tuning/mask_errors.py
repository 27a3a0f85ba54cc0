"""Count the errors of one branch's masks, after the bundle's own post-processing."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from monai_bundle.array_types import Mask, RgbImage
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.structures import ARTERY, VEIN, VESSEL, Structure
from monai_bundle.transforms.field_of_view import find_field_of_view
from training.data.labelled_image import GroundTruth, decode_mask
from training.evaluation.metrics import count_matched_regions


@dataclass(frozen=True)
class MaskErrors:
    """Counts that are pooled by addition. Pixels are fractions of their image, so that every camera weighs the same."""

    overlap_area: float = 0
    total_area: float = 0
    """The predicted area plus the true area."""
    false_region_count: int = 0
    missed_region_count: int = 0
    true_region_count: int = 0
    predicted_region_count: int = 0
    """On the network input grid, where the reported lesions are counted. `from_masks` leaves it 0."""

    @classmethod
    def from_masks(cls, predicted_mask: Mask, true_mask: Mask) -> Self:
        (matched_count, predicted_count), (detected_count, true_count) = count_matched_regions(
            predicted_mask, true_mask
        )
        return cls(
            np.count_nonzero(predicted_mask & true_mask) / true_mask.size,
            (np.count_nonzero(predicted_mask) + np.count_nonzero(true_mask)) / true_mask.size,
            int(predicted_count - matched_count),
            int(true_count - detected_count),
            int(true_count),
        )

    @classmethod
    def from_parts(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    @property
    def dice(self) -> float:
        return float(2 * self.overlap_area / self.total_area) if self.total_area else 1.0


def predict_structures(segmenter: Segmenter, branch_name: str, pixels: RgbImage) -> dict[Structure, LabelPrediction]:
    """Run only what the branch's masks need."""
    field_of_view = find_field_of_view(pixels)
    if branch_name == "lesions":
        return segmenter.predict_lesions(pixels, field_of_view)[0]
    predict = segmenter.locate_disc if branch_name == "disc" else segmenter.predict_vessels
    return predict(pixels, field_of_view)


def compute_source_masks(predictions: dict[Structure, LabelPrediction], shape: tuple[int, int]) -> dict[str, Mask]:
    return {structure.label: prediction.compute_source_mask(shape) for structure, prediction in predictions.items()}


def count_mask_errors(
    predictions: dict[Structure, LabelPrediction], ground_truth: dict[str, GroundTruth], shape: tuple[int, int]
) -> dict[str, MaskErrors]:
    """Compare, at source resolution, each label that has both a prediction and an annotation."""
    masks = compute_source_masks(predictions, shape)
    if ARTERY in predictions:
        masks[VESSEL] = masks[ARTERY.label] | masks[VEIN.label]
    return {
        label: MaskErrors.from_masks(mask, decode_mask(ground_truth[label].mask, shape))
        for label, mask in masks.items()
        if label in ground_truth
    }
