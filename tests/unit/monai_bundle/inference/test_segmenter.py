import cv2
import numpy as np

from monai_bundle.inference.segmenter import find_fovea
from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.transforms.geometry import Circle, CropTransform, Point


def test_find_fovea_with_larger_distant_candidate_selects_typical_offset():
    probability = np.zeros((200, 200), np.uint8)
    cv2.circle(probability, (100, 105), 5, 150, -1)
    cv2.circle(probability, (170, 140), 9, 200, -1)
    zeros = np.zeros_like(probability)
    crop = CropTransform(0, 0, 200, 200, (200, 200))
    prediction = LabelPrediction(crop, probability, zeros, zeros, 0.1, probability)
    assert find_fovea(prediction, Circle(Point(25, 100), 30)).distance_to(Point(100, 105)) < 0.5
