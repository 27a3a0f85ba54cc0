"""Simulates images that are no standard fundus photograph, behind a fundus camera's round aperture."""

from itertools import product

import cv2
import numpy as np
import skimage.data

from monai_bundle.transforms.field_of_view import find_field_of_view

SAMPLE_NAMES = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "moon", "brick", "grass", "page")
SIDE = 768


def apply_aperture(pixels):
    mask = cv2.circle(np.zeros((SIDE, SIDE), np.uint8), (SIDE // 2, SIDE // 2), SIDE // 2 - 4, 1, -1)
    return np.maximum(cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA), 20) * mask[..., None]


def crop_inner_square(pixels):
    circle = find_field_of_view(pixels).circle
    return cv2.getRectSubPix(pixels, (int(circle.diameter * 0.68),) * 2, (circle.centre.x, circle.centre.y))


def simulate_laser_scan(pixels):
    """Give the false colour of a red and a green laser, whose channels are each scaled to mid-grey."""
    means = pixels[pixels[..., 0] > 20].mean(0)
    return (pixels * (120, 120, 0) / means).clip(0, 255).astype(np.uint8)


def simulate_wide_field(pixels):
    """Shrink the posterior pole to a third of the field. The periphery is an enlarged, blurred copy."""
    pole = cv2.resize(crop_inner_square(pixels), (SIDE // 3, SIDE // 3), interpolation=cv2.INTER_AREA)
    periphery = cv2.resize(cv2.medianBlur(pole, 51), (SIDE, SIDE))
    mask = cv2.circle(np.zeros(pole.shape[:2], np.uint8), (SIDE // 6, SIDE // 6), SIDE // 6 - 2, 255, -1)
    return apply_aperture(cv2.seamlessClone(pole, periphery, mask, (SIDE // 2, SIDE // 2), cv2.NORMAL_CLONE))


def iterate_other_subjects():
    for name, turn_count in product(SAMPLE_NAMES, range(2)):
        pixels = np.broadcast_to(np.atleast_3d(sample := getattr(skimage.data, name)()), (*sample.shape[:2], 3))
        yield apply_aperture(np.rot90(pixels, turn_count).copy())
