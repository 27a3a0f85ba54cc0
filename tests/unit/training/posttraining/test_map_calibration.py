from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, logit

from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.manifest import IDENTITY_CALIBRATION, Bundle, PlattParameters
from monai_bundle.postprocessing.label_prediction import LabelPrediction, apply_platt_scaling
from monai_bundle.structures import ARTERY, LESIONS
from monai_bundle.transforms.geometry import CropTransform
from training.data.labelled_image import GroundTruth, LabelledImage, Split, encode_mask
from training.evaluation.metrics import PixelHistogram
from training.posttraining.map_calibration import (
    MIN_CALIBRATION_IMAGE_COUNT,
    fit_diseased_calibration,
    fit_error_calibrations,
    fit_high_resolution_calibration,
    fit_map_calibration,
)


def create_segmentation(structures, probability, source_size=None, **calibrations):
    """Create a segmentation of a square source in which every map of every structure is `probability`."""
    source_shape = (source_size or len(probability),) * 2
    crop = CropTransform(0, 0, *source_shape, probability.shape)
    prediction = LabelPrediction(crop, *[probability] * 3, 0.5, probability, **calibrations)
    return Segmentation(source_shape, None, dict.fromkeys(structures, prediction), None, None, None)


def create_constant_segmenter(segmentation):
    return SimpleNamespace(bundle=Bundle(), segment_image=lambda _pixels: segmentation)


def create_validation_images(directory, ground_truth):
    image_path = directory / "eye.png"
    Image.new("RGB", (8, 8)).save(image_path)
    image = LabelledImage("dataset", "1", Split.VALIDATION, image_path, read_ground_truth=lambda: ground_truth)
    return [image] * MIN_CALIBRATION_IMAGE_COUNT


def sample_ground_truth(probability, scale, bias, rng):
    """Sample a mask for which `scale` and `bias` are the correct calibration of `probability`."""
    return GroundTruth(encode_mask(rng.random(probability.shape) < expit(scale * logit(probability / 255) + bias)))


def compute_histogram(probability, truth):
    return PixelHistogram.from_prediction(probability, probability > 127, truth)


def test_fit_map_calibration_overconfident_error_map_removes_calibration_error():
    rng = np.random.default_rng(0)
    probability = rng.integers(1, 128, (400, 400), np.uint8)
    errors = sample_ground_truth(probability, 0.7, 0.5, rng)
    uncalibrated_histogram = compute_histogram(probability, errors)

    parameters = fit_map_calibration([uncalibrated_histogram])

    assert parameters == pytest.approx((0.7, 0.5), abs=0.05)
    prediction = create_segmentation([ARTERY], probability, error_calibration=parameters).predictions[ARTERY]
    assert compute_histogram(prediction.compute_error_probability(), errors).compute_calibration_error() < 0.01
    assert uncalibrated_histogram.compute_calibration_error() > 0.1


@pytest.mark.parametrize("parameters", [IDENTITY_CALIBRATION, PlattParameters(2, -1), PlattParameters(0.5, 1)])
def test_apply_platt_scaling_all_levels_is_monotonic(parameters):
    levels = apply_platt_scaling(np.arange(256, dtype=np.uint8)[None], parameters).astype(int)
    assert (levels.min(), levels.max()) == (0, 255)
    assert np.diff(levels).min() >= 0


def test_lesion_calibrations_underconfident_maps_are_fitted_given_enough_images(tmp_path):
    rng = np.random.default_rng(0)
    probability = rng.integers(1, 128, (300, 300), np.uint8)
    truth = sample_ground_truth(probability, 1, 1, rng)
    images = create_validation_images(tmp_path, {lesion.label: truth for lesion in LESIONS})
    segmenter = create_constant_segmenter(create_segmentation(LESIONS, probability))

    assert fit_diseased_calibration(segmenter, images) == pytest.approx((1, 1), abs=0.05)
    assert fit_diseased_calibration(segmenter, images[1:]) == IDENTITY_CALIBRATION
    assert fit_error_calibrations(segmenter, ["lesions", "disc"], images) == {
        "lesions": pytest.approx((1, 1), abs=0.05),
        "disc": IDENTITY_CALIBRATION,
    }


@pytest.mark.parametrize(("source_size", "is_applied"), [(600, True), (200, False)])
def test_high_resolution_calibration_applies_only_to_source_larger_than_input_grid(tmp_path, source_size, is_applied):
    probability = np.tile(np.linspace(1, 254, 300).astype(np.uint8), (300, 1))
    uncalibrated = create_segmentation([ARTERY], probability, source_size)
    calibrated = create_segmentation(
        [ARTERY], probability, source_size, high_resolution_calibration=PlattParameters(2, 0)
    )
    source_probability = uncalibrated.predictions[ARTERY].crop.resize_to_crop(probability)
    truth = sample_ground_truth(source_probability, 2, 0, np.random.default_rng(0))
    images = create_validation_images(tmp_path, {ARTERY.label: truth})

    parameters = fit_high_resolution_calibration(create_constant_segmenter(uncalibrated), images)

    assert parameters == pytest.approx((2, 0) if is_applied else (1, 0), abs=0.05)
    calibration_error = compute_histogram(calibrated.compute_probability(ARTERY), truth).compute_calibration_error()
    assert (calibration_error < 0.02) == is_applied


def test_lesion_uncertainty_small_area_is_discounted():
    small_lesion, large_lesion = np.zeros((2, 300, 300), np.uint8)
    small_lesion[:3, :3] = large_lesion[:] = 130

    assert create_segmentation(LESIONS, small_lesion).compute_lesion_uncertainty() < 0.01
    expected_uncertainty = pytest.approx(1 - 2 * 130 / (130 + 255), abs=0.01)
    assert create_segmentation(LESIONS, large_lesion).compute_lesion_uncertainty() == expected_uncertainty
