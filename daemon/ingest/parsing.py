"""Parses a DICOM file in bounded time and memory, and discards the malformed attributes that are not essential."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import pydicom
from pydicom import DataElement, Dataset, FileMetaDataset
from pydicom.datadict import dictionary_has_tag, dictionary_VR, keyword_for_tag
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import read_dataset, read_preamble
from pydicom.filewriter import write_data_element
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag
from pydicom.uid import DeflatedExplicitVRLittleEndian
from pydicom.valuerep import STR_VR

from daemon.errors import FundusdError, UnreadableError
from storage.dicom.common import UTF8_CHARACTER_SET
from storage.errors import StorageError

MAX_FILE_BYTES = 500_000_000
"""Also the limit for a deflated file once it is inflated."""
MAX_HEADER_BYTES = 2_000_000
"""The total for the public attributes other than Pixel Data. Attributes that exceed it are discarded."""
MAX_READ_COUNT = 500_000
"""pydicom makes about two reads for each attribute, sequence item and fragment."""
INFLATE_CHUNK_BYTES = 16_384
"""Inflates to at most 17 MB."""
FILE_META_GROUP = 0x0002
PIXEL_DATA_TAG = Tag("PixelData")
ESSENTIAL_KEYWORDS = frozenset(
    {
        *("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "ImageLaterality", "Laterality"),
        *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "NumberOfFrames"),
    }
)
"""Discarding one of these could put a result on the wrong patient or eye, or omit a frame."""


class _BoundedReader(io.BytesIO):
    """Stops the parsing of a file that consists of millions of tiny elements."""

    read_count = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.read_count += 1
        if self.read_count > MAX_READ_COUNT:
            raise UnreadableError(f"The DICOM object exceeds the limit of about {MAX_READ_COUNT // 2:,} elements.")
        return super().read(size)


@contextmanager
def translate_header_errors() -> Iterator[None]:
    """Convert unexpected exceptions to UnreadableError, so that a malformed header value fails only one photograph."""
    try:
        yield
    except FundusdError, StorageError:
        raise
    except Exception as error:  # The cause may quote patient attributes.
        raise UnreadableError(f"The DICOM object is truncated or corrupt ({type(error).__name__}).") from None


def validate_file_size(byte_count: int, subject: str = "The file") -> None:
    if byte_count > MAX_FILE_BYTES:
        raise UnreadableError(f"{subject} is larger than the limit of {MAX_FILE_BYTES // 10**6} MB.")


@translate_header_errors()
def parse_dicom(content: bytes) -> Dataset:
    """Parse a DICOM file, decode its text, and remove its private and malformed attributes.

    Raises:
        UnreadableError: The file is corrupt or exceeds a limit, or one of ESSENTIAL_KEYWORDS is malformed.
    """
    validate_file_size(len(content))
    dataset = _read_file(content)
    remaining_byte_count = MAX_HEADER_BYTES
    for tag in sorted(
        dataset.keys() - {PIXEL_DATA_TAG}, key=lambda tag: (keyword_for_tag(tag) not in ESSENTIAL_KEYWORDS, tag)
    ):
        element = dataset.get_item(tag, keep_deferred=True)
        byte_count = len(element.value or b"") if isinstance(element, RawDataElement) else 0
        if dictionary_has_tag(tag) and byte_count <= remaining_byte_count:
            remaining_byte_count -= byte_count
            if _convert_element(dataset, tag):
                continue
        if (keyword := keyword_for_tag(tag)) in ESSENTIAL_KEYWORDS:
            raise UnreadableError(f"The DICOM object is corrupt: its {keyword} is malformed.")
        del dataset[tag]
    if not dataset:
        raise UnreadableError("The DICOM object is truncated or corrupt: it has no readable attribute.")
    dataset.get(PIXEL_DATA_TAG)  # Converts it here, where an exception is translated.
    return dataset


def _read_file(content: bytes) -> Dataset:
    reader = _BoundedReader(content)
    read_preamble(reader, force=True)
    file_meta = read_dataset(reader, False, True, stop_when=lambda tag, _vr, _length: tag.group != FILE_META_GROUP)
    if file_meta.get("TransferSyntaxUID") != DeflatedExplicitVRLittleEndian:
        source: Dataset = pydicom.dcmread(_BoundedReader(content), force=True)
    else:
        # pydicom inflates without a limit.
        source = read_dataset(_BoundedReader(_inflate_dataset(memoryview(content)[reader.tell() :])), False, True)
    dataset = Dataset(source)  # A FileDataset would retain its reader.
    is_implicit_vr, is_little_endian = source.original_encoding
    dataset.set_original_encoding(is_implicit_vr, is_little_endian, source.original_character_set)
    dataset.file_meta = FileMetaDataset()
    for keyword in ("MediaStorageSOPClassUID", "TransferSyntaxUID"):
        if isinstance(value := file_meta.get(keyword), str):
            setattr(dataset.file_meta, keyword, value)
    return dataset


def _inflate_dataset(deflated: memoryview) -> bytes:
    """Measure the inflated size first, so that a file above the limit is refused without allocating it."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    byte_count = 0
    for offset in range(0, len(deflated), INFLATE_CHUNK_BYTES):
        byte_count += len(decompressor.decompress(deflated[offset : offset + INFLATE_CHUNK_BYTES]))
        validate_file_size(byte_count, "Once inflated, the file")
        if decompressor.eof:
            break
    return zlib.decompress(deflated, -zlib.MAX_WBITS, max(byte_count, 1))


def _convert_element(dataset: Dataset, tag: BaseTag) -> bool:
    """Convert a raw element, and return whether it can be read and copied to a result. Sequences are cleaned."""
    try:
        element = dataset[tag]
        expected_vr = dictionary_VR(tag)
        if (element.VR == "SQ") != (expected_vr == "SQ") or (expected_vr in STR_VR and element.VR not in STR_VR):
            return False
        if element.VR in ("DS", "IS"):
            DataElement(tag, element.VR, element.value)  # Raises for text, which pydicom retains when it reads.
        if element.VR in ("US", "SS") and isinstance(element.value, MultiValue):
            # pydicom attaches a local function to a lookup table descriptor, which then cannot be pickled.
            dataset[tag] = DataElement(tag, element.VR, list(element.value), already_converted=True)
        if element.VR != "SQ":
            buffer = DicomBytesIO()
            buffer.is_little_endian, buffer.is_implicit_VR = True, False
            write_data_element(buffer, element, UTF8_CHARACTER_SET)
            return True
        for item in element.value:
            for item_tag in list(item.keys()):
                if not (dictionary_has_tag(item_tag) and _convert_element(item, item_tag)):
                    del item[item_tag]
    except Exception:  # pydicom raises many exception types for a malformed value.
        return False
    return True
