"""Recognises a wide-field image whose header does not state its angle, from the size of its optic disc."""

from daemon.errors import UnreadableError
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.postprocessing.disc_validation import MIN_DISC_TO_FIELD_RATIO
from monai_bundle.structures import ARTERY, DISC, VEIN

MIN_STANDARD_FOVEA_DISTANCE = 0.19
"""From the disc, as a fraction of the field's diameter. It is about 0.22 at 70 degrees."""
MIN_DISC_VESSEL_FRACTION = 0.05
"""Vessels cover more than this of a real disc. They do not cross a speck of glare or exudate."""


def validate_field_angle(segmentation: Segmentation) -> None:
    """Raise UnreadableError if a whole, real disc is as small, relative to the field, as in a wide-field image."""
    # `segmentation.disc` is None for a disc of that size.
    prediction = segmentation.predictions[DISC]
    disc = prediction.crop.fit_circle(prediction.mask)
    field_diameter = segmentation.field_of_view.circle.diameter
    if disc is None or disc.diameter >= MIN_DISC_TO_FIELD_RATIO * field_diameter:
        return
    fovea_distance = disc.centre.distance_to(segmentation.fovea) if segmentation.fovea else 0
    if (
        fovea_distance < MIN_STANDARD_FOVEA_DISTANCE * field_diameter
        and segmentation.field_of_view.contains_circle(disc, radius_fraction=3)
        and _compute_disc_vessel_fraction(segmentation) >= MIN_DISC_VESSEL_FRACTION
    ):
        raise UnreadableError(
            "It appears to be a wide-field image, which the model cannot grade: "
            f"the optic disc spans only {disc.diameter / field_diameter:.0%} of the field."
        )


def _compute_disc_vessel_fraction(segmentation: Segmentation) -> float:
    vessel_mask = segmentation.compute_mask(ARTERY) | segmentation.compute_mask(VEIN)
    disc_mask = segmentation.compute_mask(DISC)
    return int((vessel_mask & disc_mask).sum()) / max(int(disc_mask.sum()), 1)
