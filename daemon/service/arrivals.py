"""Analyses photographs on arrival while the service runs. Whatever fails here stays pending for the batch."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, timedelta

from daemon.batch.arrival_runner import ArrivalRunner, PollState
from daemon.batch.reservations import reserve_photographs
from daemon.batch.runner import PipelineFactory
from daemon.compute.pipeline import AnalysisJob, AnalysisPipeline, create_pipeline
from daemon.context import SiteContext
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, create_study, encode_jpeg, load_retina_image
from daemon.errors import EXPECTED_ERRORS
from daemon.ingest.source import validate_source
from storage.domain.dicom_entities import Eye
from storage.domain.work_items import PendingPhotograph
from storage.repositories.arrivals import list_pending_arrivals
from storage.repositories.unit_of_work import UnitOfWork

IDLE_INTERVAL_SECONDS = 0.2
RETRY_DELAY_SECONDS = 30
MAX_CANDIDATE_COUNT = 50
POLL_RETRY_DELAY = timedelta(minutes=1)

logger = logging.getLogger(__name__)


class ArrivalWorker:
    """Keeps one local worker process warm. It makes no PACS request, so neither a batch nor an outage blocks it."""

    def __init__(self, context: SiteContext, create_pipeline: PipelineFactory = create_pipeline) -> None:
        self._context = context
        self._create_pipeline = create_pipeline
        self._unusable_ids: set[int] = set()

    def run(self, stop_event: threading.Event) -> None:
        """Analyse arrivals until `stop_event` is set. After an error, the worker process is replaced."""
        settings = self._context.settings
        local_compute = settings.compute.model_copy(update={"scheduler": None})
        while not stop_event.is_set():
            try:
                with self._create_pipeline(local_compute, settings.triage, 1) as pipeline:
                    _warm_up_pipeline(pipeline)
                    logger.info("The arrival worker is ready.")
                    while not stop_event.is_set():
                        if not self.analyse_next_photograph(pipeline):
                            stop_event.wait(IDLE_INTERVAL_SECONDS)
            except EXPECTED_ERRORS as error:
                logger.error("Analysis on arrival failed, and resumes in %d s: %s", RETRY_DELAY_SECONDS, error)
            except Exception:
                logger.exception("Analysis on arrival failed, and resumes in %d s.", RETRY_DELAY_SECONDS)
            stop_event.wait(RETRY_DELAY_SECONDS)

    def analyse_next_photograph(self, pipeline: AnalysisPipeline) -> bool:
        """Return False if no arrival is pending."""
        with reserve_photographs(self._context, self._list_candidates, limit=1) as photographs:
            for photograph in photographs:
                if not ArrivalRunner(self._context).analyse_archived_photograph(photograph, pipeline):
                    self._unusable_ids.add(photograph.id)
        return bool(photographs)

    def _list_candidates(self, unit: UnitOfWork) -> list[PendingPhotograph]:
        pacs_names = [pacs.name for pacs in self._context.settings.pacs]
        photographs = list_pending_arrivals(unit, pacs_names, MAX_CANDIDATE_COUNT + len(self._unusable_ids))
        return [photograph for photograph in photographs if photograph.id not in self._unusable_ids]


class ArrivalPoller:
    """Queries each PACS in clinic hours. It runs on the scheduler's thread, so it adds no concurrent association."""

    def __init__(self, context: SiteContext) -> None:
        self._context = context
        self._state = PollState(date.min)
        self._last_poll_time = context.clock()
        self._delay = timedelta()

    def is_due(self) -> bool:
        settings = self._context.settings
        now = self._context.clock()
        return (
            bool(settings.arrivals.enabled and settings.arrivals.poll_seconds)
            and settings.arrivals.is_clinic_open(now.astimezone(settings.schedule.effective_timezone))
            and not self._last_poll_time <= now < self._last_poll_time + self._delay
        )

    def poll_pacs(self, runner: ArrivalRunner) -> None:
        """Poll once. After an error, the next poll is delayed by at least POLL_RETRY_DELAY."""
        settings = self._context.settings
        interval = timedelta(seconds=settings.arrivals.poll_seconds or 0)
        self._last_poll_time = self._context.clock()
        self._delay = max(interval, POLL_RETRY_DELAY)
        today = settings.schedule.get_local_date(self._last_poll_time)
        if self._state.day != today:
            self._state = PollState(today)
        runner.poll_studies(self._state)
        if not runner.run_state.errors:
            self._delay = interval


@contextmanager
def run_arrival_worker(context: SiteContext, create_pipeline: PipelineFactory = create_pipeline) -> Iterator[None]:
    """Run the worker on a thread, if the site has cameras or polls. On exit, finish the photograph in progress."""
    if not context.settings.analyses_on_arrival:
        yield
        return
    stop_event = threading.Event()
    thread = threading.Thread(target=ArrivalWorker(context, create_pipeline).run, args=(stop_event,), name="arrivals")
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _warm_up_pipeline(pipeline: AnalysisPipeline) -> None:
    """Analyse the sample photograph, which starts the process, compiles the models and imports the result builders."""
    jpeg_bytes = encode_jpeg(load_retina_image(Eye.LEFT))
    source = validate_source(
        create_ophthalmic_photograph(jpeg_bytes, create_study(0, "Sample", date.today()), Eye.LEFT)
    )
    list(pipeline.process_jobs([AnalysisJob(None, source.header, source.image)]))
