"""Renders one version of a report, and writes it to the archive as an Encapsulated PDF."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from daemon.context import SiteContext
from daemon.delivery.verdict_reports import build_source_header
from daemon.errors import UnreadableError
from daemon.imaging.illustration import Illustration, draw_illustration
from daemon.reporting.pdf import render_report_pdf
from daemon.settings.review import UNSTATED_ORGANISATION
from storage.archive import Archive
from storage.dicom.common import encode_dataset
from storage.dicom.encapsulated_pdf import create_encapsulated_pdf
from storage.domain.artifacts import ArchivedFile, ArtifactName, ResultArtifact
from storage.domain.states import PhotographState
from storage.domain.study_report import EyeFindings, ReportVersion
from storage.domain.verdict_report import ReportedPhotograph
from storage.errors import FileIntegrityError
from storage.models.reporting import StudyReport
from storage.models.screening import Case
from storage.repositories.verdict_reports import build_reported_photograph

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportDraft:
    """What rendering needs from the database."""

    case_id: int
    version: ReportVersion
    reference_photograph: ReportedPhotograph
    """Supplies the report's patient and study attributes, its archive directory and its destination."""
    files_by_photograph_id: Mapping[int, Mapping[str, ArchivedFile]]
    replaced_uid: str | None
    """The SOP Instance UID of the previous version."""


def load_report_draft(case: Case, version: ReportVersion, previous: StudyReport | None) -> ReportDraft:
    reference = min(case.photographs, key=lambda photograph: photograph.state == PhotographState.SKIPPED)
    result_id_by_photograph_id = {findings.photograph_id: findings.result_id for findings in version.content.eyes}
    return ReportDraft(
        case_id=case.id,
        version=version,
        reference_photograph=build_reported_photograph(reference),
        files_by_photograph_id={
            photograph.id: photograph.get_files(result_id_by_photograph_id.get(photograph.id))
            for photograph in case.photographs
        },
        replaced_uid=previous.uid if previous else None,
    )


def write_report_document(context: SiteContext, draft: ReportDraft) -> ResultArtifact:
    """Archive the Encapsulated PDF. With `report.pdf` false, it is only the source of the messages' attachment."""
    settings = context.settings
    version = draft.version
    timezone = settings.schedule.effective_timezone
    illustrations = {
        findings.photograph_id: illustration
        for findings in version.content.eyes
        if findings.photograph_id
        and (illustration := _draw_eye(context.archive, findings, draft.files_by_photograph_id[findings.photograph_id]))
    }
    organisation = settings.review.organisation.replace(UNSTATED_ORGANISATION, "")
    pdf = render_report_pdf(version, illustrations, settings.report, organisation, timezone)
    study_header = build_source_header(context.archive, draft.reference_photograph)
    dataset = create_encapsulated_pdf(study_header, version, pdf, draft.replaced_uid, timezone)
    # A photograph can move to another case, whose versions have the same numbers.
    file_name = f"study-report-{draft.case_id}-{version.number}.dcm"
    archived_file = context.archive.write_file(draft.reference_photograph.id, file_name, encode_dataset(dataset))
    return ResultArtifact(ArtifactName.STUDY_REPORT, archived_file, version.uid if settings.report.pdf else None)


def _draw_eye(archive: Archive, findings: EyeFindings, files: Mapping[str, ArchivedFile]) -> Illustration | None:
    """Return None if the photograph is pruned or unreadable. The conclusion is reported regardless."""
    if ArtifactName.SOURCE not in files:
        return None
    segmentation = files.get(ArtifactName.SEGMENTATION) if findings.outlined_labels else None
    try:
        seg_content = archive.read_file(segmentation) if segmentation else None
        return draw_illustration(archive.read_file(files[ArtifactName.SOURCE]), seg_content, findings.outlined_labels)
    except (FileIntegrityError, UnreadableError) as error:
        logger.warning("The report cannot show photograph %s: %s", findings.photograph_id, error)
        return None
