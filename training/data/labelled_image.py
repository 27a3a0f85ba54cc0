"""The record that every dataset reader produces: an image with its labels and its split."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np

from monai_bundle.array_types import Mask, RgbImage, Uint8Map
from monai_bundle.diagnoses import Diagnosis
from monai_bundle.structures import CUP, DISC
from monai_bundle.transforms.geometry import Point, compute_vertical_ratio
from training.data.diagnosis_labels import DiagnosisLabels
from training.data.image_files import read_image


class Split(StrEnum):
    TRAINING = "training"
    VALIDATION = "validation"
    TEST = "test"


@dataclass(frozen=True)
class GroundTruth:
    """One label's annotation. Both arrays are uint8 of shape (rows, columns), where 255 is probability 1."""

    mask: Uint8Map | None = None
    """None if the structure is known to be absent."""
    ignore_mask: Uint8Map | None = None
    """Pixels that are excluded from the loss and the metrics."""


@dataclass(frozen=True)
class LabelledImage:
    """A photograph or spectral cube of a dataset. Its pixels and masks are read on demand."""

    dataset: str
    patient: str
    split: Split
    image_path: Path
    mask_paths: tuple[Path, ...] = ()
    read_ground_truth: Callable[[], dict[str, GroundTruth]] = dict
    """Reads the annotations, keyed by label. An omitted label is unknown for this image."""
    healthy: bool = False
    """True if the eye is known to have no retinopathy."""
    diagnoses: DiagnosisLabels = field(default_factory=dict)
    has_exudates: bool | None = None
    """Image-level label, for a dataset without hard exudate masks."""
    fovea: Point | None = None
    disc: Point | None = None
    cup_to_disc: float | None = None
    laterality: str = ""
    """Distinguishes a patient's eyes, in a dataset that has both."""

    @property
    def referable(self) -> bool | None:
        return self.diagnoses.get(Diagnosis.REFERABLE)

    @property
    def camera(self) -> str:
        return self.dataset

    @property
    def eye_id(self) -> str:
        """Unique within the dataset."""
        return f"{self.patient} {self.laterality}"

    @property
    def name(self) -> str:
        return f"{self.dataset}-{self.image_path.stem}"

    def read_pixels(self) -> RgbImage:
        """Read the image as uint8 of shape (rows, columns, bands)."""
        return read_image(self.image_path)

    def read_cup_to_disc(self) -> float | None:
        """Return the experts' vertical cup-to-disc ratio: as published, or else from their masks."""
        if self.cup_to_disc is not None:
            return self.cup_to_disc
        ground_truth = self.read_ground_truth()
        cup, disc = (ground_truth.get(structure.label, GroundTruth()).mask for structure in (CUP, DISC))
        return None if cup is None or disc is None else compute_vertical_ratio(cup > 127, disc > 127)


def encode_mask(mask: Mask) -> Uint8Map:
    """Convert a boolean mask to uint8 values of 0 and 255."""
    return mask.astype(np.uint8) * np.uint8(255)


def decode_mask(uint8_mask: Uint8Map | None, shape: tuple[int, ...]) -> Mask:
    """Threshold a uint8 mask at probability 0.5. None gives an empty mask of `shape`."""
    return np.zeros(shape, np.bool_) if uint8_mask is None else uint8_mask > 127


def assign_patient_split(patient: str) -> Split:
    """Assign a split by a hash of the patient identifier: 50% training, 20% validation and 30% test."""
    bucket = zlib.crc32(patient.encode()) % 10
    return Split.TRAINING if bucket < 5 else Split.VALIDATION if bucket < 7 else Split.TEST
