"""Draws a photograph with its findings outlined, for the study report and the overlay of a correction."""

import io
from collections.abc import Collection
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from daemon.errors import UnreadableError
from daemon.imaging.contours import trace_contours
from daemon.imaging.jpeg import render_photograph
from daemon.ingest.parsing import parse_dicom
from monai_bundle.array_types import RgbImage
from monai_bundle.structures import CUP, DISC, LESIONS, STRUCTURES, Structure
from storage.dicom.common import CORRECTED_NOTICE

MAX_IMAGE_SIDE_PIXELS = 900
"""About 260 dots per inch at the printed size."""
JPEG_QUALITY = 80
MAX_BACKGROUND_LEVEL = 16
LINE_WIDTH_PIXELS = 2
MIN_OVERLAY_WIDTH_PIXELS = 640
LEGEND_HEIGHT_PIXELS = 32
LESION_MARGIN_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9))


@dataclass(frozen=True)
class Illustration:
    jpeg: bytes
    width: int
    height: int
    outlined_structures: tuple[Structure, ...]


def draw_illustration(source_content: bytes, seg_content: bytes | None, labels: Collection[str]) -> Illustration:
    """Crop the photograph's black margins, and outline the segments of `seg_content` that are in `labels`.

    Raises:
        UnreadableError: The photograph cannot be decoded.
    """
    rendered = render_photograph(parse_dicom(source_content))
    try:
        preview = np.asarray(Image.open(io.BytesIO(rendered.preview_jpeg)).convert("RGB"))
    except OSError as error:  # A small JPEG is its own preview, and has not been decoded yet.
        raise UnreadableError("The image is truncated or corrupt.") from error
    left, top, width, height = _find_field_bounds(preview)
    scale = min(MAX_IMAGE_SIDE_PIXELS / max(width, height), 1)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    pixels = np.array(Image.fromarray(preview[top : top + height, left : left + width]).resize(size))
    preview_scale = np.array([preview.shape[1] / rendered.width, preview.shape[0] / rendered.height])
    reported_structures = [structure for structure in STRUCTURES if structure.label in labels]
    polygons_by_label = trace_contours(seg_content, reported_structures).polygons if seg_content else {}
    structures = tuple(structure for structure in reported_structures if polygons_by_label.get(structure.label))
    for structure in structures:
        polygons = [
            (((np.reshape(polygon, (-1, 2)) + 0.5) * preview_scale - (left, top)) * scale).astype(np.int32)
            for polygon in polygons_by_label[structure.label]
        ]
        _draw_outline(pixels, polygons, structure)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4")
    return Illustration(buffer.getvalue(), *size, structures)


def draw_corrected_overlay(source_content: bytes, seg_content: bytes) -> bytes:
    """Return a PNG file of the photograph with its disc, cup and lesions outlined, above a legend."""
    illustration = draw_illustration(source_content, seg_content, [item.label for item in (DISC, CUP, *LESIONS)])
    size = (max(illustration.width, MIN_OVERLAY_WIDTH_PIXELS), illustration.height + LEGEND_HEIGHT_PIXELS)
    canvas = Image.new("RGB", size)
    canvas.paste(Image.open(io.BytesIO(illustration.jpeg)))
    draw, font, left = ImageDraw.Draw(canvas), ImageFont.load_default(13), 8.0
    legend = [(structure.label, structure.colour) for structure in illustration.outlined_structures]
    for text, colour in [(f"{CORRECTED_NOTICE}.", (255, 255, 255)), *legend]:
        draw.text((left, illustration.height + 8), text, colour, font)
        left += draw.textlength(text, font) + 10
    buffer = io.BytesIO()
    canvas.save(buffer, "PNG", compress_level=2)
    return buffer.getvalue()


def _find_field_bounds(pixels: RgbImage) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the area that is not black, or of the image if all of it is."""
    left, top, width, height = cv2.boundingRect((pixels[..., 0] > MAX_BACKGROUND_LEVEL).view(np.uint8))
    return (left, top, width, height) if width else (0, 0, pixels.shape[1], pixels.shape[0])


def _draw_outline(pixels: RgbImage, polygons: list[np.ndarray], structure: Structure) -> None:
    mask = np.zeros(pixels.shape[:2], np.uint8)
    cv2.fillPoly(mask, polygons, (1,))
    # A lesion is dilated, so that its outline does not cover it.
    outlined_mask = cv2.dilate(mask, LESION_MARGIN_KERNEL) if structure in LESIONS else mask
    contours, _ = cv2.findContours(outlined_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(pixels, contours, -1, structure.colour, LINE_WIDTH_PIXELS, cv2.LINE_AA)
