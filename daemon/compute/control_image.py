"""A synthetic image that passes every stage of the analysis on a working machine."""

import cv2
import numpy as np

SIDE_PIXELS = 512
FUNDUS_COLOUR_BGR = (30, 80, 180)


def create_control_image() -> bytes:
    """Return a JPEG of a uniform, fundus-coloured field on black."""
    pixels = np.zeros((SIDE_PIXELS, SIDE_PIXELS, 3), np.uint8)
    centre = SIDE_PIXELS // 2
    cv2.circle(pixels, (centre, centre), centre - 8, FUNDUS_COLOUR_BGR, cv2.FILLED)
    return cv2.imencode(".jpg", pixels)[1].tobytes()
