"""Checks that a segmented optic disc is whole and of a plausible size, before anything is measured from it."""

import cv2
import numpy as np

from monai_bundle.postprocessing.label_prediction import LabelPrediction
from monai_bundle.transforms.field_of_view import FieldOfView
from monai_bundle.transforms.geometry import Point

MIN_DISC_TO_FIELD_RATIO = 0.07
"""A disc spans about 6 degrees, which is 0.1 of a 60-degree field."""
MAX_DISC_TO_FIELD_RATIO = 0.7
MAX_CUT_OUTLINE_FRACTION = 0.15
"""Of the disc's outline, the part that may run along the edge of the field of view."""
EDGE_MARGIN_DISC_DIAMETERS = 0.06


def find_disc_defect(disc: LabelPrediction, field_of_view: FieldOfView) -> str | None:
    """Return why nothing can be measured from `disc`, as a sentence for clinicians. None if it is usable."""
    circle = disc.crop.fit_circle(disc.mask)
    if circle is None:
        return "The optic disc was not found."
    contours, _ = cv2.findContours(disc.mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    outline = [disc.crop.to_source(Point(x, y)) for x, y in max(contours, key=len)[::4, 0].tolist()]
    depths = np.array([cv2.pointPolygonTest(field_of_view.outline, (point.x, point.y), True) for point in outline])
    if np.mean(depths < EDGE_MARGIN_DISC_DIAMETERS * circle.diameter) > MAX_CUT_OUTLINE_FRACTION:
        return "The optic disc is cut by the edge of the field."
    if not MIN_DISC_TO_FIELD_RATIO <= circle.diameter / field_of_view.circle.diameter <= MAX_DISC_TO_FIELD_RATIO:
        return "What was taken for the optic disc has an implausible size."
    return None
