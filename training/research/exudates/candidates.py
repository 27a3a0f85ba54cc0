"""Extracts candidate regions and their features: the paper's steps before classification."""

from dataclasses import dataclass

import cv2
import numpy as np

from monai_bundle.array_types import Float32Array, Mask, RgbImage
from monai_bundle.transforms.geometry import CropTransform, Point
from training.data.labelled_image import encode_mask
from training.research.exudates.clustering import select_bright_and_yellow
from training.research.exudates.colour_spaces import apply_decorrelation_stretch
from training.research.exudates.features import extract_context_features, extract_published_features
from training.research.exudates.optic_disc import (
    locate_disc_by_brightness,
    locate_disc_by_vessel_density,
    segment_vessels,
)
from training.research.exudates.preprocessing import PreprocessedImage, preprocess_image
from training.research.exudates.regions import Regions

DISC_RADIUS_PIXELS = 90
PUBLISHED_DISC_RADIUS_PIXELS = 30
MIN_AREA_PIXELS = 3
MIN_PEAK_DETAIL = 1.5
"""In the units of `PreprocessedImage.detail`."""
BOUNDARY_CONTRAST_FRACTION = 0.45
"""A region ends where its contrast falls to this fraction of the local maximum."""


@dataclass(frozen=True)
class Candidates:
    crop: CropTransform
    regions: Regions
    """On the grid of `crop`."""
    features: Float32Array
    """Shape (regions, features)."""

    def create_source_mask(self, is_selected: np.ndarray, source_shape: tuple[int, ...]) -> Mask:
        """Return the mask of the selected regions on the source grid."""
        crop_mask = self.crop.resize_to_crop(encode_mask(self.regions.select_mask(is_selected)))
        return self.crop.pad_to_source(crop_mask > 100, (source_shape[0], source_shape[1]))

    def compute_overlap(self, source_mask: Mask) -> np.ndarray:
        """Return the fraction of each region that a mask on the source grid covers."""
        cropped_mask = self.crop.crop_and_resize(encode_mask(source_mask))
        return self.regions.compute_mean(cropped_mask[self.regions.pixel_indices] / 255)


def find_candidates(source: RgbImage, *, as_published: bool = False) -> Candidates:
    """Extract candidates. `as_published` disables the changes that make the method generalise across cameras."""
    image = preprocess_image(source)
    regions, features = _extract_as_published(image) if as_published else _extract_camera_invariant(image)
    return Candidates(image.crop, regions, np.stack(features, 1, dtype=np.float32))


def _extract_as_published(image: PreprocessedImage) -> tuple[Regions, list[np.ndarray]]:
    grey = np.asarray(cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY), np.uint8)
    yellow_mask, bright_mask = _select_by_colour(image.pixels, image.fov_mask)
    regions = Regions(_apply_otsu_threshold(grey, yellow_mask) | _apply_otsu_threshold(grey, bright_mask))
    disc_centre = locate_disc_by_vessel_density(segment_vessels(image))
    disc_mask = _create_circle_mask(disc_centre, PUBLISHED_DISC_RADIUS_PIXELS, grey.shape)
    regions = Regions(regions.select_mask(regions.average_plane(disc_mask) == 0))
    return regions, extract_published_features(regions, image.pixels)


def _extract_camera_invariant(image: PreprocessedImage) -> tuple[Regions, list[np.ndarray]]:
    normalized_pixels = image.normalize_colour()
    vessel_mask = segment_vessels(image)
    disc_centre = locate_disc_by_brightness(vessel_mask, image)
    green = np.ascontiguousarray(image.detail[..., 1])
    yellow_mask, bright_mask = _select_by_colour(normalized_pixels, image.fov_mask)
    local_maximum = cv2.dilate(green, np.ones((9, 9), np.uint8))
    regions = Regions((yellow_mask | bright_mask) & (green > np.maximum(BOUNDARY_CONTRAST_FRACTION * local_maximum, 0)))
    is_selected = (
        (regions.areas >= MIN_AREA_PIXELS)
        & (regions.average_plane(_create_circle_mask(disc_centre, DISC_RADIUS_PIXELS, green.shape)) < 0.5)
        & (regions.compute_max(green[regions.pixel_indices]) > MIN_PEAK_DETAIL)
    )
    regions = Regions(regions.select_mask(is_selected))
    context_features = extract_context_features(regions, image, vessel_mask, disc_centre)
    return regions, extract_published_features(regions, normalized_pixels) + context_features


def _select_by_colour(pixels: RgbImage, fov_mask: Mask) -> tuple[Mask, Mask]:
    """Return the paper's I3 (yellow regions that overlap a bright one) and I4 (the remaining bright regions)."""
    colours = pixels[fov_mask]
    bright_mask, yellow_mask = np.zeros((2, *fov_mask.shape), np.bool_)
    bright_mask[fov_mask], yellow_mask[fov_mask] = select_bright_and_yellow(colours)
    bright_regions = Regions(bright_mask)
    yellow_regions = Regions(yellow_mask)
    bright_yellow_mask = yellow_regions.select_mask(yellow_regions.average_plane(bright_mask) > 0)
    other_bright_mask = bright_regions.select_mask(bright_regions.average_plane(bright_yellow_mask) == 0)
    reference_colours = colours[::16]
    return (
        _remove_vessel_regions(bright_yellow_mask, pixels, reference_colours),
        _remove_vessel_regions(other_bright_mask, pixels, reference_colours),
    )


def _remove_vessel_regions(mask: Mask, pixels: RgbImage, reference_colours: RgbImage) -> Mask:
    """Remove the regions that decorrelation makes redder, which are those bounded and crossed by vessels."""
    regions = Regions(mask)
    colours = pixels[regions.pixel_indices]
    red_change = apply_decorrelation_stretch(colours, reference_colours)[:, 0] - colours[:, 0]
    return regions.select_mask(regions.compute_mean(red_change) <= 0)


def _apply_otsu_threshold(grey: np.ndarray, mask: Mask) -> Mask:
    """Threshold the image in which all pixels outside `mask` are zero."""
    return np.asarray(cv2.threshold(grey * mask, 0, 1, cv2.THRESH_OTSU)[1] > 0)


def _create_circle_mask(centre: Point, radius: int, shape: tuple[int, ...]) -> Mask:
    return cv2.circle(np.zeros(shape, np.uint8), (round(centre.x), round(centre.y)), radius, (1,), -1) > 0
