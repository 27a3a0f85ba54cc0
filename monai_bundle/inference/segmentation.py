"""The combined output of all branches for one photograph."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, Mask, Uint8Map
from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.structures import ARTERY, CUP, DISC, HARD_EXUDATE, LESIONS, MACULA, STRUCTURES, VEIN, Structure
from monai_bundle.transforms.field_of_view import FieldOfView
from monai_bundle.transforms.geometry import Circle, CropTransform, Point, compute_vertical_ratio

UNCERTAINTY_MAP_NAMES = ("error probability", "epistemic", "aleatoric")

TYPICAL_VESSEL_LENGTH = 16
"""In field diameters."""
MAX_MISSING_VESSEL_PENALTY = 0.4
"""The network reports no uncertainty for vessels that blur has erased, so a short total length reduces the Dice."""
LESION_DICE_SMOOTHING_PIXELS = 5000
"""In grid pixels. It prevents a few small, uncertain candidates from making a healthy eye highly uncertain."""


@dataclass(frozen=True)
class Segmentation:
    shape: tuple[int, int]
    """The rows and columns of the source image."""
    field_of_view: FieldOfView
    predictions: dict[Structure, LabelPrediction]
    disc: Circle | None
    """None if the disc is missing, cut or implausible."""
    fovea: Point | None
    features: Float32Array
    """The pooled bottleneck features of the lesion branch."""
    disc_defect: str | None = None
    """Why `disc` is None, as a sentence for clinicians."""

    @property
    def cup_to_disc(self) -> float | None:
        """The vertical cup-to-disc ratio. None without a usable disc."""
        return compute_vertical_ratio(self.predictions[CUP].mask, self.predictions[DISC].mask) if self.disc else None

    @property
    def crop(self) -> CropTransform:
        """The crop with the finest grid that covers the whole field of view."""
        return self.predictions[HARD_EXUDATE].crop

    @cached_property
    def vessel_length(self) -> float:
        """The total length of the segmented vessels, in field diameters."""
        artery = self.predictions[ARTERY]
        vessel_mask = artery.mask | self.predictions[VEIN].mask
        contours, _ = cv2.findContours(vessel_mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        perimeter = sum(cv2.arcLength(contour, closed=True) for contour in contours)
        return float(perimeter / 2 * np.sqrt(artery.crop.pixel_area) / self.field_of_view.circle.diameter)

    def compute_mask(self, structure: Structure) -> Mask:
        """Return the mask of `structure` on the source pixels."""
        return self.predictions[structure].compute_source_mask(self.shape)

    def compute_probability(self, structure: Structure) -> Uint8Map:
        """Return the probability of `structure` on the source pixels."""
        prediction = self.predictions[structure]
        return prediction.crop.pad_to_source(prediction.compute_crop_probability(), self.shape)

    def resample_to_source(self, grid_map: Uint8Map) -> Uint8Map:
        """Resample a map on the grid of `crop` to the source pixels."""
        return self.crop.pad_to_source(self.crop.resize_to_crop(grid_map), self.shape)

    def compute_uncertainty_maps(self, structures: Iterable[Structure] = STRUCTURES) -> dict[str, Uint8Map]:
        """Return each of UNCERTAINTY_MAP_NAMES on the grid of `crop`, as the pixelwise maximum over `structures`.

        The macula is excluded, because it is drawn and not predicted.
        """
        maps_by_crop: dict[CropTransform, list[tuple[Uint8Map, ...]]] = {}
        for prediction in (self.predictions[structure] for structure in structures if structure != MACULA):
            structure_maps = (prediction.compute_error_probability(), prediction.epistemic, prediction.aleatoric)
            maps_by_crop.setdefault(prediction.crop, []).append(structure_maps)
        resampled_maxima = [
            [crop.resample_to(np.maximum.reduce(maps), self.crop) for maps in zip(*crop_maps, strict=True)]
            for crop, crop_maps in maps_by_crop.items()
        ]
        return dict(zip(UNCERTAINTY_MAP_NAMES, np.maximum.reduce(resampled_maxima), strict=True))

    def compute_group_uncertainty(self) -> dict[str, float]:
        """Return one minus the expected Dice coefficient of the masks, for "vessels", "disc" and "lesions"."""
        lesion_numerator, lesion_denominator = self._lesion_dice_terms
        vessel_penalty = MAX_MISSING_VESSEL_PENALTY * max(1 - self.vessel_length / TYPICAL_VESSEL_LENGTH, 0)
        return {
            "vessels": 1 - (1 - self._compute_mean_dice_loss(ARTERY, VEIN)) * (1 - vessel_penalty),
            "disc": self._compute_mean_dice_loss(DISC, CUP),
            "lesions": (
                1 - lesion_numerator / lesion_denominator if lesion_numerator else self.compute_lesion_uncertainty()
            ),
        }

    def compute_lesion_uncertainty(self) -> float:
        """Return one minus the smoothed expected Dice of the lesions, which is near 0 for a small lesion area."""
        numerator, denominator = self._lesion_dice_terms
        return (denominator - numerator) / (denominator + LESION_DICE_SMOOTHING_PIXELS)

    def _compute_mean_dice_loss(self, *structures: Structure) -> float:
        terms = [self.predictions[structure].compute_expected_dice_terms() for structure in structures]
        return float(np.mean([1 - numerator / denominator if denominator else 1 for numerator, denominator in terms]))

    @cached_property
    def _lesion_dice_terms(self) -> list[float]:
        terms = [self.predictions[lesion].compute_expected_dice_terms() for lesion in LESIONS]
        return list(map(float, np.sum(terms, 0)))
