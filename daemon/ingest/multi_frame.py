"""Splits a multi-frame instance into single-frame datasets, each of which is analysed as a photograph."""

import io

from pydicom import Dataset, dcmwrite
from pydicom.encaps import encapsulate

from daemon.errors import UnreadableError
from daemon.ingest.decoding import translate_decoding_errors
from daemon.ingest.parsing import translate_header_errors
from monai_bundle.decoding.dicom import get_frame_content, get_frame_count, is_encapsulated
from storage.dicom.common import create_dataset

MAX_FRAME_COUNT = 32
"""Stereo pairs of seven fields of both eyes are 28 frames. More is a video."""


@translate_header_errors()
@translate_decoding_errors()
def extract_frame(dataset: Dataset, frame_number: int) -> Dataset:
    """Return a single-frame dataset with the UIDs of `dataset`, or `dataset` itself if it has one frame.

    Its Frame Extraction Sequence records `frame_number`, which starts at 1, so that results reference that frame.
    It is archived, but never sent to a PACS.
    """
    frame_count = get_frame_count(dataset)
    if frame_count == frame_number == 1:
        return dataset
    if frame_number > frame_count:
        raise UnreadableError(f"The object no longer has frame {frame_number}: Number of Frames is {frame_count}.")
    content = get_frame_content(dataset, frame_number - 1)
    frame = dataset[:"ExtendedOffsetTable"]
    frame.file_meta = dataset.file_meta
    frame.add_new("NumberOfFrames", "IS", 1)
    extraction = create_dataset(MultiFrameSourceSOPInstanceUID=dataset.SOPInstanceUID, SimpleFrameList=frame_number)
    frame.add_new("FrameExtractionSequence", "SQ", [extraction])
    if frame_groups := dataset.get("PerFrameFunctionalGroupsSequence"):
        frame.add_new("PerFrameFunctionalGroupsSequence", "SQ", frame_groups[frame_number - 1 : frame_number])
    frame.add_new("PixelData", dataset["PixelData"].VR, encapsulate([content]) if is_encapsulated(dataset) else content)
    frame["PixelData"].is_undefined_length = is_encapsulated(dataset)
    return frame


@translate_header_errors()
def encode_frame(frame: Dataset) -> bytes:
    """Return the result of `extract_frame` as a DICOM file, in the encoding in which its instance was read."""
    is_implicit_vr, is_little_endian = frame.original_encoding
    frame.preamble = bytes(128)
    buffer = io.BytesIO()
    dcmwrite(buffer, frame, implicit_vr=is_implicit_vr, little_endian=is_little_endian, force_encoding=True)
    return buffer.getvalue()
