"""BINARY and FRACTIONAL SEG objects."""

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.uid import DeflatedExplicitVRLittleEndian, JPEGLSLossless, SegmentationStorage

from storage.dicom import codes
from storage.dicom.common import (
    NOT_REVIEWED_NOTICE,
    PLACEHOLDER_SIDE_PIXELS,
    PRODUCT_NAME,
    build_series_arguments,
    copy_source_attributes,
    create_dataset,
    create_placeholder_source,
    format_series_description,
)
from storage.dicom.seg_frames import SegFrames, Segment

LOSSY_COMPRESSION_KEYWORDS = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")
VIEWER_DEFAULT_ORIENTATION = [1, 0, 0, 0, 1, 0]
"""What cornerstone assumes for an image that has no Image Orientation (Patient)."""


def create_segmentation(
    source: Dataset, frames: SegFrames, title: str, series_number: int, bundle_version: str
) -> Dataset:
    """Create a SEG object that references `source`.

    highdicom validates only an 8x8 placeholder, whose pixels are then replaced. The final object is checked only by
    the tests that run dciodvfy and DCMTK, so run those after any change.
    """
    algorithm = highdicom.AlgorithmIdentificationSequence(PRODUCT_NAME, codes.ARTIFICIAL_INTELLIGENCE, bundle_version)
    segmentation = highdicom.seg.Segmentation(
        [create_placeholder_source(source)],
        np.zeros((1, PLACEHOLDER_SIDE_PIXELS, PLACEHOLDER_SIDE_PIXELS, len(frames.segments)), np.uint8),
        "BINARY" if frames.is_binary else "FRACTIONAL",
        [_describe_segment(number, segment, algorithm) for number, segment in enumerate(frames.segments, 1)],
        max_fractional_value=frames.max_value,
        omit_empty_frames=False,
        content_label=title.upper(),
        series_description=format_series_description(title, source),
        **build_series_arguments(series_number),
    )
    copy_source_attributes(segmentation, source)
    segmentation.ImageComments = NOT_REVIEWED_NOTICE
    segmentation.PatientOrientation = source.get("PatientOrientation")
    # A photograph has no patient coordinates, but cornerstone 5.14 fails on a SEG that has no Plane Orientation.
    orientation = source.get("ImageOrientationPatient") or VIEWER_DEFAULT_ORIENTATION
    shared_groups = segmentation.SharedFunctionalGroupsSequence[0]
    shared_groups.PlaneOrientationSequence = [create_dataset(ImageOrientationPatient=orientation)]
    segmentation.SegmentsOverlap = "YES"
    if source.get("LossyImageCompression") == "01":
        for keyword in LOSSY_COMPRESSION_KEYWORDS:
            if value := source.get(keyword):
                setattr(segmentation, keyword, value)
    segmentation.Rows, segmentation.Columns = frames.shape
    segmentation.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian if frames.is_binary else JPEGLSLossless
    segmentation.add_new("PixelData", "OB", frames.decompress_pixel_data())
    segmentation["PixelData"].is_undefined_length = not frames.is_binary
    return segmentation


def preload_highdicom() -> None:
    """Load highdicom's tables of the standard, which otherwise delay the first object by half a second."""
    highdicom.SOPClass("2.25.1", sop_class_uid=SegmentationStorage, modality="SEG", **build_series_arguments(1))


def _describe_segment(
    segment_number: int, segment: Segment, algorithm: highdicom.AlgorithmIdentificationSequence
) -> highdicom.seg.SegmentDescription:
    category = codes.ANATOMICAL_STRUCTURE if segment.is_anatomy else codes.ABNORMAL_STRUCTURE
    return highdicom.seg.SegmentDescription(
        segment_number,
        segment.label,
        codes.SPATIAL_CONCEPT if segment.is_uncertainty else category,
        codes.create_code(segment.label, segment.snomed),
        "SEMIAUTOMATIC" if segment.is_corrected else "AUTOMATIC",
        algorithm,
        display_color=highdicom.color.CIELabColor.from_rgb(*segment.colour),
    )
