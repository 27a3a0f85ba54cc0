"""Decodes uncompressed and RLE frames, whose layout only the header describes."""

import imagecodecs
import numpy as np

from monai_bundle.decoding.encoded_frame import EncodedFrame, Encoding
from monai_bundle.errors import ImageDecodingError

MAX_PADDING_BYTES = 4096
LAYOUT_SAMPLE_COUNT = 20_000
MAX_ROW_DIFFERENCE_RATIO = 1.5
"""How much more adjacent rows may differ in the stated Planar Configuration than in the other one."""


def decode_native_components(frame: EncodedFrame) -> np.ndarray:
    """Return uint8 or uint16 components of shape (rows, columns, samples_per_pixel), without colour conversion."""
    if frame.bits_allocated not in (8, 16) or frame.samples_per_pixel not in (1, 3, 4):
        raise ImageDecodingError(
            f"The image's encoding is unsupported: Bits Allocated is {frame.bits_allocated}, "
            f"and Samples per Pixel is {frame.samples_per_pixel}."
        )
    dtype = np.dtype(f"{'>' if frame.encoding == Encoding.NATIVE_BIG_ENDIAN else '<'}u{frame.bits_allocated // 8}")
    shape = (frame.rows, frame.columns, frame.samples_per_pixel)
    sample_count = frame.rows * frame.columns * frame.samples_per_pixel
    if frame.encoding == Encoding.RLE:
        # Each segment may be padded by one byte. The output size bounds the memory of a corrupt stream.
        max_byte_count = (sample_count + frame.samples_per_pixel) * dtype.itemsize
        samples = np.frombuffer(imagecodecs.dicomrle_decode(frame.content, dtype, out=max_byte_count), dtype)
        pixel_count = frame.rows * frame.columns
        if len(samples) - sample_count not in (0, frame.samples_per_pixel):
            raise ImageDecodingError(
                "The image is truncated or corrupt: its RLE segments do not fill Rows and Columns."
            )
        return samples.reshape(frame.samples_per_pixel, -1)[:, :pixel_count].T.reshape(shape)
    is_subsampled = frame.photometric_interpretation.endswith("_422") and frame.samples_per_pixel == 3
    # A decompressed JPEG often retains the label YBR_FULL_422 although it has all of its chroma samples.
    if is_subsampled and len(frame.content) < sample_count * dtype.itemsize:
        pixel_pairs = _read_samples(frame.content, dtype, sample_count * 2 // 3, frame).reshape(-1, 4)
        return pixel_pairs[:, [0, 2, 3, 1, 2, 3]].reshape(shape)
    samples = _read_samples(frame.content, dtype, sample_count, frame)
    if frame.samples_per_pixel == 3 and frame.rows > 1 and sample_count > LAYOUT_SAMPLE_COUNT:
        _validate_planar_configuration(samples, frame)
    return np.moveaxis(samples.reshape(-1, *shape[:2]), 0, 2) if frame.is_planar else samples.reshape(shape)


def _read_samples(content: bytes, dtype: np.dtype, sample_count: int, frame: EncodedFrame) -> np.ndarray:
    """Return `sample_count` samples. Padding is accepted unless it has the size of further rows or columns."""
    expected_byte_count = sample_count * dtype.itemsize
    padding_byte_count = len(content) - expected_byte_count
    bytes_per_pixel = max(expected_byte_count // (frame.rows * frame.columns), 1)
    is_whole_lines = any(padding_byte_count % (side * bytes_per_pixel) == 0 for side in (frame.rows, frame.columns))
    if not 0 <= padding_byte_count <= MAX_PADDING_BYTES or (padding_byte_count > 1 and is_whole_lines):
        cause = "The image is truncated or corrupt" if padding_byte_count < 0 else "The header and the pixels disagree"
        raise ImageDecodingError(
            f"{cause}: a frame has {len(content)} bytes, but Rows, Columns, Samples per Pixel and Bits Allocated "
            f"describe {expected_byte_count}."
        )
    return np.frombuffer(content, dtype, sample_count).astype(dtype.newbyteorder("="), copy=False)


def _validate_planar_configuration(samples: np.ndarray, frame: EncodedFrame) -> None:
    """Raise if the other Planar Configuration gives a much smoother image, which the stated one would scramble."""
    planar_stride, interleaved_stride = frame.columns, 3 * frame.columns
    indices = np.linspace(0, len(samples) - interleaved_stride - 1, LAYOUT_SAMPLE_COUNT).astype(int)
    planar_difference, interleaved_difference = (
        np.abs(samples[indices + stride].astype(np.int32) - samples[indices]).mean()
        for stride in (planar_stride, interleaved_stride)
    )
    differences = (planar_difference, interleaved_difference)
    stated_difference, other_difference = differences if frame.is_planar else differences[::-1]
    if stated_difference > MAX_ROW_DIFFERENCE_RATIO * other_difference > 0:
        raise ImageDecodingError(
            f"The header and the pixels disagree: Planar Configuration is {frame.is_planar:d}, "
            "but the samples are in the other order."
        )
