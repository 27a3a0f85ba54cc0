"""Decodes a DICOM frame. A compressed stream's own bit depth, layout and colour space override the header's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from monai_bundle.array_types import RgbImage, Uint8Map
from monai_bundle.decoding import jpeg
from monai_bundle.decoding.bit_depth import convert_to_uint8
from monai_bundle.decoding.color_space import convert_ycbcr_to_rgb, has_ycbcr_components, is_red_dominant
from monai_bundle.decoding.encoded_frame import EncodedFrame, Encoding
from monai_bundle.decoding.limits import MAX_SAMPLES_PER_PIXEL, translate_codec_errors, validate_image_size
from monai_bundle.decoding.native import decode_native_components
from monai_bundle.errors import ImageDecodingError

YCBCR_INTERPRETATIONS = ("YBR_FULL", "YBR_PARTIAL")
"""Prefixes of Photometric Interpretation. A JPEG 2000 decoder reverses YBR_ICT and YBR_RCT itself."""
UNSUPPORTED_INTERPRETATIONS = frozenset({"HSV", "ARGB", "CMYK"})
THUMBNAIL_SCALE_DENOMINATOR = 8


class _Codec(NamedTuple):
    read_info: Callable[[bytes], dict[str, Any]]
    decode: Callable[[bytes], np.ndarray]


_CODECS = {
    Encoding.JPEG: _Codec(imagecodecs.jpeg_info, jpeg.decode_components),
    Encoding.JPEG_LS: _Codec(imagecodecs.jpegls_info, imagecodecs.jpegls_decode),
    # OpenJPEG decodes HTJ2K too, and rejects a truncated stream, which OpenJPH accepts.
    Encoding.JPEG_2000: _Codec(imagecodecs.jpeg2k_info, imagecodecs.jpeg2k_decode),
    Encoding.JPEG_XL: _Codec(
        lambda stream: imagecodecs.jpegxl_info(stream, keeporientation=True),
        lambda stream: imagecodecs.jpegxl_decode(stream, keeporientation=True),
    ),
}


@translate_codec_errors()
def decode_frame(frame: EncodedFrame) -> RgbImage | Uint8Map:
    """Return uint8 pixels: RGB of shape (rows, columns, 3), or shape (rows, columns) for a monochrome frame.

    Raises:
        ImageDecodingError: The frame is corrupt, unsupported or too large, or contradicts its header.
    """
    validate_image_size(frame.rows, frame.columns)
    if frame.photometric_interpretation in UNSUPPORTED_INTERPRETATIONS:
        raise ImageDecodingError(f"The Photometric Interpretation {frame.photometric_interpretation} is unsupported.")
    if frame.encoding not in _CODECS:
        return _convert_components(decode_native_components(frame), frame, {})
    codec = _CODECS[frame.encoding]
    info = codec.read_info(frame.content)
    _validate_stream_info(info, frame)
    if _is_8_bit_ycbcr_jpeg(frame, info):
        # Nearly every photograph takes this path, which decodes once and makes no copy.
        pixels = jpeg.decode_rgb(frame.content)
        if (_is_declared_ycbcr(frame, info) and is_red_dominant(pixels)) or has_standard_jpeg_colors(frame):
            return pixels
    components = codec.decode(frame.content)
    if components.dtype.kind == "i":
        offset = 2 ** (info["bitspersample"] - 1) if components.min() < 0 else 0
        components = (components.astype(np.int32) + offset).astype(f"u{components.itemsize}")
    return _convert_components(np.atleast_3d(components), frame, info)


@translate_codec_errors()
def has_standard_jpeg_colors(frame: EncodedFrame) -> bool:
    """Return whether the frame is an 8-bit YCbCr JPEG, which any JPEG viewer shows with the right colours."""
    if frame.encoding != Encoding.JPEG or not _is_8_bit_ycbcr_jpeg(frame, info := imagecodecs.jpeg_info(frame.content)):
        return False
    validate_image_size(*info["shape"][:2])
    thumbnail = imagecodecs.jpeg8_decode(
        frame.content, colorspace="YCbCr", outcolorspace="YCbCr", scale=THUMBNAIL_SCALE_DENOMINATOR
    )
    return has_ycbcr_components(thumbnail, is_declared_ycbcr=_is_declared_ycbcr(frame, info))


def _is_8_bit_ycbcr_jpeg(frame: EncodedFrame, info: dict[str, Any]) -> bool:
    is_8_bit_jpeg = frame.encoding == Encoding.JPEG and info["bitspersample"] == 8
    return is_8_bit_jpeg and info["colorspace"] == "YCbCr" and not info["lossless"]


def _validate_stream_info(info: dict[str, Any], frame: EncodedFrame) -> None:
    """Check the stream's dimensions before any memory is allocated for them."""
    rows, columns, *component_counts = info["shape"]
    if (rows, columns) != (frame.rows, frame.columns):
        raise ImageDecodingError(
            f"The image's size differs from Rows and Columns ({columns} x {rows}, not {frame.columns} x {frame.rows}), "
            "so masks would not align with it."
        )
    dtype = np.dtype(info["dtype"])
    component_count = int(np.prod(component_counts))
    if component_count > MAX_SAMPLES_PER_PIXEL or dtype.kind not in "ui" or dtype.itemsize > 2:
        raise ImageDecodingError(f"The image's encoding is unsupported: {component_count} components of type {dtype}.")
    if info.get("colorspace") in ("CMYK", "YCCK"):
        raise ImageDecodingError(f"The image's encoding is unsupported: its colour space is {info['colorspace']}.")


def _is_declared_ycbcr(frame: EncodedFrame, info: dict[str, Any]) -> bool:
    """Return what the stream states about its decoded components, or else what the header states."""
    if frame.encoding == Encoding.JPEG and not info["lossless"]:
        is_subsampled = info["subsampling"] not in (None, (1, 1))
        if is_subsampled or info["colorspace"] == "RGB" or jpeg.has_color_space_marker(frame.content):
            return bool(info["colorspace"] == "YCbCr")
    has_jpeg_2000_transform = frame.encoding == Encoding.JPEG_2000 and (info["mct"] or info["subsampling"])
    if frame.encoding == Encoding.JPEG_XL or has_jpeg_2000_transform:
        return False  # The codec has converted them to RGB.
    return frame.photometric_interpretation.startswith(YCBCR_INTERPRETATIONS)


def _convert_components(components: np.ndarray, frame: EncodedFrame, info: dict[str, Any]) -> RgbImage | Uint8Map:
    """Convert components of shape (rows, columns, count) to uint8. `info` is empty for native and RLE frames."""
    bit_depths = (frame.bits_stored, info.get("bitspersample", frame.bits_allocated))
    if components.shape[2] >= 3:
        pixels = convert_to_uint8(components[..., :3], *bit_depths)
        is_ycbcr = has_ycbcr_components(pixels, is_declared_ycbcr=_is_declared_ycbcr(frame, info))
        return convert_ycbcr_to_rgb(pixels) if is_ycbcr else pixels
    if frame.palette is not None:
        return np.asarray(frame.palette[components[..., 0]], np.uint8)
    if not frame.photometric_interpretation.startswith("MONOCHROME"):
        raise ImageDecodingError(
            "The header and the pixels disagree: Photometric Interpretation is not monochrome, "
            "but the image has no three colour components."
        )
    pixels = convert_to_uint8(components[..., 0], *bit_depths)
    return ~pixels if frame.photometric_interpretation == "MONOCHROME1" else pixels
