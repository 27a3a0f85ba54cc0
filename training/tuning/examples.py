"""Select the photographs that tune one branch, and build their patch sampler."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from monai_bundle.array_types import Mask
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.runtime.progress import ProgressReporter
from training.data.datasets import list_present_datasets, load_split
from training.data.labelled_image import GroundTruth, LabelledImage, Split, decode_mask
from training.data.patch_sampler import PatchSampler
from training.data.preparation import Example, prepare_annotated_example
from training.errors import TrainingError
from training.recipe import Recipe, load_recipe
from training.tuning.mask_errors import compute_source_masks, predict_structures

MAX_MASKED_IMAGE_COUNT = 120
"""An example takes up to 16 MB of memory."""
MAX_OTHER_IMAGE_COUNT = 16
MIN_POSITIVE_IMAGE_COUNT = 2
"""A label that fewer training photographs show is not tuned, since the head would learn never to predict it."""
MASKED_WEIGHT = 0.65
HEALTHY_WEIGHT = 0.1
DISEASED_WEIGHT = 0.25
PATCH_OVERRIDES_BY_BRANCH: dict[str, dict[str, object]] = {
    "lesions": {"hard_example_fractions": (0.6, 0.5)},
    # The head would fit the errors that strong augmentation causes, and not the site's own.
    "disc": {
        "zoom": (0.95, 1.05),
        "jitter": 0.02,
        "max_rotation_degrees": 5,
        "low_resolution_fraction": 0,
        "glare_fraction": 0,
        "max_pinch_strength": 0,
    },
}


@dataclass(frozen=True)
class ImageGroup:
    """Photographs that share a sampling weight."""

    images: Sequence[LabelledImage]
    weight: float
    is_site_annotated: bool = False


def sample_evenly(images: Sequence[LabelledImage], max_count: int) -> list[LabelledImage]:
    indices = np.linspace(0, len(images) - 1, min(len(images), max_count)).round().astype(int)
    return [images[index] for index in indices]


def pseudo_label_lesions(segmenter: Segmenter, images: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Annotate the images with the bundle's own lesion masks. They are what tuning must not unlearn."""
    labelled_images = []
    with ProgressReporter("Outlining diseased eyes", len(images)) as progress:
        for image in images:
            pixels = image.read_pixels()
            masks = compute_source_masks(predict_structures(segmenter, "lesions", pixels), pixels.shape[:2])
            indices = {label: np.flatnonzero(mask) for label, mask in masks.items()}
            labelled_images.append(replace(image, read_ground_truth=partial(_draw_masks, indices, pixels.shape[:2])))
            progress.advance()
    return labelled_images


def _draw_masks(flat_indices_by_label: dict[str, np.ndarray], shape: tuple[int, int]) -> dict[str, GroundTruth]:
    ground_truth = {}
    for label, indices in flat_indices_by_label.items():
        mask = np.zeros(shape, np.uint8)
        mask.flat[indices] = 255
        ground_truth[label] = GroundTruth(mask if indices.size else None)
    return ground_truth


def create_sampler(
    segmenter: Segmenter,
    branch_name: str,
    masked_images: Sequence[LabelledImage],
    unmasked_images: Sequence[LabelledImage],
    data_directory: Path,
) -> PatchSampler:
    """Sample patches as the branch's built-in recipe does, but for PATCH_OVERRIDES_BY_BRANCH.

    For lesions, the site's healthy eyes are negatives, and its diseased eyes without masks are pseudo-labelled.
    Public datasets in `data_directory` supply half the patches.
    """
    branch = segmenter.bundle.branches[branch_name]
    recipe = load_recipe(branch_name).model_copy(update={"view": branch.view, "network": branch.network})
    groups = [ImageGroup(sample_evenly(masked_images, MAX_MASKED_IMAGE_COUNT), MASKED_WEIGHT, is_site_annotated=True)]
    if branch_name == "lesions":
        healthy_images = sample_evenly([image for image in unmasked_images if image.healthy], MAX_OTHER_IMAGE_COUNT)
        diseased_images = sample_evenly([image for image in unmasked_images if image.referable], MAX_OTHER_IMAGE_COUNT)
        groups.append(ImageGroup(healthy_images, HEALTHY_WEIGHT, is_site_annotated=True))
        groups.append(ImageGroup(pseudo_label_lesions(segmenter, diseased_images), DISEASED_WEIGHT))
    groups += _list_public_groups(recipe, data_directory, sum(group.weight for group in groups if group.images))
    examples: list[Example] = []
    hard_examples = {}
    with ProgressReporter(f"Preparing {branch_name}", sum(len(group.images) for group in groups)) as progress:
        for group_index, group in enumerate(groups):
            for image in group.images:
                progress.advance()
                # A training crop around the disc is enlarged, which changes its normalisation from that of inference.
                example = prepare_annotated_example(replace(image, split=Split.VALIDATION), recipe)
                if not example:
                    continue
                examples.append(replace(example, name=str(len(examples)), dataset=str(group_index)))
                if branch_name == "lesions" and group.is_site_annotated:
                    hard_examples[examples[-1].name] = _locate_lesion_errors(segmenter, image, example)
    if not examples:
        raise TrainingError(
            f'No training photograph has usable masks for branch "{branch_name}". A cup needs its disc.'
        )
    patches = recipe.patches.model_copy(update=PATCH_OVERRIDES_BY_BRANCH.get(branch_name))
    weights = {str(index): group.weight for index, group in enumerate(groups)}
    sampler = PatchSampler(examples, recipe.model_copy(update={"dataset_weights": weights, "patches": patches}))
    sampler.hard_examples = hard_examples
    return sampler


def list_tunable_labels(sampler: PatchSampler) -> list[str]:
    sources = [source for dataset in sampler.datasets for source in dataset]
    return [
        label
        for index, label in enumerate(sampler.recipe.network.labels)
        if sum((truth := source.ground_truth[index]) is not None and truth.mask is not None for source in sources)
        >= MIN_POSITIVE_IMAGE_COUNT
    ]


def _list_public_groups(recipe: Recipe, data_directory: Path, total_weight: float) -> list[ImageGroup]:
    names = list_present_datasets(data_directory, recipe.dataset_weights)
    scale = total_weight / (sum(recipe.dataset_weights[name] for name in names) or 1)
    return [
        ImageGroup(
            sample_evenly(load_split(data_directory, name, Split.TRAINING), MAX_OTHER_IMAGE_COUNT),
            scale * recipe.dataset_weights[name],
        )
        for name in names
    ]


def _locate_lesion_errors(segmenter: Segmenter, image: LabelledImage, example: Example) -> torch.Tensor:
    """Return the (row, column) centroids of false and missed regions, which a random patch rarely contains."""
    centroids = [np.empty((0, 2))]
    for structure, prediction in predict_structures(segmenter, "lesions", image.read_pixels()).items():
        if truth := example.ground_truth.get(structure.label):
            true_mask = decode_mask(truth.mask, prediction.mask.shape)
            centroids.append(_locate_unmatched_regions(prediction.mask, true_mask))
            centroids.append(_locate_unmatched_regions(true_mask, prediction.mask))
    return torch.from_numpy(np.concatenate(centroids))


def _locate_unmatched_regions(mask: Mask, other_mask: Mask) -> np.ndarray:
    label_count, label_map, _, centroids = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return np.asarray(centroids[np.setdiff1d(np.arange(1, label_count), label_map[other_mask]), ::-1])
