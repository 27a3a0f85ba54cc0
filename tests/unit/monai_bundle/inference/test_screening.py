import numpy as np
import pytest

from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.screening import ScreeningScores, suppress_unsupported_lesions
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.structures import LESIONS
from monai_bundle.transforms.geometry import CropTransform

REFERRAL_THRESHOLD = 0.2


def create_square_prediction(side, decision_level):
    square = np.pad(np.full((side, side), 255, np.uint8), 5)
    crop = CropTransform(0, 0, *square.shape, square.shape)
    return LabelPrediction(crop, square, square, square, threshold=0.5, decision_map=square & decision_level)


def create_scores(**probabilities):
    return ScreeningScores({diagnosis: probabilities.get(diagnosis, 0.01) for diagnosis in Diagnosis})


@pytest.mark.parametrize(("side", "decision_level", "expected"), [(13, 245, True), (13, 235, False), (12, 255, False)])
def test_has_confident_region_at_full_probability_depends_on_area_and_decision_map(side, decision_level, expected):
    assert create_square_prediction(side, decision_level).has_confident_region == expected


@pytest.mark.parametrize(
    ("scores", "side", "expected_area"),
    [
        (create_scores(mild=0.4, referable=0.19), 4, 0),
        (create_scores(mild=0.6), 4, 16),
        (create_scores(referable=REFERRAL_THRESHOLD), 4, 16),
        (create_scores(), 13, 169),
        (ScreeningScores({Diagnosis.REFERABLE: 0.01}), 4, 16),
    ],
    ids=["no retinopathy", "mild", "referable", "confident haemorrhage", "bundle without classifiers"],
)
def test_suppress_unsupported_lesions_empties_masks_only_without_retinopathy(scores, side, expected_area):
    prediction = create_square_prediction(side, 255)
    segmentation = Segmentation(prediction.crop.shape, None, dict.fromkeys(LESIONS, prediction), None, None, None)

    reported = suppress_unsupported_lesions(segmentation, scores, REFERRAL_THRESHOLD)

    for lesion in LESIONS:
        assert np.count_nonzero(reported.compute_mask(lesion)) == expected_area
        assert np.array_equal(reported.predictions[lesion].probability, prediction.probability)
