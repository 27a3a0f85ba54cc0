"""Attributes shared by all derived objects: the source's patient, study and laterality, and the equipment."""

import copy
import io
from enum import IntEnum
from importlib.metadata import version
from typing import Any

import imagecodecs
from pydicom import Dataset, FileMetaDataset, config
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset, write_file_meta_info
from pydicom.uid import (
    DeflatedExplicitVRLittleEndian,
    ExplicitVRLittleEndian,
    SecondaryCaptureImageStorage,
    generate_uid,
)

from storage.domain.dicom_entities import Eye

PRODUCT_NAME = "fundusd"
UTF8_CHARACTER_SET = "ISO_IR 192"
NOT_REVIEWED_NOTICE = "Automated, not reviewed"
CORRECTED_NOTICE = "Corrected by a reviewer"
MAX_PERSON_NAME_BYTES = 64
PLACEHOLDER_SIDE_PIXELS = 8
FILE_PREAMBLE = bytes(128) + b"DICM"
DEFLATE_LEVEL = 3
LATERALITY_BY_CODE_VALUE = {"24028007": "R", "G-A100": "R", "7771000": "L", "G-A101": "L"}
"""CID 244, as SCT and as legacy SRT code values."""

TYPE_2_KEYWORDS = (
    "PatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
"""Patient and study attributes that must be present, but may be empty."""
PATIENT_AND_STUDY_KEYWORDS = (
    *TYPE_2_KEYWORDS,
    "IssuerOfPatientID",
    "IssuerOfPatientIDQualifiersSequence",
    "OtherPatientIDsSequence",
    "IssuerOfAccessionNumberSequence",
    "StudyDescription",
)

# Cameras write non-conformant values, which a derived object must repeat exactly.
config.settings.reading_validation_mode = config.IGNORE
config.settings.writing_validation_mode = config.IGNORE


class SeriesNumber(IntEnum):
    SEGMENTATION = 9001
    UNCERTAINTY = 9002
    PROBABILITY = 9003
    MEASUREMENT_REPORT = 9004
    SECONDARY_CAPTURE = 9005
    REJECTION_NOTE = 9006
    CORRECTED_SEGMENTATION = 9007
    CORRECTED_MEASUREMENT_REPORT = 9008
    VERDICT_REPORT = 9100
    STUDY_REPORT = 9200


CORRECTED_SERIES_NUMBERS = (SeriesNumber.CORRECTED_SEGMENTATION, SeriesNumber.CORRECTED_MEASUREMENT_REPORT)


def create_dataset(**attributes: object) -> Dataset:
    """Create a dataset from DICOM keywords and their values."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def encode_dataset(dataset: Dataset) -> bytes:
    """Return `dataset` in the DICOM file format."""
    if dataset.file_meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
        return _encode_deflated_dataset(dataset)
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _encode_deflated_dataset(dataset: Dataset) -> bytes:
    """Encode as in PS3.5 A.5, with zlib-ng. On masks, the zlib that pydicom calls takes ten times as long."""
    file_meta = copy.deepcopy(dataset.file_meta)
    file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    header = DicomBytesIO()
    write_file_meta_info(header, file_meta)
    body = DicomBytesIO()
    body.is_implicit_VR = False
    body.is_little_endian = True
    write_dataset(body, dataset)
    # Removing the 2-byte header and the 4-byte checksum of the zlib format leaves the raw deflate stream.
    deflated = imagecodecs.zlibng_encode(body.getvalue(), level=DEFLATE_LEVEL)[2:-4]
    return b"".join([FILE_PREAMBLE, header.getvalue(), deflated, bytes(len(deflated) % 2)])


def get_laterality(header: Dataset) -> Eye | None:
    """Return the first stated of FrameLaterality, ImageLaterality, Laterality and the anatomic region's modifier.

    A value other than right or left gives None.
    """
    frame_anatomy = _list_items(header, "PerFrameFunctionalGroupsSequence", "FrameAnatomySequence")
    modifiers = (
        *_list_items(header, "AnatomicRegionSequence", "AnatomicRegionModifierSequence"),
        *_list_items(header, "PrimaryAnatomicStructureSequence", "PrimaryAnatomicStructureModifierSequence"),
    )
    values = (
        *(item.get("FrameLaterality") for item in frame_anatomy[:1]),
        header.get("ImageLaterality"),
        header.get("Laterality"),
        *(LATERALITY_BY_CODE_VALUE.get(str(item.get("CodeValue"))) for item in modifiers),
    )
    laterality = str(next(filter(None, values), "")).strip().upper()
    return Eye(laterality) if laterality in tuple(Eye) else None


def get_result_laterality(result: Dataset) -> Eye | None:
    """Return the eye of one photograph's result. A report states it only as the laterality of its finding site."""
    if result.get("Modality") != "SR":
        return get_laterality(result)
    code_values = (element.value for element in result.iterall() if element.keyword == "CodeValue")
    return next(
        (Eye(LATERALITY_BY_CODE_VALUE[value]) for value in code_values if value in LATERALITY_BY_CODE_VALUE), None
    )


def format_series_description(title: str, source: Dataset) -> str:
    """Name the eye, because a study's series list otherwise shows the results of both eyes under one description."""
    eye = get_laterality(source)
    return f"{PRODUCT_NAME} {title}, {eye.name.lower() if eye else 'unknown'} eye ({NOT_REVIEWED_NOTICE.lower()})"


def mark_as_corrected(dataset: Dataset, reviewer_full_name: str = "") -> None:
    """Replace the notices that nobody has reviewed `dataset`. A SEG also gets the reviewer as its content creator."""
    dataset.SeriesDescription = dataset.SeriesDescription.replace(NOT_REVIEWED_NOTICE.lower(), CORRECTED_NOTICE.lower())
    if "ImageComments" in dataset:
        dataset.ImageComments = CORRECTED_NOTICE
    if dataset.Modality == "SEG":
        dataset.ContentCreatorName = encode_person_name(reviewer_full_name)


def encode_person_name(full_name: str) -> str:
    """Format a PN value. The family name is not known separately, so that component holds all of `full_name`."""
    name_without_delimiters = full_name.translate(str.maketrans("^=\\\n", "    "))
    return name_without_delimiters.encode()[: MAX_PERSON_NAME_BYTES - 1].decode(errors="ignore") + "^"


def get_frame_number(header: Dataset) -> int | None:
    """Return which frame of a multi-frame instance `header` stands for, or None for a single-frame instance."""
    for item in header.get("FrameExtractionSequence") or ():
        is_own_frame = item.get("MultiFrameSourceSOPInstanceUID") == header.get("SOPInstanceUID")
        if is_own_frame and isinstance(frame_number := item.get("SimpleFrameList"), int):
            return frame_number
    frame_count = header.get("NumberOfFrames")
    return 1 if isinstance(frame_count, int) and frame_count > 1 else None


def _set_referenced_frame(target: Dataset, sop_uid: str, frame_number: int) -> None:
    """Add the frame to each image reference. Evidence and series references name whole instances."""
    sequences = [element for element in target.iterall() if element.VR == "SQ"]
    references = [item for element in sequences if element.keyword == "SourceImageSequence" for item in element.value]
    for item in (item for element in sequences for item in element.value if item.get("ValueType") == "IMAGE"):
        references += item.ReferencedSOPSequence
    for reference in references:
        if reference.ReferencedSOPInstanceUID == sop_uid:
            reference.ReferencedFrameNumber = frame_number


def _list_items(header: Dataset, outer_keyword: str, inner_keyword: str) -> list[Dataset]:
    return [item for outer_item in header.get(outer_keyword) or () for item in outer_item.get(inner_keyword) or ()]


def build_series_arguments(series_number: int) -> dict[str, Any]:
    """Return highdicom's constructor arguments for the only instance of a new series."""
    return {
        "series_instance_uid": generate_uid(None),
        "series_number": int(series_number),
        "sop_instance_uid": generate_uid(None),
        "instance_number": 1,
        "manufacturer": PRODUCT_NAME,
        "manufacturer_model_name": PRODUCT_NAME,
        "software_versions": version(PRODUCT_NAME),
        "device_serial_number": "0",
        "specific_character_set": UTF8_CHARACTER_SET,
    }


def create_placeholder_source(source: Dataset, sop_class: str = SecondaryCaptureImageStorage) -> Dataset:
    """Create an anonymous 8x8 image header with the UIDs of `source`, to pass to highdicom.

    highdicom rejects headers that real cameras write: no pixel measures, a missing Type 2 attribute, or PatientSex
    "U". At full size it also spends seconds converting pixels. Call `copy_source_attributes` on the resulting object.
    """
    placeholder = Dataset()
    placeholder.file_meta = FileMetaDataset()
    placeholder.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    for keyword in (*TYPE_2_KEYWORDS, "PatientOrientation"):
        setattr(placeholder, keyword, None)
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        placeholder[keyword] = copy.deepcopy(source[keyword])
    placeholder.SOPClassUID = sop_class
    placeholder.Modality = "OP"
    placeholder.Rows = placeholder.Columns = PLACEHOLDER_SIDE_PIXELS
    return placeholder


def copy_patient_and_study(target: Dataset, source: Dataset) -> None:
    for keyword in PATIENT_AND_STUDY_KEYWORDS:
        if keyword in source:
            target[keyword] = copy.deepcopy(source[keyword])


def copy_source_attributes(target: Dataset, source: Dataset) -> None:
    """Replace the placeholder's values in `target` by the patient, study, SOP class and laterality of `source`."""
    copy_patient_and_study(target, source)
    for element in target.iterall():
        if element.keyword == "ReferencedSOPClassUID" and element.value == SecondaryCaptureImageStorage:
            element.value = source.SOPClassUID
    if frame_number := get_frame_number(source):
        _set_referenced_frame(target, source.SOPInstanceUID, frame_number)
    # Image Laterality is not in the SR IOD. A report states the eye as the laterality of its finding site.
    if "Rows" in target and (laterality := get_laterality(source)):
        target.ImageLaterality = laterality.value
