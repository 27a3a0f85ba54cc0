"""Runs the models whose outputs the screening scores combine, without the vessel branch."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from monai_bundle.array_types import Float32Array
from monai_bundle.inference.classifier import ClassifierEnsemble, ClassifierOutput
from monai_bundle.inference.referral import extract_referral_features
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.structures import CUP, DISC
from monai_bundle.transforms.field_of_view import find_field_of_view
from monai_bundle.transforms.geometry import ImagePyramid, compute_vertical_ratio
from training.data.labelled_image import LabelledImage

EVIDENCE_BRANCHES = frozenset({"lesions", "disc"})


@dataclass(frozen=True)
class Observation:
    """The inputs of one photograph's scores."""

    image: LabelledImage
    lesion_features: Float32Array
    """Empty if the lesion branch did not run."""
    cup_to_disc: float | None
    classifier_output: ClassifierOutput | None


def observe_image(
    image: LabelledImage,
    segmenter: Segmenter,
    branch_names: Collection[str],
    ensemble: ClassifierEnsemble | None = None,
) -> Observation:
    """Run those of EVIDENCE_BRANCHES that are in `branch_names`, and `ensemble` if it is given."""
    pixels = ImagePyramid(image.read_pixels())
    field_of_view = find_field_of_view(pixels.source)
    lesion_features = np.zeros(0, np.float32)
    disc = cup_to_disc = None
    if "lesions" in branch_names:
        lesion_features = extract_referral_features(*segmenter.predict_lesions(pixels, field_of_view))
    if "disc" in branch_names:
        predictions = segmenter.locate_disc(pixels, field_of_view)
        disc = predictions[DISC].crop.fit_circle(predictions[DISC].mask)
        cup_to_disc = compute_vertical_ratio(predictions[CUP].mask, predictions[DISC].mask) if disc else None
    classifier_output = ensemble.classify_image(pixels, field_of_view, disc) if ensemble else None
    return Observation(image, lesion_features, cup_to_disc, classifier_output)
