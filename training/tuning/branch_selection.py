"""Choose how much of a head's update to keep, by running each candidate on photographs that did not train it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

from monai_bundle.backends.factory import create_backend
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle
from monai_bundle.runtime.progress import ProgressReporter
from training.data.labelled_image import LabelledImage
from training.posttraining.finalize import write_branch_config
from training.tuning.mask_errors import MaskErrors, count_mask_errors, predict_structures

UPDATE_FRACTIONS = (0.3, 0.6, 1.0)
MAX_LOST_LESION_FRACTION = 0.1
"""Of the true lesions that the base bundle finds."""
MISSED_LESION_COST = 2
"""Relative to a false lesion. At equal cost, an update would be selected merely for trading sensitivity."""


@dataclass(frozen=True)
class HeadUpdate:
    branch_name: str
    weight_differences: Mapping[str, np.ndarray]
    step_count: int


def apply_best_fraction(
    base: Bundle,
    output: Bundle,
    update: HeadUpdate,
    images: Sequence[LabelledImage],
    pseudo_labelled_images: Sequence[LabelledImage],
) -> float:
    """Write to `output` the fraction of `update` with the least error on `images`, and return it.

    It is 0 if every candidate is worse than `base`, or loses too many lesions of either list of images.
    """
    name = update.branch_name
    errors_by_fraction = {}
    drift_by_fraction = {}
    image_count = len(images) + len(pseudo_labelled_images)
    with ProgressReporter(f"Validating {name}", (len(UPDATE_FRACTIONS) + 1) * image_count) as progress:
        for fraction in (0, *UPDATE_FRACTIONS):
            _write_weights(base, output, update, fraction)
            segmenter = Segmenter(output, create_backend(output))
            drift_by_fraction[fraction] = _pool_errors(segmenter, name, pseudo_labelled_images, progress)
            if has_lost_pseudo_labels(drift_by_fraction[0], drift_by_fraction[fraction]):
                break
            errors_by_fraction[fraction] = _pool_errors(segmenter, name, images, progress)
    best_fraction = select_fraction(name, errors_by_fraction)
    _write_weights(base, output, update, best_fraction)
    if best_fraction:
        branch = base.branches[name]
        write_branch_config(
            output, name, branch.model_copy(update={"step_count": branch.step_count + update.step_count})
        )
    return best_fraction


def select_fraction(branch_name: str, errors_by_fraction: Mapping[float, MaskErrors]) -> float:
    """Lesions are judged by regions, as a reviewer corrects them. A tie goes to the smallest fraction above 0."""
    candidates = [*sorted(errors_by_fraction.keys() - {0}), 0]
    if branch_name != "lesions":
        return max(candidates, key=lambda fraction: errors_by_fraction[fraction].dice)
    error_counts = {
        fraction: errors.false_region_count + MISSED_LESION_COST * errors.missed_region_count
        for fraction, errors in errors_by_fraction.items()
        if not has_lost_lesions(errors_by_fraction[0], errors)
    }
    return min(candidates, key=lambda fraction: error_counts.get(fraction, np.inf))


def has_lost_lesions(base: MaskErrors, tuned: MaskErrors) -> bool:
    detected_count = base.true_region_count - base.missed_region_count
    return tuned.missed_region_count - base.missed_region_count > MAX_LOST_LESION_FRACTION * detected_count


def has_lost_pseudo_labels(base: MaskErrors, tuned: MaskErrors) -> bool:
    """Every region of `base` is true here, so a lower reported count is a loss too.

    `has_lost_lesions` can miss that: it compares at source resolution, where a small lesion may not appear at all.
    """
    min_region_count = (1 - MAX_LOST_LESION_FRACTION) * base.predicted_region_count
    return tuned.predicted_region_count < min_region_count or has_lost_lesions(base, tuned)


def _pool_errors(
    segmenter: Segmenter, branch_name: str, images: Sequence[LabelledImage], progress: ProgressReporter
) -> MaskErrors:
    parts: list[MaskErrors] = []
    for image in images:
        pixels = image.read_pixels()
        predictions = predict_structures(segmenter, branch_name, pixels)
        parts += count_mask_errors(predictions, image.read_ground_truth(), pixels.shape[:2]).values()
        parts += (MaskErrors(predicted_region_count=len(item.regions.areas) - 1) for item in predictions.values())
        progress.advance()
    return MaskErrors.from_parts(parts)


def _write_weights(base: Bundle, output: Bundle, update: HeadUpdate, fraction: float) -> None:
    """Add the same update to every SWAG sample of the head, which preserves their spread."""
    weights = base.read_branch_weights(update.branch_name)
    for index in range(base.branches[update.branch_name].sample_count):
        for name, difference in update.weight_differences.items():
            key = f"heads.{index}.{name}"
            weights[key] = np.ascontiguousarray(weights[key] + fraction * difference, weights[key].dtype)
    save_file(weights, output.get_model_path(update.branch_name, "safetensors"))
