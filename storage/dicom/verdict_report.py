"""The verified structured report of a reviewer's verdict on a study."""

from collections.abc import Iterator, Sequence
from datetime import UTC
from typing import Any

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import ComprehensiveSRStorage

from storage.dicom import codes
from storage.dicom.common import (
    PRODUCT_NAME,
    SeriesNumber,
    build_series_arguments,
    copy_patient_and_study,
    create_dataset,
    create_placeholder_source,
    encode_person_name,
    get_laterality,
)
from storage.dicom.replacement import derive_series_uid
from storage.domain.review import EyeGrading, Grade
from storage.domain.verdict_report import VerdictReport


def create_verdict_report(
    report: VerdictReport, study_header: Dataset, photograph_headers: Sequence[Dataset], organisation: str
) -> Dataset:
    """Create the SR document. It covers both eyes, and so has no laterality attribute.

    Args:
        study_header: Supplies the patient and study attributes.
        photograph_headers: The photographs to reference.
        organisation: The Verifying Organization.
    """
    root_container = sr.ContainerContentItem(codes.SCREENING_VERDICT)
    root_container.ContentSequence = sr.ContentSequence(list(_iterate_content_items(report, photograph_headers)))
    evidence = [create_placeholder_source(header, header.SOPClassUID) for header in photograph_headers]
    series_arguments: dict[str, Any] = build_series_arguments(SeriesNumber.VERDICT_REPORT) | {
        "sop_instance_uid": report.report_uid,
        "series_instance_uid": derive_series_uid(report.report_uid),
    }
    replaced_uid = report.replaced_report_uid
    document = sr.ComprehensiveSR(
        evidence or [create_placeholder_source(study_header)],
        root_container,
        is_complete=True,
        is_final=True,
        is_verified=True,
        verifying_observer_name=encode_person_name(report.reviewer_full_name),
        verifying_organization=organisation,
        previous_versions=[_create_predecessor_reference(study_header, replaced_uid)] if replaced_uid else None,
        record_evidence=False,
        series_description=_format_series_description(report),
        **series_arguments,
    )
    copy_patient_and_study(document, study_header)
    document.VerifyingObserverSequence[0].VerificationDateTime = f"{report.created_at.astimezone(UTC):%Y%m%d%H%M%S%z}"
    codes.apply_standard_codes(document)
    return document


def _format_series_description(report: VerdictReport) -> str:
    eye_labels = [f", {eye_grading.eye.name.lower()} eye" for eye_grading in report.grading.eyes]
    eye_text = ", both eyes" if len(eye_labels) > 1 else "".join(eye_labels)
    return f"{PRODUCT_NAME} verdict{eye_text} ({'amended' if report.replaced_report_uid else 'reviewed'})"


def _iterate_content_items(report: VerdictReport, photograph_headers: Sequence[Dataset]) -> Iterator[sr.ContentItem]:
    yield _create_code_item(codes.OUTCOME, codes.OUTCOME_CODES[report.grading.outcome])
    yield _create_code_item(codes.READING, codes.READING_CODES[report.reading])
    if recall_months := report.grading.recall_months:
        yield sr.NumContentItem(codes.RECALL_INTERVAL, recall_months, codes.MONTHS_UNIT, relationship_type="CONTAINS")
    for eye_grading in report.grading.eyes:
        container = sr.ContainerContentItem(codes.EYE_CONTAINER_CODES[eye_grading.eye], relationship_type="CONTAINS")
        image_items = [
            _create_image_item(header) for header in photograph_headers if get_laterality(header) == eye_grading.eye
        ]
        container.ContentSequence = sr.ContentSequence([*_iterate_finding_items(eye_grading), *image_items])
        yield container
    yield from (_create_image_item(header) for header in photograph_headers if get_laterality(header) is None)
    if report.grading.note:
        yield sr.TextContentItem(codes.COMMENT, report.grading.note, "CONTAINS")


def _iterate_finding_items(grading: EyeGrading) -> Iterator[sr.ContentItem]:
    yield sr.FindingSite(codes.EYE, laterality=codes.LATERALITY_CODES[grading.eye])
    if grading.english_grade:
        yield _create_code_item(codes.ENGLISH_GRADE, codes.ENGLISH_GRADE_CODES[grading.english_grade])
    else:
        yield _create_code_item(codes.ICDR_GRADE, codes.GRADE_CODES[grading.grade])
    findings = (
        (codes.MACULOPATHY if grading.english_grade else codes.MACULAR_OEDEMA, grading.oedema),
        (codes.GLAUCOMA_SUSPECT, grading.glaucoma_suspect),
        (codes.LASER_SCARS, grading.laser_scars),
    )
    for concept, is_present in findings:
        # A finding is not reported as absent from an ungradable eye.
        if is_present is not None and (is_present or grading.grade != Grade.UNGRADABLE):
            yield _create_code_item(concept, codes.BOOLEAN_CODES[is_present])
    for disease in grading.other_diseases:
        yield _create_code_item(codes.OTHER_DISEASE, codes.OTHER_DISEASE_CODES[disease])
    if grading.visual_acuity:
        yield sr.TextContentItem(codes.VISUAL_ACUITY, grading.visual_acuity, "CONTAINS")
    if grading.segmentation_acceptable is not None:
        yield _create_code_item(codes.SEGMENTATION_ACCEPTABLE, codes.BOOLEAN_CODES[grading.segmentation_acceptable])


def _create_code_item(concept: Code, value: Code) -> sr.CodeContentItem:
    return sr.CodeContentItem(concept, value, "CONTAINS")


def _create_image_item(header: Dataset) -> sr.ImageContentItem:
    return sr.ImageContentItem(
        codes.SOURCE_OF_MEASUREMENT, header.SOPClassUID, header.SOPInstanceUID, relationship_type="CONTAINS"
    )


def _create_predecessor_reference(study_header: Dataset, report_uid: str) -> Dataset:
    return create_dataset(
        StudyInstanceUID=study_header.StudyInstanceUID,
        SeriesInstanceUID=derive_series_uid(report_uid),
        SOPInstanceUID=report_uid,
        SOPClassUID=ComprehensiveSRStorage,
    )
