"""Helpers for tests of corrections, withdrawals and restores."""

from sqlalchemy import select

from daemon.delivery.verdict_reports import VerdictReportWriter
from storage.dicom.common import SeriesNumber
from storage.dicom.rejection_note import list_rejected_uids
from storage.domain.dicom_entities import Eye
from storage.domain.review import CaseGrading, EyeGrading, Grade, Outcome, Role, User
from storage.models.screening import Case
from storage.repositories.review.verdicts import compute_case_revision, record_verdict


def list_standing_instances(instances):
    """Return what a PACS that follows rejection notes would show."""
    notes = [instance for instance in instances if instance.Modality == "KO"]
    hidden_uids = {uid for note in notes for uid in (note.SOPInstanceUID, *list_rejected_uids(note))}
    return [instance for instance in instances if instance.SOPInstanceUID not in hidden_uids]


def split_verdict_reports(instances):
    """Return the verdict reports, and the other instances."""
    reports = [instance for instance in instances if instance.get("SeriesNumber") == SeriesNumber.VERDICT_REPORT]
    report_uids = {report.SOPInstanceUID for report in reports}
    return reports, [instance for instance in instances if instance.SOPInstanceUID not in report_uids]


def read_rows(harness, column):
    """Return the values of a model's column, in order of ID."""
    with harness.database.open_read_session() as session:
        return list(session.scalars(select(column).order_by(column.class_.id)))


def record_referral(harness, case_id=1):
    """Refer the case, send its verdict report, and return the state of that run."""
    grading = CaseGrading(tuple(EyeGrading(eye, Grade.MODERATE) for eye in Eye), Outcome.REFER, "")
    with harness.context.store.begin_write() as unit:
        case = unit.session.get_one(Case, case_id)
        revision = compute_case_revision(unit, case)
        user = User(name="ann", full_name="Ann", roles=frozenset({Role.REVIEWER}))
        record_verdict(unit, case, user, grading, expected_revision=revision, requires_second_reading=False)
    VerdictReportWriter(harness.context).write_due_reports()
    return harness.create_runner().send_priority_deliveries()
