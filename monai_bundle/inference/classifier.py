"""Runs the ensemble of image-level classifiers, and collects the evidence that the screening scores combine."""

from collections import defaultdict
from dataclasses import dataclass

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, RgbImage
from monai_bundle.backends.base import Backend
from monai_bundle.manifest import Bundle
from monai_bundle.transforms.field_of_view import FieldOfView
from monai_bundle.transforms.geometry import Circle, CropTransform, SourcePixels
from monai_bundle.transforms.normalization import DISC_CROP_DIAMETERS

DISC_EVIDENCE_PREFIX = "disc_"
"""Distinguishes a label of a classifier that sees only the optic disc from the same label of the whole field."""


@dataclass(frozen=True)
class ClassifierOutput:
    logit_samples: dict[str, Float32Array]
    """For each label, its logit under every SWAG sample of every ensemble member."""
    features: Float32Array
    """The concatenated features of the members that see the whole field."""


def prepare_classifier_input(
    pixels: SourcePixels, field_of_view: FieldOfView, disc: Circle | None, size: int
) -> RgbImage:
    """Crop around `disc`, or to the field of view if it is None, and pad to a square of `size` pixels.

    Pixels outside the field of view are 0, and those inside are at least 1.
    """
    subject = Circle(disc.centre, disc.diameter * DISC_CROP_DIAMETERS) if disc else field_of_view.circle
    crop = CropTransform.from_circle(subject, pixels.shape, size)
    image = cv2.copyTo(np.maximum(crop.crop_and_resize(pixels), 1), field_of_view.create_mask(crop))[:size, :size]
    row_padding, column_padding = (size - side for side in image.shape[:2])
    padding = [(total // 2, total - total // 2) for total in (row_padding, column_padding, 0)]
    return np.pad(image, padding)


class ClassifierEnsemble:
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self._configs = bundle.classifiers
        self._backend = backend
        self._heads = {name: bundle.read_classifier_heads(name) for name in self._configs}
        for name, config in self._configs.items():
            backend.precompile_classifier(name, (config.size, config.size, 3))

    def classify_image(self, pixels: SourcePixels, field_of_view: FieldOfView, disc: Circle | None) -> ClassifierOutput:
        """Run every member. Without a `disc`, the members that need one are left out."""
        images: dict[tuple[str, int], Float32Array] = {}
        logit_samples = defaultdict(list)
        field_features = []
        for name, config in self._configs.items():
            is_disc_member = config.around == "disc"
            if is_disc_member and disc is None:
                continue
            if (view := (config.around, config.size)) not in images:
                image = prepare_classifier_input(pixels, field_of_view, disc if is_disc_member else None, config.size)
                images[view] = image.astype(np.float32)
            features = self._backend.run_classifier(name, images[view])
            logits = np.einsum("slf,f->ls", self._heads[name], np.append(features, np.float32(1)))
            for label, samples in zip(config.labels, logits, strict=True):
                logit_samples[DISC_EVIDENCE_PREFIX + label if is_disc_member else label].append(samples)
            if not is_disc_member:
                field_features.append(features)
        return ClassifierOutput(
            {label: np.concatenate(samples) for label, samples in logit_samples.items()}, np.concatenate(field_features)
        )
