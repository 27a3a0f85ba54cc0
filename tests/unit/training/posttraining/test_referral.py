import numpy as np

from monai_bundle.diagnoses import Diagnosis
from tests.support.training import list_patients_in_split, write_graded_dataset
from training.data.labelled_image import LabelledImage, Split
from training.posttraining.referral import fit_referral_classifier, load_graded_images


def test_load_graded_images_high_resolution_dataset_adds_copy_and_excludes_test_split(tmp_path):
    write_graded_dataset(tmp_path, {list_patients_in_split(split)[0]: 3 for split in (Split.TRAINING, Split.TEST)})

    original, low_resolution = load_graded_images(tmp_path, ["idrid_grading"])

    assert (low_resolution.patient, low_resolution.referable) == (original.patient, True)
    assert low_resolution.camera != original.camera
    assert low_resolution.read_pixels().shape[1] < 900 < original.read_pixels().shape[1]


def test_fit_referral_classifier_low_contrast_camera_reaches_target_sensitivity(tmp_path):
    is_referable = np.arange(400) % 2 == 1
    is_low_contrast = np.arange(400) >= 300
    features = (is_referable * np.where(is_low_contrast, 2, 6) + np.random.default_rng(0).normal(size=400))[:, None]
    images = [
        LabelledImage(
            str(is_low_contrast[index]),
            str(index),
            Split.TRAINING,
            tmp_path,
            diagnoses={Diagnosis.REFERABLE: bool(referable)},
        )
        for index, referable in enumerate(is_referable)
    ]

    classifier = fit_referral_classifier(features, images)

    scores = np.array([classifier.predict_probability(row) for row in features[is_low_contrast & is_referable]])
    assert np.mean(scores >= classifier.threshold) >= 0.94
