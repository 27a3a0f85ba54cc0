from itertools import combinations

import cv2
import numpy as np
import pytest

from monai_bundle.structures import STRUCTURES

# Colour vision deficiency simulation on linear RGB, from Machado, Oliveira and Fernandes.
MATRIX_BY_VISION_TYPE = {
    "trichromacy": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
FUNDUS_COLOURS = [(150, 55, 10), (205, 95, 45), (220, 90, 65), (230, 130, 80)]
GAMMA = 2.2


def compute_delta_e(vision_type, first_colour, second_colour):
    """Return the CIE76 difference of two RGB colours under `vision_type`. About 2 is just noticeable."""
    linear_rgb = (np.array([first_colour, second_colour]) / 255) ** GAMMA
    simulated_rgb = np.clip(linear_rgb @ np.transpose(MATRIX_BY_VISION_TYPE[vision_type]), 0, 1) ** (1 / GAMMA)
    first_lab, second_lab = cv2.cvtColor(np.float32([simulated_rgb]), cv2.COLOR_RGB2Lab)[0]
    return np.linalg.norm(first_lab - second_lab)


@pytest.mark.parametrize("vision_type", MATRIX_BY_VISION_TYPE)
def test_structure_colours_for_each_vision_type_differ_from_each_other(vision_type):
    for first, second in combinations(STRUCTURES, 2):
        assert compute_delta_e(vision_type, first.colour, second.colour) > 25, (first.label, second.label)


@pytest.mark.parametrize("vision_type", MATRIX_BY_VISION_TYPE)
def test_structure_colours_for_each_vision_type_differ_from_fundus(vision_type):
    for structure in STRUCTURES:
        for fundus_colour in FUNDUS_COLOURS:
            assert compute_delta_e(vision_type, structure.colour, fundus_colour) > 15, structure.label
