"""Applies a reviewer's edits to masks, and measures the result. All masks are on the grid of the source image."""

from collections.abc import Mapping

import cv2
import numpy as np

from daemon.analysis.measurements.lesions import compute_nearest_distance
from daemon.analysis.measurements.summary import NO_EXUDATE_MESSAGE, measure_lesion_totals
from monai_bundle.array_types import Mask
from monai_bundle.structures import CUP, DISC, HARD_EXUDATE, LESIONS
from monai_bundle.transforms.geometry import Circle, CropTransform, Point, compute_vertical_ratio
from storage.domain.mask_edits import MaskEdits, Polygon
from storage.domain.result_summary import CUP_TO_DISC, EXUDATE_DISTANCE, Measurement, ResultSummary
from storage.domain.review import InvalidRequestError

LESION_LABELS = tuple(lesion.label for lesion in LESIONS)


def list_edited_labels(edits: MaskEdits) -> set[str]:
    labels = {lesion.label for lesion in edits.rejected_lesions} | {lesion.label for lesion in edits.added_lesions}
    return labels | {CUP.label} if edits.cup_outline else labels


def apply_mask_edits(mask_by_label: Mapping[str, Mask], edits: MaskEdits) -> dict[str, Mask]:
    """Return the masks with the rejected lesions removed, then the new ones added, and the cup clipped to the disc.

    Raises:
        InvalidRequestError: An edit does not fit the masks.
    """
    _validate_lesion_edits(mask_by_label, edits)
    edited = {label: mask_by_label[label].astype(np.uint8) for label in list_edited_labels(edits)}
    for rejected in edits.rejected_lesions:
        x, y = rejected.pixel
        if edited[rejected.label][y, x]:
            cv2.floodFill(edited[rejected.label], None, (x, y), (0,), flags=8)
    for added in edits.added_lesions:
        _fill_polygon(edited[added.label], added.outline)
    if edits.cup_outline:
        cup = edited[CUP.label]
        cup[:] = 0
        _fill_polygon(cup, edits.cup_outline)
        cup &= mask_by_label[DISC.label]
        if not cup.any():
            raise InvalidRequestError("The corrected cup lies outside the optic disc.")
    return {**mask_by_label, **{label: mask.view(np.bool_) for label, mask in edited.items()}}


def update_measurements(summary: ResultSummary, mask_by_label: Mapping[str, Mask], edits: MaskEdits) -> ResultSummary:
    """Measure again what `edits` changed. The scores, the triage and all withheld measurements stay as they are."""
    if not summary.gradable:
        return summary
    values, missing = dict(summary.measurements), dict(summary.missing_measurements)
    cup_to_disc = summary.cup_to_disc
    if edits.cup_outline and cup_to_disc is not None:
        cup_to_disc = round(compute_vertical_ratio(mask_by_label[CUP.label], mask_by_label[DISC.label]), 3)
        values[CUP_TO_DISC] = Measurement(value=cup_to_disc)
    if edits.has_lesion_edits:
        rows, columns = mask_by_label[DISC.label].shape
        identity_crop = CropTransform(0, 0, rows, columns, (rows, columns))
        fovea = Point(summary.fovea.x, summary.fovea.y) if summary.fovea else None
        disc = None
        if summary.disc and summary.disc_diameter:
            disc = Circle(Point(summary.disc.x, summary.disc.y), summary.disc_diameter)
        for lesion in LESIONS:
            values |= measure_lesion_totals(lesion, mask_by_label[lesion.label], identity_crop, fovea, disc)
        if fovea and disc:
            distance = compute_nearest_distance(mask_by_label[HARD_EXUDATE.label], identity_crop, fovea)
            if distance is None:
                values.pop(EXUDATE_DISTANCE, None)
                missing[EXUDATE_DISTANCE] = NO_EXUDATE_MESSAGE
            else:
                values[EXUDATE_DISTANCE] = Measurement(value=round(distance / disc.diameter, 3))
                missing.pop(EXUDATE_DISTANCE, None)
    update = {"measurements": values, "missing_measurements": missing, "cup_to_disc": cup_to_disc}
    return summary.model_copy(update=update)


def _validate_lesion_edits(mask_by_label: Mapping[str, Mask], edits: MaskEdits) -> None:
    rows, columns = mask_by_label[DISC.label].shape
    outlines = [(added.label, added.outline) for added in edits.added_lesions]
    for label, vertices in (*outlines, *((lesion.label, (lesion.pixel,)) for lesion in edits.rejected_lesions)):
        if label not in LESION_LABELS:
            raise InvalidRequestError(f"A corrected lesion must be one of: {', '.join(LESION_LABELS)}.")
        if any(x >= columns or y >= rows for x, y in vertices):
            raise InvalidRequestError(f"A corrected {label} lies outside the photograph.")
    for rejected in edits.rejected_lesions:
        if not mask_by_label[rejected.label][rejected.pixel[::-1]]:
            raise InvalidRequestError(f"No {rejected.label} is outlined where one was rejected.")


def _fill_polygon(mask: np.ndarray, polygon: Polygon) -> None:
    cv2.fillPoly(mask, [np.array(polygon, np.int32)], (1,))
