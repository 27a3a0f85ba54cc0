import pytest
from pydicom import uid

from daemon.demo.synthetic_studies import encode_jpeg
from daemon.errors import NotAFundusError, UnreadableError
from daemon.ingest.source import validate_source
from storage.dicom.common import create_dataset, get_laterality
from storage.domain.dicom_entities import Eye
from storage.domain.states import SkipReason
from tests.support.encodings import RETINA, create_photograph

STREAM = encode_jpeg(RETINA)


def create_codes(code_value, **attributes):
    return [create_dataset(CodeValue=code_value, **attributes)]


@pytest.mark.parametrize(
    ("attributes", "expected_message", "expected_reason"),
    [
        ({"AcquisitionDeviceTypeCodeSequence": create_codes("397247004")}, "slit lamp", SkipReason.OTHER_EXAMINATION),
        ({"AcquisitionDeviceTypeCodeSequence": create_codes("A-2B201")}, "slit lamp", SkipReason.OTHER_EXAMINATION),
        ({"AcquisitionDeviceTypeCodeSequence": create_codes("R-1021B")}, "external camera", SkipReason.NOT_FUNDUS),
        ({"AnatomicRegionSequence": create_codes("28726007")}, "cornea", SkipReason.NOT_FUNDUS),
        ({"PrimaryAnatomicStructureSequence": create_codes("80243003")}, "eyelid", SkipReason.NOT_FUNDUS),
        ({"ContrastBolusAgentSequence": create_codes("350086004")}, "contrast agent", SkipReason.UNSUPPORTED),
        ({"ContrastBolusAgent": "Fluorescein", "ImageType": "ORIGINAL"}, "contrast", SkipReason.OTHER_EXAMINATION),
        ({"SamplesPerPixelUsed": 2}, "two colours", SkipReason.UNSUPPORTED),
        ({"OphthalmicFOV": 133.0}, "wide-field", SkipReason.UNSUPPORTED),
        ({"Manufacturer": "Optos"}, "wide-field", SkipReason.UNSUPPORTED),
        ({"ManufacturerModelName": "CLARUS 500"}, "wide-field", SkipReason.UNSUPPORTED),
        (
            {"SOPClassUID": uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage},
            "wide-field",
            SkipReason.UNSUPPORTED,
        ),
    ],
)
def test_validate_source_header_of_other_acquisition_skips_with_cause(attributes, expected_message, expected_reason):
    with pytest.raises(NotAFundusError, match=expected_message) as error_info:
        validate_source(create_photograph([STREAM], **attributes))
    assert error_info.value.skip_reason == expected_reason


@pytest.mark.parametrize(
    "attributes",
    [
        {"AcquisitionDeviceTypeCodeSequence": create_codes("R-1021A"), "HorizontalFieldOfView": 45.0},
        {"AcquisitionDeviceTypeCodeSequence": create_codes("392001008")},
        {"AnatomicRegionSequence": create_codes("81745001")},
        {"AnatomicRegionSequence": create_codes("T-AA610")},
        {"ContrastBolusAgentSequence": [], "ContrastBolusAgent": "None"},
        {"NumberOfFrames": "001"},
        {"NumberOfFrames": 0},
    ],
)
def test_validate_source_header_of_colour_fundus_photograph_is_accepted(attributes):
    assert validate_source(create_photograph([STREAM], **attributes)).image.content.startswith(STREAM)


@pytest.mark.parametrize(
    ("attributes", "expected_message"),
    [
        ({"ImageLaterality": "B"}, "both eyes"),
        ({"SOPClassUID": uid.OphthalmicTomographyImageStorage}, "contradicts itself"),
        ({"NumberOfFrames": 2}, "Number of Frames is 2, but Pixel Data has 1"),
        ({"NumberOfFrames": 33}, "limit of 32"),
    ],
)
def test_validate_source_ambiguous_header_fails_with_cause(attributes, expected_message):
    with pytest.raises(UnreadableError, match=expected_message):
        validate_source(create_photograph([STREAM], **attributes))


@pytest.mark.parametrize(("image_laterality", "expected_eye"), [("", Eye.RIGHT), ("L", Eye.LEFT), ("B", None)])
def test_get_laterality_region_modifier_applies_only_if_no_attribute_states_it(image_laterality, expected_eye):
    region = create_codes("81745001", AnatomicRegionModifierSequence=create_codes("24028007"))
    header = create_dataset(ImageLaterality=image_laterality, AnatomicRegionSequence=region)
    assert get_laterality(header) == expected_eye
