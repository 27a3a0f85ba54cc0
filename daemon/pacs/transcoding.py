"""Loads an outbound instance, and converts it to a transfer syntax that the PACS accepts and can serve to viewers."""

import copy
import struct
from pathlib import Path

import imagecodecs
from pydicom import Dataset, dcmread
from pydicom.encaps import encapsulate
from pydicom.filereader import read_file_meta_info
from pydicom.uid import UID, ExplicitVRLittleEndian, RLELossless

from storage.dicom.headers import read_header
from storage.dicom.seg_frames import iterate_mask_frames

type DicomPayload = Path | Dataset
"""A DICOM file to send unchanged, or a dataset that was modified after it was archived."""

SINGLE_SEGMENT_RLE_HEADER = struct.pack("<16L", 1, 64, *[0] * 14)
"""PS3.5 G.5: the segment count, and the offset of each of 15 segments."""


def load_dataset(payload: DicomPayload) -> Dataset:
    """Return a dataset whose top-level elements can be replaced without changing `payload`."""
    if isinstance(payload, Path):
        return dcmread(payload)
    dataset = Dataset({element.tag: copy.copy(element) for element in payload})
    dataset.file_meta = copy.deepcopy(payload.file_meta)
    return dataset


def get_presentation_context(payload: DicomPayload) -> tuple[UID, UID]:
    """Return the SOP Class UID and the Transfer Syntax UID."""
    if isinstance(payload, Path):
        file_meta = read_file_meta_info(payload)
        return file_meta.MediaStorageSOPClassUID, file_meta.TransferSyntaxUID
    return payload.SOPClassUID, payload.file_meta.TransferSyntaxUID


def list_transfer_syntaxes(payload: DicomPayload, *, prefer_deflate: bool) -> list[UID]:
    """Return the transfer syntaxes in which `payload` can be sent, in order of preference."""
    _, stored_syntax = get_presentation_context(payload)
    if prefer_deflate or not stored_syntax.is_deflated:
        return list(dict.fromkeys([stored_syntax, ExplicitVRLittleEndian]))
    # Orthanc serves no frame of a deflated instance with transfer-syntax=*, which is how OHIF requests frames, and no
    # 1-bit frame at all unless its rows are whole bytes.
    header = read_header(payload.read_bytes()) if isinstance(payload, Path) else payload
    has_unaligned_rows = header.get("SegmentationType") == "BINARY" and header.Columns % 8 != 0
    return [*([RLELossless] if has_unaligned_rows else []), ExplicitVRLittleEndian, stored_syntax]


def transcode_payload(payload: DicomPayload, transfer_syntax: UID) -> DicomPayload:
    """Convert `payload` under the same UID to one of the syntaxes from `list_transfer_syntaxes`."""
    if transfer_syntax == get_presentation_context(payload)[1]:
        return payload
    if transfer_syntax == RLELossless:
        return _encode_masks_as_rle(load_dataset(payload))
    return decompress_dataset(payload)


def decompress_dataset(payload: DicomPayload) -> Dataset:
    """Convert `payload` to Explicit VR Little Endian under the same UID."""
    dataset = load_dataset(payload)
    if dataset.file_meta.TransferSyntaxUID.is_compressed:
        dataset.decompress(generate_instance_uid=False)
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    return dataset


def _encode_masks_as_rle(segmentation: Dataset) -> Dataset:
    """Convert a BINARY SEG to 8 bits with the same values, 0 and 1. The standard permits that only as FRACTIONAL."""
    # An RLE segment is PackBits, row by row. pydicom's own encoder takes seconds for each instance.
    frames = [
        SINGLE_SEGMENT_RLE_HEADER + bytes(imagecodecs.packbits_encode(mask, axis=-1))
        for mask in iterate_mask_frames(segmentation)
    ]
    segmentation.SegmentationType = "FRACTIONAL"
    segmentation.SegmentationFractionalType = "OCCUPANCY"
    segmentation.MaximumFractionalValue = 1
    segmentation.BitsAllocated = segmentation.BitsStored = 8
    segmentation.HighBit = 7
    segmentation.add_new("PixelData", "OB", encapsulate(frames))
    segmentation["PixelData"].is_undefined_length = True
    segmentation.file_meta.TransferSyntaxUID = RLELossless
    return segmentation
