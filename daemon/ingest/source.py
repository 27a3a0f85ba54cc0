"""Splits a source file into its header, which stays in the daemon, and its image, which is sent to a worker."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

from daemon.errors import UnreadableError
from daemon.ingest.decoding import EncodedImage, translate_decoding_errors
from daemon.ingest.multi_frame import extract_frame
from daemon.ingest.parsing import parse_dicom, translate_header_errors, validate_file_size
from daemon.ingest.validation import REQUIRED_UID_KEYWORDS, validate_header, validate_uids
from monai_bundle.decoding.dicom import get_encoded_frame, get_frame_count
from storage.dicom.common import create_dataset


@dataclass(frozen=True)
class SourceImage:
    header: Dataset
    image: EncodedImage


def read_source_frames(path: Path) -> list[SourceImage]:
    """Read each frame of a DICOM file, or the one image of any other file."""
    try:
        validate_file_size(path.stat().st_size)
        content = path.read_bytes()
    except OSError as error:  # The cause quotes the path, which may name a patient.
        raise UnreadableError(f"The file cannot be read: {error.strerror}.") from None
    return parse_source_frames(content)


def read_source_file(path: Path) -> SourceImage:
    """Read a file that must contain exactly one photograph."""
    first_frame, *other_frames = read_source_frames(path)
    if other_frames:
        raise UnreadableError(f"The file has {len(other_frames) + 1} frames. `fundusd analyze` analyses each one.")
    return first_frame


def format_source_path(path: Path) -> str:
    """Return `path` as valid Unicode, with any byte that is not UTF-8 escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


def parse_source_frames(content: bytes) -> list[SourceImage]:
    """Return each frame of a DICOM or image file. The type is detected from `content`."""
    # A DICOM file without a preamble starts with a tag of group 0002 or 0008.
    if content[128:132] != b"DICM" and content[:2] not in (b"\x02\x00", b"\x08\x00"):
        return [SourceImage(_create_anonymous_header(content), content)]
    dataset = parse_dicom(content)
    return [validate_source(dataset, number) for number in range(1, get_frame_count(dataset) + 1)]


@translate_header_errors()
@translate_decoding_errors()
def validate_source(dataset: Dataset, frame_number: int = 1) -> SourceImage:
    """Validate `dataset` as a photograph, and split one frame into a header and an image without identifiers."""
    validate_header(dataset)
    validate_uids(dataset)
    frame = extract_frame(dataset, frame_number)
    return SourceImage(frame[:"PixelData"], get_encoded_frame(frame))


def _create_anonymous_header(content: bytes) -> Dataset:
    """Create a header for a non-DICOM file. Its UIDs derive from `content`, so every analysis references the same."""
    digest = hashlib.sha256(content).hexdigest()
    uids = {keyword: generate_uid(entropy_srcs=[digest, keyword]) for keyword in REQUIRED_UID_KEYWORDS}
    header = create_dataset(**uids)
    header.SOPClassUID = SecondaryCaptureImageStorage
    return header
