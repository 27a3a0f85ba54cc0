"""Crop and resize labelled images to a recipe's network input grid."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from monai_bundle.array_types import RgbImage, Uint8Map
from monai_bundle.errors import BundleError
from monai_bundle.structures import DISC, FOVEA, LESIONS
from monai_bundle.transforms.field_of_view import FieldOfView, find_field_of_view
from monai_bundle.transforms.geometry import Circle, Point
from training.data.datasets import load_dataset
from training.data.labelled_image import GroundTruth, LabelledImage, Split
from training.errors import TrainingError
from training.recipe import PSEUDO_LABEL_SUFFIX, Recipe

# Radii of the masks drawn around point annotations, as fractions of the field-of-view diameter.
FOVEA_RADIUS_FRACTION = 0.045
DISC_RADIUS_FRACTION = 0.06
DISC_IGNORE_RADIUS_FRACTION = 0.095

MAX_NEGATIVE_COUNT = 400
"""Of one dataset's healthy images, in a lesion recipe."""
ROTATION_MARGIN_FACTOR = 1.5
"""Training crops around the disc are enlarged by this factor, so that a rotated patch stays inside the crop."""


@dataclass(frozen=True)
class Example:
    """An image and its annotations on the network input grid, before normalisation."""

    name: str
    dataset: str
    split: Split
    pixels: RgbImage
    fov_mask: Uint8Map
    ground_truth: dict[str, GroundTruth]
    """Empty for an example that is still to be pseudo-labelled."""


def prepare_examples(recipe: Recipe, data_directory: Path) -> Iterator[Example]:
    """Yield the recipe's training and validation examples, and never one of the test split."""
    datasets = {
        name: load_dataset(data_directory, name) for name in recipe.dataset_weights | recipe.pseudo_label_weights
    }
    with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
        for name in recipe.dataset_weights:
            images = _limit_negatives([image for image in datasets[name] if image.split != Split.TEST], recipe)
            examples = list(filter(None, pool.map(partial(prepare_annotated_example, recipe=recipe), images)))
            if not any(example.split == Split.TRAINING for example in examples):
                labels = ", ".join(recipe.network.labels)
                raise TrainingError(f'The training split of "{name}" has no photograph with any of: {labels}.')
            yield from examples
        # Only the training split is pseudo-labelled, so that no calibration or metric depends on a model's labels.
        unannotated_images = (
            image for name in recipe.pseudo_label_weights for image in datasets[name] if image.split == Split.TRAINING
        )
        yield from filter(None, pool.map(partial(_prepare_unannotated_example, recipe=recipe), unannotated_images))


def _limit_negatives(images: list[LabelledImage], recipe: Recipe) -> list[LabelledImage]:
    """Subsample the healthy images evenly for a lesion recipe. Thousands of them would not fit in memory."""
    if not {lesion.label for lesion in LESIONS} & set(recipe.network.labels):
        return images
    healthy_images = [image for image in images if image.healthy]
    stride = len(healthy_images) // MAX_NEGATIVE_COUNT + 1
    return [image for image in images if not image.healthy] + healthy_images[::stride] if stride > 1 else images


def _prepare_unannotated_example(image: LabelledImage, recipe: Recipe) -> Example | None:
    """Prepare an image for pseudo-labelling. Return None if it already has one of the recipe's labels."""
    if _read_ground_truth(image).keys() & set(recipe.network.labels):
        return None
    pixels, fov = _read_pixels_and_fov(image, recipe)
    crop = recipe.view.create_crop(fov.circle, pixels.shape)
    dataset = image.dataset + PSEUDO_LABEL_SUFFIX
    return Example(image.name, dataset, Split.TRAINING, crop.crop_and_resize(pixels), fov.create_mask(crop), {})


def prepare_annotated_example(image: LabelledImage, recipe: Recipe) -> Example | None:
    """Return None if the image has none of the recipe's labels, or lacks the disc mask that the crop needs."""
    ground_truth = _read_ground_truth(image)
    if not (ground_truth or image.fovea):
        return None
    pixels, fov = _read_pixels_and_fov(image, recipe)
    if FOVEA in recipe.network.labels:
        ground_truth |= _draw_landmark_masks(image, fov, pixels.shape[:2])
    labels = [label for label in recipe.network.labels if label in ground_truth]
    if not labels:
        return None
    preprocessing = recipe.view
    subject = fov.circle
    if preprocessing.around == "disc":
        disc_mask = ground_truth.get(DISC.label, GroundTruth()).mask
        if disc_mask is None:
            return None
        subject = _fit_circle(disc_mask)
        if image.split == Split.TRAINING:
            preprocessing = replace(preprocessing, diameter=round(preprocessing.diameter * ROTATION_MARGIN_FACTOR))
            subject = Circle(subject.centre, subject.diameter * ROTATION_MARGIN_FACTOR)
    crop = preprocessing.create_crop(subject, pixels.shape)

    def crop_mask(mask: Uint8Map | None) -> Uint8Map | None:
        return None if mask is None else crop.crop_and_resize(mask)

    cropped_truth = {
        label: GroundTruth(crop_mask(ground_truth[label].mask), crop_mask(ground_truth[label].ignore_mask))
        for label in labels
    }
    return Example(
        image.name, image.dataset, image.split, crop.crop_and_resize(pixels), fov.create_mask(crop), cropped_truth
    )


def _read_ground_truth(image: LabelledImage) -> dict[str, GroundTruth]:
    """Read the annotations. A healthy image is a negative example of every lesion type."""
    absent_lesions = {lesion.label: GroundTruth() for lesion in LESIONS} if image.healthy else {}
    return absent_lesions | image.read_ground_truth()


def _read_pixels_and_fov(image: LabelledImage, recipe: Recipe) -> tuple[RgbImage, FieldOfView]:
    try:
        pixels = image.read_pixels()
        return recipe.view.select_bands(pixels), find_field_of_view(pixels)
    except BundleError as error:
        raise TrainingError(f"{image.image_path}: {error}") from error


def _fit_circle(mask: Uint8Map) -> Circle:
    """Return the circle with the centroid and area of the mask's non-zero pixels."""
    rows, columns = np.nonzero(mask)
    return Circle(Point(columns.mean(), rows.mean()), 2 * np.sqrt(rows.size / np.pi))


def _draw_landmark_masks(image: LabelledImage, fov: FieldOfView, shape: tuple[int, ...]) -> dict[str, GroundTruth]:
    """Convert fovea and disc centres to circular masks. A ring around the disc is ignored, as its size is unknown."""

    def draw_circle(centre: Point, radius_fraction: float) -> Uint8Map:
        mask = np.zeros(shape, np.uint8)
        cv2.circle(mask, (round(centre.x), round(centre.y)), round(radius_fraction * fov.circle.diameter), (255,), -1)
        return mask

    if image.fovea is None or image.disc is None:
        return {}
    disc_mask = draw_circle(image.disc, DISC_RADIUS_FRACTION)
    return {
        FOVEA: GroundTruth(draw_circle(image.fovea, FOVEA_RADIUS_FRACTION)),
        DISC.label: GroundTruth(disc_mask, draw_circle(image.disc, DISC_IGNORE_RADIUS_FRACTION) - disc_mask),
    }
