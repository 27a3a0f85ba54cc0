"""Predicts the probability of moderate or worse retinopathy, or macular oedema, from the lesion branch."""

from __future__ import annotations  # Training also runs on Python 3.12.

from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from monai_bundle.array_types import Float32Array
from monai_bundle.errors import BundleError
from monai_bundle.manifest import Bundle
from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.structures import LESIONS, Structure

AREA_THRESHOLDS = (0.2, 0.5, 0.8)
MAP_FEATURE_COUNT = len(LESIONS) * (len(AREA_THRESHOLDS) + 2)
"""The number of features that precede the backbone's."""


def extract_referral_features(
    predictions: Mapping[Structure, LabelPrediction], backbone_features: Float32Array
) -> Float32Array:
    """Return the log areas, log region count and peak probability of each lesion type, then `backbone_features`."""
    map_features: list[float] = []
    for lesion in LESIONS:
        prediction = predictions[lesion]
        areas = [np.count_nonzero(prediction.decision_map > threshold * 255) for threshold in AREA_THRESHOLDS]
        map_features += [np.log1p(area / 10) for area in areas]
        map_features += [np.log1p(len(prediction.regions.areas) - 1), prediction.decision_map.max() / 255]
    return np.concatenate([map_features, backbone_features]).astype(np.float32)


class ReferralClassifier(BaseModel, frozen=True):
    """`models/referral.json`: a logistic regression on the output of `extract_referral_features`."""

    weights: tuple[float, ...]
    bias: float
    threshold: float
    """The default score at which a photograph is flagged. A site's settings can override it."""

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> ReferralClassifier:
        try:
            return cls.model_validate_json(bundle.get_model_path("referral", "json").read_bytes())
        except (OSError, ValueError) as error:
            raise BundleError(f"The bundle in {bundle.root} has no usable referral model: {error}") from error

    def predict_probability(self, features: Float32Array) -> float:
        return float(0.5 + 0.5 * np.tanh((np.dot(self.weights, features) + self.bias) / 2))
