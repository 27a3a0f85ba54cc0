import cv2
import numpy as np
import pytest

from daemon.demo.synthetic_studies import load_retina_image
from monai_bundle.transforms.field_of_view import find_field_of_view
from monai_bundle.transforms.geometry import CropTransform, Point


@pytest.mark.parametrize(("background", "foreground"), [(0, (200, 90, 40)), (8, (22, 12, 9)), (255, (200, 90, 40))])
def test_field_of_view_truncated_with_burnt_in_text_is_detected(background, foreground):
    pixels = np.full((1400, 2100, 3), background, np.uint8)
    cv2.circle(pixels, (1000, 690), 800, foreground, -1)
    cv2.putText(pixels, "2026-01-01 OD", (10, 1250), cv2.FONT_HERSHEY_SIMPLEX, 1, (128, 128, 128), 2)
    field_of_view = find_field_of_view(pixels)
    assert field_of_view.is_round
    assert field_of_view.circle.centre.distance_to(Point(1000, 690)) < 6
    assert field_of_view.circle.diameter == pytest.approx(1600, rel=0.01)


@pytest.mark.parametrize(("axes", "is_round"), [((300, 400), True), ((390, 270), True), ((390, 130), False)])
def test_field_of_view_elliptical_is_round_up_to_aspect_ratio_limit(axes, is_round):
    pixels = cv2.ellipse(np.zeros((740, 800, 3), np.uint8), (400, 370), axes, 0, 0, 360, (200, 90, 40), -1)
    assert find_field_of_view(pixels).is_round == is_round


def test_field_of_view_rectangular_is_not_round():
    pixels = np.pad(load_retina_image()[400:900, 300:1000], ((90, 90), (90, 90), (0, 0)))
    assert not find_field_of_view(pixels).is_round


def test_field_of_view_without_background_covers_whole_frame():
    field_of_view = find_field_of_view(load_retina_image()[400:900, 300:1000])
    assert not field_of_view.is_round
    assert field_of_view.create_mask(CropTransform(0, 0, 500, 700, (80, 112))).all()
