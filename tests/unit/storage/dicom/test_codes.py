import numpy as np
import pytest
from highdicom.sr import CodeContentItem
from pydicom import uid

from daemon.analysis.analyzer import UNCERTAIN_REGION_SEGMENT, UNCERTAINTY_SEGMENTS
from storage.dicom import codes
from storage.dicom.common import create_dataset, get_result_laterality
from storage.dicom.measurement_report import Quantity, create_measurement_report
from storage.dicom.rejection_note import create_rejection_note
from storage.dicom.seg_frames import encode_binary_frames
from storage.dicom.segmentation import create_segmentation
from storage.domain.review import Grade, Outcome, Reading

SOURCE = create_dataset(
    SOPClassUID=uid.VLPhotographicImageStorage,
    SOPInstanceUID="1.3",
    SeriesInstanceUID="1.2",
    StudyInstanceUID="1.1",
    ImageLaterality="R",
)


@pytest.mark.parametrize(
    ("enum_class", "code_by_member"),
    [(Grade, codes.GRADE_CODES), (Outcome, codes.OUTCOME_CODES), (Reading, codes.READING_CODES)],
)
def test_verdict_codes_every_enum_member_has_distinct_code(enum_class, code_by_member):
    assert code_by_member.keys() == set(enum_class)
    assert len({code.value for code in code_by_member.values()}) == len(enum_class)


def get_code(item):
    return item.get("CodeValue") or item.LongCodeValue, item.CodingSchemeDesignator


def test_measurement_report_cup_to_disc_has_standard_code_and_equivalent_private_code():
    report = create_measurement_report(SOURCE, [Quantity("vertical cup-to-disc ratio", codes.RATIO_UNIT, 0.4)], [], "b")
    [concept] = report.ContentSequence[-1].ContentSequence[0].ContentSequence[-1].ConceptNameCodeSequence
    assert get_code(concept) == ("131257", "DCM")
    assert get_code(concept.EquivalentCodeSequence[0]) == ("VERTICAL_CUP-TO-DISC_RATIO", "99FUNDUSD")
    assert "ImageLaterality" not in report
    assert get_result_laterality(report) == "R"
    assert report.SeriesDescription == "fundusd measurements, right eye (automated, not reviewed)"


@pytest.mark.parametrize(
    ("grade", "expected_value"),
    [
        (Grade.MILD, "312903003"),
        (Grade.MODERATE, "312904009"),
        (Grade.SEVERE, "312905005"),
        (Grade.PROLIFERATIVE, "59276001"),
    ],
)
def test_apply_standard_codes_retinopathy_grade_becomes_snomed(grade, expected_value):
    item = CodeContentItem(codes.ICDR_GRADE, codes.GRADE_CODES[grade], "CONTAINS")
    codes.apply_standard_codes(item)
    assert get_code(item.ConceptCodeSequence[0]) == (expected_value, "SCT")


def test_rejection_note_references_have_no_purpose():
    note = create_rejection_note([SOURCE], codes.REJECTED_FOR_QUALITY)
    assert ["ConceptNameCodeSequence" in item for item in note.ContentSequence] == [False]


def test_uncertainty_segments_category_is_not_abnormal_structure():
    segments = (UNCERTAIN_REGION_SEGMENT, *UNCERTAINTY_SEGMENTS)
    frames = encode_binary_frames(segments, np.zeros((len(segments), 8, 8), bool), (8, 8))
    descriptions = create_segmentation(SOURCE, frames, "test", 1, "b").SegmentSequence
    assert {item.SegmentedPropertyCategoryCodeSequence[0].CodeValue for item in descriptions} == {"309825002"}
