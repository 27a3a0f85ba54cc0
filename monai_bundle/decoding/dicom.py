"""Extracts encoded frames from a DICOM dataset. No native codec runs here, so it is safe in the daemon's process."""

from itertools import islice

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_fragments, generate_frames
from pydicom.pixels import apply_color_lut

from monai_bundle.array_types import Uint8Map
from monai_bundle.decoding import jpeg
from monai_bundle.decoding.encoded_frame import EncodedFrame, Encoding, detect_encoding
from monai_bundle.decoding.limits import translate_codec_errors, validate_image_size
from monai_bundle.errors import ImageDecodingError

JPEG_XL_SYNTAXES = tuple(uid.UID(f"1.2.840.10008.1.2.4.{suffix}") for suffix in (110, 111, 112))
STREAM_SYNTAXES = frozenset(
    {*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes, *JPEG_XL_SYNTAXES}
)
"""The transfer syntaxes whose frames begin with a signature."""
ITEM_TAG = b"\xfe\xff\x00\xe0"


def get_frame_count(dataset: Dataset) -> int:
    """Return Number of Frames. An absent, empty or zero value is 1."""
    return max(_get_integer(dataset, "NumberOfFrames", 1), 1)


@translate_codec_errors()
def get_encoded_frame(dataset: Dataset, frame_index: int = 0) -> EncodedFrame:
    """Return one frame, without its JPEG metadata segments.

    Raises:
        ImageDecodingError: The pixel data is absent, corrupt, unsupported or too large.
    """
    rows, columns = _get_integer(dataset, "Rows", 0), _get_integer(dataset, "Columns", 0)
    if rows <= 0 or columns <= 0:
        raise ImageDecodingError("The header has no value for Rows or Columns.")
    validate_image_size(rows, columns)
    content = get_frame_content(dataset, frame_index)
    encoding = _get_encoding(dataset, content)
    if encoding in (Encoding.JPEG, Encoding.JPEG_LS):
        content = jpeg.strip_metadata(content)
    photometric_interpretation = str(dataset.get("PhotometricInterpretation") or "").strip().upper()
    bits_allocated = _get_integer(dataset, "BitsAllocated", 8)
    if encoding == Encoding.NATIVE_BIG_ENDIAN and bits_allocated == 8 and dataset["PixelData"].VR == "OW":
        content = np.frombuffer(content + bytes(len(content) % 2), np.uint16).byteswap().tobytes()
    return EncodedFrame(
        content=content,
        encoding=encoding,
        rows=rows,
        columns=columns,
        samples_per_pixel=_get_integer(dataset, "SamplesPerPixel", 3),
        photometric_interpretation=photometric_interpretation,
        is_planar=dataset.get("PlanarConfiguration") == 1,
        bits_allocated=bits_allocated,
        bits_stored=_get_integer(dataset, "BitsStored", bits_allocated),
        palette=_read_palette(dataset) if photometric_interpretation == "PALETTE COLOR" else None,
    )


@translate_codec_errors()
def get_frame_content(dataset: Dataset, frame_index: int) -> bytes:
    """Return the bytes of one frame as they are stored. The fragments of an encapsulated frame are joined."""
    pixel_data = dataset.get("PixelData")
    if not (pixel_data and isinstance(pixel_data, bytes)):
        raise ImageDecodingError("The object has no image.")
    frame_count = get_frame_count(dataset)
    if not is_encapsulated(dataset):
        if _get_transfer_syntax(dataset) in STREAM_SYNTAXES and detect_encoding(pixel_data):
            return pixel_data
        frame_byte_count = len(pixel_data) // frame_count
        return pixel_data[frame_index * frame_byte_count : (frame_index + 1) * frame_byte_count]
    # The first item is the Basic Offset Table. It is not used if the fragments are unambiguous: it is often wrong.
    fragments = list(generate_fragments(pixel_data))[1:]
    if len(fragments) == frame_count:
        return fragments[frame_index]
    start_indices = [index for index, fragment in enumerate(fragments) if _starts_frame(fragment, fragments[0])]
    if len(start_indices) == frame_count:
        return b"".join(fragments[slice(*[*start_indices, None][frame_index : frame_index + 2])])
    frames = list(islice(generate_frames(pixel_data, number_of_frames=frame_count), frame_count + 1))
    if len(frames) != frame_count or len(start_indices) > frame_count:
        raise ImageDecodingError(
            f"The header and the pixels disagree: Number of Frames is {frame_count}, "
            f"but Pixel Data has {len(start_indices) or len(frames)} frames."
        )
    return frames[frame_index]


def is_encapsulated(dataset: Dataset) -> bool:
    return bool(dataset.PixelData[: len(ITEM_TAG)] == ITEM_TAG)


def _starts_frame(fragment: bytes, first_fragment: bytes) -> bool:
    """Return whether `fragment` begins with the same signature as the first frame."""
    return len(fragment) >= 4 and fragment[:4] == first_fragment[:4]


def _get_transfer_syntax(dataset: Dataset) -> uid.UID:
    default_syntax = uid.ExplicitVRBigEndian if dataset.original_encoding[1] is False else uid.ImplicitVRLittleEndian
    return uid.UID(str(dataset.file_meta.get("TransferSyntaxUID") or default_syntax))


def _get_encoding(dataset: Dataset, content: bytes) -> Encoding:
    """Identify the encoding by the stream's signature, because converters state the wrong transfer syntax."""
    transfer_syntax = _get_transfer_syntax(dataset)
    if transfer_syntax in uid.UncompressedTransferSyntaxes and not is_encapsulated(dataset):
        is_big_endian = transfer_syntax == uid.ExplicitVRBigEndian
        return Encoding.NATIVE_BIG_ENDIAN if is_big_endian else Encoding.NATIVE_LITTLE_ENDIAN
    if encoding := detect_encoding(content):
        return encoding
    if transfer_syntax == uid.RLELossless:
        return Encoding.RLE
    if transfer_syntax in STREAM_SYNTAXES or transfer_syntax in uid.UncompressedTransferSyntaxes:
        raise ImageDecodingError("The image is truncated or corrupt: its stream has no valid signature.")
    name = transfer_syntax.name if transfer_syntax.is_valid else "in its header"
    raise ImageDecodingError(f"The transfer syntax {name} is unsupported. Export it as JPEG or uncompressed.")


def _get_integer(dataset: Dataset, keyword: str, default: int) -> int:
    value = dataset.get(keyword)
    return int(value) if isinstance(value, int | float) else default


def _read_palette(dataset: Dataset) -> Uint8Map:
    if "RedPaletteColorLookupTableData" not in dataset:
        raise ImageDecodingError("The image's encoding is unsupported: its palette is segmented or absent.")
    colors = apply_color_lut(np.arange(2**16, dtype=np.uint16), dataset)[:, :3]
    if colors.itemsize == 2 and _get_transfer_syntax(dataset) == uid.ExplicitVRBigEndian:
        colors = colors.byteswap()
    # Some 16-bit palettes hold 8-bit values.
    return np.asarray(colors >> 8 if colors.max() > 255 else colors, np.uint8)
