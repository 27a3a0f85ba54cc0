"""Writes the DICOM structured report of each final verdict, and enqueues it for delivery."""

import logging
import threading

from pydicom import Dataset

from daemon.context import SiteContext
from daemon.errors import UnreadableError
from daemon.ingest.parsing import parse_dicom
from daemon.ingest.validation import REQUIRED_UID_KEYWORDS
from storage.archive import Archive
from storage.dicom.common import create_dataset, encode_dataset
from storage.dicom.patient import apply_patient_identity
from storage.domain.artifacts import build_verdict_report_name
from storage.domain.verdict_report import ReportedPhotograph, VerdictReport
from storage.errors import StorageError
from storage.repositories.verdict_reports import enqueue_verdict_report, list_due_verdict_ids, load_verdict_report

RETRY_INTERVAL_SECONDS = 60
WRITE_DELAY_SECONDS = 2
"""Delay after a verdict, so that the reviewer's next case is served first."""

logger = logging.getLogger(__name__)


class VerdictReportWriter:
    """Runs on its own thread. The database records which reports are due, so a crash after a verdict loses none."""

    def __init__(self, context: SiteContext) -> None:
        self._context = context
        self._wake_event = threading.Event()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="verdict-report-writer")

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Signal that a report has become due."""
        self._wake_event.set()

    def stop(self) -> None:
        self._stop_event.set()
        self.wake()
        self._thread.join()

    def write_due_reports(self) -> None:
        with self._context.store.begin_read() as unit:
            verdict_ids = list_due_verdict_ids(unit)
        for verdict_id in verdict_ids:
            try:
                self._write_report(verdict_id)
            except Exception as error:  # One header that a library rejects must not block the other reports.
                # A library's message may quote the header.
                cause = error if isinstance(error, StorageError) else type(error).__name__
                logger.error("The report of verdict %d was not written, and will be tried again: %s", verdict_id, cause)

    def _run_loop(self) -> None:
        while True:
            self._wake_event.clear()
            try:
                self.write_due_reports()
            except StorageError as error:
                logger.error("%s", error)
            if not self._stop_event.is_set():
                self._wake_event.wait(RETRY_INTERVAL_SECONDS)
            if self._stop_event.wait(WRITE_DELAY_SECONDS):
                return

    def _write_report(self, verdict_id: int) -> None:
        with self._context.store.begin_read() as unit:
            report = load_verdict_report(unit, verdict_id)
        archived_file = None
        if not report.is_enqueued:
            archived_file = self._context.archive.write_file(
                report.reference_photograph.id, build_verdict_report_name(verdict_id), self._encode_report(report)
            )
        with self._context.store.begin_write() as unit:
            enqueue_verdict_report(unit, report, archived_file)

    def _encode_report(self, report: VerdictReport) -> bytes:
        from storage.dicom.verdict_report import create_verdict_report  # highdicom takes a second to import.

        archive = self._context.archive
        study_header = build_source_header(archive, report.reference_photograph)
        # The report cannot reference a photograph whose SOP class is unknown.
        headers = (build_source_header(archive, photograph) for photograph in report.photographs)
        photograph_headers = [header for header in headers if header.SOPClassUID]
        organisation = self._context.settings.review.organisation
        return encode_dataset(create_verdict_report(report, study_header, photograph_headers, organisation))


def build_source_header(archive: Archive, photograph: ReportedPhotograph) -> Dataset:
    """Return the archived header under the current patient, or one built from the database if it is unreadable."""
    study = photograph.study
    header = _read_archived_header(archive, photograph) or create_dataset(
        StudyInstanceUID=study.uid,
        SeriesInstanceUID=photograph.instance.series_uid,
        SOPInstanceUID=photograph.instance.uid,
        SOPClassUID=photograph.instance.sop_class,
        StudyDate=study.date,
    )
    if photograph.is_patient_corrected or "PatientID" not in header:
        apply_patient_identity(header, study.patient, study.accession, photograph.pacs)
    if photograph.laterality:
        header.ImageLaterality = photograph.laterality.value
    return header


def _read_archived_header(archive: Archive, photograph: ReportedPhotograph) -> Dataset | None:
    if photograph.source is None:
        return None
    try:
        header = parse_dicom(archive.read_file(photograph.source))
    except UnreadableError, StorageError:
        return None
    return header if all(header.get(keyword) for keyword in REQUIRED_UID_KEYWORDS) else None
