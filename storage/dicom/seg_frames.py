"""Encodes the Pixel Data of a SEG object. This needs no header, so it runs in the analysis workers."""

import io
from collections.abc import Iterable, Iterator
from compression import zstd
from dataclasses import dataclass

import imagecodecs
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.encaps import encapsulate
from pydicom.pixels import iter_pixels

ZSTD_LEVEL = 1


@dataclass(frozen=True)
class Segment:
    label: str
    snomed: str | None
    colour: tuple[int, int, int]
    is_anatomy: bool
    """False for a lesion or an uncertainty map."""
    is_uncertainty: bool = False
    is_corrected: bool = False
    """A reviewer has edited the model's mask."""


@dataclass(frozen=True)
class SegFrames:
    """One frame for each segment, on the pixel grid of the source image."""

    segments: tuple[Segment, ...]
    shape: tuple[int, int]
    """Rows and columns."""
    compressed_pixel_data: bytes
    """Zstandard. Raw masks are 15 MB of mostly zeros, and passing them between processes would limit throughput."""
    max_value: int
    """The stored value that represents 1."""

    @property
    def is_binary(self) -> bool:
        return self.max_value == 1

    def decompress_pixel_data(self) -> bytes:
        """Return the value of the Pixel Data element."""
        return zstd.decompress(self.compressed_pixel_data)


def encode_binary_frames(
    segments: Iterable[Segment], masks: Iterable[NDArray[np.bool_]], shape: tuple[int, int]
) -> SegFrames:
    """Bit-pack masks of `shape`. Frames are not padded, so two consecutive frames may share a byte."""
    compressor = zstd.ZstdCompressor(ZSTD_LEVEL)
    chunks = []
    byte_count = 0
    for packed_bits in _pack_masks(masks):
        chunks.append(compressor.compress(packed_bits.data))
        byte_count += packed_bits.size
    even_length_padding = bytes(byte_count % 2)
    chunks.append(compressor.compress(even_length_padding, zstd.ZstdCompressor.FLUSH_FRAME))
    return SegFrames(tuple(segments), shape, b"".join(chunks), max_value=1)


def _pack_masks(masks: Iterable[NDArray[np.bool_]]) -> Iterator[NDArray[np.uint8]]:
    """Yield the bytes of the concatenated masks, without copying a mask."""
    remainder_bits = np.zeros(0, np.bool_)
    for mask in masks:
        shared_byte_bits, bits = np.split(mask.ravel(), [-remainder_bits.size % 8])
        remainder_bits = np.concatenate([remainder_bits, shared_byte_bits])
        if remainder_bits.size % 8 == 0:
            yield np.packbits(remainder_bits, bitorder="little")
            aligned_bits, remainder_bits = np.split(bits, [bits.size - bits.size % 8])
            yield np.packbits(aligned_bits, bitorder="little")
    yield np.packbits(remainder_bits, bitorder="little")


def encode_fractional_frames(
    segments: Iterable[Segment], maps: Iterable[NDArray[np.uint8]], shape: tuple[int, int], max_value: int = 255
) -> SegFrames:
    """Encode uint8 maps of `shape`, with values from 0 to `max_value`, as lossless JPEG-LS."""
    codestreams = [encode_jpeg_ls(frame) for frame in maps]
    return SegFrames(tuple(segments), shape, zstd.compress(encapsulate(codestreams), ZSTD_LEVEL), max_value)


def encode_jpeg_ls(frame: NDArray[np.uint8]) -> bytes:
    """Encode one frame of shape (rows, columns)."""
    # The precision must equal Bits Stored, or DCMTK and Orthanc cannot decode the frame.
    return bytes(imagecodecs.jpegls_encode(frame, bitspersample=8))


def iterate_binary_masks(seg_content: bytes) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    """Yield the label and mask of each segment in a BINARY SEG file, of shape (rows, columns) with values 0 and 1.

    A SEG from fundusd has one frame per segment, in order. Frames are bit-packed, and may start inside a byte.
    """
    segmentation = pydicom.dcmread(io.BytesIO(seg_content))
    labels = (segment.SegmentLabel for segment in segmentation.SegmentSequence)
    yield from zip(labels, iterate_mask_frames(segmentation), strict=True)


def iterate_mask_frames(segmentation: pydicom.Dataset) -> Iterator[NDArray[np.uint8]]:
    """Yield each frame, of shape (rows, columns) with values 0 and 1."""
    if segmentation.BitsAllocated == 8:  # Masks that were retrieved from a PACS may have been sent in this form.
        yield from iter_pixels(segmentation)
        return
    packed_bits = np.frombuffer(segmentation.PixelData, np.uint8)
    pixel_count = segmentation.Rows * segmentation.Columns
    for index in range(int(segmentation.NumberOfFrames)):
        byte_offset, bit_offset = divmod(index * pixel_count, 8)
        bits = np.unpackbits(packed_bits[byte_offset:], count=bit_offset + pixel_count, bitorder="little")
        yield bits[bit_offset:].reshape(segmentation.Rows, segmentation.Columns)
