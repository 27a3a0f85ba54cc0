"""Schedules the service's batch runs with APScheduler. All jobs run on one thread, so runs never overlap."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.schedulers.base import BaseScheduler
from apscheduler.triggers.base import BaseTrigger
from apscheduler.triggers.date import DateTrigger

from daemon.batch.arrival_runner import ArrivalRunner
from daemon.batch.requests import process_request
from daemon.batch.retrieval import SourceRetriever
from daemon.batch.runner import BatchRunner, PipelineFactory
from daemon.compute.pipeline import create_pipeline
from daemon.context import SiteContext
from daemon.delivery.late_commitment import accept_late_commitment_reports
from daemon.pacs.storage_scp import run_storage_scp
from daemon.run_state import BatchRunState
from daemon.service.arrivals import ArrivalPoller
from daemon.settings.schedule import ScheduleSettings
from storage.clock import MAX_CLOCK_ADJUSTMENT
from storage.domain.batch_runs import BatchRequestRecord
from storage.errors import StorageError
from storage.repositories.batch_requests import list_pending_requests
from storage.repositories.batch_runs import find_last_batch_run
from storage.repositories.deliveries import list_priority_deliveries
from storage.repositories.reporting.messages import list_due_message_ids
from storage.repositories.reporting.study_reports import list_report_due_case_ids
from storage.repositories.statistics import has_pending_work

POLL_INTERVAL_SECONDS = 2
FIRST_RETRY_DELAY = timedelta(minutes=5)
MAX_RUN_ATTEMPTS = 7

type RunCallback = Callable[[BatchRunState], object]

logger = logging.getLogger(__name__)


class CrontabTrigger(BaseTrigger):  # type: ignore[misc]  # APScheduler has no type annotations.
    """Fires as Debian's cron does. APScheduler's CronTrigger numbers the weekdays from Monday."""

    def __init__(self, schedule_settings: ScheduleSettings) -> None:
        self._schedule_settings = schedule_settings

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return self._schedule_settings.get_next_fire_time(previous_fire_time or now)


class PollTrigger(BaseTrigger):  # type: ignore[misc]
    """Fires at intervals. IntervalTrigger enumerates each missed interval when the clock jumps ahead."""

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now + timedelta(seconds=POLL_INTERVAL_SECONDS)


class BatchScheduler:
    """Defines the jobs: a crontab job for scheduled runs, date jobs for requests and retries, and a polling job.

    Args:
        on_run_finished: Called after the first attempt of each scheduled run, and after a retry that completes it.
    """

    def __init__(
        self,
        context: SiteContext,
        job_scheduler: BaseScheduler,
        stop_event: threading.Event,
        on_run_finished: RunCallback,
        *,
        create_pipeline: PipelineFactory = create_pipeline,
    ) -> None:
        self._context = context
        self._schedule = context.settings.schedule
        self._job_scheduler = job_scheduler
        self._stop_event = stop_event
        self._on_run_finished = on_run_finished
        self._create_pipeline = create_pipeline
        self._last_start_time = context.clock()
        self._next_priority_delivery_time = context.clock()
        self._last_clock_time = context.clock()
        self._scheduled_request_ids: set[int] = set()
        self._arrival_poller = ArrivalPoller(context)
        self._active_run: BatchRunState | None = None

    def register_jobs(self) -> None:
        """Replace all jobs by the recurring ones, and a retry if the last run was killed or had errors."""
        now = self._context.clock()
        with self._context.store.begin_read() as unit:
            last_run = find_last_batch_run(unit)
        self._last_start_time = min(last_run.started_at, now) if last_run else now
        self._next_priority_delivery_time = now
        self._scheduled_request_ids = set()
        self._job_scheduler.remove_all_jobs()
        # A run that started in the future searched the wrong dates.
        needs_retry = last_run and (last_run.ended_at is None or last_run.counters.errors or last_run.started_at > now)
        # After downtime this time is in the past, and APScheduler coalesces the missed fire times into one run.
        first_fire_time = self._schedule.get_next_fire_time(self._last_start_time)
        # The second instance is for a fire time that falls within the previous run: it waits for the thread.
        self._add_job(
            self._start_scheduled_run, CrontabTrigger(self._schedule), next_run_time=first_fire_time, max_instances=2
        )
        if needs_retry and first_fire_time > now:
            self._add_job(self._retry_scheduled_run, DateTrigger(now), self._last_start_time, 1)
        # Commands run in other processes, and reach the service only through the database.
        self._add_job(self._poll_database, PollTrigger(), next_run_time=now)
        if self._context.settings.arrivals.poll_seconds:
            self._add_job(self._poll_pacs, PollTrigger(), next_run_time=now)

    def check_clock(self) -> None:
        """Register the jobs again if the clock was set back, since APScheduler would wait for their old fire times."""
        now = self._context.clock()
        if now < self._last_clock_time - MAX_CLOCK_ADJUSTMENT:
            logger.warning("The clock was set back from %s to %s.", self._last_clock_time, now)
            self.register_jobs()
        self._last_clock_time = now

    def watch_clock(self) -> None:
        """Call `check_clock` at intervals of the monotonic clock, until the service stops."""
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            self._run_job(self.check_clock)

    def get_stalled_seconds(self) -> float:
        """Return the time since the active run last made progress, or 0 if no run is active."""
        run_state = self._active_run
        return time.monotonic() - run_state.last_progress_time if run_state else 0

    def _add_job(self, function: Callable[..., None], trigger: BaseTrigger, *args: object, **options: object) -> None:
        self._job_scheduler.add_job(
            self._run_job,
            trigger,
            [function, *args],
            name=function.__name__,
            coalesce=True,
            misfire_grace_time=None,
            **options,
        )

    def _run_job(self, function: Callable[..., None], *args: object) -> None:
        try:
            if not self._stop_event.is_set():
                function(*args)
        except StorageError as error:
            logger.error("%s", error)

    def _create_retry_trigger(self, attempt_number: int) -> DateTrigger:
        """Return the trigger for the attempt after `attempt_number`. The delay doubles with each attempt."""
        return DateTrigger(self._context.clock() + FIRST_RETRY_DELAY * 2 ** (attempt_number - 1))

    def _start_scheduled_run(self) -> None:
        # A retry that started after this fire time has already done its work.
        if self._schedule.get_previous_fire_time(self._context.clock()) > self._last_start_time:
            self._attempt_scheduled_run(1)

    def _retry_scheduled_run(self, failed_start_time: datetime, attempt_number: int) -> None:
        # A later scheduled run supersedes the retry.
        if failed_start_time == self._last_start_time:
            self._attempt_scheduled_run(attempt_number)

    def _attempt_scheduled_run(self, attempt_number: int) -> None:
        start_time = self._context.clock()
        if not self._schedule.is_within_run_window(start_time):
            return
        self._last_start_time = start_time
        is_complete = False
        try:
            with self._create_runner(self._schedule.get_next_deadline(start_time)) as runner:
                run_state = runner.run()
            logger.info("%s", run_state)
            with self._context.store.begin_read() as unit:
                is_complete = not (run_state.errors or has_pending_work(unit))
        finally:
            if not is_complete and attempt_number < MAX_RUN_ATTEMPTS:
                trigger = self._create_retry_trigger(attempt_number)
                self._add_job(self._retry_scheduled_run, trigger, start_time, attempt_number + 1)
        if not self._stop_event.is_set() and (attempt_number == 1 or is_complete):
            self._on_run_finished(run_state)

    def _poll_database(self) -> None:
        now = self._context.clock()
        with self._context.store.begin_read() as unit:
            requests = list_pending_requests(unit)
            has_priority_deliveries = now >= self._next_priority_delivery_time and bool(
                list_priority_deliveries(unit, [pacs.name for pacs in self._context.settings.pacs])
            )
            has_due_reports = bool(
                list_report_due_case_ids(unit, now) or list_due_message_ids(unit, self._context.settings.channels, now)
            )
        for request in requests:
            if request.id not in self._scheduled_request_ids:
                self._scheduled_request_ids.add(request.id)
                self._add_job(self._run_request, DateTrigger(self._context.clock()), request, 1)
        if has_priority_deliveries:
            self._next_priority_delivery_time = now + FIRST_RETRY_DELAY
            with self._create_runner(deadline=None) as runner:
                if not runner.send_priority_deliveries().errors:
                    self._next_priority_delivery_time = now
        if has_due_reports:
            with self._create_runner(deadline=None) as runner:
                runner.update_reports()

    def _poll_pacs(self) -> None:
        if self._arrival_poller.is_due():
            runner = ArrivalRunner(self._context, self._stop_event)
            self._active_run = runner.run_state
            try:
                self._arrival_poller.poll_pacs(runner)
            finally:
                self._active_run = None

    def _run_request(self, request: BatchRequestRecord, attempt_number: int) -> None:
        start_time = self._context.clock()
        # Only a request for one accession number is small enough to run in clinic hours.
        if not (request.query.accession or self._schedule.is_within_run_window(start_time)):
            # The offset orders the request after the scheduled run that opens the window.
            trigger = DateTrigger(self._schedule.get_next_fire_time(start_time) + timedelta(seconds=1))
            self._add_job(self._run_request, trigger, request, attempt_number)
            return
        deadline = None if request.query.accession else self._schedule.get_next_deadline(start_time)
        is_finished = False
        try:
            with self._create_runner(deadline) as runner:
                is_finished = process_request(self._context, runner, request.id)
        finally:
            if not is_finished:
                trigger = self._create_retry_trigger(min(attempt_number, MAX_RUN_ATTEMPTS))
                self._add_job(self._run_request, trigger, request, attempt_number + 1)

    @contextmanager
    def _create_runner(self, deadline: datetime | None) -> Iterator[BatchRunner]:
        """Yield a runner whose progress `get_stalled_seconds` reports."""
        runner = BatchRunner(self._context, self._stop_event, deadline, create_pipeline=self._create_pipeline)
        self._active_run = runner.run_state
        try:
            yield runner
        finally:
            self._active_run = None


@contextmanager
def run_scheduler(
    context: SiteContext,
    stop_event: threading.Event,
    on_run_finished: RunCallback,
    *,
    create_pipeline: PipelineFactory = create_pipeline,
) -> Iterator[BatchScheduler]:
    """Run the scheduler, and the storage SCP if it is needed. On exit, set `stop_event` and wait for the active job."""
    settings = context.settings
    executor = ThreadPoolExecutor(max_workers=1)
    job_scheduler = BackgroundScheduler(timezone=UTC, executors={"default": executor})
    scheduler = BatchScheduler(context, job_scheduler, stop_event, on_run_finished, create_pipeline=create_pipeline)
    scheduler.register_jobs()
    with ExitStack() as stack:
        if settings.needs_listener:
            stack.enter_context(accept_late_commitment_reports(context))
            stack.enter_context(run_storage_scp(settings)).push_handler = SourceRetriever(context).store_pushed_instance
        next_fire_time = settings.schedule.get_next_fire_time(context.clock())
        logger.info("The next batch starts at %s.", next_fire_time.astimezone(settings.schedule.effective_timezone))
        job_scheduler.start()
        clock_thread = threading.Thread(target=scheduler.watch_clock, name="clock", daemon=True)
        clock_thread.start()
        try:
            yield scheduler
        finally:
            stop_event.set()
            clock_thread.join()
            # shutdown(wait=True) holds the job store's lock, and so deadlocks with a job that adds its retry.
            job_scheduler.shutdown(wait=False)
            executor.shutdown(wait=True)
