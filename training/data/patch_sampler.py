"""Sample augmented training patches. A batch is a pure function of the seed, the step and the mined hard examples.

Coordinates are (row, column) on the network input grid.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from monai_bundle.array_types import Float32Array, apply_per_channel_group
from training.data.augmentation import (
    QUANTIZATION_SCALE,
    QUANTIZATION_ZERO_POINT,
    Patch,
    apply_circular_aperture,
    apply_copy_paste,
    apply_glare,
    apply_photometric_augmentation,
    dequantize_image,
    simulate_low_resolution,
)
from training.data.preparation import Example
from training.recipe import PatchConfig, Recipe


class Batch(NamedTuple):
    """Tensors of shape (batch, channels, size, size), in channels-last memory format."""

    image: Tensor
    target: Tensor
    weight: Tensor


class PatchSource:
    """A normalised example, with its candidate patch centres."""

    def __init__(self, example: Example, recipe: Recipe) -> None:
        self.name = example.name
        self.dataset = example.dataset
        self.fov_mask = example.fov_mask
        self.patch_size = recipe.patches.size
        self.ground_truth = [example.ground_truth.get(label) for label in recipe.network.labels]
        """In the network's label order. None where the label is unknown."""
        image = recipe.view.normalize_image(example.pixels, example.fov_mask)
        self.quantized_image = np.round(image * QUANTIZATION_SCALE + QUANTIZATION_ZERO_POINT).astype(np.uint8)
        self.masks = [truth.mask for truth in self.ground_truth if truth and truth.mask is not None]
        self.fov_coordinates = np.argwhere(example.fov_mask[::8, ::8]) * 8
        coordinates_by_label = (np.argwhere(mask[::2, ::2] > 100) * 2 for mask in self.masks)
        self.foreground_coordinates = [coordinates for coordinates in coordinates_by_label if len(coordinates)]
        """One array for each label that has annotated pixels."""
        green = image[::4, ::4, image.shape[2] // 2]
        low, high = np.percentile(green, (1, 99))
        self.hard_negative_coordinates = [np.argwhere(green <= low) * 4, np.argwhere(green >= high) * 4]
        """The darkest and the brightest pixels: dust, reflections and the disc."""

    @property
    def has_foreground(self) -> bool:
        return bool(self.foreground_coordinates)

    @cached_property
    def foreground_counts(self) -> np.ndarray:
        """The number of annotated pixels in a patch centred on each of `fov_coordinates`."""
        foreground = (np.max(self.masks, 0) > 127).astype(np.float32)
        counts = cv2.boxFilter(foreground, -1, (self.patch_size,) * 2, normalize=False, borderType=cv2.BORDER_CONSTANT)
        return np.asarray(counts[tuple(self.fov_coordinates.T)].clip(0), np.float64)

    def get_normalized_image(self) -> Float32Array:
        """Return the whole image, with shape (rows, columns, bands)."""
        return dequantize_image(self.quantized_image)


class PatchLocation(NamedTuple):
    source: PatchSource
    centre: np.ndarray


class PatchSampler:
    """Samples batches from several datasets in the proportions of `Recipe.sampling_weights`."""

    def __init__(self, examples: list[Example], recipe: Recipe) -> None:
        self.recipe = recipe
        dataset_names = {example.dataset for example in examples}
        weights = {name: weight for name, weight in recipe.sampling_weights.items() if name in dataset_names}
        with ThreadPoolExecutor() as pool:
            sources = list(pool.map(partial(PatchSource, recipe=recipe), examples))
        self.datasets = [[source for source in sources if source.dataset == name] for name in weights]
        self.dataset_probabilities = np.array(list(weights.values())) / sum(weights.values())
        self.annotated_sources = [
            source
            for dataset in self.datasets
            for source in dataset
            if source.dataset in recipe.dataset_weights and source.has_foreground
        ]
        """The sources with annotated pixels, excluding pseudo-labelled ones."""
        self.hard_examples: dict[str, Tensor] = {}
        """Coordinates of the network's errors, of shape (count, 2), keyed by source name."""

    def sample_batch(self, step: int, progress: float = 0) -> Batch:
        """Return the batch of `step`, with float16 images and uint8 targets and weights to limit transfer size."""
        rng = np.random.default_rng([self.recipe.seed, step])
        config = self.recipe.get_patch_config(progress)
        # Systematic sampling gives every batch the same dataset mix, which stabilises batch norm and the Dice loss.
        quantiles = (np.arange(config.batch_size) + rng.random()) / config.batch_size
        dataset_indices = np.searchsorted(np.cumsum(self.dataset_probabilities)[:-1], quantiles)
        patches = [self._sample_patch(self.datasets[index], config, rng) for index in dataset_indices]
        return Batch(
            image=_stack_arrays([patch.image for patch in patches]).half(),
            target=_stack_arrays([patch.target for patch in patches]),
            weight=_stack_arrays([patch.weight for patch in patches]),
        )

    def _sample_patch(self, sources: list[PatchSource], config: PatchConfig, rng: Generator) -> Patch:
        location = self._sample_hard_example(sources, config, rng)
        location = location or _sample_location(sources, config, config.foreground_fraction, rng)
        patch = _extract_patch(location, config, rng)
        if not location.source.has_foreground and self.annotated_sources and rng.random() < config.copy_paste_fraction:
            donor = _extract_patch(_sample_location(self.annotated_sources, config, 1, rng), config, rng)
            patch = apply_copy_paste(patch, donor, rng)
        if config.glare_fraction and rng.random() < config.glare_fraction:
            patch = apply_glare(patch, rng)
        if config.low_resolution_fraction and rng.random() < config.low_resolution_fraction:
            patch = replace(patch, image=simulate_low_resolution(patch.image, rng))
        elif config.photometric_augmentation:
            patch = replace(patch, image=apply_photometric_augmentation(patch.image, config.max_blur_sigma, rng))
        return apply_circular_aperture(patch, rng) if rng.random() < config.narrow_field_fraction else patch

    def _sample_hard_example(
        self, sources: list[PatchSource], config: PatchConfig, rng: Generator
    ) -> PatchLocation | None:
        # The square root stops one noisy image from supplying every patch.
        weights = np.sqrt([len(self.hard_examples.get(source.name, ())) for source in sources])
        if not weights.any() or rng.random() >= config.hard_example_fractions[sources[weights.argmax()].has_foreground]:
            return None
        source = sources[_sample_index(weights, rng)]
        return PatchLocation(source, _sample_row(self.hard_examples[source.name].numpy(), rng))


def _sample_location(
    sources: list[PatchSource], config: PatchConfig, foreground_fraction: float, rng: Generator
) -> PatchLocation:
    source = sources[rng.integers(len(sources))]
    if config.centred:
        return PatchLocation(source, (np.array(source.fov_mask.shape) - 1) / 2)
    if rng.random() >= foreground_fraction:
        return PatchLocation(source, _sample_row(source.fov_coordinates, rng))
    if config.oversample and source.has_foreground:
        pixel_counts = [sum(map(len, candidate.foreground_coordinates)) for candidate in sources]
        source = sources[_sample_index(np.log1p(pixel_counts), rng)]
        return PatchLocation(source, source.fov_coordinates[_sample_index(np.log1p(source.foreground_counts), rng)])
    coordinate_groups = source.foreground_coordinates or source.hard_negative_coordinates
    return PatchLocation(source, _sample_row(coordinate_groups[rng.integers(len(coordinate_groups))], rng))


def _sample_row(coordinates: np.ndarray, rng: Generator) -> np.ndarray:
    return np.asarray(rng.choice(coordinates))


def _sample_index(weights: np.ndarray, rng: Generator) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum()))


def _extract_patch(location: PatchLocation, config: PatchConfig, rng: Generator) -> Patch:
    """Resample a randomly transformed patch. The weight is 0 for unknown labels and for ignored pixels."""
    rows, columns = _build_sampling_grid(location, config, rng)

    def remap_bands(bands: np.ndarray) -> np.ndarray:
        return cv2.remap(bands, columns, rows, cv2.INTER_CUBIC, borderValue=(QUANTIZATION_ZERO_POINT,) * 3)

    def remap_mask(mask: np.ndarray | None) -> np.ndarray:
        return np.zeros(rows.shape, np.uint8) if mask is None else cv2.remap(mask, columns, rows, cv2.INTER_LINEAR)

    ground_truth = location.source.ground_truth
    targets = [remap_mask(truth.mask if truth else None) for truth in ground_truth]
    weights = [~remap_mask(truth.ignore_mask) if truth else remap_mask(None) for truth in ground_truth]
    image = dequantize_image(apply_per_channel_group(remap_bands, location.source.quantized_image))
    return Patch(image, np.atleast_3d(cv2.merge(targets)), np.atleast_3d(cv2.merge(weights)))


def _build_sampling_grid(location: PatchLocation, config: PatchConfig, rng: Generator) -> Float32Array:
    """Return each patch pixel's source coordinates, with shape (2, size, size).

    The transform is a random rotation, zoom, flip and translation, followed by an optional radial warp.
    """
    max_degrees = config.max_rotation_degrees
    angle = np.radians(90 * rng.integers(4) if config.right_angles else rng.uniform(-max_degrees, max_degrees))
    zoom = np.exp(rng.uniform(*np.log(config.zoom)) + rng.uniform(-0.05, 0.05, 2))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = rotation * (1, rng.choice((-1, 1))) / zoom
    offsets = np.arange(config.size) - (config.size - 1) / 2
    row_terms, column_terms = (matrix.T[..., None] * offsets).astype(np.float32)
    row_terms += (location.centre + rng.uniform(-config.jitter, config.jitter, 2) * config.size)[:, None]
    grid = row_terms[:, :, None] + column_terms[:, None, :]
    if config.max_pinch_strength:
        image_centre = (np.array(location.source.fov_mask.shape)[:, None, None] - 1) / 2
        radius = np.linalg.norm(grid - image_centre, axis=0) / (config.size / 4)
        strength = rng.uniform(-0.15, 1) * config.max_pinch_strength
        grid = image_centre + (grid - image_centre) * (1 + strength * np.clip(1 - radius**2, 0, None) ** 2)
    return np.asarray(grid, np.float32)


def _stack_arrays(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)
