"""Verdicts whose DICOM structured report has not yet been enqueued for delivery."""

from sqlalchemy import select, update

from storage.domain.artifacts import ArchivedFile, ArtifactName, ResultArtifact, build_verdict_report_name
from storage.domain.states import PhotographState
from storage.domain.verdict_report import ReportedPhotograph, VerdictReport
from storage.models.review import Verdict
from storage.models.screening import File, Photograph
from storage.repositories.deliveries import enqueue_artifact
from storage.repositories.unit_of_work import UnitOfWork


def list_due_verdict_ids(unit: UnitOfWork) -> list[int]:
    return list(unit.session.scalars(select(Verdict.id).filter_by(report_due=True).order_by(Verdict.id)))


def load_verdict_report(unit: UnitOfWork, verdict_id: int) -> VerdictReport:
    verdict = unit.session.get_one(Verdict, verdict_id)
    report_uid = str(verdict.report_uid)
    select_previous_uid = (
        select(Verdict.report_uid)
        .where(Verdict.case_id == verdict.case_id, Verdict.id < verdict_id, Verdict.report_uid.is_not(None))
        .where(Verdict.withdrawn_at.is_(None))
        .order_by(Verdict.id.desc())
        .limit(1)
    )
    reference_photograph = min(
        verdict.case.photographs, key=lambda candidate: candidate.state == PhotographState.SKIPPED
    )
    return VerdictReport(
        verdict_id=verdict_id,
        report_uid=report_uid,
        replaced_report_uid=unit.session.scalar(select_previous_uid),
        created_at=verdict.created_at,
        reviewer_name=verdict.reviewer_name,
        reviewer_full_name=verdict.full_name,
        reading=verdict.reading,
        grading=verdict.grading,
        reference_photograph=build_reported_photograph(reference_photograph),
        photographs=tuple(map(build_reported_photograph, verdict.case.accepted_photographs)),
        is_enqueued=unit.session.scalar(select(File.id).filter_by(sop_uid=report_uid)) is not None,
    )


def enqueue_verdict_report(unit: UnitOfWork, report: VerdictReport, archived_file: ArchivedFile | None) -> None:
    """Enqueue the report for delivery, and clear the verdict's `report_due`.

    Args:
        archived_file: None if `report.is_enqueued`.
    """
    if archived_file and not unit.session.get_one(Verdict, report.verdict_id).withdrawn_at:
        artifact = ResultArtifact(build_verdict_report_name(report.verdict_id), archived_file, report.report_uid)
        enqueue_artifact(unit, report.reference_photograph.id, artifact, report.reviewer_name)
    unit.session.execute(update(Verdict).filter_by(id=report.verdict_id).values(report_due=False))


def build_reported_photograph(photograph: Photograph) -> ReportedPhotograph:
    return ReportedPhotograph(
        id=photograph.id,
        pacs=photograph.pacs,
        instance=photograph.instance,
        study=photograph.case.study,
        is_patient_corrected=photograph.case.corrected,
        laterality=photograph.laterality,
        source=photograph.current_files.get(ArtifactName.SOURCE),
    )
