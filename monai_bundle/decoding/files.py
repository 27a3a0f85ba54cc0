"""Decodes an image file to the pixels that a viewer displays: with its orientation, and transparency as black."""

import io
import re
from itertools import islice

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from tifffile import PHOTOMETRIC, TiffFile

from monai_bundle.array_types import RgbImage, Uint8Map
from monai_bundle.decoding import jpeg
from monai_bundle.decoding.bit_depth import convert_to_uint8
from monai_bundle.decoding.limits import MAX_SAMPLES_PER_PIXEL, translate_codec_errors, validate_image_size
from monai_bundle.errors import ImageDecodingError

PILLOW_FORMATS = ("PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_EXIF_SIGNATURES = (b"eXIf", b"Raw profile type exif", b"tiff:Orientation")
MAX_COUNTED_PAGES = 1000
ORIENTATION_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
"""The row and column step of each EXIF orientation, applied after the transposition of orientations 5 to 8."""

Image.MAX_IMAGE_PIXELS = None  # `validate_image_size` applies the limit.


@translate_codec_errors()
def decode_file(content: bytes) -> RgbImage | Uint8Map:
    """Return uint8 pixels: RGB of shape (rows, columns, 3), or shape (rows, columns) for a monochrome file.

    Raises:
        ImageDecodingError: The file is corrupt, unsupported, too large or multispectral.
    """
    if content.startswith(b"ENVI") and (match := re.search(rb"(?im)^bands\s*=\s*(\d{1,9})", content)):
        raise _create_band_count_error(int(match[1]))
    if content.startswith(TIFF_SIGNATURES) and (pixels := _decode_high_depth_tiff(content)) is not None:
        return pixels
    if content.startswith(jpeg.START_OF_IMAGE) and (info := imagecodecs.jpeg_info(content))["bitspersample"] > 8:
        validate_image_size(*info["shape"][:2])
        return convert_to_uint8(jpeg.decode_complete_stream(content), info["bitspersample"])
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=PILLOW_FORMATS)
    except UnidentifiedImageError as error:
        raise ImageDecodingError(
            "The file is corrupt, or its format is unsupported. Export it as JPEG, PNG or TIFF."
        ) from error
    validate_image_size(image.height, image.width)
    if image.format in ("JPEG", "MPO") and image.mode == "RGB":
        return _apply_orientation(jpeg.decode_rgb(content), image.getexif().get(ExifTags.Base.Orientation))
    if image.format == "PNG":
        # Pillow would keep only the top 8 of 16 bits, and show missing rows as black. It decodes to find EXIF data.
        has_exif = any(signature in content for signature in PNG_EXIF_SIGNATURES)
        orientation = image.getexif().get(ExifTags.Base.Orientation) if has_exif else None
        return _apply_orientation(_convert_samples(imagecodecs.png_decode(content)), orientation)
    if image.format in ("WEBP", "GIF") and getattr(image, "is_animated", False):
        raise ImageDecodingError("The file is an animation, which is unsupported.")
    ImageOps.exif_transpose(image, in_place=True)
    if Image.getmodebase(image.mode) == "L" and image.mode != "P":
        return np.asarray(image.convert("L"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _decode_high_depth_tiff(content: bytes) -> RgbImage | None:
    """Decode an RGB TIFF with more than 8 bits, which Pillow misreads. Return None for any other single image."""
    with TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        # A smaller page is a preview.
        page_count = sum(other.shape == page.shape for other in islice(tiff.pages, MAX_COUNTED_PAGES))
        if page.samplesperpixel > MAX_SAMPLES_PER_PIXEL:
            raise _create_band_count_error(page_count * page.samplesperpixel)
        if page_count > 1:
            raise _create_band_count_error(page_count)
        validate_image_size(page.imagelength * page.imagedepth, page.imagewidth)
        validate_image_size(page.tilelength * page.tiledepth, page.tilewidth)
        segments = zip(page.dataoffsets, page.databytecounts, strict=False)
        if not all(0 < byte_count <= len(content) - offset for offset, byte_count in segments):
            raise ImageDecodingError("The image is truncated or corrupt: the TIFF file lacks a strip or tile.")
        if page.photometric != PHOTOMETRIC.RGB or page.dtype == np.uint8:
            return None
        if page.dtype != np.uint16:
            raise ImageDecodingError(f"The image's encoding is unsupported: its samples have type {page.dtype}.")
        if page.axes not in ("YXS", "SYX") or page.samplesperpixel < 3:
            raise ImageDecodingError("The image's encoding is unsupported: the TIFF page is not one RGB plane.")
        samples = np.moveaxis(page.asarray(maxworkers=1), page.axes.index("S"), 2)
        pixels = _convert_samples(samples, page.bitspersample)
        return _apply_orientation(pixels, page.tags.valueof(ExifTags.Base.Orientation))


def _convert_samples(samples: np.ndarray, stated_bit_depth: int = 16) -> RgbImage | Uint8Map:
    """Convert uint8 or uint16 samples, grey or RGB and with or without alpha, to uint8."""
    samples = np.atleast_3d(samples)
    if samples.shape[2] < 3:
        return convert_to_uint8(samples[..., 0], stated_bit_depth)
    pixels = convert_to_uint8(samples[..., :3], stated_bit_depth)
    if samples.shape[2] == 3:
        return pixels
    opacity = samples[..., 3:] / np.float32(max(samples[..., 3].max(), 255))
    return np.asarray(np.rint(pixels * opacity), np.uint8)


def _apply_orientation(pixels: np.ndarray, orientation: int | None) -> RgbImage | Uint8Map:
    row_step, column_step = ORIENTATION_STEPS.get(orientation or 1, (1, 1))
    transposed = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return np.ascontiguousarray(transposed[::row_step, ::column_step])


def _create_band_count_error(band_count: int) -> ImageDecodingError:
    return ImageDecodingError(f"The file has {band_count} pages or bands, but the bundle takes one image of 3 bands.")
