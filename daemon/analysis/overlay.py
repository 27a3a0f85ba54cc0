"""Draws `overlay.png`: the photograph with contours, beside a heatmap of the error probability."""

import cv2
import imagecodecs
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from monai_bundle.array_types import RgbImage, Uint8Map
from monai_bundle.inference.segmentation import Segmentation
from monai_bundle.structures import ARTERY, LESIONS, STRUCTURES, VEIN
from monai_bundle.transforms.geometry import CropTransform, SourcePixels, resize_image

PANEL_WIDTH = 704
LEGEND_HEIGHT = 56
HEATMAP_COLOURS = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_INFERNO).reshape(256, 3)[:, ::-1]
"""RGB colours for error probabilities from 0 to 0.5."""
HEATMAP_LOOKUP_TABLE = HEATMAP_COLOURS[np.minimum(np.arange(256), 127) // 8 * 16][:, None].copy()
RGB565_LOOKUP_TABLE = np.arange(256, dtype=np.uint8)[:, None, None] & np.array([0xF8, 0xFC, 0xF8], np.uint8)
"""The lower bits are noise, and would be much of the file size."""
PNG_LEVEL = 3


def draw_overlay(pixels: SourcePixels, segmentation: Segmentation, error_probability: Uint8Map, notice: str) -> bytes:
    """Return the overlay as a PNG file. `error_probability` is on the grid of `segmentation.crop`."""
    crop = CropTransform.from_circle(segmentation.field_of_view.circle, segmentation.shape, PANEL_WIDTH)
    photograph = np.asarray(cv2.LUT(crop.crop_and_resize(pixels), RGB565_LOOKUP_TABLE), np.uint8)
    rows, columns = crop.shape
    canvas = np.zeros((rows + LEGEND_HEIGHT, 2 * PANEL_WIDTH, 3), np.uint8)
    canvas[:rows, :columns] = _draw_structures(photograph, segmentation, crop)
    heatmap = _draw_heatmap(photograph, resize_image(error_probability, crop.shape))
    canvas[:rows, PANEL_WIDTH : PANEL_WIDTH + columns] = heatmap
    canvas[rows + 8 : rows + 24, PANEL_WIDTH + 150 : PANEL_WIDTH + 406] = HEATMAP_COLOURS
    image = Image.fromarray(canvas)
    _draw_legend(ImageDraw.Draw(image), rows + 8, notice)
    # The image has few distinct values, and a PNG filter would increase their number.
    return bytes(imagecodecs.png_encode(np.asarray(image), level=PNG_LEVEL, filter=imagecodecs.PNG.FILTER.NONE))


def _draw_structures(photograph: RgbImage, segmentation: Segmentation, crop: CropTransform) -> RgbImage:
    """Return a copy of `photograph`, which is on the grid of `crop`, with vessels filled and the rest outlined."""
    panel = photograph.copy()
    for structure in STRUCTURES:
        prediction = segmentation.predictions[structure]
        resampled_mask = prediction.crop.resample_to(prediction.mask.view(np.uint8) * np.uint8(255), crop)
        mask = (resampled_mask > 100).view(np.uint8)
        if structure in (ARTERY, VEIN):
            panel[mask > 0] = structure.colour
        else:
            # A lesion is dilated, so that its contour does not cover it.
            contour_mask = cv2.dilate(mask, np.ones((5, 5), np.uint8)) if structure in LESIONS else mask
            contours, _ = cv2.findContours(contour_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            cv2.drawContours(panel, contours, -1, structure.colour, 1, cv2.LINE_AA)
    return panel


def _draw_heatmap(photograph: RgbImage, error_probability: Uint8Map) -> np.ndarray:
    background = cv2.cvtColor(cv2.blur(photograph[..., 1], (3, 3)) // 16 * 6, cv2.COLOR_GRAY2RGB)
    return np.asarray(np.maximum(background, cv2.applyColorMap(error_probability, HEATMAP_LOOKUP_TABLE)))


def _draw_legend(draw: ImageDraw.ImageDraw, top: int, notice: str) -> None:
    font = ImageFont.load_default(13)
    left = 8.0
    for structure in STRUCTURES:
        draw.text((left, top), structure.label, structure.colour, font)
        left += draw.textlength(structure.label, font) + 14
    draw.text((8, top + 24), notice, "white", font)
    draw.text((PANEL_WIDTH + 8, top), "Error probability:    0", "white", font)
    draw.text((PANEL_WIDTH + 414, top), "0.5 or more", "white", font)
