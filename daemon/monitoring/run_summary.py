"""Summarise the last batch run, the pending work and the conditions that need an operator's attention."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise

from daemon.context import SiteContext
from daemon.monitoring.drift import detect_drift, load_camera_histories
from daemon.monitoring.exclusions import build_exclusion_report
from daemon.monitoring.metrics import MetricsSnapshot, collect_metrics
from daemon.settings import Settings
from storage.clock import MAX_CLOCK_ADJUSTMENT
from storage.domain.batch_runs import BatchRunRecord, RequestState, RunCounters
from storage.repositories.arrivals import count_arrivals_before_run
from storage.repositories.batch_requests import list_recent_requests
from storage.repositories.batch_runs import find_last_batch_run, list_last_start_times
from storage.repositories.reporting.messages import count_failed_messages
from storage.repositories.unit_of_work import UnitOfWork

MIN_FREE_DISK_FRACTION = 0.1
MAX_OVERDUE_HOURS = 8
MAX_LISTED_ERRORS = 10


@dataclass(frozen=True)
class RunSummary:
    host: str
    warnings: list[str]
    lines: list[str]
    counts: dict[str, int]
    """The numbers in `lines`, under their released keys in the webhook payload and the JSON log."""

    @property
    def title(self) -> str:
        return f"fundusd on {self.host}: {'needs attention' if self.warnings else 'all is well'}"

    @property
    def text(self) -> str:
        return "\n".join([*(f"WARNING: {warning}" for warning in self.warnings), *self.lines])


def build_run_summary(context: SiteContext, now: datetime) -> RunSummary:
    with context.store.begin_read() as unit:
        batch_run = find_last_batch_run(unit)
        arrival_start_time, arrivals = count_arrivals_before_run(unit, batch_run.started_at if batch_run else now)
        reported_run = batch_run and _include_arrivals(batch_run, arrival_start_time, arrivals)
        exclusions = build_exclusion_report(unit, reported_run, now)
        scheduling_warnings = list(_iterate_scheduling_warnings(unit, now))
        failed_message_counts = count_failed_messages(unit, context.settings.channels)
    metrics = collect_metrics(context, now, service_start_time=now)
    counters = batch_run.counters if batch_run else RunCounters()
    return RunSummary(
        host=socket.gethostname(),
        warnings=[
            *(_iterate_run_warnings(context, reported_run) if reported_run else ()),
            *_iterate_metric_warnings(metrics, context.settings),
            *exclusions.warnings,
            *scheduling_warnings,
            *(
                f"Messages waiting for the record system: {count}. {cause}"
                for cause, count in failed_message_counts.items()
            ),
        ],
        lines=[
            _format_batch_run(batch_run, context.settings),
            *_iterate_arrival_lines(arrivals),
            *exclusions.lines,
            f"Photographs waiting: {metrics.photograph_counts.waiting}.",
            f"Cases in the queue: {metrics.queue.case_count}. "
            f"With signs of disease: {metrics.urgent_queue.case_count}.",
            f"Free on the archive's disk: {metrics.disk_free_bytes / 1e9:.0f} GB.",
        ],
        counts={
            "analysed": counters.analysed,
            "flagged": counters.flagged,
            "skipped": counters.skipped,
            "failed": counters.failed,
            "sent": counters.sent,
            "analysed_on_arrival": arrivals.analysed,
            "waiting": metrics.photograph_counts.waiting,
            "queue": metrics.queue.case_count,
            "urgent": metrics.urgent_queue.case_count,
            **exclusions.counts,
        },
    )


def _include_arrivals(batch_run: BatchRunRecord, start_time: datetime, arrivals: RunCounters) -> BatchRunRecord:
    """Extend the run back to `start_time`, so that the failure, exclusion and drift warnings cover the arrivals."""
    counters = batch_run.counters
    counters = replace(
        counters, analysed=counters.analysed + arrivals.analysed, failed=counters.failed + arrivals.failed
    )
    return replace(batch_run, started_at=start_time, counters=counters)


def _iterate_arrival_lines(arrivals: RunCounters) -> Iterator[str]:
    if arrivals != RunCounters():
        yield (
            f"Photographs analysed on arrival: {arrivals.analysed}; "
            f"skipped {arrivals.skipped}; failed {arrivals.failed}."
        )


def _format_batch_run(batch_run: BatchRunRecord | None, settings: Settings) -> str:
    if batch_run is None:
        return "No batch has run yet."
    subject = f"The batch of {batch_run.started_at.astimezone(settings.schedule.effective_timezone):%Y-%m-%d %H:%M}"
    if batch_run.ended_at is None:
        return f"{subject} has not ended."
    counters = batch_run.counters
    return (
        f"{subject} took {(batch_run.ended_at - batch_run.started_at).total_seconds() / 60:.0f} min. "
        f"It analysed {counters.analysed} photographs and flagged {counters.flagged}; "
        f"skipped {counters.skipped}; failed {counters.failed}; sent {counters.sent} objects."
    )


def _iterate_run_warnings(context: SiteContext, batch_run: BatchRunRecord) -> Iterator[str]:
    error_messages = batch_run.counters.errors
    yield from error_messages[:MAX_LISTED_ERRORS]
    if len(error_messages) > MAX_LISTED_ERRORS:
        yield f"The log has {len(error_messages) - MAX_LISTED_ERRORS} more errors."
    if failed_count := batch_run.counters.failed:
        yield (
            f"Photographs that could not be analysed, and are queued: {failed_count}. "
            "`fundusd status` lists the causes."
        )
    yield from detect_drift(load_camera_histories(context, batch_run.started_at))


def _iterate_scheduling_warnings(unit: UnitOfWork, now: datetime) -> Iterator[str]:
    for earlier_time, later_time in pairwise([*list_last_start_times(unit, 2), now]):
        if earlier_time > later_time + MAX_CLOCK_ADJUSTMENT:
            yield (
                f"The clock was set back: a batch is dated {earlier_time:%Y-%m-%d %H:%M} UTC, and the time was later "
                f"{later_time:%Y-%m-%d %H:%M} UTC. Check the machine's time synchronisation."
            )
    for request in list_recent_requests(unit, timedelta(days=1)):
        if request.message and request.state != RequestState.DONE:
            yield f"Request {request.id} is not done (attempts: {request.attempt_count}). {request.message}"


def _iterate_metric_warnings(metrics: MetricsSnapshot, settings: Settings) -> Iterator[str]:
    if (overdue_hours := metrics.overdue_seconds / 3600) > MAX_OVERDUE_HOURS:
        yield f"A batch was due {overdue_hours:.0f} hours ago, and none has since finished without an error."
    if waiting_count := metrics.photograph_counts.waiting:
        yield f"Photographs not yet analysed or sent: {waiting_count}. `fundusd status` lists the causes."
    if (wait_hours := metrics.urgent_queue.longest_wait_seconds / 3600) > settings.monitoring.urgent_hours:
        yield f"A case with signs of disease has waited {wait_hours:.0f} hours for a reviewer."
    if metrics.sight_threatening_queue.longest_wait_seconds > settings.monitoring.sight_threatening_hours * 3600:
        yield "A case of suspected sight-threatening disease is past its review deadline."
    if referral_count := metrics.unacknowledged_referral_count:
        yield f"Urgent referrals that nobody has acknowledged: {referral_count}."
    if metrics.disk_free_bytes < MIN_FREE_DISK_FRACTION * metrics.disk_size_bytes:
        yield f"The archive's disk is {1 - metrics.disk_free_bytes / metrics.disk_size_bytes:.0%} full."
