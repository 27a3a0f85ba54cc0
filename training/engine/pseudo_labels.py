"""Pseudo-labelling: teacher bundles annotate the training images that have no masks ("model-labelled" data)."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from monai_bundle.backends.base import Backend
from monai_bundle.backends.factory import has_cuda
from monai_bundle.backends.torch_eager import TorchBackend
from monai_bundle.manifest import Bundle
from monai_bundle.postprocessing.label_prediction import MIN_CALIBRATED_LEVEL
from monai_bundle.runtime.progress import ProgressReporter
from training.data.labelled_image import GroundTruth
from training.data.preparation import Example
from training.errors import TrainingError
from training.recipe import Recipe

FLIP_AXES = ((), (0,), (1,), (0, 1))
THREAD_COUNT = 4


def generate_pseudo_labels(examples: list[Example], recipe: Recipe, teachers: Sequence[Bundle]) -> list[Example]:
    """Return the examples with soft masks: the mean probability over the teachers and over four flips."""
    backends = [_create_teacher_backend(teacher, recipe) for teacher in teachers]
    labelled_examples = []
    with ProgressReporter("Pseudo-labelling", len(examples)) as progress, ThreadPoolExecutor(THREAD_COUNT) as pool:
        for example in pool.map(lambda example: _label_example(example, recipe, backends), examples):
            labelled_examples.append(example)
            progress.advance()
    return labelled_examples


def _create_teacher_backend(teacher: Bundle, recipe: Recipe) -> Backend:
    config = teacher.branches.get(recipe.branch)
    if not config or (config.view, config.network.labels) != (recipe.view, recipe.network.labels):
        raise TrainingError(
            f'{teacher.root} cannot be a teacher: it has no "{recipe.branch}" branch with the view and labels'
            " of the recipe."
        )
    backend = TorchBackend(teacher)
    return backend.optimize_for_device("cuda") if has_cuda() else backend


def _label_example(example: Example, recipe: Recipe, backends: Sequence[Backend]) -> Example:
    image = recipe.view.normalize_image(example.pixels, example.fov_mask)
    probability_sum = np.zeros((len(recipe.network.labels), *example.fov_mask.shape), np.uint16)
    for axes in FLIP_AXES:
        flipped_image = np.flip(image, axes).copy()
        for backend in backends:
            probability = backend.run_branch(recipe.branch, flipped_image).probability
            probability_sum += np.flip(probability, tuple(axis + 1 for axis in axes))
    soft_masks = (probability_sum // (len(FLIP_AXES) * len(backends))).astype(np.uint8) & example.fov_mask
    ground_truth = {
        label: GroundTruth(mask if mask.max() >= MIN_CALIBRATED_LEVEL else None)
        for label, mask in zip(recipe.network.labels, soft_masks, strict=True)
    }
    return replace(example, ground_truth=ground_truth)
