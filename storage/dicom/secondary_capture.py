"""The overlay as a Secondary Capture image, for a PACS or viewer that does not support SEG."""

import io
from datetime import datetime
from importlib.metadata import version

from PIL import Image
from pydicom import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import JPEGBaseline8Bit, SecondaryCaptureImageStorage, generate_uid

from storage.dicom.common import (
    NOT_REVIEWED_NOTICE,
    PRODUCT_NAME,
    UTF8_CHARACTER_SET,
    SeriesNumber,
    copy_patient_and_study,
    create_dataset,
    format_series_description,
    mark_as_corrected,
)

JPEG_QUALITY = 95


def create_secondary_capture(segmentation: Dataset, overlay_png: bytes) -> Dataset:
    """Create a JPEG Baseline image with the patient, study, laterality and source image of `segmentation`.

    `highdicom.sc.SCImage` is not used: it requires a Patient Orientation, and labels 4:2:0 JPEG as YBR_FULL_422.
    """
    overlay = Image.open(io.BytesIO(overlay_png)).convert("RGB")
    jpeg_buffer = io.BytesIO()
    overlay.save(jpeg_buffer, "JPEG", quality=JPEG_QUALITY, subsampling="4:2:2")
    content_time = datetime.now()
    capture = create_dataset(
        SpecificCharacterSet=UTF8_CHARACTER_SET,
        SOPClassUID=SecondaryCaptureImageStorage,
        SOPInstanceUID=generate_uid(None),
        SeriesInstanceUID=generate_uid(None),
        SeriesNumber=SeriesNumber.SECONDARY_CAPTURE.value,
        SeriesDescription=format_series_description("overlay", segmentation),
        InstanceNumber=1,
        Modality="OT",
        BodyPartExamined="EYE",
        ConversionType="WSD",
        Manufacturer=PRODUCT_NAME,
        SoftwareVersions=version(PRODUCT_NAME),
        ImageType=["DERIVED", "SECONDARY"],
        ImageComments=NOT_REVIEWED_NOTICE,
        ContentDate=f"{content_time:%Y%m%d}",
        ContentTime=f"{content_time:%H%M%S}",
        PatientOrientation="",
        LossyImageCompression="01",
        Rows=overlay.height,
        Columns=overlay.width,
        SamplesPerPixel=3,
        PhotometricInterpretation="YBR_FULL_422",
        PlanarConfiguration=0,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
    )
    if segmentation.get("SeriesNumber") == SeriesNumber.CORRECTED_SEGMENTATION:
        mark_as_corrected(capture)
    copy_patient_and_study(capture, segmentation)
    for keyword in ("StudyInstanceUID", "ImageLaterality", "SourceImageSequence"):
        if keyword in segmentation:
            setattr(capture, keyword, segmentation.get(keyword))
    if "ImageLaterality" not in capture:
        capture.Laterality = ""
    capture.add_new("PixelData", "OB", encapsulate([jpeg_buffer.getvalue()]))
    capture["PixelData"].is_undefined_length = True
    capture.file_meta = FileMetaDataset()
    capture.file_meta.TransferSyntaxUID = JPEGBaseline8Bit
    return capture
