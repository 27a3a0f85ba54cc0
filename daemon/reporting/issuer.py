"""Compares each changed case with its last report, and issues a new version if they differ."""

import logging
import threading
from dataclasses import dataclass
from datetime import timedelta

from pydicom.uid import generate_uid

from daemon.context import SiteContext
from daemon.reporting.content import build_report_content
from daemon.reporting.document import ReportDraft, load_report_draft, write_report_document
from daemon.run_state import BatchRunState
from storage.domain.states import DeliveryState, PhotographState
from storage.domain.study_report import Assessment, ReportContent, ReportStatus, ReportVersion
from storage.errors import FileIntegrityError, StorageError
from storage.models.reporting import StudyReport
from storage.repositories.reporting.messages import enqueue_messages
from storage.repositories.reporting.review_holds import (
    is_review_outstanding,
    list_held_case_ids,
    release_result_files,
    withdraw_rejected_outlines,
)
from storage.repositories.reporting.study_reports import (
    list_report_due_case_ids,
    list_study_reports,
    record_study_report,
    set_report_due_time,
)
from storage.repositories.review.queue import QueueEntry, find_entry
from storage.repositories.unit_of_work import UnitOfWork

RETRY_DELAY = timedelta(minutes=5)
INCOMPLETE_ASSESSMENTS = (Assessment.NOT_PHOTOGRAPHED, Assessment.UNGRADABLE, Assessment.INCONCLUSIVE)

_ISSUE_LOCK = threading.Lock()
"""Two issuers would draft the same version number, and the second would overwrite the first one's file."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportIssuer:
    """The caller must hold the daemon lock."""

    context: SiteContext
    run_state: BatchRunState
    waits_for_retakes: bool

    def issue_due_reports(self, *, ignores_delays: bool) -> set[int]:
        """Bring each changed case up to date, and return the IDs of their photographs.

        Args:
            ignores_delays: Include the cases that await a retake or a retry.
        """
        store = self.context.store
        with store.begin_read() as unit:
            case_ids = list_report_due_case_ids(unit, None if ignores_delays else unit.now)
            if not self.context.settings.report.hold_until_review:
                case_ids = sorted({*case_ids, *list_held_case_ids(unit)})
        photograph_ids: set[int] = set()
        for case_id in case_ids:
            if self.run_state.should_stop():
                break
            try:
                with _ISSUE_LOCK, self.run_state.timer.measure_stage("report"):
                    photograph_ids.update(self._update_case(case_id))
            except Exception as error:  # One case that a library rejects must not block the others.
                # A library's message may quote the patient.
                cause = error if isinstance(error, StorageError) else type(error).__name__
                logger.warning("The report of case %d was not written.", case_id)
                self.run_state.record_error(f"A study's report was not written, and will be tried again: {cause}")
                with store.begin_write() as unit:
                    set_report_due_time(unit, case_id, unit.now + RETRY_DELAY)
        return photograph_ids

    def _update_case(self, case_id: int) -> list[int]:
        with self.context.store.begin_write() as unit:
            entry = find_entry(unit, case_id)
            if entry is None:
                return []
            withdraw_rejected_outlines(unit, entry)
            if not self._is_held(entry):
                release_result_files(unit, entry.case)
            draft = self._prepare_draft(unit, entry)
            photograph_ids = [photograph.id for photograph in entry.case.photographs]
        if draft:
            self._issue_report(draft)
        return photograph_ids

    def _prepare_draft(self, unit: UnitOfWork, entry: QueueEntry) -> ReportDraft | None:
        """Return the next version, or else clear or defer the case's `report_due_at`."""
        settings = self.context.settings
        case = entry.case
        set_report_due_time(unit, case.id, None)
        reports = list_study_reports(unit, case.id)
        previous = reports[-1] if reports else None
        if not (case.photographs and (previous or (settings.has_report_destination and _is_reportable(entry)))):
            return None
        content = build_report_content(unit, entry, settings.follow_up_policy)
        if previous is None and content.base_status == ReportStatus.WITHDRAWN:
            return None
        if previous and previous.content == content and self._is_intact(previous):
            return None
        if not _is_immediate(content, previous):
            if self._is_held(entry) or any(item.state == PhotographState.UNANALYSED for item in case.photographs):
                return None  # The verdict or the analysis marks the case again.
            result_times = [result.created_at for item in case.photographs for result in item.results]
            retake_deadline = max(result_times, default=case.queued_at or unit.now) + timedelta(
                minutes=settings.report.retake_minutes
            )
            is_incomplete = any(findings.assessment in INCOMPLETE_ASSESSMENTS for findings in content.eyes)
            if self.waits_for_retakes and is_incomplete and not content.is_urgent and unit.now < retake_deadline:
                set_report_due_time(unit, case.id, retake_deadline)
                return None
        set_report_due_time(unit, case.id, unit.now)
        earlier_statuses = {report.status for report in reports if report.content.order_id == content.order_id}
        is_correction = content.base_status != ReportStatus.WITHDRAWN and earlier_statuses - {ReportStatus.PRELIMINARY}
        version = ReportVersion(
            number=max((report.number for report in reports), default=0) + 1,
            uid=generate_uid(None),
            status=ReportStatus.CORRECTED if is_correction else content.base_status,
            issued_at=unit.now,
            content=content,
        )
        return load_report_draft(case, version, previous)

    def _issue_report(self, draft: ReportDraft) -> None:
        """Render the draft outside any transaction, and record it unless the case has changed meanwhile."""
        settings = self.context.settings
        document = write_report_document(self.context, draft)
        with self.context.store.begin_write() as unit:
            entry = find_entry(unit, draft.case_id)
            if entry and build_report_content(unit, entry, settings.follow_up_policy) == draft.version.content:
                report = record_study_report(unit, draft.reference_photograph.id, draft.version, document)
                enqueue_messages(unit, report, settings.channels)
                set_report_due_time(unit, draft.case_id, None)

    def _is_held(self, entry: QueueEntry) -> bool:
        return self.context.settings.report.hold_until_review and is_review_outstanding(entry)

    def _is_intact(self, report: StudyReport) -> bool:
        """Return False if the report's file is withdrawn or damaged, so that a new version must replace it."""
        try:
            self.context.archive.read_file(report.file.archived_file)
        except FileIntegrityError:
            return False
        return report.file.delivery_state != DeliveryState.WITHDRAWN


def _is_reportable(entry: QueueEntry) -> bool:
    """Return whether the case gets a first report. Its patient must come from a header or have been reviewed."""
    case = entry.case
    decision_times = [result.created_at for photograph in case.photographs for result in photograph.results]
    if entry.verdict:
        decision_times.append(entry.verdict.created_at)
    if case.reportable_after:
        return any(decision_time > case.reportable_after for decision_time in decision_times)
    return bool(decision_times) or any(photograph.digest for photograph in case.accepted_photographs)


def _is_immediate(content: ReportContent, previous: StudyReport | None) -> bool:
    """Return True for a verdict, and for a change that makes the previous report unsafe to leave in place."""
    if content.author:
        return True
    return previous is not None and (
        content.base_status == ReportStatus.WITHDRAWN
        or content.patient != previous.content.patient
        or previous.content.base_status == ReportStatus.FINAL
        or previous.file.delivery_state == DeliveryState.WITHDRAWN
    )
