"""Turns an archived instance into its replacement."""

from collections.abc import Container, Iterator

import imagecodecs
from pydicom import DataElement, Dataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.uid import JPEGLSLossless, generate_uid

from storage.dicom.seg_frames import encode_jpeg_ls

JPEG_LS_FRAME_MARKER = b"\xff\xf7"
"""SOF55. It is followed by a two-byte length and the one-byte sample precision."""


def derive_series_uid(sop_uid: str) -> str:
    """Derive the series UID deterministically, so that an instance can be referenced from its SOP Instance UID."""
    return generate_uid(entropy_srcs=[sop_uid])


def assign_new_uids(dataset: Dataset, new_uids: dict[str, str]) -> None:
    """Give `dataset` a new instance and series UID, add both to `new_uids`, and map its references with those."""
    sop_uid = generate_uid(None)
    new_uids |= {dataset.SOPInstanceUID: sop_uid, dataset.SeriesInstanceUID: derive_series_uid(sop_uid)}
    for element in _iterate_uid_elements(dataset):
        element.value = new_uids.get(element.value, element.value)
    dataset.file_meta.MediaStorageSOPInstanceUID = sop_uid


def references_any_uid(dataset: Dataset, uids: Container[str]) -> bool:
    return any(element.value in uids for element in _iterate_uid_elements(dataset))


def repair_jpeg_ls(dataset: Dataset) -> bool:
    """Encode the frames again if their precision differs from Bits Stored, as in 0.1.0. Return True if it did."""
    if dataset.file_meta.TransferSyntaxUID != JPEGLSLossless:
        return False
    frames = list(generate_frames(dataset.PixelData, number_of_frames=int(dataset.NumberOfFrames)))
    if all(frame[frame.index(JPEG_LS_FRAME_MARKER) + 4] == dataset.BitsStored for frame in frames):
        return False
    dataset.PixelData = encapsulate([encode_jpeg_ls(imagecodecs.jpegls_decode(frame)) for frame in frames])
    return True


def _iterate_uid_elements(dataset: Dataset) -> Iterator[DataElement]:
    return (element for element in dataset.iterall() if element.VR == "UI" and element.VM == 1)
