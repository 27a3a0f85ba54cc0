"""Fits the three classifiers to candidate regions."""

import warnings
from dataclasses import replace

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from training.data.labelled_image import Split
from training.errors import TrainingError
from training.research.exudates.classifiers import Classifier, ClassifierType, compute_gaussian_kernel
from training.research.exudates.detector import ExudateDetector
from training.research.exudates.training_samples import MIN_EXUDATE_OVERLAP, SEGMENTATION_DATASET, TrainingSample

NEGATIVES_PER_POSITIVE = 1.3
"""The paper's class ratio."""
MAX_SUBSAMPLED_POSITIVES = 4000
"""For the RBF network and the SVM, whose cost grows superlinearly with the sample size."""
MLP_STEP_COUNT = 10_000
TARGET_SENSITIVITY = 0.95
"""Each classifier's threshold retains this fraction of the validation split's exudate regions."""


def fit_detector(samples: list[TrainingSample], *, as_published: bool) -> ExudateDetector:
    training_samples = _select_split(samples, Split.TRAINING)
    validation_samples = _select_split(samples, Split.VALIDATION)
    features = np.vstack([sample.features for sample in training_samples])
    overlaps = np.concatenate([sample.overlaps for sample in training_samples])
    detector = ExudateDetector(as_published, features.mean(0), features.std(0) + 1e-6, {})
    features = detector.standardize_features(features)
    # A small exudate's candidate is often larger than its annotation, and must not be labelled negative.
    is_positive = overlaps >= (MIN_EXUDATE_OVERLAP if as_published else MIN_EXUDATE_OVERLAP / 2)
    is_negative = ~is_positive if as_published else overlaps < 0.01
    subsampled_rows = _subsample_rows(is_positive, is_negative)
    mlp_rows = subsampled_rows if as_published else np.flatnonzero(is_positive | is_negative)
    classifiers = {
        ClassifierType.MLP: _fit_mlp(features[mlp_rows], is_positive[mlp_rows]),
        ClassifierType.RBF: _fit_rbf_network(features[subsampled_rows], is_positive[subsampled_rows]),
        ClassifierType.SVM: _fit_svm(features[subsampled_rows], is_positive[subsampled_rows]),
    }
    detector = replace(detector, classifiers=classifiers)
    return detector if as_published else _calibrate_thresholds(detector, validation_samples)


def _select_split(samples: list[TrainingSample], split: Split) -> list[TrainingSample]:
    selected = [sample for sample in samples if sample.split == split]
    if not any((sample.overlaps >= MIN_EXUDATE_OVERLAP).any() for sample in selected):
        raise TrainingError(
            f'No candidate in the {split} split of "{SEGMENTATION_DATASET}" is annotated. Add annotated photographs.'
        )
    return selected


def _subsample_rows(is_positive: np.ndarray, is_negative: np.ndarray) -> np.ndarray:
    positives = np.random.default_rng(0).permutation(np.flatnonzero(is_positive))[:MAX_SUBSAMPLED_POSITIVES]
    negatives = np.random.default_rng(0).permutation(np.flatnonzero(is_negative))
    return np.concatenate([positives, negatives[: round(NEGATIVES_PER_POSITIVE * len(positives))]])


def _fit_mlp(features: np.ndarray, labels: np.ndarray) -> Classifier:
    batch_size = min(1024, len(features))
    epoch_count = MLP_STEP_COUNT * batch_size // len(features) + 1
    mlp = MLPClassifier(
        64, alpha=0.03, batch_size=batch_size, learning_rate_init=0.002, max_iter=epoch_count, random_state=0
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # The step count is fixed.
        mlp.fit(features, labels)
    return Classifier(ClassifierType.MLP, mlp.coefs_[0].T, mlp.intercepts_[0], mlp.coefs_[1][:, 0], mlp.intercepts_[1])


def _fit_rbf_network(features: np.ndarray, labels: np.ndarray) -> Classifier:
    centres = KMeans(min(200, len(features) // 4 + 1), random_state=0).fit(features).cluster_centers_
    gammas = np.full(len(centres), 0.5 / features.shape[1])
    activations = compute_gaussian_kernel(features, centres, gammas)
    output_layer = LogisticRegression(alpha=0.1, max_iter=1000).fit(activations, labels)
    return Classifier(ClassifierType.RBF, centres, gammas, output_layer.coef_[0], output_layer.intercept_)


def _fit_svm(features: np.ndarray, labels: np.ndarray) -> Classifier:
    svm = SVC(gamma=0.5 / features.shape[1], C=3).fit(features, labels)
    gammas = np.full(len(svm.support_), svm.gamma)
    return Classifier(ClassifierType.SVM, svm.support_vectors_, gammas, svm.dual_coef_[0], svm.intercept_)


def _calibrate_thresholds(detector: ExudateDetector, samples: list[TrainingSample]) -> ExudateDetector:
    """Shift each classifier's bias so that a threshold of 0 reaches TARGET_SENSITIVITY on `samples`."""
    is_exudate = np.concatenate([sample.overlaps for sample in samples]) >= MIN_EXUDATE_OVERLAP
    classifiers = {}
    for classifier_type, classifier in detector.classifiers.items():
        scores = np.concatenate(
            [detector.compute_scores(sample.features, sample.centroids, classifier_type) for sample in samples]
        )
        threshold = np.quantile(scores[is_exudate], 1 - TARGET_SENSITIVITY)
        classifiers[classifier_type] = replace(classifier, output_bias=classifier.output_bias - threshold)
    return replace(detector, classifiers=classifiers)
