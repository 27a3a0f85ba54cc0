"""Reduces samples of 9 to 16 bits to uint8."""

import numpy as np

from monai_bundle.array_types import RgbImage

CAMERA_BIT_DEPTHS = (8, 10, 12, 14, 16)
CONTAINER_BIT_DEPTH = 16
PEAK_QUANTILE = 0.999
"""Excludes defective sensor pixels from the estimate of the peak value."""
MAX_SAMPLED_ROWS = 256


def convert_to_uint8(samples: np.ndarray, *stated_bit_depths: int) -> RgbImage:
    """Return the top 8 significant bits of unsigned `samples`. Larger values are clipped.

    The bit depth is the smallest of `stated_bit_depths` that holds the samples. A stated 16 is often only the
    container's size, so the depth is then the smallest of CAMERA_BIT_DEPTHS that holds them.
    """
    if samples.dtype == np.uint8 and max(stated_bit_depths, default=8) >= 8:
        return np.ascontiguousarray(samples)
    peak_bit_count = _estimate_peak_value(samples).bit_length()
    candidates = (*sorted(depth for depth in stated_bit_depths if 0 < depth < CONTAINER_BIT_DEPTH), *CAMERA_BIT_DEPTHS)
    bit_depth = next(depth for depth in candidates if depth >= peak_bit_count)
    scaled = samples >> (bit_depth - 8) if bit_depth >= 8 else samples.astype(np.uint32) << (8 - bit_depth)
    return np.ascontiguousarray(np.minimum(scaled, 255), np.uint8)


def _estimate_peak_value(samples: np.ndarray) -> int:
    """Return PEAK_QUANTILE of the samples other than 65535, the value of burnt-in text at any bit depth."""
    step = max(len(samples) // MAX_SAMPLED_ROWS, 1)
    values = samples[::step, ::step]
    values = values[values < 2**CONTAINER_BIT_DEPTH - 1]
    return int(np.quantile(values, PEAK_QUANTILE, method="higher")) if values.size else 0
