"""Candidate regions with ground truth, from IDRiD's annotated and healthy photographs."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_bundle.array_types import Float32Array, Mask, RgbImage
from monai_bundle.runtime.progress import ProgressReporter
from monai_bundle.structures import HARD_EXUDATE
from training.data.datasets import load_dataset
from training.data.labelled_image import LabelledImage, Split, decode_mask
from training.research.exudates.camera_augmentation import simulate_camera
from training.research.exudates.candidates import find_candidates

SEGMENTATION_DATASET = "idrid"
GRADING_DATASET = "idrid_grading"
MIN_EXUDATE_OVERLAP = 0.5
"""The paper counts a region as an exudate if at least this fraction of it is annotated."""


@dataclass(frozen=True)
class TrainingSample:
    """The candidate regions of one image."""

    split: Split
    features: Float32Array
    centroids: np.ndarray
    overlaps: np.ndarray
    """The annotated fraction of each region."""


def read_exudate_mask(photograph: LabelledImage, shape: tuple[int, ...]) -> Mask:
    return decode_mask(
        None if photograph.healthy else photograph.read_ground_truth()[HARD_EXUDATE.label].mask, shape[:2]
    )


def extract_training_samples(data_directory: Path, *, as_published: bool) -> Iterator[TrainingSample]:
    """Yield samples of the training and validation splits. Unless `as_published`, training images are augmented."""
    photographs = [image for image in load_dataset(data_directory, SEGMENTATION_DATASET) if image.split != Split.TEST]
    healthy_photographs = [
        image
        for image in load_dataset(data_directory, GRADING_DATASET)
        if image.healthy and image.split == Split.TRAINING
    ]
    photographs += healthy_photographs[: len(photographs) // 4] if as_published else healthy_photographs
    with ProgressReporter("Finding candidates", len(photographs)) as progress:
        for photograph in photographs:
            augment = not as_published and photograph.split == Split.TRAINING
            for pixels, exudate_mask in _iterate_variants(photograph, augment=augment):
                candidates = find_candidates(pixels, as_published=as_published)
                overlaps = candidates.compute_overlap(exudate_mask)
                yield TrainingSample(photograph.split, candidates.features, candidates.regions.centroids, overlaps)
            progress.advance()


def _iterate_variants(photograph: LabelledImage, *, augment: bool) -> Iterator[tuple[RgbImage, Mask]]:
    pixels = photograph.read_pixels()
    exudate_mask = read_exudate_mask(photograph, pixels.shape)
    yield pixels, exudate_mask
    if augment:
        rng = np.random.default_rng(zlib.crc32(photograph.name.encode()))
        for _ in range(1 if photograph.healthy else 2):
            yield simulate_camera(pixels, exudate_mask, rng)
