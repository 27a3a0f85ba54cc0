"""A site with an in-memory PACS, an adjustable clock and crash injection, and no model."""

from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from itertools import count

from daemon.batch.runner import BatchRunner
from daemon.compute.pipeline import AnalysisPipeline
from daemon.context import create_site_context
from daemon.errors import PacsRequestError
from daemon.ingest.decoding import decode_image
from daemon.settings import Settings
from daemon.triage.thresholds import resolve_site_thresholds
from monai_bundle.manifest import resolve_bundle
from storage.clock import get_utc_now
from storage.database.engine import Database
from storage.maintenance.restore import restore_backup
from tests.support.fake_pipeline import FakeWorkerPool
from tests.support.memory_pacs import MEMORY_PACS_SECTION, MemoryPacs

UNGRADABLE_SIDE_PIXELS = 208
"""An image with this many rows is found ungradable."""


class SimulatedCrash(BaseException):
    """The death of the process. No handler of the daemon catches it."""


class GradingWorkerPool(FakeWorkerPool):
    def _analyze_image(self, image):
        analysis = super()._analyze_image(image)
        if isinstance(analysis, Exception) or len(decode_image(image)) != UNGRADABLE_SIDE_PIXELS:
            return analysis
        return replace(analysis, findings=replace(analysis.findings, quality_defect="too dark"))


class SimulatedSite:
    """`create_database_url` returns the URL of an empty database, or None for SQLite."""

    def __init__(self, directory, create_database_url):
        self.directory = directory
        self.pacs = MemoryPacs()
        self.pacs.before_request = self._handle_request
        self.pacs.after_store = lambda _: self._pass_crash_point()
        self.clock_offset = timedelta()
        self.refused_patient_ids = set()
        self.on_store = lambda dataset: None
        self._create_database_url = create_database_url
        self._archive_indexes = count()
        self._remaining_crash_points = None
        self._bundle = resolve_bundle(None)
        self._open_site(self._create_settings())

    def close(self):
        self.context.database.close()

    def get_time(self):
        return get_utc_now() + self.clock_offset

    def create_runner(self):
        return BatchRunner(self.context, create_pipeline=self._create_pipeline)

    @contextmanager
    def crash_after(self, crash_point_count):
        """Crash at a later PACS request, PACS response or commit. After that, each of them fails too."""
        self._remaining_crash_points = crash_point_count
        try:
            yield
        except SimulatedCrash:
            pass
        finally:
            self._remaining_crash_points = None

    def restore(self, backup_directory):
        """Abandon the archive and the database, and restore the backup into new ones."""
        self.close()
        settings = self._create_settings()
        with closing(Database(settings.archive.path, settings.archive.database, is_restore_target=True)) as database:
            store = create_site_context(settings, database, self.get_time).store
            assert restore_backup(backup_directory, store, "engineer").errors == []
        self._open_site(settings)

    def _create_settings(self):
        archive_directory = self.directory / f"archive-{next(self._archive_indexes)}"
        return Settings.model_validate(
            {
                "archive": {"path": archive_directory, "database": self._create_database_url()},
                # With one association, sending follows analysis, so the order of crash points is reproducible.
                "pacs": [MEMORY_PACS_SECTION | {"associations": 1}],
                "triage": {"calibrated_for": self._bundle.version, "calibrated_cameras": [""]},
            }
        )

    def _open_site(self, settings):
        database = Database(settings.archive.path, settings.archive.database)
        begin_transaction = database.begin_transaction

        @contextmanager
        def begin_crashing_transaction():
            with begin_transaction() as session:
                yield session
                self._pass_crash_point()

        database.begin_transaction = begin_crashing_transaction
        self.context = create_site_context(settings, database, self.get_time)

    def _create_pipeline(self, _compute_settings, triage_settings, _photograph_count):
        thresholds = resolve_site_thresholds(self._bundle, triage_settings)
        return AnalysisPipeline(GradingWorkerPool(self._bundle.version), thresholds)

    def _handle_request(self, service, request):
        if service == "find":  # A query changes nothing, so a crash there equals one at the next crash point.
            return
        self._pass_crash_point()
        if service == "store":
            if request.PatientID in self.refused_patient_ids:
                raise PacsRequestError("The PACS refused an instance (status 0xA778).")
            self.on_store(request)

    def _pass_crash_point(self):
        if self._remaining_crash_points is not None:
            self._remaining_crash_points -= 1
            if self._remaining_crash_points < 0:
                raise SimulatedCrash
