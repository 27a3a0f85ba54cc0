"""The coded observations of a report. HL7 sends each as an OBX segment, and FHIR as an Observation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, tzinfo

from pydicom.sr.coding import Code

from daemon.reporting.wording import describe_reader
from storage.dicom import codes
from storage.domain.dicom_entities import Eye
from storage.domain.review import EyeGrading, Grade
from storage.domain.study_report import Assessment, EyeFindings, ReportContent, ReportStatus, ReportVersion

RETRACTION_CONCLUSION = "This study is no longer filed under this Patient ID. Do not act on its earlier report."
RETRACTION_ACTION = "Check whether this patient has been screened"

SCREENING_PROCEDURE = Code("134395001", "SCT", "Diabetic retinopathy screening")
CONCLUSIONS = Code("55110-1", "LN", "Conclusions")
RECOMMENDATIONS = Code("18783-1", "LN", "Recommendations")
ANNOTATION_COMMENT = Code("48767-8", "LN", "Annotation comment")
FOLLOW_UP_DATE = Code("111054", "DCM", "Recommended Follow-up Date")
READER = Code("READER", codes.PRIVATE_SCHEME, "read by")
ASSESSMENT = Code("ASSESSMENT", codes.PRIVATE_SCHEME, "screening assessment")
FINDINGS = Code("FINDINGS", codes.PRIVATE_SCHEME, "findings")
EYE_SITE_CODES = {
    Eye.RIGHT: Code("18944008", "SCT", "Right eye structure"),
    Eye.LEFT: Code("8966001", "SCT", "Left eye structure"),
}
SEVERITY_CODES = {
    Eye.RIGHT: Code("71491-5", "LN", "Right eye Diabetic retinopathy severity level by Ophthalmoscopy"),
    Eye.LEFT: Code("71490-7", "LN", "Left eye Diabetic retinopathy severity level by Ophthalmoscopy"),
}
SEVERITY_ANSWER_CODES = {
    Grade.NONE: Code("LA18643-9", "LN", "No apparent retinopathy"),
    Grade.MILD: Code("LA18644-7", "LN", "Mild non-proliferative retinopathy"),
    Grade.MODERATE: Code("LA18645-4", "LN", "Moderate non-proliferative retinopathy"),
    Grade.SEVERE: Code("LA18646-2", "LN", "Severe non-proliferative retinopathy"),
    Grade.PROLIFERATIVE: Code("LA18648-8", "LN", "Proliferative retinopathy"),
    Grade.UNGRADABLE: codes.GRADE_CODES[Grade.UNGRADABLE],
}
INTERPRETATION_BY_ASSESSMENT = {
    Assessment.OTHER_FINDING: "A",
    Assessment.REFERABLE: "A",
    Assessment.SIGHT_THREATENING: "AA",
}
"""HL7 table 0078: abnormal, and critically abnormal. Nothing is flagged as normal."""


@dataclass(frozen=True)
class Observation:
    code: Code
    value: Code | date | str
    eye: Eye | None = None
    interpretation: str = ""


def build_retraction(report: ReportVersion) -> ReportVersion:
    """Return a withdrawal of `report` under the same patient, with none of its findings."""
    content = report.content
    retraction_content = ReportContent(
        patient=content.patient,
        study_uid=content.study_uid,
        accession=content.accession,
        study_date=content.study_date,
        base_status=ReportStatus.WITHDRAWN,
        conclusion=RETRACTION_CONCLUSION,
        action=RETRACTION_ACTION,
    )
    return replace(report, status=ReportStatus.WITHDRAWN, content=retraction_content)


def iterate_observations(content: ReportContent, timezone: tzinfo) -> Iterator[Observation]:
    interpretations = (INTERPRETATION_BY_ASSESSMENT.get(findings.assessment, "") for findings in content.eyes)
    interpretation = "AA" if content.is_urgent else max(interpretations, default="")
    yield Observation(CONCLUSIONS, content.conclusion, interpretation=interpretation)
    yield Observation(RECOMMENDATIONS, content.action)
    if content.outcome:
        yield Observation(codes.OUTCOME, codes.OUTCOME_CODES[content.outcome])
    if content.due_date:
        yield Observation(FOLLOW_UP_DATE, content.due_date)
    for findings in content.eyes:
        yield from _iterate_eye_observations(findings)
    yield Observation(READER, describe_reader(content, timezone))
    if content.remarks:
        yield Observation(ANNOTATION_COMMENT, "\n".join(content.remarks))


def _iterate_eye_observations(findings: EyeFindings) -> Iterator[Observation]:
    assessment = findings.assessment
    # The meaning names the eye, because many receivers display neither OBX-4 nor bodySite.
    yield Observation(
        _name_eye(ASSESSMENT, findings),
        Code(assessment.name, codes.PRIVATE_SCHEME, assessment.replace("_", " ").capitalize()),
        findings.eye,
        INTERPRETATION_BY_ASSESSMENT.get(assessment, ""),
    )
    yield Observation(_name_eye(FINDINGS, findings), "\n".join(findings.statements), findings.eye)
    if grading := findings.grading:
        if grading.english_grade is None:
            yield Observation(SEVERITY_CODES[grading.eye], SEVERITY_ANSWER_CODES[grading.grade], grading.eye)
        for code, value in _iterate_graded_values(grading):
            yield Observation(_name_eye(code, findings), value, grading.eye)


def _iterate_graded_values(grading: EyeGrading) -> Iterator[tuple[Code, Code | str]]:
    if grading.english_grade:
        yield codes.ENGLISH_GRADE, codes.ENGLISH_GRADE_CODES[grading.english_grade]
    for code, is_present in (
        (codes.MACULOPATHY if grading.english_grade else codes.MACULAR_OEDEMA, grading.oedema),
        (codes.GLAUCOMA_SUSPECT, grading.glaucoma_suspect),
        (codes.LASER_SCARS, grading.laser_scars),
    ):
        # A finding is not reported as absent from an ungradable eye.
        if is_present or (is_present is False and grading.grade != Grade.UNGRADABLE):
            yield code, codes.BOOLEAN_CODES[is_present]
    for disease in grading.other_diseases:
        yield codes.OTHER_DISEASE, codes.OTHER_DISEASE_CODES[disease]
    if grading.visual_acuity:
        yield codes.VISUAL_ACUITY, grading.visual_acuity


def _name_eye(code: Code, findings: EyeFindings) -> Code:
    return Code(code.value, code.scheme_designator, f"{findings.title}: {code.meaning}")
