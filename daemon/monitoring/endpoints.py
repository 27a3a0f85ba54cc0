"""The /health and /metrics endpoints. They are unauthenticated, so they expose no patient data."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.metadata import version
from typing import override

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from daemon.context import SiteContext
from daemon.monitoring.metrics import collect_metrics
from storage.errors import StorageError

logger = logging.getLogger(__name__)


class HealthMonitor(Collector):
    """Serve both endpoints, and act as the Prometheus collector of the `fundusd_*` metrics."""

    def __init__(self, context: SiteContext, bundle_version: str, get_stalled_seconds: Callable[[], float]) -> None:
        self._context = context
        self._bundle_version = bundle_version
        self._get_stalled_seconds = get_stalled_seconds
        self._start_time = context.clock()

    def is_stalled(self) -> bool:
        return self._get_stalled_seconds() > self._context.settings.monitoring.stall_minutes * 60

    def get_health_response(self) -> Response:
        """Return 200 or 503. External monitors may match the `status` strings, so they must not be reworded."""
        try:
            self._context.database.check_connection()
        except StorageError:
            return JSONResponse({"status": "the ledger cannot be read"}, 503)
        if self.is_stalled():
            return JSONResponse({"status": "the batch is stuck"}, 503)
        return JSONResponse({"status": "ok"})

    def get_metrics_response(self) -> Response:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
        except (StorageError, OSError) as error:
            logger.error("Metrics collection failed: %s", error)
            return Response("The database or the archive cannot be read.\n", 503, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @override
    def collect(self) -> Iterator[Metric]:
        metrics = collect_metrics(self._context, self._context.clock(), self._start_time)
        versions = {"version": version("fundusd"), "bundle": self._bundle_version}
        yield InfoMetricFamily("fundusd", "Versions of fundusd and of the active bundle.", versions)
        photograph_gauge = GaugeMetricFamily("fundusd_photographs", "Photographs by state.", labels=["state"])
        for state, photograph_count in asdict(metrics.photograph_counts).items():
            photograph_gauge.add_metric([state], photograph_count)
        yield photograph_gauge
        queue = metrics.queue
        urgent_queue = metrics.urgent_queue
        urgent_limit_seconds = self._context.settings.monitoring.urgent_hours * 3600
        tier = metrics.sight_threatening_queue
        tier_limit_seconds = self._context.settings.monitoring.sight_threatening_hours * 3600
        tier_overdue_seconds = max(tier.longest_wait_seconds - tier_limit_seconds, 0)
        for name, description, value in (
            ("fundusd_sight_threatening_cases", "Queued cases in the sight-threatening tier.", tier.case_count),
            ("fundusd_sight_threatening_overdue_seconds", "Time past that tier's deadline.", tier_overdue_seconds),
            ("fundusd_unacknowledged_referrals", "Open urgent referrals.", metrics.unacknowledged_referral_count),
            ("fundusd_queue_cases", "Cases waiting for review.", queue.case_count),
            ("fundusd_queue_wait_seconds", "Longest wait of a queued case.", queue.longest_wait_seconds),
            ("fundusd_urgent_cases", "Queued cases with signs of disease.", urgent_queue.case_count),
            ("fundusd_urgent_wait_seconds", "Longest wait of an urgent case.", urgent_queue.longest_wait_seconds),
            ("fundusd_urgent_wait_limit_seconds", "monitoring.urgent_hours, in seconds.", urgent_limit_seconds),
            ("fundusd_night_overdue_seconds", "Time since an error-free batch run was due.", metrics.overdue_seconds),
            ("fundusd_batch_stalled_seconds", "Time since the running batch progressed.", self._get_stalled_seconds()),
            ("fundusd_disk_free_bytes", "Free space on the archive's file system.", metrics.disk_free_bytes),
            ("fundusd_disk_size_bytes", "Size of the archive's file system.", metrics.disk_size_bytes),
        ):
            yield GaugeMetricFamily(name, description, value)


def create_monitoring_router(monitor: HealthMonitor) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    router.get("/health")(monitor.get_health_response)
    router.get("/metrics")(monitor.get_metrics_response)
    return router
