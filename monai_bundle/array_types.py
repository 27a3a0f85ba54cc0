"""The array types that cross module boundaries."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type RgbImage = NDArray[np.uint8]
"""Shape (rows, columns, 3). A spectral cube has more than 3 bands."""

type Mask = NDArray[np.bool_]
"""Shape (rows, columns)."""

type Uint8Map = NDArray[np.uint8]
"""Shape (rows, columns). 255 is probability 1."""

type Float32Array = NDArray[np.float32]


def apply_per_channel_group(function: Callable[[NDArray[Any]], NDArray[Any]], image: NDArray[Any]) -> NDArray[Any]:
    """Apply `function` to three channels of `image` at a time, because many OpenCV functions accept at most four."""
    if image.ndim == 2 or image.shape[2] == 3:
        return function(image)
    groups = (np.ascontiguousarray(image[..., start : start + 3]) for start in range(0, image.shape[2], 3))
    return np.dstack([function(group) for group in groups])
