"""Coded concepts of the DICOM objects. Code values are sent to the PACS, so a released one must stay in them."""

from highdicom.sr import CodedConcept
from pydicom import Dataset
from pydicom.sr.coding import Code

from storage.domain.dicom_entities import Eye
from storage.domain.grading_scales import EnglishGrade, OtherDisease
from storage.domain.review import Grade, Outcome, Reading

PRIVATE_SCHEME = "99FUNDUSD"


def create_code(meaning: str, snomed: str | None = None) -> Code:
    """Return the code of a segment or measurement: SNOMED CT if `snomed` is given, and otherwise a private code.

    The private code value is derived from `meaning`, which is therefore a released identifier.
    """
    if snomed:
        return Code(snomed, "SCT", meaning)
    return Code(meaning.upper().replace(" ", "_"), PRIVATE_SCHEME, meaning)


COMMENT = Code("121106", "DCM", "Comment")
EYE = Code("81745001", "SCT", "Eye")
LATERALITY_CODES = {Eye.RIGHT: Code("24028007", "SCT", "Right"), Eye.LEFT: Code("7771000", "SCT", "Left")}

# Segmentation
ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
ABNORMAL_STRUCTURE = Code("49755003", "SCT", "Morphologically Abnormal Structure")
SPATIAL_CONCEPT = Code("309825002", "SCT", "Spatial and Relational Concept")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")

# Measurement report
DEVICE = Code("121007", "DCM", "Device")
FUNDUS_PHOTOGRAPHY = Code("FUNDUS_PHOTOGRAPHY", PRIVATE_SCHEME, "fundus photography")
INTERVAL_LOWER_BOUND = Code("PREDICTION_INTERVAL_LOWER_BOUND", PRIVATE_SCHEME, "lower bound of 90% prediction interval")
INTERVAL_UPPER_BOUND = Code("PREDICTION_INTERVAL_UPPER_BOUND", PRIVATE_SCHEME, "upper bound of 90% prediction interval")
RATIO_UNIT = Code("{ratio}", "UCUM", "ratio")
COUNT_UNIT = Code("{count}", "UCUM", "count")
PIXELS_UNIT = Code("{pixels}", "UCUM", "pixels")
MICROMETRES_UNIT = Code("um", "UCUM", "micrometer")
DEGREES_UNIT = Code("deg", "UCUM", "degree")
DISC_DIAMETERS_UNIT = Code("{disc_diameters}", "UCUM", "disc diameters")

# Verdict report
SCREENING_VERDICT = Code("EYE_SCREENING_VERDICT", PRIVATE_SCHEME, "eye screening verdict")
OUTCOME = Code("OUTCOME", PRIVATE_SCHEME, "outcome")
READING = Code("READING", PRIVATE_SCHEME, "reading")
ICDR_GRADE = Code("ICDR_GRADE", PRIVATE_SCHEME, "ICDR grade")
MACULAR_OEDEMA = Code("MACULAR_OEDEMA", PRIVATE_SCHEME, "macular oedema")
GLAUCOMA_SUSPECT = Code("GLAUCOMA_SUSPECT", PRIVATE_SCHEME, "glaucoma suspect")
SEGMENTATION_ACCEPTABLE = Code("SEGMENTATION_ACCEPTABLE", PRIVATE_SCHEME, "segmentation acceptable")
ENGLISH_GRADE = Code("NHS_DESP_GRADE", PRIVATE_SCHEME, "NHS DESP retinopathy grade")
MACULOPATHY = Code("MACULOPATHY", PRIVATE_SCHEME, "maculopathy (M1)")
LASER_SCARS = Code("LASER_SCARS", PRIVATE_SCHEME, "laser scars")
OTHER_DISEASE = Code("OTHER_DISEASE", PRIVATE_SCHEME, "other disease")
VISUAL_ACUITY = Code("363983007", "SCT", "Visual acuity")
RECALL_INTERVAL = Code("RECALL_INTERVAL", PRIVATE_SCHEME, "recall interval")
MONTHS_UNIT = Code("mo", "UCUM", "month")
SOURCE_OF_MEASUREMENT = Code("121112", "DCM", "Source of Measurement")
BOOLEAN_CODES = {True: Code("373066001", "SCT", "Yes"), False: Code("373067005", "SCT", "No")}
EYE_CONTAINER_CODES = {
    Eye.RIGHT: Code("RIGHT_EYE", PRIVATE_SCHEME, "right eye"),
    Eye.LEFT: Code("LEFT_EYE", PRIVATE_SCHEME, "left eye"),
}
GRADE_CODES = {
    Grade.NONE: Code("NO_APPARENT_RETINOPATHY", PRIVATE_SCHEME, "No apparent retinopathy"),
    Grade.MILD: Code("MILD_NON-PROLIFERATIVE", PRIVATE_SCHEME, "Mild non-proliferative"),
    Grade.MODERATE: Code("MODERATE_NON-PROLIFERATIVE", PRIVATE_SCHEME, "Moderate non-proliferative"),
    Grade.SEVERE: Code("SEVERE_NON-PROLIFERATIVE", PRIVATE_SCHEME, "Severe non-proliferative"),
    Grade.PROLIFERATIVE: Code("PROLIFERATIVE_RETINOPATHY", PRIVATE_SCHEME, "Proliferative retinopathy"),
    Grade.UNGRADABLE: Code("UNGRADABLE", PRIVATE_SCHEME, "Ungradable"),
}
ENGLISH_GRADE_CODES = {grade: Code(grade.value, PRIVATE_SCHEME, f"{grade}: {grade.label}") for grade in EnglishGrade}
OTHER_DISEASE_CODES = {
    disease: Code(snomed, "SCT", disease.label)
    for disease, snomed in {
        OtherDisease.AGE_RELATED_MACULAR_DEGENERATION: "267718000",
        OtherDisease.CATARACT: "193570009",
        OtherDisease.CHOROIDAL_NAEVUS: "255024002",
        OtherDisease.EPIRETINAL_MEMBRANE: "367649002",
        OtherDisease.HYPERTENSIVE_RETINOPATHY: "6962006",
        OtherDisease.MACULAR_HOLE: "232006002",
        OtherDisease.OPTIC_DISC_SWELLING: "423341008",
        OtherDisease.PATHOLOGICAL_MYOPIA: "32022003",
        OtherDisease.RETINAL_ARTERY_OCCLUSION: "232035005",
        OtherDisease.RETINAL_DETACHMENT: "42059000",
        OtherDisease.RETINAL_VEIN_OCCLUSION: "46085004",
        OtherDisease.OTHER_EYE_DISEASE: "371405004",
    }.items()
}
OUTCOME_CODES = {
    Outcome.ROUTINE_RECALL: Code("ROUTINE_RECALL", PRIVATE_SCHEME, "Routine recall"),
    Outcome.EARLY_RECALL: Code("EARLY_RECALL", PRIVATE_SCHEME, "Early recall"),
    Outcome.RETAKE: Code("RETAKE", PRIVATE_SCHEME, "Retake"),
    Outcome.REFER: Code("REFER", PRIVATE_SCHEME, "Refer"),
    Outcome.URGENT: Code("URGENT", PRIVATE_SCHEME, "Urgent"),
}
READING_CODES = {
    Reading.FIRST: Code("FIRST_READING", PRIVATE_SCHEME, "First reading"),
    Reading.SECOND: Code("SECOND_READING", PRIVATE_SCHEME, "Second reading"),
    Reading.ARBITRATION: Code("ARBITRATION", PRIVATE_SCHEME, "Arbitration"),
    Reading.AMENDMENT: Code("AMENDMENT", PRIVATE_SCHEME, "Amendment"),
}

STANDARD_CODE_BY_PRIVATE_VALUE = {
    FUNDUS_PHOTOGRAPHY.value: Code("20067007", "SCT", "Ocular fundus photography"),
    create_code("vertical cup-to-disc ratio").value: Code("131257", "DCM", "Cup to disc ratio vertical"),
    GRADE_CODES[Grade.MILD].value: Code("312903003", "SCT", "Mild nonproliferative diabetic retinopathy"),
    GRADE_CODES[Grade.MODERATE].value: Code("312904009", "SCT", "Moderate nonproliferative diabetic retinopathy"),
    GRADE_CODES[Grade.SEVERE].value: Code("312905005", "SCT", "Severe nonproliferative diabetic retinopathy"),
    GRADE_CODES[Grade.PROLIFERATIVE].value: Code("59276001", "SCT", "Proliferative diabetic retinopathy"),
}
"""The concepts that have both a released private code and a standard one."""

# Rejection note
REJECTED_FOR_QUALITY = Code("113001", "DCM", "Rejected for Quality Reasons")
REJECTED_FOR_PATIENT_SAFETY = Code("113037", "DCM", "Rejected for Patient Safety Reasons")


def apply_standard_codes(content_item: Dataset) -> None:
    """Replace private codes in an SR content tree by standard ones, and keep each in Equivalent Code Sequence."""
    for keyword in ("ConceptNameCodeSequence", "ConceptCodeSequence"):
        for index, item in enumerate(content_item.get(keyword) or ()):
            code_value = item.get("CodeValue") or item.get("LongCodeValue")
            if item.CodingSchemeDesignator == PRIVATE_SCHEME and code_value in STANDARD_CODE_BY_PRIVATE_VALUE:
                standard_item = CodedConcept.from_code(STANDARD_CODE_BY_PRIVATE_VALUE[code_value])
                standard_item.EquivalentCodeSequence = [item]
                content_item[keyword].value[index] = standard_item
    for child_item in content_item.get("ContentSequence") or ():
        apply_standard_codes(child_item)
