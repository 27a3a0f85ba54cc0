"""Renders the uncertainty heat map, and locates its most uncertain regions."""

import io
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import dcmread
from pydicom.pixels import pixel_array

from daemon.imaging.contours import RegionOfInterest, select_separated_regions

MAX_HEATMAP_SIDE = 1600
PEAK_GRID_SIDE = 96
MAX_SCALE_PROBABILITY = 0.5
"""The error probability at which the colour scale saturates."""
MIN_REGION_PROBABILITY = 0.05
"""The lowest mean error probability of an uncertain region."""

_INTENSITY = np.minimum(np.arange(256) / 255 / MAX_SCALE_PROBABILITY, 1)
_RGB_PALETTE = cv2.applyColorMap((255 * _INTENSITY).astype(np.uint8), cv2.COLORMAP_VIRIDIS).reshape(256, 3)[:, ::-1]
RGBA_PALETTE = np.column_stack([_RGB_PALETTE, 230 * np.minimum(3 * _INTENSITY, 1)]).astype(np.uint8)
"""Shape (256, 4); index 255 is probability 1. Viridis remains legible with colour vision deficiency."""
LEGEND_COLOURS = [
    f"#{bytes(RGBA_PALETTE[round(level)]).hex()}" for level in np.linspace(0, 255 * MAX_SCALE_PROBABILITY, 16)
]


@dataclass(frozen=True)
class Heatmap:
    png: bytes
    """Covers the whole photograph, downscaled to at most MAX_HEATMAP_SIDE pixels."""
    uncertain_regions: list[RegionOfInterest]


def render_heatmap(seg_content: bytes) -> Heatmap:
    """Render the first frame of `uncertainty.dcm`, which is the error probability."""
    segmentation = dcmread(io.BytesIO(seg_content))
    scale = 255 / segmentation.MaximumFractionalValue
    error_map = np.asarray(cv2.convertScaleAbs(pixel_array(segmentation, index=0), alpha=scale), np.uint8)
    downscaled_map = _downscale_map(error_map, MAX_HEATMAP_SIDE)
    image = Image.fromarray(downscaled_map)
    image.putpalette(RGBA_PALETTE.tobytes(), "RGBA")
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=2)
    regions = _find_uncertain_regions(_downscale_map(downscaled_map, PEAK_GRID_SIDE), *error_map.shape)
    return Heatmap(buffer.getvalue(), regions)


def _downscale_map(error_map: NDArray[np.uint8], max_side: int) -> NDArray[np.uint8]:
    scale = min(max_side / max(error_map.shape), 1)
    size = [max(round(length * scale), 1) for length in error_map.shape[::-1]]
    return np.asarray(cv2.resize(error_map, size, interpolation=cv2.INTER_AREA), np.uint8)


def _find_uncertain_regions(grid: NDArray[np.uint8], source_rows: int, source_columns: int) -> list[RegionOfInterest]:
    """Return the highest local maxima of the smoothed `grid`, in source pixels."""
    probability = cv2.GaussianBlur(grid.astype(np.float32) / 255, (0, 0), 1)
    is_local_maximum = probability == cv2.dilate(probability, np.ones((5, 5), np.uint8))
    peaks = np.argwhere(is_local_maximum & (probability >= MIN_REGION_PROBABILITY))
    cell_height = source_rows / grid.shape[0]
    cell_width = source_columns / grid.shape[1]
    candidates = [
        RegionOfInterest("doubtful region", (x + 0.5) * cell_width - 0.5, (y + 0.5) * cell_height - 0.5, 4 * cell_width)
        for y, x in sorted(peaks.tolist(), key=lambda peak: -probability[peak[0], peak[1]])
    ]
    return select_separated_regions(candidates, min(source_rows, source_columns))
