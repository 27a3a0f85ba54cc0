"""One frame of a DICOM image, with the attributes that describe its pixels and no patient identifier."""

from dataclasses import dataclass
from enum import Enum, auto

from monai_bundle.array_types import Uint8Map
from monai_bundle.decoding import jpeg

JPEG_2000_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
JPEG_2000_SIGNATURES = (JPEG_2000_CODESTREAM_SIGNATURE, b"\0\0\0\x0cjP  ")
JPEG_2000_COMPONENT_COUNT_OFFSET = 40
JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")


class Encoding(Enum):
    NATIVE_LITTLE_ENDIAN = auto()
    NATIVE_BIG_ENDIAN = auto()
    RLE = auto()
    JPEG = auto()
    JPEG_LS = auto()
    JPEG_2000 = auto()
    """Includes HTJ2K."""
    JPEG_XL = auto()


@dataclass(frozen=True)
class EncodedFrame:
    """The fields after `encoding` are the header's. A compressed stream overrides all but `rows` and `columns`."""

    content: bytes
    encoding: Encoding
    rows: int
    columns: int
    samples_per_pixel: int
    photometric_interpretation: str
    is_planar: bool
    bits_allocated: int
    bits_stored: int
    palette: Uint8Map | None = None
    """For PALETTE COLOR, the RGB colour of each stored value, with shape (65536, 3)."""


def detect_encoding(stream: bytes) -> Encoding | None:
    """Identify a compressed stream by its signature. RLE has none."""
    if stream.startswith(jpeg.START_OF_IMAGE):
        frame_header = jpeg.find_frame_header(stream)
        return Encoding.JPEG_LS if frame_header and frame_header.marker == jpeg.JPEG_LS_MARKER else Encoding.JPEG
    if stream.startswith(JPEG_2000_SIGNATURES):
        return Encoding.JPEG_2000
    return Encoding.JPEG_XL if stream.startswith(JPEG_XL_SIGNATURES) else None


def find_component_count(stream: bytes) -> int | None:
    """Return the component count of a JPEG, JPEG-LS or JPEG 2000 stream, without calling a native codec."""
    if frame_header := jpeg.find_frame_header(stream):
        return frame_header.component_count
    if stream.startswith(JPEG_2000_SIGNATURES):
        offset = stream.find(JPEG_2000_CODESTREAM_SIGNATURE) + JPEG_2000_COMPONENT_COUNT_OFFSET
        return int.from_bytes(stream[offset : offset + 2])
    return None
