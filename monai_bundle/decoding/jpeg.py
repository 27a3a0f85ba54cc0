"""Reads the marker segments of a JPEG stream, and decodes it without accepting a damaged one.

libjpeg only warns about damaged entropy-coded data, and substitutes grey. simplejpeg reports those warnings, but
decodes only 8 bits. imagecodecs decodes every precision, but discards the warnings.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np
import simplejpeg

from monai_bundle.array_types import RgbImage
from monai_bundle.errors import ImageDecodingError

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN_MARKER = 0xDA
BASELINE_MARKER = 0xC0
JPEG_LS_MARKER = 0xF7
START_OF_FRAME_MARKERS = {*range(0xC0, 0xD0), JPEG_LS_MARKER} - {0xC4, 0xC8, 0xCC}
JFIF_MARKER = 0xE0
ADOBE_MARKER = 0xEE
METADATA_MARKERS = {*range(0xE1, 0xF0), 0xFE} - {0xE8, ADOBE_MARKER}
"""COM and APP1 to APP15, except APP8 and APP14, which specify the colour space."""
MAX_SEGMENT_COUNT = 10_000
MARKER_PATTERN = re.compile(rb"\xff[^\x00\xff]")

HEADER_PADDING_PATTERN = re.compile(r"extraneous bytes before marker 0x(?!d[0-79])")
"""Bytes between header segments, which cameras write with intact pixels."""
TRAILING_BYTES_PATTERN = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
MAX_TRAILING_BYTES = 256
"""Some camera software writes a short record before EOI. More undecoded bytes there mean that the decoder lost
synchronisation, unless they are constant padding."""
PROBE_SUFFIX = b"".join(b"\x5a\xa5\x3c\x96" * 16 + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8))
"""Arbitrary entropy-coded data, with each restart marker."""


class Segment(NamedTuple):
    marker: int
    start: int
    end: int


class FrameHeader(NamedTuple):
    marker: int
    component_count: int


def iterate_segments(stream: bytes) -> Iterator[Segment]:
    """Yield the marker segments before the first scan. Like libjpeg, skip any bytes between segments."""
    offset = len(START_OF_IMAGE)
    for _ in range(MAX_SEGMENT_COUNT):
        match = MARKER_PATTERN.search(stream, offset)
        if not match or match[0][1] == START_OF_SCAN_MARKER:
            return
        marker = match[0][1]
        has_length = marker != 0x01 and not 0xD0 <= marker <= 0xD9
        offset = match.end() + (int.from_bytes(stream[match.end() : match.end() + 2]) if has_length else 0)
        yield Segment(marker, match.start(), offset)
    raise ImageDecodingError(f"The image is truncated or corrupt: it has over {MAX_SEGMENT_COUNT} JPEG segments.")


def find_frame_header(stream: bytes) -> FrameHeader | None:
    """Return the SOF segment of a JPEG or JPEG-LS stream, or None for any other stream."""
    for marker, start, _ in iterate_segments(stream) if stream.startswith(START_OF_IMAGE) else ():
        if marker in START_OF_FRAME_MARKERS:
            return FrameHeader(marker, int.from_bytes(stream[start + 9 : start + 10]))
    return None


def has_color_space_marker(stream: bytes) -> bool:
    return any(segment.marker in (JFIF_MARKER, ADOBE_MARKER) for segment in iterate_segments(stream))


def strip_metadata(stream: bytes) -> bytes:
    """Remove METADATA_MARKERS segments. Cameras write the patient's name in EXIF blocks and comments."""
    chunks = []
    offset = 0
    for marker, start, end in iterate_segments(stream):
        if marker in METADATA_MARKERS:
            chunks.append(stream[offset:start])
            offset = end
    return b"".join([*chunks, stream[offset:]])


def decode_rgb(stream: bytes) -> RgbImage:
    """Decode an 8-bit stream of three components to RGB, according to its markers."""
    try:
        return np.asarray(simplejpeg.decode_jpeg(stream, "RGB", fastdct=False, fastupsample=False, strict=True))
    except ValueError as error:
        if _is_damage_warning(str(error), stream):
            raise
    return decode_complete_stream(stream)


def decode_components(stream: bytes) -> np.ndarray:
    """Decode a stream of any precision without colour conversion, to uint8 or uint16."""
    info = imagecodecs.jpeg_info(stream)
    color_space = info["colorspace"]
    if info["bitspersample"] == 8 and info["num_components"] == 3 and not info["lossless"]:
        decode_rgb(stream)  # Raises for damage that the truncation probe cannot detect.
        return np.asarray(imagecodecs.jpeg8_decode(stream, colorspace=color_space, outcolorspace=color_space))
    return decode_complete_stream(stream, color_space)


def _is_damage_warning(message: str, stream: bytes) -> bool:
    if match := TRAILING_BYTES_PATTERN.search(message):
        byte_count = int(match[1])
        return byte_count > MAX_TRAILING_BYTES and len(set(_remove_end_marker(stream)[-byte_count:])) > 1
    return message.startswith("Corrupt JPEG data") and not HEADER_PADDING_PATTERN.search(message)


def decode_complete_stream(stream: bytes, color_space: str | None = None) -> np.ndarray:
    """Decode `stream`, and raise if it is truncated: only then does data appended to its last scan change a pixel."""
    body = _remove_end_marker(stream)
    pixels, probe_pixels = (
        imagecodecs.jpeg8_decode(body + suffix + END_OF_IMAGE, colorspace=color_space, outcolorspace=color_space)
        for suffix in (b"", PROBE_SUFFIX)
    )
    if not np.array_equal(pixels, probe_pixels):
        raise ImageDecodingError("The image is truncated or corrupt: its JPEG stream ends before the last row.")
    return np.asarray(pixels)


def _remove_end_marker(stream: bytes) -> bytes:
    scan_offset = max((segment.end for segment in iterate_segments(stream)), default=0)
    end_offset = stream.find(END_OF_IMAGE, scan_offset)
    return (stream[:end_offset] if end_offset >= 0 else stream).rstrip(b"\xff")
