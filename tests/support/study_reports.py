"""Records verdicts at a BatchHarness site, and reads its study reports with Poppler."""

import subprocess
from dataclasses import replace
from datetime import UTC, date, datetime

from sqlalchemy import select

from monai_bundle.diagnoses import Diagnosis
from monai_bundle.inference.screening import ScreeningScores
from storage.dicom import rejection_note
from storage.domain.dicom_entities import Eye, PatientIdentity
from storage.domain.review import CaseGrading, EyeGrading, Grade, Outcome, Role, User
from storage.domain.study_report import Assessment, EyeFindings, ReportContent, ReportStatus, ReportVersion
from storage.models.screening import Case
from storage.repositories.review.verdicts import compute_case_revision, record_verdict
from tests.support.fake_pipeline import CONSTANT_FINDINGS

REVIEWER = User("ann", "Reviewer ANN", frozenset({Role.REVIEWER}))
DISEASED_FINDINGS = replace(CONSTANT_FINDINGS, scores=ScreeningScores({Diagnosis.REFERABLE: 0.97}))


def create_grading(right_grade=Grade.NONE, outcome=Outcome.ROUTINE_RECALL, note="", **right_eye_options):
    eyes = EyeGrading(Eye.RIGHT, right_grade, **right_eye_options), EyeGrading(Eye.LEFT, Grade.NONE)
    return CaseGrading(eyes, outcome, note)


def create_report_version(status=ReportStatus.FINAL, **content_values):
    """Create the first version of an automated report. `content_values` replace fields of its ReportContent."""
    eyes = tuple(EyeFindings(eye, Assessment.NOT_REFERABLE, (), ("No referable disease detected",)) for eye in Eye)
    patient = PatientIdentity("HOSP", "ID-001", "Test^Patient", "19600102")
    content = ReportContent(
        patient, "1.2.3", "ACC001", date(2026, 3, 4), status, "A conclusion.", "An action", eyes=eyes
    )
    return ReportVersion(1, "1.2.3.4", status, datetime(2026, 3, 5, tzinfo=UTC), replace(content, **content_values))


def submit_grading(harness, grading, study_uid=None):
    """Record a final verdict on the case of `study_uid`, or on the only case."""
    with harness.context.store.begin_write() as unit:
        case = unit.session.scalars(select(Case).filter_by(**({"study_uid": study_uid} if study_uid else {}))).one()
        revision = compute_case_revision(unit, case)
        record_verdict(unit, case, REVIEWER, grading, expected_revision=revision, requires_second_reading=False)


def list_pdf_instances(instances):
    """Return the Encapsulated PDFs among `instances`, in order of version."""
    return sorted((item for item in instances if item.Modality == "DOC"), key=lambda item: item.InstanceNumber)


def list_rejected_uids(instances):
    """Return the SOP Instance UIDs that the rejection notes among `instances` reference, with repetitions."""
    return sorted(uid for instance in instances for uid in rejection_note.list_rejected_uids(instance))


def run_poppler(program, pdf, *options):
    """Return the standard output of a Poppler program that reads `pdf` from standard input."""
    return subprocess.run([program, *options], input=pdf, capture_output=True, check=True).stdout


def read_pdf_text(pdf):
    """Return the text of a PDF or an Encapsulated PDF dataset, with each run of white space as one space."""
    content = pdf if isinstance(pdf, bytes) else pdf.EncapsulatedDocument
    return " ".join(run_poppler("pdftotext", content, "-raw", "-", "-").decode().split())
