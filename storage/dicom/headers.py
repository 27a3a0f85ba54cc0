"""Reads the header of a DICOM file that fundusd has written."""

import io
import zlib

from pydicom import Dataset, FileMetaDataset, dcmread
from pydicom.filereader import read_dataset, read_preamble
from pydicom.uid import DeflatedExplicitVRLittleEndian

MAX_INFLATED_HEADER_BYTES = 2**18
PIXEL_DATA_TAG = 0x7FE00010
ENCODED_PIXEL_DATA_TAG = b"\xe0\x7f\x10\x00OB\0\0"


def read_header(content: bytes) -> Dataset:
    """Return every element before Pixel Data. pydicom alone would inflate all of a deflated file's masks first."""
    file = io.BytesIO(content)
    read_preamble(file, force=False)
    file_meta = FileMetaDataset(read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2))
    if file_meta.TransferSyntaxUID == DeflatedExplicitVRLittleEndian:
        prefix = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), MAX_INFLATED_HEADER_BYTES)
        if ENCODED_PIXEL_DATA_TAG in prefix:
            header = read_dataset(io.BytesIO(prefix), False, True, stop_when=lambda tag, *_: tag == PIXEL_DATA_TAG)
            header.file_meta = file_meta
            return header
    return dcmread(io.BytesIO(content), stop_before_pixels=True)
