"""Fit the referral classifier on the graded datasets."""

import io
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold

from monai_bundle.array_types import Float32Array, RgbImage
from monai_bundle.inference.referral import MAP_FEATURE_COUNT, ReferralClassifier
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.runtime.progress import ProgressReporter
from training.data.datasets import list_present_datasets, load_dataset, load_split
from training.data.labelled_image import LabelledImage, Split
from training.errors import TrainingError
from training.posttraining.observations import observe_image

LARGE_GRADED_DATASETS = ("eyepacs", "rahim")
"""Only an even sample of their training splits is used, since the screening scores are fitted on their validation."""
MAX_LARGE_DATASET_IMAGE_COUNT = 200
GRADED_DATASETS = ("idrid_grading", "deepdrid", *LARGE_GRADED_DATASETS)
HIGH_RESOLUTION_DATASET = "idrid_grading"
LOW_RESOLUTION_WIDTH_RANGE = (480, 900)
TARGET_SENSITIVITY = 0.95
FOLD_COUNT = 5
L2_PENALTY_PER_IMAGE = 0.025
"""The penalty scales with the image count, so that the folds, which set the threshold, score on the final scale."""


class LowResolutionImage(LabelledImage):
    """A downsampled and JPEG-compressed copy of a labelled image.

    A low-resolution camera shows few, faint lesions. A classifier fitted only on sharp images passes those as healthy.
    """

    @property
    def camera(self) -> str:
        return f"{self.dataset}, coarse"

    def read_pixels(self) -> RgbImage:
        image = Image.fromarray(super().read_pixels())
        width = int(np.random.default_rng(zlib.crc32(self.name.encode())).integers(*LOW_RESOLUTION_WIDTH_RANGE))
        image.thumbnail((width, width))
        buffer = io.BytesIO()
        image.save(buffer, "JPEG")
        return np.asarray(Image.open(buffer))


def load_graded_images(data_directory: Path, dataset_names: Sequence[str] = GRADED_DATASETS) -> list[LabelledImage]:
    """List the non-test images of those datasets that are present, and low-resolution copies of some."""
    names = list_present_datasets(data_directory, dataset_names)
    if not names:
        raise TrainingError(
            f"The referral score needs one of these datasets in {data_directory}: {', '.join(dataset_names)}."
        )
    images = []
    for name in names:
        if name in LARGE_GRADED_DATASETS:
            graded = [
                image for image in load_split(data_directory, name, Split.TRAINING) if image.referable is not None
            ]
            images += graded[:: len(graded) // MAX_LARGE_DATASET_IMAGE_COUNT + 1]
        else:
            images += [image for image in load_dataset(data_directory, name) if image.split != Split.TEST]
    return images + [LowResolutionImage(**vars(image)) for image in images if image.dataset == HIGH_RESOLUTION_DATASET]


def extract_feature_matrix(segmenter: Segmenter, images: list[LabelledImage]) -> Float32Array:
    """Return the referral features, with shape (images, features)."""
    rows = []
    with ProgressReporter("Extracting referral features", len(images)) as progress:
        for image in images:
            rows.append(observe_image(image, segmenter, ["lesions"]).lesion_features)
            progress.advance()
    return np.stack(rows)


def fit_referral_classifier(features: Float32Array, images: list[LabelledImage]) -> ReferralClassifier:
    """Fit the classifier, with the threshold that reaches TARGET_SENSITIVITY per eye on every camera.

    The threshold comes from cross-validation grouped by patient. An eye's score is the maximum over its images.
    """
    is_referable = np.array([image.referable for image in images], np.bool_)
    patients = [f"{image.dataset} {image.patient}" for image in images]
    scores = np.zeros(len(images))
    folds = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0).split(features, is_referable, patients)
    for training_indices, held_out_indices in folds:
        classifier = _fit_logistic_regression(features[training_indices], is_referable[training_indices])
        scores[held_out_indices] = [classifier.predict_probability(row) for row in features[held_out_indices]]
    eye_scores_by_camera: dict[str, dict[str, float]] = {}
    for image, score in zip(images, scores, strict=True):
        if image.referable:
            eye_scores = eye_scores_by_camera.setdefault(image.camera, {})
            eye_scores[image.eye_id] = max(score, eye_scores.get(image.eye_id, 0))
    threshold = min(
        np.quantile(list(eye_scores.values()), 1 - TARGET_SENSITIVITY) for eye_scores in eye_scores_by_camera.values()
    )
    classifier = _fit_logistic_regression(features, is_referable)
    return classifier.model_copy(update={"threshold": round(float(threshold), 4)})


def _fit_logistic_regression(features: Float32Array, is_referable: np.ndarray) -> ReferralClassifier:
    mean = features.mean(0)
    scale = features.std(0) + 1e-3
    # The backbone's features also identify the camera, so they are regularised more strongly.
    scale[MAP_FEATURE_COUNT:] *= 2
    model = LogisticRegression(alpha=L2_PENALTY_PER_IMAGE * len(is_referable), max_iter=1000)
    model.fit((features - mean) / scale, is_referable)
    weights = model.coef_[0] / scale
    bias = float(model.intercept_[0] - weights @ mean)
    return ReferralClassifier(weights=tuple(weights.tolist()), bias=bias, threshold=0.5)
