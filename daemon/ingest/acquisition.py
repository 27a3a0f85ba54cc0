"""Rejects an image whose header states a device, region, contrast agent or field that is not for screening."""

from collections.abc import Iterator

from pydicom import Dataset
from pydicom.multival import MultiValue

from daemon.errors import NotAFundusError
from daemon.ingest.header import get_text
from storage.domain.states import SkipReason

MAX_FIELD_OF_VIEW_DEGREES = 70
WIDE_FIELD_DEVICE_NAMES = ("OPTOS", "CLARUS")
"""Words in the manufacturer or model name of devices that take only wide-field images, and may not state the angle."""
UNSUPPORTED_IMAGE_TYPES = {
    "FA": "a fluorescein angiogram",
    "ICG": "an indocyanine green angiogram",
    "REDFREE": "a red-free photograph",
    "RED": "a red-light photograph",
    "BLUE": "a blue-light photograph",
    "MONTAGE": "a montage",
}
OTHER_EXAMINATION_IMAGE_TYPES = frozenset({"FA", "ICG", "LOCALIZER"})
NO_CONTRAST_AGENT_VALUES = frozenset({"", "NONE", "NO", "N", "N/A", "NA", "UNKNOWN", "0", "-"})

# SNOMED CT code values. `_iterate_code_values` maps legacy SRT codes to them.
SCANNER_DEVICE_CODES = frozenset({"392012008", "392001008", "392004000"})
"""OCT scanner, and scanning laser ophthalmoscope, confocal or not."""
EXTERNAL_CAMERA_CODE = "409903006"
OTHER_EXAMINATION_DEVICES = {
    "397247004": "a slit lamp",
    "397522002": "a keratoscope",
    "102321001": "an operating microscope",
    "409902001": "an endoscope",
    "420827006": "a pupillograph",
    "409899004": "a specular microscope",
}
"""From CID 4202."""
NON_FUNDUS_REGIONS = {
    "31636006": "anterior chamber",
    "29534007": "ciliary body",
    "29445007": "conjunctiva",
    "28726007": "cornea",
    "80243003": "eyelid",
    "62736007": "lower eyelid",
    "38934000": "upper eyelid",
    "41296002": "iris",
    "43045000": "lacrimal caruncle",
    "13561001": "lacrimal gland",
    "3954005": "lacrimal sac",
    "78076003": "lens",
    "18619003": "sclera",
}
"""From CID 4209."""


def validate_acquisition(header: Dataset) -> None:
    """Raise NotAFundusError unless the header is consistent with a standard-field colour photograph of the fundus."""
    image_types = _get_image_types(header)
    for image_type, description in UNSUPPORTED_IMAGE_TYPES.items():
        if image_type in image_types:
            skip_reason = SkipReason.UNSUPPORTED if image_type == "MONTAGE" else categorise_non_colour_image(header)
            raise NotAFundusError(f"Its Image Type identifies it as {description}.", skip_reason)
    for code in _iterate_code_values(header, "AcquisitionDeviceTypeCodeSequence"):
        if device := OTHER_EXAMINATION_DEVICES.get(code):
            raise NotAFundusError(f"Its header states that it is from {device}.", SkipReason.OTHER_EXAMINATION)
        if code == EXTERNAL_CAMERA_CODE:
            raise NotAFundusError("Its header states that it is from an external camera.", SkipReason.NOT_FUNDUS)
    for code in _iterate_code_values(header, "AnatomicRegionSequence", "PrimaryAnatomicStructureSequence"):
        if region := NON_FUNDUS_REGIONS.get(code):
            raise NotAFundusError(f"Its header states that it shows the {region}.", SkipReason.NOT_FUNDUS)
    if _has_contrast_agent(header):
        # A colour photograph from an angiography session may be the patient's only one, so it is not merely counted.
        skip_reason = SkipReason.UNSUPPORTED if "COLOR" in image_types else SkipReason.OTHER_EXAMINATION
        raise NotAFundusError("Its header states a contrast agent, as for an angiogram.", skip_reason)
    if _is_wide_field(header):
        raise NotAFundusError(f"It is a wide-field image, of more than {MAX_FIELD_OF_VIEW_DEGREES} degrees.")
    if header.get("SamplesPerPixelUsed") == 2:
        raise NotAFundusError("Its header states two colours, as from a scanning laser ophthalmoscope.")


def categorise_non_colour_image(header: Dataset) -> SkipReason:
    """Distinguish angiograms, OCT localisers and other devices' images from a fundus camera's monochrome ones."""
    device_codes = set(_iterate_code_values(header, "AcquisitionDeviceTypeCodeSequence"))
    if (
        device_codes & {*SCANNER_DEVICE_CODES, *OTHER_EXAMINATION_DEVICES}
        or OTHER_EXAMINATION_IMAGE_TYPES & _get_image_types(header)
        or _has_contrast_agent(header)
    ):
        return SkipReason.OTHER_EXAMINATION
    return SkipReason.MONOCHROME


def _get_image_types(header: Dataset) -> set[str]:
    value = header.get("ImageType")
    return {str(part).strip().upper() for part in (value if isinstance(value, MultiValue) else [value])}


def _iterate_code_values(header: Dataset, *keywords: str) -> Iterator[str]:
    # The table is slow to import, and most headers have no legacy code.
    for item in (item for keyword in keywords for item in header.get(keyword) or ()):
        code_value = get_text(item, "CodeValue")
        if "-" in code_value:
            from pydicom.sr.coding import snomed_mapping

            code_value = snomed_mapping["SRT"].get(code_value, code_value)
        if code_value:
            yield code_value


def _has_contrast_agent(header: Dataset) -> bool:
    has_coded_agent = any(_iterate_code_values(header, "ContrastBolusAgentSequence"))
    return has_coded_agent or get_text(header, "ContrastBolusAgent").upper() not in NO_CONTRAST_AGENT_VALUES


def _is_wide_field(header: Dataset) -> bool:
    angles = (header.get(keyword) for keyword in ("HorizontalFieldOfView", "OphthalmicFOV"))
    device_name = f"{get_text(header, 'Manufacturer')} {get_text(header, 'ManufacturerModelName')}".upper()
    return any(isinstance(angle, int | float) and angle > MAX_FIELD_OF_VIEW_DEGREES for angle in angles) or any(
        name in device_name for name in WIDE_FIELD_DEVICE_NAMES
    )
