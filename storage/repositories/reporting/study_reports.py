"""The versions of each case's report. `UnitOfWork.record_event` marks the cases whose report may be out of date."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import select

from storage.domain.artifacts import ResultArtifact
from storage.domain.events import EventType
from storage.domain.states import DeliveryState, Remediation
from storage.domain.study_report import ReportStatus, ReportVersion
from storage.models.reporting import StudyReport
from storage.models.screening import Case, Photograph
from storage.repositories.transitions import attach_artifact, update_photograph
from storage.repositories.unit_of_work import UnitOfWork
from storage.repositories.withdrawal import withdraw_file, withdraw_orphaned_results


def list_report_due_case_ids(unit: UnitOfWork, due_by: datetime | None) -> list[int]:
    """Return the cases whose report must be checked. With `due_by` None, deferred checks are included."""
    condition = Case.report_due_at <= due_by if due_by else Case.report_due_at.is_not(None)
    return sorted(unit.session.scalars(select(Case.id).where(condition)))


def set_report_due_time(unit: UnitOfWork, case_id: int, due_at: datetime | None) -> None:
    """Schedule the next check of the case's report, or with None record that it is up to date."""
    if case := unit.session.get(Case, case_id):
        case.report_due_at = due_at


def list_study_reports(unit: UnitOfWork, case_id: int) -> Sequence[StudyReport]:
    """Return the versions of the case's report, oldest first."""
    return unit.session.scalars(select(StudyReport).filter_by(case_id=case_id).order_by(StudyReport.id)).all()


def record_study_report(
    unit: UnitOfWork, photograph_id: int, version: ReportVersion, document: ResultArtifact
) -> StudyReport:
    """Store a version, enqueue its `document`, and withdraw the documents of earlier versions."""
    is_routine = version.status in (ReportStatus.PRELIMINARY, ReportStatus.FINAL)
    remediation = Remediation.REJECT_OUTDATED if is_routine else Remediation.REJECT_INCORRECT
    reason = f"version {version.number}, {version.status}"
    with update_photograph(unit, photograph_id, EventType.ENQUEUED, reason, artifact_name=document.name) as photograph:
        case = photograph.case
        for file in (earlier_report.file for earlier_report in list_study_reports(unit, case.id)):
            if file.delivery_state not in (None, DeliveryState.WITHDRAWN):
                with update_photograph(unit, file.photograph_id, EventType.REPLACED, artifact_name=file.name):
                    withdraw_file(file, remediation)
        report = StudyReport(
            case_id=case.id,
            patient_id=case.patient_id,
            file=attach_artifact(photograph, document),
            number=version.number,
            uid=version.uid,
            status=version.status,
            issued_at=version.issued_at,
            content=version.content,
        )
        unit.session.add(report)
        unit.session.flush()
        return report


def is_report_check_due(unit: UnitOfWork, photograph_id: int) -> bool:
    """Return True if the photograph's case has changed, so that its report must be checked before it is sent."""
    due_at = unit.session.get_one(Photograph, photograph_id).case.report_due_at
    return due_at is not None and due_at <= unit.now


def request_report_check(unit: UnitOfWork, photograph_id: int) -> None:
    """Schedule a check of the photograph's case, which replaces a damaged report by a new version."""
    unit.session.get_one(Photograph, photograph_id).case.report_due_at = unit.now


def withdraw_deleted_case(unit: UnitOfWork, case_id: int) -> None:
    """Withdraw the results of a case that its PACS no longer lists, so that a withdrawal replaces its report."""
    for photograph in unit.session.get_one(Case, case_id).photographs:
        if photograph.current_result:
            withdraw_orphaned_results(unit, photograph.id)
