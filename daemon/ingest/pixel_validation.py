"""Rejects decoded pixels that are not one standard-field colour photograph.

NotAFundusError skips the image. UnreadableError queues it for review: it shows a fundus that the model would misjudge.
"""

import numpy as np

from daemon.errors import NotAFundusError, UnreadableError
from monai_bundle.array_types import RgbImage
from monai_bundle.transforms.field_of_view import count_round_fields
from storage.domain.states import SkipReason

MIN_SIDE_PIXELS = 200
MIN_EXPOSED_FRACTION = 0.02
"""The fraction of pixels that must be neither black nor saturated for the colour to be assessed."""
MAX_GREY_CHANNEL_SPREAD = 3
MAX_PALETTE_COLOR_COUNT = 256
MIN_POSTERIZATION_SAMPLE_COUNT = 3000
MIN_POSTERIZED_GREEN_RANGE = 64
"""A dark or obscured photograph also has few colours, but within a narrower range."""

# Ratios of the channels' means.
MIN_RED_RATIO = 0.5
MAX_BLUE_TO_RED_RATIO = 1.4
MAX_EMPTY_CHANNEL_RATIO = 0.1
MIN_TWO_COLOUR_GREEN_TO_RED_RATIO = 0.8


def validate_pixels(pixels: RgbImage) -> None:
    """Reject a thumbnail, or an image that has several fields, or is not in the full colours of a fundus.

    A blank frame is accepted: it may be a failed photograph, which must be queued for review.
    """
    if min(pixels.shape[:2]) < MIN_SIDE_PIXELS:
        raise NotAFundusError(
            f"The image is less than {MIN_SIDE_PIXELS} pixels across: a thumbnail or an icon.", SkipReason.NOT_FUNDUS
        )
    stride = max(min(pixels.shape[:2]) // 100, 1)
    samples = pixels[::stride, ::stride].reshape(-1, 3).astype(np.int16)
    exposed_samples = samples[(samples.max(axis=1) > 30) & (samples.min(axis=1) < 245)]
    if len(exposed_samples) < MIN_EXPOSED_FRACTION * len(samples):
        return
    _validate_colors(exposed_samples)
    if (field_count := count_round_fields(pixels)) > 1:
        raise UnreadableError(
            f"The image shows {field_count} fields, and the model analyses one. Export each field as its own image."
        )
    if field_count and _is_posterized(exposed_samples):
        raise UnreadableError(
            f"The image is reduced to a palette of at most {MAX_PALETTE_COLOR_COUNT} colours, whose bands the model "
            "mistakes for lesions. Export it in full colour."
        )


def _is_posterized(exposed_samples: np.ndarray) -> bool:
    """Return whether a wide range of brightness has only the colours of an 8-bit palette."""
    if len(exposed_samples) < MIN_POSTERIZATION_SAMPLE_COUNT:
        return False
    color_count = len(np.unique(exposed_samples @ np.array([1 << 16, 1 << 8, 1])))
    return color_count <= MAX_PALETTE_COLOR_COUNT and int(np.ptp(exposed_samples[:, 1])) > MIN_POSTERIZED_GREEN_RANGE


def _validate_colors(exposed_samples: np.ndarray) -> None:
    """Check int16 RGB samples of shape (count, 3)."""
    if np.percentile(np.ptp(exposed_samples, axis=1), 90) <= MAX_GREY_CHANNEL_SPREAD:
        raise NotAFundusError("The image is grey, not a colour photograph.")
    red, green, blue = exposed_samples.mean(axis=0)
    if blue > MAX_BLUE_TO_RED_RATIO * red and blue > green > MAX_EMPTY_CHANNEL_RATIO * blue:
        raise UnreadableError("The image is blue where a fundus is red: its red and blue channels may be swapped.")
    if blue < MAX_EMPTY_CHANNEL_RATIO * min(red, green) and green > MIN_TWO_COLOUR_GREEN_TO_RED_RATIO * red > green / 4:
        raise UnreadableError(
            "The image has only red and green, like a wide-field scanning laser image, which the model cannot grade."
        )
    if red < MIN_RED_RATIO * max(green, blue):
        raise NotAFundusError("The image is green or blue: red-free or an angiogram, not a colour photograph.")
