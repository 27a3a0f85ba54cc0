"""Runs the service until SIGTERM or SIGINT: the scheduler, the review site and the watchdog."""

import faulthandler
import logging
import signal
import threading

from daemon.context import SiteContext, open_bundle, open_site_exclusively
from daemon.monitoring.alerts import run_alert_dispatcher
from daemon.monitoring.endpoints import HealthMonitor, create_monitoring_router
from daemon.monitoring.notifications import send_run_summary
from daemon.monitoring.run_summary import build_run_summary
from daemon.monitoring.systemd import notify_systemd, run_watchdog_loop
from daemon.review.server import run_review_site
from daemon.service.arrivals import run_arrival_worker
from daemon.service.scheduler import run_scheduler
from daemon.settings import Settings
from daemon.triage.thresholds import resolve_site_thresholds
from storage.domain.events import SYSTEM_ACTOR
from storage.errors import StorageError
from storage.maintenance.retention import prune_sources

logger = logging.getLogger(__name__)


def run_service(settings: Settings) -> None:
    # The watchdog's SIGABRT then prints the stack of each thread.
    faulthandler.enable()
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    bundle = open_bundle(settings.compute)
    logger.info("Bundle %s, with %s.", bundle.version, resolve_site_thresholds(bundle, settings.triage))
    with (
        open_site_exclusively(settings) as context,
        run_alert_dispatcher(context),
        run_arrival_worker(context),
        run_scheduler(context, stop_event, lambda _: run_post_batch_tasks(context)) as scheduler,
    ):
        monitor = HealthMonitor(context, bundle.version, scheduler.get_stalled_seconds)
        with run_review_site(context, [create_monitoring_router(monitor)]) as url:
            logger.info("The review site is at %s.", url)
            notify_systemd("READY=1", "STATUS=Running.")
            run_watchdog_loop(monitor.is_stalled, stop_event)
            notify_systemd("STOPPING=1", "STATUS=Finishing the photographs in progress.")
    logger.info("Stopped.")


def run_post_batch_tasks(context: SiteContext) -> None:
    """Publish the run summary and prune expired sources. A failure of either is logged, and does not skip the other."""
    for task in (_publish_run_summary, _prune_expired_sources):
        try:
            task(context)
        except (StorageError, OSError) as error:
            logger.error("%s", error)


def _publish_run_summary(context: SiteContext) -> None:
    monitoring_settings = context.settings.monitoring
    summary = build_run_summary(context, context.clock())
    logger.info("%s", summary.title, extra={"fields": summary.counts})
    for warning in summary.warnings:
        logger.warning("%s", warning)
    if summary.warnings or not monitoring_settings.notify_on_warnings_only:
        for error_message in send_run_summary(summary, monitoring_settings):
            logger.error("%s", error_message)


def _prune_expired_sources(context: SiteContext) -> None:
    if retention_days := context.settings.archive.source_retention_days:
        pruned_count = prune_sources(context.database, retention_days, context.clock(), SYSTEM_ACTOR)
        logger.info("Removed %d cached photographs.", pruned_count)
