"""Distinguishes colour fundus photographs from the other instances in an eye clinic's studies.

NotAFundusError means that the instance is skipped. UnreadableError means that it may be a photograph, and has failed.
Reviewers see the messages of both.
"""

from pydicom import Dataset, uid

from daemon.errors import NotAFundusError, UnreadableError
from daemon.ingest.acquisition import categorise_non_colour_image, validate_acquisition
from daemon.ingest.decoding import MONOCHROME_MESSAGE
from daemon.ingest.header import get_text
from daemon.ingest.multi_frame import MAX_FRAME_COUNT
from daemon.ingest.parsing import translate_header_errors
from monai_bundle.decoding.dicom import get_frame_content, get_frame_count, is_encapsulated
from monai_bundle.decoding.encoded_frame import find_component_count
from monai_bundle.errors import ImageDecodingError
from storage.dicom.common import get_frame_number
from storage.domain.states import SkipReason

PHOTOGRAPH_MODALITIES = frozenset({"OP", "XC", "OT", "SC"})
PHOTOGRAPH_SOP_CLASSES = (
    uid.OphthalmicPhotography8BitImageStorage,
    uid.OphthalmicPhotography16BitImageStorage,
    uid.VLPhotographicImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)
REQUIRED_UID_KEYWORDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
WIDE_FIELD_SOP_CLASSES = (
    uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage,
    uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage,
)


def validate_sop_class(sop_class: str) -> None:
    """Reject a SOP class that is not a photograph. An empty value, which is unknown, is accepted."""
    if sop_class in WIDE_FIELD_SOP_CLASSES:
        raise NotAFundusError(f"It is a wide-field image: its SOP class is {uid.UID(sop_class).name}.")
    if sop_class and sop_class not in PHOTOGRAPH_SOP_CLASSES:
        class_name = uid.UID(sop_class).name
        raise NotAFundusError(
            f"It is not a photograph: its SOP class is {'private' if class_name == sop_class else class_name}.",
            # Converters give this class to photographs, so a study that has nothing else is queued.
            SkipReason.UNSUPPORTED if sop_class == uid.OphthalmicTomographyImageStorage else SkipReason.NOT_PHOTOGRAPH,
        )


def validate_uids(dataset: Dataset) -> None:
    for keyword in REQUIRED_UID_KEYWORDS:
        if not (dataset.get(keyword) and isinstance(dataset.get(keyword), str)):
            raise UnreadableError(f"The DICOM object has no {keyword}, so no result can refer to it.")


@translate_header_errors()
def validate_header(dataset: Dataset) -> None:
    """Reject an instance whose attributes do not describe standard-field colour photographs of the fundus."""
    sop_class = get_text(dataset, "SOPClassUID") or get_text(dataset.file_meta, "MediaStorageSOPClassUID")
    modality = get_text(dataset, "Modality").upper()
    is_labelled_colour = get_text(dataset, "PhotometricInterpretation").startswith(("RGB", "YBR"))
    if sop_class == uid.OphthalmicTomographyImageStorage and modality == "OP" and is_labelled_colour:
        raise UnreadableError(
            "The header contradicts itself: its modality is OP and its pixels are in colour, "
            "but its SOP class is Ophthalmic Tomography."
        )
    validate_sop_class(sop_class)
    if not dataset.get("PixelData"):
        if sop_class == uid.SecondaryCaptureImageStorage and "Rows" not in dataset:
            raise NotAFundusError("The object has no pixels.", SkipReason.NOT_PHOTOGRAPH)
        raise UnreadableError("The photograph has no pixels: the object is truncated, or was stored without them.")
    if (modality or "OT") not in PHOTOGRAPH_MODALITIES:
        raise NotAFundusError(
            "It is not a photograph: its modality is not OP, XC, OT or SC.", SkipReason.NOT_PHOTOGRAPH
        )
    if _is_monochrome(dataset):
        raise NotAFundusError(MONOCHROME_MESSAGE, categorise_non_colour_image(dataset))
    validate_acquisition(dataset)
    if (frame_count := get_frame_count(dataset)) > MAX_FRAME_COUNT:
        raise UnreadableError(f"The object has {frame_count} frames, which exceeds the limit of {MAX_FRAME_COUNT}.")
    laterality = get_text(dataset, "ImageLaterality") or get_text(dataset, "Laterality")
    if laterality.upper() == "B" and get_frame_number(dataset) is None:
        raise UnreadableError("Its header states that one image shows both eyes, so no result can name the eye.")


def _is_monochrome(dataset: Dataset) -> bool:
    """Return whether the image is labelled monochrome, and its pixel data is not that of a colour photograph."""
    if not get_text(dataset, "PhotometricInterpretation").startswith("MONOCHROME"):
        return False
    if categorise_non_colour_image(dataset) == SkipReason.OTHER_EXAMINATION:
        return True
    try:
        component_count = find_component_count(get_frame_content(dataset, 0)) if is_encapsulated(dataset) else None
    except ImageDecodingError:
        component_count = None
    return (component_count or dataset.get("SamplesPerPixel")) != 3
