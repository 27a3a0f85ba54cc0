"""Points, circles, and the transform between source pixels and a network's input grid."""

from __future__ import annotations  # Training also runs on Python 3.12.

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from monai_bundle.array_types import Mask, RgbImage, Uint8Map, apply_per_channel_group

NETWORK_STRIDE = 16
"""Both sides of a network input are multiples of this."""
MIN_LINEAR_REDUCTION = 1.2
"""Below this factor, bilinear interpolation of a halved image blurs more than averaging the source by area does."""
MAX_SUPERSAMPLED_SIDE = 512
"""A grid up to this size is interpolated at twice its size and then halved, which aliases less and costs little."""
BAND_ROW_COUNT = 32
"""A map is enlarged to the source in bands of this many grid rows, whose pixels fit in the CPU cache."""
MAX_SKIPPED_COLUMN_COUNT = 64
"""A wider run of empty grid columns divides a band, and is not resampled."""


@dataclass(frozen=True)
class Point:
    """A position in pixels, where (0, 0) is the centre of the top left pixel."""

    x: float
    y: float

    def distance_to(self, other: Point) -> float:
        return float(np.hypot(self.x - other.x, self.y - other.y))


@dataclass(frozen=True)
class Circle:
    centre: Point
    diameter: float


def compute_vertical_ratio(inner: Mask, outer: Mask) -> float:
    """Return the height of `inner` divided by the height of `outer`. Both are on the same grid."""
    return int(inner.any(1).sum()) / int(outer.any(1).sum())


def resize_image(
    image: NDArray[Any], shape: tuple[int, ...], upscale_interpolation: int = cv2.INTER_LINEAR
) -> NDArray[Any]:
    """Resize an image of any number of channels to `shape[:2]` (rows, columns). Downscaling averages by area."""
    if image.dtype == np.uint8 and image.shape[2:] == (3,) and min(np.divide(image.shape[:2], shape[:2])) >= 4:
        # Exact halving is many times faster than any other factor. Dropping an odd last row is a sub-pixel shift.
        rows, columns = (side // 2 for side in image.shape[:2])
        image = cv2.resize(image[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA)
    interpolation = cv2.INTER_AREA if shape[1] < image.shape[1] else upscale_interpolation
    return apply_per_channel_group(
        lambda channels: cv2.resize(channels, (shape[1], shape[0]), interpolation=interpolation), image
    )


class ImagePyramid:
    """A source image and its halvings, which are computed on first use and shared by all of its crops."""

    def __init__(self, source: RgbImage) -> None:
        self.source = source
        self.shape: tuple[int, ...] = source.shape
        self._levels: list[NDArray[Any]] = [source]

    def get_level(self, level_index: int) -> NDArray[Any]:
        """Return the mean of each block of 2 ** `level_index` pixels a side. Incomplete blocks are dropped."""
        while len(self._levels) <= level_index:
            rows, columns = (side // 2 for side in self._levels[-1].shape[:2])
            self._levels.append(resize_image(self._levels[-1][: 2 * rows, : 2 * columns], (rows, columns)))
        return self._levels[level_index]


type SourcePixels = NDArray[Any] | ImagePyramid
"""A whole source image. A pyramid gives the same crops as its array, and is faster for more than one."""


def create_pyramid(pixels: SourcePixels) -> ImagePyramid:
    return pixels if isinstance(pixels, ImagePyramid) else ImagePyramid(pixels)


@dataclass(frozen=True)
class CropTransform:
    """A rectangle of source pixels (the crop), and the network input grid to which it is resized (the grid)."""

    top: int
    left: int
    height: int
    width: int
    shape: tuple[int, int]
    """The rows and columns of the grid."""

    @classmethod
    def from_circle(cls, circle: Circle, source_shape: tuple[int, ...], grid_diameter: int) -> CropTransform:
        """Crop to the bounding box of `circle` within the source, scaled so that the circle spans `grid_diameter`."""

        def compute_extent(centre: float, source_length: int) -> tuple[int, int, int]:
            start = min(max(round(centre + 0.5 - circle.diameter / 2), 0), source_length - 1)
            length = max(min(round(centre + 0.5 + circle.diameter / 2), source_length) - start, 1)
            stride_count = max(round(length * grid_diameter / circle.diameter / NETWORK_STRIDE), 2)
            return start, length, stride_count * NETWORK_STRIDE

        top, height, rows = compute_extent(circle.centre.y, source_shape[0])
        left, width, columns = compute_extent(circle.centre.x, source_shape[1])
        return cls(top, left, height, width, (rows, columns))

    @property
    def source_slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    @property
    def pixel_area(self) -> float:
        """The area of one grid pixel, in source pixels."""
        return self.height * self.width / (self.shape[0] * self.shape[1])

    def crop_and_resize(self, source_image: SourcePixels) -> NDArray[Any]:
        """Resample a whole source image to the grid."""
        pyramid = create_pyramid(source_image)
        reduction = min(self.height / self.shape[0], self.width / self.shape[1])
        if reduction < 2 or pyramid.shape[2:] != (3,) or pyramid.source.dtype != np.uint8:
            return resize_image(pyramid.source[self.source_slices], self.shape, cv2.INTER_CUBIC)
        if reduction < 4 or max(self.shape) > MAX_SUPERSAMPLED_SIDE:
            return self._interpolate_level(pyramid, reduction)
        fine_crop = replace(self, shape=(2 * self.shape[0], 2 * self.shape[1]))
        return resize_image(fine_crop._interpolate_level(pyramid, reduction / 2), self.shape)

    def _interpolate_level(self, pyramid: ImagePyramid, reduction: float) -> NDArray[Any]:
        """Interpolate the smallest sufficient halving, which is ten times faster than averaging the source by area."""
        level_index = int(math.log2(reduction))
        level = pyramid.get_level(level_index)
        step = 2**level_index
        level_crop = CropTransform(0, 0, step * level.shape[0], step * level.shape[1], level.shape[:2])
        interpolation = cv2.INTER_LINEAR if reduction / step >= MIN_LINEAR_REDUCTION else cv2.INTER_CUBIC
        return level_crop._warp_to(level, self, interpolation, cv2.BORDER_REPLICATE)

    def map_to_source(
        self, function: Callable[..., NDArray[Any]], grid_maps: Sequence[Uint8Map], support: Mask, output: NDArray[Any]
    ) -> None:
        """Resample `grid_maps` to the source pixels, and write `function` of them into `output`.

        Args:
            function: Works on each pixel separately, and takes one argument for each of `grid_maps`.
            support: On the grid. Only the source pixels that are interpolated from it are certain to be written.
            output: Has the rows and columns of the source, and is 0.
        """
        if self.width <= self.shape[1]:
            output[self.source_slices] = function(*map(self.resize_to_crop, grid_maps))
            return
        for window in self._iterate_windows(support):
            source_maps = (
                self._warp_to(grid_map, window, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE) for grid_map in grid_maps
            )
            output[window.source_slices] = function(*source_maps)

    def _iterate_windows(self, support: Mask) -> Iterator[CropTransform]:
        """Yield unscaled crops that cover every source pixel within one grid pixel of `support`."""

        def compute_extent(first_index: int, last_index: int, grid_length: int, length: int) -> tuple[int, int]:
            start = max(math.floor((first_index - 0.5) * length / grid_length), 0)
            return start, min(math.ceil((last_index + 1.5) * length / grid_length), length) - start

        for first_row in range(0, self.shape[0], BAND_ROW_COUNT):
            columns = np.flatnonzero(support[first_row : first_row + BAND_ROW_COUNT].any(0))
            if not columns.size:
                continue
            top, height = compute_extent(first_row, first_row + BAND_ROW_COUNT - 1, self.shape[0], self.height)
            for run in np.split(columns, np.flatnonzero(np.diff(columns) > MAX_SKIPPED_COLUMN_COUNT) + 1):
                left, width = compute_extent(int(run[0]), int(run[-1]), self.shape[1], self.width)
                yield CropTransform(self.top + top, self.left + left, height, width, (height, width))

    def resize_to_crop(self, grid_image: NDArray[Any]) -> NDArray[Any]:
        """Resample an image on the grid to the source pixels of the crop."""
        return resize_image(grid_image, (self.height, self.width))

    def pad_to_source(self, crop_image: NDArray[Any], source_shape: tuple[int, int]) -> NDArray[Any]:
        """Pad a single-channel image of the crop with zeros to `source_shape`."""
        source_image = np.zeros(source_shape, crop_image.dtype)
        source_image[self.source_slices] = crop_image
        return source_image

    def resample_to(self, grid_image: NDArray[Any], target: CropTransform) -> NDArray[Any]:
        """Resample an image on this grid to the grid of `target`."""
        if target == self:
            return grid_image
        return self._warp_to(grid_image, target, cv2.INTER_LINEAR, cv2.BORDER_CONSTANT)

    def _warp_to(
        self, grid_image: NDArray[Any], target: CropTransform, interpolation: int, border_mode: int
    ) -> NDArray[Any]:
        origin, unit = (target.to_grid(self.to_source(Point(offset, offset))) for offset in (0, 1))
        matrix = np.array([[unit.x - origin.x, 0, origin.x], [0, unit.y - origin.y, origin.y]])
        return cv2.warpAffine(grid_image, matrix, target.shape[::-1], flags=interpolation, borderMode=border_mode)

    def to_source(self, grid_point: Point) -> Point:
        return Point(
            (grid_point.x + 0.5) * self.width / self.shape[1] - 0.5 + self.left,
            (grid_point.y + 0.5) * self.height / self.shape[0] - 0.5 + self.top,
        )

    def to_grid(self, source_point: Point) -> Point:
        return Point(
            (source_point.x - self.left + 0.5) * self.shape[1] / self.width - 0.5,
            (source_point.y - self.top + 0.5) * self.shape[0] / self.height - 0.5,
        )

    def fit_circle(self, grid_mask: Mask) -> Circle | None:
        """Return the circle, in source pixels, with the centroid and area of `grid_mask`. None if it is empty."""
        rows, columns = np.nonzero(grid_mask)
        if not rows.size:
            return None
        centre = self.to_source(Point(float(columns.mean()), float(rows.mean())))
        return Circle(centre, 2 * float(np.sqrt(rows.size * self.pixel_area / np.pi)))
